"""The losses of the paper's equations 6 to 8, and the identity terms that the compact preset adds."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from demorphctl.training.config import IMAGENET_STD, TrainingConfig


def compute_adversarial_loss(logits: Tensor, config: TrainingConfig, *, is_real: bool) -> Tensor:
    """Return the loss of the discriminator's patch `logits` against the label 1 if `is_real`, else against 0."""
    loss_function = F.binary_cross_entropy_with_logits if config.adversarial_loss == "log" else F.l1_loss
    return loss_function(logits, torch.full_like(logits, float(is_real)))


def compute_reconstruction_loss(
    generated: Tensor, targets: Tensor, config: TrainingConfig, embed_faces: Callable[[Tensor], Tensor] | None = None
) -> tuple[dict[str, Tensor], Tensor]:
    """Compute the cross-road loss: the outputs are unordered, so it takes the pairing with the lower loss.

    `generated` and `targets` are [batch, 3 * face_count, size, size]. `embed_faces` enables the identity terms.
    Return the batch mean of each term, with the weighted sum as `reconstruction`, and `targets` in the chosen order.
    """
    pairings = [targets] if config.is_differential else [targets, targets.roll(3, dims=1)]
    face_count = len(pairings)
    # Each term is [pairing, batch].
    pixel_std = (
        generated.new_tensor(IMAGENET_STD * face_count)[:, None, None] if config.pixel_scale == "imagenet" else 1
    )
    mean_errors = [((generated - pairing) / pixel_std).abs().mean((1, 2, 3)) for pairing in pairings]
    terms = {"pixel": torch.stack(mean_errors) * face_count}
    total = config.pixel_weight * terms["pixel"]
    if embed_faces is not None:
        generated_embeddings = embed_faces(generated)
        target_embeddings = embed_faces(targets)
        cosines = [(generated_embeddings * target_embeddings.roll(shift, 1)).sum(2) for shift in range(face_count)]
        terms["identity"] = torch.stack([(1 - cosine).sum(1) for cosine in cosines])
        total = total + config.identity_weight * terms["identity"]
        if not config.is_differential:
            # Penalizes outputs that are more similar to each other than the two targets are.
            excess_similarity = (generated_embeddings.prod(1) - target_embeddings.prod(1)).sum(1)
            terms["separation"] = F.relu(excess_similarity).expand(len(pairings), -1)
            total = total + config.separation_weight * terms["separation"]
    terms["reconstruction"] = total

    pairing_costs = total if config.cross_road == "per_morph" else total.mean(1, keepdim=True).expand_as(total)
    best_pairing = pairing_costs.argmin(0)
    paired_targets = torch.where(best_pairing[:, None, None, None] == 0, pairings[0], pairings[-1])
    return {name: term.gather(0, best_pairing[None]).mean() for name, term in terms.items()}, paired_targets

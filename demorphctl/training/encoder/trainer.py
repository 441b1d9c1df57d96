"""The encoder's training samples, its losses and its training step."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from demorphctl.training.encoder.network import EncoderOutput, MixtureEncoder
from demorphctl.training.optimization import ModelOptimizer, Stateful, WeightAverage
from demorphctl.training.pool_config import EncoderConfig
from demorphctl.training.synthesis.augmentation import (
    Degrader,
    add_occlusions,
    destroy_features,
    jitter_color,
    remove_color,
)
from demorphctl.training.synthesis.batching import split_batch
from demorphctl.training.synthesis.morphing import FaceBatch
from demorphctl.training.synthesis.pool import FacePool, sample_alphas
from demorphctl.training.synthesis.teachers import compute_channel_cosines, normalize_channels, split_channels

SHARP_FRACTION = 0.18
_BONA_FIDE_FRACTION = 0.28
_SECOND_CHANNEL_WEIGHT = 0.4
"""The second teacher tells people apart less well than the first."""


class EncoderBatch(NamedTuple):
    crops: Tensor
    first_labels: Tensor
    second_labels: Tensor
    alpha: Tensor
    """The second contributor's fraction, which is 0 for a bona fide photo."""
    is_spliced: Tensor
    is_composite: Tensor
    """Whether the first contributor is a composite, whose seams make it no example of a bona fide photo."""


class EncoderSampler:
    """Makes bona fide photos and morphs from `pool`, as crops for `encoder`."""

    def __init__(self, pool: FacePool, encoder: MixtureEncoder, composite_fractions: tuple[float, float]) -> None:
        self._pool = pool
        self._crop_faces = encoder.crop_faces
        self._degrader = Degrader(pool.images.device)
        self._composite_fractions = composite_fractions
        self._render = self.render_crops

    def enable_compilation(self) -> None:
        self._render = torch.compile(self.render_crops, dynamic=False)
        self._pool.enable_compilation()

    @torch.no_grad()
    def sample_batch(self, count: int) -> EncoderBatch:
        pool = self._pool
        first, second = pool.sample_pairs(count, SHARP_FRACTION, self._composite_fractions)
        alpha = sample_alphas(count, first.device) * (torch.rand(count, device=first.device) > _BONA_FIDE_FRACTION)
        crops, is_spliced = self._render(first, second, alpha)
        return EncoderBatch(crops, pool.labels[first], pool.labels[second], alpha, is_spliced, first >= pool.real_count)

    def iter_batches(self, batch_size: int, group_size: int) -> Iterator[EncoderBatch]:
        """Yield batches for ever. Each `group_size` of them are made at once, after a chunk of new composites."""
        while True:
            self._pool.renew_composites(1.3 * SHARP_FRACTION)
            yield from split_batch(self.sample_batch(batch_size * group_size), group_size)

    def render_crops(self, first_rows: Tensor, second_rows: Tensor, alpha: Tensor) -> tuple[Tensor, Tensor]:
        """Return the crops of the morphs of these rows of the pool, and whether each is spliced."""
        first = self._pool.get_faces(first_rows)
        second = self._pool.get_faces(second_rows)
        morph = self._pool.synthesizer.morph_faces(
            first, second._replace(images=jitter_color(second.images, 0.6)), alpha
        )
        # Half of the bona fide photos pass through the warp too, so that resampling does not give a morph away.
        is_untouched = (alpha == 0) & (torch.rand_like(alpha) < 0.5)
        images = torch.where(is_untouched[:, None, None, None], first.images, morph.images)
        occluded = slice(0, len(images) // 12 + 1)
        destroyed = slice(len(images) - len(images) // 64 - 1, None)
        images = torch.cat(
            [
                add_occlusions(images[occluded], morph.landmarks[occluded], morph.distances[occluded]),
                images[occluded.stop : destroyed.start],
                destroy_features(images[destroyed]),  # These teach a short embedding for a photo that shows little.
            ]
        )
        images = self._degrader.degrade_images(remove_color(jitter_color(images), 0.04))
        return self._crop_faces(FaceBatch(images, morph.landmarks), 1.2), morph.is_spliced


def compute_losses(output: EncoderOutput, batch: EncoderBatch, config: EncoderConfig) -> dict[str, Tensor]:
    """Return each loss by name, and their weighted sum as `total`.

    `mixture` is the squared distance to the mixture of the labels. `residual` is the cosine distance to the second
    person once the first is projected out, as the search sees it. `axis` is the cosine distance to the difference of
    the labels, with either sign for a whole blend, whose contributors have no order.
    """
    is_morph = (batch.alpha > 0).float()

    def average_channels(losses: Tensor, weights: Tensor) -> Tensor:
        total = losses[:, 0] + _SECOND_CHANNEL_WEIGHT * losses[:, 1]
        return (total * weights).sum() / weights.sum().clamp_min(1)

    def project_out_first(embeddings: Tensor) -> Tensor:
        vectors = split_channels(embeddings)
        known = split_channels(normalize_channels(batch.first_labels))
        return (vectors - (vectors * known).sum(2, keepdim=True) * known).flatten(1)

    mixture = torch.lerp(batch.first_labels, batch.second_labels, batch.alpha[:, None])
    residual = compute_channel_cosines(project_out_first(output.embedding), project_out_first(batch.second_labels))
    axis = compute_channel_cosines(output.axis, batch.second_labels - batch.first_labels)
    sign = torch.where(batch.is_spliced[:, None] > 0, 1.0, axis.detach().sum(1, keepdim=True).sign())
    is_example = 1 - batch.is_composite.float() * (1 - 0.3 * is_morph)
    losses = {
        "mixture": average_channels(
            split_channels(output.embedding - mixture).square().sum(2), torch.ones_like(is_morph)
        ),
        "residual": average_channels(1 - residual, is_morph),
        "axis": average_channels(1 - sign * axis, is_morph),
        "detection": 2 * F.binary_cross_entropy_with_logits(output.morph_logit, is_morph, is_example),
        "alpha": F.mse_loss(output.alpha, torch.minimum(batch.alpha, 1 - batch.alpha)),
    }
    total = losses["mixture"] + config.residual_weight * losses["residual"] + config.axis_weight * losses["axis"]
    total = total + config.detection_weight * losses["detection"] + config.alpha_weight * losses["alpha"]
    return losses | {"total": total}


class EncoderTrainer:
    def __init__(self, model: MixtureEncoder, config: EncoderConfig) -> None:
        self.model = model.train()
        self.average = WeightAverage(model, min_rate=0.003)
        self.optimizer = ModelOptimizer(model, config.weight_decay, (0.9, 0.99), 5.0, head_scale=0.1)
        self._config = config
        self._forward = self._compute_losses

    def enable_compilation(self) -> None:
        self._forward = torch.compile(self._compute_losses, dynamic=False)

    def list_components(self) -> dict[str, Stateful]:
        return {"encoder": self.model, "average": self.average.model, "optimizer": self.optimizer}

    def train_step(self, batch: EncoderBatch, progress: float) -> dict[str, Tensor]:
        """Learn from `batch`, and return the losses. `progress` runs from 0 to 1, and lowers the learning rate."""
        losses = self._forward(batch)
        self.optimizer.minimize_loss(losses["total"], self._config.learning_rate * min(1, (1.02 - progress) / 0.8))
        self.average.update_weights(self.optimizer.step_count)
        return {name: loss.detach() for name, loss in losses.items()}

    def _compute_losses(self, batch: EncoderBatch) -> dict[str, Tensor]:
        return compute_losses(self.model(batch.crops), batch, self._config)

"""The search accuracy of an encoder on held-out people, with the applicant known and projected out."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional as F

from demorphctl.errors import InputError
from demorphctl.training.encoder.network import INPUT_SIZE, MixtureEncoder
from demorphctl.training.synthesis.archive import decode_images, read_npz
from demorphctl.training.synthesis.teachers import split_channels

_CHANNEL_WEIGHTS = (1.0, 0.5)
_FALSE_LEAD_RATES = (0.01, 0.02, 0.03)
"""The figure at one threshold is noisy, so it is averaged over these."""
_COHORT_RANKS = slice(2, 22)
"""A candidate's margin is its score less the mean score at these ranks."""


@dataclass(frozen=True)
class SearchTrial:
    crops: Tensor
    """RGB bytes: the probes, then the gallery."""
    applicant_indices: Tensor
    hidden_indices: Tensor
    """Indices into the gallery, one for each probe. A probe without a hidden subject has -1."""

    @classmethod
    def read_file(cls, path: Path) -> Self:
        archive = read_npz(path, ["applicant", "hidden"])
        crops = torch.from_numpy(decode_images(archive, range(len(archive["offsets"]) - 1), INPUT_SIZE))
        applicants = torch.tensor(archive["applicant"]).long().flatten()
        hidden = torch.tensor(archive["hidden"]).long().flatten()
        gallery_size = len(crops) - len(applicants)
        is_valid = len(applicants) == len(hidden) and (hidden >= 0).any() and (hidden < 0).any()
        if not is_valid or applicants.min() < 0 or max(3, int(applicants.max()), int(hidden.max())) >= gallery_size:
            raise InputError(
                f"{path} needs probes with and without a hidden subject, and `applicant` and `hidden` as indices into "
                "a gallery of 4 or more: see docs/training.md."
            )
        return cls(crops, applicants, hidden)

    @torch.no_grad()
    def measure_accuracy(self, encoder: MixtureEncoder, chunk_size: int) -> dict[str, float]:
        device = encoder.template.device
        embeddings = [encoder(chunk.to(device) / 255).embedding.cpu() for chunk in self.crops.split(chunk_size)]
        return score_search(torch.cat(embeddings), self.applicant_indices, self.hidden_indices)


def score_search(embeddings: Tensor, applicant_indices: Tensor, hidden_indices: Tensor) -> dict[str, float]:
    """Return the measures of a search by name. `embeddings` has the probes, then the gallery.

    `hidden_found` is the fraction of the morphs whose hidden subject ranks first. `hidden_swept` also needs a margin
    above that of all but 2% of the other probes. `log_rank` is the mean natural logarithm of that subject's rank.
    """
    probe_count = len(applicant_indices)
    vectors = F.normalize(split_channels(embeddings), dim=2)
    vectors = F.normalize(vectors - vectors[probe_count:].mean(0), dim=2)
    probes = vectors[:probe_count]
    gallery = vectors[probe_count:]
    applicants = gallery[applicant_indices]
    residuals = F.normalize(probes - (probes * applicants).sum(2, keepdim=True) * applicants, dim=2)
    channel_scores = torch.einsum("pcd,gcd->pgc", residuals, gallery)
    scores = (channel_scores / channel_scores.std(1, keepdim=True).clamp_min(1e-9)) @ torch.tensor(_CHANNEL_WEIGHTS)
    scores = scores.scatter(1, applicant_indices[:, None], -torch.inf)

    top = scores.topk(min(_COHORT_RANKS.stop, len(gallery) - 1))
    margins = top.values[:, 0] - top.values[:, _COHORT_RANKS].mean(1)
    is_morph = hidden_indices >= 0
    is_found = (top.indices[:, 0] == hidden_indices)[is_morph]
    thresholds = margins[~is_morph].quantile(1 - torch.tensor(_FALSE_LEAD_RATES))
    is_swept = is_found[:, None] & (margins[is_morph, None] > thresholds)
    ranks = (scores[is_morph] >= scores[is_morph].gather(1, hidden_indices[is_morph, None])).sum(1)
    return {
        "hidden_found": is_found.float().mean().item(),
        "hidden_swept": is_swept.float().mean().item(),
        "log_rank": ranks.float().log().mean().item(),
    }

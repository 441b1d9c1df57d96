"""The generator's training samples: a morph, another photo of its applicant, and both true faces."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from demorphctl.training.encoder.network import MixtureEncoder
from demorphctl.training.synthesis.augmentation import Degrader, jitter_color, remove_color
from demorphctl.training.synthesis.batching import split_batch
from demorphctl.training.synthesis.imaging import apply_flow, sample_bernoulli, sample_uniform
from demorphctl.training.synthesis.morphing import REGION_MOUTH, REGION_OVAL, FaceBatch, paste_region
from demorphctl.training.synthesis.pool import FacePool, sample_alphas

SHARP_FRACTION = 0.4
_MATED_WEIGHT = 4
"""An applicant with a real second capture session is so many times as likely as one without."""
_SOURCE_AS_REFERENCE = 0.08


class GeneratorBatch(NamedTuple):
    """The first four fields are those of `GeneratorInput`. The targets have the applicant, then the hidden person."""

    morph: Tensor
    reference: Tensor
    embeddings: Tensor
    shapes: Tensor
    landmarks: Tensor
    face_distance: Tensor
    """(batch, 1, 64, 64): the signed distance to the edge of the face."""
    target_faces: Tensor
    target_offsets: Tensor
    target_labels: Tensor


class GeneratorSampler:
    def __init__(self, pool: FacePool, encoder: MixtureEncoder, composite_fractions: tuple[float, float]) -> None:
        self._pool = pool
        self._encoder = encoder
        self._degrader = Degrader(pool.images.device)
        self._composite_fractions = composite_fractions
        self._render = self._render_batch

    def enable_compilation(self) -> None:
        self._render = torch.compile(self._render_batch, dynamic=False)

    @torch.no_grad()
    def sample_batch(self, count: int) -> GeneratorBatch:
        pool = self._pool
        first, second = pool.sample_pairs(count, SHARP_FRACTION, self._composite_fractions, _MATED_WEIGHT)
        is_source = torch.rand(count, device=first.device) < _SOURCE_AS_REFERENCE
        has_mate = (pool.mate_rows[first] >= 0) & ~is_source
        reference_rows = torch.where(has_mate, pool.mate_rows[first], first)
        is_simulated = (~has_mate & ~is_source).float()[:, None]
        landmark_change, label_change = self._sample_session_changes(count)
        donor_rows = pool.sample_neighbors(pool.head_rows[first])
        batch, crops = self._render(first, second, reference_rows, donor_rows, is_simulated, landmark_change)
        output = self._encoder(crops)
        # The reference is encoded as it was taken. A simulated one is then moved as real capture sessions differ.
        morph_embedding, reference_embedding = output.embedding.chunk(2)
        moved = reference_embedding + is_simulated * label_change
        moved = moved * reference_embedding.norm(dim=1, keepdim=True) / moved.norm(dim=1, keepdim=True)
        return batch._replace(embeddings=torch.stack([morph_embedding, moved, output.axis[:count]], dim=1))

    def iter_batches(self, batch_size: int, group_size: int) -> Iterator[GeneratorBatch]:
        """Yield batches for ever. Each `group_size` of them are made at once, after a chunk of new composites."""
        while True:
            self._pool.renew_composites(0.8)
            yield from split_batch(self.sample_batch(batch_size * group_size), group_size)

    def _sample_session_changes(self, count: int) -> tuple[Tensor, Tensor]:
        """Return how the landmarks and the label differ between the two photos of random people."""
        pool = self._pool
        if not len(pool.mated_rows):
            return torch.zeros_like(pool.landmarks[:1]).repeat(count, 1, 1), torch.zeros_like(pool.labels[:1])
        indices = torch.randint(len(pool.mated_rows), (count,), device=pool.labels.device)
        rows = pool.mated_rows[indices]
        landmark_change = pool.landmarks[pool.mate_rows[rows]] - pool.landmarks[rows]
        label_change = pool.session_differences[indices]
        scale = sample_uniform(label_change, 0.2, 0.8)
        return landmark_change * scale[..., None], label_change * scale

    def _render_batch(
        self,
        first_rows: Tensor,
        second_rows: Tensor,
        reference_rows: Tensor,
        donor_rows: Tensor,
        is_simulated: Tensor,
        landmark_change: Tensor,
    ) -> tuple[GeneratorBatch, Tensor]:
        """Return the batch, with the labels in place of its embeddings, and the crops to encode."""
        pool = self._pool
        first = pool.get_faces(first_rows)
        second = pool.get_faces(second_rows)
        first_images, second_images = jitter_color(torch.cat([first.images, second.images]), copy_count=2).chunk(2)
        alpha = sample_alphas(len(first_rows), first_rows.device)
        result = pool.synthesizer.morph_faces(
            FaceBatch(first_images, first.landmarks), FaceBatch(second_images, second.landmarks), alpha
        )
        landmarks = result.landmarks + 0.6 * torch.randn_like(result.landmarks)
        morph = self._degrader.degrade_images(result.images)
        reference = pool.get_faces(reference_rows)
        warped = self._warp_reference(reference, pool.get_faces(donor_rows), landmarks, is_simulated[..., None, None])
        reference_landmarks = reference.landmarks + is_simulated[..., None] * landmark_change
        labels = torch.stack([pool.labels[first_rows], pool.labels[second_rows]], dim=1)
        batch = GeneratorBatch(
            morph=morph,
            reference=self._degrader.degrade_images(remove_color(jitter_color(warped), 0.05)),
            embeddings=labels,
            shapes=torch.stack([landmarks - pool.synthesizer.mean_landmarks, reference_landmarks - landmarks], dim=1),
            landmarks=landmarks,
            face_distance=result.distances[:, REGION_OVAL, None],
            target_faces=torch.stack([result.first_warped, result.second_warped], dim=1),
            target_offsets=torch.stack([first.landmarks - landmarks, second.landmarks - landmarks], dim=1),
            target_labels=labels,
        )
        crops = [self._encoder.crop_faces(faces, 0.7) for faces in (FaceBatch(morph, landmarks), reference)]
        return batch, torch.cat(crops)

    def _warp_reference(self, reference: FaceBatch, donor: FaceBatch, target: Tensor, is_simulated: Tensor) -> Tensor:
        """Warp `reference` onto `target`. A simulated one gets the surroundings, light and some features of `donor`."""
        sources = [reference.landmarks + 0.6 * torch.randn_like(target), donor.landmarks]
        flows, distances = self._pool.synthesizer.compute_flows_and_distances(target, sources)
        images = apply_flow(reference.images, flows[0])
        donor_images = apply_flow(donor.images, flows[1])
        mask = torch.sigmoid((distances[:, REGION_OVAL, None] - 5) / 3)
        mask = mask * (1 - sample_bernoulli(mask, 0.4) * torch.sigmoid((distances[:, REGION_MOUTH, None] + 8) / 3))
        mixed = torch.lerp(images, donor_images, sample_uniform(images, 0, 0.4))
        return torch.lerp(images, paste_region(donor_images, mixed, mask, sample_bernoulli(mask, 0.6)), is_simulated)

"""Training faces in device memory: the real ones, then a ring buffer of composites that is renewed during training."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from demorphctl.models.manifest import BUNDLED_MODELS_DIRECTORY, load_model
from demorphctl.progress import Progress
from demorphctl.training.pool_config import PoolConfig
from demorphctl.training.synthesis.archive import (
    DEV_SPLIT,
    LANDMARK_UNITS_PER_PIXEL,
    SHARP_EYE_DISTANCE,
    TRAIN_SPLIT,
    Archive,
    decode_images,
    hash_archive,
    load_archive,
)
from demorphctl.training.synthesis.augmentation import jitter_color
from demorphctl.training.synthesis.batching import get_chunk_size, move_to_device
from demorphctl.training.synthesis.imaging import get_anchors, sample_uniform
from demorphctl.training.synthesis.label_cache import LabelCache
from demorphctl.training.synthesis.morphing import FaceBatch, Synthesizer
from demorphctl.training.synthesis.teachers import CHANNEL_COUNT, EMBEDDING_WIDTH, Teacher, Teachers, normalize_channels

type Labeler = Callable[[FaceBatch, float, Tensor], Tensor]
"""Takes faces, an alignment jitter and whether to mirror. Returns unit embeddings (batch, 2, 128)."""

_SECOND_TEACHER = "second-matcher"
_MAX_OVERSAMPLING = 16
"""The sharp faces are sampled at most this many times as often as their fraction of the pool."""
_CANDIDATE_COUNT = 24
"""A morph's second face is the most similar of up to this many."""
_NEIGHBOR_COUNT = 96
MATED_COSINE = 0.55
"""Labels more similar than this are one person's, or a composite's and its donor's."""
_INNER_VIEW_WEIGHT = 0.7
_MATE_WEIGHT = 0.4
"""A label moves this far toward that of the person's other capture session."""


class PoolLoader:
    """Reads the data and the teachers of `config`, and makes the pools. Their labels are cached in `run_directory`."""

    def __init__(self, config: PoolConfig, run_directory: Path, device: torch.device, progress: Progress) -> None:
        self.device = device
        second_teacher = config.second_teacher or BUNDLED_MODELS_DIRECTORY / _SECOND_TEACHER
        self._teacher_models = [load_model(config.teacher), load_model(second_teacher)]
        self.teachers = move_to_device(Teachers(map(Teacher, self._teacher_models)), device)
        self._archive = load_archive(config, progress)
        self.has_label_mean = "label_mean" in self._archive
        self._config = config
        self._run_directory = run_directory
        self._progress = progress

    def load_pools(self, size: int) -> tuple[FacePool, FacePool]:
        """Return the training pool and the held-out pool, with images of `size` px and labels of the same center."""
        config = self._config
        teacher_hashes = [model.sha256 for model in self._teacher_models]
        key = str([hash_archive(self._archive), *teacher_hashes, size, config.label_view_pairs])

        def load_pool(split: int, name: str, label_mean: Tensor | None, composite_count: int) -> FacePool:
            cache = LabelCache(self._run_directory / f"labels-{name}.pt", key, self._progress)
            return FacePool(
                self._archive, split, size, self.teachers, self.device, cache, config, label_mean, composite_count
            )

        torch.manual_seed(config.seed)
        label_mean = None
        if self.has_label_mean:
            label_mean = torch.tensor(self._archive["label_mean"], device=self.device).flatten().float()
        train_pool = load_pool(TRAIN_SPLIT, "train", label_mean, config.composites)
        return train_pool, load_pool(DEV_SPLIT, "dev", train_pool.label_mean, composite_count=0)


class FacePool:
    """The faces of one `split` of `archive`, at `size` px, labeled by `labeler`.

    `label_mean` is subtracted from every label. If it is None, the mean over these faces is.
    """

    def __init__(
        self,
        archive: Archive,
        split: int,
        size: int,
        labeler: Labeler,
        device: torch.device,
        label_cache: LabelCache,
        config: PoolConfig,
        label_mean: Tensor | None,
        composite_count: int,
    ) -> None:
        rows = np.flatnonzero(archive["split"] == split)

        def load_column(name: str, composite_value: float = 0) -> Tensor:
            values = torch.tensor(archive[name][rows], device=device).float()
            return torch.cat([values, values.new_full((composite_count, *values.shape[1:]), composite_value)])

        self.synthesizer = Synthesizer(archive["mean_landmarks"], device)
        self.real_count = len(rows)
        self.images = torch.zeros(len(rows) + composite_count, 3, size, size, dtype=torch.uint8, device=device)
        self.images[: len(rows)] = torch.from_numpy(decode_images(archive, rows.tolist(), size))
        self.landmarks = load_column("landmarks") / LANDMARK_UNITS_PER_PIXEL
        self.head_rows = torch.arange(len(self.images), device=device).clamp_max(len(rows) - 1)
        """The real face that gave each composite its head; for a real face, its own row."""
        self._eye_distances = load_column("eye_distance")
        self._sampling_weights = load_column("sampling_weight", composite_value=1)
        self._sharp_share = float(np.mean(archive["eye_distance"][rows] >= SHARP_EYE_DISTANCE))
        self._labeler = labeler
        self._chunk_size = config.composites_per_group
        self._next_composite = 0
        self._make_composites = self._compose_and_label

        embeddings = label_cache.load_labels(
            self.head_rows[: len(rows)],
            get_chunk_size(device),
            lambda chunk: self._embed_views(self.get_faces(chunk, 0), config.label_view_pairs),
        )
        self.label_mean = embeddings.mean(0) if label_mean is None else label_mean
        self.labels = F.pad(embeddings - self.label_mean, (0, 0, 0, composite_count))
        self.subjects = torch.tensor(archive["subject"][rows], device=device)
        adjacent = (self.subjects[1:] == self.subjects[:-1]).nonzero()[:, 0]
        self.mate_rows = torch.full_like(self.head_rows, -1)
        """The row of the same person's other capture session, or -1."""
        self.mate_rows[adjacent] = adjacent + 1
        self.mate_rows[adjacent + 1] = adjacent
        self.mated_rows = (self.mate_rows >= 0).nonzero()[:, 0]
        self.session_differences = self.labels[self.mate_rows[self.mated_rows]] - self.labels[self.mated_rows]
        self.labels[self.mated_rows] += _MATE_WEIGHT * self.session_differences
        self._neighbors = self._find_neighbors()

    def enable_compilation(self) -> None:
        self._make_composites = torch.compile(self._compose_and_label, dynamic=False)

    def shift_labels(self, offset: Tensor) -> None:
        """Add `offset` to every label, including those of future composites."""
        self.labels += offset
        self.label_mean = self.label_mean - offset

    def get_faces(self, rows: Tensor, mirror_probability: float = 0.5) -> FaceBatch:
        faces = self.synthesizer.mirror_faces(FaceBatch(self.images[rows], self.landmarks[rows]), mirror_probability)
        return FaceBatch(faces.images / 255, faces.landmarks)

    def sample_neighbors(self, rows: Tensor) -> Tensor:
        """Return, for each real face in `rows`, another of similar pose, expression, color and resolution."""
        return self._neighbors[rows, torch.randint_like(rows, self._neighbors.shape[1])]

    def sample_pairs(
        self, count: int, sharp_fraction: float, composite_fractions: Sequence[float], mated_weight: float = 1
    ) -> tuple[Tensor, Tensor]:
        """Return the rows of `count` applicants and of a look-alike of each, from the same resolution group.

        `composite_fractions` are those of the blurry and of the sharp group. An applicant with a second capture
        session is `mated_weight` times as likely.
        """
        weights = [self._get_weights(bool(group), fraction) for group, fraction in enumerate(composite_fractions)]
        is_sharp = torch.rand(count, 1, device=self.labels.device) < self._limit_sharp_fraction(sharp_fraction)

        def sample_rows(column_count: int, factors: Tensor | float) -> Tensor:
            blurry, sharp = (torch.multinomial(values * factors, count * column_count, True) for values in weights)
            return torch.where(is_sharp, sharp.view(count, -1), blurry.view(count, -1))

        rows = sample_rows(1, torch.where(self.mate_rows >= 0, mated_weight, 1.0))
        candidates = sample_rows(_CANDIDATE_COUNT, 1.0)
        cosines = (self.labels[candidates] * self.labels[rows]).sum(2) / CHANNEL_COUNT
        considered_count = sample_uniform(cosines) ** 2 * _CANDIDATE_COUNT + 1
        is_considered = torch.arange(_CANDIDATE_COUNT, device=rows.device) <= considered_count
        best = torch.where(is_considered & (cosines < MATED_COSINE), cosines, -1).argmax(1, keepdim=True)
        return rows[:, 0], candidates.gather(1, best)[:, 0]

    @torch.no_grad()
    def renew_composites(self, sharp_fraction: float) -> None:
        """Replace the oldest chunk of composites. `sharp_fraction` of the new ones have a sharp head."""
        composite_count = len(self.images) - self.real_count
        if not composite_count:
            return
        sharp_fraction = self._limit_sharp_fraction(sharp_fraction)
        weights = self._get_weights(True, 0) * sharp_fraction + self._get_weights(False, 0) * (1 - sharp_fraction)
        count = min(self._chunk_size, composite_count)
        heads = torch.multinomial(weights[: self.real_count], count, replacement=True)
        rows = self.real_count + (self._next_composite + torch.arange(count, device=heads.device)) % composite_count
        donor_rows = [heads, *(self.sample_neighbors(heads) for _ in range(4))]
        self.images[rows], self.landmarks[rows], self.labels[rows] = self._make_composites(donor_rows)
        self._eye_distances[rows] = self._eye_distances[heads]
        self.head_rows[rows] = heads
        self._next_composite += count

    def _compose_and_label(self, donor_rows: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        faces = self.synthesizer.compose_faces([self.get_faces(rows, 0) for rows in donor_rows])
        return (faces.images * 255).round().byte(), faces.landmarks, self._embed_views(faces, 1) - self.label_mean

    @torch.no_grad()
    def _embed_views(self, faces: FaceBatch, view_pair_count: int) -> Tensor:
        """Return the mean embedding over pairs of views: the whole face, and its mirrored inner region."""
        count = len(faces.images)
        views = torch.cat([faces.images, self.synthesizer.mask_outer_face(faces)])
        landmarks = faces.landmarks.repeat(2, 1, 1)
        is_inner = (torch.arange(2 * count, device=views.device) >= count)[:, None, None, None]
        total = torch.zeros(count, EMBEDDING_WIDTH, device=views.device)
        for index in range(view_pair_count):
            is_augmented = index >= 2
            images = jitter_color(views) if is_augmented else views
            is_mirrored = ~is_inner if index % 2 else is_inner
            embeddings = self._labeler(FaceBatch(images, landmarks), 1.5 if is_augmented else 0.0, is_mirrored)
            total = total + embeddings[:count].flatten(1) + _INNER_VIEW_WEIGHT * embeddings[count:].flatten(1)
        return normalize_channels(total)

    def _find_neighbors(self) -> Tensor:
        count = self.real_count
        landmarks = self.landmarks[:count]
        size = self.images.shape[-1]
        eye_distances = self._eye_distances[:count, None]
        pose = get_anchors(landmarks).flatten(1) / 9
        mouth_opening = (landmarks[:, 70, 1:] - landmarks[:, 73, 1:]) / 8
        color = self.images[:count, :, size // 2 : size * 5 // 8, size // 3 : size * 2 // 3].float().mean((2, 3)) / 90
        is_sharp = (eye_distances >= SHARP_EYE_DISTANCE) * 3.0
        resolution = eye_distances.clamp_max(50).log() * 2
        features = torch.cat([pose, mouth_opening, color, is_sharp, resolution, self.labels[:count]], dim=1)
        nearest = [
            torch.cdist(chunk, features).topk(min(_NEIGHBOR_COUNT, count), largest=False).indices
            for chunk in features.split(2048)
        ]
        return torch.cat(nearest)[:, min(2, count - 1) :]  # The first two are the face itself and its mate.

    def _limit_sharp_fraction(self, sharp_fraction: float) -> float:
        """Keep a resolution group of a few faces from supplying most of the samples."""
        return min(max(sharp_fraction, self._sharp_share), _MAX_OVERSAMPLING * self._sharp_share)

    def _get_weights(self, is_sharp: bool, composite_fraction: float) -> Tensor:
        """Return sampling weights over one resolution group, with `composite_fraction` of the mass on composites."""
        is_member = (self._eye_distances >= SHARP_EYE_DISTANCE) == is_sharp
        # A trace of weight stays on the other group, so that a pool with only one can be sampled.
        weights = (is_member + 1e-6) * self._eye_distances.clamp_max(40) ** 2 * self._sampling_weights
        # While the ring buffer fills, its few composites get no more than their final weight.
        composite_fraction *= min(1, self._next_composite / max(1, len(self.images) - self.real_count))
        real = F.normalize(weights[: self.real_count], p=1, dim=0)
        composites = F.normalize(weights[self.real_count :], p=1, dim=0)
        return torch.cat([real * (1 - composite_fraction), composites * composite_fraction])


def sample_alphas(count: int, device: torch.device) -> Tensor:
    """Return the second face's fraction of each morph: often a half, and otherwise mostly the smaller one."""
    return torch.where(torch.rand(count, device=device) < 0.4, 0.5, 0.22 + 0.36 * torch.rand(count, device=device))

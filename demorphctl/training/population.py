"""The subjects from which training morphs are generated: those in the portraits, and composites of their faces."""

from collections.abc import Sequence

import cv2
import numpy as np

from demorphctl.faces.detector import get_cpu_detector
from demorphctl.faces.face import AlignedFace
from demorphctl.morphs.blend import MorphParameters, morph_faces
from demorphctl.morphs.capture import simulate_enrolled_portrait
from demorphctl.morphs.composite import DONOR_COUNT, build_composite_face
from demorphctl.morphs.variation import load_bundled_variation_model
from demorphctl.training.config import TrainingConfig

_NEIGHBOUR_COUNT = 24
"""Attackers choose a similar accomplice, and a composite of similar donors looks natural, so both use neighbours."""
_NEIGHBOUR_PAIR_PROBABILITY = 0.75
_AGING_BLEND_RANGE = (0.15, 0.35)
"""Blending in this fraction of another subject moves an embedding about as far as the years between two portraits."""


class Population:
    """Real and composite subjects, addressed by index.

    Indices below `len(real_subjects)` are real. Each of the next `composite_count` is a composite, built on first
    use on the head of a real *base* subject.
    """

    def __init__(
        self, real_subjects: Sequence[Sequence[AlignedFace]], composite_count: int, config: TrainingConfig
    ) -> None:
        self._real_subjects = real_subjects
        self._seed = config.seed
        self._composite_cache: dict[int, Sequence[AlignedFace]] = {}
        real_count = len(real_subjects)
        if real_count < DONOR_COUNT:
            composite_count = 0
        # Real second captures are the scarcest training signal, so subjects who have one are drawn more often.
        weights = np.array([config.paired_weight if len(captures) > 1 else 1.0 for captures in real_subjects])
        rng = np.random.default_rng(config.seed)
        composite_bases = rng.choice(real_count, composite_count, p=weights / weights.sum())
        self._base_indices = np.r_[np.arange(real_count), composite_bases]
        self._neighbours = _find_neighbours([captures[0] for captures in real_subjects])

    def sample_pair(self, rng: np.random.Generator) -> tuple[int, int]:
        """Draw the indices of two subjects with different bases, which are usually neighbours."""
        first_index = int(rng.integers(len(self._base_indices)))
        base_index = self._base_indices[first_index]
        if rng.random() < _NEIGHBOUR_PAIR_PROBABILITY:
            is_eligible = np.isin(self._base_indices, self._neighbours[base_index])
        else:
            is_eligible = self._base_indices != base_index
        return first_index, int(rng.choice(np.flatnonzero(is_eligible)))

    def sample_capture(self, subject_index: int, rng: np.random.Generator) -> AlignedFace:
        return self.sample_capture_pair(subject_index, rng, allow_simulated=False)[0]

    def sample_capture_pair(
        self, subject_index: int, rng: np.random.Generator, allow_simulated: bool
    ) -> tuple[AlignedFace, AlignedFace]:
        """Draw one capture to morph and one as the reference.

        The capture to morph is usually the subject's first, because passport photos are neutral. With
        `allow_simulated`, the reference is a simulated capture sometimes, and always if the subject has only one.
        """
        captures = self._get_captures(subject_index)
        order = rng.permutation(len(captures)) if rng.random() < 0.3 else range(len(captures))
        source = captures[order[0]]
        reference = captures[order[-1]]
        if allow_simulated and (source is reference or rng.random() < 0.3):
            original = source if rng.random() < 0.5 else reference
            reference = load_bundled_variation_model().simulate_capture(original, rng)
        return source, reference

    def simulate_old_portrait(self, subject_index: int, source: AlignedFace, rng: np.random.Generator) -> AlignedFace:
        """Return a portrait that appears years apart from the capture `source`. The caller must refit its landmarks.

        It is another real capture if there is one. Otherwise `source` is blended with a neighbour, on that head.
        """
        portrait = next((face for face in self._get_captures(subject_index) if face is not source), None)
        # A composite's other capture is not independent: both are built from the same donor photos.
        if portrait is None or self._is_composite(subject_index):
            neighbour = self._real_subjects[rng.choice(self._neighbours[self._base_indices[subject_index]])][0]
            capture = load_bundled_variation_model().simulate_capture(source, rng)
            parameters = MorphParameters(1 - rng.uniform(*_AGING_BLEND_RANGE), splice=True, hairline=rng.random())
            portrait = morph_faces(neighbour, capture, parameters)
        pixels = simulate_enrolled_portrait(portrait.pixels, rng)
        if rng.random() < 0.5:  # Mirroring changes the lighting and the pose.
            pixels = np.ascontiguousarray(pixels[:, ::-1])
        return portrait.with_pixels(pixels)

    def _is_composite(self, subject_index: int) -> bool:
        return subject_index >= len(self._real_subjects)

    def _get_captures(self, subject_index: int) -> Sequence[AlignedFace]:
        if not self._is_composite(subject_index):
            return self._real_subjects[subject_index]
        if subject_index not in self._composite_cache:
            self._composite_cache[subject_index] = self._build_composite(subject_index)
        return self._composite_cache[subject_index]

    def _build_composite(self, subject_index: int) -> list[AlignedFace]:
        """Build one capture of a composite subject, or two if its base subject has several."""
        rng = np.random.default_rng([self._seed, subject_index])
        base_index = self._base_indices[subject_index]
        donor_indices = (base_index, *rng.choice(self._neighbours[base_index], DONOR_COUNT - 1, replace=False))
        donors = [self._real_subjects[index] for index in donor_indices]
        captures = []
        for capture_index in range(min(2, len(donors[0]))):
            composite = build_composite_face([donor[capture_index % len(donor)] for donor in donors])
            captures.append(get_cpu_detector().fit_landmarks(composite.pixels))
        return captures


def _find_neighbours(faces: Sequence[AlignedFace]) -> list[np.ndarray]:
    """Return, for each of `faces`, the indices of the nearest others by the L1 distance of 16 px thumbnails."""
    thumbnails = [cv2.resize(face.pixels, (16, 16), interpolation=cv2.INTER_AREA) for face in faces]
    vectors = np.array(thumbnails, np.float32).reshape(len(faces), -1)
    return [
        np.argsort(np.abs(vectors - vector).sum(axis=1), kind="stable")[1 : _NEIGHBOUR_COUNT + 1] for vector in vectors
    ]

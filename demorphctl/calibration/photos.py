"""Simulate submitted photos from the gallery's own portraits: bona fide photos, and morphs with a look-alike."""

from dataclasses import dataclass

import numpy as np

from demorphctl.calibration.aging import AgingSimulator
from demorphctl.morphs.blend import MorphParameters, morph_faces
from demorphctl.morphs.capture import PRINT_SCAN_PROBABILITY, simulate_print_scan, simulate_submission
from demorphctl.search.fusion import ScoreFusion, compute_identity_scores
from demorphctl.search.gallery import Gallery
from demorphctl.search.normalization import compute_similarity
from demorphctl.search.templates import TemplateExtractor

_MAX_ACCOMPLICE_POOL_SIZE = 24
"""The accomplice is the most similar of this many random subjects, or of a tenth of a small gallery."""


@dataclass(frozen=True)
class SimulatedContributor:
    subject_index: int
    row: int
    """The portrait that the photo was made from."""
    reference: np.ndarray
    """The person's normalized template from another capture session, real or simulated."""


@dataclass(frozen=True)
class SimulatedPhoto:
    template: np.ndarray
    applicant: SimulatedContributor
    accomplice: SimulatedContributor | None
    """None for a bona fide photo."""


class PhotoSimulator:
    """Make photos as images, and extract their templates. One instance can be shared by several threads."""

    def __init__(self, gallery: Gallery, template_extractor: TemplateExtractor, score_fusion: ScoreFusion) -> None:
        self._gallery = gallery
        self._template_extractor = template_extractor
        self._identity_threshold = score_fusion.similarity_thresholds.identity_threshold
        self._aging_simulator = AgingSimulator(gallery, score_fusion.session_variation)

    def simulate_photo(self, subject_index: int, is_morph: bool, rng: np.random.Generator) -> SimulatedPhoto:
        """Return a photo that the subject at `subject_index` submits."""
        gallery = self._gallery
        applicant = self._choose_portrait(subject_index, rng)
        accomplice = None
        if is_morph:
            accomplice = self._choose_portrait(self._choose_accomplice(subject_index, rng), rng)
            parameters = MorphParameters.sample(rng)
            face = morph_faces(gallery.load_face(applicant.row), gallery.load_face(accomplice.row), parameters)
            pixels = simulate_submission(face.pixels, rng)
        elif rng.random() < PRINT_SCAN_PROBABILITY:
            face = gallery.load_face(applicant.row)
            pixels = simulate_print_scan(face.pixels, rng)
        else:  # A portrait was itself once submitted, and needs no second compression.
            return SimulatedPhoto(gallery.templates[applicant.row].astype(np.float32), applicant, None)
        return SimulatedPhoto(
            self._template_extractor.extract_template(face.with_pixels(pixels)), applicant, accomplice
        )

    def _choose_portrait(self, subject_index: int, rng: np.random.Generator) -> SimulatedContributor:
        row = int(rng.choice(self._gallery.get_subject_rows(subject_index)))
        return SimulatedContributor(
            subject_index, row, self._aging_simulator.get_other_session(subject_index, row, rng)
        )

    def _choose_accomplice(self, subject_index: int, rng: np.random.Generator) -> int:
        """Return the index of the non-mated subject most similar to `subject_index` in a random pool."""
        gallery = self._gallery
        pool_size = min(_MAX_ACCOMPLICE_POOL_SIZE, len(gallery) // 10 + 1)
        draws = rng.choice(len(gallery) - 1, pool_size, replace=False)
        pool_indices = np.where(draws >= subject_index, draws + 1, draws).tolist()  # Skip `subject_index`.
        pool_vectors = np.array(gallery.get_references(pool_indices))
        reference = gallery.get_reference(subject_index)
        is_non_mated = compute_identity_scores(pool_vectors, reference, gallery.normalizer) < self._identity_threshold
        return int(pool_indices[np.where(is_non_mated, compute_similarity(pool_vectors, reference), -1).argmax()])

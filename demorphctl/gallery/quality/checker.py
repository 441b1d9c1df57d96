"""Check one enrolled subject for anomalies: one face under two ids, two faces under one id, or a morphed portrait."""

from functools import cache
from typing import NamedTuple

import numpy as np

from demorphctl.decision.outcome import decide_outcome
from demorphctl.decision.policy import DecisionPolicy
from demorphctl.gallery.quality.anomalies import AnomalyKind, GalleryAnomaly
from demorphctl.search.fusion import ScoreFusion, compute_identity_scores
from demorphctl.search.gallery import Gallery
from demorphctl.search.identification import compute_comparison_scores
from demorphctl.search.normalization import compute_similarity
from demorphctl.search.pair_search import PairSearch
from demorphctl.search.templates import get_detector_score

# These thresholds were set on the `dev` trials, so that together they flag under 1% of the correctly enrolled subjects.
SHARED_FACE_SIMILARITY = 0.5
SHARED_FACE_SCORE = 10.0
"""Two subjects that exceed both thresholds share a face, either whole or as one contributor to a morph. Unlike the
similarity, the score accounts for the gallery's size."""
MORPH_THRESHOLD = 5.8
"""For the score of the single-image morph detector."""
SHARED_FACE_MORPH_THRESHOLD = 2.0
"""The lower threshold that applies if another subject's face is in the portrait but does not explain all of it."""

_load_bundled_fusion = cache(ScoreFusion.load_bundled)


class PortraitCheck(NamedTuple):
    """The result of searching for one portrait, with its own subject excluded from the gallery."""

    shared_face_scores: dict[int, float]
    """The score of each subject that shares a face with the portrait, by subject index."""
    morph_score: float | None
    """The morph detector's score, or `None` if the portrait is not classified as a morph."""
    contributor_ids: list[str]


class GalleryQualityChecker:
    """Find the anomalies of subjects in `gallery`. Each portrait is searched at most once."""

    def __init__(self, gallery: Gallery, score_fusion: ScoreFusion, policy: DecisionPolicy) -> None:
        self._gallery = gallery
        self._score_fusion = score_fusion
        self._policy = policy
        # The calibrated thresholds allow for the very anomalies that are to be found here.
        self._thresholds = _load_bundled_fusion().similarity_thresholds
        self._checks_by_subject: dict[int, list[PortraitCheck]] = {}

    def find_anomalies(self, subject_index: int) -> list[GalleryAnomaly]:
        """Return the anomalies of the subject at `subject_index`. A morph is not also reported as a duplicate."""
        anomalies = (
            self._detect_morph(subject_index) or self._detect_duplicate(subject_index),
            self._detect_mixed_identities(subject_index),
        )
        return [anomaly for anomaly in anomalies if anomaly is not None]

    def find_shared_faces(self, subject_index: int) -> dict[int, float]:
        """Return the highest score of each subject that shares a face with `subject_index`, by subject index."""
        best_scores: dict[int, float] = {}
        for check in self._check_portraits(subject_index):
            for other_index, score in check.shared_face_scores.items():
                best_scores[other_index] = max(score, best_scores.get(other_index, score))
        return best_scores

    def _detect_morph(self, subject_index: int) -> GalleryAnomaly | None:
        morphs = [
            (check.morph_score, check.contributor_ids)
            for check in self._check_portraits(subject_index)
            if check.morph_score is not None
        ]
        if not morphs:
            return None
        score, contributor_ids = max(morphs)
        subject_id = self._gallery.get_subject_id(subject_index)
        return GalleryAnomaly(AnomalyKind.MORPH, subject_id, contributor_ids, round(score, 2))

    def _detect_duplicate(self, subject_index: int) -> GalleryAnomaly | None:
        """Detect one face under several ids. Each pair is reported once, for the id that sorts last."""
        duplicate_scores = {
            self._gallery.get_subject_id(other_index): score
            for other_index, score in self.find_shared_faces(subject_index).items()
            if other_index < subject_index
            and self._is_same_person(subject_index, other_index)
            and self._detect_morph(other_index) is None
        }
        if not duplicate_scores:
            return None
        subject_id = self._gallery.get_subject_id(subject_index)
        score = max(duplicate_scores.values())
        return GalleryAnomaly(AnomalyKind.TWO_IDS, subject_id, sorted(duplicate_scores), round(score, 2))

    def _is_same_person(self, first_index: int, second_index: int) -> bool:
        """Return whether any portraits of the two subjects are more alike than look-alikes' portraits are."""
        gallery = self._gallery
        first = gallery.get_portrait_vectors(gallery.get_subject_rows(first_index))
        second = gallery.get_portrait_vectors(gallery.get_subject_rows(second_index))
        identity_score = compute_identity_scores(first, second, gallery.normalizer).max()
        return bool(identity_score > self._thresholds.identity_threshold)

    def _detect_mixed_identities(self, subject_index: int) -> GalleryAnomaly | None:
        vectors = self._gallery.get_portrait_vectors(self._gallery.get_subject_rows(subject_index))
        similarity = compute_split_similarity(vectors)
        if similarity >= self._thresholds.non_mated_threshold:
            return None
        subject_id = self._gallery.get_subject_id(subject_index)
        return GalleryAnomaly(AnomalyKind.TWO_FACES, subject_id, [], round(1 - similarity, 2))

    def _check_portraits(self, subject_index: int) -> list[PortraitCheck]:
        if subject_index not in self._checks_by_subject:
            rows = self._gallery.get_subject_rows(subject_index)
            self._checks_by_subject[subject_index] = [self._check_portrait(subject_index, row) for row in rows]
        return self._checks_by_subject[subject_index]

    def _check_portrait(self, subject_index: int, row: int) -> PortraitCheck:
        gallery = self._gallery
        template = gallery.templates[row]
        own_rows = {subject_index: gallery.get_subject_rows(subject_index)}
        pair_search = PairSearch.from_template(template, gallery, self._score_fusion, own_rows)
        shared_face_scores = _score_shared_faces(pair_search)
        contributor_ids = {gallery.get_subject_id(index) for index in shared_face_scores}

        detector_score = get_detector_score(template)
        is_morph = detector_score > MORPH_THRESHOLD
        if shared_face_scores or is_morph:
            decision = decide_outcome(compute_comparison_scores(pair_search, self._policy, None, None), self._policy)
            contributor_ids.update(decision.leads)
            is_partly_explained = (decision.morph_score or 0) > self._thresholds.morph_alert_threshold
            if len(decision.leads) == 2 or (is_partly_explained and detector_score > SHARED_FACE_MORPH_THRESHOLD):
                is_morph = True
        return PortraitCheck(shared_face_scores, detector_score if is_morph else None, sorted(contributor_ids))


def compute_split_similarity(vectors: np.ndarray) -> float:
    """Return the similarity between the last two clusters that single linkage merges, or 1 for a single vector.

    `vectors` are the normalized templates of one subject. A low result means that they show more than one person.
    """
    if len(vectors) < 2:
        return 1.0
    from scipy.cluster.hierarchy import linkage  # Slow to import, and every worker imports this module.

    similarities = compute_similarity(vectors, vectors)[np.triu_indices(len(vectors), k=1)]
    merges = linkage(1 - similarities.astype(np.float64), method="single")
    _, _, last_distance, _ = merges[-1]
    return 1 - float(last_distance)


def _score_shared_faces(pair_search: PairSearch) -> dict[int, float]:
    """Return the score of each shortlisted subject that exceeds both shared-face thresholds, by subject index."""
    pair_search.rank_candidates(None)  # Loads the shortlist into `loaded_references`.
    similar_references = {
        subject_index: reference
        for subject_index, reference in pair_search.loaded_references.items()
        if reference and compute_similarity(reference.vector, pair_search.photo_vector) > SHARED_FACE_SIMILARITY
    }
    scores = {index: pair_search.compute_score(reference, None) for index, reference in similar_references.items()}
    return {index: score for index, score in scores.items() if score > SHARED_FACE_SCORE}

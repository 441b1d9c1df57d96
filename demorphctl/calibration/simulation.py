"""Search simulated and real photos with no second contributor enrolled, so that any lead to one is a false lead."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from demorphctl.calibration.photos import SimulatedPhoto
from demorphctl.decision.policy import DecisionPolicy
from demorphctl.decision.scores import ComparisonScores
from demorphctl.search.fusion import ScoreFusion, compute_identity_scores
from demorphctl.search.gallery import Gallery
from demorphctl.search.identification import Probe, compute_comparison_scores, search_gallery
from demorphctl.search.normalization import compute_similarity
from demorphctl.search.pair_search import SHORTLIST_SIZE, PairSearch, ReferenceTemplate

_UNENROLLED_ID = "\0"
"""A claimed id that no subject can have."""


class PhotoKind(Enum):
    """The origin of a calibration case's photo."""

    MORPH = auto()
    BONA_FIDE = auto()
    REAL = auto()
    """A bona fide photo supplied with `calibrate --bona-fide`. The other kinds are simulated."""


class ApplicantData(Enum):
    """What is available about the applicant: a claimed id, an enrolled portrait, a live capture."""

    CLAIM_AND_PORTRAIT = auto()
    PORTRAIT = auto()
    CLAIM = auto()
    CLAIM_PORTRAIT_AND_LIVE_CAPTURE = auto()


@dataclass(frozen=True)
class CalibrationCase:
    """The scores of one search. The only correct lead is `applicant_id`, and only if the photo is a morph."""

    photo_kind: PhotoKind
    applicant_data: ApplicantData
    scores: ComparisonScores
    applicant_id: str | None


class CaseSimulator:
    """Generate calibration cases for `gallery`. One instance can be shared by several threads."""

    def __init__(self, gallery: Gallery, score_fusion: ScoreFusion) -> None:
        self._gallery = gallery
        self._score_fusion = score_fusion
        self._policy = DecisionPolicy(score_fusion.similarity_thresholds)
        # The index is built on first access. Without this access, each thread would build its own.
        self._index = gallery.index

    def simulate_cases(self, photo: SimulatedPhoto) -> list[CalibrationCase]:
        """Search `photo` once for each `ApplicantData` value, with the accomplice excluded from the gallery."""
        gallery = self._gallery
        subject_index = photo.applicant.subject_index
        excluded_rows = self._find_other_records(subject_index)
        if photo.accomplice:
            accomplice_index = photo.accomplice.subject_index
            excluded_rows |= self._find_other_records(accomplice_index)
            excluded_rows[accomplice_index] = gallery.get_subject_rows(accomplice_index)
        excluded_rows[subject_index] = gallery.get_subject_rows(subject_index)
        unenrolled_search = PairSearch.from_template(photo.template, gallery, self._score_fusion, excluded_rows)
        enrolled_search = PairSearch.from_template(photo.template, gallery, self._score_fusion, excluded_rows)
        enrolled_search.loaded_references[subject_index] = ReferenceTemplate(photo.applicant.reference, subject_index)

        subject_id = gallery.get_subject_id(subject_index)
        variants: list[tuple[ApplicantData, PairSearch, str | None, np.ndarray | None]] = [
            (ApplicantData.CLAIM_AND_PORTRAIT, enrolled_search, subject_id, None),
            (ApplicantData.PORTRAIT, enrolled_search, None, None),
            (ApplicantData.CLAIM, unenrolled_search, _UNENROLLED_ID, None),
        ]
        if not photo.accomplice:  # An honest live capture is from about the same day as the photo.
            live_vector = enrolled_search.photo_vector
            variants.append((ApplicantData.CLAIM_PORTRAIT_AND_LIVE_CAPTURE, enrolled_search, subject_id, live_vector))
        photo_kind = PhotoKind.MORPH if photo.accomplice else PhotoKind.BONA_FIDE
        cases = []
        for applicant_data, pair_search, claimed_id, live_capture in variants:
            scores = compute_comparison_scores(pair_search, self._policy, claimed_id, live_capture)
            cases.append(CalibrationCase(photo_kind, applicant_data, scores, subject_id))
        return cases

    def score_real_photo(self, probe: Probe) -> list[CalibrationCase]:
        """Search the bona fide `probe` without a claimed id and, if it shows a subject, as that subject's renewal."""
        photo_only_scores = search_gallery(probe, self._gallery, self._score_fusion, self._policy).scores
        if photo_only_scores.photo_only_pair is None:
            return []
        best_candidate = photo_only_scores.photo_only_pair.first
        subject_id = best_candidate.subject
        cases = [CalibrationCase(PhotoKind.REAL, ApplicantData.PORTRAIT, photo_only_scores, subject_id)]
        if best_candidate.identity_score > self._policy.similarity_thresholds.identity_threshold:
            scores = search_gallery(probe, self._gallery, self._score_fusion, self._policy, subject_id).scores
            cases.append(CalibrationCase(PhotoKind.REAL, ApplicantData.CLAIM_AND_PORTRAIT, scores, subject_id))
        return cases

    def _find_other_records(self, subject_index: int) -> dict[int, range]:
        """Return the portrait rows, by subject index, of the subject's other enrolments and of morphs of them.

        If these stayed in the gallery, a mated comparison with one of them would count as a false lead. Look-alikes
        must stay, since they are the cause of real false leads.
        """
        gallery = self._gallery
        score_fusion = self._score_fusion
        thresholds = score_fusion.similarity_thresholds
        vector = gallery.get_reference(subject_index)
        query = score_fusion.build_query(vector, gallery.normalizer)
        nearest_indices = self._index.find_nearest(query, SHORTLIST_SIZE).tolist()
        references = np.array(gallery.get_references(nearest_indices))
        is_mated = compute_identity_scores(references, vector, gallery.normalizer) > thresholds.identity_threshold
        is_similar = compute_similarity(references, vector) > thresholds.non_mated_threshold
        return {
            index: gallery.get_subject_rows(index)
            for position, index in enumerate(nearest_indices)
            if is_mated[position] or (is_similar[position] and self._is_enrolled_morph(index))
        }

    def _is_enrolled_morph(self, subject_index: int) -> bool:
        template = self._gallery.templates[self._gallery.get_subject_rows(subject_index)[0]]
        threshold = self._score_fusion.similarity_thresholds.unattributed_morph_alert_threshold
        return (
            subject_index in self._gallery.morph_subjects
            or self._score_fusion.compute_morph_score(template) > threshold
        )

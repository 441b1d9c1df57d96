"""A fast test of whether any of a set of faces could be in a stored case, so that few cases need a full search."""

from statistics import NormalDist

import numpy as np

from demorphctl.cases.template_store import SearchableCase
from demorphctl.search.fusion import ScoreFusion
from demorphctl.search.gallery import Gallery

_MAX_EXPECTED_RANK = 8
"""A lead scores far above the other subjects, so the embeddings alone would give it this rank or better."""
_COHORT_SIZE = 512


class CasePrefilter:
    """Select the cases in which one of `face_embeddings` would rank among the best candidates of `gallery`.

    `face_embeddings` has one row for each face: the embedding columns of its normalized template.
    """

    def __init__(self, gallery: Gallery, score_fusion: ScoreFusion, face_embeddings: np.ndarray) -> None:
        self._gallery = gallery
        self._score_fusion = score_fusion
        self._face_embeddings = face_embeddings
        embedding_dim = face_embeddings.shape[1]
        cohort_embeddings = gallery.templates[gallery.sample_rows(_COHORT_SIZE), :embedding_dim]
        self._cohort_embeddings = gallery.normalizer.center_and_normalize_embeddings(cohort_embeddings)
        # The rank is estimated from the z-score, assuming that non-mated scores are normally distributed.
        rank_quantile = max(0.5, 1 - _MAX_EXPECTED_RANK / max(len(gallery), 1))
        self._min_z_score = NormalDist().inv_cdf(rank_quantile)

    def accept_case(self, searchable: SearchableCase) -> bool:
        """Return whether a face may be in the photo, or in its residual after a likely contributor is projected out."""
        normalizer = self._gallery.normalizer
        photo_vector = normalizer.center_and_normalize(searchable.photo_template)
        residuals = [
            normalizer.compute_residual(photo_vector, contributor_vector)
            for contributor_vector in self._collect_likely_contributors(searchable)
        ]
        queries = np.array(
            [self._score_fusion.build_query(vector, normalizer) for vector in (photo_vector, *residuals)]
        )
        thresholds = 0
        if len(self._cohort_embeddings):
            thresholds = self._min_z_score * (self._cohort_embeddings @ queries.T).std(axis=0)
        return bool((self._face_embeddings @ queries.T > thresholds).any())

    def _collect_likely_contributors(self, searchable: SearchableCase) -> list[np.ndarray]:
        """Return the vectors of the claimed applicant, the first candidate and the live capture, where they exist."""
        subject_ids = {searchable.case.applicant}
        if searchable.verdict.candidates:
            subject_ids.add(searchable.verdict.candidates[0].subject)
        subject_indices = map(self._gallery.get_subject_index, subject_ids)
        vectors = [self._gallery.get_reference(index) for index in subject_indices if index is not None]
        if searchable.live_template is not None:
            vectors.append(self._gallery.normalizer.center_and_normalize(searchable.live_template))
        return vectors

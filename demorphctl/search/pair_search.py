"""Search for the two people who together best explain a photo.

A morph's template is approximately a mixture of its contributors' templates. Projecting one contributor out leaves a
*residual*, and a search with the residual finds the other.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from demorphctl.decision.scores import ContributorPair, ContributorScores
from demorphctl.search.fusion import ScoreFusion, compute_identity_scores
from demorphctl.search.gallery import Gallery
from demorphctl.search.normalization import compute_similarity

SHORTLIST_SIZE = 64
"""The number of subjects that are retrieved by their embeddings. Only these are compared by texture."""
COHORT_RANKS = slice(2, 22)
"""Scores are relative to the mean score at these ranks. The top two are left out, since both may be mated."""


@dataclass(frozen=True, eq=False)
class ReferenceTemplate:
    """The normalized template of a possible contributor."""

    vector: np.ndarray
    subject_index: int | None = None
    """None for a person who is not enrolled."""


@dataclass(frozen=True)
class CandidateList:
    """The candidates for `residual`, best first."""

    candidates: list[ReferenceTemplate]
    residual: np.ndarray
    cohort_mean: float

    @property
    def best_candidate(self) -> ReferenceTemplate | None:
        return self.candidates[0] if self.candidates else None


class PairSearch:
    """The search of one gallery for one photo. References and candidate lists are cached."""

    def __init__(
        self,
        photo_vector: np.ndarray,
        morph_score: float,
        gallery: Gallery,
        score_fusion: ScoreFusion,
        excluded_rows: Mapping[int, Collection[int]],
    ) -> None:
        """Prepare a search for the normalized template `photo_vector`.

        `morph_score` is from the photo alone. `excluded_rows` maps a subject index to the rows of the portraits that
        the search must ignore.
        """
        self.photo_vector = photo_vector
        self.morph_score = morph_score
        self.gallery = gallery
        self.score_fusion = score_fusion
        self.excluded_rows = excluded_rows
        self.loaded_references: dict[int, ReferenceTemplate | None] = {}
        """The result of `get_reference` for each subject index that has been shortlisted or requested."""
        self.look_alikes: set[int] = set()
        """Subjects whom a live capture has shown not to be the applicant, however similar their portraits are."""
        self._thresholds = score_fusion.similarity_thresholds
        self._candidate_lists: dict[ReferenceTemplate | None, CandidateList] = {}

    @classmethod
    def from_template(
        cls,
        template: np.ndarray,
        gallery: Gallery,
        score_fusion: ScoreFusion,
        excluded_rows: Mapping[int, Collection[int]] | None = None,
    ) -> Self:
        """Prepare a search for the unnormalized `template`."""
        photo_vector = gallery.normalizer.center_and_normalize(template)
        return cls(photo_vector, score_fusion.compute_morph_score(template), gallery, score_fusion, excluded_rows or {})

    def get_reference(self, subject_index: int) -> ReferenceTemplate | None:
        """Return the reference of `subject_index`, or None if all of the subject's portraits are excluded."""
        return self._get_references([subject_index])[0]

    def find_pair_from_applicant(self, applicant: ReferenceTemplate) -> ContributorPair:
        """Pair `applicant` with the best candidate for the residual that they leave."""
        partner = self.rank_candidates(applicant).best_candidate
        return ContributorPair(
            first=self._score_contributor(applicant, partner),
            second=self._score_contributor(partner, applicant) if partner else None,
        )

    def find_pair_from_photo(self) -> ContributorPair | None:
        """Find the best pair with no contributor known. Return None if there is no candidate.

        The search starts from the rank-one candidate. If another subject fits better beside that candidate's partner,
        it starts again from that subject.
        """
        first = self.rank_candidates(None).best_candidate
        if first is None:
            return None
        partner = self.rank_candidates(first).best_candidate
        if partner is not None:
            first = self.rank_candidates(partner).best_candidate or first
        pair = self.find_pair_from_applicant(first)
        return replace(pair, first_unpaired_score=self.compute_score(first, None))

    def rank_candidates(self, known_contributor: ReferenceTemplate | None) -> CandidateList:
        """Return the candidates for the photo with `known_contributor` projected out, or for the whole photo."""
        if known_contributor not in self._candidate_lists:
            self._candidate_lists[known_contributor] = self._build_candidate_list(known_contributor)
        return self._candidate_lists[known_contributor]

    def compute_score(self, reference: ReferenceTemplate, known_contributor: ReferenceTemplate | None) -> float:
        """Return the cohort-normalized score of `reference` against the residual that `known_contributor` leaves.

        Unlike a similarity, this score is not inflated for a face that has many look-alikes in the gallery.
        """
        candidate_list = self.rank_candidates(known_contributor)
        scores = self._score_references(candidate_list.residual, [reference], reference.vector[None])
        return float(scores[0]) - candidate_list.cohort_mean

    def _score_references(
        self, residual: np.ndarray, references: list[ReferenceTemplate], vectors: np.ndarray
    ) -> np.ndarray:
        """Return the fused score of each of `references`, lowered where it lies in a crowded part of the gallery."""
        scores = self.score_fusion.compute_scores(residual, vectors, self.gallery.normalizer)
        crowding = self.gallery.get_crowding([reference.subject_index for reference in references], vectors)
        return np.asarray(scores - self.score_fusion.crowding_weight * crowding)

    def _get_references(self, subject_indices: list[int]) -> list[ReferenceTemplate | None]:
        missing_indices = [index for index in subject_indices if index not in self.loaded_references]
        for index, vector in zip(missing_indices, self.gallery.get_references(missing_indices), strict=True):
            if index in self.excluded_rows:
                self.loaded_references[index] = self._fuse_remaining_portraits(index)
            else:
                self.loaded_references[index] = ReferenceTemplate(vector, index)
        return [self.loaded_references[index] for index in subject_indices]

    def _fuse_remaining_portraits(self, subject_index: int) -> ReferenceTemplate | None:
        excluded_rows = self.excluded_rows[subject_index]
        rows = [row for row in self.gallery.get_subject_rows(subject_index) if row not in excluded_rows]
        return ReferenceTemplate(self.gallery.fuse_portraits(rows), subject_index) if rows else None

    def _build_candidate_list(self, known_contributor: ReferenceTemplate | None) -> CandidateList:
        normalizer = self.gallery.normalizer
        residual = self.photo_vector
        if known_contributor:
            residual = normalizer.compute_residual(self.photo_vector, known_contributor.vector)

        shortlist = self._fetch_shortlist(residual, known_contributor)
        vectors = np.array([reference.vector for reference in shortlist], np.float32).reshape(-1, len(residual))
        scores = self._score_references(residual, shortlist, vectors)
        order = np.argsort(-scores, kind="stable")
        if self.gallery.morph_subjects:
            order = order[~self._find_morphs_of_contributors(shortlist, vectors)[order]]

        # A person who is enrolled under several ids takes only the best of their ranks, and is never their own partner.
        identity_scores = compute_identity_scores(vectors, vectors, normalizer)
        is_mated = identity_scores[order][:, order] > self._thresholds.identity_threshold
        is_duplicate = np.triu(is_mated, 1).any(axis=0)
        if known_contributor:
            is_duplicate |= self._find_duplicates_of(known_contributor, shortlist, vectors)[order]
        order = order[~is_duplicate]

        cohort_scores = scores[order[COHORT_RANKS]]
        cohort_mean = float(cohort_scores.mean()) if len(cohort_scores) else 0
        return CandidateList([shortlist[index] for index in order], residual, cohort_mean)

    def _fetch_shortlist(
        self, residual: np.ndarray, known_contributor: ReferenceTemplate | None
    ) -> list[ReferenceTemplate]:
        """Return the references whose embeddings are nearest to `residual`, other than `known_contributor`."""
        query = self.score_fusion.build_query(residual, self.gallery.normalizer)
        subject_indices = self.gallery.index.find_nearest(query, SHORTLIST_SIZE + len(self.excluded_rows))
        known_index = known_contributor.subject_index if known_contributor else None
        references = self._get_references(subject_indices.tolist())
        return [reference for reference in references if reference and reference.subject_index != known_index]

    def _find_morphs_of_contributors(self, shortlist: list[ReferenceTemplate], vectors: np.ndarray) -> np.ndarray:
        """Return a mask over `shortlist` of the enrolled morphs of any subject who is mated with the photo.

        Such a morph resembles the photo whether or not its holder contributed. `vectors` are those of `shortlist`.
        """
        morph_subjects = self.gallery.morph_subjects
        is_morph = np.array([reference.subject_index in morph_subjects for reference in shortlist], bool)
        excluded_vectors = [
            self.gallery.get_reference(index) for index in self.excluded_rows if index not in morph_subjects
        ]
        bona_fide_vectors = np.vstack([vectors[~is_morph], *excluded_vectors])
        is_mated = compute_similarity(bona_fide_vectors, self.photo_vector) > self._thresholds.mated_threshold
        is_similar = compute_similarity(vectors, bona_fide_vectors[is_mated]) > self._thresholds.non_mated_threshold
        return np.asarray(is_morph & is_similar.any(axis=1))

    def _find_duplicates_of(
        self, contributor: ReferenceTemplate, shortlist: list[ReferenceTemplate], vectors: np.ndarray
    ) -> np.ndarray:
        """Return a mask over `shortlist` of the other enrolments of `contributor`, and of the enrolled morphs of them.

        Such a morph resembles every photo of `contributor`. `vectors` are those of `shortlist`.
        """
        aliases = () if contributor.subject_index is None else self.gallery.aliases.get(contributor.subject_index, ())
        identity_scores = compute_identity_scores(vectors, contributor.vector, self.gallery.normalizer)
        is_duplicate = identity_scores > self._thresholds.identity_threshold
        is_similar = compute_similarity(vectors, contributor.vector) > self._thresholds.min_contributor_similarity
        for position, reference in enumerate(shortlist):
            if reference.subject_index in self.look_alikes:
                is_duplicate[position] = False
            elif reference.subject_index in aliases:
                is_duplicate[position] = True
            elif reference.subject_index in self.gallery.morph_subjects:
                is_duplicate[position] = is_similar[position]
        return is_duplicate

    def _score_contributor(self, reference: ReferenceTemplate, partner: ReferenceTemplate | None) -> ContributorScores:
        similarity = float(compute_similarity(reference.vector, self.photo_vector))
        return ContributorScores(
            subject=None if reference.subject_index is None else self.gallery.get_subject_id(reference.subject_index),
            score=self.compute_score(reference, partner),
            similarity=similarity,
            identity_score=float(compute_identity_scores(reference.vector, self.photo_vector, self.gallery.normalizer)),
            residual_similarity=float(compute_similarity(reference.vector, self.rank_candidates(partner).residual)),
            morph_score=self.score_fusion.contributor_morph_model(self.morph_score, similarity),
        )

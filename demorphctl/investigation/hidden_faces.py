"""Estimate the hidden contributor of each stored morph, and link the morphs in which it is the same person.

That person need not be enrolled.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from demorphctl.calibration.tails import ExponentialTail
from demorphctl.cases.context import SearchContext
from demorphctl.cases.template_store import SearchableCase
from demorphctl.search.fusion import ScoreFusion
from demorphctl.search.gallery import Gallery
from demorphctl.search.normalization import compute_similarity
from demorphctl.search.pair_search import PairSearch, ReferenceTemplate

MIN_MORPH_SCORE = -2.0
"""A photo with a lower morph score is treated as bona fide, with no hidden face. 1% of the `dev` morphs score lower."""
SAME_PHOTO_SIMILARITY = 0.95
"""Copies of one photo exceed this similarity. Two morphs of the same pair of people do not."""
_GALLERY_COPY_SIMILARITY = 0.97
"""A reference that is at least this similar to a photo is treated as a copy of it."""
_BLOCK_SIZE = 1024
_MERGE_THRESHOLD_RATIO = 0.95
"""Two groups merge if their mean score exceeds this fraction of the link threshold. Set on the `dev` trials."""


class HiddenFace(NamedTuple):
    """The embedding columns of normalized vectors. Texture would match only if one source photo was used twice."""

    photo: np.ndarray
    residual: np.ndarray
    """The photo with the known contributor projected out, or the photo itself if no contributor is known."""
    applicant_id: str | None
    known_contributor: np.ndarray
    """The known contributor, or the photo itself if there is none."""
    has_known_contributor: bool


class FaceLinks(NamedTuple):
    """The result of `link_hidden_faces`. Faces are identified by their indices in its argument."""

    groups: list[list[int]]
    """Each group has two or more faces."""
    scores: dict[int, float]
    """The score of each grouped face's best link."""
    threshold: float


class _Link(NamedTuple):
    score: float
    first_index: int
    second_index: int


def find_known_contributor(searchable: SearchableCase, context: SearchContext) -> ReferenceTemplate | None:
    """Return the person whom the verdict found in the photo: the applicant, or else a subject who is clearly in it.

    If the live capture and the first candidate are the same person, their vectors are fused.
    """
    verdict = searchable.verdict
    gallery = context.gallery
    thresholds = context.policy.similarity_thresholds
    photo_vector = gallery.normalizer.center_and_normalize(searchable.photo_template)

    vectors = []
    if searchable.live_template is not None:
        vectors.append(gallery.normalizer.center_and_normalize(searchable.live_template))
    subject_index = gallery.get_subject_index(verdict.candidates[0].subject) if verdict.candidates else None
    if subject_index is not None:
        reference = gallery.get_reference(subject_index)
        # Projecting out a copy of the photo would leave no residual.
        if compute_similarity(reference, photo_vector) < _GALLERY_COPY_SIMILARITY:
            vectors.append(reference)

    is_applicant_known = verdict.mode == "applicant_known"
    min_similarity = thresholds.min_contributor_similarity if is_applicant_known else thresholds.mated_threshold
    vectors = [vector for vector in vectors if compute_similarity(vector, photo_vector) > min_similarity]
    vectors.sort(key=lambda vector: -compute_similarity(vector, photo_vector))
    mated_vectors = [
        vector for vector in vectors if compute_similarity(vector, vectors[0]) > thresholds.non_mated_threshold
    ]
    if not mated_vectors:
        return None
    return ReferenceTemplate(gallery.normalizer.normalize_channels(np.sum(mated_vectors, axis=0)))


def extract_hidden_face(searchable: SearchableCase, context: SearchContext) -> HiddenFace | None:
    """Return the hidden face of a case, or `None` if its verdict has a lead or the photo appears to be bona fide."""
    if searchable.verdict.leads or searchable.verdict.matched:
        return None
    if context.score_fusion.compute_morph_score(searchable.photo_template) < MIN_MORPH_SCORE:
        return None

    normalizer = context.gallery.normalizer
    columns = normalizer.layout.embedding_columns
    photo_vector = normalizer.center_and_normalize(searchable.photo_template)
    applicant_id = searchable.case.applicant
    contributor = find_known_contributor(searchable, context)
    if contributor is None:
        return HiddenFace(photo_vector[columns], photo_vector[columns], applicant_id, photo_vector[columns], False)
    residual = normalizer.compute_residual(photo_vector, contributor.vector)
    return HiddenFace(photo_vector[columns], residual[columns], applicant_id, contributor.vector[columns], True)


def link_hidden_faces(
    faces: Sequence[HiddenFace],
    gallery: Gallery,
    score_fusion: ScoreFusion,
    non_mated_tails: Sequence[ExponentialTail],
    false_link_rate: float,
) -> FaceLinks:
    """Group `faces` by person. `false_link_rate` is the fraction of them that may get a false link.

    `non_mated_tails` is `Calibration.link_tails`. Whole photos score higher by chance than residuals do, so their
    scores are lowered to the scale of one threshold.
    """
    residuals = np.array([face.residual for face in faces])
    queries = score_fusion.build_query(residuals, gallery.normalizer)
    thresholds = np.array([tail.get_quantile(false_link_rate / (len(faces) - 1)) for tail in non_mated_tails])
    threshold = float(thresholds[0])
    is_whole_photo = np.array([not face.has_known_contributor for face in faces], int)

    def compute_scores(rows: slice | list[int], columns: slice | list[int]) -> np.ndarray:
        pair_thresholds = thresholds[is_whole_photo[rows, None] + is_whole_photo[columns]]
        return np.asarray(queries[rows] @ residuals[columns].T - (pair_thresholds - threshold))

    links = []
    for start in range(0, len(faces), _BLOCK_SIZE):
        block_scores = np.triu(compute_scores(slice(start, start + _BLOCK_SIZE), slice(None)), start + 1)
        for row, second_index in np.argwhere(block_scores > threshold).tolist():
            if _is_independent_pair(faces[start + row], faces[second_index], score_fusion):
                links.append(_Link(float(block_scores[row, second_index]), start + row, second_index))

    group_by_face = [[index] for index in range(len(faces))]
    best_scores: dict[int, float] = {}
    for link in sorted(links, reverse=True):
        first_group = group_by_face[link.first_index]
        second_group = group_by_face[link.second_index]
        if first_group is second_group:
            continue
        # Average linkage, because with single linkage one false link would chain two people's morphs together.
        if compute_scores(first_group, second_group).mean() > _MERGE_THRESHOLD_RATIO * threshold:
            first_group.extend(second_group)
            for index in second_group:
                group_by_face[index] = first_group
            best_scores.setdefault(link.first_index, link.score)
            best_scores.setdefault(link.second_index, link.score)
    # Each group is listed once, at the index of its first member.
    groups = [sorted(group) for index, group in enumerate(group_by_face) if len(group) > 1 and index == group[0]]
    return FaceLinks(groups, best_scores, threshold)


def identify_hidden_face(group: Sequence[HiddenFace], context: SearchContext, threshold: float) -> str | None:
    """Return the subject whose score against the mean residual of `group` exceeds `threshold`, if there is one.

    The applicants and cameras differ from morph to morph, so the mean is closer to the hidden contributor than any
    single residual.
    """
    gallery = context.gallery
    layout = gallery.normalizer.layout
    residual_sum = np.zeros(layout.template_dim, np.float32)
    residual_sum[layout.embedding_columns] = np.sum([face.residual for face in group], axis=0)
    mean_residual = gallery.normalizer.normalize_channels(residual_sum)
    pair_search = PairSearch(mean_residual, 0, gallery, context.score_fusion, excluded_rows={})
    candidates = pair_search.rank_candidates(None).candidates
    if not candidates:
        return None
    best = candidates[0]
    mated_threshold = context.policy.similarity_thresholds.mated_threshold
    is_applicant = any(compute_similarity(face.known_contributor, best.vector) > mated_threshold for face in group)
    if best.subject_index is not None and not is_applicant and pair_search.compute_score(best, None) > threshold:
        return gallery.get_subject_id(best.subject_index)
    return None


def _is_independent_pair(first: HiddenFace, second: HiddenFace, score_fusion: ScoreFusion) -> bool:
    """Return whether `first` and `second` come from different photos of different applicants.

    Two photos of one applicant have similar residuals because of that person's aging, not because of a hidden face.
    """
    if first.applicant_id is not None and first.applicant_id == second.applicant_id:
        return False
    mated_threshold = score_fusion.similarity_thresholds.mated_threshold
    if compute_similarity(first.known_contributor, second.known_contributor) > mated_threshold:
        return False
    return bool(compute_similarity(first.photo, second.photo) <= SAME_PHOTO_SIMILARITY)

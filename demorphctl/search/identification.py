"""Search the gallery for the contributors to one probe. `search_gallery` is the entry point."""

from dataclasses import dataclass, replace

import numpy as np

from demorphctl.decision.decision import Decision
from demorphctl.decision.identity import ApplicantIdentity, is_applicant_in_photo, resolve_applicant_identity
from demorphctl.decision.outcome import decide_outcome
from demorphctl.decision.policy import DecisionPolicy
from demorphctl.decision.scores import ComparisonScores, IdentityComparisons, LiveCaptureCandidate
from demorphctl.faces.face import AlignedFace
from demorphctl.faces.near_duplicates import NEAR_DUPLICATE_CORRELATION, compute_detail_correlation
from demorphctl.search.fusion import ScoreFusion, compute_identity_scores
from demorphctl.search.gallery import Gallery
from demorphctl.search.index import select_top_indices
from demorphctl.search.normalization import compute_similarity
from demorphctl.search.pair_search import PairSearch, ReferenceTemplate
from demorphctl.search.templates import compute_embedding_norm

MIN_EMBEDDING_NORM = 0.43
"""Quality threshold. Every photo and portrait of the `dev` trials passes; a masked or heavily blurred face does not."""
_MIN_COPY_SIMILARITY = 0.8
"""Every near-duplicate exceeds this similarity, so pixels are compared only above it."""
_MAX_COPY_MISMATCHES = 8
"""The search for near-duplicates stops after this many portraits have failed the pixel comparison."""


@dataclass(frozen=True)
class Probe:
    """A face from outside the gallery, with its template."""

    face: AlignedFace
    template: np.ndarray


@dataclass(frozen=True)
class SearchResult:
    """The decision for one probe, with the intermediate results that led to it."""

    decision: Decision
    scores: ComparisonScores
    applicant: ApplicantIdentity
    pair_search: PairSearch


def is_searchable(probe: Probe) -> bool:
    """Return whether the quality of `probe` is sufficient for a comparison."""
    return compute_embedding_norm(probe.template) >= MIN_EMBEDDING_NORM


def search_gallery(
    photo: Probe,
    gallery: Gallery,
    score_fusion: ScoreFusion,
    policy: DecisionPolicy,
    claimed_id: str | None = None,
    live_template: np.ndarray | None = None,
) -> SearchResult:
    """Search `gallery` for the contributors to `photo`, and decide the outcome under `policy`.

    `claimed_id` is the subject id that the applicant claims, and `live_template` the template of their live capture.
    Enrolled near-duplicates of `photo` are reported, and excluded from the search.
    """
    live_vector = None if live_template is None else gallery.normalizer.center_and_normalize(live_template)
    pair_search = PairSearch.from_template(photo.template, gallery, score_fusion)
    copy_rows = find_gallery_copies(photo.face, pair_search)
    if copy_rows:
        pair_search = PairSearch.from_template(photo.template, gallery, score_fusion, excluded_rows=copy_rows)

    scores = compute_comparison_scores(pair_search, policy, claimed_id, live_vector)
    scores = replace(scores, gallery_copies=tuple(sorted(map(gallery.get_subject_id, copy_rows))))
    decision = decide_outcome(scores, policy)
    return SearchResult(decision, scores, resolve_applicant_identity(scores.identities, policy), pair_search)


def find_gallery_copies(face: AlignedFace, pair_search: PairSearch) -> dict[int, list[int]]:
    """Return, by subject index, the portrait rows that are near-duplicates of `face`, possibly resized or mirrored.

    Such a portrait matches the photo whoever is in it, so it is no evidence of a contribution.
    """
    gallery = pair_search.gallery
    mated_threshold = pair_search.score_fusion.similarity_thresholds.mated_threshold
    pair_search.rank_candidates(None)  # Fills `loaded_references` with the shortlist.
    portraits = [
        (subject_index, row)
        for subject_index, reference in pair_search.loaded_references.items()
        if reference and compute_similarity(reference.vector, pair_search.photo_vector) > mated_threshold
        for row in gallery.get_subject_rows(subject_index)
    ]
    portrait_vectors = gallery.get_portrait_vectors([row for _, row in portraits])
    similarities = compute_similarity(portrait_vectors, pair_search.photo_vector)

    copy_rows: dict[int, list[int]] = {}
    mismatch_count = 0
    for index in select_top_indices(similarities, len(similarities)):
        if similarities[index] <= _MIN_COPY_SIMILARITY or mismatch_count == _MAX_COPY_MISMATCHES:
            break
        subject_index, row = portraits[index]
        if _is_near_duplicate(face, gallery.load_face(row).pixels):
            copy_rows.setdefault(subject_index, []).append(row)
        else:
            mismatch_count += 1
    return copy_rows


def compute_comparison_scores(
    pair_search: PairSearch, policy: DecisionPolicy, claimed_id: str | None, live_vector: np.ndarray | None
) -> ComparisonScores:
    """Resolve the applicant's identity, then search from the applicant and, if they are absent, from the photo.

    `live_vector` is the normalized template of the live capture.
    """
    identities = _compare_identities(pair_search, claimed_id, live_vector)
    applicant = resolve_applicant_identity(identities, policy)
    _record_look_alike(pair_search, identities, applicant)
    applicant_reference = _build_applicant_reference(pair_search, applicant, live_vector)
    applicant_pair = pair_search.find_pair_from_applicant(applicant_reference) if applicant_reference else None

    morph_score = pair_search.morph_score
    photo_only_pair = None
    if not is_applicant_in_photo(applicant_pair, morph_score, policy.similarity_thresholds):
        photo_only_pair = pair_search.find_pair_from_photo()
    return ComparisonScores(identities, applicant_pair, photo_only_pair, morph_score)


def _is_near_duplicate(face: AlignedFace, aligned_crop: np.ndarray) -> bool:
    mirrored_crop = aligned_crop[:, ::-1]
    return any(
        compute_detail_correlation(face, crop) > NEAR_DUPLICATE_CORRELATION for crop in (aligned_crop, mirrored_crop)
    )


def _compare_identities(
    pair_search: PairSearch, claimed_id: str | None, live_vector: np.ndarray | None
) -> IdentityComparisons:
    claimed_reference = _find_reference(pair_search, claimed_id)
    claimed_vector = claimed_reference.vector if claimed_reference else None
    live_candidate = None
    if live_vector is not None:
        live_candidate = _find_live_candidate(pair_search, live_vector, claimed_reference)
    return IdentityComparisons(
        claimed_id=claimed_id,
        claimed_to_photo=_compute_optional_similarity(claimed_vector, pair_search.photo_vector),
        live_to_photo=_compute_optional_similarity(live_vector, pair_search.photo_vector),
        live_to_claimed=_compute_optional_similarity(live_vector, claimed_vector),
        live_candidate=live_candidate,
    )


def _find_live_candidate(
    pair_search: PairSearch, live_vector: np.ndarray, claimed_reference: ReferenceTemplate | None
) -> LiveCaptureCandidate | None:
    """Return the rank-one candidate for `live_vector`, excluding the subject of `claimed_reference`."""
    gallery = pair_search.gallery
    excluded_rows = dict(pair_search.excluded_rows)
    if claimed_reference and claimed_reference.subject_index is not None:
        excluded_rows[claimed_reference.subject_index] = gallery.get_subject_rows(claimed_reference.subject_index)
    live_search = PairSearch(live_vector, 0, gallery, pair_search.score_fusion, excluded_rows)
    candidate = live_search.rank_candidates(None).best_candidate
    if candidate is None or candidate.subject_index is None:
        return None
    residual_similarity = None
    if claimed_reference:
        residual = gallery.normalizer.compute_residual(live_vector, claimed_reference.vector)
        candidate_residual = gallery.normalizer.compute_residual(candidate.vector, claimed_reference.vector)
        residual_similarity = float(compute_similarity(candidate_residual, residual))
    return LiveCaptureCandidate(
        subject=gallery.get_subject_id(candidate.subject_index),
        identity_score=float(compute_identity_scores(candidate.vector, live_vector, gallery.normalizer)),
        residual_similarity=residual_similarity,
    )


def _record_look_alike(pair_search: PairSearch, identities: IdentityComparisons, applicant: ApplicantIdentity) -> None:
    """Allow the live capture's nearest subject as a second contributor, if the capture is not of that subject."""
    candidate = identities.live_candidate
    if candidate is None or applicant.live_subject is not None:
        return
    threshold = pair_search.score_fusion.similarity_thresholds.identity_threshold
    subject_index = pair_search.gallery.get_subject_index(candidate.subject)
    if subject_index is not None and candidate.identity_score <= threshold:
        pair_search.look_alikes.add(subject_index)


def _build_applicant_reference(
    pair_search: PairSearch, applicant: ApplicantIdentity, live_vector: np.ndarray | None
) -> ReferenceTemplate | None:
    """Return the template that represents `applicant`: their portraits, their live capture, or the fusion of both."""
    reference = _find_reference(pair_search, applicant.reference_subject)
    if live_vector is None or not applicant.uses_live_capture:
        return reference
    if reference is None:
        return ReferenceTemplate(live_vector)
    # Two capture sessions represent a person better than either does alone.
    return replace(reference, vector=pair_search.gallery.normalizer.normalize_channels(reference.vector + live_vector))


def _find_reference(pair_search: PairSearch, subject_id: str | None) -> ReferenceTemplate | None:
    subject_index = pair_search.gallery.get_subject_index(subject_id)
    return None if subject_index is None else pair_search.get_reference(subject_index)


def _compute_optional_similarity(first: np.ndarray | None, second: np.ndarray | None) -> float | None:
    if first is None or second is None:
        return None
    return float(compute_similarity(first, second))

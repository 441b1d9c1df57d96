"""Resolve the applicant's identity from the claimed id, the live capture and the gallery."""

from dataclasses import dataclass

from demorphctl.decision.policy import DecisionPolicy, SimilarityThresholds
from demorphctl.decision.scores import ContributorPair, IdentityComparisons


@dataclass(frozen=True)
class ApplicantIdentity:
    """Who the applicant is, and which faces the search for a second contributor starts from."""

    applicant_id: str | None
    """The claimed id, or else `live_subject`."""
    reference_subject: str | None
    """The enrolled subject whose portraits the search starts from."""
    uses_live_capture: bool
    """Whether the search starts from the live capture, alone or fused with the portraits of `reference_subject`."""
    live_subject: str | None
    """The subject identified in the live capture, other than the claimed id."""
    is_impostor: bool
    """Whether the live capture is non-mated with the portraits that are enrolled under the claimed id."""

    @property
    def has_face(self) -> bool:
        return self.uses_live_capture or self.reference_subject is not None


def resolve_applicant_identity(identities: IdentityComparisons, policy: DecisionPolicy) -> ApplicantIdentity:
    """Apply the thresholds of `policy` to `identities`, and return who the applicant is."""
    thresholds = policy.similarity_thresholds
    live_subject = identify_live_subject(identities, thresholds)
    is_impostor = False
    uses_live_capture = identities.live_to_photo is not None

    if identities.claimed_to_photo is None:  # No id is claimed, or it has no usable portrait.
        reference_subject = live_subject
    elif _is_claim_accepted(identities.live_to_claimed, live_subject, thresholds):
        reference_subject = identities.claimed_id
    else:
        # The application involves two people. If the id's holder is in the photo, the person in the live capture may
        # be the second contributor, so the search must not start from them.
        is_impostor = True
        is_holder_in_photo = identities.claimed_to_photo >= thresholds.min_contributor_similarity
        reference_subject = identities.claimed_id if is_holder_in_photo else live_subject
        uses_live_capture = not is_holder_in_photo

    return ApplicantIdentity(
        applicant_id=identities.claimed_id or live_subject,
        reference_subject=reference_subject,
        uses_live_capture=uses_live_capture,
        live_subject=live_subject,
        is_impostor=is_impostor,
    )


def is_applicant_in_photo(pair: ContributorPair | None, morph_score: float, thresholds: SimilarityThresholds) -> bool:
    """Return whether the applicant, `pair.first`, is in the photo and does not merely resemble someone who is.

    `morph_score` is computed from the photo alone. A contributor to a morph may have a low similarity to it, but the
    subject of a photo that looks bona fide must pass the higher non-mated threshold.
    """
    if pair is None:
        return False
    applicant = pair.first
    min_similarity = thresholds.min_contributor_similarity if morph_score > 0 else thresholds.non_mated_threshold
    if max(applicant.similarity, applicant.residual_similarity) < min_similarity:
        return False
    if pair.second is not None and pair.second.similarity > max(applicant.similarity, thresholds.mated_threshold):
        # Another subject fits the photo better, so the applicant must still be present in the residual.
        return applicant.residual_similarity >= thresholds.min_residual_similarity
    return True


def identify_live_subject(identities: IdentityComparisons, thresholds: SimilarityThresholds) -> str | None:
    """Return the subject whom the live capture shows, other than the claimed id, or None."""
    candidate = identities.live_candidate
    if candidate is None or candidate.identity_score <= thresholds.identity_threshold:
        return None
    if candidate.residual_similarity is not None and candidate.residual_similarity < thresholds.min_residual_similarity:
        return None
    return candidate.subject


def _is_claim_accepted(
    live_to_claimed: float | None, live_subject: str | None, thresholds: SimilarityThresholds
) -> bool:
    """Return whether the live capture, if there is one, is consistent with the claimed id's portraits.

    A similarity between the two thresholds is attributed to aging, unless the live capture is identified as another
    subject, `live_subject`.
    """
    if live_to_claimed is None:
        return True
    return live_to_claimed >= (thresholds.mated_threshold if live_subject else thresholds.non_mated_threshold)

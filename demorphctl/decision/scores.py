"""The comparison scores of one case, before any threshold is applied.

A *similarity* compares two faces. It ranges from about 0 (non-mated) to 1, and has the same scale in every gallery.
An *identity score* is a similarity that matching skin texture raises, which tells a second record from a look-alike.
A *score* is normalized against a cohort from the gallery, so its thresholds come from that gallery's calibration.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class LiveCaptureCandidate:
    """The rank-one candidate for the live capture, with the claimed id excluded from the search."""

    subject: str
    identity_score: float
    residual_similarity: float | None = None
    """Similarity to the live capture with the claimed id's reference projected out, if there is one. A second record
    of the applicant explains a part of what is left, and a look-alike of the applicant does not."""


@dataclass(frozen=True)
class IdentityComparisons:
    """Pairwise similarities of the claimed id's reference, the live capture and the photo.

    A similarity is None if either of its two faces is missing.
    """

    claimed_id: str | None = None
    claimed_to_photo: float | None = None
    live_to_photo: float | None = None
    live_to_claimed: float | None = None
    live_candidate: LiveCaptureCandidate | None = None


@dataclass(frozen=True)
class ContributorScores:
    """The scores of one possible contributor to the photo."""

    subject: str | None
    """None for a person who is known only from the live capture."""
    score: float
    """Score against the residual: the photo with the pair's other contributor projected out."""
    similarity: float
    """Similarity to the unmodified photo."""
    identity_score: float
    residual_similarity: float
    """Similarity to the residual."""
    morph_score: float
    """Log-odds that the photo is a morph, given that this person is in it."""


@dataclass(frozen=True)
class ContributorPair:
    """The two people who together best explain the photo."""

    first: ContributorScores
    """The applicant, or else the strongest candidate."""
    second: ContributorScores | None
    first_unpaired_score: float | None = None
    """Score of `first` with nobody projected out. Only a photo-only search sets it."""


@dataclass(frozen=True)
class ComparisonScores:
    """Everything that `decide_outcome` knows about one photo."""

    identities: IdentityComparisons
    applicant_pair: ContributorPair | None
    """Result of the search that starts from the applicant. None if there is no face of the applicant."""
    photo_only_pair: ContributorPair | None
    """Result of the search that starts from the photo. It runs only if the applicant is not found in the photo."""
    morph_score: float
    """Log-odds that the photo is a morph, from the photo alone."""
    gallery_copies: tuple[str, ...] = ()
    """Subjects with an enrolled portrait that is a near-duplicate of the photo."""

    @property
    def bona_fide_penalty(self) -> float:
        return compute_bona_fide_penalty(self.morph_score)


def compute_bona_fide_penalty(morph_score: float) -> float:
    """Return -log P(morph) for the log-odds `morph_score`.

    It is subtracted from candidate scores, so that a photo that looks bona fide needs a higher score to give a lead.
    """
    return math.log1p(math.exp(-morph_score))

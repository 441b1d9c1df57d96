"""`Decision`, the software's conclusion about one photo. A verdict is a decision with its provenance.

Field names, enum values, and the descriptions and docstrings of the nested classes are part of the published schema.
"""

from enum import StrEnum
from operator import not_
from typing import Literal

from pydantic import BaseModel, Field

from demorphctl.errors import Reason

SearchMode = Literal["photo_only", "applicant_known"]
LEAD_URGENCY_OFFSET = 1000
"""Added to a lead's score to give `Decision.urgency`, so that every lead sorts above every alert."""
_MAX_ALERT_URGENCY = 10


class Outcome(StrEnum):
    TWO_LEADS = "two_leads"
    ONE_LEAD = "one_lead"
    NO_LEAD = "no_lead"
    INCONCLUSIVE = "inconclusive"
    UNPROCESSABLE = "unprocessable"


class Alert(StrEnum):
    """A finding other than a lead, the most urgent first. Scripts depend on these values."""

    LIVE_PHOTO_IS_NOT_APPLICANT = "live_photo_is_not_applicant"
    ENROLLED_UNDER_ANOTHER_ID = "enrolled_under_another_id"
    PHOTO_IS_NOT_APPLICANT = "photo_is_not_applicant"
    PHOTO_IS_ENROLLED = "photo_is_enrolled"
    MORPH_WITHOUT_LEAD = "morph_without_lead"


class Role(StrEnum):
    """Why a subject is among the candidates."""

    APPLICANT = "applicant"
    LEAD = "lead"
    MATCHED = "matched"
    NEAREST = "nearest"
    SIMILAR_ID = "similar_id"


class Ranked(BaseModel):
    subject: str
    similarity: float


class Candidate(BaseModel):
    subject: str
    score: float | None = Field(description="Evidence of having contributed; none for an applicant with no portrait.")
    lead: bool = False
    role: Role
    by_chance: float | None = Field(
        default=None,
        description="How often a photo with no enrolled second person gives someone a score this high in this gallery. "
        "Never below what calibration can support.",
    )


class ErrorRate(BaseModel):
    """How often a photo with no enrolled second person raises a lead. Not the chance that a lead is wrong."""

    target: float
    measured: float = Field(description="On the worst kind of calibration case.")
    interval: tuple[float, float] = Field(description="95%, Clopper-Pearson.")
    cases: int
    basis: Literal["simulated", "checked_on_real_photos"]


class AlertRate(ErrorRate):
    """How often an honest application raises any alert. Not the chance that an alert is wrong."""

    targets: dict[Alert, float] = Field(description="Each alert's part of `target`.")
    measured_rates: dict[Alert, float] = Field(description="Of each alert, on its worst kind of calibration case.")


class ScoreThresholds(BaseModel):
    lead: float = Field(description="A lead's score is above this.")
    single: float = Field(description="A subject with no partner is in the photo if its raw score is above this.")
    partnered: float | None = Field(default=None, description="Of two leads, the stronger one's score is above this.")
    match: float = Field(description="A subject explains the photo alone if the morph score is below this.")
    morph: float | None = Field(
        default=None,
        description="Above this morph score, a single subject is a lead. Only real bona fide photos can set it.",
    )


class Thresholds(ScoreThresholds):
    false_lead_rate: ErrorRate
    false_alert_rate: AlertRate | None = Field(default=None, exclude_if=not_)


class Decision(BaseModel):
    outcome: Outcome
    reason: Reason | None = None
    detail: str | None = Field(default=None, description="The reason in words. It names no subject.")
    mode: SearchMode | None = None
    alerts: list[Alert] = Field(default=[], description="The most urgent first.")
    candidates: list[Candidate] = Field(
        default=[], description="The best pair. A named applicant is the first, unless two other people are leads."
    )
    matched: str | None = Field(default=None, description="The subject who explains the photo alone.")
    matched_is_not_applicant: bool = False
    live_subject: str | None = Field(
        default=None, description="The subject whom the live photo shows, if that is not the id that was claimed."
    )
    morph_score: float | None = Field(default=None, description="Higher is more like a morph of two people.")
    gallery_copies: list[str] = Field(default=[], description="Subjects whose enrolled portrait is this very photo.")
    reconstructions_are_copies: bool | None = Field(default=None, description="Faces 1 and 2 only repeat the photo.")
    probes: dict[str, list[Ranked]] = Field(default={}, description="The nearest subjects to each image searched.")
    thresholds: Thresholds | None = None

    @property
    def leads(self) -> list[str]:
        return [candidate.subject for candidate in self.candidates if candidate.lead]

    @property
    def lead_score(self) -> float | None:
        """The score of the stronger lead, or None if there is no lead."""
        scores = [candidate.score for candidate in self.candidates if candidate.lead and candidate.score is not None]
        return max(scores, default=None)

    @property
    def needs_examiner(self) -> bool:
        return bool(self.leads or self.alerts)

    @property
    def urgency(self) -> float:
        """The stored sort key of the review queue, highest first. It is positive if `needs_examiner` is true.

        Leads sort by score, then alerts in the order of `Alert`, then the other cases in the order of `Outcome`.
        """
        lead_score = self.lead_score
        if lead_score is not None:
            return LEAD_URGENCY_OFFSET + lead_score
        if self.alerts:
            return _MAX_ALERT_URGENCY - list(Alert).index(self.alerts[0])
        return -list(Outcome).index(self.outcome)

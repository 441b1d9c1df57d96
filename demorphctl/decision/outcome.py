"""The decision rule. The worker, calibration and `evaluate` all call `decide_outcome`."""

from dataclasses import dataclass, field

from demorphctl.decision.decision import (
    Alert,
    Candidate,
    Decision,
    Outcome,
    Role,
    ScoreThresholds,
    SearchMode,
    Thresholds,
)
from demorphctl.decision.identity import ApplicantIdentity, is_applicant_in_photo, resolve_applicant_identity
from demorphctl.decision.policy import DecisionPolicy
from demorphctl.decision.scores import ComparisonScores, ContributorPair, ContributorScores

_OUTCOME_BY_LEAD_COUNT = (Outcome.NO_LEAD, Outcome.ONE_LEAD, Outcome.TWO_LEADS)
_MAX_CANDIDATES = 2


@dataclass
class _PairAssessment:
    """The result of applying the thresholds to one `ContributorPair`."""

    morph_score: float
    subject_scores: dict[str, float] = field(default_factory=dict)
    """In the order of the pair, and on the scale of the lead threshold."""
    leads: list[str] = field(default_factory=list)
    matched: str | None = None
    """The subject who explains the photo alone."""
    is_attributed: bool = False
    """Whether `morph_score` rests on a comparison with a person who is in the photo."""


def decide_outcome(scores: ComparisonScores, policy: DecisionPolicy) -> Decision:
    """Apply the thresholds of `policy` to `scores`, and return the outcome, alerts and candidates."""
    applicant = resolve_applicant_identity(scores.identities, policy)
    mode, assessment = _assess_scores(scores, applicant, policy)
    thresholds = policy.score_thresholds.get(mode)
    is_other_subject_matched = assessment.matched not in (None, applicant.applicant_id)
    return Decision(
        outcome=_OUTCOME_BY_LEAD_COUNT[len(assessment.leads)] if thresholds else Outcome.INCONCLUSIVE,
        mode=mode,
        alerts=_collect_alerts(scores, applicant, assessment, policy, mode),
        candidates=_build_candidates(scores, applicant, assessment, policy, mode),
        matched=assessment.matched,
        matched_is_not_applicant=is_other_subject_matched and bool(applicant.applicant_id or applicant.has_face),
        live_subject=applicant.live_subject,
        morph_score=round(_compute_reported_morph_score(assessment, thresholds, policy), 3),
        gallery_copies=list(scores.gallery_copies),
        thresholds=thresholds if isinstance(thresholds, Thresholds) else None,
    )


def assess_morph_evidence(scores: ComparisonScores, policy: DecisionPolicy) -> tuple[float, bool]:
    """Return the morph score that `morph_without_lead` tests, and whether a person in the photo contributed to it."""
    _, assessment = _assess_scores(scores, resolve_applicant_identity(scores.identities, policy), policy)
    return assessment.morph_score, assessment.is_attributed


def _assess_scores(
    scores: ComparisonScores, applicant: ApplicantIdentity, policy: DecisionPolicy
) -> tuple[SearchMode, _PairAssessment]:
    pair = scores.applicant_pair
    if pair and is_applicant_in_photo(pair, scores.morph_score, policy.similarity_thresholds):
        return "applicant_known", _assess_applicant_pair(pair, scores.bona_fide_penalty, applicant, policy)
    return "photo_only", _assess_photo_only_pair(scores, applicant, policy)


def _assess_applicant_pair(
    pair: ContributorPair, bona_fide_penalty: float, applicant: ApplicantIdentity, policy: DecisionPolicy
) -> _PairAssessment:
    """Decide whether `pair.second` is in the photo, given that the applicant, `pair.first`, is."""
    assessment = _PairAssessment(pair.first.morph_score, is_attributed=True)
    thresholds = policy.score_thresholds.get("applicant_known")
    if pair.second and pair.second.subject:
        second_score = pair.second.score - bona_fide_penalty
        assessment.subject_scores[pair.second.subject] = second_score
        if thresholds and second_score > thresholds.lead:
            assessment.leads = [pair.second.subject]
            return assessment

    if thresholds and _is_sole_contributor(pair.first, thresholds, policy):
        # An impostor who is not enrolled matches no subject, and in particular not the claimed id.
        fallback_id = None if applicant.is_impostor else applicant.applicant_id
        assessment.matched = applicant.reference_subject or fallback_id
        if applicant.reference_subject is not None and applicant.reference_subject != applicant.applicant_id:
            assessment.subject_scores = {applicant.reference_subject: pair.first.score}
    return assessment


def _assess_photo_only_pair(
    scores: ComparisonScores, applicant: ApplicantIdentity, policy: DecisionPolicy
) -> _PairAssessment:
    """Decide whether two, one or none of `scores.photo_only_pair` are in the photo, with no contributor known."""
    assessment = _PairAssessment(scores.morph_score)
    pair = scores.photo_only_pair
    if pair is None or pair.first.subject is None or pair.first_unpaired_score is None:
        return assessment
    for contributor in (pair.first, pair.second):
        if contributor and contributor.subject:
            assessment.subject_scores[contributor.subject] = contributor.score - scores.bona_fide_penalty
    thresholds = policy.score_thresholds.get("photo_only")
    if thresholds is None:
        return assessment

    weaker_score = min(assessment.subject_scores.values())
    stronger_score = max(assessment.subject_scores.values())
    if pair.second and weaker_score > thresholds.lead and stronger_score > (thresholds.partnered or thresholds.lead):
        assessment.morph_score = min(pair.first.morph_score, pair.second.morph_score)
        assessment.leads = [subject for subject in assessment.subject_scores if subject != applicant.applicant_id]
        return assessment

    # Non-mated scores are higher unpaired than paired. Subtracting the difference between the two thresholds puts the
    # unpaired score on the scale of `thresholds.lead`.
    subject = pair.first.subject
    score = pair.first_unpaired_score - scores.bona_fide_penalty - (thresholds.single - thresholds.lead)
    assessment.subject_scores[subject] = score
    if pair.first_unpaired_score <= thresholds.single:
        return assessment

    assessment.morph_score = pair.first.morph_score
    assessment.is_attributed = True
    if _is_sole_contributor(pair.first, thresholds, policy):
        assessment.matched = subject
    elif score > thresholds.lead and _can_be_unpaired_lead(pair.first, scores, applicant, thresholds):
        assessment.leads = [subject]
    return assessment


def _is_sole_contributor(contributor: ContributorScores, thresholds: ScoreThresholds, policy: DecisionPolicy) -> bool:
    """Return whether the photo is a bona fide photo of `contributor`."""
    is_mated = contributor.similarity > policy.similarity_thresholds.mated_threshold
    return is_mated and contributor.morph_score < thresholds.match


def _can_be_unpaired_lead(
    contributor: ContributorScores, scores: ComparisonScores, applicant: ApplicantIdentity, thresholds: ScoreThresholds
) -> bool:
    """Return whether `contributor`, who is in the photo but does not explain it alone, may be reported as a lead.

    A bona fide renewal photo taken years after enrolment gives the same scores. A lead therefore requires that the
    photo is attributed to someone else, or a morph threshold that was calibrated on real bona fide photos.
    """
    attributed_ids = {applicant.applicant_id, *scores.gallery_copies} - {None}
    if contributor.subject in attributed_ids:
        return False
    if attributed_ids or applicant.has_face:
        return True
    return thresholds.morph is not None and contributor.morph_score > thresholds.morph


def _compute_reported_morph_score(
    assessment: _PairAssessment, thresholds: ScoreThresholds | None, policy: DecisionPolicy
) -> float:
    """Return the morph score, raised by the weakest lead's margin over the lead threshold.

    A lead is itself evidence of a morph, so its photo must not sort among the bona fide photos.
    """
    if thresholds is None or not assessment.leads:
        return assessment.morph_score
    margin = min(assessment.subject_scores[lead] - thresholds.lead for lead in assessment.leads)
    return max(assessment.morph_score, policy.similarity_thresholds.bona_fide_threshold) + margin


def _collect_alerts(
    scores: ComparisonScores,
    applicant: ApplicantIdentity,
    assessment: _PairAssessment,
    policy: DecisionPolicy,
    mode: SearchMode,
) -> list[Alert]:
    """Return the alerts that apply, the most urgent first."""
    thresholds = policy.similarity_thresholds
    claimed_id = scores.identities.claimed_id
    live_to_photo = scores.identities.live_to_photo
    is_impostor_in_photo = (
        applicant.is_impostor and live_to_photo is not None and live_to_photo >= thresholds.min_contributor_similarity
    )
    # With neither a live capture nor a portrait of the applicant, the photo is taken to show the applicant.
    identified_subject = applicant.live_subject
    pair = scores.photo_only_pair
    if not applicant.has_face and pair and pair.first.identity_score > thresholds.identity_threshold:
        identified_subject = assessment.matched
    morph_threshold = thresholds.unattributed_morph_alert_threshold
    if assessment.is_attributed:
        morph_threshold = thresholds.morph_alert_threshold

    alerts = set()
    if applicant.is_impostor:
        alerts.add(Alert.LIVE_PHOTO_IS_NOT_APPLICANT)
    elif claimed_id and identified_subject not in (None, claimed_id):
        alerts.add(Alert.ENROLLED_UNDER_ANOTHER_ID)
    if applicant.has_face and mode == "photo_only" and not is_impostor_in_photo:
        alerts.add(Alert.PHOTO_IS_NOT_APPLICANT)
    if scores.gallery_copies:
        alerts.add(Alert.PHOTO_IS_ENROLLED)
    if not assessment.leads and assessment.morph_score > morph_threshold:
        alerts.add(Alert.MORPH_WITHOUT_LEAD)
    return [alert for alert in Alert if alert in alerts]


def _build_candidates(
    scores: ComparisonScores,
    applicant: ApplicantIdentity,
    assessment: _PairAssessment,
    policy: DecisionPolicy,
    mode: SearchMode,
) -> list[Candidate]:
    """Return at most two candidates. A named applicant is the first, unless two other subjects are leads."""
    subject_scores: dict[str, float | None] = dict(assessment.subject_scores)
    if applicant.applicant_id and len(assessment.leads) < _MAX_CANDIDATES:
        # If the search started from an impostor's live capture, its score is not that of the claimed id.
        is_impostor_search = applicant.is_impostor and applicant.uses_live_capture
        applicant_score = None
        if scores.applicant_pair and not is_impostor_search:
            applicant_score = scores.applicant_pair.first.score
        # A score in `subject_scores` takes precedence, and the applicant stays first in either case.
        subject_scores = {applicant.applicant_id: applicant_score} | subject_scores

    return [
        Candidate(
            subject=subject,
            score=None if score is None else round(score, 4),
            lead=subject in assessment.leads,
            role=_get_role(subject, applicant, assessment),
            by_chance=None if score is None else policy.get_p_value(mode, score),
        )
        for subject, score in list(subject_scores.items())[:_MAX_CANDIDATES]
    ]


def _get_role(subject: str, applicant: ApplicantIdentity, assessment: _PairAssessment) -> Role:
    if subject in assessment.leads:
        return Role.LEAD
    if subject == applicant.applicant_id:
        return Role.APPLICANT
    if subject == assessment.matched:
        return Role.MATCHED
    return Role.NEAREST

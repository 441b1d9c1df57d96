"""Build unambiguous comparison scores from a scenario: who is in the photo, who is enrolled and who applied."""

from demorphctl.decision.decision import ErrorRate, Thresholds
from demorphctl.decision.policy import DecisionPolicy, SimilarityThresholds
from demorphctl.decision.scores import (
    ComparisonScores,
    ContributorPair,
    ContributorScores,
    IdentityComparisons,
    LiveCaptureCandidate,
)

SIMILARITY_THRESHOLDS = SimilarityThresholds(
    identity_threshold=0.7,
    mated_threshold=0.6,
    non_mated_threshold=0.4,
    min_contributor_similarity=0.25,
    min_residual_similarity=0.3,
    bona_fide_threshold=0,
    morph_alert_threshold=2,
    unattributed_morph_alert_threshold=3,
)
FALSE_LEAD_RATE = ErrorRate(target=0.05, measured=0.04, interval=(0.02, 0.06), cases=400, basis="simulated")
THRESHOLDS = Thresholds(lead=7, single=9, partnered=8, match=0, false_lead_rate=FALSE_LEAD_RATE)
MODES = ("photo_only", "applicant_known")
CALIBRATED_POLICY = DecisionPolicy(
    SIMILARITY_THRESHOLDS,
    score_thresholds=dict.fromkeys(MODES, THRESHOLDS),
    tail_probabilities=dict.fromkeys(MODES, ((3, 0.5), (7, 0.01), (9, 0.0005))),
)
UNCALIBRATED_POLICY = DecisionPolicy(SIMILARITY_THRESHOLDS)
NON_MATED_SUBJECT = "S008"
"""A subject who is in every non-empty gallery, and in no photo."""

MATED_SIMILARITY = 0.8
MORPH_SIMILARITY = 0.55
NON_MATED_SIMILARITY = 0.05
MATED_UNPAIRED_SCORE = 14
NON_MATED_UNPAIRED_SCORE = 3


def build_scenario_scores(contributors, enrolled_ids, claimed_id=None, live_person=None, copies=()) -> ComparisonScores:
    """Return the scores for a photo of `contributors`, with a live capture of `live_person`.

    An enrolled person's name is also their subject id. `copies` are the subjects whose portrait is the photo itself.
    """
    is_morph = len(contributors) == 2
    morph_score = 4 if is_morph else -4
    ranked_subjects = [person for person in (*contributors, NON_MATED_SUBJECT) if person in enrolled_ids]

    def get_photo_similarity(person):
        if person not in contributors:
            return NON_MATED_SIMILARITY
        return MORPH_SIMILARITY if is_morph else MATED_SIMILARITY

    def score_contributor(person):
        return ContributorScores(
            subject=person if person in enrolled_ids else None,
            score=15 if person in contributors else 2,
            similarity=get_photo_similarity(person),
            identity_score=get_photo_similarity(person),
            residual_similarity=get_photo_similarity(person),
            morph_score=morph_score if person in contributors else 9,
        )

    def build_pair(person, unpaired_score=None):
        partner = next((subject for subject in ranked_subjects if subject != person), None)
        second = score_contributor(partner) if partner else None
        return ContributorPair(score_contributor(person), second, unpaired_score)

    is_claim_enrolled = claimed_id in enrolled_ids
    live_to_claimed = None
    if live_person and is_claim_enrolled:
        live_to_claimed = MATED_SIMILARITY if live_person == claimed_id else NON_MATED_SIMILARITY
    identities = IdentityComparisons(
        claimed_id=claimed_id,
        claimed_to_photo=get_photo_similarity(claimed_id) if is_claim_enrolled else None,
        live_to_photo=get_photo_similarity(live_person) if live_person else None,
        live_to_claimed=live_to_claimed,
        live_candidate=_build_live_candidate(live_person, claimed_id, enrolled_ids),
    )

    # The search starts from the claimed id if its holder is in the photo or there is no live capture. This is stated
    # here from the scenario, so that the input of the decision rule does not depend on the code under test.
    applicant = live_person
    if is_claim_enrolled and (claimed_id in contributors or not live_person):
        applicant = claimed_id
    photo_only_pair = None
    if ranked_subjects:
        is_mated = ranked_subjects[0] in contributors
        photo_only_pair = build_pair(ranked_subjects[0], MATED_UNPAIRED_SCORE if is_mated else NON_MATED_UNPAIRED_SCORE)
    return ComparisonScores(
        identities=identities,
        applicant_pair=build_pair(applicant) if applicant else None,
        photo_only_pair=photo_only_pair,
        morph_score=morph_score,
        gallery_copies=tuple(copies),
    )


def _build_live_candidate(live_person, claimed_id, enrolled_ids):
    if not live_person or not enrolled_ids:
        return None
    if live_person in enrolled_ids and live_person != claimed_id:
        return LiveCaptureCandidate(live_person, identity_score=MATED_SIMILARITY)
    return LiveCaptureCandidate(NON_MATED_SUBJECT, identity_score=0.3)

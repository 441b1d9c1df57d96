from dataclasses import replace

import pytest

from demorphctl.decision.outcome import decide_outcome
from demorphctl.decision.policy import DecisionPolicy
from tests.decision.scenarios import (
    CALIBRATED_POLICY,
    MATED_UNPAIRED_SCORE,
    NON_MATED_SUBJECT,
    NON_MATED_UNPAIRED_SCORE,
    SIMILARITY_THRESHOLDS,
    THRESHOLDS,
    UNCALIBRATED_POLICY,
    build_scenario_scores,
)

A = "S001"
B = "S002"
C = "S003"
ENROLLED_IDS = {A, B, C, NON_MATED_SUBJECT}
NEW = "NEW-1"
"""A first-time applicant, whose id is not enrolled."""
UNKNOWN = "not enrolled"


def decide_scenario(contributors, policy=CALIBRATED_POLICY, enrolled_ids=ENROLLED_IDS, **scenario):
    return decide_outcome(build_scenario_scores(contributors, enrolled_ids, **scenario), policy)


@pytest.mark.parametrize(
    ("contributors", "claimed_id", "live_person", "leads", "matched", "alerts"),
    [
        ([A], A, A, [], A, []),
        ([A], None, None, [], A, []),
        ([A], None, A, [], A, []),
        ([NEW], NEW, NEW, [], NEW, []),
        ([NEW], NEW, None, [], None, []),
        ([A, B], A, None, [B], None, []),
        ([A, B], None, A, [B], None, []),
        ([A, B], None, None, [A, B], None, []),
        ([A, B], NEW, None, [A, B], None, []),
        ([NEW, B], NEW, None, [B], None, []),
        ([NEW, B], NEW, NEW, [B], None, []),
        ([NEW, B], None, None, [], None, ["morph_without_lead"]),  # may be a bona fide photo of B, aged
        ([A, UNKNOWN], A, A, [], None, ["morph_without_lead"]),
        ([B], A, B, [], B, ["live_photo_is_not_applicant"]),
        ([UNKNOWN], A, UNKNOWN, [], None, ["live_photo_is_not_applicant"]),
        ([A], A, UNKNOWN, [], A, ["live_photo_is_not_applicant"]),
        ([A, B], A, B, [B], None, ["live_photo_is_not_applicant"]),
        ([A, UNKNOWN], A, UNKNOWN, [], None, ["live_photo_is_not_applicant", "morph_without_lead"]),
        ([C], A, B, [], C, ["live_photo_is_not_applicant", "photo_is_not_applicant"]),
        ([B], NEW, B, [], B, ["enrolled_under_another_id"]),
        ([B], NEW, None, [], B, ["enrolled_under_another_id"]),
        ([A, B], NEW, A, [B], None, ["enrolled_under_another_id"]),
        ([UNKNOWN], A, A, [], None, ["photo_is_not_applicant"]),
        ([B], A, None, [], B, ["photo_is_not_applicant"]),
        ([B], None, A, [], B, ["photo_is_not_applicant"]),
        ([B], None, UNKNOWN, [], B, ["photo_is_not_applicant"]),
        ([B, C], A, A, [B, C], None, ["photo_is_not_applicant"]),
    ],
)
def test_scenario_gives_expected_decision(contributors, claimed_id, live_person, leads, matched, alerts):
    decision = decide_scenario(contributors, claimed_id=claimed_id, live_person=live_person)
    assert decision.leads == leads
    assert decision.matched == matched
    assert decision.alerts == alerts


@pytest.mark.parametrize(("live_person", "alerts"), [(NEW, []), (UNKNOWN, ["photo_is_not_applicant"])])
def test_photo_is_compared_with_live_capture_when_gallery_is_empty(live_person, alerts):
    decision = decide_scenario([NEW], UNCALIBRATED_POLICY, set(), claimed_id=NEW, live_person=live_person)
    assert decision.outcome == "inconclusive"
    assert decision.alerts == alerts


def test_photo_of_enrolled_look_alike_is_a_match_not_a_lead():
    scores = build_scenario_scores([B], ENROLLED_IDS, claimed_id=A)
    pair = replace(scores.applicant_pair, first=replace(scores.applicant_pair.first, similarity=0.45))
    decision = decide_outcome(replace(scores, applicant_pair=pair), CALIBRATED_POLICY)
    assert decision.leads == []
    assert decision.matched == B
    assert decision.alerts == ["photo_is_not_applicant"]


@pytest.mark.parametrize(("similarity", "alerts"), [(0.3, ["photo_is_not_applicant"]), (0.5, [])])
def test_bona_fide_photo_of_unenrolled_look_alike_is_never_matched(similarity, alerts):
    scores = build_scenario_scores([A], ENROLLED_IDS, claimed_id=A)
    applicant = replace(scores.applicant_pair.first, similarity=similarity, residual_similarity=similarity)
    applicant_pair = replace(scores.applicant_pair, first=applicant)
    photo_only_pair = replace(applicant_pair, first_unpaired_score=NON_MATED_UNPAIRED_SCORE)
    scores = replace(scores, applicant_pair=applicant_pair, photo_only_pair=photo_only_pair)
    decision = decide_outcome(scores, CALIBRATED_POLICY)
    assert decision.matched is None
    assert decision.alerts == alerts


def test_gallery_copy_under_another_id_allows_unpaired_lead():
    decision = decide_scenario([UNKNOWN, B], copies=[C])
    assert decision.leads == [B]
    assert decision.alerts == ["photo_is_enrolled"]


def test_calibrated_morph_threshold_allows_unpaired_lead_for_morphs_only():
    policy = DecisionPolicy(SIMILARITY_THRESHOLDS, {"photo_only": THRESHOLDS.model_copy(update={"morph": 3})})
    assert decide_scenario([UNKNOWN, B], policy).leads == [B]
    assert decide_scenario([B], policy).leads == []


def test_unpaired_score_is_reported_on_scale_of_lead_threshold():
    lead = decide_scenario([NEW, B], claimed_id=NEW).candidates[1]
    assert lead.score == pytest.approx(MATED_UNPAIRED_SCORE - (THRESHOLDS.single - THRESHOLDS.lead), abs=0.02)


@pytest.mark.parametrize(
    ("score", "expected"), [(-5, 1), (3, 1), (3.1, 0.5), (8.9, 0.01), (9.1, 0.0005), (1e6, 0.0005)]
)
def test_p_value_is_rounded_up_to_tabulated_probability(score, expected):
    assert CALIBRATED_POLICY.get_p_value("photo_only", score) == expected


def test_uncalibrated_policy_has_no_p_value():
    assert UNCALIBRATED_POLICY.get_p_value("photo_only", 10) is None

"""Threshold fitting, on synthetic scores and on the sample's gallery."""

from collections import defaultdict

import numpy as np
import pytest

from demorphctl.calibration.simulation import ApplicantData, CalibrationCase, PhotoKind
from demorphctl.calibration.tails import count_allowed_errors
from demorphctl.calibration.thresholds import fit_thresholds, tabulate_tail_probabilities
from demorphctl.decision.outcome import decide_outcome
from demorphctl.decision.policy import DecisionPolicy
from demorphctl.decision.scores import ComparisonScores, ContributorPair, ContributorScores, IdentityComparisons
from demorphctl.search.identification import search_gallery
from tests import sample
from tests.decision.scenarios import SIMILARITY_THRESHOLDS

SIMULATED_GROUPS = [
    (kind, data)
    for kind in (PhotoKind.MORPH, PhotoKind.BONA_FIDE)
    for data in (ApplicantData.CLAIM_AND_PORTRAIT, ApplicantData.PORTRAIT, ApplicantData.CLAIM)
]


def build_case(photo_kind, applicant_data, first_score, second_score, unpaired_score, morph_score=3):
    """Build a case whose first candidate is the applicant, unless the applicant is not enrolled."""
    first_id = "non-mated" if applicant_data is ApplicantData.CLAIM else "applicant"
    pair = ContributorPair(
        ContributorScores(first_id, first_score, 0.6, 0.6, 0.6, morph_score),
        ContributorScores("other", second_score, 0.3, 0.3, 0.3, 9),
        unpaired_score,
    )
    if applicant_data is ApplicantData.CLAIM_AND_PORTRAIT:
        scores = ComparisonScores(IdentityComparisons("applicant", 0.6), pair, None, 30)
    else:
        claimed_id = "applicant" if applicant_data is ApplicantData.CLAIM else None
        scores = ComparisonScores(IdentityComparisons(claimed_id), None, pair, 30)
    return CalibrationCase(photo_kind, applicant_data, scores, "applicant")


def sample_case(photo_kind, applicant_data, rng, morph_score=3):
    mean_scores = (3, 3, 4) if applicant_data is ApplicantData.CLAIM else (15, 3, 14)
    return build_case(photo_kind, applicant_data, *rng.normal(mean_scores, 1.5), morph_score)


def sample_cases(rng, group_size):
    return [sample_case(*group, rng) for group in SIMULATED_GROUPS for _ in range(group_size)]


def measure_false_lead_rates(cases, thresholds):
    """Return the false-lead rate by (photo kind, applicant data)."""
    policy = DecisionPolicy(SIMILARITY_THRESHOLDS, thresholds)
    flags_by_group = defaultdict(list)
    for case in cases:
        false_leads = set(decide_outcome(case.scores, policy).leads)
        if case.photo_kind is PhotoKind.MORPH:
            false_leads.discard("applicant")
        flags_by_group[case.photo_kind, case.applicant_data].append(bool(false_leads))
    return {group: np.mean(flags) for group, flags in flags_by_group.items()}


def test_allowed_error_counts_match_binomial_tables():
    # P(X <= 3) is 0.150 and P(X <= 4) is 0.284 for 600 cases at 1%.
    assert [count_allowed_errors(case_count, 0.01) for case_count in (100, 300, 600)] == [0, 1, 3]


@pytest.mark.parametrize("worst_kind", [PhotoKind.MORPH, PhotoKind.BONA_FIDE])
@pytest.mark.parametrize(
    ("target_rate", "error_count", "expected_interval"),
    # From binomial tables for 100 cases: the most errors with P(X <= k) <= 0.2, and their Clopper-Pearson interval.
    [(0.01, 0, (0, 0.0362)), (0.05, 2, (0.0024, 0.0704)), (0.2, 16, (0.0943, 0.2468))],
)
def test_lead_threshold_is_the_order_statistic_of_the_worst_group(
    worst_kind, target_rate, error_count, expected_interval
):
    # The non-mated second candidate scores 1/4, 2/4, ... 25 in the worst groups, and half of that in the others.
    cases = []
    for photo_kind, applicant_data in SIMULATED_GROUPS:
        step = 0.25 if photo_kind is worst_kind else 0.125
        first_score = 1 if applicant_data is ApplicantData.CLAIM else 40
        for rank in range(1, 101):
            cases.append(build_case(photo_kind, applicant_data, first_score, rank * step, first_score))

    thresholds = fit_thresholds(cases, target_rate, SIMILARITY_THRESHOLDS)["applicant_known"]
    assert thresholds.lead == (100 - error_count) * 0.25
    assert thresholds.false_lead_rate.measured == error_count / 100
    assert thresholds.false_lead_rate.interval == pytest.approx(expected_interval, abs=1e-4)
    assert thresholds.false_lead_rate.basis == "simulated"


@pytest.mark.parametrize("target_rate", [0.01, 0.05, 0.2])
def test_no_group_of_calibration_cases_exceeds_the_reported_rate(target_rate):
    cases = sample_cases(np.random.default_rng(2), 200)
    thresholds = fit_thresholds(cases, target_rate, SIMILARITY_THRESHOLDS)
    for (_, applicant_data), rate in measure_false_lead_rates(cases, thresholds).items():
        mode = "applicant_known" if applicant_data is ApplicantData.CLAIM_AND_PORTRAIT else "photo_only"
        assert rate <= thresholds[mode].false_lead_rate.measured <= target_rate


def test_calibration_holds_on_held_out_cases():
    rng = np.random.default_rng(0)
    held_out_cases = sample_cases(rng, 400)
    rates = []
    p_values = []
    for _ in range(6):
        cases = sample_cases(rng, 300)
        thresholds = fit_thresholds(cases, 0.02, SIMILARITY_THRESHOLDS)
        rates.append(measure_false_lead_rates(held_out_cases, thresholds)[PhotoKind.BONA_FIDE, ApplicantData.PORTRAIT])
        tables = tabulate_tail_probabilities(cases, DecisionPolicy(SIMILARITY_THRESHOLDS, thresholds), 150)
        policy = DecisionPolicy(SIMILARITY_THRESHOLDS, thresholds, tables)
        p_values += [decide_outcome(case.scores, policy).candidates[1].by_chance for case in held_out_cases]

    assert 0.002 < np.mean(rates) < 0.02
    assert min(p_values) == pytest.approx(1 / 151, rel=0.01)
    for level in (0.1, 0.01):
        assert level / 5 < np.mean(np.array(p_values) <= level) <= level


def test_morph_threshold_requires_enough_real_photos():
    rng = np.random.default_rng(1)
    simulated_cases = sample_cases(rng, 200)
    morph_scores = rng.normal(0, 1, 120)
    real_cases = [sample_case(PhotoKind.REAL, ApplicantData.PORTRAIT, rng, score) for score in morph_scores]
    assert fit_thresholds(simulated_cases + real_cases[:20], 0.01, SIMILARITY_THRESHOLDS)["photo_only"].morph is None

    thresholds = fit_thresholds(simulated_cases + real_cases, 0.01, SIMILARITY_THRESHOLDS)["photo_only"]
    assert thresholds.morph == max(morph_scores)
    assert thresholds.false_lead_rate.basis == "checked_on_real_photos"


def test_calibration_is_determined_by_its_seed():
    def calibrate_with_seed(seed):
        gallery = sample.build_sample_gallery(excluded_ids=sample.SUBJECT_IDS[5:])
        return sample.calibrate_sample_gallery(gallery, 0.2, seed=seed)

    calibration = calibrate_with_seed(0)
    assert calibration.usable
    assert calibrate_with_seed(0) == calibration
    assert calibrate_with_seed(1).thresholds != calibration.thresholds


def test_duplicate_enrolments_do_not_shift_the_thresholds():
    """Duplicates rescale all scores in so small a gallery, so the lead threshold is taken relative to a score."""
    bundled_fusion = sample.load_sample_models().score_fusion
    morph = sample.build_sample_probe(sample.load_sample_face("flagged/photo-02.jpg"))

    def compute_relative_thresholds(gallery, calibration):
        policy = calibration.build_policy(bundled_fusion.similarity_thresholds)
        scores = search_gallery(morph, gallery, calibration.build_fusion(bundled_fusion), policy, "S010").scores
        lead_thresholds = [thresholds.lead for thresholds in calibration.thresholds.values()]
        relative_lead_threshold = np.mean(lead_thresholds) / scores.applicant_pair.second.score
        return [relative_lead_threshold, calibration.similarity_thresholds.identity_threshold]

    duplicates = [
        (f"{subject_id}-again", sample.load_sample_face(f"live/{subject_id}.jpg"))
        for subject_id in ("S001", "S002", "S005")
    ]
    duplicates += [("S020", sample.simulate_live_capture("S020", seed)) for seed in range(10)]
    gallery = sample.build_sample_gallery(extra_portraits=duplicates)
    calibration = sample.calibrate_sample_gallery(gallery)
    clean_calibration = sample.build_sample_calibration(0.05)
    expected = compute_relative_thresholds(sample.build_sample_gallery(), clean_calibration)
    assert compute_relative_thresholds(gallery, calibration) == pytest.approx(expected, rel=0.15)
    assert calibration.thresholds["photo_only"].single < 1.15 * clean_calibration.thresholds["photo_only"].single

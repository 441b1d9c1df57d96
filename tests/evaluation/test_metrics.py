"""Each metric against a worked example, or against a library that shares no code with it."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from sklearn.metrics import roc_curve

from demorphctl.evaluation.metrics import attack_potential, bootstrap, output_pairing, rates
from demorphctl.evaluation.results.document import Estimate

FEW_EXAMPLES = settings(derandomize=True, max_examples=40, deadline=None, database=None)
SCORES_WITH_TIES = st.lists(st.integers(0, 12).map(float), min_size=2, max_size=40).map(np.array)
NAN = np.nan


def make_unit_weights(score_count: int) -> np.ndarray:
    return np.ones((1, score_count))


@FEW_EXAMPLES
@given(SCORES_WITH_TIES, SCORES_WITH_TIES, st.sampled_from([0.001, 0.05, 0.1, 0.25, 0.5]))
def test_rates_agree_with_scikit_learn(positives, negatives, rate):
    labels = np.r_[np.ones(len(positives)), np.zeros(len(negatives))]
    expected_fpr, expected_tpr, _ = roc_curve(labels, np.r_[positives, negatives], drop_intermediate=False)
    threshold = rates.find_threshold(negatives, rate)
    best_tpr = expected_tpr[expected_fpr <= rate + 1e-9].max()
    assert 1 - rates.compute_macer(positives, threshold) == pytest.approx(best_tpr)
    assert rates.compute_bscer(negatives, threshold) <= rate + 1e-9
    fpr, fnr = rates.compute_error_tradeoff(positives, negatives)
    assert fpr[::-1] == pytest.approx(expected_fpr)
    assert 1 - fnr[::-1] == pytest.approx(expected_tpr)


@FEW_EXAMPLES
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.integers(1, 3)), min_size=3, max_size=20))
def test_integer_weight_equals_repeating_the_score(rows):
    genuine, impostor, counts = np.array(rows).T
    weights = counts[None].astype(float)
    repeated_genuine = genuine.repeat(counts).astype(float)
    repeated_impostor = impostor.repeat(counts).astype(float)
    unit_weights = make_unit_weights(counts.sum())
    expected_tmr = rates.compute_true_match_rate(repeated_genuine, repeated_impostor, 0.2, unit_weights)
    assert rates.compute_true_match_rate(genuine, impostor, 0.2, weights) == expected_tmr
    expected_d_prime = rates.compute_d_prime(repeated_genuine, repeated_impostor, unit_weights)
    assert rates.compute_d_prime(genuine, impostor, weights) == pytest.approx(expected_d_prime, nan_ok=True)


def test_missing_face_is_a_miss_that_does_not_lower_the_threshold():
    genuine = np.array([0.9, 0.45, 0.35, 0.1, NAN, NAN, NAN, NAN])
    impostor = np.array([0.5, 0.4, 0.3, 0.2, NAN, NAN, NAN, NAN])
    assert rates.compute_true_match_rate(genuine, impostor, 0.25, make_unit_weights(8)) == [2 / 8]


def test_d_prime_uses_the_mean_of_the_variances():
    d_prime = rates.compute_d_prime(np.array([4.0, 6]), np.array([-5.0, 9]), make_unit_weights(2))
    assert d_prime == pytest.approx([3 / 5])


def test_estimate_has_no_value_if_the_sample_is_too_small_for_the_error_rate():
    assert str(Estimate.from_operating_point(0.5, error_rate=0.001, trial_count=999)) == "sample too small"
    assert str(Estimate.from_operating_point(0.5, error_rate=0.001, trial_count=1000)) == "50.0%"


def test_outputs_are_paired_by_the_larger_sum():
    scores = np.array([[[0.9, 0.8], [0.7, 0.1]], [[0.9, 0.2], [0.3, 0.6]], [[NAN, NAN], [0.8, 0.3]]])
    paired_scores = output_pairing.select_paired_scores(scores, output_pairing.assign_outputs(scores))
    np.testing.assert_equal(paired_scores, [[0.7, 0.8], [0.9, 0.6], [0.8, NAN]])


def test_impostor_score_is_the_highest_that_is_not_excluded():
    scores = np.array([[0.9, 0.7, 0.2], [NAN, NAN, NAN]])
    is_excluded = np.array([True, False, False])
    np.testing.assert_equal(output_pairing.compute_impostor_scores(scores, is_excluded), [0.7, NAN])


def test_cross_weighted_quality_pairs_by_the_product():
    similarity = np.array([[[0.6, 0.5], [0.4, 0.5]]])
    quality = np.array([[[10.0, 20], [30, 10]]])
    assert output_pairing.compute_cross_weighted_quality(similarity, quality) == pytest.approx([0.5 * 20 + 0.4 * 30])


def test_rank_counts_each_tied_or_better_subject_once_except_the_applicant():
    subject_ids = np.array(["applicant", "a", "a", "b", "hidden", "hidden", "c"])
    scores = np.array([0.9, 0.8, 0.7, 0.5, 0.5, 0.1, 0.4])
    assert output_pairing.compute_rank(scores, subject_ids, "hidden", "applicant") == 3
    assert output_pairing.compute_rank(np.full(7, NAN), subject_ids, "hidden", "applicant") == np.inf


def test_bootstrap_resamples_subjects_instead_of_pairs():
    """If a pair's value is the mean of its subjects' values, 190 pairs give the interval of 20 subjects."""
    subject_values = np.random.default_rng(0).normal(size=20)
    pairs = list(itertools.combinations(range(20), 2))
    pair_values = np.array([(subject_values[first] + subject_values[second]) / 2 for first, second in pairs])
    weights = bootstrap.resample_subjects([(str(first), str(second)) for first, second in pairs])
    estimate = Estimate.from_values(rates.compute_mean(pair_values, weights))
    assert estimate.value == pytest.approx(subject_values.mean())
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * subject_values.std() / 20**0.5, rel=0.15)


def test_too_few_subjects_give_no_resamples():
    assert len(bootstrap.resample_subjects([("a", "b"), ("c", "d")])) == 1


def test_unobserved_event_has_no_interval():
    weights = bootstrap.resample_subjects([[subject_id] for subject_id in "abcdefghi"])
    assert Estimate.from_values(rates.compute_mean(np.zeros(9), weights)).low is None


@FEW_EXAMPLES
@given(arrays(int, array_shapes(min_dims=3, max_dims=3, min_side=2, max_side=4), elements=st.integers(0, 3)))
def test_both_readings_follow_their_definitions(match_counts):
    joint = attack_potential.compute_reached_cells(match_counts, 3, "joint")
    separate = attack_potential.compute_reached_cells(match_counts, 3, "separate")
    for morph, row, column in np.ndindex(joint.shape):
        accepting_systems = [
            {system for system, count in enumerate(contributor_counts) if count > row}
            for contributor_counts in match_counts[morph]
        ]
        assert joint[morph, row, column] == (len(set.intersection(*accepting_systems)) > column)
        assert separate[morph, row, column] == all(len(systems) > column for systems in accepting_systems)


def test_weighted_means_of_the_matrix_match_a_worked_example():
    matrix = np.array([[0.8, 0.4], [0.6, 0.0]])
    row_weights = np.array([1, 3])
    column_weights = np.array([3, 2])
    assert attack_potential.compute_robustness(matrix, column_weights) == pytest.approx([0.64, 0.36])
    assert attack_potential.compute_generality(matrix, row_weights) == pytest.approx([0.65, 0.1])
    average = attack_potential.compute_weighted_average(matrix, row_weights, column_weights)
    assert average == pytest.approx((2.4 + 0.8 + 5.4) / 20)


def test_mmpmr_needs_one_match_where_fmmpmr_needs_all():
    match_counts = np.array([[[2], [2]], [[2], [1]], [[2], [0]], [[1], [1]]])
    assert attack_potential.compute_mmpmr(match_counts) == [0.75]
    assert attack_potential.compute_fmmpmr(match_counts, np.full_like(match_counts, 2)) == [0.25]

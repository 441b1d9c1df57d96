"""Fit the thresholds behind alerts, so that honest applications raise one at no more than the false-alert rate."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from demorphctl.calibration.photos import SimulatedPhoto
from demorphctl.calibration.simulation import CalibrationCase, PhotoKind
from demorphctl.calibration.tails import get_upper_quantile, select_threshold, supports_rate
from demorphctl.calibration.thresholds import estimate_error_rate
from demorphctl.decision.decision import Alert, AlertRate
from demorphctl.decision.outcome import assess_morph_evidence, decide_outcome
from demorphctl.decision.policy import DecisionPolicy, SimilarityThresholds
from demorphctl.search.fusion import ScoreFusion, compute_identity_scores
from demorphctl.search.gallery import Gallery
from demorphctl.search.normalization import compute_similarity

ALERT_RATE_FRACTIONS = {
    Alert.LIVE_PHOTO_IS_NOT_APPLICANT: 0.1,
    Alert.ENROLLED_UNDER_ANOTHER_ID: 0.1,
    Alert.PHOTO_IS_NOT_APPLICANT: 0.1,
    Alert.PHOTO_IS_ENROLLED: 0.0,  # It compares pixels, and states a fact.
    Alert.MORPH_WITHOUT_LEAD: 0.7,
}
"""Each alert's part of the false-alert rate."""
_NEIGHBOR_SAMPLE_SIZE = 1000
_NEIGHBOR_COUNT = 8
_ANCHOR_QUANTILES = (0.5, 0.9)
"""The tail is extrapolated from these. Higher quantiles hold the gallery's duplicate enrolments, which are mated."""
_ROBUST_ANCHOR_QUANTILES = (0.2, 0.5)
_MAX_LOOK_ALIKE_SCORE = 0.9
"""A higher identity score is taken for a duplicate, whatever a small gallery's quantiles suggest."""
_MAX_DUPLICATE_FRACTION = 0.02
"""More duplicate enrolments than this would shift the anchors, so they are found from lower quantiles and removed."""


def fit_identity_threshold(gallery: Gallery, score_fusion: ScoreFusion, false_alert_rate: float) -> float:
    """Return the identity score that an honest subject's nearest look-alike exceeds at its part of the rate.

    The highest of many non-mated scores has a Gumbel distribution, which moves up as the gallery grows. The result is
    never below the bundled threshold, which a small gallery could not estimate better.
    """
    normalizer = gallery.normalizer
    nearest_scores = []
    for subject_index in gallery.sample_subjects(_NEIGHBOR_SAMPLE_SIZE).tolist():
        vector = gallery.get_reference(subject_index)
        nearest = gallery.index.find_nearest(score_fusion.build_query(vector, normalizer), _NEIGHBOR_COUNT).tolist()
        references = np.array(gallery.get_references([index for index in nearest if index != subject_index]))
        nearest_scores.append(compute_identity_scores(references, vector, normalizer).max())
    rate = false_alert_rate * ALERT_RATE_FRACTIONS[Alert.ENROLLED_UNDER_ANOTHER_ID]
    scores = np.array(nearest_scores)
    bundled_threshold = score_fusion.similarity_thresholds.identity_threshold
    robust_threshold = _extrapolate_maximum(scores, _ROBUST_ANCHOR_QUANTILES, rate)
    is_duplicate = scores > min(max(robust_threshold, bundled_threshold), _MAX_LOOK_ALIKE_SCORE)
    if is_duplicate.mean() > _MAX_DUPLICATE_FRACTION:
        scores = scores[~is_duplicate]
    if not len(scores):
        return bundled_threshold
    return max(round(_extrapolate_maximum(scores, _ANCHOR_QUANTILES, rate), 3), bundled_threshold)


def _extrapolate_maximum(scores: np.ndarray, anchors: tuple[float, float], rate: float) -> float:
    """Return the score exceeded at `rate` by the Gumbel distribution that has the `anchors` quantiles of `scores`."""
    low, high, target = (-math.log(-math.log(probability)) for probability in (*anchors, 1 - rate))
    low_score, high_score = np.quantile(scores, anchors).tolist()
    return float(low_score + (high_score - low_score) * (target - low) / (high - low))


def fit_non_mated_threshold(
    photos: Iterable[SimulatedPhoto], gallery: Gallery, thresholds: SimilarityThresholds, false_alert_rate: float
) -> float:
    """Return the similarity to their own portrait below which honest applicants fall at their part of the rate.

    It stays between two bundled thresholds: a few portraits that are misfiled must not let every impostor pass.
    """
    negated_similarities = sorted(
        -float(compute_similarity(gallery.normalizer.center_and_normalize(photo.template), photo.applicant.reference))
        for photo in photos
    )
    rate = false_alert_rate * ALERT_RATE_FRACTIONS[Alert.PHOTO_IS_NOT_APPLICANT]
    threshold = math.floor(-get_upper_quantile(negated_similarities, rate) * 1000) / 1000
    return min(max(threshold, thresholds.min_contributor_similarity), thresholds.non_mated_threshold)


def fit_morph_alert_thresholds(
    cases: Iterable[CalibrationCase], policy: DecisionPolicy, false_alert_rate: float
) -> SimilarityThresholds:
    """Return the thresholds of `policy`, with the two for `morph_without_lead` set on the bona fide `cases`.

    One is for photos in which a person was recognized, and one for the others. A threshold that too few cases
    support is at least the bundled one.
    """
    thresholds = policy.similarity_thresholds
    rate = false_alert_rate * ALERT_RATE_FRACTIONS[Alert.MORPH_WITHOUT_LEAD]
    attributed_groups = []
    unattributed_groups = []
    for group in _group_bona_fide_cases(cases):
        evidence = [assess_morph_evidence(case.scores, policy) for case in group]
        attributed_groups.append([score if is_attributed else -math.inf for score, is_attributed in evidence])
        unattributed_groups.append([-math.inf if is_attributed else score for score, is_attributed in evidence])

    def fit_threshold(groups: Sequence[Sequence[float]], bundled_threshold: float) -> float:
        is_supported = any(supports_rate(len(scores), rate) for scores in groups)
        minimum = thresholds.bona_fide_threshold if is_supported else bundled_threshold
        threshold = max(minimum, *(select_threshold(scores, rate) for scores in groups))
        return math.ceil(threshold * 1000) / 1000

    return thresholds.model_copy(
        update={
            "morph_alert_threshold": fit_threshold(attributed_groups, thresholds.morph_alert_threshold),
            "unattributed_morph_alert_threshold": fit_threshold(
                unattributed_groups, thresholds.unattributed_morph_alert_threshold
            ),
        }
    )


def measure_alert_rate(cases: Iterable[CalibrationCase], policy: DecisionPolicy, false_alert_rate: float) -> AlertRate:
    """Return how often the bona fide `cases` raise any alert under `policy`, in the worst group."""
    groups = _group_bona_fide_cases(cases)
    counts = []
    measured_rates = dict.fromkeys(Alert, 0.0)
    for group in groups:
        # A real photo may well be enrolled, and the alert then states a fact.
        alert_sets = [set(decide_outcome(case.scores, policy).alerts) - {Alert.PHOTO_IS_ENROLLED} for case in group]
        counts.append((sum(map(bool, alert_sets)), len(group)))
        for alert, count in Counter(alert for alerts in alert_sets for alert in alerts).items():
            measured_rates[alert] = max(measured_rates[alert], round(count / len(group), 5))
    real_count = max((len(group) for group in groups if group[0].photo_kind is PhotoKind.REAL), default=0)
    return AlertRate(
        **estimate_error_rate(counts, false_alert_rate, real_count).model_dump(),
        targets={alert: round(false_alert_rate * fraction, 9) for alert, fraction in ALERT_RATE_FRACTIONS.items()},
        measured_rates=measured_rates,
    )


def _group_bona_fide_cases(cases: Iterable[CalibrationCase]) -> list[list[CalibrationCase]]:
    groups = defaultdict(list)
    for case in cases:
        if case.photo_kind is not PhotoKind.MORPH:
            groups[case.photo_kind, case.applicant_data].append(case)
    return list(groups.values())

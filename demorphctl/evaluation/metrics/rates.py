"""Error rates of a score that is accepted when it is strictly above a threshold.

A NaN score is a failed attempt, and is never accepted. `weights` has one row for each bootstrap resample and one
column for each score. A function that takes it returns one value for each row, NaN where the row sums to zero.
"""

import numpy as np

from demorphctl.calibration.tails import ROUNDING_TOLERANCE

MIN_VARIANCE = 1e-12
"""d' is undefined at or below this pooled variance, which is only rounding error."""


def compute_mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of the `values` that are not NaN."""
    is_known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.asarray((weights @ np.where(is_known, values, 0)) / (weights @ is_known))


def find_thresholds(negatives: np.ndarray, rate: float, weights: np.ndarray) -> np.ndarray:
    """Return the lowest threshold that accepts at most the fraction `rate` of `negatives`.

    Negatives that tie with the threshold are all rejected.
    """
    if not len(negatives):
        return np.full(len(weights), np.nan)
    scores = _replace_failures(negatives)
    descending_order = np.argsort(-scores)
    cumulative_weights = np.cumsum(weights[:, descending_order], axis=1)
    total_weights = cumulative_weights[:, -1:]
    first_rejected = np.argmax(cumulative_weights > rate * total_weights + ROUNDING_TOLERANCE, axis=1)
    return np.where(total_weights[:, 0] > 0, scores[descending_order][first_rejected], np.nan)


def find_threshold(negatives: np.ndarray, rate: float) -> float:
    """Return the result of `find_thresholds` for equal weights."""
    return float(find_thresholds(negatives, rate, np.ones((1, len(negatives))))[0])


def compute_acceptance_rate(scores: np.ndarray, thresholds: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weighted fraction of `scores` above the threshold. `thresholds` has one entry for each resample."""
    with np.errstate(invalid="ignore"):
        fractions = (weights * (scores > thresholds[:, None])).sum(axis=1) / weights.sum(axis=1)
    return np.where(np.isnan(thresholds), np.nan, fractions)


def compute_true_match_rate(genuine: np.ndarray, impostor: np.ndarray, fmr: float, weights: np.ndarray) -> np.ndarray:
    """Return the TMR at the false match rate `fmr`, for outputs with one `genuine` and one `impostor` score each.

    An output with no face is a miss and gives no impostor score, so that failures do not lower the threshold.
    """
    has_score = ~np.isnan(impostor)
    thresholds = find_thresholds(impostor[has_score], fmr, weights[:, has_score])
    return compute_acceptance_rate(genuine, thresholds, weights)


def compute_d_prime(first: np.ndarray, second: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the mean of `first` minus that of `second`, divided by the root of the mean of their variances."""
    first_mean = compute_mean(first, weights)
    second_mean = compute_mean(second, weights)
    variance = (compute_mean(first**2, weights) - first_mean**2 + compute_mean(second**2, weights) - second_mean**2) / 2
    return np.asarray((first_mean - second_mean) / np.sqrt(np.where(variance > MIN_VARIANCE, variance, np.nan)))


def compute_error_tradeoff(positives: np.ndarray, negatives: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the false positive rates and the false negative rates at every threshold, in ascending threshold order."""
    positives = np.sort(_replace_failures(positives))
    negatives = np.sort(_replace_failures(negatives))
    thresholds = np.unique(np.r_[-np.inf, positives, negatives])
    false_positive_rates = 1 - np.searchsorted(negatives, thresholds, side="right") / len(negatives)
    false_negative_rates = np.searchsorted(positives, thresholds, side="right") / len(positives)
    return false_positive_rates, false_negative_rates


def compute_macer(morph_scores: np.ndarray, threshold: float) -> float:
    """Return the fraction of morphs that `threshold` classifies as bona fide."""
    return float(np.mean(~(morph_scores > threshold)))


def compute_bscer(bona_fide_scores: np.ndarray, threshold: float) -> float:
    """Return the fraction of bona fide samples that `threshold` classifies as morphs."""
    return float(np.mean(bona_fide_scores > threshold))


def _replace_failures(scores: np.ndarray) -> np.ndarray:
    """Return `scores` with negative infinity for NaN, so that failed attempts sort below every threshold."""
    return np.where(np.isnan(scores), -np.inf, scores)

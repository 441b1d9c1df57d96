"""Quantiles and tails of non-mated score distributions."""

import math
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel

CONFIDENCE = 0.8
"""The confidence that a group's true rate is below the target, if the group has enough cases to reach it."""
ROUNDING_TOLERANCE = 1e-9
"""Added to a product of a rate and a count before truncation: in floating point, 0.29 * 100 is less than 29."""


class ExponentialTail(BaseModel):
    """The upper tail of a distribution: `score` is exceeded with `probability`, which falls by e for each `scale`."""

    score: float
    probability: float
    scale: float

    @classmethod
    def fit(cls, top_scores: Sequence[float], total_count: int) -> Self:
        """Fit to the highest two or more of `total_count` scores."""
        score = min(top_scores)
        excess_count = len(top_scores) - 1
        scale = sum(value - score for value in top_scores) / excess_count
        return cls(score=score, probability=excess_count / total_count, scale=scale)

    def get_quantile(self, probability: float) -> float:
        """Return the score that is exceeded with `probability`."""
        return self.score + self.scale * math.log(self.probability / probability)


def can_measure_rate(rate: float, trial_count: int) -> bool:
    """Return whether one error in `trial_count` trials is still within `rate`."""
    return rate * trial_count + ROUNDING_TOLERANCE >= 1


def supports_rate(case_count: int, rate: float) -> bool:
    """Return whether `case_count` scores are enough to set a threshold for `rate`.

    A new case exceeds the highest of n scores with probability 1 / (n + 1).
    """
    return can_measure_rate(rate, case_count + 1)


def count_allowed_errors(case_count: int, rate: float) -> int:
    """Return the most errors in `case_count` cases that show a true rate below `rate` with `CONFIDENCE`, or 0."""
    from scipy.stats import binom  # Slow to import, and most workers never calibrate.

    return max(0, int(binom.ppf(1 - CONFIDENCE + ROUNDING_TOLERANCE, case_count, rate)) - 1)


def select_threshold(scores: Sequence[float], rate: float) -> float:
    """Return the lowest of `scores` that no more scores exceed than `count_allowed_errors` permits for `rate`."""
    return sorted(scores)[-1 - count_allowed_errors(len(scores), rate)]


def get_upper_quantile(sorted_scores: Sequence[float], probability: float) -> float:
    """Return the score that a new case exceeds with `probability`, or the highest if there are too few scores.

    A new case exceeds the k-th highest of n scores with probability k / (n + 1).
    """
    rank = max(1, int(probability * (len(sorted_scores) + 1) + ROUNDING_TOLERANCE))
    return sorted_scores[-rank]

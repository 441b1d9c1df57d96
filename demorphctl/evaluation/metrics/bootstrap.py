"""Bootstrap intervals. Subjects are resampled, not morphs, because morphs that share a subject are not independent."""

from collections.abc import Sequence

import numpy as np

RESAMPLE_COUNT = 1000
MIN_SUBJECT_COUNT = 5
"""Fewer subjects give too few distinct resamples for a meaningful interval."""
MIN_INTERVAL_WIDTH = 1e-6


def resample_subjects(contributors_by_photo: Sequence[Sequence[str]], seed: int = 0) -> np.ndarray:
    """Return bootstrap weights as [resample, photo]. Row 0 is the original sample, and is all ones.

    In each other row the subjects are drawn with replacement, and a photo's weight is the product of the numbers of
    times that its contributors were drawn. With fewer than `MIN_SUBJECT_COUNT` subjects there is only row 0.
    """
    subject_ids = sorted({subject_id for contributors in contributors_by_photo for subject_id in contributors})
    subject_count = len(subject_ids)
    if subject_count < MIN_SUBJECT_COUNT:
        return np.ones((1, len(contributors_by_photo)))
    probabilities = np.full(subject_count, 1 / subject_count)
    draws = np.random.default_rng(seed).multinomial(subject_count, probabilities, RESAMPLE_COUNT)
    draw_counts = dict(zip(subject_ids, np.vstack([np.ones(subject_count), draws]).T, strict=True))
    photo_weights = [
        np.prod([draw_counts[subject_id] for subject_id in contributors], axis=0)
        for contributors in contributors_by_photo
    ]
    return np.stack(photo_weights, axis=1)


def select_group_weights(weights: np.ndarray, subject_ids: Sequence[str], in_group: np.ndarray) -> np.ndarray:
    """Return `weights`, or only its row 0 if the photos in the mask `in_group` show too few distinct subjects."""
    subject_count = len(set(np.array(subject_ids)[in_group]))
    return weights if subject_count >= MIN_SUBJECT_COUNT else weights[:1]


def compute_interval(values: np.ndarray) -> tuple[float, float] | None:
    """Return the 95% percentile interval of a statistic from its resampled values, `values[1:]`.

    Return None if the statistic is undefined in most resamples, or equal in all. Every resample of an event that was
    never observed gives the rate zero, and an interval of zero width would overstate the certainty.
    """
    resampled = values[1:][np.isfinite(values[1:])]
    if len(resampled) < RESAMPLE_COUNT / 2:
        return None
    low, high = np.percentile(resampled, [2.5, 97.5])
    return (float(low), float(high)) if high - low > MIN_INTERVAL_WIDTH else None

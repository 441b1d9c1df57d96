"""Morphing attack potential (MAP) and the mated morph presentation match rates.

`match_counts[morph, contributor, system]` is the number of the contributor's attempts that the system verified
against the morph. A morph with fewer contributors than the others repeats one of them, which changes no minimum.
"""

from typing import Literal

import numpy as np

Reading = Literal["joint", "separate"]
"""`joint` counts a system that accepts every contributor; `separate` counts the systems for each contributor."""


def is_match(scores: np.ndarray, threshold: float, is_similarity: bool) -> np.ndarray:
    """Return whether each score passes `threshold`: above it if `is_similarity`, below it for a distance.

    A score equal to `threshold` is no match, as in the program of the metric's authors. Nor is NaN.
    """
    return scores > threshold if is_similarity else scores < threshold


def compute_reached_cells(match_counts: np.ndarray, attempt_count: int, reading: Reading) -> np.ndarray:
    """Return whether each morph is verified in at least r attempts by at least c systems, as [morph, r - 1, c - 1].

    r runs from 1 to `attempt_count`.
    """
    has_enough_matches = match_counts[..., None] >= np.arange(1, attempt_count + 1)
    if reading == "joint":
        system_counts = has_enough_matches.all(axis=1).sum(axis=1)
    else:
        system_counts = has_enough_matches.sum(axis=2).min(axis=1)
    return np.asarray(system_counts[..., None] >= np.arange(1, match_counts.shape[2] + 1))


def compute_robustness(matrix: np.ndarray, column_weights: np.ndarray) -> np.ndarray:
    """Return, for each number of attempts, the weighted mean of the MAP `matrix` over the numbers of systems."""
    return np.asarray(np.average(matrix, axis=1, weights=column_weights))


def compute_generality(matrix: np.ndarray, row_weights: np.ndarray) -> np.ndarray:
    """Return, for each number of systems, the weighted mean of the MAP `matrix` over the numbers of attempts."""
    return np.asarray(np.average(matrix, axis=0, weights=row_weights))


def compute_weighted_average(matrix: np.ndarray, row_weights: np.ndarray, column_weights: np.ndarray) -> float:
    """Return the weighted mean of the MAP `matrix` over both axes."""
    return float(np.average(compute_robustness(matrix, column_weights), weights=row_weights))


def compute_mmpmr(match_counts: np.ndarray) -> np.ndarray:
    """Return, for each system, the fraction of morphs that every contributor matches at least once."""
    return np.asarray((match_counts > 0).all(axis=1).mean(axis=0))


def compute_fmmpmr(match_counts: np.ndarray, attempt_counts: np.ndarray) -> np.ndarray:
    """Return, for each system, the fraction of morphs that every contributor matches in every attempt."""
    return np.asarray((match_counts == attempt_counts).all(axis=1).mean(axis=0))


def compute_macer_by_cell(is_missed: np.ndarray, reached_cells: np.ndarray) -> np.ndarray:
    """Return, for each cell of the MAP matrix, the fraction missed of the morphs that reach it; NaN if none does."""
    with np.errstate(invalid="ignore"):
        return np.asarray(reached_cells[is_missed].sum(axis=0) / reached_cells.sum(axis=0))

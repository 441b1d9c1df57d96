"""Pairing of a demorpher's outputs with the source faces of the morph, and the scores that depend on it.

`scores[morph, output, source]` compares each output with each source face. The last two axes are 2 x 2 for
reference-free demorphing and 1 x 1 for differential demorphing. NaN marks an output in which no face was detected.
"""

import numpy as np


def assign_outputs(scores: np.ndarray) -> np.ndarray:
    """Return the index of the output that is paired with each source, as [morph, source].

    The pairing with the larger sum of `scores` is chosen. As in the paper, a tie swaps the outputs.
    """
    finite_scores = np.nan_to_num(scores)
    unswapped_sum = np.trace(finite_scores, axis1=1, axis2=2)
    swapped_sum = np.trace(finite_scores[:, ::-1], axis1=1, axis2=2)
    unswapped_indices = np.arange(scores.shape[1])
    return np.where((unswapped_sum > swapped_sum)[:, None], unswapped_indices, unswapped_indices[::-1])


def select_paired_scores(scores: np.ndarray, output_indices: np.ndarray) -> np.ndarray:
    """Return each source's score with the output that `output_indices` pairs it with, as [morph, source]."""
    return np.take_along_axis(scores, output_indices[:, None, :], axis=1)[:, 0]


def compute_impostor_scores(scores: np.ndarray, is_excluded: np.ndarray) -> np.ndarray:
    """Return the paper's impostor score: the maximum over the last axis where `is_excluded` is false, or NaN."""
    return np.asarray(np.fmax.reduce(np.where(is_excluded, np.nan, scores), axis=-1))


def compute_cross_weighted_quality(similarity: np.ndarray, quality: np.ndarray) -> np.ndarray:
    """Return each morph's sum of `similarity * quality` under the pairing that maximizes it (arXiv 2501.12319)."""
    product = np.nan_to_num(similarity) * quality
    return np.asarray(select_paired_scores(product, assign_outputs(product)).sum(axis=1))


def compute_rank(scores: np.ndarray, subject_ids: np.ndarray, mated_id: str, excluded_id: str) -> float:
    """Return the 1-based rank of subject `mated_id`, or infinity if its score is NaN.

    `scores` and `subject_ids` have one entry for each portrait, and a subject is ranked by its best portrait.
    Subject `excluded_id` is not counted. A tie counts against `mated_id`.
    """
    mated_score = scores[subject_ids == mated_id].max()
    if np.isnan(mated_score):
        return np.inf
    return 1.0 + len(set(subject_ids[scores >= mated_score]) - {mated_id, excluded_id})

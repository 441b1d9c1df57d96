"""Measure how similar the hidden faces of unrelated morphs are, which sets the threshold that `rings` links at."""

from collections.abc import Sequence

import numpy as np

from demorphctl.calibration.photos import SimulatedPhoto
from demorphctl.calibration.tails import ExponentialTail
from demorphctl.search.fusion import ScoreFusion
from demorphctl.search.gallery import Gallery
from demorphctl.search.normalization import compute_similarity

_TAIL_PROBABILITY = 1e-4
_MIN_TAIL_SIZE = 10


def fit_link_tails(morphs: Sequence[SimulatedPhoto], gallery: Gallery, fusion: ScoreFusion) -> list[ExponentialTail]:
    """Return the tail of the scores between `morphs` that share no person, or nothing if there are too few such pairs.

    The list has one tail for each number of photos in a pair, 0 to 2, whose applicant cannot be projected out.
    """
    normalizer = gallery.normalizer
    columns = normalizer.layout.embedding_columns
    photos = normalizer.center_and_normalize(np.array([morph.template for morph in morphs]))
    residuals = normalizer.compute_residual(photos, np.array([morph.applicant.reference for morph in morphs]))
    contributors = [
        gallery.get_reference_embeddings(np.array([person.subject_index for person in people if person]))
        for people in ([morph.applicant for morph in morphs], [morph.accomplice for morph in morphs])
    ]
    is_unrelated = np.ones((len(morphs), len(morphs)), bool)
    for first in contributors:
        for second in contributors:
            is_unrelated &= compute_similarity(first, second) < fusion.similarity_thresholds.mated_threshold
    is_unrelated = np.triu(is_unrelated)
    pair_count = int(is_unrelated.sum())
    tail_size = max(_MIN_TAIL_SIZE, round(pair_count * _TAIL_PROBABILITY))
    if pair_count < tail_size:
        return []
    tails = []
    for first, second in ((residuals, residuals), (residuals, photos), (photos, photos)):
        scores = (fusion.build_query(first, normalizer) @ second[:, columns].T)[is_unrelated]
        tails.append(ExponentialTail.fit(np.partition(scores, -tail_size)[-tail_size:].tolist(), pair_count))
    return tails

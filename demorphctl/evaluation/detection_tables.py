"""The MACER and BSCER table and the DET plot of a morph score, where a higher score indicates a morph."""

from collections.abc import Mapping, Sequence

import numpy as np

from demorphctl.evaluation.metrics import rates
from demorphctl.evaluation.results.document import Estimate, EvaluationResults, Plot

BSCER_OPERATING_POINTS = (0.01, 0.05, 0.1)


def add_detection_table(
    results: EvaluationResults,
    scores: np.ndarray,
    is_morph: np.ndarray,
    weights: np.ndarray,
    methods: Sequence[str] = (),
    subsets: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Add MACER at each of `BSCER_OPERATING_POINTS` to `results`, with a DET plot.

    `scores`, `is_morph` and the columns of the bootstrap `weights` have one entry for each sample. So has `methods`,
    if given: where the morphs have several morphing methods, each method gets a row of its own. So does each mask in
    `subsets` that has a morph, under its name.
    """
    table = results.ensure_table(
        "detection",
        "Morph detection",
        "A sample is classified as a morph when its score is above the threshold; one with no score never is. "
        "Each threshold is set on these bona fide samples.",
    )
    plot = results.add_plot(Plot(title="Detection error trade-off", x_label="BSCER", y_label="MACER", scale="det"))
    bona_fide_scores = scores[~is_morph]
    thresholds = {
        bscer: rates.find_thresholds(bona_fide_scores, bscer, weights[:, ~is_morph]) for bscer in BSCER_OPERATING_POINTS
    }
    groups = [("all", is_morph)]
    method_names = sorted({method for index, method in enumerate(methods) if is_morph[index]})
    if len(method_names) > 1:
        groups += [(name, is_morph & (np.array(methods) == name)) for name in method_names]
    groups += [(name, is_morph & mask) for name, mask in (subsets or {}).items() if (is_morph & mask).any()]
    for name, in_group in groups:
        estimates = {
            "morphs": Estimate.from_values(in_group.sum(), "count"),
            "bona fide": Estimate.from_values(len(bona_fide_scores), "count"),
        }
        for bscer, threshold in thresholds.items():
            macer = 1 - rates.compute_acceptance_rate(scores[in_group], threshold, weights[:, in_group])
            column = f"MACER at {bscer:.0%} BSCER"
            estimates[column] = Estimate.from_operating_point(macer, bscer, len(bona_fide_scores))
        table.add_row({"method": name}, estimates)
        plot.add_line(name, *rates.compute_error_tradeoff(scores[in_group], bona_fide_scores))

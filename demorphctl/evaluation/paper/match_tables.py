"""The paper's tables that are computed from comparison scores: II to V, and VII to IX."""

from collections.abc import Iterator, Sequence

import numpy as np

from demorphctl.evaluation.metrics import rates
from demorphctl.evaluation.paper.measurements import IdentityScores, Measurements
from demorphctl.evaluation.paper.morph_set import MorphSet
from demorphctl.evaluation.results.document import Estimate, EvaluationResults, Plot

FMR_OPERATING_POINTS = (0.001, 0.01, 0.05, 0.1)
RESTORATION_FMR = 0.01
MODEL_COMPARISON_FMR = 0.1
NEAREST_IMPOSTOR = "nearest face"
AUTHORS_IMPOSTOR = "other contributor"


def add_bias_table(results: EvaluationResults, morph_set: MorphSet, copy_baseline: Measurements) -> None:
    """Add Table II from the reference-free `copy_baseline`, whose outputs are the morph itself."""
    table = results.ensure_table(
        "bias",
        "Table II: bias toward the base image",
        "d' between the morph's similarity to its first source and to its second. Sorting the two of each morph "
        "gives about 1.4 for independent scores with no bias at all.",
    )
    for keys, scores, weights in _iter_row_scores(morph_set, [copy_baseline]):
        first, second = scores.source_scores[:, 0].T
        statistics = {
            "first source": rates.compute_mean(first, weights),
            "second source": rates.compute_mean(second, weights),
            "d'": rates.compute_d_prime(first, second, weights),
            "d', sorted": rates.compute_d_prime(np.maximum(first, second), np.minimum(first, second), weights),
        }
        table.add_row(keys, {column: Estimate.from_values(values) for column, values in statistics.items()})


def add_match_rate_table(results: EvaluationResults, morph_set: MorphSet, models: Sequence[Measurements]) -> None:
    """Add Table III or IV, depending on the mode that all `models` share."""
    mode = models[0].mode
    if mode == "reference-free":
        title = "Table III: reference-free true match rate"
        impostor_definition = (
            "other than the output's own, as in the paper's text, or the other contributor, as in its authors' code"
        )
    else:
        title = "Table IV: differential true match rate"
        impostor_definition = "of neither contributor"
    note = f"An output's impostor is the nearest true face {impostor_definition}. An output with no face is a miss."
    table = results.ensure_table(f"tmr-{mode}", title, note)
    for keys, scores, weights in _iter_row_scores(morph_set, models):
        impostors = {NEAREST_IMPOSTOR: scores.impostor_scores}
        if mode == "reference-free":
            impostors[AUTHORS_IMPOSTOR] = scores.other_contributor_scores
        for impostor_rule, impostor_scores in impostors.items():
            estimates = {
                "outputs": Estimate.from_values(scores.genuine_scores.size, "count"),
                "no face": Estimate.from_values(np.isnan(scores.genuine_scores).sum(), "count"),
            }
            for fmr in FMR_OPERATING_POINTS:
                estimate = estimate_true_match_rate(scores.genuine_scores, impostor_scores, weights, fmr)
                estimates[f"TMR at {100 * fmr:g}% FMR"] = estimate
            table.add_row(keys | {"impostor": impostor_rule}, estimates)


def add_restoration_table(results: EvaluationResults, morph_set: MorphSet, models: Sequence[Measurements]) -> None:
    """Add Table V for reference-free `models`."""
    table = results.ensure_table(
        "restoration",
        "Table V: restoration accuracy",
        f"Outputs that match their true face, at the threshold for {RESTORATION_FMR:.0%} FMR among the true faces.",
    )
    sources = morph_set.source_embeddings
    non_mated_by_matcher = {matcher: sources.compute_non_mated_scores(matcher) for matcher in sources.embeddings}
    for keys, scores, weights in _iter_row_scores(morph_set, models):
        non_mated_scores = non_mated_by_matcher[keys["matcher"]]
        threshold = rates.find_threshold(non_mated_scores, RESTORATION_FMR)
        estimates = {"threshold": Estimate.from_values(threshold)}
        for position, genuine_scores in enumerate(scores.genuine_scores.T, 1):
            accuracy = rates.compute_mean(genuine_scores > threshold, weights)
            estimate = Estimate.from_operating_point(accuracy, RESTORATION_FMR, len(non_mated_scores))
            estimates[f"subject {position}"] = estimate
        table.add_row(keys, estimates)


def add_distance_table(results: EvaluationResults, morph_set: MorphSet, models: Sequence[Measurements]) -> None:
    """Add Table VII for reference-free `models`, and the cumulative distributions of Figure 6."""
    table = results.ensure_table(
        "distances",
        "Table VII: cosine distances",
        "Between the two outputs, where more is better, and from each output to its true face, where less is.",
    )
    plots: dict[str, Plot] = {}
    for keys, scores, weights in _iter_row_scores(morph_set, models):
        title = f"Figure 6: distances on {keys['method']} morphs, by {keys['matcher']}"
        if title not in plots:
            plots[title] = results.add_plot(Plot(title=title, x_label="cosine distance", y_label="morphs within it, %"))
        columns = {
            "OUT1-OUT2": scores.output_distances,
            "BF1-OUT1": 1 - scores.genuine_scores[:, 0],
            "BF2-OUT2": 1 - scores.genuine_scores[:, 1],
        }
        estimates = {}
        for column, distances in columns.items():
            estimates[column] = Estimate.from_values(rates.compute_mean(distances, weights))
            sorted_distances = np.sort(distances[np.isfinite(distances)])
            if len(sorted_distances):
                cumulative_percent = 100 * np.arange(1, len(sorted_distances) + 1) / len(distances)
                plots[title].add_line(f"{keys['model']}: {column}", sorted_distances, cumulative_percent)
        table.add_row(keys, estimates)


def add_separation_table(results: EvaluationResults, morph_set: MorphSet, models: Sequence[Measurements]) -> None:
    """Add Table VIII for differential `models`."""
    note = "d' is negative where impostors score higher than the true face."
    table = results.ensure_table("separation", "Table VIII: differential genuine and impostor scores", note)
    for keys, scores, weights in _iter_row_scores(morph_set, models):
        genuine = scores.genuine_scores[:, 0]
        impostor = scores.impostor_scores[:, 0]
        statistics = {
            "genuine": rates.compute_mean(genuine, weights),
            "impostor": rates.compute_mean(impostor, weights),
            "d'": rates.compute_d_prime(genuine, impostor, weights),
        }
        table.add_row(keys, {column: Estimate.from_values(values) for column, values in statistics.items()})


def add_model_comparison_table(results: EvaluationResults, morph_set: MorphSet, models: Sequence[Measurements]) -> None:
    """Add Table IX, with one row for each of `models` and one column for each matcher."""
    note = f"TMR at {MODEL_COMPARISON_FMR:.0%} FMR, by matcher."
    table = results.ensure_table("models", "Table IX: models side by side", note)
    rows: dict[tuple[str, str], dict[str, Estimate]] = {}
    for keys, scores, weights in _iter_row_scores(morph_set, models):
        estimates = rows.setdefault((keys["method"], keys["model"]), {})
        estimates[keys["matcher"]] = estimate_true_match_rate(
            scores.genuine_scores, scores.impostor_scores, weights, MODEL_COMPARISON_FMR
        )
    for (method, label), estimates in rows.items():
        table.add_row({"mode": models[0].mode, "method": method, "model": label}, estimates)


def _iter_row_scores(
    morph_set: MorphSet, models: Sequence[Measurements]
) -> Iterator[tuple[dict[str, str], IdentityScores, np.ndarray]]:
    """Yield the row keys, the scores and the bootstrap weights for each morphing method, matcher and model."""
    for method, mask in morph_set.method_masks.items():
        weights = morph_set.weights[:, mask]
        for matcher in morph_set.source_embeddings.embeddings:
            for model in models:
                keys = {"method": method, "matcher": matcher, "model": model.label}
                yield keys, model.identity_scores[matcher].select_morphs(mask), weights


def estimate_true_match_rate(
    genuine_scores: np.ndarray, impostor_scores: np.ndarray, weights: np.ndarray, fmr: float
) -> Estimate:
    """Return the TMR at `fmr`. Both kinds of scores are [morph, source], and `weights` is [resample, morph]."""
    genuine = genuine_scores.ravel()
    impostor = impostor_scores.ravel()
    if np.isnan(impostor).all() and np.isnan(genuine).all():
        return Estimate.from_values(0, "share")  # No output has a face, so the TMR is 0 at any threshold.
    output_weights = weights.repeat(genuine_scores.shape[1], axis=1)
    tmr = rates.compute_true_match_rate(genuine, impostor, fmr, output_weights)
    return Estimate.from_operating_point(tmr, fmr, int(np.isfinite(impostor).sum()))

"""The MAP matrix of a set of recognition systems, and the tables and files that derive from it."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from demorphctl.errors import InputError
from demorphctl.evaluation.attack.detector_scores import MorphDetectorScores, add_detector_tables
from demorphctl.evaluation.attack.score_files import RecognitionSystem, count_matches
from demorphctl.evaluation.metrics import attack_potential
from demorphctl.evaluation.metrics.attack_potential import Reading
from demorphctl.evaluation.results.document import Estimate, EvaluationResults, Plot, ResultTable, Unit
from demorphctl.files import write_atomic

READING_DESCRIPTIONS: dict[Reading, str] = {
    "joint": "a system counts when it accepts every contributor",
    "separate": "systems are counted for each contributor apart",
}


def add_potential_tables(
    results: EvaluationResults,
    systems: list[RecognitionSystem],
    reading: Reading = "joint",
    row_weights: Sequence[float] | None = None,
    column_weights: Sequence[float] | None = None,
    detector_scores: MorphDetectorScores | None = None,
) -> None:
    """Add the MAP matrix of `systems` to `results`, with its curves, its average and each system's match rates.

    `row_weights` has one entry for each number of attempts and `column_weights` one for each number of systems; both
    default to equal weights. With `detector_scores`, the detector's MACER in each cell of the matrix is added too.
    """
    match_counts, attempt_counts = count_matches(systems)
    reached_cells = attack_potential.compute_reached_cells(match_counts, attempt_counts.min(), reading)
    matrix = reached_cells.mean(axis=0)
    attempt_weights = _validate_weights(row_weights, matrix.shape[0], "row")
    system_weights = _validate_weights(column_weights, matrix.shape[1], "column")

    results.settings |= {
        "morphs": str(len(match_counts)),
        "reading": f"{reading}: {READING_DESCRIPTIONS[reading]}",
        "row weights": _format_weights(attempt_weights),
        "column weights": _format_weights(system_weights),
        "standard": "Terms of ISO/IEC 20059:2025, clauses 3 and 4. No conformance is claimed.",
    }
    if attempt_counts.min() < attempt_counts.max():
        results.warnings.append(
            f"Contributors have from {attempt_counts.min()} to {attempt_counts.max()} attempts. All of them count, "
            f"and the matrix has {attempt_counts.min()} rows."
        )
    note = "The morphs that each contributor matches in at least so many attempts, on at least so many systems."
    _add_matrix_rows(results.ensure_table("matrix", "MAP matrix", note), matrix, "share")
    _add_matrix_rows(results.ensure_table("counts", "MAP matrix, as counts"), reached_cells.sum(axis=0), "count")
    _add_curve(results, "robustness", "attempts", attack_potential.compute_robustness(matrix, system_weights))
    _add_curve(results, "generality", "systems", attack_potential.compute_generality(matrix, attempt_weights))
    average = attack_potential.compute_weighted_average(matrix, attempt_weights, system_weights)
    average_table = results.ensure_table("average", "Weighted average")
    average_table.add_row({}, {"weighted average MAP": Estimate.from_values(average, "share")})
    _add_system_table(results, systems, match_counts, attempt_counts)

    if detector_scores:
        is_missed = add_detector_tables(results, detector_scores, list(systems[0].scores))
        macer = attack_potential.compute_macer_by_cell(is_missed, reached_cells)
        note = "Of the morphs that reach each cell of the MAP matrix, the share that the detector misses."
        _add_matrix_rows(results.ensure_table("macer", "MACER at each attack potential", note), macer, "share")


def write_matrix_files(results: EvaluationResults, output_directory: Path) -> None:
    """Write MAP.txt and MAPCount.txt to `output_directory`, in the format of the program of the metric's authors."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for filename, table_name, number_format in (("MAP.txt", "matrix", "{}"), ("MAPCount.txt", "counts", "{:.0f}")):
        rows = results[table_name].rows
        system_count = len(rows[0].figures)
        lines = [["", *map(str, range(1, system_count + 1))]]
        for attempt_count, row in enumerate(rows, 1):
            cells = [number_format.format(estimate.value) for estimate in row.figures.values()]
            lines.append([str(attempt_count), *cells])
        lines.append(["Image count:", results.settings["morphs"]])
        write_atomic(output_directory / filename, "\n".join("\t".join(line) for line in lines).encode())


def _validate_weights(weights: Sequence[float] | None, expected_count: int, axis_name: str) -> np.ndarray:
    """Return `weights` as an array, or `expected_count` ones if it is None."""
    values = np.ones(expected_count) if weights is None else np.array(weights)
    if len(values) != expected_count or not (values >= 0).all() or not 0 < values.sum() < np.inf:
        raise InputError(
            f"Give {expected_count} {axis_name} weights, finite, none negative and not all zero; "
            f"got {_format_weights(values)}."
        )
    return values


def _format_weights(weights: np.ndarray) -> str:
    return ", ".join(f"{weight:g}" for weight in weights)


def _add_matrix_rows(table: ResultTable, matrix: np.ndarray, unit: Unit) -> None:
    for attempt_count, row in enumerate(matrix, 1):
        estimates = {f"systems: {count}": Estimate.from_values(value, unit) for count, value in enumerate(row, 1)}
        table.add_row({"attempts": str(attempt_count)}, estimates)


def _add_curve(results: EvaluationResults, name: str, axis_name: str, values: np.ndarray) -> None:
    """Add a table and a plot of `values`, the MAP for 1, 2, ... of the attempts or systems that `axis_name` names."""
    table = results.ensure_table(name, f"{name.capitalize()} curve")
    for count, value in enumerate(values, 1):
        table.add_row({axis_name: str(count)}, {"MAP": Estimate.from_values(value, "share")})
    plot = Plot(title=table.title, x_label=f"at least so many {axis_name}", y_label="MAP, %", scale="steps")
    plot.add_line(name, np.arange(1, len(values) + 1), 100 * values)
    results.add_plot(plot)


def _add_system_table(
    results: EvaluationResults, systems: list[RecognitionSystem], match_counts: np.ndarray, attempt_counts: np.ndarray
) -> None:
    table = results.ensure_table("systems", "Each system alone", "A failed comparison counts as no match.")
    mmpmr = attack_potential.compute_mmpmr(match_counts)
    fmmpmr = attack_potential.compute_fmmpmr(match_counts, attempt_counts)
    for index, system in enumerate(systems):
        direction = "above" if system.is_similarity else "below"
        table.add_row(
            {"system": system.name, "match": f"{direction} {system.threshold:g}"},
            {
                "MMPMR": Estimate.from_values(mmpmr[index], "share"),
                "FMMPMR": Estimate.from_values(fmmpmr[index], "share"),
                "failed comparisons": Estimate.from_values(system.count_failed_comparisons(), "count"),
            },
        )

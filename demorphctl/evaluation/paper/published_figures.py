"""The figures of "dc-GAN: Dual-Conditioned GAN for Face Demorphing From a Single Morph", beside a run's own."""

from typing import NamedTuple

from demorphctl.evaluation.paper.match_tables import AUTHORS_IMPOSTOR, NEAREST_IMPOSTOR
from demorphctl.evaluation.results.document import Estimate, EvaluationResults, ResultRow, Unit

PAPER_LABEL = "dc-GAN paper"


class _Column(NamedTuple):
    """A column of the comparison, and the cells of the run's own tables that fill it."""

    title: str
    table_name: str
    measure: str
    mode: str = "reference-free"
    impostor: str = NEAREST_IMPOSTOR
    unit: Unit = "number"


_TMR = "TMR at 10% FMR"
_COLUMNS = (
    _Column(f"{_TMR}, authors' impostor", "tmr-reference-free", _TMR, impostor=AUTHORS_IMPOSTOR, unit="share"),
    _Column("OUT1-OUT2", "distances", "OUT1-OUT2"),
    _Column("BF1-OUT1", "distances", "BF1-OUT1"),
    _Column("BF2-OUT2", "distances", "BF2-OUT2"),
    _Column("SSIM", "quality", "SSIM"),
    _Column("PSNR", "quality", "PSNR"),
    _Column(f"differential {_TMR}", "tmr-differential", _TMR, mode="differential", unit="share"),
    _Column("differential d'", "separation", "d'", mode="differential"),
)
PUBLISHED_FIGURES = {
    "AMSL": (0.9386, 0.4053, 0.3324, 0.3847, 0.7765, 18.1377, 0.9488, 2.66),
    "OpenCV": (0.9399, 0.4910, 0.4115, 0.3878, 0.5742, 17.7306, 0.8812, 3.60),
    "FaceMorpher": (0.9439, 0.4961, 0.4084, 0.4442, 0.5554, 17.7578, 0.9740, 2.04),
    "WebMorph": (0.8987, 0.4825, 0.3802, 0.4078, 0.5696, 17.7022, 0.8938, 2.07),
    "StyleGAN": (0.5892, 0.4193, 0.4377, 0.3864, 0.5607, 18.3152, 0.5404, 0.80),
    "MorDiff": (0.9375, 0.3338, 0.4247, 0.4043, 0.6631, 18.5223, 0.9032, 1.96),
}
"""By morph set, in the order of `_COLUMNS`: from the paper's Tables III, VII, VI, IV and VIII."""


def add_published_figures_table(results: EvaluationResults) -> None:
    """Add a table with the paper's figures, followed by the same measures from the tables that `results` has."""
    measured_rows = dict.fromkeys(
        (row.keys["model"], row.keys["method"], row.keys["matcher"]) for row in results["cross-weighted"].rows
    )
    rows_by_table = {table.name: table.rows for table in results.tables}
    table = results.ensure_table(
        "paper",
        "The paper's figures beside this run's",
        "Shukla and Ross, FG 2025. The paper's rates and d' are with ArcFace, and its distances are means over five "
        "matchers. Its reference-free TMR is listed under the impostor of the authors' code, the other contributor, "
        "although its text names the nearest face. Other morphs, people or matchers give other figures.",
    )
    for set_name, values in PUBLISHED_FIGURES.items():
        table.add_row(
            {"model": PAPER_LABEL, "method": set_name, "matcher": "ArcFace"},
            {
                column.title: Estimate.from_values(value, column.unit)
                for column, value in zip(_COLUMNS, values, strict=True)
            },
        )
    for model, method, matcher in measured_rows:
        keys = {"model": model, "method": method, "matcher": matcher}
        table.add_row(
            keys,
            {
                column.title: _find_estimate(rows_by_table.get(column.table_name, []), column, keys)
                for column in _COLUMNS
            },
        )


def _find_estimate(rows: list[ResultRow], column: _Column, keys: dict[str, str]) -> Estimate:
    """Return the cell of `column` in the one of `rows` that agrees with `keys`, or an empty cell."""
    expected_keys = keys | {"mode": column.mode, "impostor": column.impostor}
    matches = (row for row in rows if row.keys.items() <= expected_keys.items())
    return next((row.figures[column.measure] for row in matches), Estimate(unit=column.unit))

"""The data model of an evaluation's results. Its field names are the keys of the JSON file."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from typing import Literal, Self

import numpy as np
from pydantic import BaseModel, Field

from demorphctl.calibration.tails import can_measure_rate
from demorphctl.evaluation.metrics.bootstrap import compute_interval

Unit = Literal["share", "number", "count"]
UNIT_FORMATS: dict[Unit, str] = {"share": "{:z.1%}", "number": "{:z.3f}", "count": "{:,.0f}"}
SMALL_NUMBER_FORMAT = "{:z.4f}"
MAX_PLOT_POINTS = 400


class Estimate(BaseModel):
    """A measured value with the bounds of its 95% interval. If there is no value, `note` gives the reason."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    unit: Unit = "number"
    note: str = ""

    @classmethod
    def from_values(cls, values: np.ndarray | float, unit: Unit = "number") -> Self:
        """Build an estimate from one value, or from the sample's value followed by those of its resamples."""
        values = np.atleast_1d(values)
        if not np.isfinite(values[0]):
            return cls(unit=unit, note="no data")
        low, high = compute_interval(values) or (None, None)
        return cls(value=float(values[0]), low=low, high=high, unit=unit)

    @classmethod
    def from_operating_point(cls, values: np.ndarray | float, error_rate: float, trial_count: int) -> Self:
        """Build a fraction measured at `error_rate`. It has no value if `trial_count` is too small for that rate."""
        if not can_measure_rate(error_rate, trial_count):
            return cls(unit="share", note="sample too small")
        return cls.from_values(values, "share")

    def __str__(self) -> str:
        if self.value is None:
            return self.note
        is_small_number = self.unit == "number" and abs(self.value) < 0.1
        number_format = SMALL_NUMBER_FORMAT if is_small_number else UNIT_FORMATS[self.unit]
        text = number_format.format(self.value)
        if self.low is not None:
            text += f" [{number_format.format(self.low)}, {number_format.format(self.high)}]"
        if self.note:
            text += f" ({self.note})"
        return text


class ResultRow(BaseModel):
    """A table row. `keys` holds the cells that identify it and `figures` the measured cells, both by column name."""

    keys: dict[str, str]
    figures: dict[str, Estimate]


class ResultTable(BaseModel):
    """A table whose rows all have the same columns."""

    name: str = Field(description="Also the name of its CSV file.")
    title: str
    note: str = ""
    rows: list[ResultRow] = []

    def add_row(self, keys: dict[str, str], estimates: dict[str, Estimate]) -> None:
        self.rows.append(ResultRow(keys=keys, figures=estimates))

    @property
    def columns(self) -> list[str]:
        return [*self.rows[0].keys, *self.rows[0].figures]

    def iter_formatted_rows(self) -> Iterator[list[str]]:
        """Yield the cells of each row as text, in the order of `columns`."""
        for row in self.rows:
            yield [*row.keys.values(), *map(str, row.figures.values())]


class Plot(BaseModel):
    """A line plot. `lines` maps each legend label to its x values and y values."""

    title: str
    x_label: str
    y_label: str
    scale: Literal["linear", "steps", "log", "det"] = "linear"
    lines: dict[str, tuple[list[float], list[float]]] = {}

    def add_line(self, label: str, x: np.ndarray | Sequence[float], y: np.ndarray | Sequence[float]) -> None:
        """Add a line, evenly subsampled to at most `MAX_PLOT_POINTS` points."""
        indices = np.unique(np.linspace(0, len(x) - 1, MAX_PLOT_POINTS).round().astype(int))
        self.lines[label] = (np.asarray(x)[indices].tolist(), np.asarray(y)[indices].tolist())


class EvaluationResults(BaseModel):
    """All output of one run of `evaluate` or `map`. Indexing by a table's name returns that table."""

    schema_version: int = 1
    title: str
    program: str = f"demorphctl {version('demorphctl')}"
    created: datetime = Field(default_factory=lambda: datetime.now(UTC).replace(microsecond=0))
    settings: dict[str, str] = Field(default={}, description="What is needed to repeat the run: data, hashes, seed.")
    warnings: list[str] = []
    tables: list[ResultTable] = []
    plots: list[Plot] = []
    contact_sheets: dict[str, bytes] = Field(
        default={}, exclude=True, description="JPEG images by title, for the page."
    )

    def ensure_table(self, name: str, title: str, note: str = "") -> ResultTable:
        """Return the table called `name`, appending an empty one if there is none."""
        if not any(table.name == name for table in self.tables):
            self.tables.append(ResultTable(name=name, title=title, note=note))
        return self[name]

    def add_plot(self, plot: Plot) -> Plot:
        """Append `plot` and return it."""
        self.plots.append(plot)
        return plot

    def __getitem__(self, name: str) -> ResultTable:
        return {table.name: table for table in self.tables}[name]

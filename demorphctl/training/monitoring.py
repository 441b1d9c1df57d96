"""Files for monitoring a training run: loss and accuracy curves, and grids of sample outputs."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from torch import Tensor

from demorphctl.faces.face import to_uint8
from demorphctl.files import open_atomic, write_atomic
from demorphctl.inputs.generated_images import encode_generated_image
from demorphctl.inputs.tabular.table_io import write_csv
from demorphctl.training.run_directory import LossHistory

ACCURACY_PREFIX = "dev/"
"""An accuracy column is named `dev/MEASURE/SERIES`."""
_AXIS_COLUMNS = ("step", "samples", "seconds")

type _Panels = dict[str, dict[str, str]]
"""The column of each curve, by panel title and curve label."""


def write_loss_curves(run_directory: Path, history: LossHistory) -> None:
    """Write `history` to losses.csv, and plot it in losses.png with one panel for each loss term."""
    columns = list(history[-1])
    with open_atomic(run_directory / "losses.csv") as file:
        write_csv(file, columns, [dict.fromkeys(columns) | row for row in history])
    panels: _Panels = defaultdict(dict)
    for column in columns:
        if column not in _AXIS_COLUMNS and not column.startswith(ACCURACY_PREFIX):
            term = column.removeprefix("validation_")
            panels[term]["training" if term == column else "held-out people"] = column
    _plot_panels(run_directory / "losses.png", history, panels, "step")


def write_accuracy_curves(run_directory: Path, history: LossHistory) -> None:
    """Plot the accuracy columns of `history` against samples in accuracy.png, with one panel for each measure."""
    panels: _Panels = defaultdict(dict)
    for column in history[-1]:
        if column.startswith(ACCURACY_PREFIX):
            _, measure, series = column.split("/")
            panels[measure][series] = column
    _plot_panels(run_directory / "accuracy.png", history, panels, "samples")


def _plot_panels(path: Path, history: LossHistory, panels: _Panels, x_column: str) -> None:
    figure = Figure(figsize=(3.2 * max(1, len(panels)), 3), layout="tight")
    for index, (title, columns) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), index, title=title, xlabel=x_column)
        for label, column in columns.items():
            rows = [row for row in history if column in row]
            axes.plot([row[x_column] for row in rows], [row[column] for row in rows], ".-", label=label)
        axes.legend()
    with open_atomic(path) as file:
        figure.savefig(file, format="png")


def write_sample_grid(run_directory: Path, step: int, images: Tensor, generated: Tensor, targets: Tensor) -> None:
    """Write samples/STEP.jpg with one row for each morph: the input `images`, then `generated`, then `targets`."""
    rgb_inputs = images[:, :6]  # Any further channels are the flow of a warped reference.
    columns = [column.cpu().numpy() for group in (rgb_inputs, generated, targets) for column in group.split(3, dim=1)]
    grid = np.vstack(list(np.concatenate(columns, axis=3).transpose(0, 2, 3, 1)))
    sample_directory = run_directory / "samples"
    sample_directory.mkdir(exist_ok=True)
    write_atomic(sample_directory / f"{step:09}.jpg", encode_generated_image(to_uint8(255 * grid)))

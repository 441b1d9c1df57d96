"""Rendering of a plot as an SVG image for inline use in an HTML page."""

import base64
import io

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.special import ndtri

from demorphctl.evaluation.results.document import Plot

DET_TICKS = np.array([0.001, 0.01, 0.05, 0.2, 0.5, 0.8, 0.95])
# Labels contain users' names for models and methods, so a dollar sign must not start mathtext.
MATPLOTLIB_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "demorphctl", "font.size": 9}


def render_data_url(plot: Plot) -> str:
    """Render `plot` as SVG and return it as a `data:` URL."""
    with mpl.rc_context(MATPLOTLIB_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(6, 3.6 + 0.09 * len(plot.lines)), layout="constrained")
        axes = figure.subplots()
        lines = []
        for x, y in plot.lines.values():
            points = (_to_normal_deviates(x), _to_normal_deviates(y)) if plot.scale == "det" else (x, y)
            lines += axes.plot(*points, marker="o" if plot.scale == "steps" else "")
        axes.set(xlabel=plot.x_label, ylabel=plot.y_label)
        _set_scale(axes, plot)
        axes.grid(alpha=0.3)
        figure.legend(lines, list(plot.lines), fontsize=8, loc="outside lower center", ncols=2, frameon=False)
        svg = io.BytesIO()
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Format", "Type"]))
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _to_normal_deviates(rates: list[float] | np.ndarray) -> np.ndarray:
    """Map `rates` to the probit scale of a DET plot. Rates of 0 and 1 are clipped to the edge of the axes."""
    return np.asarray(ndtri(np.clip(rates, DET_TICKS[0] / 2, 0.99)))


def _set_scale(axes: Axes, plot: Plot) -> None:
    if plot.scale == "det":
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks(_to_normal_deviates(DET_TICKS), [f"{100 * tick:g}%" for tick in DET_TICKS])
    elif plot.scale == "log":
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")
    elif plot.scale == "steps":
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.set_ylim(bottom=0)

"""Panels with one curve per method. Matplotlib is imported on first use."""

from collections.abc import Hashable, Mapping, Sequence
from math import ceil
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from kernels.runtime.array_types import Array

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's palette for color-blind readers. Markers and line styles distinguish curves in grayscale.
CURVE_STYLES = (
    {"color": "#0072B2", "marker": "o", "linestyle": "-"},
    {"color": "#D55E00", "marker": "s", "linestyle": "--"},
    {"color": "#009E73", "marker": "^", "linestyle": "-."},
    {"color": "#CC79A7", "marker": "v", "linestyle": "-"},
    {"color": "#E69F00", "marker": "D", "linestyle": "--"},
    {"color": "#000000", "marker": "x", "linestyle": ":"},
)
# A longer curve has markers on a subset of its points, so that they do not overlap.
_MAX_MARKER_COUNT = 15
# The width and height of a panel, and the width of a legend, in inches.
_PANEL_SIZE = (4.2, 3.3)
_LEGEND_WIDTH = 2.2


class Curve(NamedTuple):
    """Points, and optionally the lengths of their error bars, of shape (n,) or (2, n) for (below, above)."""

    x: Array
    y: Array
    errors: Array | None = None


class Panel(NamedTuple):
    """The curve of each method, and keyword arguments for ``Axes.set``."""

    curves: Mapping[Any, Curve]
    settings: Mapping[str, Any]


def create_figure(width: float, height: float) -> Figure:
    """Return a figure of the given size in inches, which pyplot does not manage."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("plots require Matplotlib: pip install matplotlib") from None
    return Figure(figsize=(width, height), layout="constrained")


def escape_mathtext(label: Hashable) -> str:
    """Return `label` as a string that Matplotlib draws literally."""
    return str(label).replace("$", r"\$")


def draw_curve(axes: Axes, curve: Curve, style_index: int) -> Any:
    """Draw `curve` in one of `CURVE_STYLES`, and return its legend handle."""
    style: dict[str, Any] = CURVE_STYLES[style_index % len(CURVE_STYLES)]
    stride = max(ceil(len(curve.x) / _MAX_MARKER_COUNT), 1)
    return axes.errorbar(
        curve.x,
        curve.y,
        yerr=curve.errors,
        markevery=stride,
        errorevery=stride,
        markersize=5,
        fillstyle="none",
        linewidth=1.3,
        elinewidth=0.8,
        capsize=2,
        **style,
    )


def plot_panels(panels: Sequence[Panel]) -> Figure:
    """Draw `panels` side by side. More methods than `CURVE_STYLES` are divided among rows with equal axes."""
    methods = list(dict.fromkeys(method for panel in panels for method in panel.curves))
    row_count = max(ceil(len(methods) / len(CURVE_STYLES)), 1)
    width, height = _PANEL_SIZE
    figure = create_figure(width * len(panels) + _LEGEND_WIDTH, height * row_count)
    grid = figure.subplots(row_count, len(panels), squeeze=False, sharex="col", sharey="col")
    method_groups = np.array_split(np.arange(len(methods)), row_count)
    for axes_row, method_indices in zip(grid, method_groups, strict=True):
        handles = {}
        for style_index, method_index in enumerate(method_indices):
            method = methods[method_index]
            for axes, panel in zip(axes_row, panels, strict=True):
                if method in panel.curves:
                    handles[escape_mathtext(method)] = draw_curve(axes, panel.curves[method], style_index)
        legend = axes_row[-1].legend(
            handles.values(), [""] * len(handles), loc="upper left", bbox_to_anchor=(1, 1), frameon=False
        )
        # Axes.legend would omit a label that starts with an underscore.
        for text, label in zip(legend.get_texts(), handles, strict=True):
            text.set_text(label)
    for axes_row in grid:
        for axes, panel in zip(axes_row, panels, strict=True):
            axes.set(**panel.settings)
            axes.tick_params(labelbottom=True)
            axes.grid(alpha=0.3)
    return figure

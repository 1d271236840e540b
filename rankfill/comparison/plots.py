"""Plots of the results of `compare_methods` and `trace_convergence`."""

from math import ceil
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from kernels.data.validation import check_number
from rankfill.comparison.curves import Curve, Panel, create_figure, escape_mathtext, plot_panels

if TYPE_CHECKING:
    from matplotlib.figure import Figure
else:
    Figure = "matplotlib.figure.Figure"  # For inspect.signature, which evaluates annotations.

# The customary bound on the relative error of an exact recovery.
RECOVERY_THRESHOLD = 1e-4
# A logarithmic axis shows smaller errors, including zero, at this value.
_MIN_PLOTTED_ERROR = np.finfo(float).eps
# The number of recovery maps in a row, and the width and height of each in inches.
_MAX_MAPS_PER_ROW = 3
_MAP_SIZE = (3.1, 2.6)
# More labels would overlap.
_MAX_RANK_TICK_COUNT = 10


def plot_phase_transition(
    results: pd.DataFrame, *, threshold: float = RECOVERY_THRESHOLD, shape: tuple[int, int] | None = None
) -> Figure:
    """Plot the fraction of trials in which each method recovers the held-out entries.

    Parameters
    ----------
    results : DataFrame
        A result of `compare_methods`, or the concatenated results for several ranks.
    threshold : float, default 1e-4
        A trial is a recovery if its ``relative_error`` is below this value. A failed run is not.
    shape : tuple of int, optional
        The shape of the matrices. With several ranks, it adds the curve on which the observed entries are as
        many as the degrees of freedom.

    Returns
    -------
    matplotlib.figure.Figure
        For several ranks, a map over rank and observed fraction for each method. For one rank, two panels
        against the observed fraction: the recovery rate with its standard error, and the median error with
        its quartiles.

    Raises
    ------
    ImportError
        If Matplotlib is not installed.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> truth = np.outer(np.arange(1.0, 21.0), np.arange(1.0, 16.0))
    >>> methods = {"SVP": rankfill.svp}
    >>> results = rankfill.compare_methods(truth, methods, observed_fractions=[0.5, 0.7], seeds=2)
    >>> rankfill.plot_phase_transition(results).axes[0].get_ylabel()
    'Recovery rate'
    """
    _check_table("results", results, ["method", "observed_fraction", "relative_error"])
    trials = results.assign(recovered=results["relative_error"] < check_number("threshold", threshold))
    if "rank" in trials and trials["rank"].nunique() > 1:
        return plot_recovery_maps(trials, shape)
    return plot_recovery_curves(trials, "observed_fraction", xlabel="Observed fraction")


def plot_recovery_curves(trials: pd.DataFrame, x: str, **settings: str) -> Figure:
    """Plot the columns "recovered" and "relative_error" of `trials` against `x`, with error bars."""
    rate_curves = {}
    error_curves = {}
    for method, rows in trials.groupby("method", sort=False):
        outcomes = rows.groupby(x)["recovered"]
        rates = outcomes.mean()
        standard_errors = np.sqrt(rates * (1 - rates) / outcomes.size())
        rate_curves[method] = Curve(rates.index.to_numpy(), rates.to_numpy(), standard_errors.to_numpy())
        errors = rows["relative_error"].clip(lower=_MIN_PLOTTED_ERROR)
        quartiles = errors.groupby(rows[x].to_numpy()).quantile([0.25, 0.5, 0.75]).unstack().to_numpy().T
        error_curves[method] = Curve(rates.index.to_numpy(), quartiles[1], np.abs(np.diff(quartiles, axis=0)))
    rate_settings = {"ylabel": "Recovery rate", "ylim": (-0.05, 1.05)}
    error_settings = {"ylabel": "Median relative error", "yscale": _select_error_scale(trials)}
    return plot_panels(
        [Panel(rate_curves, rate_settings | settings), Panel(error_curves, error_settings | settings)]
    )


def plot_recovery_maps(trials: pd.DataFrame, shape: tuple[int, int] | None) -> Figure:
    """Plot the mean of the column "recovered" over "rank" and "observed_fraction", for each method."""
    methods = trials.groupby("method", sort=False)
    row_count = ceil(len(methods) / _MAX_MAPS_PER_ROW)
    column_count = ceil(len(methods) / row_count)
    width, height = _MAP_SIZE
    figure = create_figure(width * column_count + 1, height * row_count + 0.4)
    for index, (method, rows) in enumerate(methods, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        rates = rows.groupby(["rank", "observed_fraction"])["recovered"].mean().unstack()
        # The ranks of a tensor model can be tuples, which become categories.
        ticks = rates.index if pd.api.types.is_numeric_dtype(rates.index) else list(map(str, rates.index))
        mesh = axes.pcolormesh(rates.columns, ticks, rates, vmin=0, vmax=1, cmap="gray")
        mesh.set_edgecolor("face")  # PDF viewers otherwise show seams between the cells.
        axes.set(title=escape_mathtext(method), xlabel="Observed fraction", ylabel="Rank")
        axes.set_yticks(ticks[:: ceil(len(ticks) / _MAX_RANK_TICK_COUNT)])
        if shape is not None:
            ranks = np.linspace(0, min(shape), 100)
            fractions = ranks * (sum(shape) - ranks) / np.prod(shape)
            label = "Observed entries = degrees of freedom"
            axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # The curve must not widen the view.
            axes.plot(fractions, ranks, color="#D55E00", label=label)
    figure.colorbar(mesh, ax=figure.axes, label="Recovery rate", aspect=15 * row_count)
    if shape is not None:
        figure.legend(handles=axes.lines, loc="outside lower center", frameon=False)
    return figure


def plot_convergence(trace: pd.DataFrame) -> Figure:
    """Plot the error of each method against the iteration and against time.

    Parameters
    ----------
    trace : DataFrame
        A result of `trace_convergence`.

    Returns
    -------
    matplotlib.figure.Figure
        Two panels with logarithmic axes, and another row of panels for every six methods.

    Raises
    ------
    ImportError
        If Matplotlib is not installed.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> truth = np.outer(np.arange(1.0, 21.0), np.arange(1.0, 16.0))
    >>> trace = rankfill.trace_convergence(truth, {"SVP": rankfill.svp}, observed_fraction=0.7)
    >>> [axes.get_xlabel() for axes in rankfill.plot_convergence(trace).axes]
    ['Iteration', 'Time (s)']
    """
    _check_table("trace", trace, ["method", "iteration", "seconds", "relative_error"])
    scale = _select_error_scale(trace)
    panels = []
    for x, label in {"iteration": "Iteration", "seconds": "Time (s)"}.items():
        curves = {
            method: Curve(
                rows[x].to_numpy(), rows["relative_error"].clip(lower=_MIN_PLOTTED_ERROR).to_numpy()
            )
            for method, rows in trace.groupby("method", sort=False)
        }
        panels.append(
            Panel(curves, {"xlabel": label, "ylabel": "Relative error", "xscale": scale, "yscale": scale})
        )
    return plot_panels(panels)


def _select_error_scale(table: pd.DataFrame) -> str:
    """Return "log", unless every run failed: a logarithmic axis requires a positive value."""
    return "log" if table["relative_error"].notna().any() else "linear"


def _check_table(name: str, table: pd.DataFrame, columns: list[str]) -> None:
    if not isinstance(table, pd.DataFrame):
        raise TypeError(f"{name} must be a DataFrame, got {type(table).__name__}.")
    if table.empty or not set(columns) <= set(table.columns):
        raise ValueError(
            f"{name} must have rows and the columns {columns}, "
            f"got {len(table)} rows and the columns {list(table.columns)}."
        )

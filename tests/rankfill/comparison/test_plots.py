"""`plot_phase_transition` and `plot_convergence`."""

import sys

import numpy as np
import pandas as pd
import pytest

from rankfill import plot_convergence, plot_phase_transition

RESULTS = pd.DataFrame(
    {
        "method": "a",
        "rank": 1,
        "observed_fraction": [0.2, 0.2, 0.5, 0.5, 0.8, 0.8],
        "relative_error": [1, 3, 1e-6, np.nan, 0, 0],
    }
)
TRACE = pd.DataFrame(
    {"method": "a", "iteration": [1, 2], "seconds": [0.5, 0.7], "relative_error": [0.1, 0.01]}
)


def test_recovery_curve_counts_failed_runs_as_not_recovered():
    rate_axes, error_axes = plot_phase_transition(RESULTS).axes
    assert rate_axes.lines[0].get_ydata().tolist() == [0, 0.5, 1]
    assert error_axes.lines[0].get_ydata().tolist() == [2, 1e-6, np.finfo(float).eps]


def test_several_ranks_give_a_map_with_the_degrees_of_freedom():
    results = pd.concat([RESULTS, RESULTS.assign(rank=2, relative_error=1)])
    axes = plot_phase_transition(results, shape=(10, 20)).axes[0]
    assert axes.collections[0].get_array().tolist() == [[0, 0.5, 1], [0, 0, 0]]
    fractions, ranks = axes.lines[0].get_data()
    assert np.interp(2, ranks, fractions) == pytest.approx(56 / 200, abs=1e-4)
    assert axes.get_ylim() == (0.5, 2.5)


def test_tuple_ranks_label_the_map():
    results = pd.concat(RESULTS.assign(rank=[rank] * len(RESULTS)) for rank in [(1, 2), (2, 3)])
    labels = plot_phase_transition(results).axes[0].get_yticklabels()
    assert [label.get_text() for label in labels] == ["(1, 2)", "(2, 3)"]


def test_convergence_panels_have_iterations_and_seconds():
    points = [axes.lines[0].get_xydata().tolist() for axes in plot_convergence(TRACE).axes]
    assert points == [[[1, 0.1], [2, 0.01]], [[0.5, 0.1], [0.7, 0.01]]]


def test_failed_method_stays_in_the_legend():
    figures = [
        plot_phase_transition(RESULTS.assign(relative_error=np.nan)),
        plot_convergence(TRACE.assign(relative_error=np.nan, seconds=np.nan)),
        plot_convergence(pd.concat([TRACE.assign(relative_error=np.nan), TRACE.assign(method="b")])),
    ]
    for figure in figures:
        figure.draw_without_rendering()
        assert figure.axes[-1].get_legend().get_texts()[0].get_text() == "a"


def test_table_of_the_other_function_raises():
    with pytest.raises(ValueError, match=r"trace must have rows and the columns.*iteration"):
        plot_convergence(RESULTS)


def test_missing_matplotlib_raises_with_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        plot_convergence(TRACE)

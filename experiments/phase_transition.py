"""Which ranks does each solver recover from which fraction of a 60 x 60 matrix?

Writes phase_transition.csv and phase_transition.png.
"""

from collections.abc import Sequence
from math import ceil

import numpy as np
from matplotlib.figure import Figure

from _matrices import Problem, make_random_problem, parse_trial_options, run_trials
from _script import save_table_and_figure

SIDE = 60


def make_problem(rank: int, rate: float, seed: int) -> Problem:
    return make_random_problem((SIDE, SIDE), rank, round(rate * SIDE**2), seed)


def main(argv: Sequence[str] | None = None) -> None:
    arguments, committed = parse_trial_options(__doc__, argv, seeds=3)
    ranks = [1, 3] if arguments.quick else range(2, 18, 3)
    rates = [0.5, 0.8] if arguments.quick else np.arange(2, 16, 2) / 20
    table = run_trials(
        arguments, [{"rank": rank, "rate": rate} for rank in ranks for rate in rates], make_problem
    )
    print(table.pivot(index=["method", "rank"], columns="rate", values="recovered").round(2).to_string())

    methods = table.groupby("method", sort=False)
    rows = ceil(len(methods) / 4)
    cols = min(len(methods), 4)
    figure = Figure(figsize=(3 * cols + 1, 2.9 * rows), layout="constrained")
    for index, (method, series) in enumerate(methods, 1):
        axes = figure.add_subplot(rows, cols, index, title=method, xlabel="Fraction observed", ylabel="Rank")
        grid = series.pivot(index="rank", columns="rate", values="recovered")
        mesh = axes.pcolormesh(grid.columns, grid.index, grid, vmin=0, vmax=1)
        axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # The line must not widen the view.
        curve_ranks = np.linspace(0, SIDE, 100)
        curve_rates = curve_ranks * (2 * SIDE - curve_ranks) / SIDE**2
        axes.plot(curve_rates, curve_ranks, "r", label="As many entries as degrees of freedom")
    figure.colorbar(mesh, ax=figure.axes, label="Fraction of trials recovered")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center")
    save_table_and_figure(table, figure, "phase_transition", arguments.out, committed=committed)


if __name__ == "__main__":
    main()

"""Figure 2 of Zhang et al. (2016): the PSNR of each of ten runs on the image Strip, at three values of ε."""

from collections.abc import Sequence
from math import ceil

import pandas as pd
from matplotlib.figure import Figure

from _schatten import STRIP_IMAGE
from _schatten_stability import EPSILON_LABELS, STRIP_MISSING_PERCENTS, run_stability_trials
from _script import build_parser, extract_curves, is_standard_run, load_or_compute, save_table_and_figure
from rankfill.comparison.curves import draw_curve

NAME = "schatten_figure2_stability"


def plot_runs(runs: pd.DataFrame) -> Figure:
    """Draw one panel per missing rate, each with its own PSNR axis."""
    groups = runs.groupby("missing")
    row_count = ceil(len(groups) / 2)
    figure = Figure(figsize=(8.4, 3 * row_count + 0.4), layout="constrained")
    handles = {}
    for index, (missing, rows) in enumerate(groups, start=1):
        axes = figure.add_subplot(row_count, 2, index)
        for style_index, (name, curve) in enumerate(extract_curves(rows, "run", "psnr").items()):
            handles[EPSILON_LABELS[name]] = draw_curve(axes, curve, style_index)
        axes.set(title=f"{missing}% missing", xlabel="Run", ylabel="PSNR (dB)", xticks=rows["run"].unique())
        axes.grid(alpha=0.3)
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=len(handles), frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__, replot=True)
    arguments = parser.parse_args(argv)
    runs = load_or_compute(
        arguments, NAME, lambda: run_stability_trials(STRIP_IMAGE, STRIP_MISSING_PERCENTS, arguments)
    )
    psnrs = runs.pivot(index=["missing", "run"], columns="method", values="psnr")
    summary = psnrs.add_suffix(" (dB)").rename_axis(["Missing (%)", "run"]).reset_index()
    print(summary.round(2).to_string(index=False))
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(runs, plot_runs(runs), NAME, arguments.out, committed=committed, summary=summary)


if __name__ == "__main__":
    main()

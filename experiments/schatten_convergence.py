"""The error of Algorithm 2.2 of Zhang et al. (2016) by step, on Monarch with 50% missing.

The paper prints an error of 4.8e-5 after 150 iterations, each with many SVDs. A step here has one SVD.
"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import pandas as pd

from _images import NamedImage, compute_relative_error, drop_random_pixels
from _schatten import build_image_parser, get_published_result, load_low_rank_images, run_listing
from _script import extract_curves, is_standard_run, load_or_compute, map_grid, save_table_and_figure
from kernels.matrix.model import LowRank
from rankfill import Completion
from rankfill.comparison.curves import Panel, escape_mathtext, plot_panels

NAME = "schatten_convergence"
MISSING_PERCENT = 50
# The number of steps between two recorded errors.
RECORD_INTERVAL = 20
# The last schedule is the default of plain=True.
SCHEDULES: dict[str, dict[str, Any]] = {
    "p = 0.1, decay 0.9": {"p": 0.1, "decay": 0.9, "max_iter": 300},
    "p = 0.1, decay 0.98": {"p": 0.1, "decay": 0.98, "max_iter": 1100},
    "p = 0.1, decay 0.98, ε = 1e-6": {"p": 0.1, "decay": 0.98, "epsilon": 1e-6, "max_iter": 1100},
    "p = 0.5, decay 0.9 per 20 steps": {"p": 0.5, "decay": 0.9, "stage_max_iter": 20, "max_iter": 3000},
}


def compute_table(arguments: Namespace) -> pd.DataFrame:
    def run_case(image: NamedImage, name: str) -> list[tuple[Any, ...]]:
        rows = []

        def record_error(result: Completion[LowRank]) -> None:
            if result.n_iter % RECORD_INTERVAL == 0:
                error = compute_relative_error(image.pixels, result.to_dense())
                rows.append((image.name, name, result.n_iter, error, result.model.rank))

        options = SCHEDULES[name] | ({"max_iter": 200} if arguments.quick else {})
        run_listing(drop_random_pixels(image.pixels, 100 - MISSING_PERCENT), callback=record_error, **options)
        return rows

    traces = map_grid(arguments, run_case, load_low_rank_images(arguments), SCHEDULES)
    rows = [row for trace in traces for row in trace]
    return pd.DataFrame(rows, columns=["image", "method", "step", "error", "rank"])


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_image_parser(__doc__, ["monarch"], replot=True)
    arguments = parser.parse_args(argv)
    table = load_or_compute(arguments, NAME, lambda: compute_table(arguments))
    summary = table.groupby(["image", "method"], sort=False, as_index=False).last()
    print(summary.to_string(index=False, float_format="{:.3g}".format))
    groups = table.groupby("image", sort=False)
    axes_settings = {"xlabel": "Step (one SVD)", "ylabel": "Relative error", "yscale": "log"}
    panels = [
        Panel(extract_curves(rows, "step", "error"), axes_settings | {"title": escape_mathtext(image)})
        for image, rows in groups
    ]
    figure = plot_panels(panels)
    figure.set_figwidth(figure.get_figwidth() + 1.5)  # For the long labels.
    for axes, image in zip(figure.axes, table["image"].unique(), strict=True):
        published_error, _ = get_published_result(image, MISSING_PERCENT, "men_sp")
        if pd.notna(published_error):
            axes.axhline(published_error, color="black", linestyle=":", linewidth=1)
            axes.annotate("printed", (0, published_error), va="bottom")
    committed = is_standard_run(parser, arguments) and set(table["image"]) == {"monarch"}
    save_table_and_figure(table, figure, NAME, arguments.out, committed=committed, summary=summary)


if __name__ == "__main__":
    main()

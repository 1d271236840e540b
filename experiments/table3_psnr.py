"""Table 3 of Liu et al. (2019): PSNR and SSIM of each method, from 10% to 90% of the pixels.

Writes table3_psnr.csv and table3_psnr.png.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from _images import (
    NamedImage,
    compute_psnr,
    compute_saturated_psnr,
    compute_ssim,
    crop_center,
    drop_random_pixels,
    load_images,
    restore_known_pixels,
)
from _script import (
    add_comparison_arguments,
    aggregate_seeds,
    build_parser,
    is_standard_run,
    load_or_compute,
    map_grid,
    resolve_methods,
    save_table_and_figure,
    time_call,
)
from _table3 import OTHER_METHODS, PAPER_METHODS, PUBLISHED_RESULTS, add_image_arguments, plot_score_grid

NAME = "table3_psnr"
METHODS = PAPER_METHODS | OTHER_METHODS
COLUMNS = [
    "image",
    "rate",
    "method",
    "psnr",
    "ssim",
    "seconds",
    "printed_psnr",
    "printed_ssim",
    "psnr_saturated",
]
NOTE = """
psnr is the true PSNR in dB, and is not comparable with printed_psnr. The printed PSNRs look like
8-bit saturated arithmetic, in which a difference stops at 0 and its square at 255: such a score never falls
below 24.07 dB, and the paper gives 27.3 dB with an SSIM of 0.03. psnr_saturated scores our results that way.
This is our inference; we have not seen the paper's code.

Only nonlocal_riemannian has patch groups and a biharmonic start. table3_ablation.py gives both to the four
baselines. seconds excludes compilation, and includes a baseline's choice of settings on held-out pixels."""


def plot_scores(table: pd.DataFrame) -> Figure:
    """Plot the measured scores and, for cells of the published table, the saturated and published PSNR."""
    columns = {"true PSNR": (table, "psnr"), "SSIM": (table, "ssim")}
    published_cells = table.dropna(subset="printed_psnr")
    if len(published_cells) > 0:
        columns["saturated PSNR"] = (published_cells, "psnr_saturated")
        columns["as published"] = (published_cells, "printed_psnr")
    return plot_score_grid(columns)


def summarize_scores(table: pd.DataFrame) -> pd.DataFrame:
    """Return the layout of the published table: a column for each method, with "PSNR / SSIM" cells."""
    cells = table["psnr"].map("{:.2f}".format) + " / " + table["ssim"].map("{:.4f}".format)
    summary = table.assign(cell=cells).pivot(index=["rate", "image"], columns="method", values="cell")
    summary = summary[table["method"].unique()].rename_axis(columns=None).reset_index()
    return summary.rename(columns={"rate": "Observed (%)"})


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__, replot=True)
    add_image_arguments(parser, default_rates="10 20 ... 90")
    add_comparison_arguments(parser, METHODS)
    arguments = parser.parse_args(argv)
    methods = resolve_methods(arguments.methods, METHODS)
    images = [] if arguments.replot else load_images(arguments.images)
    rates = dict.fromkeys(arguments.rates or ([30, 70] if arguments.quick else range(10, 100, 10)))

    def run_case(image: NamedImage, rate: Any, seed: int, name: str) -> tuple[Any, ...]:
        truth = crop_center(image.pixels, 64) if arguments.quick else image.pixels
        incomplete = drop_random_pixels(truth, rate, seed)
        estimate, seconds = time_call(methods[name], incomplete)
        result = restore_known_pixels(incomplete, estimate)
        published = PUBLISHED_RESULTS.get((image.name, rate, name), (float("nan"),) * 2)
        scores = (
            compute_psnr(truth, result),
            compute_ssim(truth, result),
            seconds,
            *published,
            compute_saturated_psnr(truth, result),
        )
        return image.name, rate, name, *scores

    def compute_table() -> pd.DataFrame:
        runs = map_grid(arguments, run_case, images, rates, range(arguments.seeds), methods)
        table = aggregate_seeds(pd.DataFrame(runs, columns=COLUMNS), COLUMNS[:3], ["psnr", "ssim"])
        is_from_paper = table["method"].isin(list(PAPER_METHODS))
        return table.assign(source=np.where(is_from_paper, "paper", "not from the paper"))

    table = load_or_compute(arguments, NAME, compute_table)
    decimals = {column: 4 if "ssim" in column else 2 for column in table.columns[3:-1]}
    print(table.round(decimals).to_string(index=False, na_rep=""), NOTE, sep="\n")
    if arguments.quick:
        print("--quick scores only the central 64 x 64 pixels.")
    committed = is_standard_run(parser, arguments) and all(image.origin == "standard" for image in images)
    summary = summarize_scores(table)
    figure = plot_scores(table)
    save_table_and_figure(table, figure, NAME, arguments.out, committed=committed, summary=summary)


if __name__ == "__main__":
    main()

"""An ablation of Table 3 of Liu et al. (2019): each solver on the whole image, and on the same patch groups.

It separates the effects of the solver, the biharmonic start and the groups. Writes table3_ablation.csv and
table3_ablation.png.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from _images import (
    NamedImage,
    compute_psnr,
    compute_ssim,
    crop_center,
    drop_random_pixels,
    load_images,
    restore_known_pixels,
)
from _labels import get_method_label
from _patch_group import average_groups, interpolate_image, match_groups
from _script import build_parser, is_standard_run, load_or_compute, map_grid, save_table_and_figure
from _table3 import add_image_arguments, plot_score_grid
from _table3_baselines import SOLVERS, Settings, Solver, complete_whole_image, hold_out_pixels, search_grid
from kernels.runtime.array_types import Array
from rankfill import Pixels, nonlocal_riemannian

NAME = "table3_ablation"
BASELINES = ("svp", "optspace", "svt", "ialm")
VARIANT_TITLES = {
    "image": "whole image",
    "image_from_biharmonic": "whole image, biharmonic start",
    "groups_from_biharmonic": "patch groups, biharmonic start",
}
CASES = [
    ("interpolation", "biharmonic"),
    *(("image", method) for method in ("auto_rank_riemannian", *BASELINES, "svp_ridge")),
    *(("image_from_biharmonic", method) for method in ("auto_rank_riemannian", *BASELINES)),
    *(("groups_from_biharmonic", method) for method in ("nonlocal_riemannian", *BASELINES)),
    ("groups_from_zeros", "nonlocal_riemannian"),
]
COLUMNS = ["image", "rate", "variant", "method", "psnr", "ssim", "settings"]
# The first two run the algorithms of the paper: one on a matrix, and one on each patch group.
LABELS = {
    "auto_rank_riemannian": "Algorithms 1 and 2",
    "nonlocal_riemannian": "Algorithms 1 and 2",
    "svp_ridge": "SVP with ridge",
}
# The settings are chosen on a random sample of one in this many groups, to limit the time.
VALIDATION_GROUP_DIVISOR = 12


def complete_on_groups(solver: Solver, incomplete: Array) -> tuple[Array, Settings]:
    """Return the average of the completed groups, and the settings chosen on held-out known pixels."""
    training, is_validation = hold_out_pixels(incomplete)
    training_estimate = interpolate_image(training)
    groups = match_groups(training)
    sample = np.random.default_rng(0).permutation(groups)[::VALIDATION_GROUP_DIVISOR]

    def compute_error(settings: Settings) -> float:
        solve = partial(solver.complete_matrix, settings=settings)
        estimate, patch_counts = average_groups(solve, training, training_estimate, sample)
        # The weights discount the pixels that few patches of the sample cover.
        return float(np.sum((patch_counts * (estimate.clip(0, 255) - incomplete) ** 2)[is_validation]))

    settings = search_grid(solver.warm_grid, compute_error)
    initial_estimate = interpolate_image(incomplete)
    solve = partial(solver.complete_matrix, settings=settings)
    estimate, _ = average_groups(solve, incomplete, initial_estimate, match_groups(incomplete))
    return estimate, settings


def complete_case(incomplete: Array, variant: str, method: str) -> tuple[Array, Settings]:
    """Return the estimate for one of `CASES`, and the settings that validation chose."""
    match variant, method:
        case "interpolation", _:
            return interpolate_image(incomplete), {}
        case "image", _:
            return complete_whole_image(SOLVERS[method], incomplete)
        case "image_from_biharmonic", _:
            return complete_whole_image(SOLVERS[method], incomplete, interpolate_image)
        case "groups_from_zeros", _:
            return nonlocal_riemannian(incomplete, start=Pixels(np.nan_to_num(incomplete))).to_dense(), {}
        case _, "nonlocal_riemannian":
            return nonlocal_riemannian(incomplete).to_dense(), {}
        case _:
            return complete_on_groups(SOLVERS[method], incomplete)


def score_case(side: int, rate: float, image: NamedImage, case: tuple[str, str]) -> tuple[Any, ...]:
    """Return a row of `COLUMNS`, for the central `side` x `side` pixels of `image`."""
    truth = crop_center(image.pixels, side)
    incomplete = drop_random_pixels(truth, rate)
    estimate, settings = complete_case(incomplete, *case)
    result = restore_known_pixels(incomplete, estimate)
    description = " ".join(f"{name}={value}" for name, value in settings.items())
    return image.name, rate, *case, compute_psnr(truth, result), compute_ssim(truth, result), description


def label_method(method: str) -> str:
    return LABELS.get(method, get_method_label(method))


def plot_variants(table: pd.DataFrame) -> Figure:
    """Plot PSNR against the sampling rate, with a column for each variant and biharmonic in every panel."""
    table = table[table["method"] != "svp_ridge"]
    table = table.assign(method=table["method"].map(label_method))
    interpolation = table[table["variant"] == "interpolation"]
    columns = {
        title: (pd.concat([table[table["variant"] == variant], interpolation]), "psnr")
        for variant, title in VARIANT_TITLES.items()
    }
    return plot_score_grid(columns)


def summarize_psnr(table: pd.DataFrame) -> pd.DataFrame:
    """Return the PSNRs with a row for each variant and method, and a column for each image and rate."""
    labeled = table.assign(
        variant=table["variant"].str.replace("_", " ").str.capitalize(),
        method=table["method"].map(label_method),
        case=table["image"] + " " + table["rate"].astype(str) + "%",
    )
    labeled = labeled.sort_values(["image", "rate"], kind="stable")
    summary = labeled.pivot_table("psnr", ["variant", "method"], "case", sort=False)
    return summary.rename_axis(columns=None).round(2).reset_index()


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__, replot=True)
    add_image_arguments(parser, default_rates="10 30")
    parser.add_argument("--side", type=int, default=128, help="side of the central crop (default: 128)")
    arguments = parser.parse_args(argv)
    if arguments.side < 32:
        parser.error(f"--side must be at least 32, got {arguments.side}")
    images = [] if arguments.replot else load_images(arguments.images)

    def compute_table() -> pd.DataFrame:
        rates = dict.fromkeys(arguments.rates or ([50] if arguments.quick else [10, 30]))
        score = partial(score_case, 21 if arguments.quick else arguments.side)
        rows = map_grid(arguments, score, rates, images[:1] if arguments.quick else images, CASES)
        return pd.DataFrame(rows, columns=COLUMNS)

    table = load_or_compute(arguments, NAME, compute_table)
    summary = summarize_psnr(table)
    print("PSNR (dB)", summary.to_string(index=False), sep="\n")
    committed = is_standard_run(parser, arguments) and all(image.origin == "standard" for image in images)
    figure = plot_variants(table)
    save_table_and_figure(table, figure, NAME, arguments.out, committed=committed, summary=summary)


if __name__ == "__main__":
    main()

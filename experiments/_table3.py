"""The methods of Table 3 in Liu et al. (2019), its published values, and what its two scripts share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Mapping
from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from _labels import get_column_label
from _patch_group import interpolate_image
from _script import Method, extract_curves
from _table3_baselines import SOLVERS, complete_whole_image
from kernels.runtime.array_types import Array
from rankfill import inpaint, nonlocal_riemannian
from rankfill.comparison.curves import CURVE_STYLES, draw_curve, escape_mathtext


def _complete_with_baseline(name: str, incomplete: Array) -> Array:
    estimate, _ = complete_whole_image(SOLVERS[name], incomplete)
    return estimate


# The paper only names its baselines. Here each takes the image as one matrix.
PAPER_METHODS: dict[str, Method] = {
    "nonlocal_riemannian": lambda incomplete: nonlocal_riemannian(incomplete).to_dense(),
    **{name: partial(_complete_with_baseline, name) for name in ("svp", "optspace", "svt", "ialm")},
}

OTHER_METHODS: dict[str, Method] = {"biharmonic": interpolate_image, "nonlocal_gaussian": inpaint}

# Table 3 of doi:10.11999/JEIT181076: percent observed, image, then PSNR and SSIM for each method above.
_PUBLISHED_TABLE = """
10 barbara  25.1371 0.1018  27.1138 0.0749  28.4540 0.2703  26.4330 0.1817  27.9684 0.2217
10 house    25.0207 0.0737  27.0100 0.0845  28.8611 0.3805  26.0756 0.2122  27.3161 0.0319
20 barbara  29.5855 0.6187  29.4788 0.3705  29.0277 0.3509  27.7929 0.3638  29.0097 0.3175
20 house    32.1346 0.7750  30.5881 0.4681  29.2989 0.4096  28.0950 0.4569  29.1008 0.0667
30 barbara  31.8223 0.7775  30.5821 0.5530  29.7224 0.4138  29.0192 0.5193  29.6337 0.4010
30 house    34.3279 0.8434  32.6125 0.6858  29.8818 0.4437  30.2986 0.6472  29.9081 0.4560
40 barbara  33.1805 0.8054  31.3704 0.6249  30.4532 0.4922  30.2063 0.6471  30.2152 0.4592
40 house    36.9926 0.9175  33.4685 0.7449  30.5393 0.4687  32.2618 0.7718  30.6276 0.4546
50 barbara  34.3090 0.8545  32.3230 0.7045  31.1457 0.5349  31.6388 0.7607  31.0285 0.5060
50 house    37.9729 0.9342  34.4193 0.7909  31.8817 0.5854  34.2940 0.8575  31.3316 0.4965
60 barbara  35.5808 0.8932  33.3609 0.7612  32.2731 0.5955  33.4085 0.8552  31.9375 0.5660
60 house    39.5723 0.9504  35.5242 0.8297  33.5629 0.7099  36.5579 0.9150  32.3391 0.4992
70 barbara  37.1206 0.9277  34.6884 0.8124  33.4690 0.6453  35.7766 0.9191  33.0595 0.6449
70 house    41.0744 0.9622  36.8819 0.8690  34.4479 0.7395  39.3028 0.9524  33.4229 0.5724
80 barbara  39.0801 0.9529  36.4704 0.8665  35.3219 0.7479  38.8081 0.9565  34.7671 0.6462
80 house    43.1665 0.9728  38.6710 0.9042  37.2815 0.8288  41.8076 0.9234  35.2485 0.6317
90 barbara  42.3685 0.9699  39.3773 0.9213  38.4127 0.8653  40.6578 0.9357  38.0598 0.7796
90 house    46.1068 0.9810  41.9691 0.9442  40.3322 0.8943  42.0364 0.9707  38.1441 0.7449
"""
PUBLISHED_RESULTS = {
    (image, int(rate), method): (float(psnr), float(ssim))
    for rate, image, *scores in map(str.split, _PUBLISHED_TABLE.strip().splitlines())
    for method, psnr, ssim in zip(PAPER_METHODS, scores[::2], scores[1::2], strict=True)
}


def _parse_percent(text: str) -> float:
    rate = float(text)
    if not 1 <= rate < 100:
        raise ArgumentTypeError(f"a rate is a percentage from 1 to below 100, such as 30; got {text}")
    return int(rate) if rate.is_integer() else rate


def add_image_arguments(parser: ArgumentParser, default_rates: str) -> None:
    """Add --images and --rates. `default_rates` is only for the help text."""
    parser.add_argument("--images", nargs="+", default=["barbara", "house"], help="image names or file paths")
    parser.add_argument(
        "--rates", nargs="+", type=_parse_percent, help=f"percent observed (default: {default_rates})"
    )


def plot_score_grid(columns: Mapping[str, tuple[pd.DataFrame, str]]) -> Figure:
    """Plot scores against the sampling rate, with a row for each image.

    `columns` maps a title to a table and the name of its score. The first table has every image. The PSNR
    panels of a row share their limits.
    """
    first_table, _ = next(iter(columns.values()))
    images = first_table["image"].unique()
    figure = Figure(figsize=(3.7 * max(len(columns), 3), 3 * len(images) + 0.5), layout="constrained")
    grid = figure.subplots(len(images), len(columns), squeeze=False)
    style_indices: dict[str, int] = {}
    handles = {}
    for axes_row, image in zip(grid, images, strict=True):
        for axes, (title, (table, score)) in zip(axes_row, columns.items(), strict=True):
            rows = table[table["image"] == image].sort_values("rate", kind="stable")
            for label, curve in extract_curves(rows, "rate", score).items():
                style_index = style_indices.setdefault(label, len(style_indices))
                handle = draw_curve(axes, curve, style_index)
                if style_index >= len(CURVE_STYLES):  # The styles repeat, so gray distinguishes these.
                    handle.lines[0].set_color("0.55")
                handles[escape_mathtext(label)] = handle
            axes.set_title(f"{escape_mathtext(image[:1].upper() + image[1:])}: {title}", fontsize=10)
            axes.set(xlabel="Pixels observed (%)", ylabel=get_column_label(score))
            axes.grid(alpha=0.3)
            if "psnr" in score and axes is not axes_row[0]:
                axes.sharey(axes_row[0])
        axes_row[0].autoscale()
    figure.legend(handles.values(), handles, loc="outside lower center", ncols=7, frameon=False)
    return figure

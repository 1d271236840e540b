"""HaLRTC, LRTC-TNN and `complete` on the Hangzhou metro's counts, compared with Chen et al. (2020).

The protocol is that of their notebooks: 80 stations, 25 days and 108 times of day, with zeros as missing.
"""

import warnings
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from scipy.io import loadmat
from tqdm import tqdm

from _data import require_dataset
from _script import (
    Method,
    add_comparison_arguments,
    build_parser,
    extract_curves,
    is_standard_run,
    load_or_compute,
    resolve_methods,
    save_table_and_figure,
    time_call,
)
from kernels.runtime.array_types import Array
from rankfill import complete, halrtc, lrtc_tnn
from rankfill.comparison.curves import Panel, escape_mathtext, plot_panels

NAME = "hangzhou_metro"
# MAPE and RMSE. Each missing percentage uses the mask of its published result.
PUBLISHED = {
    (30, "lrtc_tnn"): (0.186277, 24.9491),
    (40, "halrtc"): (0.190249, 31.8102),
    (70, "lrtc_tnn"): (0.201632, 29.5459),
}


def run_published_protocol(solve: Callable[..., Any], max_iter: int, incomplete: Array) -> Array:
    with warnings.catch_warnings(action="ignore"):  # The published runs of LRTC-TNN stop at max_iter.
        return solve(incomplete, rho=1e-5, tol=1e-4, max_iter=max_iter).to_dense()


METHODS: dict[str, Method] = {
    "halrtc": partial(run_published_protocol, halrtc, 200),
    "lrtc_tnn": partial(run_published_protocol, lrtc_tnn, 100),
    "complete": lambda x: complete(x).filled(),
}


def compute_table(arguments: Namespace) -> pd.DataFrame:
    methods = resolve_methods(arguments.methods, METHODS)
    flow = loadmat(require_dataset("tensor/hangzhou.mat"))["tensor"]
    stored_uniform = loadmat(require_dataset("tensor/hangzhou_random_tensor.mat"))["random_tensor"]
    generated_uniform = np.random.RandomState(1000).rand(80, 108, 25).transpose(0, 2, 1)
    rows = []
    published = {} if arguments.quick else PUBLISHED
    if arguments.quick:
        flow = flow[:20, :7]
        stored_uniform = stored_uniform[:20, :7]
    for missing_percent in tqdm([40] if arguments.quick else [30, 40, 70]):
        uniform = stored_uniform if missing_percent == 40 else generated_uniform
        known = (uniform > missing_percent / 100) & (flow > 0)
        scored = ~known & (flow > 0)
        for name, method in methods.items():
            estimate, seconds = time_call(method, np.where(known, flow, np.nan))
            residuals = (estimate - flow)[scored]
            mape = np.mean(np.abs(residuals) / flow[scored])
            rmse = np.sqrt(np.mean(residuals**2))
            published_scores = published.get((missing_percent, name), (np.nan, np.nan))
            rows.append((missing_percent, name, mape, rmse, seconds, *published_scores))
    return pd.DataFrame(
        rows, columns=["hidden", "method", "mape", "rmse", "seconds", "printed_mape", "printed_rmse"]
    )


def plot_errors(table: pd.DataFrame) -> Figure:
    panels = []
    for score, label in {"mape": "MAPE", "rmse": "RMSE (passengers)"}.items():
        panels.append(
            Panel(extract_curves(table, "hidden", score), {"xlabel": "Missing (%)", "ylabel": label})
        )
    figure = plot_panels(panels)
    for axes, column in zip(figure.axes, ("printed_mape", "printed_rmse"), strict=True):
        [marker] = axes.plot(table["hidden"], table[column], "kx", markersize=10)
    handles: list[Any] = [*axes.containers, marker]
    labels = [*map(escape_mathtext, panels[-1].curves), "Published"]
    axes.legend(handles, labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return figure


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__, replot=True)
    add_comparison_arguments(parser, METHODS, seeds=False)
    arguments = parser.parse_args(argv)
    table = load_or_compute(arguments, NAME, lambda: compute_table(arguments))
    print(table.to_string(index=False, na_rep="", float_format="{:.6g}".format))
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, plot_errors(table), NAME, arguments.out, committed=committed)


if __name__ == "__main__":
    main()

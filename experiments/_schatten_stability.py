"""The stability experiment of Zhang, Zhao and Cao (2016): ten masks at each of three values of ε.

Algorithm 2.2 runs as listed, with the default p and decay, until its residual is within the default `tol`.
A fixed final λ would instead leave a bias that depends on ε and hardly on the mask.
"""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from _images import compute_relative_error, drop_random_pixels
from _schatten import run_listing
from _script import (
    build_parser,
    extract_curves,
    is_standard_run,
    load_or_compute,
    map_grid,
    save_table_and_figure,
)
from kernels.runtime.array_types import Array
from rankfill.comparison.curves import Panel, plot_panels

# The names and values are the paper's.
EPSILONS = {"MEN-Sp0": 0.0, "MEN-Sp1": 1e-7, "MEN-Sp2": 1e-6}
EPSILON_LABELS = {name: f"{name} (ε = {epsilon:g})" for name, epsilon in EPSILONS.items()}
# Our choice: from a rate at which every mask is recovered to one at which none is.
STRIP_MISSING_PERCENTS = (50, 70, 80, 90)
# The relative error below which a run counts as a recovery, as in the other scripts.
_RECOVERY_TOLERANCE = 1e-4


def run_stability_trials(truth: Array, missing_percents: Sequence[int], arguments: Namespace) -> pd.DataFrame:
    """Return one row per run. Every ε has the same masks."""

    def run_case(missing_percent: int, seed: int, name: str) -> tuple[Any, ...]:
        result = run_listing(drop_random_pixels(truth, 100 - missing_percent, seed), epsilon=EPSILONS[name])
        estimate = result.to_dense()
        psnr = 10 * np.log10(np.abs(truth).max() ** 2 / np.mean((estimate - truth) ** 2))
        return missing_percent, name, seed + 1, psnr, compute_relative_error(truth, estimate), result.n_iter

    rates = missing_percents[:1] if arguments.quick else missing_percents
    runs = map_grid(arguments, run_case, rates, range(2 if arguments.quick else 10), EPSILONS)
    return pd.DataFrame(runs, columns=["missing", "method", "run", "psnr", "error", "steps"])


def summarize_trials(runs: pd.DataFrame) -> pd.DataFrame:
    """Return the mean and standard deviation of PSNR, and the recovery rate, for each rate and ε."""
    scored = runs.assign(
        method=runs["method"].map(EPSILON_LABELS), recovered=runs["error"] < _RECOVERY_TOLERANCE
    )
    return scored.groupby(["missing", "method"], as_index=False).agg(
        psnr=("psnr", "mean"),
        psnr_sd=("psnr", "std"),
        recovered=("recovered", "mean"),
        mean_steps=("steps", "mean"),
    )


def write_stability_table(
    truth: Array,
    missing_percents: Sequence[int],
    name: str,
    description: str | None,
    argv: Sequence[str] | None,
) -> None:
    """Parse `argv`, run the stability trials on `truth`, and write Table 1 or 2."""
    parser = build_parser(description, replot=True)
    arguments = parser.parse_args(argv)
    runs = load_or_compute(arguments, name, lambda: run_stability_trials(truth, missing_percents, arguments))
    summary = summarize_trials(runs)
    print(summary.round(3).to_string(index=False))
    x_axis = {"xlabel": "Missing (%)", "xticks": summary["missing"].unique()}
    mean_panel = Panel(extract_curves(summary, "missing", "psnr"), x_axis | {"ylabel": "PSNR (dB)"})
    std_panel = Panel(
        extract_curves(summary, "missing", "psnr_sd"),
        x_axis | {"ylabel": "Standard deviation of PSNR (dB)", "yscale": "log"},
    )
    save_table_and_figure(
        runs,
        plot_panels([mean_panel, std_panel]),
        name,
        arguments.out,
        committed=is_standard_run(parser, arguments),
        summary=summary.rename(columns={"missing": "Missing (%)"}),
    )

"""Recovery of power grid phasors under random loss and channel outages, compared with interpolation.

The angles wrap, so every method works on exp(i angle). An outage is a fifth of the record on one channel.
Ranks and penalties are chosen on a validation mask of the same kind.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from scipy.ndimage import uniform_filter1d

from _data import require_dataset
from _script import (
    add_comparison_arguments,
    aggregate_seeds,
    build_parser,
    is_standard_run,
    map_grid,
    plot_line_panels,
    resolve_methods,
    save_table_and_figure,
)
from kernels.runtime.array_types import Array
from rankfill import als, soft_impute

METHODS = "als", "soft_impute", "interpolation"
MaskFactory = Callable[[tuple[int, ...], float, np.random.Generator], Array]
VALIDATION_FRACTION = 0.05
# Angular velocity is averaged over this many intervals, of those shorter than the limit. Empirical.
VELOCITY_WINDOW_SIZE = 21
SHORT_INTERVAL_LIMIT = 10


def make_random_mask(shape: tuple[int, ...], fraction: float, rng: np.random.Generator) -> Array:
    return rng.random(shape) < fraction


def make_outage_mask(shape: tuple[int, ...], fraction: float, rng: np.random.Generator) -> Array:
    """Mask a fifth of the record in random channels until `fraction` of the entries is missing."""
    missing = np.zeros(shape, bool)
    length = shape[0] // 5
    while missing.mean() < fraction:
        start = rng.integers(shape[0] - length + 1)
        missing[start : start + length, rng.integers(shape[1])] = True
    return missing


MASK_FACTORIES: dict[str, MaskFactory] = {
    "random_loss": make_random_mask,
    "channel_outages": make_outage_mask,
}


def compute_angle_error(truth: Array, estimate: Array, mask: Array) -> float:
    """Return the RMS phase error on `mask`, in degrees."""
    return float(np.degrees(np.sqrt(np.mean(np.angle(estimate * truth.conj())[mask] ** 2))))


def interpolate_angles(phasors: Array) -> Array:
    """Interpolate each channel's angle linearly, unwrapping it by the local mean angular velocity."""
    times = np.arange(len(phasors))
    angles = []
    for channel in phasors.T:
        known_times = times[~np.isnan(channel)]
        increments = np.angle(channel[known_times[1:]] * channel[known_times[:-1]].conj())
        intervals = np.diff(known_times)
        is_short = intervals < SHORT_INTERVAL_LIMIT
        mean_increments = uniform_filter1d(np.where(is_short, increments, 0.0), VELOCITY_WINDOW_SIZE)
        mean_intervals = uniform_filter1d(np.where(is_short, intervals, 0.0), VELOCITY_WINDOW_SIZE)
        velocities = mean_increments / mean_intervals
        increments += 2 * np.pi * np.round((velocities * intervals - increments) / (2 * np.pi))
        known_angles = np.angle(channel[known_times[0]]) + np.r_[0, increments.cumsum()]
        extrapolation = velocities[0] * (times - known_times[0]).clip(max=0)
        extrapolation += velocities[-1] * (times - known_times[-1]).clip(min=0)
        angles.append(np.interp(times, known_times, known_angles) + extrapolation)
    return np.exp(1j * np.transpose(angles))


def fill_with_validation(
    solve: Callable[..., Any], candidates: list[Any], make_mask: MaskFactory, incomplete: Array
) -> Array:
    """Fill `incomplete` with the candidate rank or penalty that has the minimum validation error."""
    holdout = make_mask(incomplete.shape, VALIDATION_FRACTION, np.random.default_rng(99)) & ~np.isnan(
        incomplete
    )
    training = np.where(holdout, np.nan, incomplete)
    with warnings.catch_warnings(action="ignore"):
        errors = [
            compute_angle_error(incomplete, solve(training, candidate, max_iter=200).to_dense(), holdout)
            for candidate in candidates
        ]
        return solve(incomplete, candidates[np.argmin(errors)], max_iter=200).filled()


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    add_comparison_arguments(parser, dict.fromkeys(METHODS))
    arguments = parser.parse_args(argv)
    truth = np.exp(1j * pd.read_csv(require_dataset("pmu/angles.csv")).to_numpy())
    if arguments.quick:
        truth = truth[:60, :20]
    ranks = [1] if arguments.quick else [1, 2, 4, 8]
    penalties = [0.3] if arguments.quick else [0.3, 0.1, 0.03]
    fractions = [0.1] if arguments.quick else [0.1, 0.3, 0.5]
    selected = resolve_methods(arguments.methods, dict.fromkeys(METHODS))

    def run_case(mask_name: str, fraction: float, seed: int) -> list[tuple[Any, ...]]:
        make_mask = MASK_FACTORIES[mask_name]
        missing = make_mask(truth.shape, fraction, np.random.default_rng(seed))
        methods: dict[str, Any] = selected | {
            "als": partial(fill_with_validation, als, ranks, make_mask),
            "soft_impute": partial(fill_with_validation, soft_impute, penalties, make_mask),
            "interpolation": interpolate_angles,
        }
        incomplete = np.where(missing, np.nan, truth)
        return [
            (mask_name, fraction, name, compute_angle_error(truth, methods[name](incomplete), missing))
            for name in selected
        ]

    runs = list(chain(*map_grid(arguments, run_case, MASK_FACTORIES, fractions, range(arguments.seeds))))
    keys = ["loss", "share", "method"]
    table = aggregate_seeds(pd.DataFrame(runs, columns=[*keys, "degrees"]), keys, ["degrees"])
    print(table.to_string(index=False, float_format="{:.3g}".format))
    figure = plot_line_panels(
        table,
        "loss",
        "share",
        "degrees",
        xlabel="Fraction missing",
        ylabel="RMS error (degrees)",
        yscale="log",
    )
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "power_grid", arguments.out, committed=committed)


if __name__ == "__main__":
    main()

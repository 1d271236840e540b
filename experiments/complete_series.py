"""`complete` compared with linear interpolation, on phasor angles and metro counts (time x sensor).

Outages mask a tenth of the entries, in single channels or in whole rows. The angles are unwrapped first,
which interpolation requires. `worst` is the maximum ratio of the two errors over the masks.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.io import loadmat

from _data import require_dataset
from _script import (
    add_seeds_argument,
    build_parser,
    is_standard_run,
    map_grid,
    plot_line_panels,
    save_table_and_figure,
)
from kernels.runtime.array_types import Array
from rankfill import complete

MISSING_FRACTION = 0.1


def make_outage_mask(shape: tuple[int, ...], length: int, whole_rows: bool, seed: int) -> Array:
    """Mask random intervals of `length` time steps until `MISSING_FRACTION` is reached."""
    rng = np.random.default_rng(seed)
    missing = np.zeros(shape, bool)
    while missing.mean() < MISSING_FRACTION:
        start = rng.integers(shape[0] - length + 1)
        channels = slice(None) if whole_rows else rng.integers(shape[1])
        missing[start : start + length, channels] = True
    return missing


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    add_seeds_argument(parser, 20)
    arguments = parser.parse_args(argv)
    series = {
        "phasors": np.unwrap(pd.read_csv(require_dataset("pmu/angles.csv")).to_numpy(), axis=0),
        "metro": loadmat(require_dataset("tensor/hangzhou.mat"))["tensor"].reshape(80, -1).T.astype(float),
    }

    def run_case(name: str, outage: str, length: int, seed: int) -> tuple[Any, ...]:
        truth = series[name][:300, :8] if arguments.quick else series[name]
        missing = make_outage_mask(truth.shape, length, outage == "rows", seed)
        incomplete = np.where(missing, np.nan, truth)
        fit = complete(incomplete, time=True)
        interpolated = pd.DataFrame(incomplete).interpolate(limit_direction="both").to_numpy()
        rmse = np.sqrt(np.mean((fit.filled() - truth)[missing] ** 2))
        linear_rmse = np.sqrt(np.mean((interpolated - truth)[missing] ** 2))
        return f"{name}, {outage}", length, rmse, linear_rmse, fit.report.error, rmse / linear_rmse

    lengths = [6] if arguments.quick else [6, 30]
    seed_count = 1 if arguments.quick else arguments.seeds
    rows = map_grid(arguments, run_case, series, ["channels", "rows"], lengths, range(seed_count))
    keys = ["case", "length"]
    methods = ["complete", "interpolation", "reported"]
    groups = pd.DataFrame(rows, columns=[*keys, *methods, "worst"]).groupby(keys, sort=False)
    table = groups[methods].mean().join(groups["worst"].max()).reset_index()
    print(table.to_string(index=False, float_format="{:.4g}".format))
    figure = plot_line_panels(
        table.melt(keys, methods, "method"),
        "case",
        "length",
        "value",
        xlabel="Rows in an outage",
        ylabel="RMSE",
    )
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "complete_series", arguments.out, committed=committed)


if __name__ == "__main__":
    main()

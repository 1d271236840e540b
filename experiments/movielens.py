"""Rating prediction on MovieLens-100K, split u1, with defaults, compared with published figures.

The data may not be redistributed.
Put u1.base and u1.test from GroupLens's ml-100k.zip in RANKFILL_DATA/ratings/.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from _data import require_dataset
from _script import build_parser, is_standard_run, save_table_and_figure, time_call
from rankfill import bayesian_ratings, biased_als, observe

PUBLISHED = {"GC-MC": 0.910, "IGMC": 0.905, "GLocal-K": 0.889}
# The half-width of a 90% normal interval, in standard deviations.
NORMAL_QUANTILE_95 = 1.645
COLUMNS = ("user", "item", "rating")


def read_ratings(name: str) -> pd.DataFrame:
    path = require_dataset(f"ratings/{name}", "https://grouplens.org/datasets/movielens/100k/")
    return pd.read_table(path, names=[*COLUMNS, "time"])


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    arguments = parser.parse_args(argv)
    train = read_ratings("u1.base")
    test = read_ratings("u1.test")
    rows = []
    solvers: dict[str, Callable[..., Any]] = {
        "bayesian_ratings": partial(bayesian_ratings, samples=16) if arguments.quick else bayesian_ratings,
        "biased_als": partial(biased_als, rank=32),
    }
    for name, solve in solvers.items():
        with warnings.catch_warnings(action="ignore"):
            fit, seconds = time_call(lambda solve: solve(observe(train, columns=COLUMNS)), solve)
        test_indices = (test["user"], test["item"])
        residuals = fit.predict(*test_indices) - test["rating"]
        coverage = (
            np.mean(np.abs(residuals) <= NORMAL_QUANTILE_95 * fit.std(*test_indices))
            if hasattr(fit.model, "std")
            else np.nan
        )
        rows.append((name, "measured", np.sqrt(np.mean(residuals**2)), coverage, seconds))
    rows += [(name, "printed", rmse, np.nan, np.nan) for name, rmse in PUBLISHED.items()]
    table = pd.DataFrame(rows, columns=["method", "source", "rmse", "within_90_percent_interval", "seconds"])
    print(table.round(4).to_string(index=False, na_rep=""))
    figure = Figure(figsize=(7, 2.8), layout="constrained")
    axes = figure.add_subplot(xlabel="RMSE on u1.test")
    for source, series in table.groupby("source"):
        axes.plot(series["rmse"], series["method"], "o", label=source)
    axes.grid(alpha=0.3)
    axes.legend()
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "movielens", arguments.out, committed=committed)


if __name__ == "__main__":
    main()

"""`complete` compared with scikit-learn's imputers on its five bundled tables, with random missing values.

Errors are in column standard deviations. The peers receive standardized columns, and KNNImputer is scored
with the best of four settings. The last two columns are the ratio of the error that `complete` reports to
the true error, in standardized and in original units.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from sklearn import datasets
from sklearn.impute import IterativeImputer, KNNImputer

from _script import (
    add_seeds_argument,
    build_parser,
    is_standard_run,
    map_grid,
    plot_line_panels,
    save_table_and_figure,
)
from kernels.runtime.array_types import Array
from rankfill import UndeterminedWarning, complete

TABLES = {
    "iris": datasets.load_iris,
    "wine": datasets.load_wine,
    "breast cancer": datasets.load_breast_cancer,
    "diabetes": partial(datasets.load_diabetes, scaled=False),
    "digits": datasets.load_digits,
}


def impute_standardized(imputer: Any, incomplete: Array) -> Array:
    """Apply a scikit-learn imputer to standardized columns, and return the result in original units."""
    mean = np.nanmean(incomplete, axis=0)
    std = np.nanstd(incomplete, axis=0)
    with warnings.catch_warnings(action="ignore"):
        return mean + std * imputer.fit_transform((incomplete - mean) / np.where(std > 0, std, 1))


def run_case(name: str, missing_fraction: float, seed: int) -> dict[str, Any]:
    """Return the error of each method on one random mask of table `name`."""
    truth = TABLES[name]().data
    missing = np.random.default_rng(seed).random(truth.shape) < missing_fraction
    std = truth.std(axis=0)
    incomplete = np.where(missing, np.nan, truth)

    def compute_error(filled: Array) -> float:
        return float(np.sqrt(np.mean(((filled - truth) / np.where(std > 0, std, 1))[missing] ** 2)))

    with warnings.catch_warnings(action="ignore", category=UndeterminedWarning):  # A row may be empty.
        fit = complete(incomplete)
    row = {
        "table": name,
        "hidden": missing_fraction,
        "complete": compute_error(fit.filled()),
        "reported": fit.report.scaled_error,
        "unscaled": np.sqrt(np.mean((fit.filled() - truth)[missing] ** 2)),
        "unscaled_reported": fit.report.error,
    }
    if name != "digits" or seed < 3:  # The peers take half a minute per seed on digits.
        row["IterativeImputer"] = compute_error(impute_standardized(IterativeImputer(), incomplete))
        for neighbor_count, weights in product((5, 15), ("uniform", "distance")):
            imputer = KNNImputer(n_neighbors=neighbor_count, weights=weights)
            row[f"knn {neighbor_count} {weights}"] = compute_error(impute_standardized(imputer, incomplete))
    return row


def summarize_runs(runs: pd.DataFrame) -> pd.DataFrame:
    """Average over seeds. Methods are compared only on the seeds for which the peers ran."""
    all_means = runs.groupby(["table", "hidden"], sort=False).mean()
    paired_means = runs.dropna().groupby(["table", "hidden"], sort=False).mean()
    table = paired_means[["complete", "IterativeImputer"]].copy()
    table["KNNImputer"] = paired_means.filter(like="knn").min(axis=1)
    table["ratio"] = table["complete"] / table[["IterativeImputer", "KNNImputer"]].min(axis=1)
    table["reported_over_true"] = all_means["reported"] / all_means["complete"]
    table["in_own_units"] = all_means["unscaled_reported"] / all_means["unscaled"]
    return table.reset_index()


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    add_seeds_argument(parser, 20)
    arguments = parser.parse_args(argv)
    if arguments.quick:
        runs = map_grid(arguments, run_case, ["iris"], [0.1, 0.4], range(1))
    else:
        runs = map_grid(arguments, run_case, TABLES, [0.1, 0.25, 0.4], range(arguments.seeds))
    table = summarize_runs(pd.DataFrame(runs))
    print(table.to_string(index=False, float_format="{:.3f}".format))
    print(f"Geometric mean of the ratio to the better peer: {np.exp(np.log(table['ratio']).mean()):.3f}")
    errors = table.melt(["table", "hidden"], ["complete", "IterativeImputer", "KNNImputer"], "method")
    figure = plot_line_panels(errors, "table", "hidden", "value", xlabel="Fraction missing", ylabel="Error")
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "complete_tables", arguments.out, committed=committed)


if __name__ == "__main__":
    main()

"""The time to fill 100,000 x 50 with 20% missing, compared with scikit-learn's IterativeImputer.

One table is Gaussian, with 8 factors and noise. The other is its exponential, with skewed columns.
"""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pandas as pd
from sklearn.impute import IterativeImputer
from tqdm import tqdm

from _peers import add_time_ratios, measure_min_time, plot_peer_times
from _script import build_parser, is_standard_run, save_table_and_figure
from complete_tables import impute_standardized
from rankfill import LowRankImputer, complete, gaussian_em

METHODS = {
    "complete": lambda x: complete(x).filled(),
    "LowRankImputer": lambda x: LowRankImputer().fit_transform(x),
    "gaussian_em": lambda x: gaussian_em(x).filled(),
    "IterativeImputer": lambda x: impute_standardized(IterativeImputer(), x),
}


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    arguments = parser.parse_args(argv)
    rng = np.random.default_rng(0)
    rows = []
    row_count, column_count = (500, 10) if arguments.quick else (100_000, 50)
    signal = rng.standard_normal((row_count, 8)) @ rng.standard_normal((8, column_count))
    gaussian = (signal + rng.standard_normal(signal.shape)) / 3
    missing = rng.random(signal.shape) < 0.2
    for workload, truth in {"Gaussian": gaussian, "bent": np.exp(0.6 * gaussian)}.items():
        for name, method in tqdm(METHODS.items(), workload):
            filled, seconds = measure_min_time(
                partial(method, np.where(missing, np.nan, truth)), 1 if name == "IterativeImputer" else 3
            )
            residuals = ((filled - truth) / truth.std(axis=0))[missing]
            rows.append((workload, name, seconds, np.sqrt(np.mean(residuals**2))))
    table = add_time_ratios(pd.DataFrame(rows, columns=["workload", "method", "seconds", "error"]))
    figure = plot_peer_times(table, "error", ".3f")
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "peers_imputer", arguments.out, committed=committed)


if __name__ == "__main__":
    main()

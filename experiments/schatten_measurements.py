"""Recovery of a 60 x 60 matrix of rank 3 from Gaussian measurements, and from a part of its 2-D DCT."""

from argparse import Namespace
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy.fft import dctn, idctn
from scipy.sparse.linalg import LinearOperator, aslinearoperator

from _images import compute_relative_error
from _matrices import make_random_problem
from _script import (
    build_parser,
    is_standard_run,
    load_or_compute,
    map_grid,
    plot_line_panels,
    save_table_and_figure,
    time_call,
)
from rankfill import men, men_sp, tnnr

NAME = "schatten_measurements"
RANK = 3
SOLVERS: dict[str, Any] = {"men_sp": men_sp, "men": men, "tnnr": partial(tnnr, rank=RANK)}


def make_gaussian_operator(count: int, side: int, rng: np.random.Generator) -> LinearOperator:
    return aslinearoperator(rng.standard_normal((count, side * side)))


def make_dct_operator(count: int, side: int, rng: np.random.Generator) -> LinearOperator:
    """Return an operator that selects `count` random coefficients of the 2-D DCT."""
    indices = rng.choice(side * side, count, replace=False)
    return LinearOperator(
        (count, side * side),
        matvec=lambda vector: dctn(vector.reshape(side, side), norm="ortho").ravel()[indices],
        rmatvec=lambda values: idctn(
            np.bincount(indices, values, side * side).reshape(side, side), norm="ortho"
        ).ravel(),
        dtype=float,
    )


OPERATOR_FACTORIES = {"gaussian": make_gaussian_operator, "subsampled_dct": make_dct_operator}
OPERATOR_LABELS = {"gaussian": "Gaussian", "subsampled_dct": "Subsampled DCT"}


def compute_table(arguments: Namespace) -> pd.DataFrame:
    side = 14 if arguments.quick else 60
    ratios = [2.4] if arguments.quick else [1.25, 1.5, 2, 2.5, 3, 3.5]
    truth = make_random_problem((side, side), RANK, count=1).truth.to_dense()

    def run_case(operator_name: str, ratio: float, name: str) -> tuple[Any, ...]:
        measurement_count = int(ratio * RANK * (2 * side - RANK))
        operator = OPERATOR_FACTORIES[operator_name](measurement_count, side, np.random.default_rng(1))
        fit, seconds = time_call(
            partial(SOLVERS[name], operator=operator, shape=truth.shape), operator @ truth.ravel()
        )
        return operator_name, ratio, name, compute_relative_error(truth, fit.to_dense()), seconds

    rows = map_grid(arguments, run_case, OPERATOR_FACTORIES, ratios, SOLVERS)
    return pd.DataFrame(rows, columns=["operator", "oversampling", "method", "error", "seconds"])


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__, replot=True)
    arguments = parser.parse_args(argv)
    table = load_or_compute(arguments, NAME, lambda: compute_table(arguments))
    print(table.to_string(index=False, float_format="{:.3g}".format))
    axes_settings = {
        "xlabel": "Measurements per degree of freedom",
        "ylabel": "Relative error",
        "yscale": "log",
    }
    summary = table.assign(operator=table["operator"].map(OPERATOR_LABELS)).drop(columns="seconds")
    figure = plot_line_panels(summary, "operator", "oversampling", "error", **axes_settings)
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, NAME, arguments.out, committed=committed, summary=summary)


if __name__ == "__main__":
    main()

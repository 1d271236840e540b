"""The fastest peer for matrices, R's rsparse. The variable RSCRIPT names an Rscript that has it."""

import os
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numba import get_num_threads

from _matrices import Problem
from rankfill import LowRank

_R_SCRIPT_TEMPLATE = """
suppressMessages(library(rsparse))
options(rsparse_omp_threads = {threads})
lgr::get_logger("rsparse")$set_threshold("error")
x <- Matrix::sparseMatrix(readBin("rows", "integer", {count}), readBin("cols", "integer", {count}),
                          x = readBin("values", "double", {count}), dims = c({m}, {n}), index1 = FALSE)
fit <- function(data, sweeps) {{
  set.seed(0)
  model <- WRMF$new(rank = {rank}L, lambda = {ridge}, dynamic_lambda = FALSE, feedback = "{feedback}",
                    solver = "{solver}", precision = "float", with_user_item_bias = {biases},
                    with_global_bias = {biases})
  gc()
  start_time <- Sys.time()
  left <- model$fit_transform(data, n_iter = sweeps, convergence_tol = -Inf)
  seconds <- difftime(Sys.time(), start_time, units = "secs")
  c(seconds, model$global_bias, t(float::dbl(left)), float::dbl(model$components))
}}
for (warm_up in 1:2) fit(abs(Matrix::rsparsematrix(200, 200, 0.9)), 1L)
fits <- replicate({runs}, as.double(fit(x, {sweeps}L)))
writeBin(fits[, which.min(fits[1, ])], "result")
"""


def has_rsparse() -> bool:
    return bool(os.environ.get("RSCRIPT"))


def run_rsparse(
    problem: Problem, rank: int, ridge: float, sweeps: int, solver: str, model: str = "plain", runs: int = 3
) -> tuple[LowRank, float]:
    """Return a single-precision fit, and its minimum time, excluding sparse matrix construction.

    `model` is "plain", "implicit" or "biased". The last has the items' biases plus the mean in the first
    column of its right factor, and the users' in the last column of its left.
    """
    row_count, column_count = problem.truth.shape
    threads = get_num_threads()
    settings = {"rank": rank, "ridge": ridge, "sweeps": sweeps, "solver": solver, "threads": threads}
    settings |= {
        "runs": runs,
        "feedback": "implicit" if model == "implicit" else "explicit",
        "biases": str(model == "biased").upper(),
    }
    with TemporaryDirectory() as directory:
        for name in "rows", "cols", "values":
            getattr(problem, name).tofile(Path(directory, name))
        Path(directory, "fit.R").write_text(
            _R_SCRIPT_TEMPLATE.format(m=row_count, n=column_count, count=problem.values.size, **settings)
        )
        environment = {**os.environ, "OMP_NUM_THREADS": str(threads), "OPENBLAS_NUM_THREADS": "1"}
        subprocess.run(
            [os.environ["RSCRIPT"], "fit.R"],
            cwd=directory,
            env=environment,
            check=True,
            stdout=subprocess.DEVNULL,
        )
        # The layout is: seconds, global bias, left factor, right factor.
        result = np.fromfile(Path(directory, "result"))
    left, right = np.split(result[2:].reshape(row_count + column_count, -1), [row_count])
    right[:, 0] += result[1]
    return LowRank(left, right), float(result[0])

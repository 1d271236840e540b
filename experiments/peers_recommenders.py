"""Ten sweeps of the recommenders compared with R's rsparse, and top-10 lists compared with implicit.

The data is W4: 5 million ratings from 1 to 5, by 70,000 users of 10,000 items, with power-law counts. For
implicit feedback the ratings are the confidence weights. The score of a fit is its objective per entry; that
of a top-10 list is its recall. peers_matrix.py explains how to install rsparse; ``pip install implicit``
adds the other peer.
"""

import warnings
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix
from tqdm import tqdm

from _matrices import Problem, split_flat_indices
from _peers import add_time_ratios, measure_min_time, plot_peer_times
from _rsparse import has_rsparse, run_rsparse
from _script import build_parser, is_standard_run, save_table_and_figure
from kernels.runtime.array_types import Array
from rankfill import Completion, LowRank, biased_als, implicit_als, observe, recommend

RIDGE = 10
SWEEPS = 10
Row = tuple[str, str, float, float]


def make_ratings(user_count: int, item_count: int, rating_count: int) -> Problem:
    """Return ratings from a rank-10 model with biases and noise, at power-law popularity."""
    rng = np.random.default_rng(0)
    user_weights = rng.permutation(np.arange(1.0, user_count + 1) ** -0.5)
    item_weights = rng.permutation(np.arange(1.0, item_count + 1) ** -0.8)
    users = rng.choice(user_count, 2 * rating_count, p=user_weights / user_weights.sum())
    items = rng.choice(item_count, 2 * rating_count, p=item_weights / item_weights.sum())
    rows, cols = split_flat_indices(pd.unique(users * item_count + items)[:rating_count], item_count)
    truth = LowRank(0.25 * rng.standard_normal((user_count, 10)), rng.standard_normal((item_count, 10)))
    scores = rng.normal(3.5 + truth.predict(rows, cols), 0.5)
    scores += rng.normal(0, 0.4, user_count)[rows]
    scores += rng.normal(0, 0.4, item_count)[cols]
    return Problem(truth, rows, cols, scores.round().clip(1, 5))


def fit_recommender(problem: Problem, model_type: str, rank: int) -> Completion[Any]:
    """Run `SWEEPS` sweeps of the "implicit" or the "biased" solver."""
    solve: Any = biased_als
    values = problem.values
    if model_type == "implicit":
        solve = partial(implicit_als, alpha=1)
        values = values - 1  # The confidence is 1 + alpha * value.
    observed = observe(values, at=(problem.rows, problem.cols), shape=problem.truth.shape)
    with warnings.catch_warnings(action="ignore"):
        return solve(observed, rank, ridge=RIDGE, max_iter=SWEEPS, tol=0, progress=False)


def compute_objective(problem: Problem, model_type: str, model: LowRank) -> float:
    """Return the regularized training loss per observed entry."""
    predictions = model.predict(problem.rows, problem.cols)
    values = problem.values
    if model_type == "implicit":
        loss = np.sum((model.left.T @ model.left) * (model.right.T @ model.right))
        loss += np.sum(values * (1 - predictions) ** 2 - predictions**2)
        squared_norm = np.sum(model.left**2) + np.sum(model.right**2)
    else:
        loss = np.sum((predictions - values) ** 2)
        squared_norm = sum(
            _compute_penalized_norm(factor, values.mean()) for factor in (model.left, model.right)
        )
    return float(loss + RIDGE * squared_norm) / values.size


def _compute_penalized_norm(factor: Array, global_mean: float) -> float:
    """Return the squared norm of `factor` without its column of ones and the mean in its bias column."""
    parameters = factor[:, np.ptp(factor, axis=0) > 0]
    includes_mean = parameters.mean(axis=0) > global_mean / 2
    return float(np.sum((parameters - np.where(includes_mean, global_mean, 0)) ** 2))


def benchmark_top_ten(problem: Problem, fit: Completion[Any]) -> list[Row]:
    """Time the top-10 lists of all users, and measure their recall on about 200 users."""
    seen = csr_matrix((problem.values, (problem.rows, problem.cols)), problem.truth.shape, np.float32)
    user_count = seen.shape[0]
    users = np.arange(0, user_count, user_count // 200)
    negated_scores = np.where(seen[users].toarray(), np.inf, -fit.model.left[users] @ fit.model.right.T)
    expected = np.argsort(negated_scores)[:, :10]
    methods: dict[str, Any] = {"recommend": partial(recommend, fit)}
    if find_spec("implicit"):
        with warnings.catch_warnings(action="ignore"):
            peer = import_module("implicit.cpu.als").AlternatingLeastSquares(fit.model.left.shape[1])
        peer.user_factors = fit.model.left.astype(np.float32)
        peer.item_factors = fit.model.right.astype(np.float32)
        methods["implicit"] = lambda: peer.recommend(np.arange(user_count), seen, N=10)[0]
    rows = []
    for name, method in methods.items():
        items, seconds = measure_min_time(method)
        recall = (items[users, :, None] == expected[:, None]).any(axis=2).mean()
        rows.append(("top ten", name, seconds, float(recall)))
    return rows


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("--factors", nargs="+", type=int, default=[64, 32, 48, 100], metavar="N")
    arguments = parser.parse_args(argv)
    problem = make_ratings(400, 200, 8000) if arguments.quick else make_ratings(70_000, 10_000, 5_000_000)
    ranks = [6] if arguments.quick else arguments.factors
    rows = []
    for model_type, rank in tqdm([(name, rank) for name in ("implicit", "biased") for rank in ranks]):
        fit, seconds = measure_min_time(partial(fit_recommender, problem, model_type, rank))
        model = LowRank(fit.model.left, fit.model.right)
        workload = f"{model_type}, {rank} factors"
        rows.append((workload, f"{model_type}_als", seconds, compute_objective(problem, model_type, model)))
        if has_rsparse():
            model, seconds = run_rsparse(problem, rank, RIDGE, SWEEPS, "conjugate_gradient", model_type)
            rows.append((workload, "rsparse", seconds, compute_objective(problem, model_type, model)))
    rows += benchmark_top_ten(problem, fit_recommender(problem, "implicit", ranks[0]))
    table = add_time_ratios(pd.DataFrame(rows, columns=["workload", "method", "seconds", "score"]))
    committed = is_standard_run(parser, arguments) and {"rsparse", "implicit"} <= set(table["method"])
    figure = plot_peer_times(table, "score", ".3f")
    save_table_and_figure(table, figure, "peers_recommenders", arguments.out, committed=committed)


if __name__ == "__main__":
    main()

"""tucker and cp_wopt compared with TensorLy's masked tucker and parafac, at an equal error.

rankfill runs at its defaults, from the array with NaN. TensorLy gets float32 data, its fastest initialization
and line search setting, and the truth as an untimed stopping criterion: it stops within 2% of rankfill's
error, or at 1e-5. A run that reaches the time limit has a remark. ``pip install tensorly`` includes it.
"""

from collections.abc import Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from itertools import product
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from tqdm import tqdm

from _peers import add_time_ratios, measure_min_time, plot_peer_times
from _script import build_parser, is_standard_run, save_table_and_figure, time_call
from kernels.runtime.array_types import Array
from rankfill import CP, Tucker, cp_wopt, tucker

MAX_PEER_SECONDS = 2.0
MIN_TARGET_ERROR = 1e-5  # Attainable in float32.
TARGET_ERROR_RATIO = 1.02
TUCKER_BATCH_ITERATIONS = 5  # TensorLy's tucker has no callback, so it is warm-started in batches.


class Case(NamedTuple):
    """The size of a random tensor, its observed fraction, and its noise relative to its root mean square."""

    side: int
    order: int
    rank: int
    rate: float
    noise: float


class PeerRun(NamedTuple):
    """A run of TensorLy. Runs sort by whether they missed the target, and then by time."""

    has_missed_target: bool
    seconds: float
    error: float


CASES = [
    Case(80, 3, 5, 0.03, 0),
    Case(80, 3, 5, 0.1, 0.1),
    Case(80, 3, 5, 0.3, 0),
    Case(25, 4, 3, 0.05, 0),
]


def make_problem(case: Case, is_tucker: bool) -> tuple[Array, Array]:
    """Return a tensor with normal factors, and a noisy copy with NaN."""
    rng = np.random.default_rng(1)
    factors = tuple(rng.standard_normal((case.order, case.side, case.rank)))
    model = Tucker(rng.standard_normal((case.rank,) * case.order), factors) if is_tucker else CP(factors)
    truth = model.to_dense() / model.compute_magnitude()
    noisy = truth + case.noise * rng.standard_normal(truth.shape)
    return truth, np.where(rng.random(truth.shape) < case.rate, noisy, np.nan)


def compute_error(estimate: Array, truth: Array) -> float:
    return float(np.linalg.norm(estimate - truth) / np.linalg.norm(truth))


def run_peer_tucker(truth: Array, target: float, max_seconds: float, **options: Any) -> PeerRun:
    decompose = import_module("tensorly.decomposition").tucker
    seconds = 0.0
    error = np.inf
    while error > target and seconds < max_seconds:
        model, batch_seconds = time_call(
            partial(decompose, n_iter_max=TUCKER_BATCH_ITERATIONS, tol=0, **options)
        )
        options["init"] = model
        seconds += batch_seconds
        error = compute_error(model.to_tensor(), truth)
    return PeerRun(error > target, seconds, error)


def run_peer_parafac(truth: Array, target: float, max_seconds: float, **options: Any) -> PeerRun:
    seconds = 0.0
    error = np.inf

    def check_iterate(model: Any, _: float) -> bool:
        nonlocal seconds, error, start_time
        seconds += perf_counter() - start_time
        error = compute_error(model.to_tensor(), truth)
        start_time = perf_counter()
        return error <= target or seconds >= max_seconds

    decompose = import_module("tensorly.decomposition").parafac
    start_time = perf_counter()
    decompose(n_iter_max=10**6, tol=0, return_errors=True, callback=check_iterate, **options)
    return PeerRun(error > target, seconds, error)


def run_best_peer(truth: Array, data: Array, rank: int, target: float, is_tucker: bool) -> PeerRun:
    """Return TensorLy's fastest run to the error `target`, or its most accurate one if none reaches it."""
    inputs = {
        "tensor": np.nan_to_num(data).astype(np.float32),
        "mask": np.isfinite(data).astype(np.float32),
        "rank": [rank] * data.ndim if is_tucker else rank,
        "random_state": 0,
    }
    settings: list[dict[str, Any]] = [{"init": "svd"}, {"init": "random"}]
    if not is_tucker:
        settings = [setting | {"linesearch": flag} for flag, setting in product((True, False), settings)]
    run_peer = run_peer_tucker if is_tucker else run_peer_parafac
    runs: list[PeerRun] = []
    for setting in settings:
        max_seconds = min([MAX_PEER_SECONDS] + [run.seconds for run in runs if not run.has_missed_target])
        runs.append(run_peer(truth, target, max_seconds, **inputs, **setting))
    return min(runs, key=lambda run: run.error) if min(runs).has_missed_target else min(runs)


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    arguments = parser.parse_args(argv)
    has_tensorly = bool(find_spec("tensorly"))
    if not has_tensorly:
        print("TensorLy is not installed, so it is skipped.")
    cases = [Case(15, 3, 2, 0.5, 0)] if arguments.quick else CASES
    rows = []
    for solve, case in tqdm(list(product((tucker, cp_wopt), cases))):
        is_tucker = solve is tucker
        truth, data = make_problem(case, is_tucker)
        name = f"{'Tucker' if is_tucker else 'CP'} {case.side}^{case.order}, {case.rate:.0%}"
        name += ", noisy" if case.noise else ""
        result, seconds = measure_min_time(partial(solve, data, case.rank, progress=False))
        error = compute_error(result.to_dense(), truth)
        rows.append((name, solve.__name__, seconds, error, ""))
        if has_tensorly:
            target = max(TARGET_ERROR_RATIO * error, MIN_TARGET_ERROR)
            run = run_best_peer(truth, data, case.rank, target, is_tucker)
            rows.append(
                (name, "TensorLy", run.seconds, run.error, "time limit" if run.has_missed_target else "")
            )
    table = add_time_ratios(pd.DataFrame(rows, columns=["workload", "method", "seconds", "error", "remark"]))
    figure = plot_peer_times(table, "error")
    committed = is_standard_run(parser, arguments) and has_tensorly
    save_table_and_figure(table, figure, "peers_decompositions", arguments.out, committed=committed)


if __name__ == "__main__":
    main()

"""`compare_methods` and `trace_convergence`, which score methods on held-out entries."""

from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter
from itertools import product
from math import inf, nan, sqrt
from numbers import Real
from typing import Any
from warnings import warn

import numpy as np
import pandas as pd
from scipy.linalg import norm

from kernels.data.conversion import ObservedLike
from kernels.data.labels import is_frame
from kernels.data.validation import check_integer, check_number
from kernels.runtime.array_types import Array
from kernels.solver.progress import wrap_with_progress_bar
from rankfill.comparison.runs import TracePoint, run_method, trace_method
from rankfill.comparison.signatures import Method, find_rank_parameter
from rankfill.comparison.splits import Entries, assign_sampling_units, find_exact_rank, split_entries
from rankfill.jobs import open_worker_pool

type Metric = Callable[[Array, Array], float]

_KEY_COLUMNS = ("method", "observed_fraction", "seed", "rank")
_SCORE_COLUMNS = ("relative_error", "rmse", "nrmse")
_RUN_COLUMNS = ("seconds", "warning", "failure")


def compare_methods(
    truth: ObservedLike,
    methods: Mapping[str, Method],
    *,
    observed_fractions: Iterable[float],
    seeds: int | Iterable[int],
    rank: Any = None,
    channel_axis: int | None = None,
    metrics: Mapping[str, Metric] | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    progress: bool | None = None,
) -> pd.DataFrame:
    """Hide random entries of `truth`, and measure the error and the time of each method in filling them.

    Parameters
    ----------
    truth : array_like, DataFrame, sparse array or Observed
        A numeric matrix, tensor or image. Entries that are missing in it are neither observed nor scored.
    methods : mapping from str to callable
        Each function receives its own floating-point array with NaN at the missing entries, or a
        ``coo_array`` if `truth` is sparse or an `Observed`. It returns an array of that shape, a `Completion`
        or a model. A generator function yields its iterates instead, and the last one is scored.
    observed_fractions : iterable of float
        The fractions of the known entries that the methods receive, each above 0 and below 1.
    seeds : int or iterable of int
        The number of random masks for each fraction, or their seeds. All methods get the same masks, and
        the mask of a seed includes its masks for smaller fractions.
    rank : int or sequence of int, optional
        Passed to each method with a parameter ``rank`` or ``ranks`` that has no default, or the default None.
        By default it is the numerical rank of `truth`, if that is a complete, rank-deficient matrix.
    channel_axis : int, optional
        The axis whose entries are hidden together, such as -1 for the pixels of a color image.
    metrics : mapping from str to callable, optional
        Further columns of the result. Each function receives the true and the estimated held-out values, as
        1-D arrays, and returns a number.
    jobs : int, optional
        The number of joblib processes; -1 uses all cores. By default, ``joblib.parallel_config`` applies.
    scheduler : str, optional
        The address of a Dask scheduler to run on.
    progress : bool, optional
        Whether to show a progress bar. By default it appears in a terminal after two seconds.

    Returns
    -------
    DataFrame
        One row for each method, fraction and seed, with the columns ``method``, ``observed_fraction``,
        ``seed``, ``rank``, ``relative_error`` and ``rmse`` (on the held-out entries), those of `metrics`,
        ``seconds`` (without Numba's compilation), ``warning`` (the first from a rankfill solver) and
        ``failure``. If `truth` is a DataFrame, ``nrmse`` is the RMSE in units of each column's standard
        deviation.

    Raises
    ------
    ValueError
        If a method requires a rank, `rank` is None, and `truth` has no exact low rank.

    Warns
    -----
    RuntimeWarning
        If a method raises an exception, or returns the wrong shape or values that are not finite. That run
        has NaN scores and the message in ``failure``, and the other runs continue.

    See Also
    --------
    plot_phase_transition : Plot the result.
    trace_convergence : Record the error of every iterate.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> truth = np.outer(np.arange(1.0, 21.0), np.arange(1.0, 16.0))
    >>> methods = {"zeros": np.nan_to_num, "SVP": rankfill.svp}
    >>> results = rankfill.compare_methods(truth, methods, observed_fractions=[0.7], seeds=2)
    >>> results[["method", "seed", "relative_error"]].round(3)
      method  seed  relative_error
    0  zeros     0             1.0
    1  zeros     1             1.0
    2    SVP     0             0.0
    3    SVP     1             0.0
    """
    _check_functions("methods", methods)
    fractions = _check_fractions(observed_fractions)
    seeds = _check_seeds(seeds)
    metrics = _check_metrics(metrics)
    entries = Entries.from_data(truth)
    units = assign_sampling_units(entries, channel_axis)
    rank = _resolve_rank(rank, entries, methods)
    column_stds = _compute_column_stds(entries) if is_frame(truth) else None

    cases = list(product(methods, fractions, seeds))
    job_arguments = (
        (methods[name], entries, units, fraction, seed, rank, column_stds, metrics)
        for name, fraction, seed in cases
    )
    with open_worker_pool(jobs, scheduler) as mapper:
        outcomes = list(wrap_with_progress_bar(iter(mapper(_run_trial, job_arguments)), progress, len(cases)))
    keys = pd.DataFrame([(*case, rank) for case in cases], columns=_KEY_COLUMNS)
    return _report_failures(keys.join(pd.DataFrame(outcomes).astype({"warning": "str"})))


def trace_convergence(
    truth: ObservedLike,
    methods: Mapping[str, Method],
    *,
    observed_fraction: float,
    seed: int = 0,
    rank: Any = None,
    channel_axis: int | None = None,
    target_error: float = 0.0,
    timeout: float | None = None,
) -> pd.DataFrame:
    """Record the time and the held-out error of every iterate of each method, on one mask.

    Parameters
    ----------
    truth : array_like, DataFrame, sparse array or Observed
        The data, as in `compare_methods`.
    methods : mapping from str to callable
        As in `compare_methods`. A method reports its iterates by yielding them, or by passing them to the
        ``callback`` keyword, which it receives if it has that parameter or ``**options``. A true return
        value of the callback asks it to stop. Any other method gives one row, for its result.
    observed_fraction : float
        The fraction of the known entries that the methods receive, above 0 and below 1.
    seed : int, default 0
        The seed of the mask, which equals that of `compare_methods`.
    rank : int or sequence of int, optional
        As in `compare_methods`.
    channel_axis : int, optional
        As in `compare_methods`.
    target_error : float, default 0
        Stop a method at its first iterate with a smaller relative error.
    timeout : float, optional
        Stop a method at its first iterate after this many seconds.

    Returns
    -------
    DataFrame
        One row for each iterate, with the columns ``method``, ``iteration``, ``seconds`` (cumulative, without
        scoring and Numba's compilation), ``relative_error`` and ``failure``.

    Warns
    -----
    RuntimeWarning
        If a method fails. Its earlier iterates are kept, and its last row has the message in ``failure``.

    See Also
    --------
    plot_convergence : Plot the result.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> truth = np.outer(np.arange(1.0, 21.0), np.arange(1.0, 16.0))
    >>> trace = rankfill.trace_convergence(truth, {"SVP": rankfill.svp}, observed_fraction=0.7)
    >>> bool(trace["relative_error"].iloc[-1] < 1e-5 < trace["relative_error"].iloc[0])
    True
    """
    _check_functions("methods", methods)
    fraction = _check_fraction("observed_fraction", observed_fraction)
    seed = check_integer("seed", seed, low=0)
    target_error = check_number("target_error", target_error)
    timeout = inf if timeout is None else check_number("timeout", timeout)
    entries = Entries.from_data(truth)
    observed, held_out = split_entries(entries, assign_sampling_units(entries, channel_axis), fraction, seed)
    rank = _resolve_rank(rank, entries, methods)

    def compute_error(iterate: Any) -> float:
        return held_out.compute_relative_error(held_out.extract_estimates(iterate))

    rows = []
    for name, method in methods.items():
        data = observed.to_array()
        points = trace_method(method, data, rank, compute_error, target_error=target_error, timeout=timeout)
        rows += [(name, *point) for point in points]
    return _report_failures(pd.DataFrame(rows, columns=["method", *TracePoint._fields]))


def _run_trial(
    method: Method,
    entries: Entries,
    units: Array,
    fraction: float,
    seed: int,
    rank: Any,
    column_stds: Array | None,
    metrics: Mapping[str, Metric],
) -> dict[str, Any]:
    """Return the scores of `method` on one mask, followed by the `_RUN_COLUMNS`."""
    observed, held_out = split_entries(entries, units, fraction, seed)
    run = run_method(method, observed.to_array(), rank, held_out.extract_estimates)
    estimates = np.full(held_out.values.shape, nan) if run.failure else run.estimate
    residuals = held_out.compute_residuals(estimates)
    scores = {"relative_error": held_out.compute_relative_error(estimates), "rmse": _compute_rms(residuals)}
    if column_stds is not None:
        stds = column_stds[held_out.indices[1]]
        scores["nrmse"] = _compute_rms(residuals[stds > 0] / stds[stds > 0])
    for name, metric in metrics.items():
        scores[name] = nan if run.failure else metric(held_out.values.copy(), estimates.copy())
    return scores | {column: getattr(run, column) for column in _RUN_COLUMNS}


def _compute_rms(values: Array) -> float:
    return float(norm(values, check_finite=False)) / sqrt(values.size) if values.size else nan


def _compute_column_stds(entries: Entries) -> Array:
    """Return the standard deviation of each column's known entries, exactly 0 if they are constant."""
    columns = np.ma.masked_invalid(entries.to_array())
    return (columns - columns.max(axis=0)).std(axis=0).filled(0)


def _report_failures(table: pd.DataFrame) -> pd.DataFrame:
    """Warn once for each method that failed, and return `table` with a text column of failures."""
    for method, failures in table.dropna(subset="failure").groupby("method", sort=False)["failure"]:
        message = f"Method {method!r} failed in {len(failures)} run(s), first with {failures.iloc[0]}"
        warn(message, RuntimeWarning, stacklevel=3)
    return table.astype({"failure": "str"})


def _resolve_rank(rank: Any, entries: Entries, methods: Mapping[str, Method]) -> Any:
    """Return the validated `rank` as an int or a tuple, or its default."""
    if isinstance(rank, Iterable):
        return tuple(check_integer("rank", value, low=1) for value in rank)
    if rank is not None:
        return check_integer("rank", rank, low=1)
    rank = find_exact_rank(entries)
    for name, method in methods.items():
        parameter = find_rank_parameter(method)
        if rank is None and parameter is not None and parameter.default is Parameter.empty:
            raise ValueError(
                f"Method {name!r} requires a rank, and truth is not a complete matrix of exact low rank. "
                f"Pass rank=, or bind it with functools.partial(method, {parameter.name}=...)."
            )
    return rank


def _check_functions(name: str, functions: Any) -> None:
    if not isinstance(functions, Mapping):
        raise TypeError(f"{name} must map names to functions, got {type(functions).__name__}.")
    if not functions:
        raise ValueError(f"{name} must not be empty.")
    for key, function in functions.items():
        if not callable(function):
            raise TypeError(f"{name}[{key!r}] must be callable, got {type(function).__name__}.")


def _check_metrics(metrics: Mapping[str, Metric] | None) -> Mapping[str, Metric]:
    if not metrics:
        return {}
    _check_functions("metrics", metrics)
    for name in metrics:
        if name in (*_KEY_COLUMNS, *_SCORE_COLUMNS, *_RUN_COLUMNS):
            raise ValueError(f"metrics must not have the name of a standard column, got {name!r}.")
    return metrics


def _check_fraction(name: str, fraction: Any) -> float:
    if not isinstance(fraction, Real):
        raise TypeError(f"{name} must be numeric, got {fraction!r}.")
    if not 0 < float(fraction) < 1:
        raise ValueError(f"{name} must be above 0 and below 1, got {fraction}.")
    return float(fraction)


def _check_fractions(fractions: Any) -> list[float]:
    """Return the distinct values of `fractions`, which may also be one number."""
    values = fractions if isinstance(fractions, Iterable) else [fractions]
    distinct_values = list(dict.fromkeys(_check_fraction("observed_fractions", value) for value in values))
    if not distinct_values:
        raise ValueError("observed_fractions must not be empty.")
    return distinct_values


def _check_seeds(seeds: Any) -> list[int]:
    """Return the distinct values of `seeds`, or ``range(seeds)`` for a count."""
    if not isinstance(seeds, Iterable):
        return list(range(check_integer("seeds", seeds, low=1)))
    distinct_values = list(dict.fromkeys(check_integer("seeds", seed, low=0) for seed in seeds))
    if not distinct_values:
        raise ValueError("seeds must not be empty.")
    return distinct_values

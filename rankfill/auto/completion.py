"""`complete`: fill missing values with automatic model selection, and estimate the error."""

from dataclasses import replace
from time import perf_counter
from typing import Any
from warnings import warn

import numpy as np

from kernels.data.connectivity import Components, find_components
from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.labels import is_frame
from kernels.data.observed import Observed
from kernels.data.validation import check_integer
from kernels.runtime.blas import limit_blas_threads
from kernels.solver.exceptions import ConvergenceWarning, warn_undetermined
from kernels.solver.result import HISTORY_DTYPE
from rankfill.auto.pipeline import run_pipeline
from rankfill.auto.problem import prepare_problem
from rankfill.auto.report import Report
from rankfill.auto.result import AutoCompletion
from rankfill.jobs import open_worker_pool
from rankfill.preprocessing.dataframes import find_numeric_columns
from rankfill.preprocessing.outliers import (
    OutlierWarning,
    find_isolated_entries,
    get_entry_indices,
    remove_entries,
)
from rankfill.preprocessing.time_axis import extract_row_times

# The maximum number of sentinels that the warning names. The value is arbitrary.
_MAX_LISTED_SENTINELS = 5


def complete(
    data: ObservedLike,
    *,
    time: Any = None,
    bounds: Any = None,
    seed: int = 0,
    jobs: int | None = None,
    scheduler: str | None = None,
) -> AutoCompletion:
    """Fill a matrix, a table or a tensor with the ensemble of methods that has the lowest validation error.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed
        Real numbers, with NaN for a missing entry; see `observe` for the other input formats. Columns can
        have different units. The text, date, boolean and categorical columns of a DataFrame pass through
        unchanged. Sparse data stays sparse.
    time : bool, column name or array_like of shape (m,), optional
        The time of each row, or True if the rows are in order and evenly spaced. The default is the date
        index of a DataFrame, or else its first date column. False disables that detection.
    bounds : (low, high) or dict of column to (low, high), optional
        The range of the filled values. Each bound is None, a number, or one number for each column.
        A column whose bounds exclude more than 3% of the circle is not treated as an angle.
    seed : int, default 0
        The random seed. The result does not depend on the number of threads or on `jobs`.
    jobs : int, optional
        The number of processes that evaluate the candidates. None and negative values have the same meaning
        as for ``n_jobs`` in scikit-learn.
    scheduler : str, optional
        The address of a Dask scheduler whose cluster evaluates the candidates.

    Returns
    -------
    AutoCompletion
        Its ``filled()`` returns the completed data, and its ``report`` has the selected candidates and their
        validation errors. Its ``model`` is a `Blend`.

    Raises
    ------
    ValueError
        If a DataFrame has no numeric column, if `time` or `bounds` is invalid, or if `time` is given for
        a tensor.

    Warns
    -----
    UndeterminedWarning
        If the observed entries do not determine some others, for example in an empty column.
    OutlierWarning
        If a repeated value, such as -999, appears to be a code for a missing value.
    ConvergenceWarning
        If the final fit of a selected candidate does not converge.

    See Also
    --------
    LowRankImputer : The same method as a scikit-learn transformer.

    Notes
    -----
    About a tenth of the entries are held out, in a pattern like that of the missing entries. Ranks, penalties
    and ensemble weights are chosen by the error on them. The selected candidates are then refitted to all
    entries.

    Outliers and undeclared sentinels are excluded from the fit, returned unchanged, and listed in
    ``report.outliers``.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.outer(np.arange(1.0, 21.0), np.arange(1.0, 11.0))
    >>> data[3, 4] = np.nan
    >>> result = rankfill.complete(data)
    >>> result.filled()[3, 3:6].round(3)
    array([16., 20., 24.])
    >>> result.report.method
    'rank 1'
    """
    start_time = perf_counter()
    seed = check_integer("seed", seed, 0)
    if is_frame(data):
        frame = data.copy()
        numeric_column_indices = find_numeric_columns(data, time)
        observed = observe_real(frame.iloc[:, numeric_column_indices])
    else:
        frame = None
        numeric_column_indices = None
        observed = observe_real(data)
    times = extract_row_times(data, time, observed.shape[0])
    isolated = find_isolated_entries(observed)
    inliers = remove_entries(observed, isolated.entries)
    problem = prepare_problem(inliers, times, bounds)
    with open_worker_pool(jobs, scheduler) as mapper, limit_blas_threads():
        model, report, convergence_warnings, outliers = run_pipeline(problem, seed, mapper)
    outliers = np.vstack([get_entry_indices(observed, isolated.entries), outliers])
    report = replace(report, outliers=outliers[np.lexsort(outliers.T[::-1])])

    if isolated.sentinel_counts:
        warn(OutlierWarning(_describe_sentinels(isolated.sentinel_counts)), stacklevel=2)
    warn_undetermined(_find_pattern_components(observed, has_times=problem.times is not None), stacklevel=2)
    if convergence_warnings:
        reason = convergence_warnings[0].reason
        warn(ConvergenceWarning(f"The selected method did not converge ({reason}).", reason), stacklevel=2)
    return AutoCompletion(
        model=model,
        converged=not convergence_warnings,
        history=_make_history(inliers, report, perf_counter() - start_time),
        observed=observed,
        report=report,
        frame=frame,
        numeric_column_indices=numeric_column_indices,
    )


def _describe_sentinels(sentinel_counts: dict[float, int]) -> str:
    """Return the text of the warning, with the most frequent sentinels first."""
    values = sorted(sentinel_counts, key=lambda value: -sentinel_counts[value])[:_MAX_LISTED_SENTINELS]
    listing = ", ".join(f"{value:.15g} ({sentinel_counts[value]:,} entries)" for value in values)
    return (
        f"The data appears to have undeclared sentinels: {listing}. They are excluded from the fit as "
        "outliers and left unchanged. To fill them, replace them with NaN, or pass --na to rankfill fill."
    )


def _find_pattern_components(observed: Observed, has_times: bool) -> list[Components]:
    """Return the connected components of the observed pattern, for each axis after the first."""
    if not has_times:
        return [find_components(observed, axis) for axis in range(1, len(observed.shape))]
    # Time connects all rows, so only the empty columns, whose component is negative, stay undetermined.
    components = find_components(observed, 1)
    return [
        replace(components, rows=np.zeros_like(components.rows), cols=components.cols.clip(max=0), count=1)
    ]


def _make_history(observed: Observed, report: Report, seconds: float) -> np.recarray[Any, Any]:
    """Return a history of one iteration, whose residual is the relative validation error."""
    residual = report.error / observed.scale if report.held_out else 0.0
    if observed.root_mean_square > 0:
        residual /= observed.root_mean_square
    return np.array([(residual, 0, seconds)], HISTORY_DTYPE).view(np.recarray)

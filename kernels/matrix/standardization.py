"""Column standardization, for tables whose columns have different units or large means.

A spectral penalty or a noise threshold treats all entries alike, which fails on a table in two ways:

* A column with most of the norm gets a singular vector of its own, so the other columns do not constrain its
  missing entries. Dividing each column by its standard deviation corrects that, and preserves the rank.
* A row has few entries, so the penalty shrinks its missing ones noticeably toward zero, which can be many
  standard deviations away. Subtracting the column means corrects that. It can raise the rank by one, so it is
  skipped if the data has an exact fit of low rank.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import wraps
from math import prod, sqrt
from typing import Any

import numpy as np

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.linalg.sparse_products import compute_residual
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import add_term_at_free_rank, compute_accurate_svd
from kernels.runtime.array_types import Array
from kernels.runtime.blas import limit_blas_threads
from kernels.runtime.tolerances import ROUNDING_RESIDUAL
from kernels.solver.exceptions import ConvergenceWarning, capture_warnings, emit_warning
from kernels.solver.result import Completion
from kernels.solver.transformed import (
    extend_history,
    get_start_model,
    has_any_option,
    replace_scaled_values,
    solve_transformed,
)

# Columns are scaled if the largest standard deviation exceeds this multiple of the lower quartile. That ratio
# is about 10 for a Gaussian matrix of rank 1, and lower at higher ranks or with noise.
_TABLE_MIN_STD_RATIO = 20
# The moments of a column are used only if it has this many entries. Empirical.
_TABLE_MIN_COLUMN_SIZE = 8
# A matrix with comparable columns is a table if it has at most this many columns, and at least this many rows
# per column. Empirical.
_TABLE_MAX_COLUMN_COUNT = 32
_TABLE_MIN_ASPECT_RATIO = 2
# A fit is exact if its RMSE is below this fraction of the spread, and if its terms above that size have at
# most this many parameters per entry. Empirical.
_TABLE_EXACT_FRACTION = 1e-3
_TABLE_MAX_PARAMETER_FRACTION = 0.8
# Terms below this fraction of the spread are dropped: it is about the accuracy of a default tolerance.
_TABLE_NEGLIGIBLE_TERM_FRACTION = 1e-5
# The estimates of the missing entries are overfitted if they vary by this multiple of the observed entries.
# At a correlation of 0.75 with the truth, this is where they become worse than the column means.
_TABLE_MAX_SPREAD_RATIO = 1.5
# Data that needs no standardization is checked only below this many entries per parameter. Empirical.
_TABLE_MIN_OVERSAMPLING = 4


def standardize_columns[Solver: Callable[..., Any]](
    *, disabled_by: Collection[str]
) -> Callable[[Solver], Solver]:
    """Return a decorator that standardizes tables for a solver, unless a keyword in `disabled_by` is set.

    The solver must select its rank. `disabled_by` must name every keyword that is in the units of the data.
    """

    def decorate_solver(solver: Any) -> Any:
        @wraps(solver)
        def run_solver(data: ObservedLike, *arguments: Any, **options: Any) -> Any:
            def solve(data: ObservedLike, /, **options: Any) -> Any:
                return solver(data, *arguments, **options)

            if has_any_option(options, disabled_by):
                return solve(data, **options)
            with limit_blas_threads():
                return _solve_standardized(solve, observe_real(data, ndim=2), options)

        return run_solver

    return decorate_solver


def _solve_standardized(
    solve: Callable[..., Completion[LowRank]], observed: Observed, options: Mapping[str, Any]
) -> Completion[LowRank]:
    """Return the result of `solve`, on scaled or centered columns if `observed` needs either."""
    means, stds, counts = observed.column_moments
    is_reliable = (counts >= _TABLE_MIN_COLUMN_SIZE) & (stds > ROUNDING_RESIDUAL * np.abs(means))
    if not is_reliable.any():
        return solve(observed, **options)
    reliable_stds = stds[is_reliable]
    row_count, column_count = observed.shape
    is_narrow = column_count <= min(_TABLE_MAX_COLUMN_COUNT, row_count / _TABLE_MIN_ASPECT_RATIO)
    lower_quartile = np.quantile(reliable_stds, 0.25, method="lower")
    has_mixed_units = reliable_stds.max() > _TABLE_MIN_STD_RATIO * lower_quartile
    has_large_means = np.mean((means[is_reliable] / reliable_stds) ** 2) > 1
    should_center = has_large_means and (is_narrow or has_mixed_units)
    if not has_mixed_units and not should_center:
        result = solve(observed, **options)
        is_undersampled = observed.size < _TABLE_MIN_OVERSAMPLING * result.model.rank * sum(observed.shape)
        if not is_undersampled or is_reliable.mean() < 0.5:
            return result
        return _StandardizedTable(observed, np.ones(column_count), is_centered=False).check_overfitting(
            result
        )

    scales = _compute_column_divisors(observed, is_reliable) if has_mixed_units else np.ones(column_count)
    uncentered = _StandardizedTable(observed, scales, is_centered=False)
    if not should_center:
        return uncentered.check_overfitting(uncentered.run_solver(solve, options))
    with capture_warnings() as warnings:
        result = uncentered.run_solver(solve, {**options, "callback": None})
    if not uncentered.is_exact_fit(result):
        centered = _StandardizedTable(observed, scales, is_centered=True)
        return centered.check_overfitting(centered.run_solver(solve, options))
    if options.get("callback") is not None:
        return uncentered.run_solver(solve, options)
    for warning in warnings:
        emit_warning(warning)
    return result


def _compute_column_divisors(observed: Observed, is_reliable: Array) -> Array:
    """Return the divisor of each column: its standard deviation, relative to the largest one."""
    means, stds, _ = observed.column_moments
    # A column that is constant or has few entries gets the typical ratio of spread to magnitude.
    magnitudes = np.hypot(means, stds)
    estimated_stds = magnitudes * np.median(stds[is_reliable] / magnitudes[is_reliable])
    estimated_stds[estimated_stds == 0] = np.median(stds[is_reliable])
    scales = np.where(is_reliable, stds, estimated_stds)
    return np.asarray(scales / scales.max())


class _StandardizedTable:
    """The data with its columns divided by `scales` and optionally centered, and the conversion of models."""

    def __init__(self, observed: Observed, scales: Array, is_centered: bool) -> None:
        self._observed = observed
        self._scales = scales[:, None]
        self._is_centered = is_centered
        means = observed.column_moments.means
        self._mean_term = (np.ones(observed.shape[0]), means / scales * observed.scale)
        self._deviations = (observed.values - means[observed.cols]) / scales[observed.cols]
        self._spread = sqrt(np.mean(self._deviations**2))  # In the scaled units of `observed`.
        values = self._deviations.copy() if is_centered else observed.values / scales[observed.cols]
        self._table = replace_scaled_values(observed, values)

    def run_solver(
        self, solve: Callable[..., Completion[LowRank]], options: Mapping[str, Any]
    ) -> Completion[LowRank]:
        """Return the result of `solve` on this table, in the units of the input."""
        start = get_start_model(options, LowRank, self._observed)
        if start is not None:
            options = {**options, "start": self._standardize_model(start, self._is_centered)}
        return self._restore_result(solve_transformed(solve, self._table, options, self._restore_result))

    def _standardize_model(self, model: LowRank, is_centered: bool) -> LowRank:
        """Return `model` with scaled columns, and without the means if `is_centered`."""
        scaled = LowRank(model.left, model.right / self._scales)
        if not is_centered:
            return scaled
        ones, means = self._mean_term
        return add_term_at_free_rank(scaled, (-ones, means), 0.0)

    def _restore_result(self, result: Completion[LowRank]) -> Completion[LowRank]:
        """Return the `result` for this table as one for the input."""
        observed = self._observed
        model = result.model
        # The residuals become relative to the table with its means.
        factor = 1.0
        if self._is_centered:
            scaled_values = observed.values / self._scales[observed.cols, 0]
            factor = self._spread / sqrt(np.mean(scaled_values**2))
            # A term that only corrects the sampling error of the means does not count toward the rank.
            mean_error = result.history.residual[-1] * sqrt(observed.shape[1] / observed.size)
            tolerance = max(mean_error, _TABLE_NEGLIGIBLE_TERM_FRACTION) * self._spread * observed.scale
            model = add_term_at_free_rank(model, self._mean_term, tolerance)
        history = extend_history(result.history[:0], result.history, factor)
        return Completion(
            LowRank(model.left, model.right * self._scales), result.converged, history, observed
        )

    def is_exact_fit(self, result: Completion[LowRank]) -> bool:
        """Return whether `result` reproduces the data with clearly fewer parameters than entries."""
        observed = self._observed
        model = result.model.apply_scale(1 / observed.scale)
        residuals = compute_residual(observed, model.left, model.right) / self._scales[observed.cols, 0]
        tolerance = _TABLE_EXACT_FRACTION * self._spread
        if not result.converged or sqrt(np.mean(residuals**2)) > tolerance:
            return False
        _, singular_values, _ = compute_accurate_svd(model.left, model.right / self._scales)
        rank = np.count_nonzero(singular_values > tolerance * sqrt(prod(model.shape)))
        return bool(rank * (sum(model.shape) - rank) <= _TABLE_MAX_PARAMETER_FRACTION * observed.size)

    def check_overfitting(self, result: Completion[LowRank]) -> Completion[LowRank]:
        """Return `result`, with a warning and as unconverged if its missing entries vary far too much."""
        observed = self._observed
        missing_count = prod(observed.shape) - observed.size
        if not result.converged or missing_count < _TABLE_MIN_COLUMN_SIZE or self.is_exact_fit(result):
            return result
        model = self._standardize_model(result.model, is_centered=True).apply_scale(1 / observed.scale)
        square_sum = np.vdot(model.left.T @ model.left, model.right.T @ model.right)
        square_sum -= np.sum(model.predict(*observed.indices) ** 2)
        ratio = sqrt(abs(square_sum) / missing_count) / self._spread
        if ratio <= _TABLE_MAX_SPREAD_RATIO:
            return result
        reason = (
            f"the estimates of the missing entries vary {ratio:.2g} times as much as the observed entries"
        )
        advice = "The rows have too few entries for this model. Use complete or gaussian_em."
        emit_warning(ConvergenceWarning(f"{reason}. {advice}", reason))
        return replace(result, converged=False)

"""Offset reduction, for data whose mean is far larger than its spread.

Tolerances, penalties and float32 arithmetic are relative to the norm of the data, so they cannot resolve a
small spread around a large offset. The solver therefore runs on the data minus a rank-one term, which is most
of that offset, and the term is added to its model.

Part of the offset is retained, so the reduced problem has the same rank and singular subspaces, and hence the
same optimality conditions under a rank constraint, a ridge or a nuclear norm. That is exact if the term is
parallel to the leading term of the solution. Otherwise the error is of second order, and the solver runs
again with the leading term of its estimate.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import reduce, wraps
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from kernels.data.conversion import ObservedLike, observe
from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.blas import limit_blas_threads
from kernels.runtime.tolerances import ROUNDING_RESIDUAL
from kernels.solver.exceptions import ConvergenceWarning, capture_warnings, emit_warning
from kernels.solver.result import HISTORY_DTYPE, Completion
from kernels.solver.transformed import (
    extend_history,
    get_start_model,
    has_any_option,
    replace_scaled_values,
    solve_transformed,
)

# The outer product of one vector for each axis.
type RankOneTerm = tuple[Array, ...]

# An offset above the first multiple of the spread is reduced to the second multiple. Empirical, on exact and
# noisy Gaussian matrices and tensors.
_OFFSET_MIN_RATIO = 20
_OFFSET_RETAINED_RATIO = 5
# The means of the slices along an axis replace the overall mean if they divide the spread by this factor, and
# if a slice has at least this many entries on average. Empirical.
_OFFSET_MIN_SLICE_GAIN = 4
_OFFSET_MIN_SLICE_SIZE = 3
# The number of leading entries that can rule out an offset, so that ordinary data needs no pass over all
# entries, and the factor by which their ratio of offset to spread may be too low. Empirical.
_OFFSET_SAMPLE_SIZE = 2**12
_OFFSET_SAMPLE_MARGIN = 3
# Restoring the offset may change the fit by this fraction of its residual, which adds about 0.1% to the
# squared residual. A solver that selects its rank may also drop terms of this fraction of the spread, which
# is about the accuracy of its default tolerance. Empirical.
_OFFSET_MAX_LOSS_FRACTION = 0.03
_OFFSET_NEGLIGIBLE_TERM_FRACTION = 1e-5
# A change above both the residual and this fraction of the spread is a failure to converge. Empirical.
_OFFSET_FAILURE_FRACTION = 1e-3
# The limit on the runs of the solver. The error of the term decreases quadratically with each. Empirical.
_OFFSET_MAX_RUN_COUNT = 5


class OffsetOperations(NamedTuple):
    """The arithmetic that offset reduction needs for one type of model.

    Attributes
    ----------
    model_type : type
        The class of the solver's models.
    add_term : callable
        ``add_term(model, term, tolerance)`` returns their sum, or an approximation at the rank of `model`.
        A solver that selects its rank may instead drop terms up to a root mean square of `tolerance`.
    find_leading_term : callable or None
        Returns the dominant rank-one term of a model. None if the sum is not limited in rank.
    ndim : int or None
        The required number of axes, if any.
    result_type : type
        If the restored model is not of this class, it violates a constraint, and the reduction is abandoned.
    min_ratio, retained_ratio : float
        An offset above the first multiple of the spread is reduced to the second multiple.
    """

    model_type: type
    add_term: Callable[[Any, RankOneTerm, float], Any]
    find_leading_term: Callable[[Any], RankOneTerm] | None = None
    ndim: int | None = None
    result_type: type = object
    min_ratio: float = _OFFSET_MIN_RATIO
    retained_ratio: float = _OFFSET_RETAINED_RATIO


class _DominantOffset(NamedTuple):
    """An offset, its root mean square, and the root mean square of the rest of the data, in scaled units."""

    term: RankOneTerm
    magnitude: float
    spread: float


def reduce_offset[Solver: Callable[..., Any]](
    operations: OffsetOperations,
    *,
    disabled_by: Collection[str] = ("plain",),
    reduced_solver: Callable[..., Any] | None = None,
) -> Callable[[Solver], Solver]:
    """Return a decorator that applies offset reduction to a solver, unless a keyword in `disabled_by` is set.

    The solver's other arguments are unchanged, since the reduced data has the same units. If there is a
    `reduced_solver`, it runs on the reduced data instead of the solver, with the same arguments.
    """

    def decorate_solver(solver: Any) -> Any:
        @wraps(solver)
        def run_solver(data: ObservedLike, *arguments: Any, **options: Any) -> Any:
            def solve(data: ObservedLike, /, **options: Any) -> Any:
                return (reduced_solver or solver)(data, *arguments, **options)

            if has_any_option(options, disabled_by):
                return solver(data, *arguments, **options)
            observed = observe(data, ndim=operations.ndim)
            offset = _find_dominant_offset(observed, operations.min_ratio)
            result = None
            if offset is not None:
                with limit_blas_threads():
                    result = _solve_with_reduced_offset(solve, observed, offset, operations, options)
            return solver(observed, *arguments, **options) if result is None else result

        return run_solver

    return decorate_solver


def _compute_rms(values: Array) -> float:
    """Return the root mean square of `values`."""
    return sqrt(np.mean(np.abs(values) ** 2, dtype=float))


def _evaluate_term(term: RankOneTerm, observed: Observed) -> Array:
    """Return `term` at the observed entries."""
    return reduce(np.multiply, (vector[index] for vector, index in zip(term, observed.indices, strict=True)))


def _scale_term(term: RankOneTerm, factor: float) -> RankOneTerm:
    """Return `term` multiplied by `factor`."""
    return (factor * term[0], *term[1:])


def _find_dominant_offset(observed: Observed, min_ratio: float) -> _DominantOffset | None:
    """Return the overall mean, or the means of the slices along one axis, if that dominates the data."""
    if not _may_have_offset(observed, min_ratio):
        return None
    values = observed.values.astype(np.result_type(observed.values, float))
    ones = [np.ones(length) for length in observed.shape]
    mean = values.mean()
    deviations = values - mean
    term = _scale_term(tuple(ones), mean)
    spread = _compute_rms(deviations)
    max_slice_spread = spread / _OFFSET_MIN_SLICE_GAIN
    for axis, index in enumerate(observed.indices):
        length = observed.shape[axis]
        if observed.is_complex or observed.size < _OFFSET_MIN_SLICE_SIZE * length:
            continue
        means = np.bincount(index, deviations, length) / np.bincount(index, minlength=length).clip(1)
        slice_spread = _compute_rms(deviations - means[index])
        if ROUNDING_RESIDUAL < slice_spread < max_slice_spread:
            term = (*ones[:axis], mean + means, *ones[axis + 1 :])
            spread = slice_spread
            max_slice_spread = slice_spread
    magnitude = observed.root_mean_square
    if spread <= ROUNDING_RESIDUAL or magnitude < min_ratio * spread:
        return None
    return _DominantOffset(term, magnitude, spread)


def _may_have_offset(observed: Observed, min_ratio: float) -> bool:
    """Return False if a sample shows that, along every axis, the entries of a slice are far from constant."""
    entries = np.arange(min(observed.size, _OFFSET_SAMPLE_SIZE))
    values = observed.values[entries]
    max_difference = _OFFSET_SAMPLE_MARGIN / min_ratio * observed.norm / sqrt(observed.size)
    rows = observed.indptr.searchsorted(entries, side="right")
    for index in (rows, *(index[entries] for index in observed.trailing_indices)):
        # Compare each entry with one entry of its slice.
        references = np.empty(index.max() + 1, values.dtype)
        references[index] = values
        is_repeated = np.bincount(index)[index] > 1
        if not is_repeated.any() or _compute_rms((values - references[index])[is_repeated]) < max_difference:
            return True
    return False


class _ReducedProblem:
    """The data minus most of the offset `term`, and the conversion of models to and from that data."""

    def __init__(
        self,
        observed: Observed,
        offset: _DominantOffset,
        term: RankOneTerm,
        operations: OffsetOperations,
        history: Array,
    ) -> None:
        self._observed = observed
        self._spread = offset.spread
        self._add_term = operations.add_term
        self._history = history  # Of the earlier runs.
        removed_term = _scale_term(term, 1 - operations.retained_ratio * offset.spread / offset.magnitude)
        self._removed_term = _scale_term(removed_term, observed.scale)
        self.values = observed.values - _evaluate_term(removed_term, observed)
        self.reduced = replace_scaled_values(observed, self.values.copy())

    def reduce_model(self, model: Any) -> Any:
        """Return `model` minus the removed term."""
        return self._add_term(model, _scale_term(self._removed_term, -1), 0.0)

    def restore_result(self, result: Completion[Any]) -> Completion[Any]:
        """Return the `result` of the reduced problem as one of the original problem."""
        observed = self._observed
        factor = self.reduced.norm * (self.reduced.scale / observed.scale) / observed.norm
        history = extend_history(self._history, result.history, factor)
        rmse = history.residual[-1] * observed.root_mean_square
        tolerance = max(_OFFSET_MAX_LOSS_FRACTION * rmse, _OFFSET_NEGLIGIBLE_TERM_FRACTION * self._spread)
        model = self._add_term(result.model, self._removed_term, tolerance * observed.scale)
        return Completion(model, result.converged, history, observed)


def _compute_scaled_residuals(model: Any, values: Array, observed: Observed) -> Array:
    """Return `values` minus `model` at the observed entries, in the scaled units of `observed`."""
    return values - model.predict(*observed.indices) / observed.scale


def _solve_with_reduced_offset(
    solve: Callable[..., Completion[Any]],
    observed: Observed,
    offset: _DominantOffset,
    operations: OffsetOperations,
    options: Mapping[str, Any],
) -> Completion[Any] | None:
    """Return the result of `solve` with `offset` reduced, or None if the reduction changes the solution."""
    options = dict(options)
    start = get_start_model(options, operations.model_type, observed)
    if start is not None:
        start_error = _compute_rms(_compute_scaled_residuals(start, observed.values, observed))
        if not start_error < _OFFSET_MIN_RATIO * offset.spread:
            return None  # The start lacks the offset, or is not finite.
    max_iter = options.get("max_iter")
    history = np.empty(0, HISTORY_DTYPE)
    term = offset.term
    for _ in range(_OFFSET_MAX_RUN_COUNT):
        problem = _ReducedProblem(observed, offset, term, operations, history)
        if start is not None:
            options["start"] = problem.reduce_model(start)
        with capture_warnings() as warnings:
            reduced_result = solve_transformed(solve, problem.reduced, options, problem.restore_result)
        reduced_residuals = _compute_scaled_residuals(reduced_result.model, problem.values, observed)
        rmse = _compute_rms(reduced_residuals)
        if reduced_result.converged and rmse > _OFFSET_RETAINED_RATIO * offset.spread / 2:
            return None  # A penalty has removed the retained offset, and would remove more of the whole one.

        result = problem.restore_result(reduced_result)
        if not isinstance(result.model, operations.result_type):
            return None
        residuals = _compute_scaled_residuals(result.model, observed.values, observed)
        loss = _compute_rms(residuals - reduced_residuals) - ROUNDING_RESIDUAL
        if operations.find_leading_term is None or not result.converged:
            break
        if loss <= _OFFSET_MAX_LOSS_FRACTION * rmse or result.n_iter == max_iter:
            break
        start = result.model
        history = np.asarray(result.history)
        term = _scale_term(operations.find_leading_term(start), 1 / observed.scale)
        if max_iter is not None:
            options["max_iter"] = max_iter - result.n_iter

    if result.converged and loss > max(rmse, _OFFSET_FAILURE_FRACTION * offset.spread):
        reason = f"restoring the offset changed the fit by {loss * observed.scale:.2g}"
        warnings.append(ConvergenceWarning(f"{reason}. Increase the rank, or center the data.", reason))
        result = replace(result, converged=False)
    for warning in warnings:
        emit_warning(warning)
    return result

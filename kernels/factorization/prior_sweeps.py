"""Sweeps of alternating least squares under the priors of `PriorEstimator`, which follow the fit."""

from collections.abc import Iterator
from math import sqrt

import numpy as np
from numpy.typing import DTypeLike

from kernels.data.compressed_rows import CSRMatrix, build_csr_and_csc
from kernels.data.observed import Observed
from kernels.factorization.als_sweeps import FLOAT32_MIN_STEP, compute_weighted_norm
from kernels.factorization.balancing import balance_factors, compute_gram_root, equalize_column_norms
from kernels.factorization.factor_prior import PriorEstimator, RowPenalty
from kernels.factorization.relaxation import AdaptiveRelaxation, predict_block_coupling
from kernels.factorization.row_least_squares import NONNEGATIVE_FLOOR, RowProblem, refit_rows
from kernels.factorization.stagnation import StagnationDetector
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.linalg.tall_matrices import compute_tall_gram
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.runtime.simd import pad_columns
from kernels.solver.steps import Step

# The upper limit of the relaxation factor. Above it, the factors and the priors can oscillate. Empirical.
_PRIOR_MAX_RELAXATION = 1.4

# The priors are fixed after a step below this multiple of the residual. A prior variance whose limit is zero
# converges slowly, and its remaining change hardly affects the error. Empirical.
_PRIOR_FIXING_STEP_RATIO = 5e-3

# Sweeps use float64 below this relative residual, where float32 rounding disturbs the noise estimate.
# Empirical.
_PRIOR_FLOAT32_MIN_RESIDUAL = 1e-4


class _PenalizedRows:
    """The regressions of all rows of a factor, each extended by `rank` entries that represent a penalty.

    With ``matrix = R @ R.T``, a `RowPenalty` is ‖R⁻¹ linear - Rᵀ x‖² plus a constant. That is the squared
    residual of `rank` entries whose rows in the fixed factor are Rᵀ, so the row kernels apply unchanged.
    """

    def __init__(self, rows: CSRMatrix, column_count: int, rank: int, dtype: DTypeLike) -> None:
        indptr = rows.indptr + rank * np.arange(rows.indptr.size, dtype=rows.indptr.dtype)
        self._penalty_offsets = indptr[1:, None] + np.arange(-rank, 0)
        is_observed = np.ones(indptr[-1], bool)
        is_observed[self._penalty_offsets] = False

        def extend_entries(entries: Array, penalty_entries: Array | float, entry_dtype: DTypeLike) -> Array:
            extended = np.empty(is_observed.size, entry_dtype)
            extended[is_observed] = entries
            extended[self._penalty_offsets] = penalty_entries
            return extended

        self._rows = CSRMatrix(
            indptr,
            extend_entries(rows.cols, column_count + np.arange(rank), rows.cols.dtype),
            extend_entries(rows.values, 0.0, dtype),
            None if rows.weights is None else extend_entries(rows.weights, 1.0, rows.weights.dtype),
        )

    def refit_factor(
        self, factor: Array, fixed_factor: Array, penalty: RowPenalty, relaxation: float, nonnegative: bool
    ) -> Array:
        """Return `factor` after a step of each row toward its penalized least-squares solution."""
        rank = factor.shape[1]
        dtype = self._rows.values.dtype
        root = compute_gram_root(penalty.matrix)
        self._rows.values[self._penalty_offsets] = np.linalg.solve(root, penalty.linear)
        padded = pad_columns(factor, HALF_LANES, dtype)
        design = pad_columns(np.vstack([fixed_factor, root.T]), HALF_LANES, dtype)
        # The diagonal of an average row's Gram matrix, per entry, which preconditions conjugate gradients.
        mean_count = self._rows.cols.size / len(factor)
        mean_squares = np.zeros(padded.shape[1])
        mean_squares[:rank] = np.einsum("ik,ik->k", fixed_factor, fixed_factor) / len(fixed_factor)
        mean_squares[:rank] += penalty.matrix.diagonal() / mean_count
        problem = RowProblem(rank, np.zeros(padded.shape[1], dtype), relaxation, nonnegative)
        refit_rows(self._rows, padded, design, problem, column_mean_squares=mean_squares)
        refitted = padded[:, :rank].astype(float)
        return refitted.clip(NONNEGATIVE_FLOOR) if nonnegative else refitted


def iterate_prior_sweeps(
    observed: Observed, start: LowRank, weights: Array | None = None, nonnegative: bool = False
) -> Iterator[Step[LowRank]]:
    """Yield the estimate after each sweep from `start`, with the priors estimated again before each sweep.

    Once the steps are small or the residual stagnates, the priors are fixed. Each sweep then decreases one
    objective, so the sweeps converge even where the estimates of the priors would cycle.
    """
    norm = compute_weighted_norm(observed, weights)
    model = balance_model(start, nonnegative)
    estimator = PriorEstimator(observed, model.rank, weights)
    squared_residual = estimator.initialize_priors(model)
    relaxation = AdaptiveRelaxation()
    relaxation.restart(predict_block_coupling(observed, model.rank))
    stagnation = StagnationDetector()
    has_fixed_priors = False
    residual = sqrt(squared_residual) / norm
    dtype: DTypeLike | None = None
    while True:
        needs_float64 = residual < _PRIOR_FLOAT32_MIN_RESIDUAL or relaxation.last_change < FLOAT32_MIN_STEP
        if dtype is None or (needs_float64 and dtype == np.float32):
            dtype = np.float64 if needs_float64 else np.float32
            rows, columns = _build_penalized_rows(observed, weights, model.rank, dtype)
        left_penalty, right_penalty = estimator.compute_penalties()
        relaxation_factor = min(relaxation.factor, _PRIOR_MAX_RELAXATION)
        left = rows.refit_factor(model.left, model.right, left_penalty, relaxation_factor, nonnegative)
        right = columns.refit_factor(model.right, left, right_penalty, relaxation_factor, nonnegative)

        previous = model
        model = LowRank(left, right)
        squared_residual = estimator.compute_squared_residual(model)
        residual = sqrt(squared_residual) / norm
        change = _compute_product_distance(model, previous) * sqrt(observed.density) / norm
        stationarity = (change / residual) ** 2 if residual != 0 else 0.0
        yield Step(model, residual=residual, change=change, stopping_measure=min(2 * residual, stationarity))

        relaxation.record_sweep(change)
        # A small step that exceeds the previous one comes from a term that grows from a negligible size.
        has_small_step = change < _PRIOR_FIXING_STEP_RATIO * residual and 0 < relaxation.rate < 1
        has_fixed_priors = has_fixed_priors or has_small_step or stagnation.record_residual(residual)
        if not has_fixed_priors:
            model = balance_model(model, nonnegative)
            estimator.update_priors(model, squared_residual)


def balance_model(model: LowRank, nonnegative: bool) -> LowRank:
    """Return `model` with balanced factors, in which no column is zero. Non-negative factors stay so."""
    left = model.left.astype(float, order="C")
    right = model.right.astype(float, order="C")
    if nonnegative:
        np.maximum(left, NONNEGATIVE_FLOOR, out=left)
        np.maximum(right, NONNEGATIVE_FLOOR, out=right)
        equalize_column_norms(left, right, model.rank)
    else:
        balance_factors(left, right, model.rank)
    return LowRank(left, right)


def _build_penalized_rows(
    observed: Observed, weights: Array | None, rank: int, dtype: DTypeLike
) -> tuple[_PenalizedRows, _PenalizedRows]:
    """Return the regressions of the rows of U and of V."""
    row_count, column_count = observed.shape
    csr, csc = build_csr_and_csc(observed, weights, dtype)
    return _PenalizedRows(csr, column_count, rank, dtype), _PenalizedRows(csc, row_count, rank, dtype)


def _compute_product_distance(model: LowRank, previous: LowRank) -> float:
    """Return the Frobenius norm of ``model - previous``, as that of ΔU Vᵀ + U ΔVᵀ to avoid cancellation."""
    left_gram = compute_tall_gram(np.hstack([model.left - previous.left, previous.left]))
    right_gram = compute_tall_gram(np.hstack([model.right, model.right - previous.right]))
    return sqrt(abs(np.vdot(left_gram, right_gram)))

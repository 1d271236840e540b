"""One sweep of alternating least squares (ALS), on factors that are stored as the row kernels need them."""

from math import sqrt

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike

from kernels.data.compressed_rows import CSRMatrix, build_csr_and_csc
from kernels.data.observed import Observed
from kernels.factorization.balancing import balance_factors, equalize_column_norms
from kernels.factorization.gram_cache import GramCache
from kernels.factorization.outlier_resets import find_outlier_rows
from kernels.factorization.relaxation import AdaptiveRelaxation, predict_block_coupling
from kernels.factorization.row_least_squares import (
    MAX_ROW_RIDGE,
    NONNEGATIVE_FLOOR,
    ROW_SQUARED_RESIDUAL,
    ROW_SQUARED_STEP,
    RowProblem,
    refit_rows,
)
from kernels.factorization.spectral_initialization import compute_spectral_factors
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.runtime.simd import pad_columns

# Below this relative step size, sweeps switch to float64. It is about 4 times the float32 machine epsilon.
FLOAT32_MIN_STEP = 5e-7

# With reused Gram matrices, the computed residual is uncertain by this fraction of the step. Empirical.
_ALS_REUSE_RESIDUAL_ERROR = 0.03

# The relative error of a spectral initialization is taken as ``base + slope * √coupling``. Empirical.
_ALS_INITIAL_ERROR_BASE = 0.05
_ALS_INITIAL_ERROR_SLOPE = 2


def compute_weighted_norm(observed: Observed, weights: Array | None) -> float:
    """Return the weighted norm of the entries of `observed`, or 1 if that is zero."""
    if weights is None:
        return observed.norm
    weighted_norm = sqrt(np.vdot(weights, observed.values**2))
    return weighted_norm if weighted_norm != 0 else 1.0


def summarize_sweep(u_statistics: Array, v_statistics: Array, norm: float) -> tuple[float, float]:
    """Return the norms of a sweep's residual and step relative to `norm`, from those of `refit_rows`."""
    squared_step = u_statistics[:, ROW_SQUARED_STEP].sum() + v_statistics[:, ROW_SQUARED_STEP].sum()
    squared_residual = v_statistics[:, ROW_SQUARED_RESIDUAL].sum()
    return sqrt(abs(squared_residual)) / norm, sqrt(abs(squared_step)) / norm


class ALSState:
    """The factors U and V, and the observed entries that they are fitted to.

    Call `reset_factors` before the first sweep. Sweeps run in float32 until their steps are too small for it.

    Parameters
    ----------
    observed : Observed
        The entries of a real matrix.
    weights : numpy.ndarray, optional
        The weight of each entry, with a mean of 1.
    nonnegative : bool, default False
        Whether both factors are constrained to be non-negative.

    Attributes
    ----------
    norm : float
        The weighted norm of the entries, or 1 if that is zero. Residuals and steps are relative to it.
    """

    def __init__(self, observed: Observed, weights: Array | None = None, nonnegative: bool = False) -> None:
        self._observed = observed
        self._weights = weights
        self._nonnegative = nonnegative
        self._dtype: DTypeLike = np.float32
        self._csr, self._csc = build_csr_and_csc(observed, weights, self._dtype)
        self._relaxation = AdaptiveRelaxation()
        self.norm = compute_weighted_norm(observed, weights)

    @property
    def initial_error_estimate(self) -> float:
        """An overestimate of the relative error of a spectral initialization."""
        error = _ALS_INITIAL_ERROR_SLOPE * sqrt(self._relaxation.min_coupling) + _ALS_INITIAL_ERROR_BASE
        return min(error, 1)

    def compute_spectral_init(self, rank: int, rng: Generator) -> LowRank:
        """Return a starting point of the given `rank`; see `compute_spectral_factors`."""
        return compute_spectral_factors(self._csr, self._csc, rank, rng)

    def reset_factors(self, start: LowRank) -> None:
        """Make the next sweep start from a copy of `start`."""
        self._load_factors(start)
        self._relaxation.restart(predict_block_coupling(self._observed, start.rank))

    def get_model(self) -> LowRank:
        """Return a float64 copy of the factors."""
        return LowRank(self._u[:, : self._rank].astype(float), self._v[:, : self._rank].astype(float))

    def compute_term_norms(self) -> Array:
        """Return the Frobenius norm of each rank-one term of U Vᵀ."""
        u_squared_norms = np.einsum("ij,ij->j", self._u, self._u)[: self._rank].astype(float)
        v_squared_norms = np.einsum("ij,ij->j", self._v, self._v)[: self._rank].astype(float)
        return np.sqrt(u_squared_norms * v_squared_norms)

    def run_sweep(self, ridge: float | Array) -> tuple[float, float]:
        """Refit U and then V, with one `ridge` penalty or one for each rank-one term.

        Return the norms of the residual and of the step, both relative to `norm`.
        """
        if self._relaxation.last_change < FLOAT32_MIN_STEP and self._dtype == np.float32:
            self._switch_to_float64()
        padded_ridges = np.zeros(self._u.shape[1], self._dtype)
        padded_ridges[: self._rank] = np.minimum(ridge, MAX_ROW_RIDGE)
        problem = RowProblem(self._rank, padded_ridges, self._relaxation.factor, self._nonnegative)
        reuses_grams = self._gram_cache.is_valid
        u_grams, v_grams = self._gram_cache.matrices

        u_statistics = self._run_half_sweep(self._csr, self._u, self._v, problem, u_grams)
        v_statistics = self._run_half_sweep(self._csc, self._v, self._u, problem, v_grams)

        residual, change = summarize_sweep(u_statistics, v_statistics, self.norm)
        self._column_squared_residuals = v_statistics[:, ROW_SQUARED_RESIDUAL]
        if reuses_grams:
            residual = max(residual, _ALS_REUSE_RESIDUAL_ERROR * change)
        self._prepare_next_sweep(change)
        return residual, change

    def reset_outlier_rows(self) -> bool:
        """Zero the rows of V whose entries dominate the last residual, and return whether there were any."""
        is_outlier = find_outlier_rows(self._column_squared_residuals, np.diff(self._csc.indptr))
        if not is_outlier.any():
            return False
        self._v[is_outlier] = 0
        self._gram_cache.invalidate()
        return True

    def _run_half_sweep(
        self, rows: CSRMatrix, factor: Array, fixed_factor: Array, problem: RowProblem, grams: Array
    ) -> Array:
        """Refit `factor` in place, and return the row statistics of `refit_rows`."""
        row_statistics = refit_rows(
            rows, factor, fixed_factor, problem, cached_grams=grams, reuse_grams=self._gram_cache.is_valid
        )
        if self._nonnegative:
            np.maximum(factor[:, : self._rank], NONNEGATIVE_FLOOR, out=factor[:, : self._rank])
        return row_statistics

    def _prepare_next_sweep(self, change: float) -> None:
        """Update the relaxation factor and the Gram cache after a step of size `change`."""
        self._relaxation.record_sweep(change)
        min_term_norm = self.compute_term_norms().min() * sqrt(self._observed.density) / self.norm
        factors = (self._u, self._v)
        has_expired = self._gram_cache.record_sweep(change, min_term_norm, self._relaxation.rate, factors)
        if not has_expired:
            return  # Balancing would change the basis in which the cached matrices are expressed.
        if self._nonnegative:
            equalize_column_norms(self._u, self._v, self._rank)
        else:
            balance_factors(self._u, self._v, self._rank)

    def _load_factors(self, model: LowRank) -> None:
        """Copy the factors of `model` to padded arrays of the working dtype, and allocate a Gram cache."""
        self._rank = model.rank
        self._u = pad_columns(model.left, HALF_LANES, self._dtype)
        self._v = pad_columns(model.right, HALF_LANES, self._dtype)
        self._gram_cache = GramCache(
            self._observed, model.rank, self._dtype, is_enabled=not self._nonnegative
        )

    def _switch_to_float64(self) -> None:
        self._dtype = np.float64
        self._load_factors(self.get_model())
        if self._observed.values.dtype == np.float64:
            self._csr, self._csc = build_csr_and_csc(self._observed, self._weights, float)

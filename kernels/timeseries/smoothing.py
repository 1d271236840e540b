"""The conditional mean of a Gaussian Markov process."""

import numpy as np
from scipy.linalg.lapack import dpttrf, dpttrs

from kernels.gaussian.conditional_mean import minimize_over_missing
from kernels.runtime.array_types import Array

# Iteration limit of the conjugate gradient method. Empirical.
_SMOOTHING_MAX_ITERATIONS = 150
# Relative increase of the preconditioner's diagonal, which keeps it positive definite for a column with no
# observed value. Empirical.
_SMOOTHING_DIAGONAL_JITTER = 1e-9


def solve_conditional_mean(
    series: Array, missing_mask: Array, level_precision: Array, step_precision: Array, step_weights: Array
) -> Array:
    """Minimize Σ xᵀ L x + Σ w Δxᵀ S Δx over the entries in `missing_mask`, starting from `series`.

    x is a row of `series` and Δx the difference of two consecutive rows. L is `level_precision`, S is
    `step_precision`, and `step_weights` has one w for each difference. The conjugate gradient method is
    preconditioned by the same problem for each column separately, which is tridiagonal.
    """
    cols, rows = missing_mask.T.nonzero()
    if not rows.size:
        return series

    def apply_precision(values: Array) -> Array:
        step_terms = (np.diff(values, axis=0) * step_weights[:, None]) @ step_precision
        product = values @ level_precision if level_precision.any() else 0 * values
        product[1:] += step_terms
        product[:-1] -= step_terms
        return product

    padded_weights = np.r_[0, step_weights, 0]
    previous_weights = padded_weights[rows]
    next_weights = padded_weights[rows + 1]
    step_diagonal = step_precision.diagonal()[cols]
    coupling = (1 + _SMOOTHING_DIAGONAL_JITTER) * step_diagonal * (previous_weights + next_weights)
    diagonal = level_precision.diagonal()[cols] + coupling
    is_adjacent = (np.diff(rows) == 1) & (np.diff(cols) == 0)
    off_diagonal = np.where(is_adjacent, -(step_diagonal * next_weights)[:-1], -0.0)
    # SciPy's wrapper raises an error for a system of size 1, so one decoupled unknown is appended.
    factors = dpttrf(np.r_[diagonal, 1], np.r_[off_diagonal, 0])[:2]

    def apply_preconditioner(residuals: Array) -> Array:
        solution, _ = dpttrs(*factors, np.r_[residuals, 0])
        return solution[:-1]

    missing_indices = rows * series.shape[1] + cols
    return minimize_over_missing(
        series, missing_indices, apply_precision, _SMOOTHING_MAX_ITERATIONS, apply_preconditioner
    )

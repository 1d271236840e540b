"""The conditional mean of missing entries under a zero-mean Gaussian with a matrix-free precision."""

from collections.abc import Callable

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from kernels.runtime.array_types import Array

# The relative residual at which conjugate gradients stop. Empirical.
_CONDITIONAL_MEAN_RTOL = 1e-3


def minimize_over_missing(
    values: Array,
    missing_indices: Array,
    apply_precision: Callable[[Array], Array],
    max_iter: int,
    apply_preconditioner: Callable[[Array], Array] | None = None,
) -> Array:
    """Minimize ``x · apply_precision(x)`` over the missing entries of x, by conjugate gradients.

    Parameters
    ----------
    values : ndarray
        The known entries of x, and the initial estimates of the missing entries. It is not modified.
    missing_indices : ndarray of int
        The flat indices of the missing entries.
    apply_precision : callable
        Multiplies an array with the shape of `values` by the precision matrix.
    max_iter : int
        The maximum number of iterations.
    apply_preconditioner : callable, optional
        Multiplies a vector by an approximate inverse of the missing entries' block of the precision matrix.

    Returns
    -------
    ndarray
        The minimizer.
    """
    solution = values.copy()
    scattered = np.zeros(values.shape, values.dtype)

    def apply_missing_block(vector: Array) -> Array:
        scattered.ravel()[missing_indices] = vector
        return apply_precision(scattered).ravel()[missing_indices]

    shape = (missing_indices.size, missing_indices.size)
    operator = LinearOperator(shape, apply_missing_block, dtype=values.dtype)
    preconditioner = None
    if apply_preconditioner is not None:
        preconditioner = LinearOperator(shape, apply_preconditioner, dtype=values.dtype)
    negative_gradient = -apply_precision(solution).ravel()[missing_indices]
    step, _ = cg(operator, negative_gradient, M=preconditioner, rtol=_CONDITIONAL_MEAN_RTOL, maxiter=max_iter)
    solution.ravel()[missing_indices] += step
    return solution

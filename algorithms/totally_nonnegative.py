"""Completion to a matrix whose minors are all non-negative: this project's own method."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.random import Generator
from scipy.optimize import least_squares

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.solver.dense_model import Dense
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion
from kernels.solver.steps import Step

# All of these constants are empirical.
_TN_MAX_MATRIX_SIZE = 144
_TN_DEFAULT_TOL = 1e-7
_TN_DEFAULT_MAX_ITER = 60
_TN_STEPS_PER_ITERATION = 30  # Trust-region steps.
_TN_LEAST_SQUARES_TOL = 1e-15  # Small enough that SciPy stops early only at rounding error.
_TN_PROXIMAL_WEIGHT = 1e-9  # Far below the default tolerance.
_TN_MIN_RESIDUAL_SCALE = 1e-9  # Floor of the values by which the residuals are divided.
_TN_RESTART_COST_RATIO = 0.5  # The fit restarts unless an iteration reduces the cost by this factor.
_TN_INIT_PARAMETER_RANGE = (0.5, 1.5)  # Each initial parameter is uniform in this range,
_TN_INIT_SCALE_RANGE = (0.1, 0.7)  # times one common factor from this range.


def totally_nonnegative(data: ObservedLike, **options: Unpack[SolverOptions]) -> Completion[Dense]:
    r"""Complete a small matrix so that none of its minors is negative.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Non-negative matrix with ``m * n <= 144``. NaN marks a missing entry; see `observe` for the other
        input formats.
    **options
        ``tol`` (default 1e-7), ``max_iter`` (default 60), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. ``tol`` bounds the relative residual of each entry. An iteration
        is 30 trust-region steps. ``start`` is not used.

    Returns
    -------
    Completion
        Its ``model`` is a `Dense` that is always totally non-negative. ``converged`` indicates whether it
        also matches the observed entries.

    Raises
    ------
    ValueError
        If the matrix is too large, or an observed entry is negative.

    Warns
    -----
    ConvergenceWarning
        If no completion is found in ``max_iter`` iterations. This does not prove that none exists.

    Notes
    -----
    Products of non-negative bidiagonal factors are totally non-negative, and are dense among such matrices
    (Whitney, 1952). Their :math:`mn` parameters are fitted by bounded least squares, with a random restart
    whenever that stalls. The completion is generally not unique. ``rankfill export totally_nonnegative``
    writes this method as one standalone file.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> filled = rankfill.totally_nonnegative([[1, np.nan], [3, 4]]).filled()
    >>> bool(np.linalg.det(filled) > -1e-5 and filled[0, 1] >= 0)
    True
    """
    observed = observe_real(data, ndim=2)
    if observed.shape[0] * observed.shape[1] > _TN_MAX_MATRIX_SIZE:
        raise ValueError(f"data may have at most {_TN_MAX_MATRIX_SIZE} entries, got shape {observed.shape}.")
    if observed.values.min() < 0:
        location = observed.describe_entry(int(observed.values.argmin()))
        raise ValueError(
            f"data must be non-negative, since each entry is a minor, but {location} is negative."
        )
    return iterate(
        _iterate_bidiagonal_fit,
        observed,
        solver_name="totally_nonnegative",
        default_tol=_TN_DEFAULT_TOL,
        default_max_iter=_TN_DEFAULT_MAX_ITER,
        **options,
    )


class _BidiagonalIterate(Dense):
    """An iterate that is exempt from the driver's divergence test. It becomes a `Dense` when it is scaled.

    The minors can force a missing entry far beyond the data: it is at least 600 in ``[[0.01, 2], [3, nan]]``.
    """

    def apply_scale(self, factor: float) -> Any:
        return Dense(self.values).apply_scale(factor)

    def compute_magnitude(self) -> float:
        return 0.0


class _BidiagonalProduct(NamedTuple):
    """A matrix whose derivative in parameter k is ``outer(derivative_left[k], derivative_right[k])``."""

    matrix: Array
    derivative_left: Array
    derivative_right: Array


def _multiply_bidiagonal_factors(size: int, rank: int, parameters: Array) -> _BidiagonalProduct:
    """Return the first `rank` columns of the product of the factors I + t eᵢ eᵢ₋₁ᵀ, for t in `parameters`."""
    rows = [row for column in range(rank) for row in range(size - 1, column, -1)]
    prefix_product = np.eye(size)
    derivative_left = np.empty((len(rows), size))
    for k, row in enumerate(rows):
        derivative_left[k] = prefix_product[:, row]
        prefix_product[:, row - 1] += parameters[k] * prefix_product[:, row]
    suffix_product = np.eye(size, rank)
    derivative_right = np.empty((len(rows), rank))
    for k in reversed(range(len(rows))):
        derivative_right[k] = suffix_product[rows[k] - 1]
        suffix_product[rows[k]] += parameters[k] * derivative_right[k]
    return _BidiagonalProduct(suffix_product, derivative_left, derivative_right)


def _compute_product_and_jacobian(parameters: Array, observed: Observed) -> tuple[Array, Array]:
    """Return L D Uᵀ and the Jacobian of its observed entries. `parameters` has those of D, L and U."""
    row_count, column_count = observed.shape
    rank = min(observed.shape)
    rows, cols = observed.indices
    left_count = rank * row_count - rank * (rank + 1) // 2
    diagonal, left_parameters, right_parameters = np.split(parameters, [rank, rank + left_count])
    left = _multiply_bidiagonal_factors(row_count, rank, left_parameters)
    right = _multiply_bidiagonal_factors(column_count, rank, right_parameters)
    jacobian_blocks = [
        (left.matrix[rows] * right.matrix[cols]).T,
        left.derivative_left[:, rows] * (left.derivative_right * diagonal @ right.matrix.T)[:, cols],
        right.derivative_left[:, cols] * (right.derivative_right * diagonal @ left.matrix.T)[:, rows],
    ]
    return left.matrix * diagonal @ right.matrix.T, np.vstack(jacobian_blocks).T


def _draw_bidiagonal_parameters(observed: Observed, scales: Array, rng: Generator) -> Array:
    """Return random parameters whose product has about the magnitudes `scales` at the observed entries."""
    parameters = rng.uniform(*_TN_INIT_PARAMETER_RANGE, observed.shape[0] * observed.shape[1])
    parameters *= rng.uniform(*_TN_INIT_SCALE_RANGE)
    product, _ = _compute_product_and_jacobian(parameters, observed)
    parameters[: min(observed.shape)] *= np.median(scales / product[observed.indices])
    return parameters


def _iterate_bidiagonal_fit(observed: Observed, start: Dense | None, rng: Generator) -> Iterator[Step[Dense]]:
    """Yield the best fit so far after each batch of trust-region steps."""
    values = observed.values.astype(float)
    if not values.any():
        yield Step(Dense(np.zeros(observed.shape)), residual=0.0, change=0.0, is_finished=True)
    scales = np.maximum(values, max(values[values > 0].min(), _TN_MIN_RESIDUAL_SCALE))

    # A negligible proximal term gives the Jacobian full rank. Without it, SciPy extends every step to the
    # boundary of the trust region, along directions that only inflate the missing entries.
    def compute_relative_residuals(parameters: Array, center: Array) -> Array:
        product, _ = _compute_product_and_jacobian(parameters, observed)
        return np.r_[
            (product[observed.indices] - values) / scales, _TN_PROXIMAL_WEIGHT * (parameters - center)
        ]

    def compute_relative_jacobian(parameters: Array, center: Array) -> Array:
        _, jacobian = _compute_product_and_jacobian(parameters, observed)
        return np.vstack([jacobian / scales[:, None], _TN_PROXIMAL_WEIGHT * np.eye(center.size)])

    best_step = None
    best_error = np.inf
    while True:
        parameters = _draw_bidiagonal_parameters(observed, scales, rng)
        previous_cost = np.inf
        while True:
            fit = least_squares(
                compute_relative_residuals,
                parameters,
                jac=compute_relative_jacobian,
                args=(parameters,),
                bounds=(0, np.inf),
                x_scale="jac",
                max_nfev=_TN_STEPS_PER_ITERATION,
                ftol=_TN_LEAST_SQUARES_TOL,
                xtol=_TN_LEAST_SQUARES_TOL,
                gtol=_TN_LEAST_SQUARES_TOL,
            )
            relative_residuals = fit.fun[: values.size]
            max_error = float(np.abs(relative_residuals).max())
            if best_step is None or max_error < best_error:
                product, _ = _compute_product_and_jacobian(fit.x, observed)
                best_error = max_error
                best_step = Step(
                    _BidiagonalIterate(product),
                    residual=float(np.linalg.norm(relative_residuals * scales)) / observed.norm,
                    change=float(np.linalg.norm(fit.x - parameters) / np.linalg.norm(parameters)),
                    stopping_measure=max_error,
                )
            yield best_step
            if fit.cost > _TN_RESTART_COST_RATIO * previous_cost:
                break
            parameters = fit.x
            previous_cost = fit.cost

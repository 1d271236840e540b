"""The positive definite completion of maximum determinant (Dempster, 1972; Grone et al., 1984)."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from math import sqrt
from typing import Any, Unpack

import numpy as np
from scipy.linalg import cho_factor, cho_solve, lstsq
from scipy.sparse.linalg import LinearOperator, cg

from kernels.data.conversion import ObservedLike
from kernels.runtime.array_types import Array
from kernels.semidefinite.chordal_regression import compute_regressions
from kernels.semidefinite.feasibility import PartialCorrelationMatrix
from kernels.semidefinite.model import Regressions
from kernels.solver.dense_model import Dense
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion
from kernels.solver.steps import Step

# All of these constants are empirical.
_MAX_DET_DEFAULT_MAX_ITER = 200
_MAX_DET_MAX_NONCHORDAL_SIZE = 3000  # Maximum variable count for Newton's method, which uses dense matrices.
_MAX_DET_MAX_DIRECT_SIZE = 1200  # A Newton system with more unknowns is solved by conjugate gradients.
_MAX_DET_CG_MAX_TOLERANCE = 0.1
_MAX_DET_CG_MAX_ITER = 300
_MAX_DET_MAX_BACKTRACKS = 60  # Maximum number of step sizes in the line search.
_MAX_DET_ARMIJO_FRACTION = 0.1  # The fraction of the predicted decrease that a step must achieve.
_MAX_DET_SMALL_DECREMENT = 0.01  # Below this squared Newton decrement, rounding can hide the decrease.
_CERTIFICATE_MAX_NEWTON_STEPS = 40  # For each subset of the variables.
_CERTIFICATE_FEASIBLE_RESIDUAL = 1e-7  # A subset whose residuals are below this value has a completion.
_CERTIFICATE_MAX_PRUNING_SIZE = 40  # Single variables are removed only from certificates up to this size.


def max_det(data: ObservedLike, **options: Unpack[SolverOptions]) -> Completion[Any]:
    r"""Complete a covariance or correlation matrix so that its determinant is maximal.

    The inverse of the result is 0 at the missing entries.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (n, n)
        Symmetric matrix :math:`A` with an observed diagonal. NaN marks a missing entry; see `observe` for the
        other input formats. Either triangle is sufficient.
    **options
        ``tol`` (default 1e-8), ``max_iter`` (default 200), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. ``tol`` bounds the largest residual of an observed correlation.
        ``start`` is not used.

    Returns
    -------
    Completion
        Its ``model`` is a `Regressions` if the pattern is chordal, and otherwise a `Dense`.

    Raises
    ------
    NoCompletionError
        If no semidefinite completion exists. It has the conflicting variables and a certificate.
    MemoryError
        If the pattern is not chordal and has more than 3000 variables.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``.

    Notes
    -----
    A chordal pattern, such as a band or overlapping blocks, has a closed-form solution [1]_. It is stored in
    factored form, in memory proportional to the pattern, and singular blocks are supported. Any other pattern
    is solved by Newton's method on the dual problem,

    .. math:: \min \langle K, A \rangle - \log \det K, \quad K \text{ zero at the missing entries}.

    ``rankfill export max_det`` writes this method as one standalone file.

    References
    ----------
    .. [1] R. Grone, C. Johnson, E. Sá, H. Wolkowicz, "Positive definite completions of partial Hermitian
       matrices", Linear Algebra Appl. 58, 1984.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = [[1, 0.5, np.nan], [0.5, 1, 0.8], [np.nan, 0.8, 1]]
    >>> round(float(rankfill.max_det(data).filled()[0, 2]), 3)
    0.4
    """
    problem = PartialCorrelationMatrix(data)
    variable_count = problem.observed.shape[0]
    if not problem.pattern.is_chordal and variable_count > _MAX_DET_MAX_NONCHORDAL_SIZE:
        raise MemoryError(
            f"A pattern that is not chordal may have at most {_MAX_DET_MAX_NONCHORDAL_SIZE} variables, got "
            f"{variable_count}. Add or remove entries to make it chordal, or use symmetric_low_rank."
        )
    method = _iterate_closed_form if problem.pattern.is_chordal else _iterate_dual_newton
    return iterate(
        lambda *_: method(problem),
        problem.observed,
        solver_name="max_det",
        default_max_iter=_MAX_DET_DEFAULT_MAX_ITER,
        **options,
    )


def _iterate_closed_form(problem: PartialCorrelationMatrix) -> Iterator[Step[Any]]:
    """Yield the solution for a chordal pattern."""
    pattern = problem.pattern
    coefficients, maybe_indefinite = compute_regressions(pattern)
    problem.check_cliques(maybe_indefinite)
    model = Regressions(
        problem.deviations, pattern.order, pattern.indptr, pattern.cols, pattern.values, coefficients
    )
    yield Step(model, residual=0.0, change=1.0, is_finished=True)


def _iterate_dual_newton(problem: PartialCorrelationMatrix) -> Iterator[Step[Any]]:
    """Yield the Newton iterates. Raise `NoCompletionError` if one of them proves infeasibility."""
    observed = problem.observed
    correlations = np.full(observed.shape, np.nan)
    correlations[observed.indices] = problem.values
    previous_estimate = np.zeros(observed.shape)
    for precision, estimate in _generate_newton_iterates(correlations):
        if _is_infeasibility_certificate(precision, correlations, problem.eigenvalue_tolerance):
            variables, certificate = _minimize_certificate(
                precision, correlations, problem.eigenvalue_tolerance
            )
            raise problem.make_infeasibility_error(variables, certificate)
        model = Dense(estimate * np.outer(problem.deviations, problem.deviations))
        yield Step(
            model,
            residual=float(np.linalg.norm(model.values[observed.indices] - observed.values)) / observed.norm,
            change=float(np.linalg.norm(estimate - previous_estimate) / np.linalg.norm(estimate)),
            stopping_measure=float(np.nanmax(np.abs(estimate - correlations))),
        )
        previous_estimate = estimate


def _generate_newton_iterates(correlations: Array) -> Iterator[tuple[Array, Array]]:
    """Yield the precision matrix K and its inverse after each Newton step. NaN marks a missing entry."""
    is_observed = ~np.isnan(correlations)
    zero_filled = np.nan_to_num(correlations)
    size = len(correlations)
    precision = np.eye(size)
    estimate = precision
    cost = float(np.trace(zero_filled))
    while True:
        descent = np.where(is_observed, estimate - zero_filled, 0.0)
        direction = _compute_newton_direction(precision, estimate, descent, is_observed)
        decrement = np.vdot(direction, descent)
        step_size = 1.0
        for _ in range(_MAX_DET_MAX_BACKTRACKS):
            trial = precision + step_size * direction
            with suppress(np.linalg.LinAlgError):  # Raised if `trial` is not positive definite.
                factorization = cho_factor(trial, check_finite=False)
                trial_cost = np.vdot(trial, zero_filled) - 2 * np.log(factorization[0].diagonal()).sum()
                max_cost = cost - _MAX_DET_ARMIJO_FRACTION * step_size * decrement
                if trial_cost <= max_cost or 0 < decrement < _MAX_DET_SMALL_DECREMENT:
                    estimate = cho_solve(factorization, np.eye(size), check_finite=False)
                    precision = trial
                    cost = trial_cost
                    break
            step_size /= 2
        estimate = (estimate + estimate.T) / 2
        yield precision, estimate


def _compute_newton_direction(precision: Array, estimate: Array, descent: Array, is_observed: Array) -> Array:
    """Solve ``estimate @ D @ estimate = descent`` on the pattern, for a symmetric D that is 0 elsewhere."""
    rows, cols = np.nonzero(np.triu(is_observed))
    right_hand_side = descent[rows, cols]

    def to_symmetric_matrix(values: Array) -> Array:
        upper = np.zeros(estimate.shape)
        upper[rows, cols] = values
        return upper + upper.T

    if rows.size <= _MAX_DET_MAX_DIRECT_SIZE:
        hessian = (
            estimate[rows][:, rows] * estimate[cols][:, cols]
            + estimate[rows][:, cols] * estimate[cols][:, rows]
        )
        try:
            solution = cho_solve(cho_factor(hessian, check_finite=False), right_hand_side, check_finite=False)
        except np.linalg.LinAlgError:
            solution = lstsq(hessian, right_hand_side, lapack_driver="gelsy")[0]
        return to_symmetric_matrix(solution)

    weights = np.where(rows == cols, 0.5, 1)  # `to_symmetric_matrix` doubles the diagonal.

    def apply_hessian(values: Array) -> Array:
        return (estimate @ to_symmetric_matrix(values) @ estimate)[rows, cols]

    def apply_preconditioner(values: Array) -> Array:
        # This is the exact inverse of the Hessian if every entry is observed.
        return weights * (precision @ to_symmetric_matrix(weights * values) @ precision)[rows, cols]

    shape = (rows.size, rows.size)
    solution, _ = cg(
        LinearOperator(shape, apply_hessian, dtype=float),
        right_hand_side,
        rtol=min(_MAX_DET_CG_MAX_TOLERANCE, sqrt(np.abs(descent).max())),
        maxiter=_MAX_DET_CG_MAX_ITER,
        M=LinearOperator(shape, apply_preconditioner, dtype=float),
    )
    return to_symmetric_matrix(solution)


def _is_infeasibility_certificate(precision: Array, correlations: Array, tolerance: float) -> bool:
    """Return whether the positive definite `precision` has a negative inner product with `correlations`."""
    return bool(np.nansum(precision * correlations) < -tolerance * np.trace(precision))


def _find_certificate(correlations: Array, variables: Array, tolerance: float) -> Array | None:
    """Return an infeasibility certificate for the submatrix on `variables`, or None if none is found."""
    block = correlations[np.ix_(variables, variables)]
    for precision, estimate in islice(_generate_newton_iterates(block), _CERTIFICATE_MAX_NEWTON_STEPS):
        if _is_infeasibility_certificate(precision, block, tolerance):
            return precision
        if np.nanmax(np.abs(estimate - block)) < _CERTIFICATE_FEASIBLE_RESIDUAL:
            break
    return None


def _minimize_certificate(certificate: Array, correlations: Array, tolerance: float) -> tuple[Array, Array]:
    """Return a small set of conflicting variables, and a certificate of unit trace for them.

    This tries the 4, 8, 16, ... variables with the largest diagonal entries, and then removes single ones.
    """
    variables = np.argsort(-certificate.diagonal(), kind="stable")
    certificate = certificate[np.ix_(variables, variables)]
    for size in 2 ** np.arange(2, np.log2(variables.size), dtype=int):
        smaller_certificate = _find_certificate(correlations, variables[:size], tolerance)
        if smaller_certificate is not None:
            variables = variables[:size]
            certificate = smaller_certificate
            break
    if variables.size <= _CERTIFICATE_MAX_PRUNING_SIZE:
        for variable in variables[::-1]:
            if variables.size == 1:
                break
            subset = variables[variables != variable]
            smaller_certificate = _find_certificate(correlations, subset, tolerance)
            if smaller_certificate is not None:
                variables = subset
                certificate = smaller_certificate
    return variables, certificate / np.trace(certificate)

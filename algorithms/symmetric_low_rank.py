"""Symmetric completion with a given inertia: this project's own method."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from math import ceil, inf, sqrt
from typing import Unpack

import numpy as np
from numpy.random import Generator

from kernels.data.conversion import ObservedLike
from kernels.data.observed import Observed
from kernels.data.symmetric import observe_symmetric
from kernels.data.validation import check_integer, check_number
from kernels.factorization.als_iteration import iterate_als_sweeps
from kernels.factorization.als_sweeps import ALSState
from kernels.linalg.sparse_products import compute_residual, multiply_sparse
from kernels.matrix.model import LowRank, SymmetricLowRank
from kernels.runtime.array_types import Array
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.lbfgs import minimize_with_lbfgs
from kernels.solver.result import Completion
from kernels.solver.steps import Step, make_descent_step

# All of these constants are empirical.
_SYMMETRIC_INIT_MAX_SWEEPS = 200  # Limits of the ALS initialization.
_SYMMETRIC_INIT_TOL = 1e-5
_SYMMETRIC_INIT_NOISE = 1e-3  # Relative size of the noise that replaces a zero column, which has no gradient.
_SYMMETRIC_MIN_RELATIVE_NORM = 0.03  # Relative and absolute floors of a column norm in the preconditioner.
_SYMMETRIC_MIN_ABSOLUTE_NORM = 1e-100

# The default ridge. Tuned on noisy matrices of size 30 to 150 and rank 2 to 8.
_SYMMETRIC_EXACT_RESIDUAL = 1e-3  # Data with a smaller relative residual gets no penalty.
_SYMMETRIC_MIN_PAIR_COUNT = 20  # Nor does data with fewer entries above the diagonal.
_SYMMETRIC_FOLD_COUNT = 8
_SYMMETRIC_VALIDATION_PAIR_COUNT = 1000  # Only as many folds are fitted as provide this many entries.
_SYMMETRIC_RIDGE_DECAY = 0.6  # The ratio of consecutive penalties on the path.
_SYMMETRIC_MAX_PATH_LENGTH = 40
_SYMMETRIC_STEPS_PER_RIDGE = 15
_SYMMETRIC_PATH_NOISE = 0.1  # The norm of the noise in each column, relative to the root of the penalty.
_SYMMETRIC_PATH_STOP_RATIO = 1.05  # The path ends when the error is this many times its minimum.


def symmetric_low_rank(
    data: ObservedLike,
    inertia: tuple[int, int],
    *,
    ridge: float | None = None,
    **options: Unpack[SolverOptions],
) -> Completion[SymmetricLowRank]:
    r"""Complete a symmetric matrix with given numbers of positive and negative eigenvalues.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (n, n)
        Symmetric matrix. NaN marks a missing entry; see `observe` for the other input formats. Either
        triangle is sufficient.
    inertia : (int, int)
        The maximum numbers :math:`p` of positive and :math:`q` of negative eigenvalues. ``(r, 0)`` gives a
        positive semidefinite matrix of rank :math:`r`.
    ridge : float, optional
        Non-negative penalty :math:`\lambda`, in the units of the data. By default it is 0 on exact data, and
        is otherwise chosen by cross-validation.
    **options
        ``tol`` (default 1e-8), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The run converges when the update of the observed entries,
        relative to the data, is below ``tol``, or its square is below ``tol`` times the squared residual.

    Returns
    -------
    Completion
        Its ``model`` is a `SymmetricLowRank`.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.

    Notes
    -----
    It fits :math:`X = U S U^T`, where the diagonal matrix :math:`S` has :math:`p` entries +1 and :math:`q`
    entries -1, by minimizing :math:`\|P_\Omega(M - X)\|^2 + 2 \lambda \|W U\|^2` with both triangles in
    :math:`\Omega`. :math:`W` scales the mean row of :math:`U` by the ratio of the data's standard deviation
    to its root mean square, so that an offset is shrunk less.

    Sweeps of `als` give an estimate that need not be symmetric, and L-BFGS starts from the nearest matrix
    with that inertia. If that estimate is not exact, it starts from the cross-validation fit instead.

    ``rankfill export symmetric_low_rank`` writes this method as one standalone file.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = [[1, 2, np.nan], [2, 4, 6], [np.nan, 6, 9]]
    >>> round(float(rankfill.symmetric_low_rank(data, inertia=(1, 0)).filled()[0, 2]), 3)
    3.0
    """
    observed = observe_symmetric(data)
    if np.shape(inertia) != (2,):
        raise TypeError(
            f"inertia must be a pair of positive and negative eigenvalue counts, got {inertia!r}."
        )
    counts = [check_integer("each count in inertia", count, 0) for count in inertia]
    check_integer("the sum of inertia", sum(counts), 1, observed.shape[0])
    if ridge is not None:
        ridge = check_number("ridge", ridge) / observed.scale
    method = partial(_iterate_symmetric_low_rank, signs=np.repeat([1.0, -1.0], counts), ridge=ridge)
    return iterate(method, observed, solver_name="symmetric_low_rank", **options)


def _iterate_symmetric_low_rank(
    observed: Observed, start: LowRank | None, rng: Generator, signs: Array, ridge: float | None
) -> Iterator[Step[SymmetricLowRank]]:
    """Choose the start, and the ridge if it is None, and yield the iterates. `signs` is the diagonal of S."""
    estimate = _fit_unsymmetric_start(observed, signs.size, rng) if start is None else start
    if ridge is None:
        ridge = 0.0
        if _needs_validation(observed, estimate, signs.size):
            ridge, path_estimate = _select_symmetric_ridge(observed, signs, rng)
            if start is None:
                estimate = path_estimate
    yield from _iterate_symmetric_factor(observed, estimate, rng, signs, ridge)


def _iterate_symmetric_factor(
    observed: Observed, start: LowRank, rng: Generator, signs: Array, ridge: float
) -> Iterator[Step[SymmetricLowRank]]:
    """Yield L-BFGS iterates on the factor U, with the penalty `ridge`."""
    factor = _project_to_inertia(start, signs)
    is_zero_column = ~factor.any(axis=0)
    noise_scale = _SYMMETRIC_INIT_NOISE * sqrt(observed.root_mean_square)
    factor[:, is_zero_column] = noise_scale * rng.standard_normal(
        (len(factor), np.count_nonzero(is_zero_column))
    )

    # L-BFGS optimizes ``factor / scales``, in which strong and weak columns have similar curvatures.
    density = observed.size / len(factor) ** 2
    column_norms = np.hypot(np.linalg.norm(factor, axis=0), sqrt(ridge / density))
    min_norm = _SYMMETRIC_MIN_RELATIVE_NORM * column_norms.max() + _SYMMETRIC_MIN_ABSOLUTE_NORM
    scales = 1 / np.maximum(column_norms, min_norm)
    signed_scales = scales * signs
    penalty_scales = sqrt(2 * ridge) * scales
    entry_count = observed.size
    mean_weight = observed.values.std(dtype=float) * sqrt(entry_count) / observed.norm

    def compute_block_residual(blocks: Sequence[Array]) -> Array:
        residuals = compute_residual(observed, blocks[0] * signed_scales, blocks[0] * scales)
        if ridge == 0:
            return residuals
        return np.r_[residuals, _weight_mean_row(blocks[0] * penalty_scales, mean_weight).ravel()]

    def compute_block_descent(blocks: Sequence[Array], residuals: Array) -> list[Array]:
        descent = 2 * multiply_sparse(observed, residuals[:entry_count], blocks[0]) * (scales**2 * signs)
        if ridge > 0:
            penalty_residuals = residuals[entry_count:].reshape(factor.shape)
            descent -= _weight_mean_row(penalty_residuals, mean_weight) * penalty_scales
        return [descent]

    iterates = minimize_with_lbfgs([factor / scales], compute_block_residual, compute_block_descent)
    for blocks, residuals, previous_residuals in iterates:
        model = SymmetricLowRank(blocks[0] * signed_scales, blocks[0] * scales)
        yield make_descent_step(model, observed, residuals[:entry_count], previous_residuals[:entry_count])


def _weight_mean_row(factor: Array, weight: float) -> Array:
    """Multiply the mean row of `factor` by `weight` and keep the deviations. This map is self-adjoint."""
    return factor - (1 - weight) * factor.mean(axis=0)


def _needs_validation(observed: Observed, estimate: LowRank, rank: int) -> bool:
    """Return whether there are enough entries to validate, and `estimate` does not prove the data exact."""
    rows, cols = observed.indices
    if np.count_nonzero(rows < cols) < _SYMMETRIC_MIN_PAIR_COUNT or not observed.values.any():
        return False
    parameter_count = rank * observed.shape[0] - rank * (rank - 1) // 2
    if np.count_nonzero(rows <= cols) <= parameter_count:
        return True
    residual = np.linalg.norm(observed.values - estimate.predict(rows, cols)) / observed.norm
    return bool(residual > _SYMMETRIC_EXACT_RESIDUAL)


def _split_symmetric_folds(observed: Observed, rng: Generator) -> list[tuple[Observed, Observed]]:
    """Return (training, validation) pairs. Mirrored entries stay together, and the diagonal in training."""
    rows, cols = observed.indices
    keys = np.minimum(rows, cols).astype(int) * observed.shape[0] + np.maximum(rows, cols)
    pair_keys, pair_indices = np.unique(keys[rows != cols], return_inverse=True)
    folds = np.full(observed.size, -1)
    folds[rows != cols] = rng.permutation(pair_keys.size)[pair_indices] % _SYMMETRIC_FOLD_COUNT
    used_fold_count = ceil(_SYMMETRIC_FOLD_COUNT * min(1, _SYMMETRIC_VALIDATION_PAIR_COUNT / pair_keys.size))
    return [
        (observed.select_entries(folds != fold), observed.select_entries(folds == fold))
        for fold in range(used_fold_count)
    ]


def _select_symmetric_ridge(observed: Observed, signs: Array, rng: Generator) -> tuple[float, LowRank]:
    """Return the ridge with the least cross-validation error on a decreasing path, and a fit with it."""
    size = observed.shape[0]
    splits = _split_symmetric_folds(observed, rng)
    # The largest absolute row sum bounds the spectral norm, above which only an offset remains.
    ridge = float(np.bincount(observed.cols, np.abs(observed.values)).max())
    zero_factor = np.zeros((size, signs.size))
    estimates = [LowRank(zero_factor, zero_factor)] * len(splits)
    validation_norm = sqrt(sum(validation.norm**2 for _, validation in splits))
    min_error = inf
    for _ in range(_SYMMETRIC_MAX_PATH_LENGTH):
        squared_error = 0.0
        for fold, (training, validation) in enumerate(splits):
            estimates[fold] = _advance_ridge_path(training, estimates[fold], rng, signs, ridge)
            residuals = validation.values - estimates[fold].predict(*validation.indices)
            squared_error += float(residuals @ residuals)
        error = sqrt(squared_error)
        if error < min_error:
            min_error = error
            best_ridge = ridge
            best_estimate = estimates[0]
        if min_error < _SYMMETRIC_EXACT_RESIDUAL * validation_norm:
            return 0.0, best_estimate
        if error > _SYMMETRIC_PATH_STOP_RATIO * min_error:
            break
        ridge *= _SYMMETRIC_RIDGE_DECAY
    return best_ridge, best_estimate


def _advance_ridge_path(
    training: Observed, estimate: LowRank, rng: Generator, signs: Array, ridge: float
) -> LowRank:
    """Refit `estimate` with a smaller `ridge`. Noise lets the columns that were shrunk to zero grow again."""
    noise = (
        _SYMMETRIC_PATH_NOISE * sqrt(ridge / len(estimate.left)) * rng.standard_normal(estimate.left.shape)
    )
    start = LowRank(np.hstack([estimate.left, noise * signs]), np.hstack([estimate.right, noise]))
    steps = _iterate_symmetric_factor(training, start, rng, signs, ridge)
    *_, last_step = islice(steps, _SYMMETRIC_STEPS_PER_RIDGE)
    return last_step.model


def _fit_unsymmetric_start(observed: Observed, rank: int, rng: Generator) -> LowRank:
    """Return an ALS fit of the given `rank`, which ignores the symmetry."""
    als_state = ALSState(observed)
    initial_estimate = als_state.compute_spectral_init(rank, rng).pad_with_noise(rank, rng)
    sweeps = iterate_als_sweeps(als_state, observed, initial_estimate, 0.0, is_cold_start=True)
    for step in islice(sweeps, _SYMMETRIC_INIT_MAX_SWEEPS):
        if step.has_converged(_SYMMETRIC_INIT_TOL):
            break
    return step.model


def _project_to_inertia(matrix: LowRank, signs: Array) -> Array:
    """Return the factor U for which ``U * signs @ U.T`` is nearest to `matrix`."""
    basis = np.linalg.qr(np.hstack([matrix.left, matrix.right])).Q
    core = (basis.T @ matrix.left) @ (matrix.right.T @ basis)
    eigenvalues, eigenvectors = np.linalg.eigh((core + core.T) / 2)
    factor = np.zeros((len(basis), signs.size))
    for sign in 1, -1:
        columns = np.flatnonzero(signs == sign)[: np.count_nonzero(sign * eigenvalues > 0)]
        leading = np.argsort(-sign * eigenvalues)[: columns.size]
        factor[:, columns] = basis @ (eigenvectors[:, leading] * np.sqrt(sign * eigenvalues[leading]))
    return factor

"""The matrix solvers of Table 3 in Liu et al. (2019), with settings chosen on held-out known pixels."""

import warnings
from collections.abc import Callable, Mapping
from functools import cache, partial
from math import sqrt
from typing import Any, NamedTuple

import numpy as np

from _images import crop_center
from kernels.runtime.array_types import Array
from rankfill import (
    Completion,
    ConvergenceWarning,
    LowRank,
    UndeterminedWarning,
    auto_rank_riemannian,
    ialm,
    optspace,
    svp,
    svt,
)

type Settings = dict[str, float]
# The ordered candidate values of each setting. The search starts at the middle one.
type Grid = Mapping[str, tuple[float, ...]]

# The fraction of the known pixels that is held out.
_VALIDATION_FRACTION = 0.1
# The settings for a larger image are chosen on its central square of this side, to limit the time.
_VALIDATION_CROP_SIDE = 256
# The stopping tolerance. An image is not of low rank, so a smaller value does not reduce the error.
_TOLERANCE = 1e-3
# SVT converges for every step size below 2 (Cai, Candès and Shen, 2010).
_SVT_STEP_SIZE = 1.9


class Solver(NamedTuple):
    """A function ``solve(matrix, initial_estimate, **settings)``, and its grids without and with a start."""

    solve: Callable[..., Completion[LowRank]]
    cold_grid: Grid
    warm_grid: Grid

    def complete_matrix(self, matrix: Array, initial_estimate: Array | None, settings: Settings) -> Array:
        """Return the estimate of `matrix`, which is solved with the mean of its known entries subtracted."""
        if np.isnan(matrix).all() and initial_estimate is not None:
            return initial_estimate
        mean = np.nanmean(matrix)
        centered_estimate = None if initial_estimate is None else initial_estimate - mean
        with warnings.catch_warnings():  # The iteration limit is a setting, so most runs end at it.
            warnings.simplefilter("ignore", ConvergenceWarning)
            warnings.simplefilter("ignore", UndeterminedWarning)
            return self.solve(matrix - mean, centered_estimate, **settings).to_dense() + mean


def _compute_rank(matrix: Array, oversampling: float) -> int:
    """Return the rank r at which `matrix` has `oversampling` times r (m + n) known entries."""
    rank = round(np.count_nonzero(~np.isnan(matrix)) / (oversampling * sum(matrix.shape)))
    return min(max(rank, 1), *matrix.shape)


def _truncate_estimate(estimate: Array | None, rank: int) -> LowRank | None:
    """Return the best approximation of `estimate` at `rank`, or None for no estimate."""
    if estimate is None:
        return None
    right = np.linalg.eigh(estimate.T @ estimate).eigenvectors[:, ::-1][:, :rank].copy()
    return LowRank(estimate @ right, right)


def _solve_fixed_rank(
    solver: Callable[..., Completion[LowRank]],
    matrix: Array,
    estimate: Array | None,
    oversampling: float,
    **options: Any,
) -> Completion[LowRank]:
    rank = _compute_rank(matrix, oversampling)
    return solver(matrix, rank, start=_truncate_estimate(estimate, rank), tol=_TOLERANCE, **options)


def _solve_auto_rank(
    matrix: Array, estimate: Array | None, oversampling: float, threshold: float, max_iter: int
) -> Completion[LowRank]:
    rank = _compute_rank(matrix, oversampling)
    start = _truncate_estimate(estimate, rank)
    return auto_rank_riemannian(matrix, threshold=threshold, max_rank=rank, start=start, max_iter=max_iter)


def _solve_svt(
    matrix: Array, estimate: Array | None, relative_threshold: float, max_iter: int
) -> Completion[LowRank]:
    threshold = relative_threshold * sqrt(matrix.size) * (float(np.nanstd(matrix)) or 1.0)
    start = _truncate_estimate(estimate, _compute_rank(matrix, oversampling=1))
    return svt(
        matrix, threshold=threshold, step=_SVT_STEP_SIZE, start=start, tol=_TOLERANCE, max_iter=max_iter
    )


def _solve_ialm(matrix: Array, estimate: Array | None, max_iter: int) -> Completion[LowRank]:
    start = _truncate_estimate(estimate, _compute_rank(matrix, oversampling=1))
    return ialm(matrix, plain=True, start=start, tol=_TOLERANCE, max_iter=max_iter)


_COLD_GRID: Grid = {"oversampling": (16, 11, 8, 5.6, 4, 2.8, 2, 1.4, 1), "max_iter": (100,)}
# From an interpolation, early stopping regularizes, so the rank can be higher.
_WARM_GRID: Grid = {"oversampling": (8, 4, 2, 1, 0.5, 0.25, 0.125), "max_iter": (1, 3, 10, 30, 100)}
_RIDGE_GRID: Grid = {"oversampling": (4, 2.8, 2, 1.4, 1, 0.7, 0.5), "max_iter": (200,)}
_AUTO_RANK_GRID: Grid = {"threshold": (15, 30, 60, 120, 240)}  # In gray levels.
_SVT_COLD_GRID: Grid = {"relative_threshold": (0.35, 0.5, 0.7, 1, 1.4, 2, 2.8, 4, 5.6), "max_iter": (40,)}
_SVT_WARM_GRID: Grid = {"relative_threshold": (0.7, 1, 1.4, 2, 2.8, 4, 5.6, 8, 11), "max_iter": (40,)}
_IALM_GRID: Grid = {"max_iter": (7, 10, 14, 20, 28, 40, 56)}

# ridge=0 keeps SVP and OptSpace to their own iterations. Their default ends with regularized ALS sweeps.
SOLVERS = {
    "auto_rank_riemannian": Solver(
        _solve_auto_rank, {**_COLD_GRID, **_AUTO_RANK_GRID}, {**_WARM_GRID, **_AUTO_RANK_GRID}
    ),
    "svp": Solver(partial(_solve_fixed_rank, svp, ridge=0), _COLD_GRID, _WARM_GRID),
    "optspace": Solver(partial(_solve_fixed_rank, optspace, ridge=0), _COLD_GRID, _WARM_GRID),
    "svt": Solver(_solve_svt, _SVT_COLD_GRID, _SVT_WARM_GRID),
    "ialm": Solver(_solve_ialm, _IALM_GRID, _IALM_GRID),
    "svp_ridge": Solver(partial(_solve_fixed_rank, svp), _RIDGE_GRID, _RIDGE_GRID),
}


def hold_out_pixels(incomplete: Array) -> tuple[Array, Array]:
    """Return `incomplete` without a random fraction of its known pixels, and the mask of that fraction."""
    known_indices = np.flatnonzero(~np.isnan(incomplete))
    validation_count = int(_VALIDATION_FRACTION * known_indices.size)
    is_validation = np.zeros(incomplete.shape, bool)
    is_validation.flat[np.random.default_rng(0).permutation(known_indices)[:validation_count]] = True
    return np.where(is_validation, np.nan, incomplete), is_validation


def search_grid(grid: Grid, compute_error: Callable[[Settings], float]) -> Settings:
    """Return a local minimum of `compute_error`, by steps to adjacent values from the middle of `grid`."""

    def get_settings(indices: tuple[int, ...]) -> Settings:
        return {name: values[index] for (name, values), index in zip(grid.items(), indices, strict=True)}

    @cache
    def compute_error_at(indices: tuple[int, ...]) -> float:
        return compute_error(get_settings(indices))

    best = tuple(len(values) // 2 for values in grid.values())
    while True:  # Each step lowers the error, so no point of the grid is visited twice.
        neighbors = [
            (*best[:axis], index, *best[axis + 1 :])
            for axis, values in enumerate(grid.values())
            for index in (best[axis] - 1, best[axis] + 1)
            if 0 <= index < len(values)
        ]
        candidate = min([best, *neighbors], key=compute_error_at)
        if candidate == best:
            return get_settings(best)
        best = candidate


def complete_whole_image(
    solver: Solver, incomplete: Array, interpolate: Callable[[Array], Array] | None = None
) -> tuple[Array, Settings]:
    """Return the estimate of the image as one matrix, and the settings chosen on held-out known pixels.

    The solver starts from the result of `interpolate`, if that is given.
    """
    crop = crop_center(incomplete, _VALIDATION_CROP_SIDE)
    training, is_validation = hold_out_pixels(crop)
    training_estimate = None if interpolate is None else interpolate(training)

    def compute_error(settings: Settings) -> float:
        estimate = solver.complete_matrix(training, training_estimate, settings)
        return float(np.sum((estimate.clip(0, 255) - crop)[is_validation] ** 2))

    settings = search_grid(solver.cold_grid if interpolate is None else solver.warm_grid, compute_error)
    initial_estimate = None if interpolate is None else interpolate(incomplete)
    return solver.complete_matrix(incomplete, initial_estimate, settings), settings

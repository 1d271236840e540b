"""Minimization of the stress: the sum of the squared residuals of the distances between points."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags_array
from scipy.sparse.linalg import LinearOperator, cg, splu

from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR
from kernels.solver.damping import DampingParameters, DampingSchedule

# Ridge that makes the normal equations nonsingular along rigid motions. Empirical.
_STRESS_MIN_RIDGE = 1e-13
# The floor is lost in rounding when _STRESS_MIN_RIDGE is added, so it affects no step. The other values, and
# the maximum initial damping, are empirical.
_STRESS_DAMPING = DampingParameters(
    floor=1e-30, ceiling=1e6, decrease_divisor=8, increase_factor=10, increase_offset=1e-8
)
_STRESS_MAX_INITIAL_DAMPING = 1e-2
# Relative tolerance of the linear system of one step. Empirical.
_STRESS_STEP_TOLERANCE = 1e-4
# Iteration limits of conjugate gradients: with the Jacobi preconditioner, in approximate mode, and with an
# earlier LU factorization as the preconditioner. Empirical.
_STRESS_JACOBI_CG_MAX_ITER = 80
_STRESS_APPROXIMATE_CG_MAX_ITER = 25
_STRESS_LU_CG_MAX_ITER = 12


class DistanceEdges(NamedTuple):
    """Pairs of point indices, and the observed distance of each pair."""

    rows: Array
    cols: Array
    lengths: Array


class StressIterate(NamedTuple):
    """The points, their residuals after and before the step, and the `DampingSchedule`'s failure flag."""

    points: Array
    residuals: Array
    previous_residuals: Array
    has_failed: bool


def compute_edge_residual(points: Array, edges: DistanceEdges) -> Array:
    """Return the observed length of each edge minus the distance between its two `points`."""
    return edges.lengths - np.linalg.norm(points[edges.rows] - points[edges.cols], axis=1)


def build_rigidity_matrix(points: Array, rows: Array, cols: Array) -> csr_array:
    """Return the Jacobian of the distances between the points `rows` and `cols`, in ``points.ravel()``."""
    dim = points.shape[1]
    offsets = points[rows] - points[cols]
    directions = offsets / (np.linalg.norm(offsets, axis=1, keepdims=True) + FLOAT64_MIN_DENOMINATOR)
    values = np.hstack([directions, -directions])
    coordinate_indices = np.column_stack([rows, cols]).repeat(dim, axis=1) * dim + np.tile(np.arange(dim), 2)
    indptr = 2 * dim * np.arange(rows.size + 1)
    return csr_array((values.ravel(), coordinate_indices.ravel(), indptr), (rows.size, points.size))


class NormalSolver:
    """Solves a sequence of similar sparse positive definite systems.

    Conjugate gradients converge quickly on an expander graph, whose LU factors would be dense, and slowly on
    a geometric graph, whose factors are sparse. So they are tried first. If they fail, the matrix is
    factorized, and that factorization preconditions later systems until they fail again.

    If `is_approximate` is True, the result of conjugate gradients is always accepted.
    """

    def __init__(self, is_approximate: bool = False) -> None:
        self._is_approximate = is_approximate
        self._factorization: Any = None

    def __call__(self, matrix: Any, right_hand_side: Array, tolerance: float) -> Array:
        """Return the solution, to the relative `tolerance`."""
        if self._factorization is None:
            preconditioner = diags_array(1 / matrix.diagonal())
            max_iter = _STRESS_APPROXIMATE_CG_MAX_ITER if self._is_approximate else _STRESS_JACOBI_CG_MAX_ITER
        else:
            preconditioner = LinearOperator(matrix.shape, self._factorization.solve, dtype=float)
            max_iter = _STRESS_LU_CG_MAX_ITER
        solution, status = cg(matrix, right_hand_side, rtol=tolerance, maxiter=max_iter, M=preconditioner)
        if status != 0 and not self._is_approximate:
            self._factorization = splu(
                matrix.tocsc(),
                permc_spec="MMD_AT_PLUS_A",
                diag_pivot_thresh=0,
                options={"SymmetricMode": True},
            )
            solution = self._factorization.solve(right_hand_side)
        return solution


def minimize_stress(
    points: Array, edges: DistanceEdges, is_free: Array, axis_ridge: Array | float = 0.0
) -> Iterator[StressIterate]:
    """Yield Levenberg-Marquardt iterates that move only the points in the mask `is_free`.

    `axis_ridge` is a ridge penalty for each coordinate axis. If it is nonzero, the steps are approximate.
    """

    def compute_residual_and_cost(candidate: Array) -> tuple[Array, float]:
        residuals = compute_edge_residual(candidate, edges)
        return residuals, float(residuals @ residuals + np.sum(axis_ridge * candidate * candidate))

    dim = points.shape[1]
    residuals, cost = compute_residual_and_cost(points)
    solver = NormalSolver(is_approximate=bool(np.any(axis_ridge)))
    is_free_coordinate = is_free.repeat(dim)
    ridge = np.broadcast_to(axis_ridge, points.shape)[is_free].ravel()
    squared_data_norm = edges.lengths @ edges.lengths
    relative_cost = cost / squared_data_norm if squared_data_norm > 0 else cost
    schedule = DampingSchedule(min(relative_cost, _STRESS_MAX_INITIAL_DAMPING), _STRESS_DAMPING)
    while True:
        previous_residuals = residuals
        jacobian = build_rigidity_matrix(points, edges.rows, edges.cols)[:, is_free_coordinate]
        normal_matrix = jacobian.T @ jacobian
        descent = jacobian.T @ residuals - ridge * points[is_free].ravel()
        for damping in schedule.iterate_trials():
            if not descent.any():
                break
            damped_matrix = normal_matrix + diags_array(ridge + damping + _STRESS_MIN_RIDGE)
            trial_points = points.copy()
            trial_points[is_free] += solver(damped_matrix, descent, _STRESS_STEP_TOLERANCE).reshape(-1, dim)
            trial_residuals, trial_cost = compute_residual_and_cost(trial_points)
            if schedule.record_trial(trial_cost, cost):
                points = trial_points
                residuals = trial_residuals
                cost = trial_cost
                break
        yield StressIterate(points, residuals, previous_residuals, schedule.has_failed)

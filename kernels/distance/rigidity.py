"""Generic global rigidity: which points the pattern of distances determines, in general position."""

import numpy as np
from numpy.random import Generator
from scipy.sparse import coo_array, csr_array, eye_array
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import splu

from kernels.data.compressed_rows import CSRMatrix
from kernels.data.sorting import expand_indptr
from kernels.distance.stress import NormalSolver, build_rigidity_matrix
from kernels.runtime.array_types import Array
from kernels.runtime.jit import kernel

# All of these constants are empirical.
_RIGIDITY_MAX_SIMPLEX_COUNT = 20  # Number of simplices from which a rigid component is grown.
_RIGIDITY_RIDGE = 1e-10  # Diagonal shift that makes the singular systems solvable.
_RIGIDITY_PROJECTION_COUNT = 4  # Number of projections of a random stress onto the equilibrium stresses.
_RIGIDITY_PROJECTION_TOLERANCE = 1e-5  # Relative tolerance of each projection.
_RIGIDITY_PROBE_COUNT = 3  # Number of random vectors that sample the null space of the stress matrix.
_RIGIDITY_INVERSE_ITERATION_COUNT = 2  # Number of inverse iterations on those vectors.
_RIGIDITY_NULL_THRESHOLD = 1e-6  # A point is loose if a null vector exceeds this magnitude there.


@kernel
def _propagate_fixed_points(indptr: Array, cols: Array, dim: int, is_fixed: Array) -> None:
    """Mark each point with more than `dim` fixed neighbors in `is_fixed`, until none remains."""
    fixed_neighbor_counts = np.zeros(is_fixed.size, np.int64)
    stack = [vertex for vertex in range(is_fixed.size) if is_fixed[vertex]]
    while stack:
        vertex = stack.pop()
        for neighbor in cols[indptr[vertex] : indptr[vertex + 1]]:
            fixed_neighbor_counts[neighbor] += 1
            if fixed_neighbor_counts[neighbor] > dim and not is_fixed[neighbor]:
                is_fixed[neighbor] = True
                stack.append(np.int64(neighbor))  # type: ignore[arg-type]


def _select_seed_simplex(graph: CSRMatrix, dim: int, is_covered: Array) -> Array:
    """Mark up to ``dim + 1`` connected points of high degree, starting outside `is_covered`."""
    degrees = np.diff(graph.indptr)
    in_simplex = np.zeros(degrees.size, bool)
    simplex_neighbor_counts = np.zeros(degrees.size, int)
    for position in range(min(dim + 1, degrees.size)):
        # Prefer the point with the most neighbors in the simplex, and then the one with the highest degree.
        priorities = degrees + 1 + degrees.size * simplex_neighbor_counts
        priorities[is_covered if position == 0 else in_simplex] = 0
        vertex = int(np.argmax(priorities))
        if position > 0 and simplex_neighbor_counts[vertex] == 0:
            break
        in_simplex[vertex] = True
        simplex_neighbor_counts[graph.cols[graph.indptr[vertex] : graph.indptr[vertex + 1]]] += 1
    return in_simplex


def _find_largest_rigid_component(graph: CSRMatrix, dim: int) -> Array:
    """Grow several simplices by trilateration, and return the mask of the largest result."""
    point_count = graph.indptr.size - 1
    largest_component = np.zeros(point_count, bool)
    is_covered = np.zeros(point_count, bool)
    for _ in range(_RIGIDITY_MAX_SIMPLEX_COUNT):
        component = _select_seed_simplex(graph, dim, is_covered)
        _propagate_fixed_points(graph.indptr, graph.cols, dim, component)
        largest_component = max(largest_component, component, key=np.count_nonzero)
        is_covered |= component
        if 2 * largest_component.sum() > point_count or is_covered.all():
            break
    return largest_component


def _build_random_stress_matrix(graph: CSRMatrix, dim: int, is_fixed: Array, rng: Generator) -> csr_array:
    """Return the Laplacian of a random stress that is in equilibrium at every point that is not fixed."""
    rows = expand_indptr(graph.indptr)
    is_used = (rows < graph.cols) & ~(is_fixed[rows] & is_fixed[graph.cols])
    rows = rows[is_used]
    cols = graph.cols[is_used]
    points = rng.standard_normal((is_fixed.size, dim))
    lengths = np.linalg.norm(points[rows] - points[cols], axis=1)
    stress = rng.standard_normal(rows.size)

    jacobian = build_rigidity_matrix(points, rows, cols)[:, (~is_fixed).repeat(dim)]
    normal_matrix = jacobian.T @ jacobian + _RIGIDITY_RIDGE * eye_array(jacobian.shape[1])
    solver = NormalSolver()
    for _ in range(_RIGIDITY_PROJECTION_COUNT):
        stress -= jacobian @ solver(normal_matrix, jacobian.T @ stress, _RIGIDITY_PROJECTION_TOLERANCE)
    weights = coo_array((stress / lengths, (rows, cols)), (is_fixed.size, is_fixed.size))
    return laplacian((weights + weights.T).tocsr()).tocsr()


def find_loose_points(graph: CSRMatrix, dim: int, anchors: Array, rng: Generator) -> Array:
    """Return the indices of the points that can move or reflect relative to `anchors`.

    Without anchors, the reference is the largest rigid component. Trilateration fixes most points. Each other
    point is fixed if the null space of a random equilibrium stress matrix is zero there (Connelly, 2005;
    Gortler, Healy and Thurston, 2010).
    """
    is_fixed = _find_largest_rigid_component(graph, dim)
    if anchors.size:
        if np.count_nonzero(is_fixed[anchors]) <= dim:
            is_fixed[:] = False
        is_fixed[anchors] = True
        _propagate_fixed_points(graph.indptr, graph.cols, dim, is_fixed)
    candidates = np.flatnonzero(~is_fixed)
    if candidates.size == 0:
        return candidates

    stress_matrix = _build_random_stress_matrix(graph, dim, is_fixed, rng)[candidates][:, candidates]
    factorization = splu((stress_matrix + _RIGIDITY_RIDGE * eye_array(candidates.size)).tocsc())
    null_vectors = rng.standard_normal((candidates.size, _RIGIDITY_PROBE_COUNT))
    for _ in range(_RIGIDITY_INVERSE_ITERATION_COUNT):
        null_vectors = _RIGIDITY_RIDGE * factorization.solve(null_vectors)
    return candidates[np.abs(null_vectors).max(axis=1) > _RIGIDITY_NULL_THRESHOLD]

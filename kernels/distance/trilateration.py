"""Place points one at a time from their distances to the points already placed (Dong and Wu, 2002).

`graph` is a symmetric CSR matrix of distances, without a diagonal. The functions share three workspaces:

- `neighbors` has one row for each placed neighbor of a point: its centered coordinates, then its distance.
  The row after the last neighbor has their centroid.
- `system` is an augmented matrix of shape (dim, dim + 1), with the right-hand side in its last column.
- `candidates` has two positions for a point, which are approximately mirror images.
"""

from heapq import heappop, heappush
from math import inf, sqrt

import numpy as np

from kernels.data.compressed_rows import CSRMatrix
from kernels.runtime.array_types import Array
from kernels.runtime.jit import jitable, kernel
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR

# The priority of the seed point, just above the initial priority 0 of the others.
_PLACEMENT_SEED_PRIORITY = 1e-300

# The remaining constants are empirical.
_TRILATERATION_STEP_COUNT = 5  # Gauss-Newton steps on one point.
_TRILATERATION_MIN_DAMPING = 1e-8  # Minimum damping of those steps.
_TRILATERATION_RANK_TOLERANCE = 1e-12  # Relative scatter below which the neighbors do not span a direction.
_REFLECTION_MIN_IMPROVEMENT = 1e-12  # Decrease of the RMS residual that moving a point must achieve.
_PLACEMENT_REFLECTION_MARGIN = 10  # Two distances differ if they are this many tolerances apart.
_PLACEMENT_ATTEMPTS_PER_POINT = 30  # Limit of the backtracking search.
# With more placed neighbors per dimension than this, a priority is updated only at powers of two.
_PLACEMENT_UPDATE_LIMIT_PER_DIMENSION = 8
# The relative ridge on the scatter matrix orders the points whose neighbors span no volume: by the count of
# placed neighbors, and then by the degree, which is weighted and clipped to contribute less than 1.
_PLACEMENT_SCATTER_RIDGE = 1e-9
_PLACEMENT_DEGREE_WEIGHT = 1e-3
_PLACEMENT_MAX_DEGREE = 999


@jitable
def _solve_small_system(system: Array) -> float:
    """Solve the positive definite `system` in place by Gauss-Jordan elimination. Return its determinant."""
    size = len(system)
    determinant = 1.0
    for k in range(size):
        pivot = max(system[k, k], FLOAT64_MIN_DENOMINATOR)
        determinant *= pivot
        for j in range(size + 1):
            system[k, j] /= pivot
        for i in range(size):
            multiplier = system[i, k] * (i != k)  # The mask leaves the pivot row unchanged.
            for j in range(size + 1):
                system[i, j] -= multiplier * system[k, j]
    return determinant


@jitable
def _gather_placed_neighbors(
    graph: CSRMatrix, vertex: int, points: Array, is_placed: Array, neighbors: Array, system: Array
) -> int:
    """Fill `neighbors` for `vertex`, write their scatter matrix to `system`, and return their count."""
    dim = points.shape[1]
    count = 0
    for entry in range(graph.indptr[vertex], graph.indptr[vertex + 1]):
        if is_placed[graph.cols[entry]]:
            for i in range(dim):
                neighbors[count, i] = points[graph.cols[entry], i]
            neighbors[count, dim] = graph.values[entry]
            count += 1
    for i in range(dim):
        neighbors[count, i] = 0
        for k in range(count):
            neighbors[count, i] += neighbors[k, i] / count
        for k in range(count):
            neighbors[k, i] -= neighbors[count, i]
        for j in range(i + 1):
            inner_product = 0.0
            for k in range(count):
                inner_product += neighbors[k, i] * neighbors[k, j]
            system[i, j] = inner_product
            system[j, i] = inner_product
    return count


@jitable
def _refine_point(neighbors: Array, point: Array, system: Array, step_count: int) -> float:
    """Take damped Gauss-Newton steps on `point` in place. Return the RMS residual of its distances."""
    dim = point.size
    squared_residual = 0.0
    pass_count = step_count + 1 if len(neighbors) > 0 else 0  # The last pass only evaluates the residual.
    for step in range(pass_count):
        system[:] = 0
        squared_residual = 0.0
        for k in range(len(neighbors)):
            squared_distance = FLOAT64_MIN_DENOMINATOR
            for i in range(dim):
                squared_distance += (point[i] - neighbors[k, i]) ** 2
            residual = neighbors[k, dim] - sqrt(squared_distance)
            squared_residual += residual * residual
            for i in range(dim):
                system[i, dim] += (point[i] - neighbors[k, i]) * residual / sqrt(squared_distance)
                for j in range(dim):
                    system[i, j] += (
                        (point[i] - neighbors[k, i]) * (point[j] - neighbors[k, j]) / squared_distance
                    )
        if step < step_count:
            for i in range(dim):
                system[i, i] += _TRILATERATION_MIN_DAMPING + squared_residual / (
                    neighbors[0, dim] ** 2 + squared_residual + FLOAT64_MIN_DENOMINATOR
                )
            _solve_small_system(system)
            for i in range(dim):
                point[i] += system[i, dim]
    return sqrt(squared_residual / max(len(neighbors), 1))


@jitable
def _trilaterate_point(neighbors: Array, count: int, system: Array, candidates: Array) -> tuple[float, float]:
    """Write to `candidates` the best position on each side of the hyperplane that best fits the neighbors.

    `system` must contain their scatter matrix. Return the two RMS residuals. The better candidate is first.
    """
    dim = candidates.shape[1]
    squared_height = 0.0  # Of the point above the hyperplane, whose normal is eigenvector 0.
    eigenvalues, eigenvectors = np.linalg.eigh(system[:, :dim].copy())
    candidates[:] = 0
    for axis in range(dim):
        coordinate = 0.0
        for k in range(count):
            projection = 0.0
            squared_excess = neighbors[k, dim] ** 2
            for i in range(dim):
                projection += neighbors[k, i] * eigenvectors[i, axis]
                squared_excess -= neighbors[k, i] ** 2
            coordinate -= projection * squared_excess / 2
            # The mask adds the mean over the neighbors only once.
            squared_height += squared_excess / count * (axis == 0)
        if axis > 0 and eigenvalues[axis] > _TRILATERATION_RANK_TOLERANCE * eigenvalues[-1]:
            coordinate /= eigenvalues[axis]
        else:
            coordinate = 0.0
        squared_height -= coordinate * coordinate
        for i in range(dim):
            candidates[0, i] += coordinate * eigenvectors[i, axis]
    for i in range(dim):
        normal_offset = sqrt(max(squared_height, 0)) * eigenvectors[i, 0]
        upper = candidates[0, i] + normal_offset
        lower = candidates[0, i] - normal_offset
        candidates[0, i] = upper
        candidates[1, i] = lower

    upper_residual = _refine_point(neighbors[:count], candidates[0], system, _TRILATERATION_STEP_COUNT)
    lower_residual = _refine_point(neighbors[:count], candidates[1], system, _TRILATERATION_STEP_COUNT)
    upper_row = 0 if upper_residual <= lower_residual else 1
    for i in range(dim):
        upper = candidates[0, i] + neighbors[count, i]
        lower = candidates[1, i] + neighbors[count, i]
        candidates[upper_row, i] = upper
        candidates[1 - upper_row, i] = lower
    return min(upper_residual, lower_residual), max(upper_residual, lower_residual)


@jitable
def _is_reflection_distinguishable(points: Array, is_placed: Array, candidates: Array, margin: float) -> bool:
    """Return whether any placed point is closer to one candidate than to the other, by about `margin`.

    If none is, the choice between the candidates only reflects the whole layout.
    """
    dim = points.shape[1]
    separation = 0.0
    for i in range(dim):
        separation += abs(candidates[0, i] - candidates[1, i])
    if separation <= margin:
        return False
    for vertex in range(len(points)):
        if is_placed[vertex]:
            difference = 0.0
            for i in range(dim):
                difference += (points[vertex, i] - candidates[0, i]) ** 2 - (
                    points[vertex, i] - candidates[1, i]
                ) ** 2
            if abs(difference) > margin * separation:
                return True
    return False


@jitable
def _compute_placement_priority(system: Array, count: int, degree: int, typical_distance: float) -> float:
    """Return the regularized determinant of the scatter matrix of `count` neighbors, which is in `system`."""
    if count == 0:
        return 0.0
    for i in range(len(system)):
        tie_breaker = 1 + count + _PLACEMENT_DEGREE_WEIGHT * min(degree, _PLACEMENT_MAX_DEGREE)
        system[i, i] += _PLACEMENT_SCATTER_RIDGE * typical_distance**2 * tie_breaker
    return _solve_small_system(system)


@kernel
def place_points_incrementally(
    graph: CSRMatrix,
    points: Array,
    is_placed: Array,
    typical_distance: float,
    tolerance: float,
    seed_vertex: int,
    prefer_reflection: bool,
) -> bool:
    """Place the remaining `points`. The next is always the one whose placed neighbors span the most volume.

    If both candidates of a point have an RMS residual within `tolerance`, the better one is tried first, or
    the other one if `prefer_reflection` is True. The search backtracks if a later point exceeds `tolerance`.
    Return False if the search fails or reaches its limit.
    """
    point_count, dim = points.shape
    indptr = graph.indptr
    neighbors = np.zeros((point_count + 1, dim + 1))
    system = np.zeros((dim, dim + 1))
    candidates = np.empty((2, dim))
    alternatives = np.empty_like(points)  # The candidate of each placed point that is not in use.
    placed_neighbor_counts = np.zeros(point_count, np.int64)
    priorities = np.zeros(point_count)
    priorities[seed_vertex] = _PLACEMENT_SEED_PRIORITY

    # Slicing a one-item list gives an empty list whose item type Numba can infer.
    heap = [(0.0, 0)][:0]  # Items are (-priority, vertex). Stale ones are skipped.
    placement_stack = [0][:0]
    branch_depths = [0][:0]  # The positions in `placement_stack` that have an untried alternative.
    for vertex in range(point_count):
        heappush(heap, (-priorities[vertex], vertex))
    changed_vertices = [vertex for vertex in range(point_count) if is_placed[vertex]]
    initial_count = len(changed_vertices)
    remaining_attempts = _PLACEMENT_ATTEMPTS_PER_POINT * point_count

    # Each pass places a point or backtracks, and backtracking stops when `remaining_attempts` is negative.
    while initial_count + len(placement_stack) < point_count:
        # Update the priorities around the points that were just placed or removed.
        for changed in changed_vertices:
            for entry in range(indptr[changed], indptr[changed + 1]):
                neighbor = graph.cols[entry] + 0  # The addition widens int32 to the heap's int64.
                placed_neighbor_counts[neighbor] += 1 if is_placed[changed] else -1
                count = placed_neighbor_counts[neighbor]
                is_power_of_two = count & (count - 1) == 0
                needs_update = count < _PLACEMENT_UPDATE_LIMIT_PER_DIMENSION * dim or is_power_of_two
                if needs_update and not is_placed[neighbor]:
                    count = _gather_placed_neighbors(graph, neighbor, points, is_placed, neighbors, system)
                    degree = indptr[neighbor + 1] - indptr[neighbor]
                    priorities[neighbor] = _compute_placement_priority(
                        system, count, degree, typical_distance
                    )
                    heappush(heap, (-priorities[neighbor], neighbor))

        key, vertex = heappop(heap)
        while is_placed[vertex] or -key != priorities[vertex]:
            key, vertex = heappop(heap)
        count = _gather_placed_neighbors(graph, vertex, points, is_placed, neighbors, system)
        residual, reflected_residual = _trilaterate_point(neighbors, count, system, candidates)
        if count < min(dim, initial_count + len(placement_stack)):
            tolerance = (
                inf  # This point can rotate freely, so later residuals do not indicate a wrong branch.
            )
        remaining_attempts -= 1

        if residual > tolerance:
            # Remove the points placed after the latest branch, and switch that branch to its alternative.
            if remaining_attempts < 0 or not branch_depths:
                return False
            heappush(heap, (key, vertex))
            branch_depth = branch_depths.pop()
            changed_vertices = [0][:0]
            while len(placement_stack) > branch_depth + 1:
                removed = placement_stack.pop()
                changed_vertices.append(removed)
                is_placed[removed] = False
                heappush(heap, (-priorities[removed], removed))
            for i in range(dim):
                points[placement_stack[-1], i] = alternatives[placement_stack[-1], i]
            continue

        chosen = 0
        if reflected_residual <= tolerance < inf and _is_reflection_distinguishable(
            points, is_placed, candidates, _PLACEMENT_REFLECTION_MARGIN * tolerance
        ):
            branch_depths.append(len(placement_stack))
            if prefer_reflection:
                chosen = 1
        for i in range(dim):
            points[vertex, i] = candidates[chosen, i]
            alternatives[vertex, i] = candidates[1 - chosen, i]
        is_placed[vertex] = True
        placement_stack.append(vertex)
        changed_vertices = [vertex]
    return True


@kernel
def reflect_misplaced_points(graph: CSRMatrix, points: Array, is_free: Array, ratio: float) -> int:
    """Move free `points` to their trilaterated positions, and return the number of moved points.

    A point moves if its residual there is below `ratio` times its residual at the nearest local minimum.
    """
    point_count, dim = points.shape
    neighbors = np.zeros((point_count + 1, dim + 1))
    system = np.zeros((dim, dim + 1))
    candidates = np.empty((2, dim))
    is_placed = np.ones(point_count, np.bool_)
    local_minimum = np.empty(dim)
    moved_count = 0
    for vertex in range(point_count):
        count = _gather_placed_neighbors(graph, vertex, points, is_placed, neighbors, system)
        if is_free[vertex] and count > 0:
            residual = _trilaterate_point(neighbors, count, system, candidates)[0]
            for i in range(dim):
                local_minimum[i] = points[vertex, i] - neighbors[count, i]
            local_residual = _refine_point(
                neighbors[:count], local_minimum, system, _TRILATERATION_STEP_COUNT
            )
            if residual < ratio * local_residual - _REFLECTION_MIN_IMPROVEMENT:
                moved_count += 1
                for i in range(dim):
                    points[vertex, i] = candidates[0, i]
    return moved_count

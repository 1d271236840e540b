"""The maximum-determinant completion of a chordal pattern, stored as one regression for each variable.

The matrix is interpreted as a covariance. Each variable is a linear combination of its later neighbors plus
independent noise. The coefficients form the sparse LDLᵀ factorization of the inverse.
"""

import numpy as np

from kernels.runtime.array_types import Array
from kernels.runtime.jit import jitable, kernel
from kernels.runtime.parallel import parallel_kernel, partition_by_cost
from kernels.semidefinite.chordal import OrderedPattern, gather_block

# A conditional variance is zero if it is below this value times the clique size and the squared norm of the
# regression, which amplifies rounding errors. Empirical.
_CLIQUE_PIVOT_TOLERANCE = 1e-13
# In a semidefinite block, a variable of zero variance has zero covariances. A larger covariance than this
# marks the clique for an eigenvalue check. Empirical.
_CLIQUE_COVARIANCE_TOLERANCE = 1e-10
# Smaller correlations are set to zero. The square of this value is still normal, so products avoid slow
# subnormal numbers.
_MIN_NONZERO_CORRELATION = 1e-150


@jitable
def _apply_sweep_operator(block: Array, pivot: int, size: int, is_swept: Array) -> None:
    """Sweep `block` on `pivot`. Each unswept row then has its regression on the swept variables."""
    inverse_pivot = 1 / block[pivot, pivot]
    for i in range(size):
        if not is_swept[i] and i != pivot:
            multiplier = block[i, pivot] * inverse_pivot
            for j in range(size):
                block[i, j] -= multiplier * block[pivot, j]
            block[i, pivot] = multiplier
    is_swept[pivot] = True


@parallel_kernel
def _regress_cliques(
    supernode_start: int,
    supernode_stop: int,
    supernode_bounds: Array,
    indptr: Array,
    cols: Array,
    values: Array,
    coefficients: Array,
    maybe_indefinite: Array,
) -> None:
    """Write the `coefficients` of each supernode's variables, and mark the cliques that may be indefinite.

    A variable with zero conditional variance is not used as a regressor, so singular blocks are supported.
    """
    max_clique_size = 0
    for supernode in range(supernode_start, supernode_stop):
        vertex = supernode_bounds[supernode]
        max_clique_size = max(max_clique_size, indptr[vertex + 1] - indptr[vertex])
    block = np.empty((max_clique_size, max_clique_size))
    is_swept = np.empty(max_clique_size, np.bool_)
    is_visited = np.empty(max_clique_size, np.bool_)

    for supernode in range(supernode_start, supernode_stop):
        vertex = supernode_bounds[supernode]
        supernode_size = supernode_bounds[supernode + 1] - vertex
        size = indptr[vertex + 1] - indptr[vertex]
        gather_block(indptr, cols, values, cols[indptr[vertex] : indptr[vertex + 1]], block)
        is_swept[:] = False
        is_visited[:] = False
        for position in range(size - 1, -1, -1):
            pivot = position
            if position >= supernode_size:
                # The separator's variables are swept first, in decreasing order of conditional variance.
                pivot = -1
                for i in range(supernode_size, size):
                    if not is_visited[i] and (pivot < 0 or block[i, i] > block[pivot, pivot]):
                        pivot = i
            is_visited[pivot] = True

            squared_norm = 1.0
            for j in range(size):
                if is_swept[j]:
                    squared_norm += block[pivot, j] ** 2
            is_singular = block[pivot, pivot] <= _CLIQUE_PIVOT_TOLERANCE * size * squared_norm
            if position < supernode_size:
                row_start = indptr[vertex + pivot]
                coefficients[row_start] = 0 if is_singular else block[pivot, pivot]
                for j in range(pivot + 1, size):
                    coefficients[row_start + j - pivot] = block[pivot, j] if is_swept[j] else 0.0
            if is_singular:
                for j in range(size):
                    if not is_swept[j] and abs(block[pivot, j]) > _CLIQUE_COVARIANCE_TOLERANCE:
                        maybe_indefinite[supernode] = True
            else:
                _apply_sweep_operator(block, pivot, size, is_swept)


def compute_regressions(pattern: OrderedPattern) -> tuple[Array, Array]:
    """Return the regression coefficients, and the supernodes whose cliques may be indefinite.

    Each diagonal value of `pattern` must be 1 or 0. The coefficients have the layout of ``pattern.values``,
    with the noise variances on the diagonal.
    """
    supernode_bounds = pattern.supernode_bounds
    coefficients = np.empty(pattern.values.size)
    maybe_indefinite = np.zeros(supernode_bounds.size - 1, bool)
    clique_sizes = np.diff(pattern.indptr)[supernode_bounds[:-1]]
    cumulative_costs = np.r_[0, np.cumsum(clique_sizes**3)]
    _regress_cliques(
        partition_by_cost(cumulative_costs, cumulative_costs[-1]),
        supernode_bounds,
        pattern.indptr,
        pattern.cols,
        pattern.values,
        coefficients,
        maybe_indefinite,
    )
    return coefficients, np.flatnonzero(maybe_indefinite)


@jitable
def _substitute_regression(
    vertex: int, indptr: Array, cols: Array, coefficients: Array, weights: Array
) -> float:
    """Replace `vertex` by its regression in the linear combination `weights`. Return the new L1 norm."""
    weight = weights[vertex]
    weights[vertex] = 0
    l1_norm = 0.0
    for entry in range(indptr[vertex] + 1, indptr[vertex + 1]):
        weights[cols[entry]] += weight * coefficients[entry]
        l1_norm += abs(weights[cols[entry]])
    return l1_norm


@parallel_kernel
def compute_covariances(
    pair_start: int,
    pair_stop: int,
    indptr: Array,
    cols: Array,
    values: Array,
    coefficients: Array,
    pairs: Array,
    covariances: Array,
) -> None:
    """Write the covariance of each pair of variables to `covariances`. `pairs` is overwritten.

    Each side of a pair is a linear combination of variables. The earlier side is repeatedly replaced by its
    regression, until both lie in one clique, whose covariances are known.
    """
    weights = np.zeros((2, indptr.size - 1))
    for k in range(pair_start, pair_stop):
        vertices = pairs[k]
        weights[0, vertices[0]] = 1
        weights[1, vertices[1]] = 1
        is_nonzero = True
        # Each pass moves one vertex to its parent. At a root, `l1_norm` is 0, which ends the loop.
        while is_nonzero and vertices[0] != vertices[1]:
            side = 0 if vertices[0] < vertices[1] else 1
            vertex = vertices[side]
            l1_norm = _substitute_regression(vertex, indptr, cols, coefficients, weights[side])
            vertices[side] = cols[min(indptr[vertex] + 1, indptr[vertex + 1] - 1)]
            is_nonzero = l1_norm > _MIN_NONZERO_CORRELATION

        covariance = 0.0
        if is_nonzero:
            for i in cols[indptr[vertices[0]] : indptr[vertices[0] + 1]]:
                for entry in range(indptr[i], indptr[i + 1]):
                    j = cols[entry]
                    mirror_count = int(
                        i != j
                    )  # A stored entry also represents (j, i), unless it is diagonal.
                    covariance += values[entry] * (
                        weights[0, i] * weights[1, j] + mirror_count * weights[0, j] * weights[1, i]
                    )
        covariances[k] = covariance

        for side in range(2):
            for entry in range(indptr[vertices[side]], indptr[vertices[side] + 1]):
                weights[side, cols[entry]] = 0


@kernel
def fill_dense_correlations(
    indptr: Array, cols: Array, values: Array, coefficients: Array, matrix: Array
) -> None:
    """Write the completion, in elimination order, to the zero-initialized `matrix`."""
    for vertex in range(len(matrix) - 1, -1, -1):
        row = matrix[vertex, vertex:]
        for entry in range(indptr[vertex] + 1, indptr[vertex + 1]):
            neighbor_row = matrix[cols[entry], vertex:]
            coefficient = coefficients[entry]
            for k in range(row.size):
                row[k] += coefficient * neighbor_row[k]
        for entry in range(indptr[vertex], indptr[vertex + 1]):
            matrix[vertex, cols[entry]] = values[entry]
        for k in range(row.size):
            correlation = row[k] if abs(row[k]) > _MIN_NONZERO_CORRELATION else 0
            matrix[vertex + k, vertex] = correlation
            row[k] = correlation

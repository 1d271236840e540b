"""Condition each row of a table on a local Gaussian, which is fitted to the row's nearest neighbors."""

from typing import NamedTuple

import numpy as np

from kernels.gaussian.cholesky_conditioning import PIVOT_BLOCK_SIZE, condition_gaussian, fit_gaussian
from kernels.linalg.small_matrices import allocate_matrix, allocate_vector
from kernels.runtime.array_types import Array
from kernels.runtime.jit import inlined
from kernels.runtime.parallel import parallel_kernel, partition_evenly
from kernels.runtime.simd import WIDE_VECTOR, fma, load, load_scalar, make_constant, pad_columns, splat, store

# The weight of the global covariance in each local covariance. Empirical.
_GLOBAL_COVARIANCE_WEIGHT = 0.35
# The weight of an imputed entry in the distance between rows. A known entry has weight 1. Empirical.
_IMPUTED_DISTANCE_WEIGHT = 0.5
# Added to the diagonal of each local covariance, to keep it positive definite in float32. Empirical.
_MIN_LOCAL_VARIANCE = 1e-5
# Standardized values are clipped to this magnitude, so that squared distances are finite in float32.
_MAX_NEIGHBOR_QUERY_MAGNITUDE = 1e6
# One lane for each of the reference rows whose distances are computed together.
_ROW_BLOCK_VECTOR = make_constant(32)


class _ReferenceRows(NamedTuple):
    """The complete rows that are searched for neighbors, in float32.

    Attributes
    ----------
    rows : ndarray
        The rows, zero-padded to a multiple of ``len(WIDE_VECTOR)`` columns.
    blocks : ndarray of shape (blocks, columns, len(_ROW_BLOCK_VECTOR))
        The same rows in transposed blocks. The last block is padded with rows of infinity.
    shared_covariance : ndarray
        The term that is added to every local covariance.
    """

    rows: Array
    blocks: Array
    shared_covariance: Array


def compute_local_moments(
    initial_estimate: Array,
    known: Array,
    reference_indices: Array,
    reference: Array,
    covariance: Array,
    neighbor_count: int,
) -> tuple[Array, Array]:
    """Return the conditional means and variances of standardized rows under their local Gaussians.

    Parameters
    ----------
    initial_estimate : ndarray of shape (m, d)
        The rows, with their missing entries imputed.
    known : ndarray of bool, of shape (m, d)
        The mask of known entries.
    reference_indices : ndarray of int, of shape (m,)
        The index of each row in `reference`, or -1. A row is excluded from its own neighbors.
    reference : ndarray of shape (n, d)
        The complete rows to search. The means are clipped to the range of each column.
    covariance : ndarray of shape (d, d)
        The global covariance.
    neighbor_count : int
        The number of neighbors of each row, less than n.
    """
    reference_count, column_count = reference.shape
    limit = _MAX_NEIGHBOR_QUERY_MAGNITUDE
    rows = pad_columns(initial_estimate.clip(-limit, limit), len(WIDE_VECTOR), np.float32)
    weights = pad_columns(np.where(known, 1, _IMPUTED_DISTANCE_WEIGHT), len(WIDE_VECTOR), np.float32)
    reference_rows = _build_reference_rows(reference, covariance)
    cost = initial_estimate.size * (reference_count + column_count * (neighbor_count + column_count))
    row_bounds = partition_evenly(len(rows), cost)
    _condition_on_neighbors(row_bounds, rows, weights, reference_indices, reference_rows, neighbor_count)
    means = rows[:, :column_count].clip(reference.min(axis=0), reference.max(axis=0))
    variances = weights[:, :column_count].clip(0)
    return means, variances


def _build_reference_rows(reference: Array, covariance: Array) -> _ReferenceRows:
    """Convert the `reference` rows and the global `covariance` to the layout that the kernel uses."""
    row_count, column_count = reference.shape
    rows = pad_columns(reference, len(WIDE_VECTOR), np.float32)
    block_size = len(_ROW_BLOCK_VECTOR)
    transposed = pad_columns(reference.T, block_size, np.float32)
    transposed[:, row_count:] = np.inf
    blocks = transposed.reshape(column_count, -1, block_size).transpose(1, 0, 2).copy()
    dim = rows.shape[1]
    ridge = _MIN_LOCAL_VARIANCE * np.eye(column_count)
    shared_covariance = np.zeros((dim, dim), np.float32)
    shared_covariance[:column_count, :column_count] = _GLOBAL_COVARIANCE_WEIGHT * covariance + ridge
    return _ReferenceRows(rows, blocks, shared_covariance)


@parallel_kernel
def _condition_on_neighbors(
    row_start: int,
    row_stop: int,
    rows: Array,
    weights: Array,
    reference_indices: Array,
    reference: _ReferenceRows,
    neighbor_count: int,
) -> None:
    """Overwrite `rows` with conditional means, and `weights` (1 at known entries) with variances."""
    dim = rows.shape[1]  # The column count with padding.
    column_count = reference.blocks.shape[1]
    samples = allocate_matrix(dim, neighbor_count)
    cholesky_factor = allocate_matrix(dim, column_count + PIVOT_BLOCK_SIZE)
    known_indices = np.empty(dim, np.int64)
    # The search returns one extra neighbor, because it may find the row itself.
    distances = allocate_vector(neighbor_count + 1 + len(_ROW_BLOCK_VECTOR))
    neighbor_indices = np.empty(neighbor_count + 1, np.int64)
    sample_weights = allocate_vector(neighbor_count)
    for k in range(neighbor_count):
        sample_weights[k] = 1
    for i in range(row_start, row_stop):
        for k in range(neighbor_count + 1):
            distances[k] = np.inf
            neighbor_indices[k] = 0
        _find_nearest_rows(rows[i], weights[i], reference.blocks, distances, neighbor_indices)

        skipped_count = 0
        for k in range(neighbor_count):
            if neighbor_indices[k] == reference_indices[i]:
                skipped_count = 1
            for t in range(0, dim, len(WIDE_VECTOR)):
                offset = neighbor_indices[k + skipped_count] * dim + t
                store(samples, k * dim + t, load(reference.rows, offset, WIDE_VECTOR))
        mean, covariance = fit_gaussian(samples, sample_weights, neighbor_count)
        for t in range(0, dim * dim, len(WIDE_VECTOR)):
            local_term = load(covariance, t, WIDE_VECTOR)
            shared_term = load(reference.shared_covariance, t, WIDE_VECTOR)
            store(covariance, t, fma(1 - _GLOBAL_COVARIANCE_WEIGHT, local_term, shared_term))

        # List the known columns without branching, and replace the weights with the prior variances.
        known_count = 0
        for t in range(column_count):
            known_indices[known_count] = t
            known_count += weights[i, t] == 1
            weights[i, t] = covariance[t, t]
        indices = known_indices[:known_count]
        condition_gaussian(
            covariance, _MIN_LOCAL_VARIANCE, indices, rows[i], mean, weights[i], cholesky_factor
        )
        for t in range(0, dim, len(WIDE_VECTOR)):
            store(rows, i * dim + t, load(mean, t, WIDE_VECTOR))


@inlined
def _find_nearest_rows(
    row: Array, weights: Array, blocks: Array, distances: Array, neighbor_indices: Array
) -> None:
    """Write the indices of the rows of `blocks` that are nearest to `row` to `neighbor_indices`, in order.

    `distances` has the weighted squared distance of each neighbor, initially infinity, followed by
    workspace for one block.
    """
    count = neighbor_indices.size
    block_size = len(_ROW_BLOCK_VECTOR)
    for block in range(len(blocks)):
        block_distances = splat(0, blocks, _ROW_BLOCK_VECTOR)
        for j in range(blocks.shape[1]):
            column = load(blocks, (block * blocks.shape[1] + j) * block_size, _ROW_BLOCK_VECTOR)
            difference = column - splat(load_scalar(row, j), blocks, _ROW_BLOCK_VECTOR)
            block_distances = fma(load_scalar(weights, j), difference * difference, block_distances)
        store(distances, count, block_distances)
        for t in range(block_size):
            distance = distances[np.uint64(count + t)]
            if distance < load_scalar(distances, count - 1):
                for k in range(count - 1, -1, -1):  # One step of insertion sort.
                    if k == 0 or load_scalar(distances, k - 1) <= distance:
                        distances[k] = distance
                        neighbor_indices[k] = block * block_size + t
                        break
                    distances[k] = load_scalar(distances, k - 1)
                    neighbor_indices[k] = load_scalar(neighbor_indices, k - 1)

"""Singular value thresholding of the unfoldings of dense tensors, through their Gram matrices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from kernels.runtime.array_types import Array
from kernels.runtime.parallel import map_in_threads

# A tensor is split into chunks of about this many elements, which balance across threads better than whole
# unfoldings do. The split is independent of the thread count. Empirical.
_UNFOLDING_CHUNK_SIZE = 2**17
_UNFOLDING_MAX_CHUNK_COUNT = 8
# Estimated multiply-adds of an n x n eigendecomposition, divided by n**3. It sets the thread count.
_UNFOLDING_EIGH_COST = 10


class _UnfoldingChunk(NamedTuple):
    """A view of some columns of a wide unfolding, or some rows of a tall one, with `axis` moved first."""

    axis: int
    view: Array
    is_wide: bool


def shrink_unfoldings(
    tensors: Sequence[Array], thresholds: Sequence[float], unpenalized_counts: Sequence[int]
) -> None:
    """Soft-threshold the singular values of the unfolding of ``tensors[axis]`` along each axis, in place.

    The leading ``unpenalized_counts[axis]`` singular values are hard-thresholded instead.
    """
    chunks = [chunk for axis, tensor in enumerate(tensors) for chunk in _split_unfolding(tensor, axis)]
    shape = tensors[0].shape
    size = tensors[0].size
    product_cost = size * sum(shape)
    eigh_cost = _UNFOLDING_EIGH_COST * sum(min(length, size // length) ** 3 for length in shape)

    def compute_axis_factors(axis: int) -> tuple[Array, Array]:
        gram: Any = sum(gram for chunk, gram in zip(chunks, grams, strict=True) if chunk.axis == axis)
        return _compute_unfolding_shrinkage_factors(gram, thresholds[axis], unpenalized_counts[axis])

    def shrink_chunk(chunk_index: int) -> None:
        chunk = chunks[chunk_index]
        matrix = matrices[chunk_index]
        left, right = factors[chunk.axis]
        if chunk.is_wide:
            np.matmul(left, right @ matrix, out=matrix)
        else:
            np.matmul(matrix @ left, right, out=matrix)
        if not np.may_share_memory(matrix, chunk.view):
            chunk.view[...] = matrix.reshape(chunk.view.shape)

    matrices, grams = zip(*map_in_threads(_compute_chunk_matrix_and_gram, chunks, product_cost), strict=True)
    factors = map_in_threads(compute_axis_factors, range(len(tensors)), eigh_cost)
    map_in_threads(shrink_chunk, range(len(chunks)), product_cost)


def shrink_matrices(matrices: Array, threshold: float) -> Array:
    """Return a stack of real or complex matrices with their singular values soft-thresholded."""
    count, row_count, column_count = matrices.shape
    if row_count > column_count:
        return shrink_matrices(matrices.mT, threshold).mT

    def shrink_matrix(matrix: Array) -> Array:
        matrix = np.ascontiguousarray(matrix if matrix.imag.any() else matrix.real)
        left, right = _compute_unfolding_shrinkage_factors(matrix @ matrix.conj().T, threshold, 0)
        return left @ (right.conj() @ matrix)

    cost = count * row_count**2 * (_UNFOLDING_EIGH_COST * row_count + column_count)
    return np.array(map_in_threads(shrink_matrix, matrices, cost))


def _split_unfolding(tensor: Array, axis: int) -> list[_UnfoldingChunk]:
    """Split the unfolding of `tensor` along `axis` across its longer dimension."""
    view = np.moveaxis(tensor, axis, 0)
    is_wide = len(view) ** 2 < view.size
    split_axis = 1 if is_wide else 0
    chunk_count = min(
        1 + view.size // _UNFOLDING_CHUNK_SIZE, view.shape[split_axis], _UNFOLDING_MAX_CHUNK_COUNT
    )
    return [_UnfoldingChunk(axis, chunk, is_wide) for chunk in np.array_split(view, chunk_count, split_axis)]


def _compute_chunk_matrix_and_gram(chunk: _UnfoldingChunk) -> tuple[Array, Array]:
    """Return `chunk` as a matrix, which may be a copy, and its term of the smaller Gram matrix."""
    matrix = chunk.view.reshape(len(chunk.view), -1)
    gram = matrix @ matrix.T if chunk.is_wide else matrix.T @ matrix
    return matrix, gram


def _compute_unfolding_shrinkage_factors(
    gram: Array, threshold: float, unpenalized_count: int
) -> tuple[Array, Array]:
    """Return two factors of the symmetric matrix that thresholds an unfolding with this `gram` matrix."""
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    rank = np.count_nonzero(eigenvalues > threshold**2)
    singular_values = np.sqrt(eigenvalues[::-1][:rank])
    singular_vectors = eigenvectors[:, ::-1][:, :rank].copy()
    gains = 1 - threshold / singular_values
    gains[:unpenalized_count] = 1
    return singular_vectors * gains, singular_vectors.T

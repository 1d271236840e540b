"""Initial tensor trains: a small random one, the mean, and the TT-SVD of the zero-filled tensor."""

from collections.abc import Sequence
from math import ceil, sqrt

import numpy as np
from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.linalg.sparse_products import multiply_sparse, multiply_sparse_transposed
from kernels.linalg.tall_matrices import orthogonalize_against_basis
from kernels.runtime.array_types import Array
from kernels.runtime.simd import pad_columns
from kernels.tensor.index_tree import TreeLevel
from kernels.tensor.train_contraction import INTERFACE_LANES, extend_interfaces, sum_outer_products
from kernels.tensor.train_model import TensorTrain

# Root mean square of a random initial train, relative to that of the data. Empirical.
_TT_RANDOM_INIT_SCALE = 0.03
# The spectral start saturates values at this multiple of their root mean square. Empirical.
_TT_SPECTRAL_SATURATION = 0.5
# Maximum number of blocks in the Krylov basis. Empirical.
_TT_SVD_LANCZOS_BLOCK_COUNT = 8
# Relative and absolute size of the noise that keeps each Lanczos block at full rank. Empirical.
_TT_SVD_RELATIVE_NOISE = 1e-8
_TT_SVD_ABSOLUTE_NOISE = 1e-100


def make_small_random_train(observed: Observed, ranks: Sequence[int], rng: Generator) -> TensorTrain:
    """Return a random train whose entries are much smaller than the observed values."""
    return TensorTrain.make_random(
        observed.shape, ranks, rng, _TT_RANDOM_INIT_SCALE * observed.root_mean_square
    )


def make_mean_train(observed: Observed) -> TensorTrain:
    """Return the constant tensor with the mean of the observed values."""
    cores = [np.ones((1, axis_length, 1)) for axis_length in observed.shape]
    cores[0] *= observed.values.mean(dtype=float)
    return TensorTrain(tuple(cores))


def compute_spectral_train(
    observed: Observed, values: Array, ranks: Sequence[int], rng: Generator
) -> TensorTrain:
    """Return the sparse TT-SVD of `values` after a smooth saturation that preserves their norm.

    The entries of a low-rank tensor are products, and so have heavy tails. In a sparse sample, the top
    eigenvectors then localize on the few largest entries, and a solver that starts there fits only those.
    """
    root_mean_square = np.linalg.norm(values) / sqrt(values.size)
    if root_mean_square == 0:
        return compute_sparse_tt_svd(observed, values, ranks, rng)
    saturated = values / np.sqrt(1 + (values / (_TT_SPECTRAL_SATURATION * root_mean_square)) ** 2)
    saturated *= np.linalg.norm(values) / np.linalg.norm(saturated)
    return compute_sparse_tt_svd(observed, saturated, ranks, rng)


def make_descent_start(
    observed: Observed, start: TensorTrain | None, ranks: tuple[int, ...], rng: Generator, plain: bool
) -> TensorTrain:
    """Return the initial train of a gradient method. Its cores are balanced unless `plain` is True.

    Without `start`, it is a small random train if `plain` is True, and otherwise a spectral start plus such a
    train, which seeds the weak components.
    """
    if start is not None:
        train = start.resize_ranks(ranks, rng)
        return train if plain else train.balance_cores()
    if plain:
        return make_small_random_train(observed, ranks, rng)
    train = compute_spectral_train(observed, observed.values, ranks, rng)
    # Sampling noise inflates the TT-SVD of sparse data, most of all on the observed entries.
    estimate_norm = float(np.linalg.norm(train.predict(*observed.indices)))
    train = train.apply_scale(observed.norm / max(estimate_norm, observed.norm))
    noise = make_small_random_train(observed, ranks, rng)
    return train.add_train(noise).truncate_ranks(ranks).balance_cores()


def compute_sparse_tt_svd(
    observed: Observed, values: Array, ranks: Sequence[int], rng: Generator
) -> TensorTrain:
    """Return the TT-SVD of the tensor with `values` at the indices of `observed`, without forming it.

    The cores are computed from the last axis to the first. Each entry has a projection: its value times its
    slices of the cores found so far. A core consists of the top eigenvectors of an unfolding's Gram matrix.
    Sampling inflates each entry's product with itself until it dominates that matrix, so the excess is
    subtracted.
    """
    indices = observed.indices
    entries = np.arange(observed.size, dtype=np.int32)
    # is_new_prefix[k] marks the entries that differ from the previous entry in their first k indices.
    is_new_prefix = [entries == 0]
    for index in indices:
        is_new_prefix.append(is_new_prefix[-1] | (index != np.roll(index, 1)))

    projections = pad_columns(values[:, None], INTERFACE_LANES)
    reversed_cores = []
    for axis in range(len(indices) - 1, 0, -1):
        axis_length = observed.shape[axis]
        right_rank = ranks[axis + 1]
        unfolding = _build_projected_unfolding(observed, projections, is_new_prefix, axis, right_rank)
        level = TreeLevel(entries, indices[axis], observed.size, axis_length)
        self_products = sum_outer_products(level, projections, projections)[:right_rank, :, :right_rank]
        diagonal_blocks = (1 - observed.density) * self_products.transpose(1, 0, 2)
        basis = _compute_top_eigenvectors(unfolding, diagonal_blocks, ranks[axis], rng)
        core = basis.T.reshape(-1, axis_length, right_rank)
        reversed_cores.append(core)
        projections = extend_interfaces(projections, core.T, entries, indices[axis])

    level = TreeLevel(entries, indices[0], observed.size, observed.shape[0])
    slice_sums = level.index_sum_matrix @ projections[:, : ranks[1]]
    return TensorTrain((slice_sums[None] / observed.density, *reversed_cores[::-1]))


def _build_projected_unfolding(
    observed: Observed, projections: Array, is_new_prefix: list[Array], axis: int, right_rank: int
) -> Observed:
    """Return the sums of `projections` as a sparse matrix.

    It has a row for each distinct prefix of the indices before `axis`, and `right_rank` columns for each
    index on `axis`.
    """
    group_starts = np.flatnonzero(is_new_prefix[axis + 1])
    row_starts = np.flatnonzero(is_new_prefix[axis][group_starts])
    cols = observed.indices[axis][group_starts, None] * right_rank + np.arange(right_rank, dtype=np.int32)
    if group_starts.size < len(projections):
        projections = np.add.reduceat(projections, group_starts)
    return Observed.from_csr(
        shape=(row_starts.size, observed.shape[axis] * right_rank),
        indptr=right_rank * np.append(row_starts, group_starts.size),
        trailing_indices=(cols.ravel(),),
        values=projections[:, :right_rank].ravel(),
    )


def _compute_top_eigenvectors(matrix: Observed, diagonal_blocks: Array, count: int, rng: Generator) -> Array:
    """Return the top `count` eigenvectors of ``matrix.T @ matrix - block_diag(*diagonal_blocks)``.

    This uses block Lanczos, since subspace iteration would also converge to large negative eigenvalues.
    """
    dimension = matrix.shape[1]
    block_width = min(ceil(count / INTERFACE_LANES) * INTERFACE_LANES, dimension)
    basis_width = min(dimension, _TT_SVD_LANCZOS_BLOCK_COUNT * block_width)
    block = rng.standard_normal((dimension, block_width))
    basis = np.empty((dimension, 0))
    images = np.empty((dimension, 0))
    while basis.shape[1] < basis_width:
        block = orthogonalize_against_basis(block[:, : basis_width - basis.shape[1]], basis)
        image = multiply_sparse_transposed(
            matrix, matrix.values, multiply_sparse(matrix, matrix.values, block)
        )
        correction = diagonal_blocks @ block.reshape(len(diagonal_blocks), -1, block.shape[1])
        image = image - correction.reshape(block.shape)
        basis = np.hstack([basis, block])
        images = np.hstack([images, image])
        noise_std = _TT_SVD_RELATIVE_NOISE * np.abs(image).max() + _TT_SVD_ABSOLUTE_NOISE
        block = image + noise_std * rng.standard_normal(image.shape)
    ritz_vectors = np.linalg.eigh(basis.T @ images).eigenvectors
    return basis @ ritz_vectors[:, ::-1][:, :count]

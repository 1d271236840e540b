"""Fit a Gaussian to a small set of samples, and condition it on the known entries of one vector.

Arrays are float32 and column-major, and the dimension is a multiple of ``len(WIDE_VECTOR)``. A layer is a
set of samples with a mean of its own, such as a color component. All layers share one covariance.
"""

import numpy as np

from kernels.linalg.small_matrices import allocate_matrix, multiply_factors
from kernels.runtime.array_types import Array
from kernels.runtime.jit import jitable
from kernels.runtime.simd import WIDE_VECTOR, fma, load, load_scalar, splat, store

# The number of pivots that `condition_gaussian` eliminates at a time. Its code is unrolled for this value.
PIVOT_BLOCK_SIZE = 4


@jitable
def fit_gaussian(samples: Array, weights: Array, covariance_sample_count: int) -> tuple[Array, Array]:
    """Return the weighted mean of each layer, and the sum of the layers' weighted covariances.

    `samples` has ``weights.size`` consecutive columns for each layer. Only its first
    `covariance_sample_count` columns contribute to the covariance.
    """
    dim = samples.shape[0]
    sample_count = weights.size
    means = allocate_matrix(dim, samples.shape[1] // sample_count)
    centered = allocate_matrix(dim, covariance_sample_count)
    weight_sum = np.float32(0)
    for weight in weights:
        weight_sum += weight
    for layer in range(means.shape[1]):
        for t in range(0, dim, len(WIDE_VECTOR)):
            offset = layer * sample_count * dim + t
            mean = splat(0, samples, WIDE_VECTOR)
            for k in range(sample_count):
                fraction = load_scalar(weights, k) / weight_sum
                mean = fma(fraction, load(samples, offset + k * dim, WIDE_VECTOR), mean)
            store(means, layer * dim + t, mean)
            for k in range(min(sample_count, covariance_sample_count - layer * sample_count)):
                sqrt_fraction = splat(np.sqrt(load_scalar(weights, k) / weight_sum), samples, WIDE_VECTOR)
                deviation = load(samples, offset + k * dim, WIDE_VECTOR) - mean
                store(centered, offset + k * dim, sqrt_fraction * deviation)
    return means, multiply_factors(centered, centered)


@jitable
def condition_gaussian(
    covariance: Array,
    min_pivot: float,
    known_indices: Array,
    values: Array,
    means: Array,
    variances: Array,
    factor: Array,
) -> None:
    """Condition `means` and `variances`, in place, on the entries `known_indices` of `values`.

    This is a partial Cholesky factorization of the covariance C. For each known index p in turn, with L the
    factor so far, r = C[:, p] - L L[p]ᵀ and s = 1 / sqrt(r[p]), it computes::

        l = s r                          # The next column of L.
        z = s (values[p] - means[p])     # The standardized innovation.
        means += z l
        variances -= l²

    Four pivots p0 to p3 are processed at a time, and cij is the entry pi of the column lj.

    `values` and `means` have one column for each layer. `min_pivot` is a lower bound of r[p] in exact
    arithmetic. `factor` is workspace for L, with ``known_indices.size + PIVOT_BLOCK_SIZE`` columns.
    """
    dim = len(covariance)
    max_index = known_indices.size - 1
    for k in range(0, known_indices.size, PIVOT_BLOCK_SIZE):
        # A partial block repeats the last pivot, with s = 0.
        p0 = load_scalar(known_indices, k)
        p1 = load_scalar(known_indices, min(k + 1, max_index))
        p2 = load_scalar(known_indices, min(k + 2, max_index))
        p3 = load_scalar(known_indices, min(k + 3, max_index))
        _compute_schur_columns(covariance, factor, k, p0, p1, p2, p3)
        offset0 = k * dim
        offset1 = (k + 1) * dim
        offset2 = (k + 2) * dim
        offset3 = (k + 3) * dim

        # Factorize the 4 x 4 block of the pivots.
        s0 = _compute_inverse_sqrt(load_scalar(factor, offset0 + p0), min_pivot, True)
        c10 = load_scalar(factor, offset0 + p1) * s0
        c20 = load_scalar(factor, offset0 + p2) * s0
        c30 = load_scalar(factor, offset0 + p3) * s0
        pivot1 = load_scalar(factor, offset1 + p1) - c10 * c10
        s1 = _compute_inverse_sqrt(pivot1, min_pivot, k + 1 <= max_index)
        c21 = (load_scalar(factor, offset1 + p2) - c20 * c10) * s1
        c31 = (load_scalar(factor, offset1 + p3) - c30 * c10) * s1
        pivot2 = load_scalar(factor, offset2 + p2) - c20 * c20 - c21 * c21
        s2 = _compute_inverse_sqrt(pivot2, min_pivot, k + 2 <= max_index)
        c32 = (load_scalar(factor, offset2 + p3) - c30 * c20 - c31 * c21) * s2
        pivot3 = load_scalar(factor, offset3 + p3) - c30 * c30 - c31 * c31 - c32 * c32
        s3 = _compute_inverse_sqrt(pivot3, min_pivot, k + 3 <= max_index)

        # Compute the four columns of L, and update the variances.
        for t in range(0, dim, len(WIDE_VECTOR)):
            l0 = load(factor, offset0 + t, WIDE_VECTOR) * splat(s0, factor, WIDE_VECTOR)
            r1 = fma(-c10, l0, load(factor, offset1 + t, WIDE_VECTOR))
            l1 = r1 * splat(s1, factor, WIDE_VECTOR)
            r2 = fma(-c20, l0, load(factor, offset2 + t, WIDE_VECTOR))
            r2 = fma(-c21, l1, r2)
            l2 = r2 * splat(s2, factor, WIDE_VECTOR)
            r3 = fma(-c30, l0, load(factor, offset3 + t, WIDE_VECTOR))
            r3 = fma(-c31, l1, r3)
            r3 = fma(-c32, l2, r3)
            l3 = r3 * splat(s3, factor, WIDE_VECTOR)
            store(factor, offset0 + t, l0)
            store(factor, offset1 + t, l1)
            store(factor, offset2 + t, l2)
            store(factor, offset3 + t, l3)
            store(variances, t, load(variances, t, WIDE_VECTOR) - l0 * l0 - l1 * l1 - l2 * l2 - l3 * l3)

        # Update the mean of each layer.
        for layer_offset in range(0, means.size, dim):
            residual0 = load_scalar(values, layer_offset + p0) - load_scalar(means, layer_offset + p0)
            z0 = residual0 * s0
            residual1 = load_scalar(values, layer_offset + p1) - load_scalar(means, layer_offset + p1)
            z1 = (residual1 - c10 * z0) * s1
            residual2 = load_scalar(values, layer_offset + p2) - load_scalar(means, layer_offset + p2)
            z2 = (residual2 - c20 * z0 - c21 * z1) * s2
            residual3 = load_scalar(values, layer_offset + p3) - load_scalar(means, layer_offset + p3)
            z3 = (residual3 - c30 * z0 - c31 * z1 - c32 * z2) * s3
            for t in range(0, dim, len(WIDE_VECTOR)):
                mean = load(means, layer_offset + t, WIDE_VECTOR)
                mean = fma(z0, load(factor, offset0 + t, WIDE_VECTOR), mean)
                mean = fma(z1, load(factor, offset1 + t, WIDE_VECTOR), mean)
                mean = fma(z2, load(factor, offset2 + t, WIDE_VECTOR), mean)
                mean = fma(z3, load(factor, offset3 + t, WIDE_VECTOR), mean)
                store(means, layer_offset + t, mean)


@jitable
def _compute_schur_columns(
    covariance: Array, factor: Array, column_count: int, p0: int, p1: int, p2: int, p3: int
) -> None:
    """Append the columns r = C[:, p] - L L[p]ᵀ of the Schur complement to `factor`, for p = `p0` to `p3`.

    C is `covariance`, and L is the first `column_count` columns of `factor`.
    """
    dim = len(covariance)
    for t in range(0, dim, len(WIDE_VECTOR)):
        r0 = load(covariance, p0 * dim + t, WIDE_VECTOR)
        r1 = load(covariance, p1 * dim + t, WIDE_VECTOR)
        r2 = load(covariance, p2 * dim + t, WIDE_VECTOR)
        r3 = load(covariance, p3 * dim + t, WIDE_VECTOR)
        offset = 0
        for _ in range(column_count):
            column = load(factor, offset + t, WIDE_VECTOR)
            r0 = fma(-load_scalar(factor, offset + p0), column, r0)
            r1 = fma(-load_scalar(factor, offset + p1), column, r1)
            r2 = fma(-load_scalar(factor, offset + p2), column, r2)
            r3 = fma(-load_scalar(factor, offset + p3), column, r3)
            offset += dim
        store(factor, offset + t, r0)
        store(factor, offset + dim + t, r1)
        store(factor, offset + 2 * dim + t, r2)
        store(factor, offset + 3 * dim + t, r3)


@jitable
def _compute_inverse_sqrt(pivot: float, min_pivot: float, is_active: bool) -> float:
    """Return ``1 / sqrt(max(pivot, min_pivot))`` if `is_active`, and otherwise 0, without branching."""
    return np.float32(is_active) / np.sqrt(max(np.float32(pivot), np.float32(min_pivot)))

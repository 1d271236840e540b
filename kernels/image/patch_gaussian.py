"""One pass of `nonlocal_gaussian`: match patches, fit a Gaussian to each group, condition and accumulate.

The planes form layers of ``patch.depth`` planes each. All layers share one mask and one covariance.
"""

from typing import NamedTuple

import numpy as np

from kernels.gaussian.cholesky_conditioning import PIVOT_BLOCK_SIZE, condition_gaussian, fit_gaussian
from kernels.image.patch_aggregation import StripAccumulator, add_patch, add_strips, allocate_strips
from kernels.image.patch_matching import PatchShape, find_nearest_patches, gather_patches, read_patch
from kernels.linalg.small_matrices import allocate_matrix, allocate_vector
from kernels.runtime.array_types import Array
from kernels.runtime.jit import jitable
from kernels.runtime.parallel import parallel_kernel
from kernels.runtime.simd import WIDE_VECTOR, fma, load, load_scalar, store

# The number of reference patches that one task processes. Empirical.
_PATCH_GAUSSIAN_BATCH_SIZE = 160

# A patch has the weight exp(-distance / bandwidth). The bandwidth is this fraction of the group's median
# distance, plus a minimum that keeps it positive. Empirical.
_PATCH_BANDWIDTH_FRACTION = 0.7
_MIN_PATCH_BANDWIDTH = 1e-3
# The lower limit of that exponent, which keeps the weights far from float32 underflow.
_MIN_PATCH_LOG_WEIGHT = -30.0

# A reference patch is skipped if its variance is below this multiple of the noise variance. Empirical.
_MIN_VARIANCE_RATIO = 1.44
# An estimate has the weight 1 / (variance + offset), so that no single patch dominates. Empirical.
_VARIANCE_OFFSET = 20.0
# The number of samples after those of the first layer that contribute to the covariance. Empirical.
_COLOR_SAMPLE_COUNT = 16

# Limits of the regularization, in terms of the mean squared Laplacian of the reference patch: its
# coefficient and an offset for the noise variance, and its coefficient for the trace per pixel. Empirical.
_NOISE_LIMIT_PER_LAPLACIAN_ENERGY = 0.15
_NOISE_LIMIT_OFFSET = 0.1
_TRACE_LIMIT_PER_LAPLACIAN_ENERGY = 1.5
# A value so large that neither limit applies.
_UNLIMITED_LAPLACIAN_ENERGY = 1e30


class PatchGroupParameters(NamedTuple):
    """The parameters of one pass.

    A sample covariance S is regularized to ``taper * S + trace(S) * prior + noise_variance * I``.

    Attributes
    ----------
    patch : PatchShape
        The shape of every patch.
    window_size : int
        The side length of the search window.
    group_size : int
        The number of nearest patches to which the Gaussian is fitted.
    estimated_patch_count : int
        The number of nearest patches whose missing pixels are estimated.
    taper, prior : ndarray
        Square float32 matrices, zero-padded to a multiple of ``len(WIDE_VECTOR)``.
    noise_variance : float
        In squared gray levels.
    is_regularization_limited : bool
        Whether the reference's mean squared Laplacian limits the prior and noise terms, which would blur a
        smooth gradient. This is unsuitable inside a hole, where the estimate is smooth for lack of data.
    """

    patch: PatchShape
    window_size: int
    group_size: int
    estimated_patch_count: int
    taper: Array
    prior: Array
    noise_variance: float
    is_regularization_limited: bool


def accumulate_group_estimates(
    planes: Array,
    known: Array,
    guide: Array,
    match_weights: Array,
    references: Array,
    parameters: PatchGroupParameters,
) -> Array:
    """Return the weighted sums of the estimates of `planes`, followed by one layer of sums of weights.

    `known`, `guide` and `match_weights` have one layer. The last two are passed to `find_nearest_patches`.
    """
    sums = np.zeros((len(planes) + len(known), *planes.shape[1:]), np.float32)
    strips = allocate_strips(
        sums.shape, references, parameters.patch, parameters.window_size, _PATCH_GAUSSIAN_BATCH_SIZE
    )
    task_bounds = np.arange(strips.batch_bounds.size)  # One task for each batch.
    _condition_groups(task_bounds, planes, known, guide, match_weights, references, parameters, strips)
    add_strips(strips, sums)
    return sums


@parallel_kernel
def _condition_groups(
    batch_start: int,
    batch_stop: int,
    planes: Array,
    known: Array,
    guide: Array,
    match_weights: Array,
    references: Array,
    parameters: PatchGroupParameters,
    strips: StripAccumulator,
) -> None:
    """Add the weighted estimates of the groups in ``range(batch_start, batch_stop)`` to `strips`."""
    patch = parameters.patch
    pixel_count = patch.depth * patch.height * patch.width
    dim = len(parameters.taper)  # The pixel count with padding.
    layer_count = len(planes) // len(known)
    cholesky_factor = allocate_matrix(dim, pixel_count + PIVOT_BLOCK_SIZE)
    values = allocate_matrix(dim, layer_count)
    estimate = allocate_matrix(dim, layer_count)
    patch_buffer = allocate_vector(dim)
    weights = allocate_vector(dim)
    known_indices = np.empty(dim, np.int64)
    for batch in range(batch_start, batch_stop):
        for reference in range(strips.batch_bounds[batch], strips.batch_bounds[batch + 1]):
            row = references[reference, 0]
            col = references[reference, 1]
            read_patch(guide, row * planes.shape[2] + col, patch, patch_buffer, 0)
            reference_variance = _compute_patch_variance(patch_buffer, pixel_count)
            if reference_variance < _MIN_VARIANCE_RATIO * parameters.noise_variance:
                continue

            # Fit the Gaussian of this reference's group.
            corners, distances = find_nearest_patches(
                guide, match_weights, row, col, patch, parameters.window_size, parameters.group_size
            )
            samples = gather_patches(planes, corners, patch, len(WIDE_VECTOR))
            if parameters.is_regularization_limited:
                laplacian_energy = _compute_laplacian_energy(patch_buffer, patch)
            else:
                laplacian_energy = _UNLIMITED_LAPLACIAN_ENERGY
            max_noise_variance = _NOISE_LIMIT_PER_LAPLACIAN_ENERGY * laplacian_energy + _NOISE_LIMIT_OFFSET
            noise_variance = min(parameters.noise_variance, max_noise_variance)
            max_trace = _TRACE_LIMIT_PER_LAPLACIAN_ENERGY * pixel_count * laplacian_energy
            means, covariance, variances = _fit_group_gaussian(
                samples, distances, parameters, max_trace, noise_variance
            )

            for k in range(min(parameters.estimated_patch_count, corners.size)):
                # List the known pixels of patch k, without branching.
                read_patch(known, corners[k], patch, patch_buffer, 0)
                known_count = 0
                for t in range(pixel_count):
                    known_indices[np.uint64(known_count)] = t
                    known_count += load_scalar(patch_buffer, t) > 0
                if known_count == pixel_count:
                    continue

                # Condition on them. In this step, `weights` stores the variances.
                for t in range(0, dim, len(WIDE_VECTOR)):
                    store(weights, t, load(variances, t, WIDE_VECTOR))
                    for layer in range(layer_count):
                        store(estimate, layer * dim + t, load(means, layer * dim + t, WIDE_VECTOR))
                        sample_offset = (layer * corners.size + k) * dim + t
                        store(values, layer * dim + t, load(samples, sample_offset, WIDE_VECTOR))
                indices = known_indices[:known_count]
                condition_gaussian(
                    covariance, noise_variance, indices, values, estimate, weights, cholesky_factor
                )

                # Accumulate the estimate, weighted by its precision. `values` is reused as a buffer.
                for t in range(dim):
                    variance = max(weights[t], np.float32(0))
                    weights[t] = np.float32(1) / (variance + np.float32(_VARIANCE_OFFSET))
                for layer in range(layer_count):
                    for t in range(0, dim, len(WIDE_VECTOR)):
                        mean = load(estimate, layer * dim + t, WIDE_VECTOR)
                        store(values, t, mean * load(weights, t, WIDE_VECTOR))
                    add_patch(strips, batch, layer, corners[k], patch, values, 0)
                add_patch(strips, batch, len(planes), corners[k], patch, weights, 0)


@jitable
def _compute_patch_variance(values: Array, size: int) -> float:
    """Return the variance of ``values[:size]``. Subtracting the first value limits cancellation."""
    total = np.float32(0)
    sum_of_squares = np.float32(0)
    for t in range(size):
        difference = load_scalar(values, t) - load_scalar(values, 0)
        total += difference
        sum_of_squares += difference * difference
    return sum_of_squares / size - (total / size) ** 2  # type: ignore[return-value]


@jitable
def _compute_laplacian_energy(values: Array, patch: PatchShape) -> float:
    """Return the mean squared Laplacian over the interior pixels of a patch."""
    total = np.float32(0)
    width = patch.width
    for plane in range(patch.depth):
        for row in range(plane * patch.height + 1, (plane + 1) * patch.height - 1):
            for t in range(row * width + 1, (row + 1) * width - 1):
                neighbor_sum = (
                    load_scalar(values, t - 1)
                    + load_scalar(values, t + 1)
                    + load_scalar(values, t - width)
                    + load_scalar(values, t + width)
                )
                total += (neighbor_sum - np.float32(4) * load_scalar(values, t)) ** 2
    interior_count = patch.depth * (patch.height - 2) * (width - 2)
    return total / max(interior_count, 1)  # type: ignore[return-value]


class _GroupGaussian(NamedTuple):
    """The mean of each layer, the covariance that the layers share, and its diagonal."""

    means: Array
    covariance: Array
    variances: Array


@jitable
def _fit_group_gaussian(
    samples: Array,
    distances: Array,
    parameters: PatchGroupParameters,
    max_trace: float,
    noise_variance: float,
) -> _GroupGaussian:
    """Fit the regularized Gaussian of a group. The coefficient of the prior is at most `max_trace`."""
    dim = len(samples)
    group_size = distances.size
    weights = np.empty(group_size, np.float32)
    bandwidth = _PATCH_BANDWIDTH_FRACTION * distances[group_size // 2] + _MIN_PATCH_BANDWIDTH
    for k in range(group_size):
        weights[k] = np.exp(np.float32(max(-distances[k] / bandwidth, _MIN_PATCH_LOG_WEIGHT)))
    covariance_sample_count = min(samples.shape[1], group_size + _COLOR_SAMPLE_COUNT)
    means, covariance = fit_gaussian(samples, weights, covariance_sample_count)

    trace = np.float32(0)
    variances = allocate_vector(dim)
    for t in range(dim):
        trace += covariance[t, t]
    for t in range(0, dim * dim, len(WIDE_VECTOR)):
        tapered = load(covariance, t, WIDE_VECTOR) * load(parameters.taper, t, WIDE_VECTOR)
        store(covariance, t, fma(min(trace, max_trace), load(parameters.prior, t, WIDE_VECTOR), tapered))
    for t in range(dim):
        covariance[t, t] += noise_variance
        variances[t] = covariance[t, t]
    return _GroupGaussian(means, covariance, variances)

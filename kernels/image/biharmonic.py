"""Biharmonic interpolation: minimize the squared Laplacian over the missing pixels, from coarse to fine."""

import numpy as np

from kernels.image.planes import PlanarImage, allocate_planes, compute_block_sums
from kernels.runtime.array_types import Array
from kernels.runtime.jit import jitable, kernel
from kernels.runtime.simd import FULL_VECTOR, LANES, fma, load, splat, store, sum_lanes

# The default limit of conjugate gradient (CG) iterations on each level of the pyramid. The coarser level
# has already determined all but the finest detail. Empirical.
_CG_ITERATIONS_PER_LEVEL = 40
# At the default limit, CG stops when the squared gradient norm per SIMD vector is below this. Empirical.
_BIHARMONIC_GRADIENT_TOL = 1e-4
# The number of rows of zeros above and below each plane.
_BIHARMONIC_PADDING_ROWS = 2


def interpolate_biharmonic(image: PlanarImage, max_iter: int = _CG_ITERATIONS_PER_LEVEL) -> Array:
    """Return the planes of `image` with the missing pixels interpolated.

    `max_iter` limits the CG iterations at full resolution. A hole of depth d needs about 3 d² of them to
    match the gradient at its boundary.
    """
    return allocate_planes(image.data.shape, _solve_coarse_to_fine(image.data, image.known, max_iter))


def _solve_coarse_to_fine(data: Array, known: Array, max_iter: int) -> Array:
    """Interpolate `data`, starting from the solution at half the resolution."""
    if known.all():  # Each plane has a known pixel, so the recursion ends at 1 x 1 at the latest.
        return data
    block_sums = compute_block_sums(data, 2, np.float32)
    known_counts = compute_block_sums(known, 2, np.float32)
    coarse_data = block_sums / np.maximum(known_counts, 1)
    coarse = _solve_coarse_to_fine(coarse_data, np.minimum(known_counts, 1), _CG_ITERATIONS_PER_LEVEL)

    # Each plane is padded with zeros, so that a neighbor is always at a fixed offset.
    channel_count, height, width = data.shape
    pitch = (width // LANES + 1) * LANES
    padding = _BIHARMONIC_PADDING_ROWS
    padded_planes = np.zeros((4, height + 2 * padding, pitch), np.float32)
    solution, missing, inside, degree = padded_planes
    interior = np.s_[padding:-padding, :width]
    inside[interior] = 1
    degree[interior] = 4
    for border in (degree[padding], degree[-1 - padding], degree[:, 0], degree[:, width - 1]):
        border -= 1

    interpolated = np.empty_like(data)
    for c in range(channel_count):
        missing[interior] = 1 - known[c]
        upsampled = coarse[c].repeat(2, axis=0).repeat(2, axis=1)[:height, :width]
        solution[interior] = data[c] + missing[interior] * upsampled
        vector_offsets = _find_vectors_near_missing(missing)
        workspace = np.zeros((4, solution.size), np.float32)
        _run_biharmonic_cg(solution, padded_planes[1:], pitch, vector_offsets, workspace, max_iter)
        interpolated[c] = solution[interior]
    return interpolated


def _find_vectors_near_missing(missing: Array) -> Array:
    """Return the offsets of the SIMD vectors in a padded plane that contain or adjoin a missing pixel."""
    vectors_per_row = missing.shape[1] // LANES
    has_missing = missing.reshape(-1, LANES) @ np.ones(LANES, np.float32) > 0
    shifts = (0, 1, -1, vectors_per_row, -vectors_per_row)
    is_near = np.logical_or.reduce([np.roll(has_missing, shift) for shift in shifts])
    padding_size = _BIHARMONIC_PADDING_ROWS * vectors_per_row
    is_near[:padding_size] = False
    is_near[-padding_size:] = False
    return LANES * np.flatnonzero(is_near)


@kernel
def _run_biharmonic_cg(
    solution: Array, stencil_planes: Array, pitch: int, vector_offsets: Array, workspace: Array, max_iter: int
) -> None:
    """Update the missing pixels of `solution` by CG, visiting only the vectors at `vector_offsets`.

    `stencil_planes` has the mask of missing pixels, the mask of pixels inside the image, and each pixel's
    number of neighbors. `workspace` has four planes of zeros.
    """
    missing = stencil_planes[0]
    inside = stencil_planes[1]
    degree = stencil_planes[2]
    gradient = workspace[0]
    direction = workspace[1]
    laplacian = workspace[2]
    bilaplacian = workspace[3]
    _apply_laplacian(solution, degree, inside, pitch, vector_offsets, laplacian)
    _apply_laplacian(laplacian, degree, missing, pitch, vector_offsets, gradient)
    # A higher iteration limit comes with a tighter tolerance. The exponent is empirical.
    tolerance = _BIHARMONIC_GRADIENT_TOL * (_CG_ITERATIONS_PER_LEVEL / max_iter) ** 4 * vector_offsets.size
    previous_squared_norm: float = np.float32(1)  # type: ignore[assignment]
    for _ in range(max_iter):
        squared_norm = _dot_at_offsets(gradient, gradient, vector_offsets)
        if squared_norm < tolerance:
            break
        for offset in vector_offsets:
            momentum = squared_norm / previous_squared_norm
            previous_direction = load(direction, offset, FULL_VECTOR)
            store(direction, offset, fma(momentum, previous_direction, load(gradient, offset, FULL_VECTOR)))
        _apply_laplacian(direction, degree, inside, pitch, vector_offsets, laplacian)
        _apply_laplacian(laplacian, degree, missing, pitch, vector_offsets, bilaplacian)
        step_size = -squared_norm / _dot_at_offsets(laplacian, laplacian, vector_offsets)
        previous_squared_norm = squared_norm
        for offset in vector_offsets:
            search_direction = load(direction, offset, FULL_VECTOR)
            store(solution, offset, fma(step_size, search_direction, load(solution, offset, FULL_VECTOR)))
            gradient_change = load(bilaplacian, offset, FULL_VECTOR)
            store(gradient, offset, fma(step_size, gradient_change, load(gradient, offset, FULL_VECTOR)))


@jitable
def _apply_laplacian(
    plane: Array, degree: Array, mask: Array, pitch: int, vector_offsets: Array, out: Array
) -> None:
    """Write the graph Laplacian of `plane`, multiplied by `mask`, to `out` at `vector_offsets`."""
    for offset in vector_offsets:
        neighbor_sum = (
            load(plane, offset - 1, FULL_VECTOR)
            + load(plane, offset + 1, FULL_VECTOR)
            + load(plane, offset - pitch, FULL_VECTOR)
            + load(plane, offset + pitch, FULL_VECTOR)
        )
        laplacian = load(degree, offset, FULL_VECTOR) * load(plane, offset, FULL_VECTOR) - neighbor_sum
        store(out, offset, laplacian * load(mask, offset, FULL_VECTOR))


@jitable
def _dot_at_offsets(a: Array, b: Array, vector_offsets: Array) -> float:
    """Return the inner product of `a` and `b` over the vectors at `vector_offsets`."""
    total = splat(0, a, FULL_VECTOR)
    for offset in vector_offsets:
        total = total + load(a, offset, FULL_VECTOR) * load(b, offset, FULL_VECTOR)
    return sum_lanes(total)

"""Find and extract similar patches in planes of shape (C, H, W) from `allocate_planes`.

A patch is identified by its corner: the flat offset of its top left pixel. Patch rows are copied as whole
SIMD vectors, so every array here needs padding after its end.
"""

from typing import NamedTuple

import numpy as np

from kernels.linalg.small_matrices import allocate_matrix
from kernels.runtime.array_types import Array
from kernels.runtime.jit import jitable
from kernels.runtime.simd import FULL_VECTOR, HALF_VECTOR, LANES, fma, load, load_scalar, splat, store

# A sort key is a float32 distance whose low bits are replaced by the candidate's index in the search window.
# This many bits index a window of 64 x 64.
_INDEX_BITS = 12
_MAX_DISTANCE_KEY = 2**31 - 1


class PatchShape(NamedTuple):
    """The number of planes, rows and columns of a patch."""

    depth: int
    height: int
    width: int


def choose_patch_shape(patch_size: int, planes: Array) -> PatchShape:
    """Return the shape of a square patch through all planes, limited to half the image along each axis."""
    depth, height, width = planes.shape
    return PatchShape(depth, min(patch_size, (height + 1) // 2), min(patch_size, (width + 1) // 2))


def make_reference_grid(
    planes: Array, patch: PatchShape, stride: int, shift: tuple[int, int] = (0, 0)
) -> Array:
    """Return the (row, column) of each patch of a grid that covers the image, sorted by row."""
    coordinates = []
    for image_length, patch_length, offset in zip(planes.shape[1:], patch[1:], shift, strict=True):
        step = max(min(stride, patch_length), 1)
        max_coordinate = image_length - patch_length
        coordinates.append(np.unique(np.r_[0, offset % step : max_coordinate : step, max_coordinate]))
    return np.stack(np.meshgrid(*coordinates, indexing="ij"), axis=-1).reshape(-1, 2)


@jitable
def find_nearest_patches(
    guide: Array, match_weights: Array, row: int, col: int, patch: PatchShape, window_size: int, count: int
) -> tuple[Array, Array]:
    """Return the corners and distances of the `count` patches nearest to the one at (`row`, `col`).

    They are sorted by distance, starting with that reference patch. The candidates are the positions in a
    square of `window_size`, at most 64, around it. A distance is the sum of squared differences in `guide`,
    each multiplied by `match_weights` at the reference's pixel.
    """
    height, width = guide.shape[1:]
    top = max(0, row - window_size // 2)
    left = max(0, col - window_size // 2)
    window_height = min(height - patch.height + 1, row + window_size - window_size // 2) - top
    window_width = min(width - patch.width + 1, col + window_size - window_size // 2) - left
    pitch = (window_width + LANES - 1) // LANES * LANES
    distances = np.empty((window_height, pitch), np.float32)
    _compute_patch_distances(guide, match_weights, row * width + col, patch, top * width + left, distances)

    # Nonnegative floats have the same order as their bit patterns. Adding 1 reserves the smallest keys for
    # the reference.
    distance_bits = distances.view(np.int32)
    keys = np.empty(window_height * pitch, np.int32)
    for k in range(keys.size):
        keys[k] = (((load_scalar(distance_bits, k) >> _INDEX_BITS) + 1) << _INDEX_BITS) + k
    for i in range(window_height):
        for j in range(window_width, pitch):
            keys[i * pitch + j] = _MAX_DISTANCE_KEY
    reference_index = (row - top) * pitch + col - left
    keys[reference_index] = reference_index

    nearest_keys = _select_smallest(keys, min(count, window_height * window_width))
    corners = np.empty(nearest_keys.size, np.int64)
    nearest_distances = np.empty(nearest_keys.size, np.float32)
    for k in range(nearest_keys.size):
        index = np.uint32(nearest_keys[k] & (2**_INDEX_BITS - 1))
        window_row = np.uint32(index // np.uint32(pitch))
        corners[k] = (top + window_row) * width + left + index - window_row * pitch
        nearest_distances[k] = load_scalar(distances, index)
    return corners, nearest_distances


@jitable
def _compute_patch_distances(
    guide: Array, match_weights: Array, corner: int, patch: PatchShape, window_corner: int, out: Array
) -> None:
    """Write the distances from the patch at `corner` to those of the window at `window_corner` to `out`."""
    plane_count, height, width = guide.shape
    # List the offsets of the pixels with a positive weight, without branching.
    pixel_offsets = np.empty(plane_count * patch.height * patch.width, np.int64)
    pixel_count = 0
    for plane in range(plane_count):
        for row in range(patch.height):
            for col in range(patch.width):
                pixel_offsets[pixel_count] = (plane * height + row) * width + col
                pixel_count += load_scalar(match_weights, corner + pixel_offsets[pixel_count]) > 0

    # Each pass computes one vector of distances in each of four rows. The last row may be repeated.
    row_count, pitch = out.shape
    for row0 in range(0, row_count, 4):
        row1 = min(row0 + 1, row_count - 1)
        row2 = min(row0 + 2, row_count - 1)
        row3 = min(row0 + 3, row_count - 1)
        for j in range(0, pitch, LANES):
            sum0 = sum1 = sum2 = sum3 = splat(0, guide, FULL_VECTOR)
            for k in range(pixel_count):
                pixel_offset = load_scalar(pixel_offsets, k)
                reference = splat(load_scalar(guide, corner + pixel_offset), guide, FULL_VECTOR)
                weight = load_scalar(match_weights, corner + pixel_offset)
                offset = window_corner + j + pixel_offset
                difference0 = load(guide, offset + row0 * width, FULL_VECTOR) - reference
                difference1 = load(guide, offset + row1 * width, FULL_VECTOR) - reference
                difference2 = load(guide, offset + row2 * width, FULL_VECTOR) - reference
                difference3 = load(guide, offset + row3 * width, FULL_VECTOR) - reference
                sum0 = fma(weight, difference0 * difference0, sum0)
                sum1 = fma(weight, difference1 * difference1, sum1)
                sum2 = fma(weight, difference2 * difference2, sum2)
                sum3 = fma(weight, difference3 * difference3, sum3)
            store(out, row0 * pitch + j, sum0)
            store(out, row1 * pitch + j, sum1)
            store(out, row2 * pitch + j, sum2)
            store(out, row3 * pitch + j, sum3)


@jitable
def _select_smallest(keys: Array, count: int) -> Array:
    """Return the `count` smallest of the distinct `keys`, sorted. Unlike sorting, counting vectorizes."""
    # Bisect for a threshold `high` that has at least `count` keys below it, and few more.
    low = 0
    high = _MAX_DISTANCE_KEY
    while high - low > 1:
        middle = (low + high) // 2
        count_below = _count_below(keys, keys.size, middle)
        if count_below < count:
            low = middle
        else:
            high = middle
            if count_below <= count + LANES:
                break

    # Collect those keys without branching.
    selected = np.empty(count + 2 * LANES + 1, np.int32)
    selected_count = 0
    for k in range(keys.size):
        selected[np.uint64(selected_count)] = load_scalar(keys, k)
        selected_count += load_scalar(keys, k) < high

    sorted_keys = np.empty(selected_count, np.int32)
    for k in range(selected_count):
        sorted_keys[_count_below(selected, selected_count, selected[k])] = selected[k]
    return sorted_keys[:count]


@jitable
def _count_below(keys: Array, size: int, threshold: int) -> int:
    """Count the elements of ``keys[:size]`` below `threshold`, in int32 so that a vector has more lanes."""
    count = np.int32(0)
    int32_threshold = np.int32(threshold)
    for k in range(size):
        count = np.int32(count + (load_scalar(keys, k) < int32_threshold))
    return count  # type: ignore[return-value]


@jitable
def read_patch(planes: Array, corner: int, patch: PatchShape, out: Array, out_offset: int) -> None:
    """Copy one patch to `out` at `out_offset`. Up to half a vector after it is overwritten too."""
    height, width = planes.shape[1:]
    for plane in range(patch.depth):
        for row in range(patch.height):
            for col in range(0, patch.width, len(HALF_VECTOR)):
                source = corner + (plane * height + row) * width + col
                store(out, out_offset + col, load(planes, source, HALF_VECTOR))
            out_offset += patch.width


@jitable
def gather_patches(planes: Array, corners: Array, patch: PatchShape, row_multiple: int) -> Array:
    """Return the patches as the columns of a matrix, zero-padded to a multiple of `row_multiple` rows.

    `planes` consists of layers of ``patch.depth`` planes. Each layer contributes one column per corner.
    """
    pixel_count = patch.depth * patch.height * patch.width
    layer_size = patch.depth * planes[0].size
    row_count = (pixel_count + row_multiple - 1) // row_multiple * row_multiple
    out = allocate_matrix(row_count, planes.size // layer_size * corners.size)
    column_offset = 0
    for layer_offset in range(0, planes.size, layer_size):
        for corner in corners:
            read_patch(planes, layer_offset + corner, patch, out, column_offset)
            for padding_offset in range(column_offset + pixel_count, column_offset + row_count + 1, LANES):
                store(out, padding_offset, splat(0, planes, FULL_VECTOR))
            column_offset += row_count
    return out

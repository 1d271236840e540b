"""Accumulate overlapping patch estimates into an image."""

from math import ceil
from typing import NamedTuple

import numpy as np

from kernels.image.patch_matching import PatchShape
from kernels.image.planes import allocate_planes
from kernels.runtime.array_types import Array
from kernels.runtime.jit import jitable
from kernels.runtime.simd import HALF_VECTOR, LANES, load, store

# The half vector at offset k has k trailing zeros, and ones before them.
_LANE_MASK_TABLE = np.repeat(np.array([1, 0], np.float32), len(HALF_VECTOR))
# A batch has at least one reference patch per this many image columns, which limits the memory of the
# strips of a wide image. Empirical.
_MAX_STRIP_COLUMNS_PER_REFERENCE = 8


class StripAccumulator(NamedTuple):
    """Partial sums for batches of reference patches, each over the strip of rows that its patches can cover.

    The batches are independent of the thread count, so the summation order and the result are too.

    Attributes
    ----------
    batch_bounds : ndarray
        Batch b has the references in ``range(batch_bounds[b], batch_bounds[b + 1])``.
    first_rows : ndarray
        The image row at which the strip of each batch starts.
    sums : ndarray of shape (batches, planes, rows, columns)
        The strips.
    """

    batch_bounds: Array
    first_rows: Array
    sums: Array


def allocate_strips(
    shape: tuple[int, ...], references: Array, patch: PatchShape, window_size: int, batch_size: int
) -> StripAccumulator:
    """Return zeroed strips for planes of this `shape`, with about `batch_size` references in each batch.

    `references` has the (row, column) of each reference patch, sorted by row.
    """
    plane_count, height, width = shape
    batch_size = max(batch_size, width // _MAX_STRIP_COLUMNS_PER_REFERENCE)
    batch_count = 2 * ceil(len(references) / (2 * batch_size))
    batch_bounds = np.unique(np.arange(batch_count + 1) * len(references) // batch_count)
    min_rows = references[batch_bounds[:-1], 0]
    max_rows = references[batch_bounds[1:] - 1, 0]
    strip_height = min(int((max_rows - min_rows).max()) + window_size + patch.height, height)
    first_rows = (min_rows - window_size // 2).clip(0, height - strip_height)
    # The padding keeps a vector that extends past the last row out of the next batch's strip.
    padding_rows = ceil(LANES / width)
    sums = allocate_planes((len(first_rows), plane_count, strip_height + padding_rows, width))
    return StripAccumulator(batch_bounds, first_rows, sums)


@jitable
def add_patch(
    strips: StripAccumulator,
    batch: int,
    first_plane: int,
    corner: int,
    patch: PatchShape,
    values: Array,
    values_offset: int,
) -> None:
    """Add the patch at `values_offset` in `values` to the strip of `batch`, at the image offset `corner`."""
    sums = strips.sums
    plane_count, strip_height, width = sums.shape[1:]
    origin = ((batch * plane_count + first_plane) * strip_height - strips.first_rows[batch]) * width + corner
    for col in range(0, patch.width, len(HALF_VECTOR)):
        excess_lanes = max(len(HALF_VECTOR) + col - patch.width, 0)
        lane_mask = load(_LANE_MASK_TABLE, excess_lanes, HALF_VECTOR)
        source = values_offset + col
        for plane in range(patch.depth):
            for row in range(patch.height):
                target = origin + (plane * strip_height + row) * width + col
                total = load(sums, target, HALF_VECTOR) + lane_mask * load(values, source, HALF_VECTOR)
                store(sums, target, total)
                source += patch.width


def add_strips(strips: StripAccumulator, sums: Array) -> None:
    """Add the strips, in batch order, to the `sums` of the whole image."""
    for first_row, strip in zip(strips.first_rows, strips.sums, strict=True):
        target = sums[:, first_row : first_row + strip.shape[1]]
        target += strip[:, : target.shape[1]]

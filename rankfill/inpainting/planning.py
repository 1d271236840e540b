"""Plan how to fill an image from a coarse map of its missing pixels, for NumPy and Dask arrays alike.

Images and masks have shape (H, W, C). A mask may have a single channel.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.ndimage import distance_transform_cdt, maximum_filter

from kernels.image.biharmonic import interpolate_biharmonic
from kernels.image.driver import InpaintingMethod
from kernels.image.planes import IntensityScale, PlanarImage, compute_block_sums
from kernels.runtime.array_types import Array
from kernels.runtime.blas import limit_blas_threads
from rankfill.inpainting.tiling import CELL_SIZE, Box, Tile, plan_tile_batches

# A cell at least this many cells from a known pixel is interpolated, not filled from patches. Empirical.
_MAX_PATCH_DEPTH = 5
# A cell with more missing pixels than this gets one more cell of margin. Empirical.
_WIDE_MARGIN_MISSING_COUNT = CELL_SIZE**2 // 4
# The coarse interpolation uses a cell if its count of known pixels exceeds this fraction of the largest
# count in its 3 x 3 neighborhood. Empirical.
_MIN_COARSE_KNOWN_RATIO = 0.8
# The iteration limit of the coarse interpolation. Empirical.
_COARSE_FILL_MAX_ITER = 400
# The number of random pixels from which the intensity scale of a tiled image is estimated. Empirical.
_INTENSITY_SAMPLE_SIZE = 20_000
# If at most this many of them are known in a channel, all its known pixels are used instead. Empirical.
_INSUFFICIENT_SAMPLE_SIZE = _INTENSITY_SAMPLE_SIZE // 50
# The number of rows that are processed at a time, which limits the size of temporary arrays. Empirical.
_BAND_HEIGHT = 8 * CELL_SIZE


def count_missing_per_cell(image: Array, missing: Array, corner: tuple[int, int] = (0, 0)) -> Array:
    """Return the number of missing pixels by channel and cell, and check that the known pixels are finite.

    `corner` is the position of `image` in a larger image, for the error message.
    """
    if image.dtype.kind == "f":
        is_valid = np.isfinite(image) | missing
        if not is_valid.all():
            row, col, channel = map(int, np.unravel_index(is_valid.argmin(), image.shape))
            index: tuple[int, ...] = (row + corner[0], col + corner[1])
            if image.shape[2] > 1:
                index = (*index, channel)
            value = image[row, col, channel]
            raise ValueError(f"image must be finite at known pixels, got {value} at index {index}.")
    return compute_block_sums(missing.transpose(2, 0, 1), CELL_SIZE, np.uint16)


def sum_known_per_cell(image: Array, missing: Array) -> Array:
    """Return the sum of the known pixels by channel and cell."""
    band_sums = []
    for top in range(0, len(image), _BAND_HEIGHT):
        band = slice(top, top + _BAND_HEIGHT)
        planes = np.where(missing[band], 0, image[band]).transpose(2, 0, 1)
        band_sums.append(compute_block_sums(planes, CELL_SIZE, float))
    return np.concatenate(band_sums, axis=1)


def write_pixels(target: Array, values: Array, where: Array | bool = True) -> None:
    """Copy `values` to `target` where the mask is true, rounding them unless `target` has a float dtype."""
    if target.dtype.kind != "f":
        values = values.round()
    np.copyto(target, values, casting="unsafe", where=where)


class CoarseFill(NamedTuple):
    """A smooth interpolation for the cells that are too deep in a hole for patches.

    Attributes
    ----------
    cells : ndarray of bool, of shape (rows, columns, channels)
        The mask of those cells.
    values : ndarray of shape (rows, columns, channels)
        The interpolated value at the center of every cell.
    origin : tuple of int
        The (row, column) of the first cell of both arrays in the whole image's grid.
    """

    cells: Array
    values: Array
    origin: tuple[int, int] = (0, 0)

    def crop_to_box(self, box: Box) -> Self | None:
        """Return the cells that overlap or adjoin the pixels in `box`, or None if none of them is deep."""
        rows, cols = box
        top = max(rows.start // CELL_SIZE - 1, 0)
        left = max(cols.start // CELL_SIZE - 1, 0)
        cell_box = np.s_[top : rows.stop // CELL_SIZE + 2, left : cols.stop // CELL_SIZE + 2]
        if not self.cells[cell_box].any():
            return None
        return type(self)(self.cells[cell_box], self.values[cell_box], (top, left))

    def fill_pixels(self, pixels: Array, missing: Array, box: Box) -> Array:
        """Fill the deep cells in the `pixels` of `box`, in place, and return the updated `missing`."""
        remaining = missing.copy()
        rows = np.arange(box[0].start, box[0].stop) - CELL_SIZE * self.origin[0]
        cols = np.arange(box[1].start, box[1].stop) - CELL_SIZE * self.origin[1]
        for top in range(0, rows.size, _BAND_HEIGHT):
            band = slice(top, top + _BAND_HEIGHT)
            is_deep = self.cells[rows[band] // CELL_SIZE][:, cols // CELL_SIZE]
            if is_deep.any():
                row_values = _interpolate_cells(self.values, rows[band])
                values = _interpolate_cells(row_values.swapaxes(0, 1), cols).swapaxes(0, 1)
                write_pixels(pixels[band], values, is_deep)
                remaining[band] &= ~is_deep
        return remaining


def _interpolate_cells(cell_values: Array, pixel_indices: Array) -> Array:
    """Interpolate linearly along the first axis, from the centers of cells to those of pixels."""
    max_index = len(cell_values) - 1
    positions = ((pixel_indices + 0.5) / CELL_SIZE - 0.5).clip(0, max_index)
    integer_parts, fractions = np.divmod(positions, 1)
    cell_indices = integer_parts.astype(int)
    low = cell_values[cell_indices]
    high = cell_values[np.minimum(cell_indices + 1, max_index)]
    return low + (high - low) * fractions[:, None, None]


class InpaintingPlan(NamedTuple):
    """The work that fills an image.

    Attributes
    ----------
    batches : list of list of Tile
        The tiles, in batches that are each filled by one call of `inpaint_tiles`.
    coarse_fill : CoarseFill or None
        The interpolation of deep holes, if there are any. It is applied before the tiles are filled.
    scale : IntensityScale or None
        The scale that all tiles share. It is None if there is no tile, or one tile is the whole image.
    area : int
        The number of pixels in the cells that are filled from patches.
    """

    batches: list[list[Tile]]
    coarse_fill: CoarseFill | None
    scale: IntensityScale | None
    area: int


def plan_inpainting(
    image: Any, missing: Any, missing_counts: Array, compute_known_sums: Callable[[], Array]
) -> InpaintingPlan:
    """Plan the tiles of `image`. It and `missing` may be Dask arrays.

    `missing_counts` is their `count_missing_per_cell`. `compute_known_sums` returns their
    `sum_known_per_cell`, and is called only if there is a deep hole.
    """
    cell_heights = np.bincount(np.arange(image.shape[0]) // CELL_SIZE)
    cell_widths = np.bincount(np.arange(image.shape[1]) // CELL_SIZE)
    known_counts = np.outer(cell_heights, cell_widths) - missing_counts
    is_channel_empty = ~known_counts.any(axis=(1, 2))
    if is_channel_empty.all():
        raise ValueError("image has no known pixel.")
    if is_channel_empty.any():
        raise ValueError(f"image has no known pixel in channel {is_channel_empty.argmax()}.")

    # A cell's depth is its chessboard distance from the nearest cell with a known pixel.
    depth = np.array([distance_transform_cdt(counts == 0) for counts in known_counts])
    is_deep = depth >= _MAX_PATCH_DEPTH
    coarse_fill = None
    if is_deep.any():
        coarse_fill = _build_coarse_fill(is_deep, compute_known_sums(), known_counts)

    base_margins = np.where(missing_counts > _WIDE_MARGIN_MISSING_COUNT, 2, 1)
    needs_patches = (missing_counts > 0) & ~is_deep
    margins = np.where(needs_patches, base_margins + depth, 0).max(axis=0)
    batches = plan_tile_batches(margins, image.shape)
    scale = None
    if batches and [tile.shape for tile in batches[0]] != [image.shape[:2]]:
        scale = _estimate_intensity_scale(image, missing)
    area = int(np.count_nonzero(margins)) * CELL_SIZE**2
    return InpaintingPlan(batches, coarse_fill, scale, area)


def _build_coarse_fill(is_deep: Array, known_sums: Array, known_counts: Array) -> CoarseFill:
    """Interpolate the means of the cells. All arguments have shape (channels, rows, columns)."""
    # The known pixels of a cell on the boundary of a hole are off center, and would bias the gradient there.
    is_reliable = known_counts > _MIN_COARSE_KNOWN_RATIO * maximum_filter(known_counts, (1, 3, 3))
    cell_means = known_sums / np.maximum(known_counts, 1)
    coarse_image = PlanarImage.from_image(cell_means.transpose(1, 2, 0), is_reliable.transpose(1, 2, 0))
    values = coarse_image.to_image(interpolate_biharmonic(coarse_image, _COARSE_FILL_MAX_ITER))
    return CoarseFill(is_deep.transpose(1, 2, 0), values)


def _estimate_intensity_scale(image: Any, missing: Any) -> IntensityScale:
    """Return one scale for all tiles, from a random sample of the known pixels."""
    rng = np.random.default_rng(0)
    rows = rng.integers(image.shape[0], size=_INTENSITY_SAMPLE_SIZE)
    cols = rng.integers(image.shape[1], size=_INTENSITY_SAMPLE_SIZE)
    values = _gather_pixels(image, rows, cols)
    is_missing = np.broadcast_to(_gather_pixels(missing, rows, cols), values.shape)
    channels = []
    for channel in range(image.shape[2]):
        sample = values[~is_missing[:, channel], channel]
        if sample.size <= _INSUFFICIENT_SAMPLE_SIZE:
            mask_channel = channel if missing.shape[2] > 1 else 0
            sample = np.asarray(image[..., channel][~missing[..., mask_channel]])
        channels.append(sample)
    return IntensityScale.from_channels(channels)


def _gather_pixels(array: Any, rows: Array, cols: Array) -> Array:
    """Return the pixels at (`rows`, `cols`). A Dask array needs ``vindex`` for pointwise indexing."""
    indexer = getattr(array, "vindex", array)
    return np.asarray(indexer[rows, cols])


def inpaint_tiles(
    batch: list[Tile],
    pixels: list[Array],
    masks: list[Array],
    scale: IntensityScale | None,
    run_passes: InpaintingMethod,
) -> list[Array]:
    """Return the filled core of each tile, given the `pixels` and missing-pixel `masks` of its padded box."""
    stacked = PlanarImage.from_image(np.concatenate(pixels), ~np.concatenate(masks), scale)
    with limit_blas_threads():
        for planes, remaining_fraction in run_passes(stacked, interpolate_biharmonic(stacked)):
            if remaining_fraction == 0:
                filled = stacked.to_image(planes)
    cores = []
    top = 0
    for tile in batch:
        cores.append(filled[top:][tile.relative_core])
        top += tile.shape[0]
    return cores

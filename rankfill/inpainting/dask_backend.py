"""`inpaint` for Dask arrays. Tiles are planned for the whole image, so chunks do not affect the result."""

from collections import defaultdict
from functools import partial
from itertools import product
from math import ceil
from typing import Any

import dask.array as da
import numpy as np
from dask import compute, delayed

from kernels.image.driver import InpaintingMethod
from kernels.image.planes import IntensityScale
from kernels.runtime.array_types import Array
from rankfill.inpainting.planning import (
    CoarseFill,
    count_missing_per_cell,
    inpaint_tiles,
    plan_inpainting,
    sum_known_per_cell,
    write_pixels,
)
from rankfill.inpainting.tiling import CELL_SIZE, Box, Tile, get_box_shape, intersect_boxes

type _PixelsAndMask = tuple[Array, Array]
type _ChunkIndex = tuple[int, ...]


class _ChunkGrid:
    """An image and its mask, rechunked to a regular grid of whole cells with all channels in each chunk.

    Attributes
    ----------
    image, missing : dask.array.Array
        The rechunked arrays.
    pixel_chunks, mask_chunks : ndarray of Delayed
        Their chunks, as 2-D grids.
    indices : list of tuple
        The index of each chunk, in row-major order.
    """

    def __init__(self, image: Any, missing: Any) -> None:
        self._chunk_height = ceil(max(image.chunks[0]) / CELL_SIZE) * CELL_SIZE
        self._chunk_width = ceil(max(image.chunks[1]) / CELL_SIZE) * CELL_SIZE
        chunk_shape = (self._chunk_height, self._chunk_width, -1)
        self.image = da.asarray(image).rechunk(chunk_shape)
        self.missing = da.asarray(missing).rechunk(chunk_shape)
        self.pixel_chunks = self.image.to_delayed()[..., 0]
        self.mask_chunks = self.missing.to_delayed()[..., 0]
        self.indices = list(np.ndindex(self.pixel_chunks.shape))

    def get_chunk_box(self, index: _ChunkIndex) -> Box:
        """Return the pixel bounds of the chunk at `index`."""
        top = index[0] * self._chunk_height
        left = index[1] * self._chunk_width
        bottom = min(top + self._chunk_height, self.image.shape[0])
        right = min(left + self._chunk_width, self.image.shape[1])
        return slice(top, bottom), slice(left, right)

    def find_overlapping_chunks(self, box: Box) -> list[_ChunkIndex]:
        """Return the indices of the chunks that overlap `box`."""
        rows, cols = box
        chunk_rows = range(rows.start // self._chunk_height, (rows.stop - 1) // self._chunk_height + 1)
        chunk_cols = range(cols.start // self._chunk_width, (cols.stop - 1) // self._chunk_width + 1)
        return list(product(chunk_rows, chunk_cols))

    def compute_block_array(self, tasks: list[Any]) -> Array:
        """Compute one task for each chunk, and join the results along their last two axes."""
        blocks = list(compute(*tasks))
        col_count = self.pixel_chunks.shape[1]
        return np.block([blocks[start : start + col_count] for start in range(0, len(blocks), col_count)])


def inpaint_dask_array(image: Any, missing: Any, run_passes: InpaintingMethod) -> Any:
    """Return the inpainted `image` as a lazy array with the same chunks.

    `image` and `missing` have three axes. They are read now, for the plan, and again for the result.
    """
    grid = _ChunkGrid(image, missing)
    missing_counts = _compute_missing_counts(grid)
    plan = plan_inpainting(grid.image, grid.missing, missing_counts, partial(_compute_known_sums, grid))

    cores_by_chunk = defaultdict(list)
    for batch in plan.batches:
        tile_data = [_build_tile_task(grid, tile.padded_box, plan.coarse_fill) for tile in batch]
        cores = delayed(_inpaint_batch)(batch, tile_data, plan.scale, run_passes)
        for k, tile in enumerate(batch):
            for index in grid.find_overlapping_chunks(tile.core):
                cores_by_chunk[index].append((tile.core, cores[k]))

    blocks = np.empty(grid.pixel_chunks.shape, object)
    for index in grid.indices:
        box = grid.get_chunk_box(index)
        coarse_fill = _crop_coarse_fill(plan.coarse_fill, box)
        task = delayed(_write_chunk)(
            grid.pixel_chunks[index], grid.mask_chunks[index], box, cores_by_chunk[index], coarse_fill
        )
        chunk_shape = (*get_box_shape(box), image.shape[2])
        blocks[index] = [da.from_delayed(task, chunk_shape, image.dtype)]  # The list is the channel axis.
    return da.block(blocks.tolist()).rechunk(image.chunks)


def _compute_missing_counts(grid: _ChunkGrid) -> Array:
    """Compute `count_missing_per_cell` of the whole image, chunk by chunk."""
    tasks = []
    for index in grid.indices:
        rows, cols = grid.get_chunk_box(index)
        corner = (rows.start, cols.start)
        tasks.append(
            delayed(count_missing_per_cell)(grid.pixel_chunks[index], grid.mask_chunks[index], corner)
        )
    return grid.compute_block_array(tasks)


def _compute_known_sums(grid: _ChunkGrid) -> Array:
    """Compute `sum_known_per_cell` of the whole image, chunk by chunk."""
    tasks = [
        delayed(sum_known_per_cell)(grid.pixel_chunks[index], grid.mask_chunks[index])
        for index in grid.indices
    ]
    return grid.compute_block_array(tasks)


def _crop_coarse_fill(coarse_fill: CoarseFill | None, box: Box) -> CoarseFill | None:
    """Return the part of `coarse_fill` that the task for `box` needs, if any."""
    return None if coarse_fill is None else coarse_fill.crop_to_box(box)


def _build_tile_task(grid: _ChunkGrid, box: Box, coarse_fill: CoarseFill | None) -> Any:
    """Return a task that assembles the pixels and the mask of `box` from the chunks that overlap it."""
    fragments = []
    for index in grid.find_overlapping_chunks(box):
        chunk_box = grid.get_chunk_box(index)
        source_box = intersect_boxes(chunk_box, box)
        fragment = delayed(_crop_chunk)(grid.pixel_chunks[index], grid.mask_chunks[index], source_box)
        fragments.append((intersect_boxes(box, chunk_box), fragment))
    return delayed(_assemble_tile)(box, fragments, _crop_coarse_fill(coarse_fill, box))


def _crop_chunk(pixels: Array, missing: Array, box: Box) -> _PixelsAndMask:
    """Return copies of `box`, because a view would keep the whole chunk in memory."""
    return pixels[box].copy(), missing[box].copy()


def _assemble_tile(
    box: Box, fragments: list[tuple[Box, _PixelsAndMask]], coarse_fill: CoarseFill | None
) -> _PixelsAndMask:
    """Join `fragments`, each with its bounds relative to `box`, and apply `coarse_fill`."""
    _, (first_pixels, first_mask) = fragments[0]
    height, width = get_box_shape(box)
    pixels = np.empty((height, width, first_pixels.shape[2]), first_pixels.dtype)
    missing = np.empty((height, width, first_mask.shape[2]), first_mask.dtype)
    for target_box, (fragment_pixels, fragment_mask) in fragments:
        pixels[target_box] = fragment_pixels
        missing[target_box] = fragment_mask
    if coarse_fill is not None:
        missing = coarse_fill.fill_pixels(pixels, missing, box)
    return pixels, missing


def _inpaint_batch(
    batch: list[Tile],
    tile_data: list[_PixelsAndMask],
    scale: IntensityScale | None,
    run_passes: InpaintingMethod,
) -> list[Array]:
    """Return the filled core of each tile of `batch`, in the dtype of the image."""
    pixels = [tile_pixels for tile_pixels, _ in tile_data]
    masks = [mask for _, mask in tile_data]
    cores = []
    for values in inpaint_tiles(batch, pixels, masks, scale, run_passes):
        core = np.empty(values.shape, pixels[0].dtype)
        write_pixels(core, values)
        cores.append(core)
    return cores


def _write_chunk(
    pixels: Array, missing: Array, box: Box, cores: list[tuple[Box, Array]], coarse_fill: CoarseFill | None
) -> Array:
    """Return a copy of the chunk at `box`, with its missing pixels taken from `coarse_fill` and `cores`."""
    result = np.array(pixels)
    if coarse_fill is not None:
        missing = coarse_fill.fill_pixels(result, missing, box)
    for core_box, values in cores:
        target_box = intersect_boxes(box, core_box)
        source_box = intersect_boxes(core_box, box)
        np.copyto(result[target_box], values[source_box], where=missing[target_box])
    return result

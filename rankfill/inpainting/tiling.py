"""Cover the missing pixels with tiles, so that time and memory depend on their area, not the image's."""

from collections import defaultdict
from math import ceil
from typing import NamedTuple

import numpy as np

from kernels.runtime.array_types import Array

# Tiles are planned on a grid of square cells with this side length in pixels. Empirical.
CELL_SIZE = 16
# The maximum side length of a tile's core, in cells. Empirical.
_MAX_TILE_CELLS = 48
# A core of at most this side length in cells is never split. Empirical.
_MIN_TILE_CELLS = 2
# A tile is not split to save time if more than this fraction of its cells have missing pixels. Empirical.
_DENSE_TILE_FRACTION = 0.25
# The additional time for a cell with missing pixels, relative to the time for a complete cell. Empirical.
_MISSING_CELL_COST = 10
# The maximum number of pixels in a batch of several tiles. Empirical.
_MAX_BATCH_PIXELS = 512**2

type Box = tuple[slice, slice]


def get_box_shape(box: Box) -> tuple[int, int]:
    """Return the height and width of `box`."""
    rows, cols = box
    return rows.stop - rows.start, cols.stop - cols.start


def intersect_boxes(box: Box, other: Box) -> Box:
    """Return the intersection of two overlapping boxes, relative to the top left corner of `box`."""

    def intersect_slices(a: slice, b: slice) -> slice:
        return slice(max(a.start, b.start) - a.start, min(a.stop, b.stop) - a.start)

    return intersect_slices(box[0], other[0]), intersect_slices(box[1], other[1])


class Tile(NamedTuple):
    """A `core` of pixels to fill, and the `padded_box` that adds a margin of context around it."""

    core: Box
    padded_box: Box

    @property
    def shape(self) -> tuple[int, int]:
        """The height and width of `padded_box`."""
        return get_box_shape(self.padded_box)

    @property
    def relative_core(self) -> Box:
        """The core, relative to the top left corner of `padded_box`."""
        return intersect_boxes(self.padded_box, self.core)


def plan_tile_batches(margins: Array, shape: tuple[int, ...]) -> list[list[Tile]]:
    """Return batches of tiles of equal width that cover every cell with a positive margin.

    `margins` is the context that each cell needs, in cells, and `shape` is the image's shape in pixels.

    A batch is stacked vertically and filled as one image, which amortizes the overhead of a call. A margin
    must separate each core from the adjacent tiles, so a tile at the top or bottom of the image is a batch
    of its own.
    """
    _, cell_tiles = _cover_with_tiles(margins, np.s_[0 : margins.shape[0], 0 : margins.shape[1]])
    batches = []
    interior_tiles_by_width = defaultdict(list)
    for cell_tile in cell_tiles:
        tile = Tile(
            core=_scale_and_clip_box(cell_tile.core, CELL_SIZE, shape),
            padded_box=_scale_and_clip_box(cell_tile.padded_box, CELL_SIZE, shape),
        )
        rows = tile.padded_box[0]
        if rows.start == 0 or rows.stop == shape[0]:
            batches.append([tile])
        else:
            interior_tiles_by_width[tile.shape[1]].append(tile)
    for tiles in interior_tiles_by_width.values():
        batches.extend(_split_into_batches(tiles))
    return batches


def _split_into_batches(tiles: list[Tile]) -> list[list[Tile]]:
    """Group consecutive `tiles` into batches of at most `_MAX_BATCH_PIXELS`, or of one larger tile."""
    batches: list[list[Tile]] = []
    batch_pixel_count = 0
    for tile in tiles:
        height, width = tile.shape
        if not batches or batch_pixel_count + height * width > _MAX_BATCH_PIXELS:
            batches.append([])
            batch_pixel_count = 0
        batches[-1].append(tile)
        batch_pixel_count += height * width
    return batches


def _scale_and_clip_box(box: Box, factor: int, shape: tuple[int, ...]) -> Box:
    """Multiply the bounds of `box` by `factor`, and clip them to an array of this `shape`."""
    rows, cols = box
    return (
        slice(max(factor * rows.start, 0), min(factor * rows.stop, shape[0])),
        slice(max(factor * cols.start, 0), min(factor * cols.stop, shape[1])),
    )


def _cover_with_tiles(margins: Array, box: Box) -> tuple[int, list[Tile]]:
    """Return the cost and the tiles, in cells, of the cheaper cover of `box`: one tile, or a bisection."""
    rows = box[0].start + np.flatnonzero(margins[box].any(axis=1))
    cols = box[1].start + np.flatnonzero(margins[box].any(axis=0))
    if rows.size == 0:
        return 0, []
    top = int(rows[0])
    bottom = int(rows[-1]) + 1
    left = int(cols[0])
    right = int(cols[-1]) + 1
    core = np.s_[top:bottom, left:right]
    margin = int(margins[core].max())
    padded_box = np.s_[top - margin : bottom + margin, left - margin : right + margin]
    padded_box = _scale_and_clip_box(padded_box, 1, margins.shape)

    cell_count = margins[padded_box].size
    missing_cell_count = int(np.count_nonzero(margins[padded_box]))
    single_cost = cell_count + _MISSING_CELL_COST * missing_cell_count
    single_cover = [Tile(core, padded_box)]
    side_length = max(get_box_shape(core))
    fits_one_tile = side_length <= _MAX_TILE_CELLS
    is_dense = missing_cell_count > _DENSE_TILE_FRACTION * cell_count
    if side_length <= _MIN_TILE_CELLS or (fits_one_tile and is_dense):
        return single_cost, single_cover

    split_cost = 0
    split_cover = []
    for half in _bisect_box(core):
        cost, tiles = _cover_with_tiles(margins, half)
        split_cost += cost
        split_cover.extend(tiles)
    if fits_one_tile and single_cost <= split_cost:
        return single_cost, single_cover
    return split_cost, split_cover


def _bisect_box(box: Box) -> list[Box]:
    """Split `box` in two along its longer axis."""
    rows, cols = box
    height, width = get_box_shape(box)
    if height >= width:
        return [(half, cols) for half in _bisect_slice(rows)]
    return [(rows, half) for half in _bisect_slice(cols)]


def _bisect_slice(cells: slice) -> tuple[slice, slice]:
    """Split `cells` near the middle, at a boundary of its division into the fewest equal tiles."""
    length = cells.stop - cells.start
    tile_count = max(ceil(length / _MAX_TILE_CELLS), 2)
    middle = cells.start + length * (tile_count // 2) // tile_count
    return slice(cells.start, middle), slice(middle, cells.stop)

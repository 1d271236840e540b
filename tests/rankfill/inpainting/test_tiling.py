import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rankfill.inpainting.tiling import CELL_SIZE, plan_tile_batches


@st.composite
def draw_margins_and_shape(draw):
    """Draw a grid of cell margins, and an image shape whose last row and column of cells are partial."""
    row_count = draw(st.integers(1, 130))
    col_count = draw(st.integers(1, 130))
    missing_fraction = draw(st.sampled_from([0.001, 0.03, 0.9]))
    has_missing = np.random.default_rng(row_count).random((row_count, col_count)) < missing_fraction
    return np.where(has_missing, 2, 0), (CELL_SIZE * row_count - 5, CELL_SIZE * col_count - 15)


@given(draw_margins_and_shape())
def test_tile_cores_cover_each_missing_cell_once(case):
    margins, shape = case
    cover_counts = np.zeros(shape, np.uint8)
    for batch in plan_tile_batches(margins, shape):
        for tile in batch:
            cover_counts[tile.padded_box][tile.relative_core] += 1
    assert cover_counts.max() <= 1
    assert cover_counts[::CELL_SIZE, ::CELL_SIZE][margins > 0].all()


@given(draw_margins_and_shape())
def test_tiles_of_batch_have_equal_width_and_bounded_size(case):
    for batch in plan_tile_batches(*case):
        assert len({tile.shape[1] for tile in batch}) == 1
        assert all(max(tile.shape) < 1000 for tile in batch)

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from kernels.recommender.top_k import find_top_columns
from rankfill import observe
from tests.support import draw_incomplete_array


@given(draw_incomplete_array(), st.integers(1, 9), st.sampled_from([1, 30]))
def test_find_top_columns_matches_full_sort(case, count, tile_count):
    tile, rng = case
    data = np.tile(tile, tile_count)
    row_count, column_count = data.shape
    count = min(count, column_count)
    left = rng.standard_normal((row_count, 3)) * rng.lognormal(size=(row_count, 1))
    right = rng.standard_normal((column_count, 3)) * rng.lognormal(size=(column_count, 1))
    scores = np.where(np.isnan(data), left @ right.T, -np.inf)
    columns = find_top_columns(left, right, observe(data), np.arange(row_count), count)
    top_scores = np.where(columns < 0, -np.inf, np.take_along_axis(scores, columns, axis=1))
    assert_allclose(top_scores, -np.sort(-scores)[:, :count], atol=1e-4)

"""The limit on the shape of sparse input."""

import tracemalloc

import numpy as np
import pytest
from scipy.sparse import coo_array, dia_array, dok_array

from kernels.data.conversion import observe, observe_new_rows


def make_entries(shape, count=10):
    """Return values and their indices on the diagonal, in descending order."""
    return np.ones(count), tuple(np.arange(count)[::-1] for _ in shape)


def observe_coordinates(shape, count=10):
    values, indices = make_entries(shape, count)
    return observe(values, at=indices, shape=shape)


@pytest.mark.parametrize(
    ("shape", "observe_shape"),
    [
        ((10**8, 10**8), observe_coordinates),
        ((10, 10**9), observe_coordinates),
        ((10, 10, 10**8), observe_coordinates),
        ((10**8, 10**8), lambda shape: observe(coo_array(make_entries(shape), shape))),
        ((10**8, 10**8), lambda shape: observe(dok_array(shape))),
        ((10**8, 10**8), lambda shape: observe(dia_array((np.ones((1, 10)), [0]), shape))),
        ((10**8, 10), lambda shape: observe_new_rows(coo_array(shape), observe(np.ones((1, 10))))),
    ],
)
def test_oversized_shape_raises_before_allocating(shape, observe_shape):
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="axis lengths must sum to at most"):
            observe_shape(shape)
        assert tracemalloc.get_traced_memory()[1] < 10**7
    finally:
        tracemalloc.stop()


def test_shape_limit_grows_with_the_entry_count():
    assert observe_coordinates((10**6, 10**6)).size == 10
    assert observe_coordinates((1000, 5_199_000), count=1000).size == 1000
    with pytest.raises(ValueError, match="5,200,000"):
        observe_coordinates((1000, 5_199_001), count=1000)


def test_new_rows_may_be_as_wide_as_the_fitted_data():
    fitted = observe_coordinates((10**5, 10**7), count=10**5)
    assert observe_new_rows(coo_array(([1.0], ([0], [5])), (1, 10**7)), fitted).size == 1

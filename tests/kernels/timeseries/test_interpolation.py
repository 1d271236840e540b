"""Linear interpolation in time."""

import numpy as np
from numpy.testing import assert_array_equal

from kernels.timeseries.interpolation import interpolate_columns


def test_interior_values_are_linear_in_time_and_ends_are_constant():
    series = np.array([[np.nan], [2], [np.nan], [10], [np.nan]])
    estimate = interpolate_columns(series, np.array([0.0, 1, 2, 5, 6]))
    assert_array_equal(estimate[:, 0], [2, 2, 4, 10, 10])


def test_empty_column_becomes_zero():
    assert_array_equal(interpolate_columns(np.full((3, 1), np.nan), np.arange(3.0)), np.zeros((3, 1)))

"""Sentinels and gross outliers that the distribution of a column reveals."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from rankfill import observe
from rankfill.preprocessing.outliers import find_isolated_entries, get_entry_indices, remove_entries

ROW_COUNT = 300

DATA_COLUMNS = {
    "lognormal": lambda rng: rng.lognormal(0, 2, ROW_COUNT),
    "pareto": lambda rng: rng.pareto(1.5, ROW_COUNT),
    "zero-inflated": lambda rng: (rng.random(ROW_COUNT) < 0.05) * rng.lognormal(5, 1, ROW_COUNT),
    "zero when off": lambda rng: (rng.random(ROW_COUNT) < 0.7) * rng.normal(1000, 1, ROW_COUNT),
    "rare indicator": lambda rng: 1000.0 * (np.arange(ROW_COUNT) < 2),
    "two levels": lambda rng: rng.choice([1.0, 1000.0], ROW_COUNT),
    "cluster of repeats": lambda rng: np.r_[rng.normal(9, 0.3, ROW_COUNT - 20), [21, 22] * 10],
    "percentages": lambda rng: rng.integers(90, 101, ROW_COUNT),
}


def make_table(row_count=ROW_COUNT):
    return np.random.default_rng(0).normal(20, 2, (row_count, 4))


def find_isolated_indices(data):
    observed = observe(data)
    return get_entry_indices(observed, find_isolated_entries(observed).entries).tolist()


@pytest.mark.parametrize("row_count", [12, 30_000])
@pytest.mark.parametrize("value", [-9999, 1e9, -1.7e308])
def test_single_gross_value_is_isolated(value, row_count):
    data = make_table(row_count)
    data[7, 2] = value
    assert find_isolated_indices(data) == [[7, 2]]


@pytest.mark.parametrize("count", [2, 100, 250])
@pytest.mark.parametrize("value", [-999, 1234.5])
def test_repeated_value_is_a_sentinel(value, count):
    data = make_table()
    data[:count, 1] = value
    assert find_isolated_entries(observe(data)).sentinel_counts == {value: count}


def test_negative_code_in_a_nonnegative_column_is_a_sentinel():
    data = make_table()
    data[:, 0] = np.random.default_rng(1).lognormal(10, 1, ROW_COUNT)
    data[:5, 0] = -999
    assert find_isolated_entries(observe(data)).sentinel_counts == {-999: 5}


def test_row_of_sentinels_is_isolated():
    data = make_table()
    data[3] = -999
    assert find_isolated_indices(data) == [[3, 0], [3, 1], [3, 2], [3, 3]]


def test_row_that_is_large_in_all_columns_is_not_isolated():
    data = make_table()
    data[3] *= 100
    assert find_isolated_indices(data) == []


@pytest.mark.parametrize("name", DATA_COLUMNS)
def test_skewed_or_discrete_column_has_no_isolated_entry(name):
    for seed in range(10):
        data = make_table()
        data[:, 0] = DATA_COLUMNS[name](np.random.default_rng(seed))
        assert find_isolated_indices(data) == []


@pytest.mark.parametrize("shape", [(3, 500), (6, 1500), (4, 5000)])
def test_short_gaussian_columns_have_no_isolated_entry(shape):
    assert find_isolated_indices(np.random.default_rng(0).normal(size=shape)) == []


def test_removal_restores_values_that_the_outlier_scaled_to_zero():
    data = 1e-30 * make_table()
    data[0, 0] = 1e300
    observed = observe(data)
    remaining = remove_entries(observed, find_isolated_entries(observed).entries)
    assert_array_equal(remaining.values * remaining.scale, data.ravel()[1:])

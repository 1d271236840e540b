"""`observe`: the input formats, and the errors for invalid input."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from rankfill import observe, riemannian_cg
from tests.support import draw_incomplete_array, make_low_rank_problem


def to_array_with_nan(observed):
    data = np.full(observed.shape, np.nan)
    data[observed.indices] = observed.get_original_values()
    return data


@given(draw_incomplete_array())
def test_all_input_formats_give_same_sorted_entries(case):
    data, rng = case
    rows, cols = np.nonzero(~np.isnan(data))
    order = rng.permutation(rows.size)
    from_coo = observe(
        data[rows, cols][order], at=(rows[order], cols[order].astype(np.uint8)), shape=data.shape
    )
    for observed in (
        observe(data),
        observe(pd.DataFrame(data)),
        observe(np.ma.masked_invalid(data)),
        from_coo,
    ):
        assert_array_equal(observed.indices, (rows, cols))
        assert_array_equal(observed.get_original_values(), data[rows, cols])
        assert all(index.dtype == np.int32 for index in observed.indices)
        assert np.log2(observed.scale) % 1 == 0


@pytest.mark.parametrize("shape", [(5, 4, 3, 2), (600, 500)])
def test_shuffled_entries_are_sorted_in_row_major_order(shape):
    rng = np.random.default_rng(0)
    data = np.where(rng.random(shape) < 0.6, rng.random(shape), np.nan)
    at = tuple(rng.permutation(np.argwhere(~np.isnan(data))).T)
    observed = observe(data[at], at=at, shape=shape)
    assert_array_equal(observed.indices, np.nonzero(~np.isnan(data)))
    assert_array_equal(to_array_with_nan(observed), data)
    assert_array_equal(to_array_with_nan(observe(data)), data)


@pytest.mark.parametrize("sparse_format", ["coo", "csr", "csc", "dia", "lil", "dok"])
def test_stored_zeros_are_observed(sparse_format):
    matrix = sparse.coo_array(([1.0, 0.0, 2.0], ([0, 1, 2], [0, 1, 2]))).asformat(sparse_format)
    assert_array_equal(to_array_with_nan(observe(matrix)), np.where(np.eye(3), np.diag([1, 0, 2]), np.nan))


def test_values_with_extreme_exponents_are_restored_exactly():
    data = np.array([[1e308, 5e-324], [-1e-300, 0.1]])
    assert_array_equal(to_array_with_nan(observe(data)), data)


def test_input_arrays_are_copied():
    values = np.array([1.0, 1.5])
    rows = np.array([0, 1], np.int32)
    cols = np.array([1, 0], np.int32)
    observed = observe(values, at=(rows, cols), shape=(2, 2))
    values[:] = rows[:] = cols[:] = 0
    assert_array_equal(to_array_with_nan(observed), [[np.nan, 1], [1.5, np.nan]])


@pytest.fixture(scope="module")
def long_table_result():
    _, data = make_low_rank_problem()
    frame = pd.DataFrame(data, index=[f"user{i:02}" for i in range(40)], columns=100 + 7 * np.arange(30))
    table = frame.rename_axis("user").reset_index().melt("user", var_name="item")
    shuffled = table.sample(frac=1, random_state=0)
    return riemannian_cg(observe(shuffled, columns=("user", "item", "value")), 2)


def test_long_table_result_is_indexed_by_ids(long_table_result):
    truth, _ = make_low_rank_problem()
    predictions = long_table_result.predict(["user03", "user00"], [107, 100])
    assert_allclose(predictions, truth[[3, 0], [1, 0]], atol=1e-6)
    assert long_table_result.filled().loc["user05", 114] == pytest.approx(truth[5, 2])


def test_long_table_result_rejects_unknown_id(long_table_result):
    with pytest.raises(ValueError, match="column id 5 is not in the data"):
        long_table_result.predict("user03", 5)


def test_duplicate_in_long_table_is_reported_by_ids():
    table = pd.DataFrame({"user": ["a", "a"], "item": [1, 1], "value": [1, 2]})
    with pytest.raises(ValueError, match="duplicate entries at row 'a', column 1"):
        observe(table, columns=("user", "item", "value"))


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([1.0], {"at": ([2], [0]), "shape": (2, 2)}, r"index 2 \(entry 0\).*axis 0"),
        ([1.0, 2.0], {"at": ([0, 1], [0, -1]), "shape": (2, 2)}, r"index -1 \(entry 1\).*axis 1"),
        ([1.0], {"at": ([0.0], [0]), "shape": (2, 2)}, "must be integers"),
        ([1.0], {"at": ([0, 1], [0, 1]), "shape": (2, 2)}, "equal length"),
        ([1.0], {"at": ([0], [0])}, "passed together, got shape=None"),
        ([1.0], {"at": ([0], [0]), "shape": (2**31, 2)}, "length of an axis"),
        ([], {"at": ([], []), "shape": (2, 2)}, "no entry"),
        ([np.nan], {"at": ([0], [1]), "shape": (2, 2)}, r"got nan at index \(0, 1\)"),
        (np.ones((2, 3)), {"known": np.ones((3, 2), bool)}, r"shape \(3, 2\).*\(2, 3\)"),
        (np.ones((1, 3)), {"known": [[0, 0.5, 1]]}, "boolean mask"),
        (sparse.eye_array(2), {"known": np.eye(2)}, "requires dense data"),
        ([["1", "2"]], {}, "must be numbers"),
        (pd.DataFrame({"a": [1.0, 2.0], "b": [3, "n/a"]}), {}, "got 'n/a' at row 1, column 'b'"),
        (pd.DataFrame({"a": [1.0, np.inf]}, index=["x", "y"]), {}, "got inf at row 'y', column 'a'"),
        (
            pd.DataFrame({"u": [None], "i": [1], "v": [1]}),
            {"columns": ("u", "i", "v")},
            "Missing id at row 0, column 'u'",
        ),
        (pd.DataFrame({"u": [1]}), {"columns": ("u", "i", "v")}, "columns must name"),
    ],
)
def test_invalid_input_raises_specific_error(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        observe(data, **options)


def test_object_and_empty_columns_are_converted_without_modifying_frame():
    frame = pd.DataFrame({"a": [1, pd.NA, 2.5], "b": [None] * 3, "c": [True, False, True]})
    original = frame.copy()
    assert_array_equal(
        to_array_with_nan(observe(frame)), [[1, np.nan, 1], [np.nan, np.nan, 0], [2.5, np.nan, 1]]
    )
    pd.testing.assert_frame_equal(frame, original)

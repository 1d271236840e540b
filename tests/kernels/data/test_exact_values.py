"""Observed values that float64 cannot represent are returned unchanged."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.sparse import coo_array

import rankfill
from kernels.data.symmetric import observe_symmetric

pytestmark = pytest.mark.filterwarnings("ignore::rankfill.ConvergenceWarning")

ROW_COUNT = 12
COLUMN_TYPES = [
    ("Int64", 2**53),
    ("Int64", -(2**62)),
    ("UInt64", 2**63),
    ("int64[pyarrow]", 2**60),
    ("uint64[pyarrow]", 2**63),
    (object, 2**60),
    (object, 10**40),
]


def make_frame(dtype, offset):
    integers = [None, *(offset + 2 * row + 1 for row in range(1, ROW_COUNT))]
    return pd.DataFrame({"x": np.linspace(0.1, 2, ROW_COUNT), "serial": pd.Series(integers, dtype=dtype)})


def assert_frame_unchanged(filled, frame):
    assert list(filled.columns) == list(frame.columns)
    assert filled.notna().all(axis=None)
    assert filled.x.tolist() == frame.x.tolist()
    assert filled.serial.tolist()[1:] == frame.serial.tolist()[1:]


def fit_rank_one(data):
    return rankfill.als(data, 1, max_iter=3)


@pytest.mark.parametrize("solve", [rankfill.complete, fit_rank_one])
@pytest.mark.parametrize(("dtype", "offset"), COLUMN_TYPES)
def test_frame_integers_survive_filled_fold_in_and_save(solve, dtype, offset, tmp_path):
    frame = make_frame(dtype, offset)
    result = solve(frame)
    rankfill.save(result, tmp_path / "result.npz")
    reordered = frame[["serial", "x"]]
    assert_frame_unchanged(result.filled(), frame)
    assert_frame_unchanged(result.fold_in(reordered), reordered)
    assert_frame_unchanged(rankfill.load(tmp_path / "result.npz").filled(), frame)


@pytest.mark.parametrize("dtype", ["Int64", "UInt64", "int64[pyarrow]", object])
def test_complete_keeps_the_dtype_of_large_integers(dtype):
    frame = make_frame(dtype, 2**60)
    assert rankfill.complete(frame).filled().serial.dtype == frame.serial.dtype


def test_complete_returns_floats_for_small_integers():
    assert rankfill.complete(make_frame("Int64", 0)).filled().serial.dtype == np.float64


@pytest.mark.parametrize("solve", [rankfill.complete, fit_rank_one])
@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda row: np.array(row, object),
        lambda row: np.ma.array([0, row[1]], mask=[True, False]),
        lambda row: pd.Series(row, ["x", "serial"], object),
        lambda row: pd.Series(row, ["x", "serial"], "Int64"),
    ],
)
def test_fold_in_keeps_the_integers_of_one_row(solve, convert):
    result = solve(make_frame("Int64", 2**60))
    assert int(result.fold_in(convert([None, 2**60 + 5])).tolist()[1]) == 2**60 + 5


def to_reversed_coo(values, mask):
    """Return the observed values and their indices, in reverse order."""
    return values[mask][::-1], tuple(index[::-1] for index in mask.nonzero())


def observe_coo(values, mask):
    entries, indices = to_reversed_coo(values, mask)
    return rankfill.observe(entries, at=indices, shape=values.shape)


def observe_long_table(values, mask):
    rows, cols = np.indices(values.shape).reshape(2, -1)
    table = pd.DataFrame(
        {"row": rows, "col": cols, "value": pd.arrays.IntegerArray(values.ravel(), ~mask.ravel())}
    )
    return rankfill.observe(table[::-1], columns=("row", "col", "value"))


@pytest.mark.parametrize("solve", [rankfill.complete, fit_rank_one])
@pytest.mark.parametrize(
    "convert",
    [
        lambda values, mask: values,
        lambda values, mask: np.ma.array(values, mask=~mask),
        lambda values, mask: np.ma.array(values.astype(np.uint64), mask=~mask),
        lambda values, mask: np.where(mask, values.astype(object), None),
        lambda values, mask: np.where(mask, values.astype(object), np.nan).tolist(),
        lambda values, mask: rankfill.observe(values, known=mask),
        lambda values, mask: coo_array(to_reversed_coo(values, mask)),
        lambda values, mask: pa.table({f"c{j}": pa.array(values[:, j], mask=~mask[:, j]) for j in range(3)}),
        observe_coo,
        observe_long_table,
    ],
)
def test_array_integers_survive_filled_and_save(solve, convert, tmp_path):
    values = 2**60 + 1 + 2 * np.arange(3 * ROW_COUNT).reshape(-1, 3)
    mask = values % 7 > 0
    rankfill.save(solve(convert(values, mask)), tmp_path / "result.npz")
    filled = np.asarray(rankfill.load(tmp_path / "result.npz").filled())
    assert filled.dtype == np.int64
    assert filled[mask].tolist() == values[mask].tolist()


def test_fractional_estimates_are_not_rounded_next_to_large_integers():
    data = np.ma.array([[2**60 + 1, 1], [2**60 + 3, 2], [2**60 + 5, 0]], mask=[[0, 0], [0, 0], [0, 1]])
    filled = rankfill.complete(data, bounds={1: (1.25, 1.75)}).filled()
    assert filled[:, 0].tolist() == data[:, 0].tolist()
    assert 1.25 <= filled[2, 1] <= 1.75


@pytest.mark.parametrize("solve", [rankfill.complete, fit_rank_one])
@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame])
def test_long_doubles_are_unchanged(solve, convert):
    values = np.arange(1, 3 * ROW_COUNT + 1, dtype=np.longdouble).reshape(-1, 3) / 7
    values[0, 0] = np.nan
    filled = np.asarray(solve(convert(values)).filled())
    assert (filled.ravel()[1:] == values.ravel()[1:]).all()


def test_symmetric_input_keeps_large_integers():
    frame = pd.DataFrame([[2**60 + 1, 0.5], [1, None]], ["a", "b"], ["b", "a"], object)
    assert observe_symmetric(frame).get_original_values().tolist() == [0.5, 2**60 + 1, 2**60 + 1, 1]

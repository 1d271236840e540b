"""Every estimate of `complete` lies within explicit bounds."""

import numpy as np
import pandas as pd
import pytest

from rankfill import complete
from tests.support import make_low_rank_problem


def make_angles():
    truth = (np.arange(300.0)[:, None] * [7.3, 5.1] + [0, 90]) % 360
    data = truth.copy()
    data[np.random.default_rng(0).random(data.shape) < 0.3] = np.nan
    return data, truth


def make_frame(dtype=float):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(40, 1)) * [1, 2] + 0.01 * rng.normal(size=(40, 2))
    values[::3, 0] = np.nan
    values[1::3, 1] = np.nan
    return pd.DataFrame(values, columns=["a", "b"]).astype(dtype)


def assert_within(values, low, high):
    # Python numbers compare exactly, whereas NumPy would round the bounds to the dtype of `values`.
    assert all(low <= value <= high for value in np.ravel(values).tolist())


@pytest.mark.parametrize(("low", "high"), [(20, 300), (4, 356), (-np.inf, 100), (400, 500)])
def test_bounds_hold_for_angles(low, high):
    data, _ = make_angles()
    fit = complete(data, time=True, bounds=(low, high))
    assert_within(fit.filled()[np.isnan(data)], low, high)
    assert_within(fit.to_dense(), low, high)
    assert_within(fit.predict(*np.indices(data.shape)), low, high)


@pytest.mark.parametrize("bounds", [(0, None), (0, 360), (1, 359)])
def test_bounds_that_cover_the_circle_keep_angle_detection(bounds):
    data, truth = make_angles()
    residuals = complete(data, time=True, bounds=bounds).filled() - truth
    assert np.abs((residuals + 180) % 360 - 180).max() < 20


@pytest.mark.parametrize("dtype", ["float16", "float32", "Float32", "float32[pyarrow]"])
@pytest.mark.parametrize(("low", "high"), [(-0.3, 0.3), (0.1, 0.1)])
def test_bounds_hold_after_conversion_to_the_column_dtype(dtype, low, high):
    frame = make_frame(dtype)
    missing_mask = frame.a.isna()
    filled = complete(frame, bounds={"a": (low, high)}).filled()
    folded = complete(make_frame(), bounds={"a": (low, high)}).fold_in(frame[["b", "a"]])
    for result in (filled, folded):
        assert_within(result.a[missing_mask], low, high)
        assert result.b.dtype == frame.b.dtype
        assert result.b[frame.b.isna()].abs().max() > 1


def test_estimates_for_float32_data_stay_within_bounds_as_float32():
    fit = complete(make_frame().to_numpy(np.float32), bounds=(-0.1, 0.1))
    assert_within(fit.to_dense().astype(np.float32), -0.1, 0.1)


def test_integer_bounds_above_float64_precision_hold():
    frame = pd.DataFrame({"a": pd.array([None, *range(2**60, 2**60 + 20)], "Int64"), "b": 1.0})
    low = 2**60 + 1025
    assert complete(frame, bounds=(np.int64(low), None)).filled().a.tolist()[0] >= low


def test_series_bounds_are_matched_by_column_name():
    fit = complete(make_frame(), bounds=(pd.Series({"b": -9, "a": 0}), None))
    assert fit.to_dense()[:, 0].min() == 0
    assert fit.to_dense()[:, 1].min() < 0


def test_bounds_for_all_columns_do_not_override_those_of_a_named_column():
    fit = complete(make_frame(), bounds={"a": (0, 0.5), None: (-9, 9)})
    assert_within(fit.to_dense()[:, 0], 0, 0.5)


def test_bounds_do_not_clip_observed_values():
    data = make_low_rank_problem(40, 30)[1]
    missing_mask = np.isnan(data)
    filled = complete(data, bounds=(-0.5, None)).filled()
    assert filled[missing_mask].min() == -0.5
    assert filled[~missing_mask].min() < -0.5


def test_bounds_of_named_column_do_not_apply_to_other_columns():
    frame = pd.DataFrame(make_low_rank_problem(40, 30)[1]).add_prefix("c")
    filled = complete(frame, bounds={"c3": (0, 0.1)}).filled()
    assert filled.c3[frame.c3.isna()].between(0, 0.1).all()
    assert not filled.c4[frame.c4.isna()].between(0, 0.1).all()

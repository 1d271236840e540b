"""The contract of `complete` for bad cells and offsets, in each kind of data."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from rankfill import LowRankImputer, OutlierWarning, complete, load, save

DATA_KINDS = ["matrix", "table", "series", "tensor"]


@cache
def make_problem(kind):
    """Return the complete array, the array with NaN, and the options of `complete`."""
    rng = np.random.default_rng(0)
    options = {}
    match kind:
        case "matrix":
            truth = rng.normal(size=(90, 3)) @ rng.normal(size=(3, 80))
        case "table":
            truth = rng.normal(size=(300, 2)) @ rng.normal(size=(2, 12))
        case "series":
            truth = rng.normal(size=(500, 3)).cumsum(axis=0)
            options = {"time": True}
        case "tensor":
            truth = np.einsum("ir,jr,kr->ijk", *rng.normal(size=(3, 14, 2)))
    truth += 0.02 * rng.normal(size=truth.shape)
    density = 0.6 if kind in ("matrix", "tensor") else 0.85
    return truth, np.where(rng.random(truth.shape) < density, truth, np.nan), options


def compute_fill_error(filled, kind):
    truth, data, _ = make_problem(kind)
    return np.sqrt(np.mean((filled - truth)[np.isnan(data)] ** 2))


@cache
def fit_clean_data(kind):
    _, data, options = make_problem(kind)
    return complete(data, **options)


def assert_error_is_near_clean_error(filled, kind):
    assert compute_fill_error(filled, kind) < 1.3 * compute_fill_error(fit_clean_data(kind).filled(), kind)


def add_outliers(kind, low, high):
    """Return data with 5% of its entries shifted by `low` to `high` standard deviations, and their mask."""
    truth, data, _ = make_problem(kind)
    rng = np.random.default_rng(1)
    outlier_mask = (rng.random(data.shape) < 0.05) & ~np.isnan(data)
    shifts = rng.choice([-1, 1], data.shape) * rng.uniform(low, high, data.shape) * truth.std()
    return data + outlier_mask * shifts, outlier_mask


@pytest.mark.parametrize("kind", DATA_KINDS)
def test_clean_data_has_no_outliers(kind):
    report = fit_clean_data(kind).report
    assert report.outliers.shape == (0, make_problem(kind)[0].ndim)
    assert "outlier" not in str(report)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("shift", [4, -9999, 1e9, 1e300])
def test_one_bad_cell_is_reported_and_unchanged_and_spoils_no_fill(kind, shift):
    truth, data, options = make_problem(kind)
    index = tuple(np.argwhere(~np.isnan(data))[200])
    data = data.copy()
    data[index] += shift * truth.std()
    fit = complete(data, **options)
    assert_array_equal(fit.report.outliers, [index])
    assert "1 outlier " in str(fit.report)
    assert fit.filled()[index] == data[index]
    assert_error_is_near_clean_error(fit.filled(), kind)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize(("low", "high"), [(2, 4), (5, 50)])
def test_many_outliers_spoil_neither_the_fills_nor_the_reported_error(kind, low, high):
    data, outlier_mask = add_outliers(kind, low, high)
    fit = complete(data, **make_problem(kind)[2])
    assert_error_is_near_clean_error(fit.filled(), kind)
    assert 0.5 < fit.report.error / compute_fill_error(fit.filled(), kind) < 2
    found_count = outlier_mask[tuple(fit.report.outliers.T)].sum()
    assert found_count > 0.9 * max(outlier_mask.sum(), len(fit.report.outliers))


@pytest.mark.parametrize("kind", DATA_KINDS)
def test_sentinel_in_a_third_of_a_column_is_named_in_a_warning(kind):
    _, data, options = make_problem(kind)
    data = data.copy()
    data[::3, 1] = np.where(np.isnan(data[::3, 1]), np.nan, -999)
    with pytest.warns(OutlierWarning, match=rf"-999 \({np.sum(data == -999)} entries\)"):
        fit = complete(data, **options)
    assert_array_equal(fit.report.outliers, np.argwhere(data == -999))
    assert_array_equal(fit.filled() == -999, data == -999)
    assert_error_is_near_clean_error(fit.filled(), kind)


@pytest.mark.parametrize("kind", DATA_KINDS)
@pytest.mark.parametrize("offset", [273.15, 1e9])
def test_offset_spoils_no_fill(kind, offset):
    _, data, options = make_problem(kind)
    fit = complete(data + offset, **options)
    assert not fit.report.outliers.size
    assert_error_is_near_clean_error(fit.filled() - offset, kind)


def test_outliers_of_an_unsorted_frame_have_input_rows_and_numeric_columns():
    truth, data, _ = make_problem("series")
    order = np.random.default_rng(0).permutation(len(data))
    frame = pd.DataFrame(data).assign(time=pd.date_range("2024", periods=len(data))).iloc[order, ::-1]
    frame.iloc[10, 1] = truth[order[10], 2] + 50
    frame.iloc[5, 3] = 1e12
    assert complete(frame).report.outliers.tolist() == [[5, 2], [10, 0]]


@pytest.mark.parametrize("name", ["lognormal", "zero-inflated", "shared spikes"])
@pytest.mark.parametrize("time", [False, True])
def test_heavy_tails_are_data(name, time):
    rng = np.random.default_rng(0)
    latent = (rng.normal(size=(400, 1)) + 0.4 * rng.normal(size=(400, 6))) / 1.1
    truth = {
        "lognormal": np.exp(1.5 * latent),
        "zero-inflated": (latent > 0.8) * np.exp(latent),
        "shared spikes": (10 + latent) * np.where(rng.random((400, 1)) < 0.03, 10, 1),
    }[name]
    data = np.where(rng.random(truth.shape) < 0.9, truth, np.nan)
    assert not complete(data, time=time).report.outliers.size


@pytest.mark.parametrize("kind", ["matrix", "table"])
def test_imputer_ignores_outliers_in_the_rows_that_it_transforms(kind):
    data, outlier_mask = add_outliers(kind, 2, 4)
    imputer = LowRankImputer().fit(data)
    filled = imputer.transform(data)
    assert_error_is_near_clean_error(filled, kind)
    assert_array_equal(filled[outlier_mask], data[outlier_mask])
    row = outlier_mask.any(axis=1).argmax()
    assert_allclose(imputer.transform(data[[row]])[0], filled[row], atol=1e-9)


def test_imputer_holds_no_outlier_value_and_no_column_extreme():
    data = make_problem("matrix")[1].copy()
    data[4, 5] = 123456.789
    imputer = LowRankImputer().fit(data)
    stored = pickle.dumps(imputer)
    scale = imputer.completion_.model.scale
    for value in np.r_[np.nanmax(data, axis=0), np.nanmin(data, axis=0)]:
        assert value.tobytes() not in stored
        assert (value / scale).tobytes() not in stored


def test_saved_result_keeps_its_outliers_and_ignores_new_ones(tmp_path):
    data, _ = add_outliers("matrix", 2, 4)
    fit = complete(data)
    save(fit, tmp_path / "fit.npz")
    loaded = load(tmp_path / "fit.npz")
    assert_array_equal(loaded.report.outliers, fit.report.outliers)
    assert_array_equal(loaded.fold_in(data), fit.fold_in(data))

"""The accuracy, the input handling and the reproducibility of `complete`."""

import pickle
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import loadmat
from scipy.sparse import coo_array
from sklearn.datasets import load_breast_cancer

import complete_tables
from rankfill import CP, UndeterminedWarning, als, complete, observe
from tests.support import compute_missing_entry_error, draw_incomplete_array, make_low_rank_problem

# One shape for the Gaussian candidates, and one for the low-rank candidates.
TALL_AND_WIDE_SHAPES = [(300, 8), (60, 80)]


def compute_rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize(
    ("row_count", "column_count", "rank", "density"),
    [
        (6, 5, 1, 0.8),
        (50, 50, 2, 0.5),
        (100, 100, 5, 0.25),
        (300, 200, 5, 0.15),
        (800, 15, 3, 0.8),
        (20, 400, 2, 0.7),
    ],
)
@pytest.mark.parametrize("positive", [False, True])
def test_low_rank_matrix_is_recovered_at_any_column_scale(row_count, column_count, rank, density, positive):
    truth, data = make_low_rank_problem(row_count, column_count, rank, density, positive=positive)
    scales = np.geomspace(1e-6, 1e6, column_count)
    fit = complete(data * scales)
    assert_allclose(fit.filled() / scales, truth, atol=1e-6)
    assert fit.converged
    assert fit.report.scaled_error < 1e-3 < fit.report.scaled_mean_error


def test_low_rank_tensor_is_recovered():
    rng = np.random.default_rng(0)
    truth = CP(tuple(rng.standard_normal((length, 3)) for length in (20, 15, 18))).to_dense()
    data = np.where(rng.random(truth.shape) < 0.3, truth, np.nan)
    assert_allclose(complete(data).filled(), truth, atol=1e-6)


def test_error_on_noisy_data_matches_als_at_true_rank():
    truth, data = make_low_rank_problem(300, 200, 4, 0.3, noise=0.2)
    fit = complete(data)
    als_error = compute_missing_entry_error(als(data, 4), truth, data)
    assert "rank 4" in fit.report.method
    assert compute_missing_entry_error(fit, truth, data) < 1.05 * als_error
    assert fit.report.error == pytest.approx(0.2 * compute_rms(truth), rel=0.15)


def test_memory_for_sparse_data_is_proportional_to_entry_count():
    rng = np.random.default_rng(0)
    size = 20_000
    rows, cols = np.divmod(np.unique(rng.integers(size * size, size=20 * size)), size)
    left, right = 1 + rng.random((2, size))
    complete(coo_array((left[rows] * right[cols], (rows, cols))))  # Excludes the memory of the compiler.
    tracemalloc.start()
    fit = complete(coo_array((left[rows] * right[cols], (rows, cols))))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 400 * rows.size
    assert_allclose(fit.predict(cols, rows), left[cols] * right[rows], rtol=1e-6)


@pytest.fixture(scope="module")
def mean_table_errors():
    runs = [complete_tables.run_case(name, 0.25, seed) for name in ("iris", "wine") for seed in range(4)]
    return pd.DataFrame(runs).mean(numeric_only=True)


def test_error_on_real_tables_is_below_scikit_learn_imputers(mean_table_errors):
    baseline_error = min(mean_table_errors["IterativeImputer"], *mean_table_errors.filter(like="knn"))
    assert mean_table_errors["complete"] < 0.98 * baseline_error


def test_reported_error_on_real_tables_matches_actual_error(mean_table_errors):
    assert mean_table_errors["reported"] == pytest.approx(mean_table_errors["complete"], rel=0.15)


def test_column_errors_are_in_units_of_their_columns():
    truth = load_breast_cancer().data[:, :10]
    missing_mask = np.random.default_rng(0).random(truth.shape) < 0.2
    fit = complete(np.where(missing_mask, np.nan, truth))
    actual_errors = np.sqrt(np.sum((fit.filled() - truth) ** 2, axis=0) / missing_mask.sum(axis=0))
    assert np.abs(np.log(fit.report.column_errors / actual_errors)).max() < 1
    assert_allclose(fit.std(0, np.arange(10)), fit.report.column_errors)


def test_search_on_row_sample_of_long_table_is_accurate():
    truth, data = make_low_rank_problem(30_000, 6, 2, 0.9, noise=0.1)
    fit = complete(data)
    assert fit.report.error == pytest.approx(compute_rms((fit.filled() - truth)[np.isnan(data)]), rel=0.5)
    assert compute_missing_entry_error(fit, truth, data) < 0.25


def test_error_on_hangzhou_metro_is_below_published_error(data_directory):
    published_rmse = 29.5459
    flow = loadmat(data_directory / "tensor/hangzhou.mat")["tensor"]
    is_sampled = np.random.RandomState(1000).rand(80, 108, 25).transpose(0, 2, 1) > 0.7
    residuals = complete(observe(flow, known=is_sampled & (flow > 0))).filled() - flow
    assert compute_rms(residuals[~is_sampled & (flow > 0)]) < 0.97 * published_rmse


def make_mixed_frame():
    frame = pd.DataFrame(make_low_rank_problem(30, 3, 1, 0.8)[1], columns=["a", "b", "a2"])
    return frame.astype({"b": "Float32"}).assign(
        name=["x", None] * 15, large=2**60 + np.arange(30), flag=True, category=pd.Categorical([1, 2] * 15)
    )


def test_input_frame_is_not_modified():
    frame = make_mixed_frame()
    complete(frame).filled()
    pd.testing.assert_frame_equal(frame, make_mixed_frame())


def test_non_numeric_and_complete_columns_keep_values_and_dtypes():
    frame = make_mixed_frame()
    fit = complete(frame)
    folded = fit.fold_in(frame[frame.columns[::-1]])[frame.columns]
    for filled in (fit.filled(), folded):
        assert filled.iloc[:, :3].notna().all(axis=None)
        pd.testing.assert_frame_equal(filled.mask(frame.isna()), frame)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([[1, np.inf]], {}, r"\(0, 1\).* inf\b|\binf .*\(0, 1\)"),
        ([[1j, 2]], {}, "complex"),
        (pd.DataFrame({"a": ["x"]}), {}, "no numeric column"),
        ([[1, 2]], {"bounds": (2, 1)}, "lower bound"),
        ([[1, 2]], {"bounds": 3}, r"\(low, high\)"),
        ([[1, 2]], {"bounds": {"z": (0, 1)}}, "'z'"),
        ([[1, 2]], {"time": "t"}, "time='t' is not a column"),
        ([[1], [2]], {"time": [0, np.nan]}, "no missing value, got one at row 1"),
        ([[1], [2]], {"time": [0, 1, 2]}, r"each of the 2 rows, got shape \(3,\)"),
        ([[1], [2]], {"time": ["01/02/2024"] * 2}, "ISO 8601"),
        (np.ones((2, 2, 2)), {"time": True}, "matrices"),
        ([[1, 2]], {"jobs": 0}, "jobs"),
    ],
)
def test_invalid_input_raises_error_that_names_the_cause(data, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        complete(data, **options)


@settings(max_examples=60)
@given(draw_incomplete_array(12), st.sampled_from(["table", "series", "tensor", "zeros"]))
@pytest.mark.filterwarnings("ignore::rankfill.UndeterminedWarning", "ignore::rankfill.ConvergenceWarning")
def test_small_input_keeps_observed_values_and_gets_bounded_estimates(case, data_type):
    data, _ = case
    if data_type == "tensor":
        data = np.dstack([data, data[::-1] + 1])
    elif data_type == "zeros":
        data = 0 * data
    fit = complete(data, time=data_type == "series")
    observed_mask = ~np.isnan(data)
    assert_array_equal(fit.filled()[observed_mask], data[observed_mask])
    assert np.abs(fit.filled()).max() <= 20 * np.nanmax(np.abs(data))
    assert_allclose(fit.predict(*np.indices(data.shape)), fit.to_dense(), atol=1e-9)


def test_empty_row_and_column_get_mean_values_and_one_warning():
    data = make_low_rank_problem(100, 6, 2, 0.9, noise=0.1)[1] + 10
    data[3] = np.nan
    data[:, 5] = np.nan
    with pytest.warns(UndeterminedWarning, match="1 empty row and 1 empty column") as caught:
        filled = complete(data).filled()
    assert len(caught) == 1
    assert_allclose([*filled[3], *filled[:, 5]], 10, atol=1)


@pytest.fixture(scope="module", params=TALL_AND_WIDE_SHAPES)
def data_and_fit(request):
    data = make_low_rank_problem(*request.param, 2, 0.8, noise=0.2)[1]
    return data, complete(data)


def test_result_is_independent_of_thread_count_and_memory_layout(data_and_fit):
    data, fit = data_and_fit
    thread_count = max(numba.get_num_threads() // 2, 1)
    with ThreadPoolExecutor(2, initializer=numba.set_num_threads, initargs=(thread_count,)) as pool:
        for other_fit in pool.map(complete, [data, np.asfortranarray(data)]):
            assert_array_equal(other_fit.filled(), fit.filled())


def test_result_is_scale_equivariant(data_and_fit):
    data, fit = data_and_fit
    for scale in (1e-200, 1e8, np.geomspace(1e-8, 1e8, data.shape[1])):
        assert_allclose(complete(data * scale).filled() / scale, fit.filled(), atol=2e-3)


def test_pickle_round_trip_preserves_result(data_and_fit):
    _, fit = data_and_fit
    assert_array_equal(pickle.loads(pickle.dumps(fit)).filled(), fit.filled())


def test_optional_dependencies_are_imported_only_on_use():
    program = """
import sys
import rankfill

assert "numpy" not in sys.modules
sys.modules.update(sklearn=None, dask=None, distributed=None)
from rankfill import *

for use_dependency in (lambda: rankfill.LowRankImputer, lambda: complete([[1.0]], scheduler="unused")):
    try:
        use_dependency()
    except ImportError as error:
        print(error)
"""
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert "pip install scikit-learn" in output
    assert "dask[distributed]" in output

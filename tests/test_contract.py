"""The contract that every solver satisfies. Add a new solver to `tests.support.SOLVERS`."""

import multiprocessing
import pickle
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import joblib
import numba
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import coo_array

import rankfill
from rankfill import ConvergenceWarning, UndeterminedWarning, observe
from rankfill.export.bundler import list_algorithm_names
from tests.support import (
    SOLVERS,
    STRUCTURED,
    compute_missing_entry_error,
    draw_incomplete_array,
    make_low_rank_problem,
)


def parametrize_solvers(solvers):
    return pytest.mark.parametrize("solver", solvers, ids=lambda solver: solver.name)


MATRIX_SOLVERS = [solver for solver in SOLVERS if not (solver.is_image_solver or solver.has_custom_contract)]

all_solvers = parametrize_solvers(SOLVERS + STRUCTURED)
general_solvers = parametrize_solvers(SOLVERS)
structured_solvers = parametrize_solvers(STRUCTURED)
symmetric_solvers = parametrize_solvers(
    [solver for solver in STRUCTURED if solver.name != "totally_nonnegative"]
)
matrix_solvers = parametrize_solvers(MATRIX_SOLVERS)
fold_in_solvers = parametrize_solvers([solver for solver in MATRIX_SOLVERS if not solver.is_tensor_solver])
# implicit_als estimates preferences instead of the observed values.
value_estimators = parametrize_solvers([solver for solver in SOLVERS if solver.name != "implicit_als"])


def get_error_tolerance(solver):
    """Return the maximum relative error on the missing entries of ``solver.make_problem()``."""
    if solver.is_image_solver:
        return 0.2
    if solver.has_custom_contract:
        return 0.05
    return 0.01


def solve_without_warnings(solver, *arguments, max_iter=4, **options):
    """Run a few iterations, and ignore the solver's warnings."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", UndeterminedWarning)
        return solver(*arguments, max_iter=max_iter, **options)


def test_every_algorithm_is_in_a_solver_table():
    assert {solver.name for solver in SOLVERS + STRUCTURED} == set(list_algorithm_names()) - {"estimate_rank"}


@value_estimators
def test_defaults_converge_and_preserve_observed_entries(solver):
    truth, data = solver.make_problem()
    result = solver(data)
    observed_mask = ~np.isnan(data)
    assert result.converged
    assert compute_missing_entry_error(result, truth, data) < get_error_tolerance(solver)
    assert_array_equal(result.filled()[observed_mask], data[observed_mask])
    assert_allclose(result.predict(*np.indices(data.shape)), result.to_dense(), rtol=1e-5, atol=1e-6)
    assert len(result.history) == result.n_iter
    assert (result.history.seconds > 0).all()


@matrix_solvers
def test_defaults_converge_on_noisy_data_with_nonzero_mean(solver):
    truth, data = make_low_rank_problem(60, 50, 1, noise=0.05)
    result = solver(data + 10)
    assert result.converged
    assert np.std(result.to_dense() - 10 - truth) < 0.1 * truth.std()


@all_solvers
@pytest.mark.parametrize("masked_value", [np.inf, 1e300, "truth"])
def test_masked_values_do_not_affect_result(solver, masked_value):
    truth, data = solver.make_problem()
    observed_mask = ~np.isnan(data)
    overwritten = np.where(observed_mask, data, truth if masked_value == "truth" else masked_value)
    expected = solver(data).to_dense()
    assert_array_equal(solver(observe(overwritten, known=observed_mask)).to_dense(), expected)
    assert_array_equal(solver(np.ma.array(overwritten, mask=~observed_mask)).to_dense(), expected)


@value_estimators
def test_stored_zero_is_treated_as_observed(solver):
    _, data = solver.make_problem()
    data[:5] *= 0
    indices = np.nonzero(~np.isnan(data))
    result = solver(coo_array((data[indices], indices), shape=data.shape).tocsr())
    assert_array_equal(result.to_dense(), solver(data).to_dense())
    assert np.abs(result.to_dense()[:3]).mean() < 0.05 * np.nanmean(data)


@value_estimators
def test_all_zero_data_gives_zeros(solver):
    result = solver(0 * solver.make_problem()[1])
    assert result.converged
    assert not result.to_dense().any()


@value_estimators
@pytest.mark.parametrize("scale", [1e-8, 1e8, 1e-200, 1e200])
def test_result_is_scale_equivariant(solver, scale):
    _, data = solver.make_problem()
    assert_allclose(
        solver(scale * data).to_dense() / scale, solver(data).to_dense(), atol=1e-5 * np.nanmax(data)
    )


@all_solvers
def test_any_memory_layout_is_accepted_and_not_modified(solver):
    _, data = solver.make_problem()
    expected = solver(data.copy()).filled()
    for layout in (
        data.copy(),
        np.asfortranarray(data),
        np.repeat(data, 2, axis=1)[:, ::2],
        data.astype(">f8"),
    ):
        layout.flags.writeable = False
        assert_array_equal(solver(layout).filled(), expected)
        assert_array_equal(layout, data)


def make_integer_data(solver):
    """Return float64 data whose observed values are integers in the range of uint8."""
    _, data = solver.make_problem()
    if solver.is_image_solver:
        return data
    return np.where(np.isnan(data), data, np.add.outer(np.arange(40), np.arange(30)))


@general_solvers
def test_result_is_independent_of_real_input_dtype(solver):
    data = make_integer_data(solver)
    expected = solver(data).filled()
    from_uint8 = observe(np.nan_to_num(data).astype(np.uint8), known=~np.isnan(data))
    assert_array_equal(solver(from_uint8).filled(), expected)
    assert_allclose(solver(data.astype(np.float32)).filled(), expected, atol=0.02)
    frame = pd.DataFrame(data).rename(columns="c{}".format, index="r{}".format)
    expected_frame = pd.DataFrame(expected, index=frame.index, columns=frame.columns)
    pd.testing.assert_frame_equal(solver(frame.astype("Int64")).filled(), expected_frame)


@parametrize_solvers([solver for solver in SOLVERS if solver.supports_complex])
def test_complex_phase_of_data_is_applied_to_result(solver):
    data = make_integer_data(solver)
    phase = 0.6 + 0.8j
    assert_allclose(solver(data * phase).filled(), solver(data).filled() * phase, atol=0.02)


@parametrize_solvers([solver for solver in SOLVERS if not solver.supports_complex] + STRUCTURED)
def test_real_solver_rejects_complex_data(solver):
    _, data = solver.make_problem()
    with pytest.raises(TypeError, match="complex"):
        solver(data + 1j)


@general_solvers
def test_data_without_observed_entries_raises_value_error(solver):
    _, data = solver.make_problem()
    with pytest.raises(ValueError, match="no entry is observed"):
        solver(np.nan * data)


@general_solvers
def test_one_dimensional_data_raises_value_error(solver):
    _, data = solver.make_problem()
    with pytest.raises(ValueError, match="axes"):
        solver(data[0])


@general_solvers
def test_duplicate_entry_is_reported_with_index(solver):
    with pytest.raises(ValueError, match=r"duplicate entries at index \(1, 0\)"):
        solver(coo_array(([1.0, 2.0, 3.0], ([1, 0, 1], [0, 1, 0]))))


@general_solvers
def test_infinite_value_is_reported_with_index(solver):
    _, data = solver.make_problem()
    data[3, 4] = -np.inf
    with pytest.raises(ValueError, match=r"got -inf at index \(3, 4\)"):
        solver(data)


@general_solvers
def test_zero_max_iter_raises_value_error(solver):
    _, data = solver.make_problem()
    with pytest.raises(ValueError, match="max_iter"):
        solver(data, max_iter=0)


@general_solvers
def test_start_with_wrong_shape_raises_value_error(solver):
    _, data = solver.make_problem()
    start = solver(data[:-1]).model
    with pytest.raises(ValueError, match="start has shape"):
        solver(data, start=start)


@all_solvers
def test_misspelled_keyword_is_reported_with_solver_name(solver):
    _, data = solver.make_problem()
    message = rf"^{solver.name}\(\) got an unexpected keyword argument 'max_itr'"
    with pytest.raises(TypeError, match=message):
        solver(data, max_itr=3)


@parametrize_solvers([solver for solver in SOLVERS if solver.required_argument == "rank"])
@pytest.mark.parametrize("rank", [0, -1, 31, 2.5, "2"])
def test_invalid_rank_raises(solver, rank):
    with pytest.raises((TypeError, ValueError), match="rank must be"):
        solver(solver.make_problem()[1], rank)


@matrix_solvers
def test_empty_rows_and_columns_get_mean_values_and_one_warning(solver):
    _, data = solver.make_problem()
    data[[3, 7]] = data[:, 5] = np.nan
    with pytest.warns(UndeterminedWarning, match=r"98 entries.*2 empty rows and 1 empty column") as caught:
        dense = solver(data).to_dense()
    assert len(caught) == 1
    assert_allclose(dense[3], np.delete(dense, [3, 7], axis=0).mean(axis=0), atol=1e-5)
    assert_allclose(dense[:, 5], np.delete(dense, 5, axis=1).mean(axis=1), atol=1e-5)


@matrix_solvers
def test_each_component_of_disconnected_pattern_is_fitted(solver):
    truth, data = make_low_rank_problem(80, 60, density=0.7, positive=True)
    between_components = np.not_equal.outer(np.arange(80) < 50, np.arange(60) < 30)
    with pytest.warns(UndeterminedWarning, match=r"2400 entries.*2 groups") as caught:
        dense = solver(np.where(between_components, np.nan, data)).to_dense()
    assert len(caught) == 1
    assert_allclose(dense[~between_components], truth[~between_components], atol=0.05)
    assert dense[between_components].mean() == pytest.approx(truth.mean(), rel=0.2)
    assert np.abs(dense).max() < 2 * truth.max()


@general_solvers
def test_reaching_max_iter_warns(solver):
    with pytest.warns(ConvergenceWarning, match="no convergence after 2 iterations"):
        result = solver(solver.make_problem()[1], max_iter=2)
    assert not result.converged
    assert result.n_iter == 2


@general_solvers
def test_callback_receives_each_iterate_and_can_stop_run(solver):
    _, data = solver.make_problem()
    iterates = []

    def record_iterate(partial_result):
        iterates.append(partial_result)
        return partial_result.n_iter == 2

    result = solver(data, callback=record_iterate)
    assert [partial_result.n_iter for partial_result in iterates] == [1, 2]
    assert_array_equal(result.to_dense(), iterates[-1].to_dense())
    assert not result.converged


@value_estimators
def test_warm_start_converges_without_modifying_start(solver):
    truth, data = solver.make_problem()
    initial_result = solve_without_warnings(solver, data)
    initial_result.predict(0, 0)  # Populate any cache of the model before it is pickled.
    pickled_start = pickle.dumps(initial_result.model)
    assert compute_missing_entry_error(
        solver(data, start=initial_result.model), truth, data
    ) < get_error_tolerance(solver)
    assert pickle.dumps(initial_result.model) == pickled_start


@all_solvers
def test_result_survives_save_and_load(solver, tmp_path):
    _, data = solver.make_problem()
    result = solve_without_warnings(solver, data)
    rankfill.save(result, tmp_path / "result.npz")
    loaded = rankfill.load(tmp_path / "result.npz")
    assert type(loaded.model) is type(result.model)
    assert_array_equal(loaded.to_dense(), result.to_dense())


@pytest.fixture(scope="module")
def large_sparse_data():
    """Return a 200,000 x 200,000 matrix of rank 1, with about three observed entries per row."""
    rng = np.random.default_rng(0)
    size = 200_000
    rows, cols = np.divmod(np.unique(rng.integers(size * size, size=3 * size)), size)
    values = rng.random(size)[rows] * rng.random(size)[cols]
    return observe(values, at=(rows, cols), shape=(size, size))


@parametrize_solvers([solver for solver in SOLVERS if not solver.is_dense])
def test_sparse_solver_memory_is_proportional_to_entry_count(solver, large_sparse_data):
    tracemalloc.start()
    try:
        result = solve_without_warnings(solver, large_sparse_data)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 1500 * large_sparse_data.size  # Dense: 500,000 bytes per entry.
    assert np.isfinite(result.predict([0, 199_999], [5, 7])).all()
    with pytest.raises(MemoryError, match=r"320 GB.*predict"):
        result.to_dense()


@parametrize_solvers([solver for solver in SOLVERS if solver.is_dense])
def test_dense_solver_raises_memory_error_for_large_shape(solver, large_sparse_data):
    with pytest.raises(MemoryError, match=r"use (riemannian_cg|tt_als|gauss_newton)"):
        solver(large_sparse_data)


@all_solvers
def test_result_depends_only_on_seed_and_not_on_thread_count(solver):
    _, data = solver.make_problem(large=True)
    global_rng_state = pickle.dumps(np.random.get_state())  # noqa: NPY002
    thread_count = numba.get_num_threads()
    expected = solve_without_warnings(solver, data, seed=7).to_dense()
    numba.set_num_threads(1)
    try:
        assert_array_equal(solve_without_warnings(solver, data, seed=7).to_dense(), expected)
    finally:
        numba.set_num_threads(thread_count)
    assert pickle.dumps(np.random.get_state()) == global_rng_state  # noqa: NPY002


def stop_after_three_iterations(result):
    return result.n_iter == 3


@all_solvers
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_result_is_identical_in_threads_and_processes(solver):
    _, data = solver.make_problem(large=True)
    arguments = (data, *solver.get_arguments(data))
    options = {"callback": stop_after_three_iterations}
    function = getattr(rankfill, solver.name)
    expected = function(*arguments, **options).to_dense()
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: function(*arguments, **options), range(3)))
    results += joblib.Parallel(2)([joblib.delayed(function)(*arguments, **options)])
    if "fork" in multiprocessing.get_all_start_methods():
        with multiprocessing.get_context("fork").Pool(1) as pool:
            results.append(pool.apply_async(function, arguments, options).get(timeout=200))
    for result in results:
        assert_array_equal(result.to_dense(), expected)


@fold_in_solvers
def test_fold_in_of_single_row_matches_batch(solver):
    truth, data = make_low_rank_problem(70, 30, positive=True)
    result = solver(data[:60])
    new_rows = data[60:].copy()
    new_rows[-1] = np.nan
    batch = result.fold_in(new_rows)
    assert_allclose(batch[:-1], truth[60:-1], atol=0.03)
    assert_allclose(batch[-1], result.to_dense().mean(axis=0), atol=1e-5)
    for row, expected in zip(new_rows, batch, strict=True):
        assert_allclose(result.fold_in(row), expected, atol=1e-8)


@value_estimators
@pytest.mark.filterwarnings("ignore::rankfill.UndeterminedWarning")
@pytest.mark.parametrize(
    "data",
    [[[2.0]], [[1, np.nan, 3, 2]], [[1], [3], [np.nan]], [[1, 2], [2, np.nan]], [[1, 2], [3, 5]]],
    ids=["1x1", "1xn", "nx1", "2x2", "full"],
)
def test_minimal_shapes_are_filled_within_data_range(solver, data):
    data = np.array(data)
    filled = solver(data, 1).filled()
    assert_array_equal(filled[~np.isnan(data)], data[~np.isnan(data)])
    assert ((filled > 0.5) & (filled < 5.1)).all()


@structured_solvers
def test_structured_solver_reproduces_observed_entries(solver):
    _, data = solver.make_problem()
    observed_mask = ~np.isnan(data)
    assert_allclose(solver(data).to_dense()[observed_mask], data[observed_mask], atol=1e-5)


@structured_solvers
def test_structured_solver_is_scale_equivariant(solver):
    _, data = solver.make_problem()
    expected = solver(data).to_dense()
    for scale in (2.0**-600, 2.0**600):
        assert_allclose(solver(scale * data).to_dense() / scale, expected, atol=1e-9)


@structured_solvers
def test_structured_solver_preserves_labels(solver):
    _, data = solver.make_problem()
    expected = solver(data).to_dense()
    names = [f"v{i}" for i in range(len(data))]
    frame = pd.DataFrame(data, index=names, columns=names)
    result = solver(frame)
    assert result.converged
    pd.testing.assert_frame_equal(result.filled(), frame.where(~np.isnan(data), expected))
    assert_allclose(result.predict([0, 1], [3, 2]), expected[[0, 1], [3, 2]], atol=1e-9)


@structured_solvers
def test_structured_solver_returns_zeros_for_zero_data(solver):
    _, data = solver.make_problem()
    assert not solver(0 * data).to_dense().any()


@symmetric_solvers
def test_symmetric_solver_accepts_either_triangle(solver):
    _, data = solver.make_problem()
    upper_triangle = np.where(np.tri(len(data), k=-1), np.nan, data)
    expected = solver(data).filled()
    assert_array_equal(solver(upper_triangle).filled(), expected)
    assert_array_equal(solver(upper_triangle.T).filled(), expected)


@symmetric_solvers
def test_symmetric_solver_rejects_rectangular_data(solver):
    _, data = solver.make_problem()
    with pytest.raises(ValueError, match="square"):
        solver(data[1:])


@symmetric_solvers
def test_symmetric_solver_rejects_asymmetric_data(solver):
    _, data = solver.make_problem()
    data[2, 5] = 0.25
    data[5, 2] = 0.5
    with pytest.raises(ValueError, match=r"got 0.25 at index \(2, 5\) and 0.5 at index \(5, 2\)"):
        solver(data)


@value_estimators
@settings(max_examples=8)
@given(draw_incomplete_array(max_length=13), st.integers(1, 6))
def test_random_shapes_ranks_and_masks_give_finite_estimates(solver, case, rank):
    signed_data, _ = case
    data = np.abs(signed_data)
    result = solve_without_warnings(solver, data, min(rank, *data.shape), max_iter=25)
    assert_array_equal(result.filled()[~np.isnan(data)], data[~np.isnan(data)])
    assert np.isfinite(result.to_dense()).all()
    assert not result.converged or np.abs(result.to_dense()).max() < 100 * np.nanmax(data)


def make_noisy_problem(solver, noise=0.3, density=0.5, seed=0):
    """Return a matrix or tensor of rank 2 and standard deviation 1, and noisy entries of it."""
    rng = np.random.default_rng(seed)
    if solver.is_tensor_solver:
        truth = np.einsum("ir,jr,kr->ijk", *(rng.standard_normal((length, 2)) for length in (14, 12, 11)))
    else:
        truth = rng.standard_normal((60, 2)) @ rng.standard_normal((2, 40))
    truth /= truth.std()
    noisy = truth + noise * rng.standard_normal(truth.shape)
    return truth, np.where(rng.random(truth.shape) < density, noisy, np.nan)


def compute_missing_entry_rmse(estimate, truth, data):
    return np.sqrt(np.mean((estimate - truth)[np.isnan(data)] ** 2))


def solve_with_offset(solver, data, offset):
    """Run `solver` on ``data + offset`` at rank 3, or with a penalty that is independent of `offset`."""
    return getattr(rankfill, solver.name)(data + offset, *solver.get_arguments(data, rank=3))


# The image solvers need images, and have their own tests below.
low_rank_estimators = parametrize_solvers(
    [solver for solver in SOLVERS if not solver.is_image_solver and solver.name != "implicit_als"]
)
image_solvers = parametrize_solvers([solver for solver in SOLVERS if solver.is_image_solver])


@low_rank_estimators
@pytest.mark.filterwarnings("ignore::rankfill.UndeterminedWarning")
def test_defaults_are_no_worse_than_mean_on_sparse_noisy_data(solver):
    truth, data = make_noisy_problem(solver, noise=0.5, density=0.25)
    means = np.nanmean(data, axis=None if solver.is_tensor_solver else 0)
    estimate = solve_with_offset(solver, data, 10).to_dense() - 10
    assert compute_missing_entry_rmse(estimate, truth, data) < compute_missing_entry_rmse(means, truth, data)


@image_solvers
def test_image_solver_is_no_worse_than_mean_on_noisy_image(solver):
    truth, data = solver.make_problem()
    data += 0.3 * truth.std() * np.random.default_rng(0).standard_normal(data.shape)
    mean_rmse = compute_missing_entry_rmse(np.nanmean(data), truth, data)
    assert compute_missing_entry_rmse(solver(data).to_dense(), truth, data) < mean_rmse


@low_rank_estimators
@pytest.mark.parametrize(("offset", "noise"), [(1e9, 0), (1e9, 0.1), (273.15, 0.1)])
def test_offset_is_harmless_at_one_more_rank(solver, offset, noise):
    truth, data = make_noisy_problem(solver, noise, density=0.7)
    result = solve_with_offset(solver, data, offset)
    # These solvers shrink exact data too, or need more entries to recover it.
    is_biased = solver.has_custom_contract or solver.name in ("soft_impute", "halrtc", "tsvd_nuclear")
    max_rmse = 0.3 if noise or is_biased else 0.01
    assert result.converged
    assert compute_missing_entry_rmse(result.to_dense() - offset, truth, data) < max_rmse
    if not solver.is_tensor_solver:
        assert compute_missing_entry_rmse(result.fold_in(data + offset) - offset, truth, data) < max_rmse


@image_solvers
def test_offset_is_harmless_to_image_solver(solver):
    truth, data = solver.make_problem()
    expected_rmse = compute_missing_entry_rmse(solver(data).to_dense(), truth, data)
    assert compute_missing_entry_rmse(solver(data + 1e9).to_dense() - 1e9, truth, data) < 1.2 * expected_rmse


@general_solvers
@pytest.mark.parametrize("pattern", ["constant", "outlier", "offset"])
def test_max_iter_ends_run_with_zero_tolerance_on_degenerate_data(solver, pattern):
    _, data = solver.make_problem()
    if pattern == "constant":
        data = 0 * data + 1
    elif pattern == "outlier":
        data[0, 0] = 1e12
    else:
        data += 1e12
    assert solve_without_warnings(solver, data, max_iter=6, tol=0).n_iter <= 6


@general_solvers
def test_observed_integers_above_float_precision_are_unchanged(solver):
    data = make_integer_data(solver)
    observed_mask = ~np.isnan(data)
    integers = 2**60 + 1 + 2**20 * np.nan_to_num(data).astype(np.int64)
    filled = solve_without_warnings(solver, observe(integers, known=observed_mask)).filled()
    assert [int(value) for value in filled[observed_mask]] == integers[observed_mask].tolist()


@all_solvers
def test_observed_decimals_are_unchanged(solver):
    _, data = solver.make_problem()
    data *= 0.1
    observed_mask = ~np.isnan(data)
    assert_array_equal(solve_without_warnings(solver, data).filled()[observed_mask], data[observed_mask])


# The other models store every entry, or condition on the observed ones.
@parametrize_solvers(
    [solver for solver in SOLVERS if not solver.is_dense or solver.name == "variable_projection"]
)
def test_model_does_not_store_training_values(solver):
    _, data = make_low_rank_problem(noise=0.1, positive=True)
    data = np.abs(data)
    result = solve_without_warnings(solver, data)
    result.predict(0, 0)  # Populate any cache of the model.
    pickled_model = pickle.dumps(result.model)
    # A recommender keeps the smallest and the largest value as its bounds.
    inner_values = np.sort(data[~np.isnan(data)])[1:-1]
    for values in (inner_values, inner_values / result.observed.scale):
        assert not any(value.tobytes() in pickled_model for value in values)


@general_solvers
def test_warning_points_at_caller(solver):
    _, data = solver.make_problem()
    with pytest.warns(ConvergenceWarning) as caught:
        getattr(rankfill, solver.name)(data, *solver.get_arguments(data), max_iter=1)
    assert caught[0].filename == __file__


@general_solvers
def test_none_selects_default_tol(solver):
    _, data = solver.make_problem()
    expected = solve_without_warnings(solver, data).to_dense()
    assert_array_equal(solve_without_warnings(solver, data, tol=None).to_dense(), expected)

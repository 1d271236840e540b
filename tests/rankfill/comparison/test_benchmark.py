"""`compare_methods` and `trace_convergence`."""

import sys
from functools import partial

import numba
import numpy as np
import pandas as pd
import pytest
from numba.core.event import trigger_event
from scipy.sparse import coo_array

import rankfill
from rankfill import compare_methods, trace_convergence
from rankfill.comparison import stopwatch
from rankfill.comparison.signatures import bind_arguments
from tests.dask_cluster import start_local_cluster

TRUTH = np.random.default_rng(0).normal(size=(20, 2)) @ np.random.default_rng(1).normal(size=(2, 15))


def compare(methods, truth=TRUTH, **options):
    return compare_methods(truth, methods, **{"observed_fractions": [0.6], "seeds": 1} | options)


def record_inputs(truth, **options):
    """Return the inputs and the scores of a method that fills in zeros."""
    inputs = []

    def fill_zeros(data):
        inputs.append(data.copy())
        return np.nan_to_num(data)

    return inputs, compare({"zeros": fill_zeros}, truth, **options)


@pytest.fixture
def clock(monkeypatch):
    """A list whose sum is the time that the stopwatch reads."""
    durations = []
    monkeypatch.setattr(stopwatch, "perf_counter", lambda: sum(durations))
    return durations


def test_result_has_one_row_per_method_fraction_and_seed():
    results = compare({"a": np.nan_to_num, "b": np.nan_to_num}, observed_fractions=[0.3, 0.6], seeds=2)
    expected = [[name, fraction, seed] for name in "ab" for fraction in (0.3, 0.6) for seed in (0, 1)]
    assert results[["method", "observed_fraction", "seed"]].to_numpy().tolist() == expected


def test_masks_are_nested_within_a_seed_and_differ_between_seeds():
    inputs, _ = record_inputs(TRUTH, observed_fractions=[0.3, 0.6], seeds=2)
    small, other_seed, large, _ = ~np.isnan(inputs)
    assert (small.sum(), large.sum()) == (90, 180)
    assert large[small].all()
    assert not large[other_seed].all()


@pytest.mark.parametrize(
    "truth", [TRUTH, TRUTH * 1j, TRUTH * 1e-170, TRUTH.reshape(20, 5, 3), np.where(TRUTH > 1, np.nan, TRUTH)]
)
def test_scores_cover_exactly_the_held_out_entries(truth):
    (data,), results = record_inputs(truth, metrics={"count": lambda expected, _: expected.size})
    held_out = truth[np.isnan(data) & ~np.isnan(truth)]
    scale = np.abs(held_out).max()
    assert results["count"].item() == held_out.size == round(0.4 * np.isfinite(truth).sum())
    assert results["rmse"].item() / scale == pytest.approx(np.sqrt(np.mean(np.abs(held_out / scale) ** 2)))
    assert results["relative_error"].item() == pytest.approx(1)


def test_channel_axis_hides_whole_pixels_of_an_integer_image():
    image = np.random.default_rng(0).integers(0, 256, (10, 10, 3), np.uint8)
    (data,), _ = record_inputs(image, channel_axis=-1)
    assert np.bincount(np.isnan(data).sum(axis=2).ravel()).tolist() == [60, 0, 0, 40]
    assert (data == image).sum() == 180


def test_nrmse_of_a_frame_is_independent_of_column_units():
    frame = pd.DataFrame(TRUTH).assign(constant=0.1).astype("Float64")
    frame.iloc[0, 0] = pd.NA
    (data,), results = record_inputs(frame * np.geomspace(1, 1e6, 16))
    values = frame.to_numpy(float, na_value=np.nan)[:, :15]
    standardized = (values / np.nanstd(values, axis=0))[np.isnan(data[:, :15])]
    assert results["nrmse"].item() == pytest.approx(np.sqrt(np.nanmean(standardized**2)))


def test_sparse_truth_gives_sparse_input():
    def solve(data, rank):
        assert data.nnz == 180
        return rankfill.svp(data, rank)

    assert compare({"svp": solve}, coo_array(TRUTH), rank=2)["relative_error"].item() < 1e-4


def test_method_cannot_modify_truth_or_another_input():
    def overwrite(data):
        assert data.base is None
        data[:] = 7
        return data

    truth = TRUTH.copy()
    results = compare({"overwrite": overwrite, "zeros": np.nan_to_num}, truth)
    assert results["relative_error"][1] == 1
    assert np.array_equal(truth, TRUTH)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (lambda data, rank: rank, 2),
        (lambda data, rank, /: rank, 2),
        (lambda data, *, ranks: ranks, 2),
        (lambda data, rank=None: rank, 2),
        (lambda data, rank=5: rank, 5),
        (partial(lambda data, rank: rank or 0, rank=None), 0),
        (lambda data, **options: len(options), 0),
    ],
)
def test_rank_is_passed_only_to_an_unset_parameter(method, expected):
    assert bind_arguments(method, TRUTH, 2)() == expected


def test_default_rank_is_the_numerical_rank():
    results = compare({"svp": rankfill.svp})
    assert results["rank"].item() == 2
    assert results["relative_error"].item() < 1e-4


def test_required_rank_of_full_rank_truth_raises():
    with pytest.raises(ValueError, match="'svp' requires a rank"):
        compare({"svp": rankfill.svp}, np.eye(5))


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (lambda data: 1 / 0, "ZeroDivisionError"),
        (lambda data: sys.exit(3), "SystemExit: 3"),
        (lambda data: data, "NaN or inf at 120 held-out entries"),
        (lambda data: np.ma.masked_array(np.nan_to_num(data), np.isnan(data)), "NaN or inf"),
        (lambda data: data.T, "must have shape"),
        (lambda data: None, "got None"),
        (lambda data: iter([]), "got None"),
    ],
)
def test_failure_is_recorded_and_other_methods_run(method, message):
    with pytest.warns(RuntimeWarning, match=f"'bad' failed in 1 run.*{message}"):
        results = compare({"bad": method, "zeros": np.nan_to_num})
    assert message in results["failure"][0]
    assert results["failure"].isna().tolist() == results["relative_error"].notna().tolist() == [False, True]


def test_solver_warning_is_recorded():
    assert "no convergence" in compare({"svp": partial(rankfill.svp, max_iter=1)})["warning"].item()


def test_generator_is_scored_by_its_last_iterate():
    assert compare({"a": lambda data: iter([0 * TRUTH, 1.5 * TRUTH])})[
        "relative_error"
    ].item() == pytest.approx(0.5)


def test_time_excludes_compilation(clock):
    def solve(data):
        clock.append(2)
        with trigger_event("numba:compiler_lock"), trigger_event("numba:compiler_lock"):
            clock.append(100)
        return np.nan_to_num(data)

    assert compare({"solve": solve})["seconds"].item() == 2


def test_numba_compilation_pauses_the_stopwatch(clock):
    def never_called():
        pass

    @numba.extending.overload(never_called)
    def advance_clock_during_typing():
        clock.append(100)
        return lambda: None

    with stopwatch.start_stopwatch() as timer:
        numba.njit(lambda: never_called())()
    assert clock
    assert timer.seconds == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"observed_fractions": [30]}, ValueError, "observed_fractions must be above 0 and below 1, got 30"),
        ({"observed_fractions": []}, ValueError, "must not be empty"),
        ({"seeds": 0}, ValueError, "seeds must be at least 1"),
        ({"rank": 1.5}, TypeError, "rank must be an integer"),
        ({"channel_axis": 2}, ValueError, "channel_axis must be between"),
        ({"metrics": {"rmse": max}}, ValueError, "standard column"),
        ({"methods": [max]}, TypeError, "methods must map names to functions"),
        ({"methods": {"a": "als"}}, TypeError, "must be callable"),
        ({"truth": [[1, np.nan]]}, ValueError, "at least 2 known entries"),
    ],
)
def test_invalid_argument_raises(options, error, message):
    with pytest.raises(error, match=message):
        compare(**{"methods": {"zeros": np.nan_to_num}} | options)


def test_joblib_and_dask_match_the_serial_scores():
    methods = {"ones": lambda data: np.nan_to_num(data, nan=1)}
    expected = compare(methods, seeds=3)["rmse"]
    assert compare(methods, seeds=3, jobs=2)["rmse"].equals(expected)
    with start_local_cluster() as cluster:
        assert compare(methods, seeds=3, scheduler=cluster.scheduler_address)["rmse"].equals(expected)


def yield_iterates(data):
    for power in range(1, 5):
        yield TRUTH * (1 - 0.1**power)


def report_iterates(data, callback):
    for iterate in yield_iterates(data):
        if callback(iterate):
            break
    return iterate


@pytest.mark.parametrize("method", [yield_iterates, report_iterates])
def test_trace_has_each_iterate_until_the_target_error(method):
    trace = trace_convergence(TRUTH, {"a": method}, observed_fraction=0.6, target_error=0.005)
    assert trace["iteration"].tolist() == [1, 2, 3]
    np.testing.assert_allclose(trace["relative_error"], [0.1, 0.01, 0.001])


def test_trace_time_is_cumulative_excludes_scoring_and_stops_at_timeout(clock):
    class SlowArray:
        def __array__(self, dtype=None, copy=None):
            clock.append(100)
            return TRUTH

    def solve(data):
        for _ in range(10):
            clock.append(2)
            yield SlowArray()

    assert trace_convergence(TRUTH, {"a": solve}, observed_fraction=0.6, timeout=5)["seconds"].tolist() == [
        2,
        4,
        6,
    ]


def test_trace_ends_at_the_error_of_compare_methods():
    methods = {"svp": rankfill.svp, "zeros": np.nan_to_num}
    errors = trace_convergence(TRUTH, methods, observed_fraction=0.6).groupby("method")["relative_error"]
    assert errors.size()["svp"] > errors.size()["zeros"] == 1
    assert errors.last().tolist() == compare(methods)["relative_error"].tolist()


def test_trace_keeps_the_iterates_before_a_failure():
    with pytest.warns(RuntimeWarning, match="must be finite"):
        trace = trace_convergence(TRUTH, {"a": lambda data: iter([TRUTH, data])}, observed_fraction=0.6)
    assert trace["failure"].isna().tolist() == [True, False]

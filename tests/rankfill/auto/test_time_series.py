"""`complete` on rows that are ordered in time."""

import numpy as np
import pandas as pd
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose

from rankfill import complete


def make_sensor_series():
    """Return 400 rows of 6 correlated random walks."""
    rng = np.random.default_rng(0)
    common_walks = rng.standard_normal((400, 2)).cumsum(axis=0) @ rng.standard_normal((2, 6))
    return common_walks + 0.1 * rng.standard_normal((400, 6)).cumsum(axis=0)


@pytest.fixture(scope="module")
def outage_estimates():
    """Return the results of `complete` and of linear interpolation for outages of columns and of rows."""
    data = make_sensor_series()
    data[50:90, 0] = np.nan
    data[200:230, 3] = np.nan
    data[300:305] = np.nan
    frame = pd.DataFrame(data, pd.date_range("2024", periods=400, freq="h"))
    return complete(frame).filled().to_numpy(), frame.interpolate(limit_direction="both").to_numpy()


def test_column_outage_is_filled_from_other_columns(outage_estimates):
    filled, interpolated = outage_estimates
    truth = make_sensor_series()
    assert norm((filled - truth)[:290]) < 0.3 * norm((interpolated - truth)[:290])


def test_empty_rows_are_interpolated(outage_estimates):
    filled, interpolated = outage_estimates
    assert_allclose(filled[300:305], interpolated[300:305])


def test_times_can_be_uneven_and_unsorted():
    times = np.sort(np.random.default_rng(0).uniform(0, 100, 80))
    truth = pd.DataFrame({"t": times, "a": 3 * times + 1}).sample(frac=1, random_state=0)
    data = truth.assign(a=truth.a.mask(truth.index % 7 == 3))
    pd.testing.assert_frame_equal(complete(data, time="t").filled(), truth)


def test_seasonal_candidate_fills_long_outages():
    rng = np.random.default_rng(0)
    profile = rng.standard_normal((24, 3)).cumsum(axis=0)
    truth = rng.normal(np.tile(profile, (30, 1)), 0.05)
    data = truth.copy()
    data[100:118] = np.nan
    data[500:520] = np.nan
    fit = complete(data, time=True)
    assert "season of 24" in fit.report.method
    assert np.abs(fit.filled() - truth).max() < 0.4


@pytest.mark.parametrize(("origin", "period"), [(-np.pi, 2 * np.pi), (0, 360)])
def test_angles_are_filled_across_wraparound(origin, period):
    turns = np.arange(400)[:, None] / 70 + 0.001 * make_sensor_series() + np.arange(6) / 9
    truth = origin + period * (turns % 1)
    data = truth.copy()
    data[60:150, 0] = np.nan
    data[200:215] = np.nan
    filled = complete(data, time=True).filled()
    errors_in_turns = ((filled - truth) / period + 0.5) % 1 - 0.5
    assert np.abs(errors_in_turns).max() < 0.02
    assert origin <= filled.min() <= filled.max() <= origin + period


def test_square_wave_is_not_detected_as_angle():
    data = np.tile(np.repeat([0.0, 350], 20), 5)[:, None].copy()
    data[19:21] = np.nan
    assert not complete(data, time=True).model.periods.any()

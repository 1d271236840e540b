"""Period detection and the seasonal profile."""

import numpy as np

from kernels.timeseries.seasonality import compute_seasonal_profile, detect_period

TIMES = np.arange(240.0)


def test_period_of_sine_wave_is_detected():
    assert detect_period(np.sin(2 * np.pi * TIMES / 12)[:, None], TIMES) == 12


def test_linear_trend_has_no_period():
    assert detect_period(TIMES[:, None], TIMES) == 0


def test_seasonal_profile_excludes_the_entry_itself():
    series = np.zeros((TIMES.size, 1))
    series[5] = 100
    profile = compute_seasonal_profile(series, TIMES, 12)
    assert np.flatnonzero(profile).tolist() == list(range(17, 240, 12))

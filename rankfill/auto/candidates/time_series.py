"""The candidates for rows in time order: interpolation, and Gaussian Markov processes."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from math import ceil
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator
from scipy.linalg import eigh

from algorithms.gaussian_em import gaussian_em
from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.solver.dense_model import Dense
from kernels.solver.exceptions import capture_warnings
from kernels.timeseries.interpolation import interpolate_columns
from kernels.timeseries.seasonality import compute_seasonal_profile, detect_period
from kernels.timeseries.smoothing import solve_conditional_mean
from rankfill.auto.candidates.base import (
    CandidateFamily,
    CandidateKey,
    KeyedMembers,
    SearchResult,
    compute_member_residuals,
)
from rankfill.auto.ensemble import EnsembleMember
from rankfill.auto.problem import Problem
from rankfill.auto.validation import ValidationSet
from rankfill.preprocessing.scaling import ColumnScaler, fit_column_scaler

# Columns are split into blocks of at most this size, each with its own covariance. Empirical.
_MAX_COVARIANCE_COLUMNS = 128
# Moments are estimated from at most this many rows, for the columns with the minimum of values. Empirical.
_MOMENT_MAX_ROWS = 20_000
_MOMENT_MIN_VALUES = 3
# The options of `gaussian_em` for the moments. Empirical.
_MOMENT_TOLERANCE = 0.02
_MOMENT_MAX_ITERATIONS = 25
# Added to the diagonal of the moments to keep them positive definite. Empirical.
_MOMENT_RELATIVE_JITTER = 1e-6
_MOMENT_ABSOLUTE_JITTER = 1e-14
# Upper limit of an AR(1) coefficient. The precision is infinite at 1.
_MAX_AUTOCORRELATION = 1 - 1e-12


class _Process(Enum):
    """A Gaussian Markov model of the rows."""

    RANDOM_WALK = auto()  # The steps are correlated across columns.
    AR1_FACTORS = auto()  # The columns are linear combinations of independent AR(1) processes.


_INTERPOLATION_KEY = CandidateKey("time_series", "interpolation", "interpolation")
_PROCESS_BY_KEY = {
    CandidateKey("time_series", "random_walk", "interpolation with correlated steps"): _Process.RANDOM_WALK,
    CandidateKey("time_series", "ar1", "factors that are smooth in time"): _Process.AR1_FACTORS,
}


class TimeSeriesSettings(NamedTuple):
    """The seasonal `period` in time steps, or 0 if there is none."""

    period: int

    @property
    def seasonal_key(self) -> CandidateKey:
        return CandidateKey("time_series", "seasonal", f"a season of {self.period} rows with smooth factors")


class _StandardizedSeries(NamedTuple):
    """The dense training data in the units of `scaler`: with NaN, and linearly interpolated."""

    scaler: ColumnScaler
    incomplete: Array
    interpolated: Array


@dataclass(frozen=True, eq=False)
class TimeSeriesFamily(CandidateFamily[TimeSeriesSettings]):
    """Linear interpolation, two Markov processes, and one of them on top of a seasonal profile.

    `times` are increasing, in units of the median time step.
    """

    times: Array

    supports_new_rows = False
    empty_row_key = _INTERPOLATION_KEY

    @classmethod
    def from_problem(cls, problem: Problem) -> Self:
        if problem.times is None:
            raise ValueError("TimeSeriesFamily needs row times, got problem.times=None.")
        return cls(problem.times)

    def search(
        self, training: Observed, validation: ValidationSet, rng: Generator
    ) -> SearchResult[TimeSeriesSettings]:
        series = self._standardize_series(training)
        settings = TimeSeriesSettings(detect_period(series.interpolated, self.times))
        keys = list(_PROCESS_BY_KEY)
        if settings.period > 0:
            keys.append(settings.seasonal_key)
        members = self._generate_members(series, settings, keys)
        return SearchResult(settings, compute_member_residuals(members, validation))

    def refit(
        self,
        training: Observed,
        settings: TimeSeriesSettings,
        keys: Collection[CandidateKey],
        rng: Generator,
        *,
        warm_start: bool,
    ) -> KeyedMembers:
        return self._generate_members(self._standardize_series(training), settings, keys)

    def get_default_weights(self, keys: Collection[CandidateKey]) -> dict[CandidateKey, float]:
        return {_INTERPOLATION_KEY: 1.0} if _INTERPOLATION_KEY in keys else {}

    def _standardize_series(self, training: Observed) -> _StandardizedSeries:
        scaler = fit_column_scaler(training)
        incomplete = scaler.transform(training).to_dense_with_mask(np.nan)[0]
        return _StandardizedSeries(scaler, incomplete, interpolate_columns(incomplete, self.times))

    def _generate_members(
        self, series: _StandardizedSeries, settings: TimeSeriesSettings, keys: Collection[CandidateKey]
    ) -> KeyedMembers:
        """Yield the interpolation, and the other candidates that are in `keys`."""
        yield _INTERPOLATION_KEY, EnsembleMember(Dense(series.interpolated), series.scaler)

        process_keys = [key for key in _PROCESS_BY_KEY if key in keys]
        if process_keys:
            processes = [_PROCESS_BY_KEY[key] for key in process_keys]
            estimates = _smooth_series(series.incomplete, series.interpolated, self.times, processes)
            for key, estimate in zip(process_keys, estimates, strict=True):
                yield key, EnsembleMember(Dense(estimate), series.scaler)

        if settings.seasonal_key in keys:
            profile = compute_seasonal_profile(series.incomplete, self.times, settings.period)
            adjusted = series.incomplete - profile
            (estimate,) = _smooth_series(
                adjusted, interpolate_columns(adjusted, self.times), self.times, [_Process.AR1_FACTORS]
            )
            yield settings.seasonal_key, EnsembleMember(Dense(profile + estimate), series.scaler)


def _estimate_second_moments(incomplete: Array) -> Array:
    """Return the second moments of rows with NaN. A column with too few values is uncorrelated with all."""
    moments = np.eye(incomplete.shape[1])
    column_mask = np.count_nonzero(~np.isnan(incomplete), axis=0) >= _MOMENT_MIN_VALUES
    if column_mask.any():
        row_stride = 1 + len(incomplete) // _MOMENT_MAX_ROWS
        sample = incomplete[::row_stride, column_mask]
        with capture_warnings():
            model = gaussian_em(
                sample, tol=_MOMENT_TOLERANCE, max_iter=_MOMENT_MAX_ITERATIONS, progress=False
            ).model
        moments[np.ix_(column_mask, column_mask)] = model.covariance + np.outer(model.mean, model.mean)
    return moments + np.diag(_MOMENT_RELATIVE_JITTER * moments.diagonal() + _MOMENT_ABSOLUTE_JITTER)


def _estimate_precisions(process: _Process, incomplete: Array, step_moments: Array) -> tuple[Array, Array]:
    """Return the precision matrices of the levels and of the steps; see `solve_conditional_mean`."""
    if process is _Process.RANDOM_WALK:
        return np.zeros_like(step_moments), np.linalg.inv(step_moments)
    # In this basis each factor has variance 1, so its steps have variance 2 * (1 - autocorrelation).
    step_variances, basis = eigh(step_moments, _estimate_second_moments(incomplete))
    autocorrelations = (1 - step_variances / 2).clip(0, _MAX_AUTOCORRELATION)
    level_weights = (1 - autocorrelations) / (1 + autocorrelations)
    step_weights = autocorrelations / (1 - autocorrelations**2)
    return (basis * level_weights) @ basis.T, (basis * step_weights) @ basis.T


def _smooth_series(
    incomplete: Array, start: Array, times: Array, processes: Sequence[_Process]
) -> list[Array]:
    """Return the conditional mean of `incomplete` under each of `processes`, iterating from `start`."""
    estimates = [start.copy() for _ in processes]
    intervals = np.diff(times)
    column_count = incomplete.shape[1]
    for cols in np.array_split(np.arange(column_count), ceil(column_count / _MAX_COVARIANCE_COLUMNS)):
        block = incomplete[:, cols]
        step_moments = _estimate_second_moments(np.diff(block, axis=0) / np.sqrt(intervals)[:, None])
        for estimate, process in zip(estimates, processes, strict=True):
            level_precision, step_precision = _estimate_precisions(process, block, step_moments)
            estimate[:, cols] = solve_conditional_mean(
                estimate[:, cols], np.isnan(block), level_precision, step_precision, 1 / intervals
            )
    return estimates

"""Shrinkage toward the mean, for the dense solvers that reproduce the observed entries and so their noise."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import islice
from math import sqrt

import numpy as np
from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.solver.steps import Step
from kernels.tensor.dense_model import DenseTensor

# One entry in this many is held out. With fewer validation entries than the minimum, there is no shrinkage.
_MEAN_SHRINKAGE_VALIDATION_STRIDE = 10
_MEAN_SHRINKAGE_MIN_VALIDATION_COUNT = 10
# The stopping criteria of the preliminary run, which needs little accuracy. Empirical.
_MEAN_SHRINKAGE_TOL = 3e-2
_MEAN_SHRINKAGE_MAX_ITER = 100
# A larger gain is rounded up to 1, which keeps exact recovery exact. It costs at most 4% of the variance.
_MEAN_SHRINKAGE_MAX_GAIN = 0.8


def iterate_with_mean_shrinkage(
    method: Callable[[Observed, DenseTensor | None, Generator], Iterator[Step[DenseTensor]]],
    observed: Observed,
    start: DenseTensor | None,
    rng: Generator,
) -> Iterator[Step[DenseTensor]]:
    """Yield the steps of `method`, with deviations from the mean scaled by a validated gain."""
    mean = float(np.mean(observed.values, dtype=float))
    gain = 1.0
    if observed.size >= _MEAN_SHRINKAGE_VALIDATION_STRIDE * _MEAN_SHRINKAGE_MIN_VALIDATION_COUNT:
        is_validation = rng.permutation(observed.size) % _MEAN_SHRINKAGE_VALIDATION_STRIDE == 0
        for step in islice(
            method(observed.select_entries(~is_validation), None, rng), _MEAN_SHRINKAGE_MAX_ITER
        ):
            if step.has_converged(_MEAN_SHRINKAGE_TOL):
                break
        validation = observed.select_entries(is_validation)
        gain = _fit_shrinkage_gain(step.model.predict(*validation.indices) - mean, validation.values - mean)
    for step in method(observed, start, rng):
        if gain > _MEAN_SHRINKAGE_MAX_GAIN:
            yield step
        else:
            values = mean + gain * (step.model.values - mean)
            values[observed.indices] = observed.values
            yield replace(step, model=DenseTensor(values))


def _fit_shrinkage_gain(predictions: Array, targets: Array) -> float:
    """Return the slope of `targets` on `predictions`, less one standard error, and at least 0."""
    squared_norm = float(predictions @ predictions)
    if squared_norm == 0:
        return 1.0
    slope = float(predictions @ targets) / squared_norm
    standard_error = sqrt(np.mean((targets - slope * predictions) ** 2) / squared_norm)
    return max(slope - standard_error, 0.0)

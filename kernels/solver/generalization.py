"""Tests of whether a fit generalizes from the observed entries to the missing ones, for any model type.

A solver fits the training part of `split_for_validation` and scores it with `score_generalization`. If
`diagnose_generalization` returns a warning, the solver sets it as `Step.warning`, and the driver then issues
it and reports ``converged=False``. `may_overfit` needs no validation entries, and so can avoid all of this.
"""

from collections.abc import Iterator, Sequence
from itertools import batched, islice
from math import prod, sqrt
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR
from kernels.solver.exceptions import ConvergenceWarning
from kernels.solver.protocols import Model

# The thresholds are empirical, from random tensor trains of 3 to 5 axes, exact and noisy.

# With fewer observed entries, the validation entries are too few to support a conclusion.
MIN_SIZE_FOR_VALIDATION = 200
_HOLDOUT_FRACTION = 0.1
# Maximum ratio of the variance of a least-squares estimate to the variance that it explains.
_MAX_RELATIVE_ESTIMATION_VARIANCE = 0.02
# A fit is accurate if its validation error is below this fraction of that of the mean.
_ACCURATE_ERROR_RATIO = 0.5
# A fit has a generalization gap above this ratio of validation to training error, overfits above the next,
# and interpolates above the last.
_GAP_ERROR_RATIO = 1.1
_OVERFIT_ERROR_RATIO = 2
_INTERPOLATION_ERROR_RATIO = 10
# A gain over the mean is worth using from the first z-score, and is significant from the second.
_USEFUL_Z_SCORE = 1
_SIGNIFICANT_Z_SCORE = 2
# Heavy tails lower the z-score of a good fit, so an error below this fraction of the mean's also counts.
_SIGNIFICANT_ERROR_RATIO = 0.7
# An error below this fraction of the root mean square of the data counts as zero.
_NEGLIGIBLE_RELATIVE_ERROR = 1e-4
# An inexact model whose root mean square exceeds that of the data by this factor has overfitted. Empirical,
# from random CP and Tucker tensors.
_MAX_MAGNITUDE_RATIO = 1.3


class GeneralizationScore(NamedTuple):
    """Root mean square errors, relative to the root mean square of the training values.

    Attributes
    ----------
    training_error, validation_error : float
        The errors of the model.
    baseline_error : float
        The validation error of the mean of the training values.
    gain_z_score : float
        The reduction of the mean squared validation error from that of the mean, in standard errors.
    """

    training_error: float
    validation_error: float
    baseline_error: float
    gain_z_score: float

    @property
    def is_accurate(self) -> bool:
        """Whether the validation error is far below that of the mean."""
        max_error = max(_ACCURATE_ERROR_RATIO * self.baseline_error, _NEGLIGIBLE_RELATIVE_ERROR)
        return self.validation_error <= max_error

    @property
    def has_low_error(self) -> bool:
        """Whether the validation error is clearly below that of the mean."""
        return self.validation_error <= _SIGNIFICANT_ERROR_RATIO * self.baseline_error

    @property
    def has_significant_gain(self) -> bool:
        """Whether chance does not explain the gain over the mean."""
        # Few validation entries rarely give a high z-score, so a close fit that they confirm needs less.
        is_close_fit = self.training_error <= _ACCURATE_ERROR_RATIO * self.baseline_error
        min_z_score = _USEFUL_Z_SCORE if is_close_fit and not self.is_overfitting else _SIGNIFICANT_Z_SCORE
        return self.is_accurate or self.has_low_error or self.gain_z_score >= min_z_score

    @property
    def is_better_than_mean(self) -> bool:
        """Whether the model is a safer estimate than the mean."""
        return self.has_significant_gain or self.gain_z_score >= _USEFUL_Z_SCORE

    @property
    def has_generalization_gap(self) -> bool:
        """Whether the validation error is noticeably above the training error."""
        return self.validation_error > _GAP_ERROR_RATIO * self.training_error

    @property
    def is_overfitting(self) -> bool:
        """Whether the validation error is well above the training error."""
        max_error = max(_OVERFIT_ERROR_RATIO * self.training_error, _NEGLIGIBLE_RELATIVE_ERROR)
        return self.validation_error > max_error

    @property
    def is_interpolating(self) -> bool:
        """Whether the model nearly reproduces the training entries, but not the validation entries."""
        max_error = max(_INTERPOLATION_ERROR_RATIO * self.training_error, _NEGLIGIBLE_RELATIVE_ERROR)
        return self.validation_error > max_error


class FoldFit(NamedTuple):
    """A model, its relative residual on the training entries, and the entries that it was not fitted to."""

    model: Model
    residual: float
    training: Observed
    validation: Observed


def split_for_validation(
    observed: Observed, rng: Generator, max_validation_size: int
) -> tuple[Observed, Observed]:
    """Return the training entries and the validation entries, a random tenth. Either may be empty."""
    validation_fraction = min(_HOLDOUT_FRACTION, max_validation_size / observed.size)
    is_validation = rng.random(observed.size) < validation_fraction
    return observed.select_entries(~is_validation), observed.select_entries(is_validation)


def split_further_folds(
    observed: Observed, validation: Observed, rng: Generator, fold_count: int
) -> Iterator[tuple[Observed, Observed]]:
    """Yield `fold_count` splits whose validation entries are disjoint, and exclude those of `validation`."""
    is_used = np.isin(_flatten_entry_indices(observed), _flatten_entry_indices(validation))
    unused_entries = rng.permutation(np.flatnonzero(~is_used))
    for entries in islice(batched(unused_entries, validation.size, strict=False), fold_count):
        is_validation = np.isin(np.arange(observed.size), entries)
        yield observed.select_entries(~is_validation), observed.select_entries(is_validation)


def _flatten_entry_indices(observed: Observed) -> Array:
    """Return one opaque key for each entry. Unlike a flat index, it cannot overflow for a large shape."""
    indices = np.column_stack(observed.indices).astype(np.int64, order="C")
    return indices.view(f"V{indices.strides[0]}").ravel()


def may_overfit(observed: Observed, residual: float, parameter_count: int) -> bool:
    """Return whether a least-squares fit with the relative `residual` needs validation.

    With p parameters and n entries, the estimate has a variance of about ``p / (n - p)`` times that of the
    noise. This must be negligible beside the variance that the fit explains.
    """
    spare_count = observed.size - parameter_count
    if spare_count <= 0:
        return True
    if residual <= _NEGLIGIBLE_RELATIVE_ERROR:
        return False
    noise_variance = (residual * observed.norm) ** 2 / spare_count
    explained_variance = float(observed.values.var()) - noise_variance
    estimation_variance = noise_variance * parameter_count / spare_count
    return estimation_variance > _MAX_RELATIVE_ESTIMATION_VARIANCE * explained_variance


def score_generalization(
    model: Model, residual: float, training: Observed, validation: Observed
) -> GeneralizationScore:
    """Score `model`, whose relative residual on `training` is `residual`, on `validation`."""
    return score_folds([FoldFit(model, residual, training, validation)])


def _compute_squared_errors(fit: FoldFit) -> Array:
    """Return the squared relative validation errors of the model and of the training mean, as two rows."""
    training = fit.training
    values = fit.validation.values
    model_errors = fit.model.predict(*fit.validation.indices) - values
    baseline_errors = float(training.values.mean(dtype=np.float64)) - values
    scale = training.norm / sqrt(training.size)
    return np.array([(model_errors / scale) ** 2, (baseline_errors / scale) ** 2])


def score_folds(fits: Sequence[FoldFit]) -> GeneralizationScore:
    """Return the pooled score of `fits`, whose validation entries are disjoint."""
    model_errors, baseline_errors = np.hstack([_compute_squared_errors(fit) for fit in fits])
    gains = baseline_errors - model_errors
    return GeneralizationScore(
        training_error=sum(fit.residual for fit in fits) / len(fits),
        validation_error=sqrt(model_errors.mean()),
        baseline_error=sqrt(baseline_errors.mean()),
        gain_z_score=float(gains.mean() * sqrt(gains.size) / max(gains.std(), FLOAT64_MIN_DENOMINATOR)),
    )


def diagnose_generalization(
    score: GeneralizationScore, entry_count: int, parameter_count: int
) -> ConvergenceWarning | None:
    """Return a warning if `score` shows that the entries do not determine the model, and otherwise None."""
    if score.is_accurate or (score.has_low_error and not score.is_interpolating):
        return None
    if score.has_significant_gain and not score.is_overfitting and entry_count > parameter_count:
        return None
    reason = "the fit does not generalize"
    if score.has_significant_gain:
        comparison = f"{score.validation_error / score.baseline_error:.2g} times"
    else:
        comparison = "not significantly below"
    message = f"{reason}: its error on validation entries is {comparison} that of the mean"
    advice = (
        f"The {entry_count} observed entries are too few or too noisy to determine {parameter_count} "
        "parameters, or the data does not have low rank. Observe more entries, or use another rank or method."
    )
    return ConvergenceWarning(f"{message}. {advice}", reason=reason)


def has_predicted_entries(observed: Observed) -> bool:
    """Return whether an entry is missing outside the empty slices, which have their own warning."""
    return observed.size < prod(int(np.count_nonzero(np.bincount(index))) for index in observed.indices)


def diagnose_parameter_count(observed: Observed, parameter_count: int) -> ConvergenceWarning | None:
    """Return a warning if there are missing entries and more parameters than observed entries."""
    if parameter_count <= observed.size or not has_predicted_entries(observed):
        return None
    reason = "the model is underdetermined"
    return ConvergenceWarning(
        f"{reason}: it has {parameter_count} parameters, but only {observed.size} entries are observed. "
        "Lower the rank, or observe more entries.",
        reason=reason,
    )


def diagnose_magnitude(observed: Observed, model: Model, residual: float) -> ConvergenceWarning | None:
    """Return a warning if `model`, with the relative `residual`, is inflated at the missing entries."""
    if residual <= _NEGLIGIBLE_RELATIVE_ERROR:
        return None
    if model.compute_magnitude() <= _MAX_MAGNITUDE_RATIO * observed.root_mean_square:
        return None
    reason = "the estimate is much larger at the missing entries than at the observed ones"
    return ConvergenceWarning(f"{reason}. Lower the rank, or observe more entries.", reason=reason)

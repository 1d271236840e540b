"""Score each observed entry by how much it contradicts the models of a search."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from algorithms.robust_als import robust_als
from algorithms.tt_als import tt_als
from kernels.data.observed import Observed
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.solver.exceptions import capture_warnings
from kernels.tensor.train_model import TensorTrain
from rankfill.auto.ensemble import EnsembleMember
from rankfill.auto.entry_residuals import (
    SUSPECT_SCORE,
    NoiseModel,
    compute_entry_residuals,
    compute_median_residuals,
    compute_temporal_residuals,
    score_entries,
)
from rankfill.auto.problem import Problem
from rankfill.auto.search import ValidationResults
from rankfill.auto.weighting import EnsembleWeights
from rankfill.preprocessing.outliers import count_distinct_values

# All constants in this module are empirical.

# A value that makes up this fraction of its column, and occurs this often, is a level of the column.
_LEVEL_MIN_FRACTION = 0.05
_LEVEL_MIN_COUNT = 3
# The options of `robust_als`.
_ROBUST_TOLERANCE = 1e-5
_ROBUST_MAX_ITERATIONS = 200
# The number of sweeps that update a tensor train.
_TENSOR_REFIT_SWEEPS = 4
# A component is localized if one element of each factor has this fraction of the factor's squared norm, and
# the given multiple of the mean square.
_LOCALIZED_ENERGY_FRACTION = 0.25
_LOCALIZED_ENERGY_RATIO = 10
# Spikes are common events if they share a row this many times as often as independent ones would.
_SHARED_SPIKE_EXCESS = 3
# In a time series, a suspect's residuals across columns and along time must agree within this factor.
_MIN_RESIDUAL_AGREEMENT = 0.4


class Selection(NamedTuple):
    """The outcome of a search: the `problem` without its outliers, its `results` and the ensemble `weights`.

    `outlier_mask` marks the excluded entries of the initial problem. `noise` detects them, if there are any.
    """

    problem: Problem
    results: ValidationResults
    weights: EnsembleWeights
    outlier_mask: Array
    noise: NoiseModel | None = None


class EntryScores(NamedTuple):
    """The score and the residual of each entry, and the noise model of the residuals across columns."""

    values: Array
    residuals: Array
    noise: NoiseModel


def find_tested_entries(observed: Observed) -> Array:
    """Return a mask of the entries that can be outliers: all but zeros and the levels of a column."""
    distinct = count_distinct_values(observed.cols, observed.values)
    min_counts = np.maximum(_LEVEL_MIN_FRACTION * observed.column_counts[distinct.cols], _LEVEL_MIN_COUNT)
    return ((distinct.counts < min_counts) & (distinct.values != 0))[distinct.inverse_indices]


def _select_scoring_member(results: ValidationResults) -> EnsembleMember | None:
    """Return the first model that a family offers for scoring, if any."""
    members = [searched.family.get_scoring_member(searched.settings) for searched in results.families]
    return next((member for member in members if member is not None), None)


def score_all_entries(
    observed: Observed, is_tested: Array, selection: Selection, refit: bool = False
) -> EntryScores | None:
    """Score `observed` with the models of `selection`, or return None if nothing can be tested.

    If `refit`, a matrix factorization or a tensor train is first refitted, which is slower but more reliable.
    """
    member = _select_scoring_member(selection.results)
    is_inlier = ~selection.outlier_mask
    is_reference = is_tested & is_inlier
    if member is None or not is_reference.any():
        return None
    column_scales = selection.problem.column_scales
    reference = observed.select_entries(is_reference)
    if refit and isinstance(member.model, TensorTrain):
        member = _refit_tensor_train(member, selection.problem.observed)
    if isinstance(member.model, LowRank) and (refit or _has_localized_component(member.model)):
        residuals = _compute_robust_residuals(member, observed)
        noise = NoiseModel.from_residuals(reference, residuals[is_reference], column_scales)
        scores = is_tested * noise.compute_scores(observed, residuals)
    else:
        residuals = compute_entry_residuals(member, observed.select_entries(is_inlier))
        noise = NoiseModel.from_residuals(reference, residuals[is_tested[is_inlier]], column_scales)
        if not is_inlier.all():
            residuals = compute_entry_residuals(member, observed)
        scores = score_entries(member, noise, observed, is_tested, residuals)
    if selection.problem.times is None:
        return EntryScores(scores, residuals, noise)

    # A spike that the other columns predict is data, and so is a deviation from them that persists in time.
    median_residuals, steps = compute_temporal_residuals(observed, is_inlier)
    # The median residuals are 0 on monotone stretches, so the steps around the medians represent the noise.
    perturbed = replace(reference, values=(observed.values - median_residuals + steps)[is_reference])
    step_noise = NoiseModel.from_residuals(perturbed, steps[is_reference], column_scales)
    temporal_scores = is_tested * step_noise.compute_scores(observed, median_residuals)
    is_shared = _find_shared_spikes(observed, temporal_scores > SUSPECT_SCORE)
    is_predicted = np.abs(residuals) < _MIN_RESIDUAL_AGREEMENT * np.abs(median_residuals)
    temporal_scores[is_shared & is_predicted] = 0
    scores[np.abs(median_residuals) < _MIN_RESIDUAL_AGREEMENT * np.abs(residuals)] = 0
    return EntryScores(
        np.maximum(scores, temporal_scores),
        np.where(scores > temporal_scores, residuals, median_residuals),
        noise,
    )


def _find_shared_spikes(observed: Observed, is_spike: Array) -> Array:
    """Return a mask of the spikes that share their row with another, unless chance explains their number."""
    rows = observed.indices[0]
    is_shared = is_spike & (np.bincount(rows, is_spike)[rows] > 1)
    chances = 1 - (1 - is_spike.mean()) ** (np.diff(observed.indptr)[rows[is_spike]] - 1)
    min_count = min(_SHARED_SPIKE_EXCESS * chances.sum(), (chances.sum() + chances.size) / 2)
    return is_shared & (is_shared.sum() >= min_count)


def _refit_tensor_train(member: EnsembleMember, observed: Observed) -> EnsembleMember:
    """Update `member` with all entries. Without the held-out ones, whole fibers can be undetermined."""
    with capture_warnings():
        fit = tt_als(
            member.scaler.transform_for_solver(observed),
            member.model.ranks[1:-1],
            start=member.model,
            max_iter=_TENSOR_REFIT_SWEEPS,
            progress=False,
        )
    return replace(member, model=fit.model)


def _has_localized_component(model: LowRank) -> bool:
    """Return whether a component of `model` mostly fits one entry, which hides that entry's residual."""
    balanced = model.balance_factors()
    is_localized = np.ones(balanced.rank, bool)
    for factor in (balanced.left, balanced.right):
        energies = factor.astype(float) ** 2
        min_fraction = max(_LOCALIZED_ENERGY_FRACTION, _LOCALIZED_ENERGY_RATIO / len(factor))
        is_localized &= energies.max(axis=0) > min_fraction * energies.sum(axis=0)
    return bool(is_localized.any())


def _compute_robust_residuals(member: EnsembleMember, observed: Observed) -> Array:
    """Return the residuals of `robust_als` on `observed`, at the rank and in the units of `member`."""
    with capture_warnings():
        fit = robust_als(
            member.scaler.transform_for_solver(observed),
            member.model.rank,
            tol=_ROBUST_TOLERANCE,
            max_iter=_ROBUST_MAX_ITERATIONS,
            progress=False,
        )
    return observed.values - replace(member, model=fit.model).predict(*observed.indices)


def find_distant_entries(problem: Problem, is_tested: Array) -> Array:
    """Return a mask of the entries far from the median of their column.

    Such entries are expected in a time series with a trend, and in a row that is extreme as a whole.
    """
    observed = problem.observed
    if problem.times is not None:
        return np.zeros(observed.size, bool)
    reference = observed.select_entries(is_tested)
    residuals = compute_median_residuals(observed, reference)
    noise = NoiseModel.from_residuals(reference, residuals[is_tested], problem.column_scales)
    is_distant = is_tested & (np.abs(residuals) > SUSPECT_SCORE * noise.stds[observed.cols])
    return is_distant & ~_find_shared_spikes(observed, is_distant) if problem.is_matrix else is_distant

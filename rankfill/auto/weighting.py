"""Fit the ensemble weights to the validation residuals."""

from math import sqrt
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from kernels.runtime.array_types import Array
from rankfill.auto.candidates.base import CandidateKey
from rankfill.auto.candidates.mean import MEAN_KEY
from rankfill.auto.problem import Problem
from rankfill.auto.search import ValidationResults

# All constants in this module are empirical.

# Candidates are dropped while the error stays within this fraction of that with all of them. The fraction is
# larger above the given number of entries, where each refit is expensive.
_MIN_IMPROVEMENT = 0.002
_LARGE_DATA_MIN_IMPROVEMENT = 0.01
_LARGE_DATA_ENTRY_COUNT = 1e6
# A candidate whose error exceeds this multiple of the lowest gets no weight.
_MAX_ERROR_RATIO = 1e3
# Relative ridge penalty, which keeps the Gram matrix of identical candidates invertible.
_GRAM_RIDGE = 1e-9
# An entry is down-weighted if its median error among this many best candidates is large compared with the
# given multiple of the root mean square of those medians.
_OUTLIER_CANDIDATE_COUNT = 3
_OUTLIER_THRESHOLD = 6
# Number of folds in the cross-validation of the weights.
_FOLD_COUNT = 4
# Fitted weights replace the default weights if they reduce the squared error below this fraction.
_DECISIVE_ERROR_RATIO = 1e-4
# With at least this many groups of entries, they also do so if they reduce it below the given fraction, or
# if the mean reduction exceeds the given number of standard errors.
_SIGNIFICANCE_MIN_GROUPS = 4
_SIGNIFICANT_ERROR_RATIO = 0.5
_SIGNIFICANT_Z_SCORE = 2


class EnsembleWeights(NamedTuple):
    """The weights of the selected candidates.

    Attributes
    ----------
    keys : tuple of CandidateKey
        The candidates with a nonzero weight.
    table : ndarray of shape (group_count + 1, len(keys))
        One row of weights for each row group of the problem, and a last one for new rows.
    residuals : ndarray
        The cross-validated residuals of the ensemble at the held-out entries, in normalized units.
    """

    keys: tuple[CandidateKey, ...]
    table: Array
    residuals: Array


class _SubsetFit(NamedTuple):
    """The optimal `weights` of the candidates at `indices`, and their `error` relative to the best one."""

    error: float
    indices: Array
    weights: Array


def fit_ensemble_weights(problem: Problem, results: ValidationResults) -> EnsembleWeights:
    """Fit the weights for each row group and for new rows, from residuals in normalized units."""
    is_large = problem.observed.size > _LARGE_DATA_ENTRY_COUNT
    min_improvement = _LARGE_DATA_MIN_IMPROVEMENT if is_large else _MIN_IMPROVEMENT
    keys = list(results.residuals)
    if problem.has_empty_row_group:
        group_masks = [~results.is_in_empty_row, results.is_in_empty_row]
    else:
        group_masks = [np.ones_like(results.is_in_empty_row)]

    weight_rows = []
    residuals = np.empty(results.holdout.entries.size)
    for entry_mask in group_masks:
        weights, residuals[entry_mask] = _fit_group_weights(results, keys, entry_mask, min_improvement)
        weight_rows.append(weights)

    new_row_keys = _list_new_row_keys(results)
    if not problem.supports_new_rows:
        new_row_weights = {}
    elif new_row_keys == keys:
        new_row_weights = weight_rows[0]
    else:
        new_row_weights, _ = _fit_group_weights(results, new_row_keys, group_masks[0], min_improvement)
    weight_rows.append(new_row_weights)

    selected_keys = tuple(key for key in keys if any(key in weights for weights in weight_rows))
    table = np.array([[weights.get(key, 0.0) for key in selected_keys] for weights in weight_rows])
    return EnsembleWeights(selected_keys, table, residuals)


def _list_new_row_keys(results: ValidationResults) -> list[CandidateKey]:
    """Return the evaluated candidates that can fill new rows."""
    families = [searched for searched in results.families if searched.family.supports_new_rows]
    return [key for searched in families for key in searched.keys if key in results.residuals]


def _find_empty_row_key(results: ValidationResults, keys: list[CandidateKey]) -> CandidateKey | None:
    """Return the candidate among `keys` that can estimate a row with no observed entry, if any."""
    for searched in results.families:
        if searched.family.empty_row_key in keys:
            return searched.family.empty_row_key
    return None


def _select_default_weights(results: ValidationResults, keys: list[CandidateKey]) -> Array | None:
    """Return the default weights of the family with the largest single weight, or None if none has any."""
    proposals = [searched.family.get_default_weights(keys) for searched in results.families]
    weights = max(proposals, key=lambda proposal: max(proposal.values(), default=0))
    if not weights:
        return None
    return np.array([weights.get(key, 0.0) for key in keys])


def _fit_group_weights(
    results: ValidationResults, keys: list[CandidateKey], entry_mask: Array, min_improvement: float
) -> tuple[dict[CandidateKey, float], Array]:
    """Return the nonzero weights of `keys` for the entries in `entry_mask`, and cross-validated residuals."""
    empty_row_key = _find_empty_row_key(results, keys)
    if not entry_mask.any():
        return {MEAN_KEY if empty_row_key is None else empty_row_key: 1.0}, np.zeros(0)
    # An exact fit of the other rows does not determine an empty row.
    needs_empty_row_candidate = empty_row_key is not None and results.is_in_empty_row[entry_mask].all()
    exact_key = results.exact_key
    if exact_key is not None and exact_key in keys and not needs_empty_row_candidate:
        return {exact_key: 1.0}, results.residuals[exact_key][entry_mask]

    residuals = np.column_stack([results.residuals[key][entry_mask] for key in keys])
    _, group_indices = np.unique(results.holdout.group_ids[entry_mask], return_inverse=True)
    error_weights = _downweight_outliers(residuals, results.error_weights[entry_mask])
    errors = residuals * error_weights[:, None]
    weights = _solve_ensemble_weights(errors, min_improvement)

    ensemble_residuals = np.empty(group_indices.size)
    for fold in range(_FOLD_COUNT):
        fold_mask = group_indices % _FOLD_COUNT == fold
        fold_weights = (
            weights if fold_mask.all() else _solve_ensemble_weights(errors[~fold_mask], min_improvement)
        )
        ensemble_residuals[fold_mask] = residuals[fold_mask] @ fold_weights

    default_weights = _select_default_weights(results, keys)
    if default_weights is not None:
        default_losses = np.bincount(group_indices, (errors @ default_weights) ** 2)
        fitted_losses = np.bincount(group_indices, (ensemble_residuals * error_weights) ** 2)
        if not _is_significant_improvement(default_losses, fitted_losses):
            weights = default_weights
            ensemble_residuals = residuals @ default_weights
    nonzero_weights = {key: float(weight) for key, weight in zip(keys, weights, strict=True) if weight != 0}
    return nonzero_weights, ensemble_residuals


def _downweight_outliers(residuals: Array, error_weights: Array) -> Array:
    """Reduce `error_weights` where the best candidates have large errors, which would dominate the fit."""
    errors = residuals * error_weights[:, None]
    best_candidates = np.linalg.norm(errors, axis=0).argsort()[:_OUTLIER_CANDIDATE_COUNT]
    median_errors = np.median(np.abs(errors[:, best_candidates]), axis=1)
    threshold = _OUTLIER_THRESHOLD * np.sqrt(np.mean(median_errors**2))
    if threshold == 0:
        return error_weights
    return error_weights / np.hypot(1, median_errors / threshold)


def _is_significant_improvement(default_losses: Array, fitted_losses: Array) -> bool:
    """Return whether `fitted_losses` are significantly lower. Each loss is the squared error of one group."""
    if fitted_losses.sum() <= _DECISIVE_ERROR_RATIO * default_losses.sum():
        return True
    reductions = default_losses - fitted_losses
    if reductions.size < _SIGNIFICANCE_MIN_GROUPS:
        return False
    return bool(
        reductions.mean() > _SIGNIFICANT_Z_SCORE * reductions.std() / sqrt(reductions.size)
        or fitted_losses.sum() < _SIGNIFICANT_ERROR_RATIO * default_losses.sum()
    )


def _solve_ensemble_weights(errors: Array, min_improvement: float) -> Array:
    """Return sparse nonnegative weights with sum 1 that approximately minimize ``norm(errors @ weights)``.

    Backward elimination drops candidates while the norm grows by at most the fraction `min_improvement`.
    """
    norms = np.linalg.norm(errors, axis=0)
    gram = errors.T @ errors
    min_squared_norm = norms.min() ** 2
    if min_squared_norm != 0:
        gram /= min_squared_norm
    gram += np.diag(_GRAM_RIDGE * (gram.diagonal() + 1))

    fit = _fit_subset(gram, norms, np.flatnonzero(norms <= _MAX_ERROR_RATIO * norms.min()))
    max_error = (1 + min_improvement) * fit.error
    while fit.indices.size > 1:
        reduced_fits = [_fit_subset(gram, norms, np.delete(fit.indices, k)) for k in range(fit.indices.size)]
        reduced_fit = min(reduced_fits, key=attrgetter("error"))
        if reduced_fit.error > max_error:
            break
        fit = reduced_fit
    weights = np.zeros(errors.shape[1])
    weights[fit.indices] = fit.weights
    return weights


def _fit_subset(gram: Array, norms: Array, indices: Array) -> _SubsetFit:
    """Minimize the error over weights with sum 1 on `indices`, dropping candidates until none is negative."""
    while True:
        solution = np.linalg.solve(gram[np.ix_(indices, indices)], np.ones(indices.size))
        if not solution.min() < 0:
            return _SubsetFit(1 / sqrt(solution.sum()), indices, solution / solution.sum())
        indices = np.delete(indices, (solution * norms[indices]).argmin())

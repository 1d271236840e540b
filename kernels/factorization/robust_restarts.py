"""Escapes from the local minima of a robust fit: a row that follows its outliers, or a term that does."""

from typing import NamedTuple

import numpy as np
from numpy.linalg import norm
from numpy.random import Generator

from kernels.data.compressed_rows import CSRMatrix
from kernels.data.observed import Observed
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR

# A row is resampled if its mean loss exceeds this multiple of the median row's. One call resamples at most
# the given number of rows, each with the given number of subsets. Empirical.
_RESAMPLING_LOSS_RATIO = 1.5
_RESAMPLING_MAX_ROWS = 10
_RESAMPLING_SUBSET_COUNT = 64
# At a higher rank, few subsets are free of outliers. Empirical.
_RESAMPLING_MAX_RANK = 12
# The weight of a row's squared standardized coefficients in its loss. Empirical.
_RESAMPLING_PRIOR_WEIGHT = 0.1
# A candidate must reduce the loss of a row to this fraction. Empirical.
_RESAMPLING_ACCEPTANCE_RATIO = 0.9
# The ridge penalty of a subset relative to the squared norm of the design matrix, for invertibility.
_RESAMPLING_RELATIVE_RIDGE = 1e-14

# A term belongs to one column if that column has the first leverage. The second suffices if the term has at
# most the given fraction of the norm of the model. Empirical.
_SPARSE_TERM_MIN_LEVERAGE = 0.95
_WEAK_TERM_MIN_LEVERAGE = 0.5
_WEAK_TERM_MAX_NORM_FRACTION = 0.05
# A term is sparse if its median magnitude is below this fraction of its root mean square. The fraction is
# 0.67 for normal values. Empirical.
_SPARSE_TERM_MAX_MEDIAN_RATIO = 0.5


def resample_worst_rows(
    rows: CSRMatrix, factor: Array, fixed_factor: Array, losses: Array, threshold: float, rng: Generator
) -> bool:
    """Refit the rows of `factor` with the highest `losses` in place, and return whether any has changed.

    The candidates for a row interpolate random subsets of its entries, as in RANSAC. `losses` has each row's
    sum of `compute_cauchy_losses` at `threshold`.
    """
    rank = factor.shape[1]
    entry_counts = np.diff(rows.indptr)
    eligible_rows = np.flatnonzero(entry_counts > rank + 1)
    if rank > _RESAMPLING_MAX_RANK or eligible_rows.size == 0:
        return False
    mean_losses = losses[eligible_rows] / entry_counts[eligible_rows]
    worst = np.argsort(-mean_losses, kind="stable")[:_RESAMPLING_MAX_ROWS]
    worst = worst[mean_losses[worst] > _RESAMPLING_LOSS_RATIO * np.median(mean_losses)]
    mean = factor.mean(axis=0)
    stds = factor.std(axis=0) + FLOAT64_MIN_DENOMINATOR
    has_changed = False
    for i in eligible_rows[worst]:
        entries = slice(rows.indptr[i], rows.indptr[i + 1])
        fixed_rows = fixed_factor[rows.cols[entries]]
        design = fixed_rows * stds
        targets = rows.values[entries] - fixed_rows @ mean
        subsets = rng.integers(len(targets), size=(_RESAMPLING_SUBSET_COUNT, rank + 1))
        subset_designs = design[subsets]
        grams = subset_designs.mT @ subset_designs
        ridge = threshold**2 * _RESAMPLING_PRIOR_WEIGHT + _RESAMPLING_RELATIVE_RIDGE * np.sum(design**2)
        candidates = np.linalg.solve(grams + ridge * np.eye(rank), subset_designs.mT @ targets[subsets, None])
        candidates = np.vstack([(factor[i] - mean) / stds, candidates[..., 0]])
        candidate_losses = compute_cauchy_losses(targets - candidates @ design.T, threshold).sum(axis=1)
        candidate_losses += _RESAMPLING_PRIOR_WEIGHT * np.sum(candidates**2, axis=1)
        best = candidate_losses.argmin()
        if candidate_losses[best] < _RESAMPLING_ACCEPTANCE_RATIO * candidate_losses[0]:
            factor[i] = mean + stds * candidates[best]
            has_changed = True
    return has_changed


def compute_cauchy_losses(residuals: Array, threshold: float) -> Array:
    """Return ``log(1 + (residuals / threshold)**2)``."""
    return np.log1p((residuals / threshold) ** 2)


def remove_sparse_term(model: LowRank, observed: Observed, *, require_sparse: bool = True) -> LowRank:
    """Return `model` without a term that fits only a few entries of one row or column, if it has one.

    If `require_sparse` is False, a high leverage of that row or column suffices.
    """
    rows, cols = observed.indices
    removals = []
    if column_removal := _remove_column_term(model.left, model.right, rows, cols):
        removals.append(column_removal)
    if row_removal := _remove_column_term(model.right, model.left, cols, rows):
        removals.append(row_removal._replace(model=LowRank(row_removal.model.right, row_removal.model.left)))
    if require_sparse:
        removals = [removal for removal in removals if removal.is_sparse]
    return max(removals, key=lambda removal: removal.leverage).model if removals else model


class _TermRemoval(NamedTuple):
    """A model without the term of one column, that column's leverage, and whether the term was sparse."""

    model: LowRank
    leverage: float
    is_sparse: bool


def _remove_column_term(left: Array, right: Array, rows: Array, cols: Array) -> _TermRemoval | None:
    """Remove the term of the column of ``left @ right.T`` with the highest leverage, unless that is low."""
    basis, triangle = np.linalg.qr(right)
    leverages = np.sum(basis**2, axis=1)
    column = leverages.argmax()
    observed_rows = rows[cols == column]
    if left.shape[1] == 1 or leverages[column] < _WEAK_TERM_MIN_LEVERAGE or observed_rows.size == 0:
        return None
    # The other terms are those that are orthogonal to the column's coordinates in the basis.
    rotation = np.linalg.qr(basis[column, :, None], mode="complete").Q[:, 1:]
    other_left = left @ triangle.T @ rotation
    other_right = basis @ rotation
    values = left @ right[column]
    coefficients = np.linalg.lstsq(other_left[observed_rows], values[observed_rows])[0]
    column_term = values - other_left @ coefficients
    is_weak = norm(column_term) < _WEAK_TERM_MAX_NORM_FRACTION * norm(left @ triangle.T)
    is_isolated = is_weak or leverages[column] >= _SPARSE_TERM_MIN_LEVERAGE
    magnitudes = np.abs(column_term[observed_rows])
    is_concentrated = np.median(magnitudes) < _SPARSE_TERM_MAX_MEDIAN_RATIO * np.sqrt(np.mean(magnitudes**2))
    other_right[column] = coefficients
    return _TermRemoval(LowRank(other_left, other_right), leverages[column], is_isolated and is_concentrated)

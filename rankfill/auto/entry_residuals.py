"""Compare each observed entry with its prediction from the other entries. All values are normalized."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from kernels.data.observed import Observed
from kernels.gaussian.model import Gaussian
from kernels.runtime.array_types import Array
from rankfill.preprocessing.scaling import pool_deviations

if TYPE_CHECKING:
    from rankfill.auto.ensemble import EnsembleMember

# All constants in this module are empirical.

# An entry is a suspect if its score, the residual in robust standard deviations, exceeds this value.
SUSPECT_SCORE = 5.0

# The robust standard deviation is the root mean square of the residuals within this multiple of itself. It
# is iterated from the geometric mean times the given factor, which is exact for a Gaussian.
_TRIMMING_THRESHOLD = 3.0
_TRIMMING_ITERATIONS = 4
_GEOMETRIC_MEAN_TO_STD = 1.887
# Its lower limit relative to the standard deviation of the column, above the error of an exact fit.
_MIN_RELATIVE_NOISE = 2e-4
# The noise that is proportional to the prediction is estimated from this fraction of the largest predictions.
_LARGE_PREDICTION_FRACTION = 0.05
# Derived: the median magnitude of a standard normal variable.
_GAUSSIAN_MEDIAN_MAGNITUDE = 0.6745

# An outlier inflates the other residuals of its row, so each pass removes only the largest score of a row.
# From the given row length on, it also removes those within the given fraction of the largest.
_LONG_ROW_LENGTH = 20
_LONG_ROW_SCORE_FRACTION = 0.5
_MAX_REMOVAL_PASSES = 20
# The ridge of the second order of removal.
_MASKING_RIDGE = 1.0
# At most this fraction of a row is removed.
_MAX_ROW_FRACTION = 0.5

# The approximate size of the arrays for one batch of rows, which bounds memory use.
_BATCH_ELEMENT_COUNT = 2**18

# The number of consecutive values of a column in the running median.
_MEDIAN_WINDOW_LENGTH = 5


@dataclass(frozen=True, eq=False)
class NoiseModel:
    """The standard deviation of a residual: the larger of a constant and a multiple of the prediction.

    Attributes
    ----------
    stds : ndarray of shape (n,)
        The constant of each column. It is inf for a column that is not tested.
    centers : ndarray of shape (n,)
        The origin of the predictions of each column.
    relative_std : float
        The multiple.
    """

    stds: Array
    centers: Array
    relative_std: float

    @classmethod
    def from_residuals(cls, entries: Observed, residuals: Array, column_scales: Array) -> Self:
        """Estimate the noise of `entries` robustly. `column_scales` has the unit of each column."""
        cols = entries.cols
        counts = entries.column_counts
        centers = entries.column_moments.means
        magnitudes = (np.abs(residuals) / column_scales[cols]).clip(_MIN_RELATIVE_NOISE)
        mean_logs = np.bincount(cols, np.log(magnitudes), counts.size) / counts.clip(1)
        stds = _GEOMETRIC_MEAN_TO_STD * np.exp(mean_logs)
        for _ in range(_TRIMMING_ITERATIONS):
            is_kept = magnitudes <= _TRIMMING_THRESHOLD * stds[cols]
            square_sums = np.bincount(cols, is_kept * magnitudes**2, counts.size)
            stds = np.sqrt(square_sums / np.bincount(cols, is_kept, counts.size).clip(1))
        stds = np.maximum(stds, pool_deviations(stds, counts - 1))

        deviations = np.abs(entries.values - residuals - centers[cols]) / column_scales[cols]
        is_large = deviations > np.quantile(deviations, 1 - _LARGE_PREDICTION_FRACTION)
        # A residual that the constant explains is no evidence of a multiple.
        excesses = np.sqrt((magnitudes**2 - stds[cols] ** 2).clip(0))[is_large] / deviations[is_large]
        relative_std = float(np.median(excesses) / _GAUSSIAN_MEDIAN_MAGNITUDE) if excesses.size else 0.0
        return cls(np.where(counts > 0, stds * column_scales, np.inf), centers, relative_std)

    def compute_scores(self, entries: Observed, residuals: Array) -> Array:
        """Return the magnitude of the `residuals` of `entries` in standard deviations."""
        deviations = np.abs(entries.values - residuals - self.centers[entries.cols])
        return np.abs(residuals) / np.maximum(self.stds[entries.cols], self.relative_std * deviations)


class TemporalResiduals(NamedTuple):
    """Each value minus the running median of its column, and minus the previous value."""

    median_residuals: Array
    steps: Array


def select_rows(observed: Observed, row_mask: Array) -> tuple[Observed, Array]:
    """Return a matrix of only the rows in `row_mask`, and the offsets of its entries in `observed`."""
    entries = np.flatnonzero(row_mask.repeat(np.diff(observed.indptr)))
    selected = observed.select_entries(entries)
    indptr = np.r_[selected.indptr[:-1][row_mask], selected.size]
    return replace(selected, shape=(indptr.size - 1, observed.shape[1]), indptr=indptr), entries


def compute_entry_residuals(member: EnsembleMember, observed: Observed) -> Array:
    """Return the values of `observed` minus their predictions by `member`, which refits each matrix row."""
    if len(observed.shape) > 2:
        return observed.values - member.predict(*observed.indices)
    if not isinstance(member.model, Gaussian):
        return observed.values - member.fold_in(observed).predict(*observed.indices)
    # A Gaussian reproduces the observed values, so this is its leave-one-out residual in the completed row.
    model = replace(member.model, neighbor_count=0).fold_in(member.scaler.transform(observed), 0.0)
    completed = model.to_dense()
    stds = np.where(model.deviations > 0, model.deviations, 1)
    precision = np.linalg.inv(model.correlation)
    completed -= ((completed - model.mean) / stds) @ (precision * (stds / precision.diagonal()))
    return observed.values - member.scaler.inverse_transform(completed[observed.indices], observed.cols)


def score_entries(
    member: EnsembleMember, noise: NoiseModel, observed: Observed, is_tested: Array, residuals: Array
) -> Array:
    """Return the score of each entry, or 0 outside `is_tested`, from its `compute_entry_residuals`.

    The suspects in a matrix are removed in passes, and each keeps its score at the time of its removal. The
    scores of a row do not depend on the other rows.
    """
    scores = is_tested * noise.compute_scores(observed, residuals)
    if len(observed.shape) > 2:
        return scores
    final_scores = _remove_suspects(member, noise, observed, is_tested, scores, ridge=0.0)
    if not isinstance(member.model, Gaussian):
        return final_scores
    # Several outliers in one row can mask each other. The order that needs fewer removals is more likely.
    rows = observed.indices[0]
    counts = np.bincount(rows, final_scores > SUSPECT_SCORE)[rows]
    scores = np.where(counts > 1, scores, 0)
    other_scores = _remove_suspects(member, noise, observed, is_tested, scores, _MASKING_RIDGE)
    is_better = (counts > 1) & (np.bincount(rows, other_scores > SUSPECT_SCORE)[rows] < counts)
    return np.where(is_better, other_scores, final_scores)


def _remove_suspects(
    member: EnsembleMember,
    noise: NoiseModel,
    observed: Observed,
    is_tested: Array,
    scores: Array,
    ridge: float,
) -> Array:
    """Return the `scores` after the removal passes. `ridge` is as in `_compute_studentized_residuals`."""
    scores = scores.copy()
    rows = observed.indices[0]
    row_lengths = np.diff(observed.indptr)
    score_fractions = np.where(row_lengths < _LONG_ROW_LENGTH, 1.0, _LONG_ROW_SCORE_FRACTION)
    is_kept = np.ones(observed.size, bool)
    for _ in range(_MAX_REMOVAL_PASSES):
        can_remove = np.bincount(rows, ~is_kept, row_lengths.size) + 1 <= _MAX_ROW_FRACTION * row_lengths
        is_suspect = is_kept & (scores > SUSPECT_SCORE)
        row_mask = can_remove & (np.bincount(rows, is_suspect, row_lengths.size) > 0)
        if not row_mask.any():
            break
        remaining, entries = _select_kept_entries(observed, is_kept, row_mask)
        priorities = scores[entries]
        if isinstance(member.model, Gaussian):
            priorities = _compute_studentized_residuals(
                member.model, member.scaler.transform(remaining), ridge
            )
        priorities *= is_suspect[entries]
        thresholds = score_fractions[row_mask] * np.maximum.reduceat(priorities, remaining.indptr[:-1])
        is_kept[entries[is_suspect[entries] & (priorities >= thresholds[remaining.indices[0]])]] = False

        remaining, entries = _select_kept_entries(observed, is_kept, row_mask)
        residuals = compute_entry_residuals(member, remaining)
        scores[entries] = is_tested[entries] * noise.compute_scores(remaining, residuals)
    return scores


def _select_kept_entries(observed: Observed, is_kept: Array, row_mask: Array) -> tuple[Observed, Array]:
    """Return the result of `select_rows` for only the entries in `is_kept`."""
    selected, offsets = select_rows(observed.select_entries(is_kept), row_mask)
    return selected, np.flatnonzero(is_kept)[offsets]


def _compute_studentized_residuals(model: Gaussian, rows: Observed, ridge: float) -> Array:
    """Return the distance of each entry from its mean given the rest of its row, in conditional deviations.

    The largest one marks the entry whose removal most increases the likelihood of the row. The precision of
    the observed entries is the Schur complement of the missing ones in the full precision. `ridge` is added
    to the diagonal of the correlation matrix, which gives more weight to the distance from the column mean.
    """
    values, observed_mask = rows.to_dense_with_mask()
    standardized = observed_mask * (values - model.mean) / np.where(model.deviations > 0, model.deviations, 1)
    precision = np.linalg.inv(model.correlation + ridge * np.eye(rows.shape[1]))
    gradients = standardized @ precision
    diagonals = np.tile(precision.diagonal(), (len(values), 1))
    missing_counts = rows.shape[1] - np.diff(rows.indptr)
    for count in np.unique(missing_counts[missing_counts > 0]):
        row_indices = np.flatnonzero(missing_counts == count)
        batch_count = 1 + row_indices.size * count * rows.shape[1] // _BATCH_ELEMENT_COUNT
        for batch in np.array_split(row_indices, min(batch_count, row_indices.size)):
            missing_cols = np.nonzero(~observed_mask[batch])[1].reshape(batch.size, count)
            couplings = precision[missing_cols]
            solutions = np.linalg.solve(precision[missing_cols[..., None], missing_cols[:, None]], couplings)
            gradients[batch] -= np.vecmat(gradients[batch[:, None], missing_cols], solutions)
            diagonals[batch] -= np.sum(couplings * solutions, axis=1)
    # A conditional variance is at most the marginal variance, except for rounding.
    return np.abs(gradients[observed_mask]) / np.sqrt(diagonals[observed_mask].clip(1 / (1 + ridge)))


def compute_median_residuals(observed: Observed, reference: Observed) -> Array:
    """Return the values of `observed` minus the medians of the columns of `reference`."""
    sorted_values = reference.values[np.lexsort((reference.values, reference.cols))]
    counts = reference.column_counts
    medians = sorted_values.take(counts.cumsum() - counts + counts // 2, mode="clip")
    return observed.values - medians[observed.cols]


def compute_temporal_residuals(observed: Observed, is_inlier: Array) -> TemporalResiduals:
    """Compare each entry with its neighbors in time. A level shift has no median residual.

    A neighbor outside `is_inlier` is replaced by interpolation.
    """
    order = observed.cols.argsort(kind="stable")
    values = observed.values[order]
    counts = observed.column_counts
    stops = counts.cumsum().repeat(counts)
    starts = stops - counts.repeat(counts)
    positions = np.arange(observed.size)
    neighbors = np.interp(positions, positions[is_inlier[order]], values[is_inlier[order]])
    # At the ends of a column, the window shifts inward.
    window_starts = np.minimum(positions - _MEDIAN_WINDOW_LENGTH // 2, stops - _MEDIAN_WINDOW_LENGTH)
    windows = np.maximum(window_starts, starts)[:, None] + np.arange(_MEDIAN_WINDOW_LENGTH)
    medians = np.sort(neighbors[np.minimum(windows, stops[:, None] - 1)])[:, _MEDIAN_WINDOW_LENGTH // 2]
    median_residuals = np.empty(observed.size)
    median_residuals[order] = values - medians
    steps = np.empty(observed.size)
    steps[order] = values - neighbors[np.maximum(positions - 1, starts)]
    return TemporalResiduals(median_residuals, steps)

"""The report of `complete`: the selected candidates and their validation errors."""

from dataclasses import dataclass, field
from math import nan

import numpy as np

from kernels.runtime.array_types import Array
from rankfill.auto.candidates.mean import MEAN_KEY
from rankfill.auto.problem import Problem
from rankfill.auto.search import ValidationResults
from rankfill.auto.weighting import EnsembleWeights

# The error of a column with fewer held-out entries is shrunk toward the overall error. Empirical.
_MIN_ENTRIES_FOR_COLUMN_ERROR = 5


@dataclass(frozen=True, eq=False)
class Report:
    """The candidates that `complete` selected, and the root mean square errors on held-out entries.

    The errors are NaN if the data has too few entries to hold any out.

    Attributes
    ----------
    chosen : dict of str to float
        The weight of each selected candidate.
    error : float
        The error of the weighted ensemble, in the units of the data.
    mean_error : float
        The error of mean filling, in the units of the data.
    scaled_error : float
        The error of the ensemble with each column in units of its standard deviation. The search
        minimizes it.
    scaled_mean_error : float
        The error of mean filling in those units.
    column_errors : ndarray of shape (n,)
        The error of the ensemble in each numeric column, in the units of that column.
    candidates : dict of str to float
        The scaled error of each candidate that was evaluated.
    held_out : int
        The number of held-out entries, summed over the validation splits.
    outliers : ndarray of int, of shape (k, ndim)
        The indices of the outliers and sentinels in row-major order, as ``numpy.argwhere`` gives them. They
        are excluded from the fit and from the errors. The columns of a DataFrame are its numeric ones.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.outer(np.arange(1.0, 21.0), np.arange(1.0, 11.0))
    >>> data[3, 4] = np.nan
    >>> report = rankfill.complete(data).report
    >>> report.chosen
    {'rank 1': 1.0}
    >>> report.scaled_error < 0.01 * report.scaled_mean_error
    True
    """

    chosen: dict[str, float]
    error: float
    mean_error: float
    scaled_error: float
    scaled_mean_error: float
    column_errors: Array
    candidates: dict[str, float]
    held_out: int
    outliers: Array = field(default_factory=lambda: np.zeros((0, 2), np.intp))

    @property
    def method(self) -> str:
        """The selected candidates as text, in order of decreasing weight."""
        if len(self.chosen) == 1:
            return next(iter(self.chosen))
        labels = sorted(self.chosen, key=lambda label: -self.chosen[label])
        return " + ".join(f"{self.chosen[label]:.0%} {label}" for label in labels)

    def __str__(self) -> str:
        outlier_count = len(self.outliers)
        if not outlier_count:
            return self._describe_errors()
        noun = "outlier" if outlier_count == 1 else "outliers"
        return f"{self._describe_errors()}\nExcluded {outlier_count:,} {noun} from the fit."

    def _describe_errors(self) -> str:
        if not self.held_out:
            return f"Chose {self.method}. There are too few entries to measure its error."
        return (
            f"Chose {self.method}.\nError on {self.held_out:,} held-out entries, in standard deviations: "
            f"{self.scaled_error:.3g}, against {self.scaled_mean_error:.3g} for mean filling."
        )


def build_report(problem: Problem, results: ValidationResults, weights: EnsembleWeights) -> Report:
    """Summarize residuals in normalized units as a `Report` in the user's units."""
    overall_weights = problem.group_fractions @ weights.table[:-1]
    chosen = {
        key.label: float(weight)
        for key, weight in zip(weights.keys, overall_weights, strict=True)
        if weight != 0
    }
    if not weights.residuals.size:
        return Report(
            chosen=chosen,
            error=nan,
            mean_error=nan,
            scaled_error=nan,
            scaled_mean_error=nan,
            column_errors=np.full(problem.observed.shape[1], nan),
            candidates={},
            held_out=0,
        )
    cols = problem.observed.cols[results.holdout.entries]
    scales = problem.column_scales[cols]
    residuals = _clip_residuals(problem, results.holdout.entries, weights.residuals)
    scaled_error = _compute_rmse(results, residuals / scales)
    candidate_errors = {
        key: _compute_rmse(results, values / scales) for key, values in results.residuals.items()
    }
    column_errors = _compute_column_errors(
        cols, results.holdout.weights, residuals, scaled_error * problem.column_scales
    )
    return Report(
        chosen=chosen,
        error=problem.scale * _compute_rmse(results, residuals),
        mean_error=problem.scale * _compute_rmse(results, results.residuals[MEAN_KEY]),
        scaled_error=scaled_error,
        scaled_mean_error=candidate_errors[MEAN_KEY],
        column_errors=problem.scale * column_errors,
        candidates={key.label: error for key, error in candidate_errors.items()},
        held_out=residuals.size,
    )


def _clip_residuals(problem: Problem, entries: Array, residuals: Array) -> Array:
    """Return the `residuals` at `entries` after clipping the predictions. Unwrapped angles have no bounds."""
    bounds = np.where(problem.periods > 0, [[-np.inf], [np.inf]], problem.bounds)
    cols = problem.observed.cols[entries]
    values = problem.observed.values[entries]
    return residuals.clip(bounds[0, cols] - values, bounds[1, cols] - values)


def _compute_rmse(results: ValidationResults, residuals: Array) -> float:
    """Return the mean over the splits of the weighted RMSE. Each split simulates the missing entries."""
    holdout = results.holdout
    split_indices = holdout.group_ids % results.split_count
    square_sums = np.bincount(split_indices, holdout.weights * residuals * residuals)
    weight_sums = np.bincount(split_indices, holdout.weights)
    return float(np.sqrt(square_sums / weight_sums).mean())


def _compute_column_errors(cols: Array, weights: Array, residuals: Array, prior_errors: Array) -> Array:
    """Return the weighted RMSE of each column, shrunk toward `prior_errors` where it has few `residuals`."""
    column_count = prior_errors.size
    weight_sums = np.bincount(cols, weights, column_count)
    square_sums = np.bincount(cols, weights * residuals**2, column_count)
    mean_squares = square_sums / np.where(weight_sums > 0, weight_sums, 1)
    counts = np.bincount(cols, minlength=column_count)
    shrinkage = np.where(counts < _MIN_ENTRIES_FOR_COLUMN_ERROR, 1 / (1 + counts) ** 2, 0.0)
    return np.sqrt((1 - shrinkage) * mean_squares + shrinkage * prior_errors**2)

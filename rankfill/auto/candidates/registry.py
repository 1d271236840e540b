"""The table that determines which candidate families `complete` evaluates, and in which stage."""

from collections.abc import Callable
from enum import Enum, auto
from math import prod
from typing import Any, NamedTuple

import numpy as np

from rankfill.auto.candidates.base import CandidateFamily
from rankfill.auto.candidates.bayesian import BayesianFamily
from rankfill.auto.candidates.gaussian import GaussianFamily
from rankfill.auto.candidates.low_rank import LowRankFamily
from rankfill.auto.candidates.tensor import ShortTensorTrainFamily, TensorTrainFamily, UnfoldingFamily
from rankfill.auto.candidates.time_series import TimeSeriesFamily
from rankfill.auto.problem import Problem

# All thresholds in this module are empirical.

# The fallback stage runs if the best validation error so far, in standard deviations, is at least this.
_FALLBACK_MIN_ERROR = 0.6

# A covariance is estimated for at most this many columns, or else if the mean number of entries in a column
# is at least this multiple of the column count.
_GAUSSIAN_NARROW_COLUMN_COUNT = 30
_GAUSSIAN_MIN_ASPECT_RATIO = 1.5
# The density must exceed this value.
_GAUSSIAN_MIN_DENSITY = 0.1
# Conditioning a row costs the cube of its number of missing values. This bounds the cost per observed entry.
_GAUSSIAN_MAX_COST_PER_ENTRY = 3000

# A tall table skips the low-rank search. Its density exceeds the first value, and its mean number of entries
# in a column is at least the second value times the column count, and at least the third.
_TALL_MIN_DENSITY = 0.4
_TALL_MIN_ASPECT_RATIO = 5
_TALL_MIN_ENTRIES_PER_COLUMN = 60

# Gibbs sampling is tried below this density. The limits on the entry count and on the sum of the two
# dimensions bound its cost.
_RATINGS_MAX_DENSITY = 0.25
_RATINGS_MAX_ENTRIES = 3e6
_RATINGS_MIN_DIMENSION_SUM = 100
_RATINGS_MAX_DIMENSION_SUM = 3e5

# Within these limits, dense copies of a tensor cost little more than its observed entries.
_DENSE_TENSOR_MIN_DENSITY = 0.05
_DENSE_TENSOR_MAX_SIZE = 5e7


class Stage(Enum):
    """The stages of the search, in order. An exact fit skips all later stages."""

    PRIMARY = auto()
    SECONDARY = auto()
    FALLBACK = auto()

    @property
    def min_error(self) -> float:
        """The stage is skipped if the best validation error so far is below this value."""
        return _FALLBACK_MIN_ERROR if self is Stage.FALLBACK else 0.0


class FamilyRule(NamedTuple):
    """Evaluate `family` in `stage` if `predicate` is True for the problem."""

    predicate: Callable[[Problem], bool]
    family: type[CandidateFamily[Any]]
    stage: Stage


def _is_covariance_feasible(problem: Problem) -> bool:
    """Return whether a matrix has enough rows for a covariance, and conditioning on it is affordable."""
    if not problem.is_matrix:
        return False
    observed = problem.observed
    row_count, column_count = observed.shape
    is_narrow = column_count <= _GAUSSIAN_NARROW_COLUMN_COUNT
    has_enough_rows = row_count * observed.density >= _GAUSSIAN_MIN_ASPECT_RATIO * column_count
    if not (is_narrow or has_enough_rows) or observed.density <= _GAUSSIAN_MIN_DENSITY:
        return False
    missing_counts = column_count - np.diff(observed.indptr)
    cost = np.sum(missing_counts[missing_counts < column_count] ** 3.0)
    return bool(cost <= _GAUSSIAN_MAX_COST_PER_ENTRY * observed.size)


def _is_tall_table(problem: Problem) -> bool:
    """Return whether a matrix has so many entries in each column that Gaussian candidates suffice."""
    observed = problem.observed
    min_entries_per_column = max(_TALL_MIN_ASPECT_RATIO * observed.shape[1], _TALL_MIN_ENTRIES_PER_COLUMN)
    return (
        observed.density > _TALL_MIN_DENSITY
        and observed.shape[0] * observed.density >= min_entries_per_column
        and _is_covariance_feasible(problem)
    )


def _is_general_matrix(problem: Problem) -> bool:
    return problem.is_matrix and not _is_tall_table(problem)


def _is_general_matrix_with_covariance(problem: Problem) -> bool:
    return _is_general_matrix(problem) and _is_covariance_feasible(problem)


def _is_rating_matrix(problem: Problem) -> bool:
    """Return whether a matrix is too sparse for a covariance, and of a size that suits Gibbs sampling."""
    observed = problem.observed
    return (
        problem.is_matrix
        and observed.density < _RATINGS_MAX_DENSITY
        and observed.size <= _RATINGS_MAX_ENTRIES
        and _RATINGS_MIN_DIMENSION_SUM < sum(observed.shape) < _RATINGS_MAX_DIMENSION_SUM
        and not _is_covariance_feasible(problem)
    )


def _is_time_series(problem: Problem) -> bool:
    return problem.times is not None


def _is_dense_tensor(problem: Problem) -> bool:
    return (
        not problem.is_matrix
        and problem.observed.density >= _DENSE_TENSOR_MIN_DENSITY
        and prod(problem.observed.shape) <= _DENSE_TENSOR_MAX_SIZE
    )


def _is_sparse_tensor(problem: Problem) -> bool:
    return not problem.is_matrix and not _is_dense_tensor(problem)


# Within a stage, the order of the rows is the order of the candidates in the report. Mean filling is the
# baseline of every search and needs no row.
FAMILY_TABLE = (
    FamilyRule(_is_tall_table, GaussianFamily, Stage.PRIMARY),
    FamilyRule(_is_general_matrix, LowRankFamily, Stage.PRIMARY),
    FamilyRule(_is_time_series, TimeSeriesFamily, Stage.PRIMARY),
    FamilyRule(_is_general_matrix_with_covariance, GaussianFamily, Stage.SECONDARY),
    FamilyRule(_is_rating_matrix, BayesianFamily, Stage.FALLBACK),
    FamilyRule(_is_sparse_tensor, TensorTrainFamily, Stage.PRIMARY),
    FamilyRule(_is_dense_tensor, ShortTensorTrainFamily, Stage.PRIMARY),
    FamilyRule(_is_dense_tensor, UnfoldingFamily, Stage.SECONDARY),
)


def select_families(problem: Problem, stage: Stage) -> list[CandidateFamily[Any]]:
    """Return the families of `stage` that apply to `problem`."""
    rules = [rule for rule in FAMILY_TABLE if rule.stage is stage and rule.predicate(problem)]
    return [rule.family.from_problem(problem) for rule in rules]

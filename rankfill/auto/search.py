"""Evaluate the candidates on held-out entries."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, inf, prod
from typing import Any, NamedTuple
from zlib import crc32

import numpy as np
from numpy.random import default_rng

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.blas import limit_blas_threads
from kernels.solver.exceptions import capture_warnings
from rankfill.auto.candidates.base import CandidateFamily, CandidateKey, SearchResult
from rankfill.auto.candidates.mean import MEAN_KEY, MeanFamily, fit_mean_member
from rankfill.auto.candidates.registry import Stage, select_families
from rankfill.auto.holdout import Holdout, concatenate_holdouts, sample_holdout
from rankfill.auto.problem import Problem
from rankfill.auto.validation import ValidationSet
from rankfill.jobs import Mapper

# The target size of one holdout is at most this many entries. Empirical.
_MAX_HOLDOUT_ENTRIES = 50_000
# The limit for a table without times that has fewer than the given number of cells per entry. Empirical.
_MAX_TABLE_HOLDOUT_ENTRIES = 10_000
_TABLE_MAX_CELLS_PER_ENTRY = 5
# Splits are added until they hold out this many entries and groups in total, up to the limit. Empirical.
_MIN_HOLDOUT_ENTRIES = 1500
_MIN_HOLDOUT_GROUPS = 60
_MAX_SPLITS = 4
# An exact candidate ends the search only if its error is within this multiple of the lowest. Empirical.
_EXACT_CANDIDATE_ERROR_RATIO = 1.05


class SearchedFamily(NamedTuple):
    """A `family`, the `settings` that its search chose, and the `keys` of its candidates."""

    family: CandidateFamily[Any]
    settings: Any
    keys: tuple[CandidateKey, ...]


@dataclass(frozen=True, eq=False)
class ValidationResults:
    """The residuals of all candidates on the held-out entries of all splits.

    Attributes
    ----------
    families : tuple of SearchedFamily
        The families that were evaluated.
    residuals : dict
        For each candidate whose predictions are finite, its residuals in normalized units.
    holdout : Holdout
        The entries of all splits. A group id modulo `split_count` is the index of its split.
    error_weights : ndarray
        The norm of ``error_weights * residuals`` is the weighted RMSE in column standard deviations.
    is_in_empty_row : ndarray of bool
        For each held-out entry, whether its row had no training entry.
    split_count : int
        The number of splits.
    exact_key : CandidateKey or None
        The candidate that fits the data exactly, if any.
    """

    families: tuple[SearchedFamily, ...]
    residuals: dict[CandidateKey, Array]
    holdout: Holdout
    error_weights: Array
    is_in_empty_row: Array
    split_count: int = 1
    exact_key: CandidateKey | None = None


class _Split(NamedTuple):
    """One partition of the entries into training and validation entries."""

    holdout: Holdout
    training: Observed
    validation: ValidationSet
    is_in_empty_row: Array


class _SearchOutcome(NamedTuple):
    """The result of the search on the first split; see `ValidationResults`."""

    families: tuple[SearchedFamily, ...]
    residuals: dict[CandidateKey, Array]
    exact_key: CandidateKey | None


_BASELINE_FAMILY = SearchedFamily(MeanFamily(), None, (MEAN_KEY,))


def evaluate_candidates(
    problem: Problem, seed: int, mapper: Mapper, holdouts: Sequence[Holdout] = ()
) -> ValidationResults:
    """Return the validation residuals, in normalized units, of the candidates that apply to `problem`.

    The settings are chosen on one split. Small data gets further splits with the same settings, which reduce
    the variance of the ensemble weights. `holdouts`, if given, are used before any is drawn.
    """
    draw_holdout = _make_holdout_sampler(problem, seed)
    first_holdout = holdouts[0] if holdouts else draw_holdout()
    if not first_holdout.entries.size:
        return ValidationResults(
            families=(_BASELINE_FAMILY,),
            residuals={MEAN_KEY: np.zeros(0)},
            holdout=first_holdout,
            error_weights=np.zeros(0),
            is_in_empty_row=np.zeros(0, bool),
        )
    splits = [_make_split(problem, first_holdout)]
    families, residuals, exact_key = _run_search_stages(problem, splits[0], seed, mapper)

    if exact_key is None:
        further_holdouts = holdouts[1:] or [
            draw_holdout() for _ in range(_choose_split_count(first_holdout) - 1)
        ]
        splits += [_make_split(problem, holdout) for holdout in further_holdouts if holdout.entries.size]
    tasks = [(searched, split, seed) for split in splits[1:] for searched in families]
    for split_residuals in mapper(_evaluate_on_split, tasks):
        for key, values in split_residuals.items():
            residuals[key] = np.concatenate([residuals[key], values])

    holdout = concatenate_holdouts([split.holdout for split in splits])
    return ValidationResults(
        families=families,
        residuals={key: values for key, values in residuals.items() if np.isfinite(values).all()},
        holdout=holdout,
        error_weights=_compute_error_weights(problem, holdout),
        is_in_empty_row=np.concatenate([split.is_in_empty_row for split in splits]),
        split_count=len(splits),
        exact_key=exact_key,
    )


def _make_holdout_sampler(problem: Problem, seed: int) -> Callable[[], Holdout]:
    """Return a function that draws a new holdout on each call."""
    observed = problem.observed
    # The seed includes a checksum of the pattern, so that data sets of one shape get independent draws.
    pattern_checksum = crc32(observed.cols.data, crc32(observed.indptr.data))
    rng = default_rng([seed, pattern_checksum])
    has_times = problem.times is not None
    is_dense = prod(observed.shape) < _TABLE_MAX_CELLS_PER_ENTRY * observed.size
    is_dense_table = problem.is_matrix and is_dense and not has_times
    max_entries = _MAX_TABLE_HOLDOUT_ENTRIES if is_dense_table else _MAX_HOLDOUT_ENTRIES
    return partial(sample_holdout, observed, max_entries, rng, has_times)


def _choose_split_count(holdout: Holdout) -> int:
    """Return the number of splits to use if each is as large as `holdout`."""
    count_for_entries = ceil(_MIN_HOLDOUT_ENTRIES / holdout.entries.size)
    count_for_groups = ceil(_MIN_HOLDOUT_GROUPS / np.unique(holdout.group_ids).size)
    return min(max(count_for_entries, count_for_groups), _MAX_SPLITS)


def _compute_error_weights(problem: Problem, holdout: Holdout) -> Array:
    """Return the factors that turn the norm of the residuals into a weighted RMSE in standard deviations."""
    scales = problem.column_scales[problem.observed.cols[holdout.entries]]
    return np.sqrt(holdout.weights / holdout.weights.sum()) / scales


def _make_split(problem: Problem, holdout: Holdout) -> _Split:
    training_mask = np.ones(problem.observed.size, bool)
    training_mask[holdout.entries] = False
    training = problem.observed.select_entries(training_mask)
    held_out = problem.observed.select_entries(holdout.entries)
    baseline_residuals = fit_mean_member(training).predict(*held_out.indices) - held_out.values
    validation = ValidationSet(held_out, _compute_error_weights(problem, holdout), baseline_residuals)
    is_in_empty_row = np.diff(training.indptr)[held_out.indices[0]] == 0
    return _Split(holdout, training, validation, is_in_empty_row)


def _run_search_stages(problem: Problem, split: _Split, seed: int, mapper: Mapper) -> _SearchOutcome:
    """Search the families of each stage on `split`, until a candidate is exact."""
    validation = split.validation
    searched_families = [_BASELINE_FAMILY]
    residuals = {MEAN_KEY: validation.baseline_residuals}
    best_error = inf
    for stage in Stage:
        if best_error < stage.min_error:
            continue
        families = select_families(problem, stage)
        if not families:
            continue
        results = list(mapper(_search_family, [(family, split, seed) for family in families]))
        for family, result in zip(families, results, strict=True):
            searched_families.append(SearchedFamily(family, result.settings, tuple(result.residuals)))
            residuals |= result.residuals
        errors = {key: np.linalg.norm(validation.error_weights * values) for key, values in residuals.items()}
        best_error = np.nanmin(list(errors.values()))
        for key, error in errors.items():
            if error <= _EXACT_CANDIDATE_ERROR_RATIO * best_error and validation.is_exact(residuals[key]):
                return _SearchOutcome(tuple(searched_families), residuals, key)
    return _SearchOutcome(tuple(searched_families), residuals, None)


def _search_family(family: CandidateFamily[Any], split: _Split, seed: int) -> SearchResult[Any]:
    """Run the search of `family`, possibly in a worker process, and discard the solvers' warnings."""
    with limit_blas_threads(), capture_warnings():
        return family.search(split.training, split.validation, default_rng(seed))


def _evaluate_on_split(searched: SearchedFamily, split: _Split, seed: int) -> dict[CandidateKey, Array]:
    """Refit the candidates of `searched` to a further `split`, and return their validation residuals."""
    family, settings, keys = searched
    with limit_blas_threads(), capture_warnings():
        members = family.refit(split.training, settings, keys, default_rng(seed), warm_start=False)
        return {key: split.validation.compute_residuals(member) for key, member in members if key in keys}

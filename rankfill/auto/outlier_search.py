"""Find the outliers that only residuals reveal, and let validation decide whether to exclude them.

Each round scores all entries with the models of the last search, and repeats the search without the suspects
on the same held-out entries. A later round can therefore clear a suspect.
"""

import numpy as np

from kernels.runtime.array_types import Array
from rankfill.auto.entry_residuals import (
    SUSPECT_SCORE,
    NoiseModel,
    select_rows,
)
from rankfill.auto.outlier_scores import (
    EntryScores,
    Selection,
    find_distant_entries,
    find_tested_entries,
    score_all_entries,
)
from rankfill.auto.search import evaluate_candidates
from rankfill.auto.weighting import fit_ensemble_weights
from rankfill.jobs import Mapper

# All constants in this module are empirical.

# With fewer entries in total, or fewer held out, residuals are too unreliable to test.
_MIN_ENTRIES = 50
_MIN_HELD_OUT_ENTRIES = 15
# A larger matrix is scored in full only if a sample of its rows with about this many entries has outliers.
_SAMPLE_SIZE = 100_000
# The sample of a time series consists of blocks of this many consecutive rows.
_SAMPLE_BLOCK_LENGTH = 200
# Residuals identify an outlier only in a row with at least this many entries.
_MIN_TESTABLE_ROW_LENGTH = 3

# Suspects are isolated if their scores exceed this multiple of all other scores and of `SUSPECT_SCORE`.
_ISOLATION_RATIO = 3.0
# They are excluded unless the validation error then rises above this multiple.
_MAX_ISOLATED_ERROR_RATIO = 1.1
# Other suspects are tried if they account for this fraction of the sum of squared scores.
_MIN_SUSPECT_ENERGY = 0.5
# They are separated if most scores exceed this value, which a power-law tail with a finite mean rules out.
_SEPARATED_SCORE = 2 * SUSPECT_SCORE
# They are excluded if the validation error falls to the first fraction, or if separated to the second.
_DECISIVE_ERROR_RATIO = 0.5
_SEPARATED_ERROR_RATIO = 0.95

# A held-out suspect is predicted if the ensemble reduces its residual to this fraction. Suspects are data if
# more than the given fraction of them are predicted, among at least the given number.
_PREDICTED_RESIDUAL_RATIO = 0.5
_MAX_PREDICTED_FRACTION = 0.35
_MIN_HELD_OUT_SUSPECTS = 8

# The rounds end at this limit, or when the suspects change by at most the given fraction.
_MAX_ROUNDS = 6
_CONVERGED_CHANGE_FRACTION = 0.01
# They also end if a round leaves the validation error above this fraction of the previous one.
_STALLED_ERROR_RATIO = 0.95


def exclude_outliers(initial: Selection, seed: int, mapper: Mapper) -> Selection:
    """Return the selection without the outliers of ``initial.problem``, or `initial` if it has none."""
    problem = initial.problem
    if problem.observed.size < _MIN_ENTRIES or initial.weights.residuals.size < _MIN_HELD_OUT_ENTRIES:
        return initial
    if _is_sample_clean(initial, seed):
        return initial
    is_tested = find_tested_entries(problem.observed)
    scores = score_all_entries(problem.observed, is_tested, initial)
    if scores is not None and not problem.is_matrix and _needs_trial(scores.values):
        scores = score_all_entries(problem.observed, is_tested, initial, refit=True)
    if scores is None:
        return initial

    isolated_mask = _find_isolated_scores(scores.values)
    if _should_try_suspects(scores.values) and not _are_predictable(initial, scores):
        selection = _exclude_suspects(initial, scores, is_tested, seed, mapper)
        if selection is not None:
            return selection
    if isolated_mask.any():
        selection = _repeat_search(initial, isolated_mask, scores.noise, seed, mapper)
        if _compute_error_ratio(initial, selection, initial) <= _MAX_ISOLATED_ERROR_RATIO:
            return selection
    return initial


def _exclude_suspects(
    initial: Selection, scores: EntryScores, is_tested: Array, seed: int, mapper: Mapper
) -> Selection | None:
    """Run the rounds, and return their last selection, or None if validation does not support it."""
    observed = initial.problem.observed
    # Gross outliers can distort a model so much that it does not reveal them.
    is_distant = find_distant_entries(initial.problem, is_tested)
    suspect_mask = is_distant | (scores.values > SUSPECT_SCORE)
    selection = initial
    for _ in range(_MAX_ROUNDS):
        previous = selection
        selection = _repeat_search(initial, suspect_mask, scores.noise, seed, mapper)
        next_scores = score_all_entries(observed, is_tested, selection, refit=True)
        if next_scores is None:
            return None
        scores = next_scores
        suspect_mask = scores.values > SUSPECT_SCORE
        if not suspect_mask.any() or _are_predictable(initial, scores):
            return None
        if initial.problem.is_matrix:
            # Too few entries remain in such a row to contradict a distant one.
            rows = observed.indices[0]
            suspect_mask |= is_distant & (np.bincount(rows, ~suspect_mask)[rows] < _MIN_TESTABLE_ROW_LENGTH)
        change_count = np.sum(suspect_mask != selection.outlier_mask)
        has_gross_inlier = (scores.values[~selection.outlier_mask] > _SEPARATED_SCORE).any()
        if change_count <= _CONVERGED_CHANGE_FRACTION * suspect_mask.sum() and not has_gross_inlier:
            break
        is_progressing = _compute_error_ratio(initial, selection, previous) <= _STALLED_ERROR_RATIO
        if not is_progressing and not _are_separated(scores.values):
            break

    error_ratio = _compute_error_ratio(initial, selection, initial)
    is_separated = _are_separated(scores.values)
    if _find_isolated_scores(scores.values)[selection.outlier_mask].all():
        max_error_ratio = _MAX_ISOLATED_ERROR_RATIO
    elif is_separated:
        max_error_ratio = _SEPARATED_ERROR_RATIO
    else:
        max_error_ratio = _DECISIVE_ERROR_RATIO
    return selection._replace(noise=scores.noise) if error_ratio <= max_error_ratio else None


def _repeat_search(
    initial: Selection, outlier_mask: Array, noise: NoiseModel, seed: int, mapper: Mapper
) -> Selection:
    """Search without the entries in `outlier_mask`, on the remaining held-out entries of `initial`."""
    problem = initial.problem.select_entries(~outlier_mask)
    holdout = initial.results.holdout
    holdout = holdout.select_entries(~outlier_mask[holdout.entries])
    holdout = holdout._replace(entries=(~outlier_mask).cumsum()[holdout.entries] - 1)
    split_count = initial.results.split_count
    holdouts = [holdout.select_entries(holdout.group_ids % split_count == k) for k in range(split_count)]
    results = evaluate_candidates(problem, seed, mapper, holdouts)
    return Selection(problem, results, fit_ensemble_weights(problem, results), outlier_mask, noise)


def _compute_error_ratio(initial: Selection, selection: Selection, baseline: Selection) -> float:
    """Return the validation error of `selection` over that of `baseline`, on their common entries."""
    observed = initial.problem.observed
    squared_errors = []
    for compared in (selection, baseline):
        entries = np.flatnonzero(~compared.outlier_mask)[compared.results.holdout.entries]
        scaled_residuals = (
            compared.weights.residuals / selection.problem.column_scales[observed.cols[entries]]
        )
        distinct_entries, first_indices = np.unique(entries, return_index=True)
        squared_errors.append((distinct_entries, scaled_residuals[first_indices] ** 2))
    (entries, errors), (baseline_entries, baseline_errors) = squared_errors
    _, indices, baseline_indices = np.intersect1d(entries, baseline_entries, return_indices=True)
    baseline_sum = baseline_errors[baseline_indices].sum()
    return float(np.sqrt(errors[indices].sum() / baseline_sum)) if baseline_sum > 0 else np.inf


def _is_sample_clean(selection: Selection, seed: int) -> bool:
    """Return whether a matrix is large, and a sample of its rows shows no reason to score all of them."""
    observed = selection.problem.observed
    if not selection.problem.is_matrix or observed.size <= 2 * _SAMPLE_SIZE:
        return False
    block_indices = np.arange(observed.shape[0])
    if selection.problem.times is not None:
        block_indices //= _SAMPLE_BLOCK_LENGTH
    block_mask = np.random.default_rng(seed).random(block_indices[-1] + 1) < _SAMPLE_SIZE / observed.size
    row_mask = block_mask[block_indices]
    if not row_mask.any():
        return False
    sample, _ = select_rows(observed, row_mask)
    sample_selection = selection._replace(outlier_mask=np.zeros(sample.size, bool))
    scores = score_all_entries(sample, find_tested_entries(sample), sample_selection)
    return scores is None or not _needs_trial(scores.values)


def _are_predictable(initial: Selection, scores: EntryScores) -> bool:
    """Return whether the ensemble of `initial` predicts most held-out suspects, which are then data."""
    entries = initial.results.holdout.entries
    is_suspect = scores.values[entries] > SUSPECT_SCORE
    max_residuals = _PREDICTED_RESIDUAL_RATIO * np.abs(scores.residuals[entries[is_suspect]])
    is_predicted = np.abs(initial.weights.residuals[is_suspect]) < max_residuals
    return bool(is_predicted.size >= _MIN_HELD_OUT_SUSPECTS and is_predicted.mean() > _MAX_PREDICTED_FRACTION)


def _are_separated(scores: Array) -> bool:
    """Return whether most suspects have scores above `_SEPARATED_SCORE`."""
    return bool(2 * np.sum(scores > _SEPARATED_SCORE) > np.sum(scores > SUSPECT_SCORE))


def _needs_trial(scores: Array) -> bool:
    return _should_try_suspects(scores) or bool(_find_isolated_scores(scores).any())


def _should_try_suspects(scores: Array) -> bool:
    """Return whether the suspects are separated, or account for most of the squared scores."""
    energies = scores**2
    return energies[scores > SUSPECT_SCORE].sum() > _MIN_SUSPECT_ENERGY * energies.sum() or _are_separated(
        scores
    )


def _find_isolated_scores(scores: Array) -> Array:
    """Return a mask of the scores above the first gap of `_ISOLATION_RATIO` among the suspects."""
    sorted_scores = np.r_[SUSPECT_SCORE, np.sort(scores[scores > SUSPECT_SCORE])]
    # The longer the tail below a gap, the more likely that gap is by chance.
    min_ratios = _ISOLATION_RATIO * sorted_scores[:-1] / SUSPECT_SCORE
    gap_indices = np.flatnonzero(sorted_scores[1:] > min_ratios * sorted_scores[:-1])
    return scores > (sorted_scores[gap_indices[0]] if gap_indices.size else np.inf)

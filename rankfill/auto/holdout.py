"""Choose observed entries to hold out, in a pattern like that of the missing entries.

The missing entries are partitioned into groups: first runs of empty fibers, such as whole rows, and then runs
along one axis. Copies of some groups are placed between observed entries, so that each copy is as far from
the training data as its original.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from rankfill.auto.missing_runs import copy_missing_runs

# The target fraction of the observed entries to hold out. Conventional.
HOLDOUT_FRACTION = 0.1
# The target for one column of a table is at most this fraction of its observed entries. Empirical.
_MAX_COLUMN_FRACTION = 1.5 * HOLDOUT_FRACTION
# The missing pattern is copied up to this many cells per observed entry: for a matrix without times, and for
# other data. In sparser data nearly all cells are missing, and a uniform sample is held out. Empirical.
_UNORDERED_MAX_CELLS_PER_ENTRY = 6
_ORDERED_MAX_CELLS_PER_ENTRY = 30
# A matrix without times and with fewer columns than this predicts an entry mostly from its own row. Each row
# then loses one group, and one more for each multiple of the second number of columns. Empirical.
_NARROW_TABLE_COLUMN_LIMIT = 100
_COLUMNS_PER_EXTRA_GROUP = 32
# Empty fibers are copied whole if they exceed this multiple of their expected number by chance. Empirical.
_EMPTY_FIBER_EXCESS = 3


class Holdout(NamedTuple):
    """A set of held-out entries.

    Attributes
    ----------
    entries : ndarray of int
        The indices of the entries, increasing within one split.
    weights : ndarray
        The number of missing entries that each one represents.
    group_ids : ndarray of int
        The entries that were held out together, as one copy of a group of missing entries, have the same id.
    """

    entries: Array
    weights: Array
    group_ids: Array

    @classmethod
    def make_empty(cls) -> Self:
        return cls(np.zeros(0, int), np.zeros(0, int), np.zeros(0, int))

    def select_entries(self, selection: Array) -> Holdout:
        """Return the entries in `selection`, which is a mask or an array of indices."""
        return Holdout(self.entries[selection], self.weights[selection], self.group_ids[selection])


def concatenate_holdouts(holdouts: Sequence[Holdout]) -> Holdout:
    """Concatenate `holdouts`. A new group id modulo ``len(holdouts)`` is the index of its source."""
    group_ids = [holdout.group_ids * len(holdouts) + index for index, holdout in enumerate(holdouts)]
    return Holdout(
        np.concatenate([holdout.entries for holdout in holdouts]),
        np.concatenate([holdout.weights for holdout in holdouts]),
        np.concatenate(group_ids),
    )


def sample_holdout(observed: Observed, max_entries: int, rng: Generator, has_times: bool) -> Holdout:
    """Choose about `HOLDOUT_FRACTION` of the entries, or about `max_entries` if that is fewer.

    Every column that has an entry keeps at least one for training.
    """
    target_count = min(HOLDOUT_FRACTION * observed.size, max_entries)
    cell_count = prod(observed.shape)
    column_count = observed.shape[1]
    is_unordered_matrix = len(observed.shape) == 2 and not has_times
    max_cells_per_entry = (
        _UNORDERED_MAX_CELLS_PER_ENTRY if is_unordered_matrix else _ORDERED_MAX_CELLS_PER_ENTRY
    )

    holdout = Holdout.make_empty()
    if observed.size < cell_count <= max_cells_per_entry * observed.size:
        observed_mask = observed.to_dense_with_mask()[1]
        copy_rate = target_count / (cell_count - observed.size)
        cells = _sample_missing_pattern(~observed_mask, copy_rate, rng, is_table=observed_mask.ndim == 2)
        holdout = cells._replace(entries=np.flatnonzero(observed_mask).searchsorted(cells.entries))
    if not holdout.entries.size:
        entries = np.sort(rng.choice(observed.size, max(round(target_count), 1), replace=False))
        holdout = Holdout(entries, np.ones(entries.size), np.arange(entries.size))
    if is_unordered_matrix and column_count < _NARROW_TABLE_COLUMN_LIMIT:
        row_ids = observed.indptr.searchsorted(holdout.entries, "right")
        holdout = _limit_groups_per_row(holdout, row_ids, 1 + column_count // _COLUMNS_PER_EXTRA_GROUP, rng)

    cols = observed.cols[holdout.entries]
    has_training_entry = observed.column_counts > np.bincount(cols, minlength=column_count)
    return holdout.select_entries(has_training_entry[cols])


def _limit_groups_per_row(holdout: Holdout, row_ids: Array, max_groups: int, rng: Generator) -> Holdout:
    """Keep at most `max_groups` random groups in each row, and give them the weight of the dropped ones."""
    id_limit = holdout.group_ids.max() + 1
    # Each distinct pair of a row and a group is encoded as one integer.
    pairs, pair_indices = np.unique(row_ids * id_limit + holdout.group_ids, return_inverse=True)
    pair_rows = pairs // id_limit
    shuffled_positions = np.argsort(pair_rows + rng.random(pairs.size)).argsort()
    positions_in_row = shuffled_positions - pair_rows.searchsorted(pair_rows)
    group_counts = np.bincount(pair_rows)
    weights = holdout.weights * np.maximum(group_counts[row_ids] / max_groups, 1)
    return holdout._replace(weights=weights).select_entries(positions_in_row[pair_indices] < max_groups)


def _sample_missing_pattern(missing_mask: Array, copy_rate: float, rng: Generator, is_table: bool) -> Holdout:
    """Copy the fraction `copy_rate` of `missing_mask` to observed cells, and return their flat indices.

    If `is_table`, each copy stays in the column of its original, and empty columns are not copied.
    """
    holdouts = []
    # The cells that cannot be held out, and the missing cells that no copied fiber represents.
    blocked_mask = missing_mask.copy()
    remaining_mask = missing_mask.copy()
    flat_indices = np.arange(missing_mask.size).reshape(missing_mask.shape)

    for axis in _list_fiber_axes(missing_mask.ndim, is_table):
        empty_mask = np.asarray(missing_mask.all(axis))
        chance_probability = missing_mask.mean() ** missing_mask.shape[axis]
        is_systematic = empty_mask.sum() > _EMPTY_FIBER_EXCESS * empty_mask.size * chance_probability
        if is_systematic and (remaining_mask.any(axis) & empty_mask).any():
            fibers = _sample_missing_pattern(empty_mask, copy_rate, rng, is_table=False)
            cells = np.moveaxis(flat_indices, axis, -1).reshape(empty_mask.size, -1)[fibers.entries].ravel()
            holdouts.append(_expand_fibers(fibers, cells, missing_mask.shape[axis], blocked_mask))
            blocked_mask.flat[cells] = True
            remaining_mask &= ~np.expand_dims(empty_mask, axis)

    # In a table, only the first axis can be ordered.
    run_axis = 0 if is_table else _find_run_axis(remaining_mask)
    matrices = [_unfold_along(array, run_axis) for array in (remaining_mask, blocked_mask, flat_indices)]
    if is_table:
        is_blocked_row = blocked_mask.all(axis=1)
        if is_blocked_row.any():
            matrices = [matrix[~is_blocked_row] for matrix in matrices]
    remaining_matrix, blocked_matrix, index_matrix = matrices
    if remaining_matrix.any():
        copies = copy_missing_runs(
            remaining_matrix, blocked_matrix, copy_rate, is_table, _MAX_COLUMN_FRACTION, rng
        )
        holdouts.append(Holdout(index_matrix[copies.rows, copies.cols], copies.weights, copies.copy_ids))

    if not holdouts:
        return Holdout.make_empty()
    holdout = concatenate_holdouts(holdouts)
    return holdout.select_entries(holdout.entries.argsort())


def _list_fiber_axes(axis_count: int, is_table: bool) -> list[int]:
    """Return the axes along which empty fibers can be copied."""
    if is_table:
        return [1]
    if axis_count == 1:
        return []
    return list(range(axis_count))


def _expand_fibers(fibers: Holdout, cells: Array, fiber_length: int, blocked_mask: Array) -> Holdout:
    """Return the `cells` of `fibers` that are not blocked, reweighted to represent the blocked ones too."""
    is_available = ~blocked_mask.flat[cells]
    correction = is_available.size / max(is_available.sum(), 1)
    weights = fibers.weights.repeat(fiber_length) * correction
    return Holdout(cells, weights, fibers.group_ids.repeat(fiber_length)).select_entries(is_available)


def _find_run_axis(missing_mask: Array) -> int:
    """Return the axis along which the most pairs of adjacent cells are both missing."""
    pair_counts = []
    for axis in range(missing_mask.ndim):
        transposed = np.moveaxis(missing_mask, axis, 0)
        pair_counts.append(np.count_nonzero(transposed[1:] & transposed[:-1]))
    return int(np.argmax(pair_counts))


def _unfold_along(array: Array, axis: int) -> Array:
    """Return the matrix whose columns are the fibers of `array` along `axis`."""
    return np.moveaxis(array, axis, 0).reshape(array.shape[axis], -1)

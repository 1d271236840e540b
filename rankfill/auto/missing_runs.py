"""Copy runs of missing cells to observed cells. A run is a sequence of adjacent cells in one column."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from scipy.sparse.csgraph import connected_components

from kernels.runtime.array_types import Array

# All constants in this module are empirical.

# The missing cells count as scattered if their adjacent pairs exceed the number expected by chance by at most
# this fraction of the largest possible excess.
_SCATTERED_MAX_EXCESS = 0.1
# The target number of cells in a column with few missing cells, so that it has an error estimate of its own.
_MIN_ENTRIES_PER_COLUMN = 20
# Those minimums can raise the total number of copied cells to at most this multiple of its target.
_MAX_TOTAL_EXCESS = 1.2
# A copy is no longer than the number of available cells in its column divided by this value.
_COPY_LENGTH_DIVISOR = 3
# Number of random positions that are tried for each copy.
_PLACEMENT_ATTEMPTS = 16
# Columns are missing together if the correlation of their masks exceeds this value plus the given number of
# standard errors.
_MIN_MASK_CORRELATION = 0.5
_CORRELATION_Z_SCORE = 2
# The correlations are computed for at most this many columns, from at most this many rows.
_CORRELATION_MAX_COLUMNS = 1000
_CORRELATION_MAX_ROWS = 10_000
# Added to quantities whose sum or value is a divisor and can be zero.
_DIVISOR_OFFSET = 1e-9


class CopiedCells(NamedTuple):
    """For each copied cell: its position, the number of missing cells that it represents, and its copy."""

    rows: Array
    cols: Array
    weights: Array
    copy_ids: Array


class _Runs(NamedTuple):
    """The column, the first row and the length of each run."""

    cols: Array
    starts: Array
    lengths: Array


def copy_missing_runs(
    missing_mask: Array,
    blocked_mask: Array,
    copy_rate: float,
    is_table: bool,
    max_column_fraction: float,
    rng: Generator,
) -> CopiedCells:
    """Copy about the fraction `copy_rate` of the runs in `missing_mask` to cells outside `blocked_mask`.

    If `is_table`, a copy stays in the column of its original, runs that coincide in correlated columns are
    copied together, and the target for a column is at most `max_column_fraction` of its available cells.
    """
    row_count, column_count = missing_mask.shape
    missing_counts = missing_mask.sum(axis=0)
    available_counts = row_count - blocked_mask.sum(axis=0)
    is_scattered = _is_scattered(missing_mask, missing_counts, is_table)
    runs = _find_runs(missing_mask, is_scattered)
    run_indices = np.arange(runs.cols.size)
    if is_table:
        max_counts = max_column_fraction * available_counts
        column_rates = _compute_column_rates(runs, missing_counts, max_counts, copy_rate)
        representatives = _find_representative_runs(missing_mask, runs)
    else:
        column_rates = np.full(column_count, copy_rate)
        representatives = run_indices

    # Choose the runs to copy. A run at either end of its column has only one position for its copy.
    expected_copies = np.where(representatives == run_indices, column_rates[runs.cols], 0)
    expected_copies *= max(1, 1 / expected_copies.sum())
    if is_scattered:
        is_at_edge = np.zeros(run_indices.size, bool)
    else:
        is_at_edge = (runs.starts == 0) | (runs.starts + runs.lengths == row_count)
    expected_copies[is_at_edge] = expected_copies[is_at_edge].clip(max=1)
    sources = _sample_systematically(expected_copies, rng)

    # Place the copies.
    cols = runs.cols[sources] if is_table else _sample_columns(available_counts, sources.size, rng)
    lengths = np.minimum(runs.lengths[sources], np.maximum(available_counts[cols] // _COPY_LENGTH_DIVISOR, 1))
    starts = _sample_starts(blocked_mask, cols, lengths, is_scattered, rng)
    edge_starts = _find_edge_starts(blocked_mask, cols, lengths, is_leading=runs.starts[sources] == 0)
    starts = np.where(is_at_edge[sources], edge_starts, starts).clip(0, row_count - lengths)
    separate_copies = _select_separate_runs(_Runs(cols, starts, lengths), row_count, is_scattered)

    # Expand each copy to the runs that its source represents, and then to cells.
    copy_positions, member_runs = _list_represented_runs(representatives, sources[separate_copies])
    run_copy_ids = separate_copies[copy_positions]
    run_cols = runs.cols[member_runs] if is_table else cols[run_copy_ids]
    cell_runs, cell_rows = _concatenate_ranges(starts[run_copy_ids], lengths[run_copy_ids])
    cell_cols = run_cols[cell_runs]
    _, unique_cells = np.unique(
        np.ravel_multi_index((cell_rows, cell_cols), missing_mask.shape), return_index=True
    )
    kept_cells = unique_cells[~blocked_mask[cell_rows, cell_cols][unique_cells]]
    copy_ids = run_copy_ids[cell_runs[kept_cells]]

    # Inverse-probability weights, corrected for the shortened copies and the dropped copies and cells.
    copy_correction = sources.size / max(separate_copies.size, 1)
    cell_correction = unique_cells.size / max(kept_cells.size, 1)
    copy_weights = runs.lengths[sources] / lengths / expected_copies[sources] * copy_correction
    weights = copy_weights[copy_ids] * cell_correction
    return CopiedCells(cell_rows[kept_cells], cell_cols[kept_cells], weights, copy_ids)


def _is_scattered(missing_mask: Array, missing_counts: Array, is_table: bool) -> bool:
    """Return whether missing cells are adjacent about as often as independent ones would be."""
    if is_table:
        chance_count = np.sum(missing_counts * (missing_counts - 1.0)) / len(missing_mask)
    else:
        chance_count = missing_counts.sum() ** 2.0 / missing_mask.size
    adjacent_count = np.count_nonzero(missing_mask[1:] & missing_mask[:-1])
    return bool(
        adjacent_count <= chance_count + _SCATTERED_MAX_EXCESS * (missing_counts.sum() - chance_count)
    )


def _find_runs(missing_mask: Array, is_scattered: bool) -> _Runs:
    """Return the runs of `missing_mask` in column-major order. If `is_scattered`, each cell is one run."""
    row_count = len(missing_mask)
    if is_scattered:
        cols, starts = np.divmod(np.flatnonzero(missing_mask.T), row_count)
        return _Runs(cols, starts, np.ones(cols.size, int))
    transitions = np.flatnonzero(np.diff(missing_mask.T, axis=1, prepend=False, append=False))
    cols, starts = np.divmod(transitions[::2], row_count + 1)
    return _Runs(cols, starts, transitions[1::2] - transitions[::2])


def _compute_column_rates(runs: _Runs, missing_counts: Array, max_counts: Array, copy_rate: float) -> Array:
    """Return the expected number of copies of a run in each column of a table."""
    target_counts = np.clip(copy_rate * missing_counts, _MIN_ENTRIES_PER_COLUMN, None).clip(max=max_counts)
    run_counts = np.bincount(runs.cols, minlength=missing_counts.size)
    rates = np.maximum(target_counts / missing_counts.clip(1), 1 / run_counts.clip(1))
    rates *= min(1, _MAX_TOTAL_EXCESS * copy_rate * missing_counts.sum() / (rates @ missing_counts))
    return rates


def _find_representative_runs(missing_mask: Array, runs: _Runs) -> Array:
    """Return for each run the first run with the same rows, among the columns that are missing together."""
    row_count, column_count = missing_mask.shape
    if column_count > _CORRELATION_MAX_COLUMNS:
        return np.arange(runs.cols.size)
    cluster_count, column_clusters = _cluster_columns(missing_mask)
    if cluster_count == column_count:
        return np.arange(runs.cols.size)
    extents = runs.starts * (row_count + 1) + runs.lengths
    clusters = column_clusters[runs.cols]
    order = np.lexsort((extents, clusters))
    is_first = np.r_[True, (np.diff(extents[order]) != 0) | (np.diff(clusters[order]) != 0)]
    representatives = np.empty_like(order)
    representatives[order] = order[is_first][is_first.cumsum() - 1]
    return representatives


def _cluster_columns(missing_mask: Array) -> tuple[int, Array]:
    """Return the number of clusters of columns with correlated masks, and the cluster of each column."""
    row_stride = 1 + len(missing_mask) // _CORRELATION_MAX_ROWS
    sample = missing_mask[::row_stride].astype(np.float32)
    sample -= sample.mean(axis=0)
    sample /= np.linalg.norm(sample, axis=0) + _DIVISOR_OFFSET
    threshold = _MIN_MASK_CORRELATION + _CORRELATION_Z_SCORE / len(sample) ** 0.5
    return connected_components(sample.T @ sample > threshold, directed=False)


def _sample_systematically(expected_counts: Array, rng: Generator) -> Array:
    """Draw indices with `expected_counts` by systematic sampling, which keeps each column near its target."""
    cumulative_counts = expected_counts.cumsum()
    return cumulative_counts.searchsorted(np.arange(rng.random(), cumulative_counts[-1]))


def _sample_columns(available_counts: Array, sample_size: int, rng: Generator) -> Array:
    """Draw columns with probabilities proportional to `available_counts`."""
    weights = available_counts + _DIVISOR_OFFSET
    return rng.choice(weights.size, sample_size, p=weights / np.sum(weights))


def _sample_starts(
    blocked_mask: Array, cols: Array, lengths: Array, is_scattered: bool, rng: Generator
) -> Array:
    """Draw the first row of each copy: that of the first valid attempt, or else of the first attempt.

    A scattered cell needs an available cell. A run needs available cells directly before and after it.
    """
    row_count = len(blocked_mask)
    shape = (_PLACEMENT_ATTEMPTS, cols.size)
    if is_scattered:
        attempts = rng.integers(row_count, size=shape)
        is_valid = ~blocked_mask[attempts, cols]
    else:
        attempts = 1 + (rng.random(shape) * np.maximum(row_count - lengths - 1, 0)).astype(int)
        next_rows = np.minimum(attempts + lengths, row_count - 1)
        is_valid = ~blocked_mask[attempts - 1, cols] & ~blocked_mask[next_rows, cols]
    return attempts[is_valid.argmax(axis=0), np.arange(cols.size)]


def _find_edge_starts(blocked_mask: Array, cols: Array, lengths: Array, is_leading: Array) -> Array:
    """Return the first row of each copy if it covers the first, or else the last, available cells.

    A run at either end of a column has data on one side only, and so must its copy.
    """
    available_starts = blocked_mask.argmin(axis=0)[cols]
    available_stops = len(blocked_mask) - blocked_mask[::-1].argmin(axis=0)[cols]
    return np.where(is_leading, available_starts, available_stops - lengths)


def _select_separate_runs(runs: _Runs, row_count: int, allow_adjacent: bool) -> Array:
    """Return the indices of the `runs` that do not merge with an earlier one into a longer run."""
    flat_starts = runs.cols * (row_count + 1) + runs.starts
    last_reserved = flat_starts + runs.lengths
    if allow_adjacent:
        last_reserved -= 1
    order = np.argsort(flat_starts, kind="stable")
    previously_reserved = np.r_[-1, np.maximum.accumulate(last_reserved[order])[:-1]]
    return order[flat_starts[order] > previously_reserved]


def _list_represented_runs(representatives: Array, sources: Array) -> tuple[Array, Array]:
    """Return each pair of an index into `sources` and a run whose representative is that source."""
    order = representatives.argsort(kind="stable")
    sorted_representatives = representatives[order]
    starts = sorted_representatives.searchsorted(sources, "left")
    stops = sorted_representatives.searchsorted(sources, "right")
    source_indices, positions = _concatenate_ranges(starts, stops - starts)
    return source_indices, order[positions]


def _concatenate_ranges(starts: Array, lengths: Array) -> tuple[Array, Array]:
    """Concatenate integer ranges. Return the index of the range of each element, and the elements."""
    range_indices = np.repeat(np.arange(starts.size), lengths)
    offsets = starts - lengths.cumsum() + lengths
    return range_indices, np.arange(range_indices.size) + offsets[range_indices]

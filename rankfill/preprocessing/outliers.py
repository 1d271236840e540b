"""Find sentinels and gross outliers from the distribution of each column, before any model is fitted.

Such a value is *isolated*: an empty interval separates it from the other values of its column. The *gap
ratio* is the length of that interval over the spread of those values. Statistics are those of the distinct
values, so that neither a frequent sentinel nor the zeros of a zero-inflated column affect them.
"""

from dataclasses import replace
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from kernels.data.observed import Observed, normalize_values
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import map_chunks

# All constants in this module are empirical.

# Conventional codes for a missing value: 99, 999.9, -9, -9999 and so on, and the limits of 16-bit integers.
_NINES = 10.0 ** np.arange(1, 16) - 1
_POSITIVE_CODES = np.r_[_NINES[1:], _NINES[1:5] + 0.9, _NINES[1:5] + 0.99, 32767, 65535]
_SENTINEL_CODES = np.r_[_POSITIVE_CODES, -_POSITIVE_CODES, -9, -32768]

# A matrix is treated as one column if it has more columns than this, and fewer entries in each on average.
_MAX_SHORT_COLUMNS = 2000
_MIN_MEAN_COLUMN_ENTRIES = 20
# The quartiles come from a sample with this many entries per column, and at least the given size.
_SAMPLES_PER_COLUMN = 64
_MIN_SAMPLE_SIZE = 20_000
# A column is examined if it has a value this many interquartile ranges beyond a quartile (6.7 standard
# deviations of a Gaussian), or too few distinct values for quartiles.
_FENCE_WIDTH = 4.5
_MIN_DISTINCT_VALUES = 6

# The minimum gap ratio of each `_Isolation` after the first.
_GAP_RATIOS = np.array([0.75, 4.0, 10.0, 1e6])
# A tail is heavy if it extends beyond this multiple of the distance from the median to the quartile.
_LIGHT_TAIL_LENGTH = 5.0
# In a short column, the gap ratios are raised until chance exceeds them in about this fraction of data sets.
_FALSE_POSITIVE_RATE = 1e-4
# A sentinel that is no conventional code makes up more than this fraction of its column's isolated entries.
_MIN_SENTINEL_FRACTION = 0.75
# More strongly isolated values than this in one column, and than the given fraction of it, can be a cluster.
_MAX_STRAY_COUNT = 3
_MAX_STRAY_FRACTION = 0.005


class OutlierWarning(UserWarning):
    """A repeated value appears to be an undeclared sentinel: a code for a missing value, such as -999.

    `complete` excludes such entries from the fit, and returns them unchanged. Replace them with NaN to have
    them filled.

    Examples
    --------
    >>> import warnings
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.outer(np.arange(1.0, 21.0), np.arange(1.0, 11.0))
    >>> data[:3, 0] = -999
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     result = rankfill.complete(data)
    >>> caught[0].category is rankfill.OutlierWarning
    True
    """


class _Isolation(IntEnum):
    """The degree of isolation of a value. Each degree states which values it suffices to exclude."""

    NONE = 0
    WEAK = 1  # A repeated conventional code.
    MODERATE = 2  # Any repeated value.
    STRONG = 3  # A rare value, unless its row has another isolated value.
    EXTREME = 4  # Any value.


class IsolatedEntries(NamedTuple):
    """The ascending offsets of the `entries` to exclude, and the count of each sentinel among them."""

    entries: Array
    sentinel_counts: dict[float, int]


class DistinctValues(NamedTuple):
    """The distinct pairs of a column and a value in ascending order, their counts, and the inverse map."""

    cols: Array
    values: Array
    counts: Array
    inverse_indices: Array


def count_distinct_values(cols: Array, values: Array) -> DistinctValues:
    """Return the distinct values of each column."""
    order = values.argsort()
    # NumPy has a radix sort for 16-bit integers.
    order = order[cols[order].astype(np.min_scalar_type(cols.max(initial=0))).argsort(kind="stable")]
    sorted_cols = cols[order]
    sorted_values = values[order]
    is_first = np.ones(order.size, bool)
    is_first[1:] = (sorted_cols[1:] != sorted_cols[:-1]) | (sorted_values[1:] != sorted_values[:-1])
    inverse_indices = np.empty(order.size, np.intp)
    inverse_indices[order] = is_first.cumsum() - 1
    counts = np.bincount(inverse_indices)
    return DistinctValues(sorted_cols[is_first], sorted_values[is_first], counts, inverse_indices)


def is_sentinel_code(values: Array) -> Array:
    """Return a mask of the `values` that, in float32, are conventional codes for a missing value."""
    with np.errstate(over="ignore"):
        return np.isin(values.astype(np.float32), _SENTINEL_CODES.astype(np.float32))


def get_float_values(observed: Observed, entries: Array | slice = slice(None)) -> Array:
    """Return the values at `entries` in the user's units, as float64 and without underflow from scaling."""
    if observed.original_values is None:
        return observed.values[entries].astype(float) * observed.scale
    return observed.get_original_values()[entries].astype(float)


def get_entry_indices(observed: Observed, entries: Array) -> Array:
    """Return the indices of the offsets `entries`, with shape (len(entries), ndim)."""
    rows = observed.indptr.searchsorted(entries, "right") - 1
    return np.column_stack([rows, *(index[entries] for index in observed.trailing_indices)])


def remove_entries(observed: Observed, entries: Array) -> Observed:
    """Return `observed` without `entries`, and with the scale of the remaining values."""
    if not entries.size:
        return observed
    kept_entries = np.delete(np.arange(observed.size), entries)
    values = get_float_values(observed, kept_entries).astype(observed.values.dtype)
    remaining = observed.select_entries(kept_entries)
    return normalize_values(replace(remaining, values=values, scale=1.0, labels=observed.labels))


def find_isolated_entries(observed: Observed) -> IsolatedEntries:
    """Return the entries of `observed` that are sentinels or gross outliers. An observed zero is neither."""
    # Differences of values near the limit of float64 overflow to inf, which compares correctly.
    with np.errstate(all="ignore"):
        entries, isolations = _grade_entries(observed)
    if not entries.size:
        return IsolatedEntries(entries, {})
    values = get_float_values(observed, entries)
    cols = observed.cols[entries]

    distinct_values, value_indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    min_isolations = np.where(is_sentinel_code(distinct_values), _Isolation.WEAK, _Isolation.MODERATE)
    is_evidence = isolations >= min_isolations[value_indices]
    # A repeated value that is one of several in an isolated cluster is no evidence.
    pairs = count_distinct_values(cols, values)
    is_dominant = pairs.counts[pairs.inverse_indices] > _MIN_SENTINEL_FRACTION * np.bincount(cols)[cols]
    evidence_counts = np.bincount(value_indices, is_evidence & (is_dominant | is_sentinel_code(values)))
    is_sentinel_value = evidence_counts > 1
    is_sentinel = is_sentinel_value[value_indices]

    # Isolated values that occur together in a row or in a cluster can be data. Their residuals decide.
    rows = observed.indptr.searchsorted(entries, "right") - 1
    is_alone = np.bincount(rows, ~is_sentinel)[rows] == 1
    if len(observed.shape) > 2:
        is_alone[:] = True
    is_strong = (isolations >= _Isolation.STRONG) & ~is_sentinel
    column_counts = observed.column_counts[cols]
    max_stray_counts = np.maximum(_MAX_STRAY_COUNT, _MAX_STRAY_FRACTION * column_counts)
    is_stray = is_strong & is_alone & (np.bincount(cols, is_strong)[cols] <= max_stray_counts)

    is_excluded = is_sentinel | is_stray | (isolations == _Isolation.EXTREME)
    if len(observed.shape) == 2:
        # Where short columns are pooled, a whole column in another unit is isolated.
        is_excluded &= is_sentinel | (np.bincount(cols, is_excluded)[cols] < column_counts)
    sentinels = zip(
        distinct_values[is_sentinel_value].tolist(), counts[is_sentinel_value].tolist(), strict=True
    )
    return IsolatedEntries(entries[is_excluded], dict(sentinels))


def _grade_entries(observed: Observed) -> tuple[Array, Array]:
    """Return the offsets of the isolated entries, and the `_Isolation` of each."""
    cols = observed.cols
    column_counts = observed.column_counts
    is_short = observed.size < _MIN_MEAN_COLUMN_ENTRIES * column_counts.size
    if len(observed.shape) > 2 or (is_short and column_counts.size > _MAX_SHORT_COLUMNS):
        cols = np.zeros_like(cols)
        column_counts = np.array([observed.size])
    column_count = column_counts.size
    values = observed.values
    scale = observed.scale
    if observed.original_values is not None:
        values = get_float_values(observed)
        scale = 1.0

    sample = _sample_entries(cols, column_counts)
    fences, needs_examination = _compute_fences(
        count_distinct_values(cols[sample], values[sample]), column_count
    )
    distant_entries = find_entries_outside(cols, values, fences)
    needs_examination[cols[distant_entries]] = True
    needs_examination[cols[sample[is_sentinel_code(values[sample].astype(float) * scale)]]] = True
    if not needs_examination.any():
        return np.zeros(0, np.intp), np.zeros(0, int)

    examined = np.union1d(sample[needs_examination[cols[sample]]], distant_entries)
    distinct = count_distinct_values(cols[examined], values[examined].astype(float))
    indptr = distinct.cols.searchsorted(np.arange(column_count + 1))
    # The cutoffs of the lower tail are those of the negated values.
    cutoffs = np.full((2, _GAP_RATIOS.size, column_count), np.inf)
    for col in np.flatnonzero(np.diff(indptr) > 1):
        column_values = distinct.values[indptr[col] : indptr[col + 1]]
        counts = distinct.counts[indptr[col] : indptr[col + 1]]
        cutoffs[0, :, col] = _find_tail_cutoffs(-column_values[::-1], counts[::-1], column_count)
        cutoffs[1, :, col] = _find_tail_cutoffs(column_values, counts, column_count)
        if column_values[0] < 0 <= column_values[1] and is_sentinel_code(column_values[:1] * scale)[0]:
            # The only negative value needs no gap.
            cutoffs[0, 0, col] = np.nextafter(-column_values[0], -np.inf)
    if np.isinf(cutoffs).all():
        return np.zeros(0, np.intp), np.zeros(0, int)

    entries = find_entries_outside(cols, values, cutoffs[:, 0] * [[-1], [1]])
    entries = entries[values[entries] != 0]
    lower_cutoffs, upper_cutoffs = cutoffs[:, :, cols[entries]]
    is_beyond = (-values[entries] > lower_cutoffs) | (values[entries] > upper_cutoffs)
    return entries, (is_beyond * np.arange(1, len(_Isolation))[:, None]).max(axis=0)


def find_entries_outside(cols: Array, values: Array, limits: Array) -> Array:
    """Return the offsets of the `values` outside the `limits`, of shape (2, n), of their columns."""

    def search_chunk(chunk: slice) -> Array:
        chunk_cols = cols[chunk].astype(np.intp)
        is_outside = (values[chunk] < limits[0].take(chunk_cols)) | (
            values[chunk] > limits[1].take(chunk_cols)
        )
        return chunk.start + np.flatnonzero(is_outside)

    return np.concatenate([np.zeros(0, np.intp), *map_chunks(search_chunk, values.size)])


def _sample_entries(cols: Array, column_counts: Array) -> Array:
    """Return the offsets of a fixed random sample, plus all entries of the columns that it could miss."""
    sample_size = max(_SAMPLES_PER_COLUMN * column_counts.size, _MIN_SAMPLE_SIZE)
    if cols.size <= 2 * sample_size:
        return np.arange(cols.size)
    sample_mask = np.zeros(cols.size, bool)
    is_rare = column_counts * sample_size < _MIN_MEAN_COLUMN_ENTRIES * cols.size
    if is_rare.any():
        sample_mask = is_rare[cols]
    sample_mask[np.random.default_rng(0).integers(cols.size, size=sample_size)] = True
    return np.flatnonzero(sample_mask)


def _compute_fences(distinct: DistinctValues, column_count: int) -> tuple[Array, Array]:
    """Return the fences of each column, with shape (2, n), and a mask of those with few distinct values."""
    indptr = distinct.cols.searchsorted(np.arange(column_count + 1))
    distinct_counts = np.diff(indptr)
    is_discrete = distinct_counts < _MIN_DISTINCT_VALUES
    offsets = np.where(is_discrete, 0, (distinct_counts + 1) // 4)
    quartiles = distinct.values.take([indptr[:-1] + offsets, indptr[1:] - 1 - offsets], mode="clip")
    margins = np.where(is_discrete, 0, _FENCE_WIDTH * (quartiles[1] - quartiles[0]))
    return quartiles + margins * [[-1], [1]], is_discrete


def _find_tail_cutoffs(values: Array, counts: Array, column_count: int) -> Array:
    """Return, for each of `_GAP_RATIOS`, the value above which the ascending distinct `values` are isolated.

    The cutoff is inf if there is no such gap.
    """
    median_index = (values.size - 1) // 2
    quartile_offset = (values.size - 1) // 4
    edges = values[median_index:-1]
    lower_spread = values[median_index] - values[quartile_offset]
    spreads = np.maximum(edges - values[median_index], lower_spread)
    spreads = np.where(spreads > 0, spreads, np.abs(edges))
    ratios = np.where(spreads > 0, np.diff(values[median_index:]) / spreads, 0)

    # Large gaps are common in a heavy tail, and in a small sample. Repeats of the mode do not enlarge one.
    quartile_spread = max(values[-1 - quartile_offset] - values[median_index], lower_spread)
    tail_factors = np.maximum(spreads / (_LIGHT_TAIL_LENGTH * quartile_spread), 1) ** 2
    sample_sizes = (counts.cumsum() - np.maximum.accumulate(counts))[median_index:-1]
    chance_ratios = (column_count / _FALSE_POSITIVE_RATE) ** (1 / np.maximum(0.7 * sample_sizes, 1))
    adjusted_ratios = ratios / np.maximum(tail_factors, chance_ratios / _GAP_RATIOS[1])
    # One of a few levels can be far from the others, unless it is also rare.
    is_rare = counts[::-1].cumsum()[::-1][median_index + 1 :] <= _MAX_STRAY_COUNT
    adjusted_ratios *= is_rare | (values.size >= _MIN_DISTINCT_VALUES)

    is_gap = np.array([ratios, adjusted_ratios, adjusted_ratios, ratios]) > _GAP_RATIOS[:, None]
    # The cutoff is the far end of the gap, since entries outside the sample can lie within it.
    first_isolated_values = values[median_index + 1 + is_gap.argmax(axis=1)]
    return np.where(is_gap.any(axis=1), np.nextafter(first_isolated_values, -np.inf), np.inf)

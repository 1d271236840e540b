"""A parallel, stable counting sort of sparse entries, and a check for row-major order."""

from typing import NamedTuple

import numpy as np

from kernels.runtime.array_types import Array
from kernels.runtime.parallel import parallel_kernel, partition_evenly

# The cost of sorting one entry, in multiply-adds, which determines the thread count. Empirical.
_SORT_COST_PER_ENTRY = 10

# Entries per comparison in `find_first_unsorted`: a chunk fits the cache and allows an early exit. Empirical.
_ORDER_CHECK_CHUNK_SIZE = 2**17


class SortedEntries(NamedTuple):
    """Entries sorted by key. Those with key ``k`` are at offsets ``indptr[k]:indptr[k + 1]``."""

    indptr: Array
    indices: Array
    values: Array


@parallel_kernel
def _count_keys(chunk_start: int, chunk_stop: int, chunk_bounds: Array, keys: Array, counts: Array) -> None:
    """Add the histogram of each chunk of `keys` to its row of `counts`."""
    for chunk in range(chunk_start, chunk_stop):
        chunk_counts = counts[chunk]
        for key in keys[chunk_bounds[chunk] : chunk_bounds[chunk + 1]]:
            chunk_counts[np.uint32(key)] += 1


@parallel_kernel
def _scatter_entries(
    chunk_start: int,
    chunk_stop: int,
    chunk_bounds: Array,
    write_offsets: Array,
    keys: Array,
    arrays: tuple[Array, Array, Array, Array],
) -> None:
    """Copy each entry to the offset ``write_offsets[chunk, key]``, and increment that offset."""
    indices, values, sorted_indices, sorted_values = arrays
    for chunk in range(chunk_start, chunk_stop):
        chunk_offsets = write_offsets[chunk]
        # Unsigned indices omit Numba's negative-index check.
        for entry in range(np.uint64(chunk_bounds[chunk]), np.uint64(chunk_bounds[chunk + 1])):
            key = np.uint32(keys[entry])
            offset = np.uint64(chunk_offsets[key])
            sorted_indices[offset] = indices[entry]
            sorted_values[offset] = values[entry]
            chunk_offsets[key] += 1


def sort_by_key(keys: Array, key_count: int, indices: Array, values: Array) -> SortedEntries:
    """Sort `indices` and `values` stably by `keys`, which are in ``range(key_count)``."""
    # Each chunk needs a histogram of `key_count` bins, so only the entries beyond that justify threads.
    chunk_bounds = partition_evenly(keys.size, _SORT_COST_PER_ENTRY * max(keys.size - key_count, 0))
    block_bounds = np.arange(chunk_bounds.size)
    counts = np.zeros((chunk_bounds.size - 1, key_count), np.int64)
    _count_keys(block_bounds, chunk_bounds, keys, counts)

    indptr = np.zeros(key_count + 1, np.int64)
    np.cumsum(counts.sum(axis=0), out=indptr[1:])
    write_offsets = indptr[:-1] + counts.cumsum(axis=0) - counts
    sorted_indices = np.empty_like(indices)
    sorted_values = np.empty_like(values)
    arrays = (indices, values, sorted_indices, sorted_values)
    _scatter_entries(block_bounds, chunk_bounds, write_offsets, keys, arrays)
    return SortedEntries(indptr, sorted_indices, sorted_values)


def expand_indptr(indptr: Array) -> Array:
    """Return the int32 row index of each entry of a CSR matrix."""
    return np.repeat(np.arange(indptr.size - 1, dtype=np.int32), np.diff(indptr))


def find_first_unsorted(indices: tuple[Array, ...]) -> int | None:
    """Return the first entry that is not strictly after its predecessor in row-major order, or None."""
    entry_count = indices[0].size
    for start in range(1, entry_count, _ORDER_CHECK_CHUNK_SIZE):
        stop = min(start + _ORDER_CHECK_CHUNK_SIZE, entry_count)
        current = slice(start, stop)
        previous = slice(start - 1, stop - 1)
        # A lexicographic comparison, from the last axis to the first.
        is_sorted = indices[-1][current] > indices[-1][previous]
        for index in reversed(indices[:-1]):
            is_sorted = (index[current] > index[previous]) | ((index[current] == index[previous]) & is_sorted)
        if not is_sorted.all():
            return start + int(is_sorted.argmin())
    return None

"""Extraction of sorted CSR arrays from dense, sparse and coordinate (COO) input."""

from typing import Any

import numpy as np
from scipy.sparse import dia_array

from kernels.data.labels import Labels
from kernels.data.observed import Observed
from kernels.data.sorting import expand_indptr, find_first_unsorted, sort_by_key
from kernels.data.validation import check_indices, check_mask
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import map_chunks

# Counting sort allocates several arrays as long as an axis. Beyond this length per entry, lexsort is used.
# Empirical.
_MAX_COUNTING_SORT_LENGTH_PER_ENTRY = 16


def extract_sparse_entries(matrix: Any) -> tuple[Array, tuple[Array, ...]]:
    """Return the values and indices of the stored entries of a SciPy sparse array, zeros included."""
    if matrix.format == "dia":
        # Its tocoo() drops stored zeros, so convert an array of 1-based offsets into the data instead.
        offsets = np.arange(1, matrix.data.size + 1).reshape(matrix.data.shape)
        coo = dia_array((offsets, matrix.offsets), shape=matrix.shape).tocoo()
        return matrix.data.ravel()[coo.data - 1], coo.coords
    coo = matrix.tocoo(copy=False)
    return coo.data, coo.coords


def extract_dense_entries(array: Array, known: Any, labels: Labels | None) -> Observed:
    """Return an unscaled copy of the entries where `known` is true, by default those that are not NaN."""
    observed_mask = ~np.isnan(array) if known is None else check_mask("known", known, array.shape)
    row_count = len(array)
    row_masks = observed_mask.reshape(row_count, -1)
    row_size = row_masks.shape[1]

    def count_chunk(rows: slice) -> Array:
        return np.count_nonzero(row_masks[rows], axis=1)

    indptr = np.zeros(row_count + 1, np.int64)
    np.cumsum(np.concatenate(map_chunks(count_chunk, row_count, width=row_size)), out=indptr[1:])
    values = np.empty(indptr[-1], _select_dtype(array))
    trailing_indices = tuple(np.empty(values.size, np.int32) for _ in array.shape[1:])

    def gather_chunk(rows: slice) -> None:
        flat_indices = np.flatnonzero(row_masks[rows])
        entries = slice(indptr[rows.start], indptr[rows.stop])
        values[entries] = array[rows].take(flat_indices)
        # Unravel the flat indices, from the last axis to the second.
        for index, length in zip(reversed(trailing_indices), reversed(array.shape[1:]), strict=True):
            quotients = flat_indices // length
            index[entries] = flat_indices - quotients * length
            flat_indices = quotients

    map_chunks(gather_chunk, row_count, width=row_size)
    return Observed.from_csr(
        shape=array.shape, indptr=indptr, trailing_indices=trailing_indices, values=values, labels=labels
    )


def extract_coo_entries(values: Array, at: Any, shape: tuple[int, ...], labels: Labels | None) -> Observed:
    """Return an unscaled, sorted copy of the `values` at the indices `at`, which must be distinct."""
    indices = check_indices(at, shape)
    if values.ndim != 1 or any(index.shape != values.shape for index in indices):
        index_shapes = ", ".join(str(index.shape) for index in indices)
        raise ValueError(
            "data and the index arrays in at must be 1-D and of equal length, "
            f"got shapes {values.shape} and {index_shapes}."
        )
    duplicate_entry = None
    if find_first_unsorted(indices) is None:
        indptr = _compute_indptr(indices[0].astype(np.int32, copy=False), shape[0])
        trailing_indices = tuple(index.astype(np.int32) for index in indices[1:])
        values = values.astype(_select_dtype(values))
    else:
        indices = tuple(np.require(index, np.int32, ["C", "W"]) for index in indices)
        values = np.require(values, _select_dtype(values), ["C", "W"])
        if len(shape) == 2 and max(shape) <= _MAX_COUNTING_SORT_LENGTH_PER_ENTRY * values.size:
            # A radix sort: by column, and then stably by row.
            column_indptr, rows, values = sort_by_key(indices[1], shape[1], indices[0], values)
            indptr, cols, values = sort_by_key(rows, shape[0], expand_indptr(column_indptr), values)
            indices = (expand_indptr(indptr), cols)
        else:
            order = np.lexsort(indices[::-1])
            indices = tuple(index[order] for index in indices)
            values = values[order]
            indptr = _compute_indptr(indices[0], shape[0])
        trailing_indices = indices[1:]
        duplicate_entry = find_first_unsorted(indices)

    observed = Observed.from_csr(
        shape=shape, indptr=indptr, trailing_indices=trailing_indices, values=values, labels=labels
    )
    if duplicate_entry is not None:
        raise ValueError(f"data has duplicate entries at {observed.describe_entry(duplicate_entry)}.")
    return observed


def _compute_indptr(sorted_rows: Array, row_count: int) -> Array:
    """Return the CSR row offsets for ascending int32 row indices."""
    return sorted_rows.searchsorted(np.arange(row_count + 1, dtype=np.int32))


def _select_dtype(values: Array) -> type[np.inexact[Any]]:
    """Return the dtype in which `Observed` stores `values`."""
    if values.dtype == np.float32:
        return np.float32
    if values.dtype.kind == "c":
        return np.complex128
    return np.float64

"""Conversion of symmetric input, which may contain either triangle or both."""

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from kernels.data.conversion import ObservedLike, observe, observe_real
from kernels.data.observed import Observed
from kernels.runtime.array_types import Array

# The scaled entries a = (i, j) and b = (j, i) count as equal if |a - b| <= factor * eps * (|a| + offset).
# The offset provides an absolute tolerance near zero. Both are empirical.
_SYMMETRY_TOLERANCE_FACTOR = 1000
_SYMMETRY_TOLERANCE_OFFSET = 1e-3

# The maximum number of variable names in a message. Chosen for readability.
_MAX_LISTED_VARIABLES = 12


def observe_symmetric(data: ObservedLike) -> Observed:
    """Observe a square matrix, and add the entry (j, i) wherever only (i, j) is observed.

    Where both are observed, they must be equal up to rounding error.
    """
    observed = _align_labels(observe_real(data, ndim=2))
    if observed.shape[0] != observed.shape[1]:
        raise ValueError(f"A symmetric matrix must be square, got shape {observed.shape}.")

    # In the union of the pattern and its transpose, the real part is the 1-based offset of the entry (i, j)
    # in `observed`, and the imaginary part that of (j, i). Zero means that it is not observed.
    offsets = csr_array((np.arange(1.0, observed.size + 1), observed.cols, observed.indptr), observed.shape)
    union = offsets + 1j * offsets.T
    entries = union.data.real.astype(np.int64) - 1
    transposed_entries = union.data.imag.astype(np.int64) - 1
    entries = np.where(entries < 0, transposed_entries, entries)
    transposed_entries = np.where(transposed_entries < 0, entries, transposed_entries)

    values = observed.values[entries]
    tolerances = _SYMMETRY_TOLERANCE_FACTOR * np.finfo(values.dtype).eps
    tolerances = tolerances * (np.abs(values) + _SYMMETRY_TOLERANCE_OFFSET)
    asymmetric_mask = np.abs(values - observed.values[transposed_entries]) > tolerances
    if asymmetric_mask.any():
        offset = asymmetric_mask.argmax()
        raise ValueError(_describe_asymmetry(observed, entries[offset], transposed_entries[offset]))

    return Observed.from_csr(
        shape=observed.shape,
        indptr=union.indptr.astype(np.int64),
        trailing_indices=(union.indices.astype(np.int32, copy=False),),
        values=values,
        scale=observed.scale,
        labels=observed.labels,
        original_values=None if observed.original_values is None else observed.original_values[entries],
    )


def _describe_asymmetry(observed: Observed, entry: int, transposed_entry: int) -> str:
    """Return the error message for two entries that should be equal."""
    values = observed.get_original_values()
    return (
        f"data must be symmetric, got {values[entry]} at {observed.describe_entry(entry)} and "
        f"{values[transposed_entry]} at {observed.describe_entry(transposed_entry)}. "
        "Mark missing entries with NaN."
    )


def _align_labels(observed: Observed) -> Observed:
    """Reorder labeled columns to match the rows. A long table gets the union of its ids on both axes."""
    labels = observed.labels
    if labels is None or labels.rows.equals(labels.cols):
        return observed
    if not labels.has_ids and not labels.rows.isin(labels.cols).any():
        return observed  # The axes have no label in common, so they are matched by index.

    names = labels.rows.union(labels.cols) if labels.has_ids else labels.rows
    new_column_indices = names.get_indexer(labels.cols)
    unmatched_mask = new_column_indices < 0
    if unmatched_mask.any():
        unmatched_name = labels.cols[unmatched_mask].tolist()[0]
        raise ValueError(f"The column {unmatched_name!r} has no row with the same label.")
    rows, cols = observed.indices
    indices = (names.get_indexer(labels.rows)[rows], new_column_indices[cols])
    aligned = observe(observed.get_original_values(), at=indices, shape=(len(names), len(names)))
    return replace(aligned, labels=replace(labels, rows=names, cols=names))


def describe_variables(observed: Observed, indices: Array) -> tuple[list[object], str]:
    """Return the labels (or else the indices) of the rows at `indices`, and a summary for a message."""
    names = observed.labels.rows[indices].tolist() if observed.labels else indices.tolist()
    summary = ", ".join(map(repr, names[:_MAX_LISTED_VARIABLES]))
    if len(names) > _MAX_LISTED_VARIABLES:
        summary += f" and {len(names) - _MAX_LISTED_VARIABLES} more"
    return names, summary

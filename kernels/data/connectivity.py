"""Connected components of the observed pattern Ω, and the entries that it does not determine.

Rows and columns are the vertices of a bipartite graph, and observed entries are its edges. An entry whose row
and column are in different components can take any value without changing the fit. A tensor has one such
graph for each axis after the first, so several functions take a list of `Components` in axis order.
"""

from dataclasses import dataclass
from math import prod

import numpy as np

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.jit import jitable, kernel


@dataclass(frozen=True, eq=False)
class Components:
    """The component index of each row and column (-1 if it has no entry), and the number of components."""

    rows: Array
    cols: Array
    count: int


@jitable
def _find_root(parents: Array, vertex: int | np.int64) -> int | np.int64:
    """Return the root of `vertex` in a union-find forest, with path halving."""
    while parents[vertex] != vertex:
        parents[vertex] = parents[parents[vertex]]
        vertex = parents[vertex]
    return vertex


@kernel
def _union_columns(indptr: Array, cols: Array, parents: Array) -> None:
    """Merge the sets of columns that have an entry in a common row, and set `parents` to their roots.

    Unlike ``scipy.sparse.csgraph``, this stops as soon as one set remains.
    """
    set_count = parents.size
    for i in range(indptr.size - 1):
        for entry in range(indptr[i] + 1, indptr[i + 1]):
            previous_root = _find_root(parents, np.int64(cols[entry - 1]))
            root = _find_root(parents, np.int64(cols[entry]))
            parents[max(previous_root, root)] = min(previous_root, root)
            if previous_root != root:
                set_count -= 1
        if set_count == 1:
            break
    # No parent has a larger index than its child, so one ascending pass compresses every path.
    for j in range(parents.size):
        parents[j] = parents[parents[j]]


def find_components(observed: Observed, axis: int = 1) -> Components:
    """Find the connected components of Ω, with the indices of `axis` as the columns."""
    cols = observed.trailing_indices[axis - 1]
    column_roots = np.arange(observed.shape[axis])
    _union_columns(observed.indptr, cols, column_roots)

    nonempty_rows = np.diff(observed.indptr) > 0
    row_roots = column_roots[cols[observed.indptr[:-1][nonempty_rows]]]
    root_mask = np.zeros(column_roots.size, bool)
    root_mask[row_roots] = True
    component_by_root = np.where(root_mask, root_mask.cumsum() - 1, -1)

    row_components = np.full(observed.shape[0], -1)
    row_components[nonempty_rows] = component_by_root[row_roots]
    return Components(row_components, component_by_root[column_roots], int(root_mask.sum()))


def find_empty_slices(components: list[Components]) -> list[Array]:
    """Return, for each axis, the mask of the indices that have no observed entry."""
    empty_rows = components[0].rows < 0
    return [empty_rows] + [axis_components.cols < 0 for axis_components in components]


def fill_empty_slices(array: Array, empty_mask: Array, axis: int = 0) -> Array:
    """Return a copy of `array` in which the masked slices along `axis` are the mean of the other slices."""
    filled = array.copy()
    slices = np.moveaxis(filled, axis, 0)
    slices[empty_mask] = slices[~empty_mask].mean(axis=0)
    return filled


def count_undetermined(components: list[Components]) -> int:
    """Count the entries whose indices are not all in one component."""
    empty_masks = find_empty_slices(components)
    is_connected = all(axis_components.count == 1 for axis_components in components)
    if is_connected and not any(mask.any() for mask in empty_masks):
        return 0
    # The count for each row. Dtype object gives Python integers, since a tensor can overflow int64.
    determined_counts: Array = (~empty_masks[0]).astype(object)
    for axis_components in components:
        component_sizes = np.bincount(axis_components.cols + 1)
        determined_counts = determined_counts * component_sizes[axis_components.rows + 1]
    return prod(mask.size for mask in empty_masks) - int(determined_counts.sum())


def describe_pattern(components: list[Components]) -> str:
    """Describe the empty slices and the disconnected components of the pattern, for a message."""
    is_matrix = len(components) == 1
    descriptions = []
    for axis, empty_mask in enumerate(find_empty_slices(components)):
        empty_count = np.count_nonzero(empty_mask)
        if empty_count == 0:
            continue
        plural_suffix = "s" if empty_count > 1 else ""
        if is_matrix:
            axis_name = ("row", "column")[axis]
            descriptions.append(f"{empty_count} empty {axis_name}{plural_suffix}")
        else:
            descriptions.append(f"{empty_count} empty slice{plural_suffix} along axis {axis}")
    component_count = max(axis_components.count for axis_components in components)
    if component_count > 1:
        vertex_names = "rows and columns" if is_matrix else "slices"
        descriptions.append(f"{component_count} groups of {vertex_names} that no entry connects")
    return " and ".join(descriptions)

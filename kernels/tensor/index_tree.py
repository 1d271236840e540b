"""Prefix trees over the indices of a tensor's observed entries.

Entries with the same leading (or trailing) indices have the same partial product of the model, so it is
computed once for each node. A level has one node for every combination of the indices so far, as long as
there are no more combinations than entries. Deeper levels have one node for each entry.
"""

from dataclasses import dataclass
from functools import cached_property
from math import prod

import numpy as np
from scipy.sparse import csc_array

from kernels.data.observed import Observed
from kernels.data.sorting import sort_by_key
from kernels.runtime.array_types import Array


@dataclass(frozen=True, eq=False)
class TreeLevel:
    """The nodes that one axis adds to an index tree.

    Node k extends node ``parent[k]``, one of the `parent_count` nodes of the previous level, by ``index[k]``,
    which is below `axis_length`.
    """

    parent: Array
    index: Array
    parent_count: int
    axis_length: int

    @cached_property
    def nodes_by_index(self) -> tuple[Array, Array]:
        """The offset of each index's nodes, and the nodes sorted by index."""
        nodes = np.arange(self.index.size, dtype=np.int32)
        return sort_by_key(self.index, self.axis_length, nodes, nodes)[:2]

    @cached_property
    def parent_sum_matrix(self) -> csc_array:
        """The matrix that sums the rows of the nodes with the same parent."""
        return _build_summation_matrix(self.parent, self.parent_count)

    @cached_property
    def index_sum_matrix(self) -> csc_array:
        """The matrix that sums the rows of the nodes with the same index."""
        return _build_summation_matrix(self.index, self.axis_length)


def _build_summation_matrix(target_rows: Array, row_count: int) -> csc_array:
    """Return the matrix whose column k has a single 1, in row ``target_rows[k]``."""
    column_count = target_rows.size
    indptr = np.arange(column_count + 1)
    return csc_array((np.ones(column_count), target_rows, indptr), (row_count, column_count))


def build_index_tree(
    indices: tuple[Array, ...], shape: tuple[int, ...], entry_count: int, *, backward: bool = False
) -> tuple[list[TreeLevel], list[Array]]:
    """Return the levels of the tree, and the node of each entry at every depth, root included.

    The tree starts at the first axis, or at the last if `backward` is True. If the entries are in row-major
    order, so are the nodes of each level.
    """
    axes = list(zip(indices, shape, strict=True))
    if backward:
        axes.reverse()
    levels = []
    entry_nodes = [np.zeros(entry_count, np.int32)]
    parent_count = 1
    for index, axis_length in axes:
        index = np.require(index, np.int32, ["C", "W"])
        if parent_count * axis_length <= entry_count:
            level = _build_full_tree_level(parent_count, axis_length, backward)
            if parent_count == 1:
                nodes = index
            elif backward:
                nodes = index * parent_count + entry_nodes[-1]
            else:
                nodes = entry_nodes[-1] * axis_length + index
        else:
            level = TreeLevel(entry_nodes[-1], index, parent_count, axis_length)
            nodes = np.arange(entry_count, dtype=np.int32)
        levels.append(level)
        entry_nodes.append(nodes)
        parent_count = level.index.size
    return levels, entry_nodes


def _build_full_tree_level(parent_count: int, axis_length: int, backward: bool) -> TreeLevel:
    """Return the level with one node for each pair of a parent and an index, in row-major order."""
    nodes = np.arange(parent_count * axis_length, dtype=np.int32)
    if backward:
        index, parent = np.divmod(nodes, parent_count)
    else:
        parent, index = np.divmod(nodes, axis_length)
    return TreeLevel(parent, index, parent_count, axis_length)


class Matricization:
    """A tensor's entries viewed as the entries of a sparse matrix.

    Attributes
    ----------
    bond : int
        Number of leading axes that form the rows. It minimizes the total node count of the two trees.
    left_levels, right_levels : list of TreeLevel
        The tree of the leading axes, and the backward tree of the other axes.
    rows, cols : ndarray
        The leaf of each entry in the left and in the right tree.
    """

    def __init__(self, indices: tuple[Array, ...], shape: tuple[int, ...]) -> None:
        entry_count = indices[0].size
        left_node_counts = _count_tree_nodes(shape, entry_count)
        right_node_counts = _count_tree_nodes(shape[::-1], entry_count)[::-1]
        self.bond = int(np.argmin(left_node_counts + right_node_counts)) + 1
        self.left_levels, left_nodes = build_index_tree(indices[: self.bond], shape[: self.bond], entry_count)
        self.right_levels, right_nodes = build_index_tree(
            indices[self.bond :], shape[self.bond :], entry_count, backward=True
        )
        self.rows = left_nodes[-1]
        self.cols = right_nodes[-1]

    def to_matrix(self, observed: Observed) -> Observed:
        """Return `observed`, whose indices were passed to the constructor, as the sparse matrix."""
        row_count = self.left_levels[-1].index.size
        column_count = self.right_levels[-1].index.size
        indptr = self.rows.searchsorted(np.arange(row_count + 1, dtype=np.int32))
        return Observed.from_csr(
            shape=(row_count, column_count),
            indptr=indptr,
            trailing_indices=(self.cols,),
            values=observed.values,
        )


def _count_tree_nodes(shape: tuple[int, ...], entry_count: int) -> Array:
    """Return the node counts of the trees over the first 1, 2, ..., ``len(shape) - 1`` axes."""
    level_sizes = np.minimum(np.cumprod(np.array(shape, float)), entry_count)
    return level_sizes.cumsum()[:-1]


def find_balanced_bond(shape: tuple[int, ...]) -> int:
    """Return the number of leading axes that makes a tensor's unfolding most nearly square."""
    return min(range(1, len(shape)), key=lambda bond: prod(shape[:bond]) + prod(shape[bond:]))

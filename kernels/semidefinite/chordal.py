"""Chordal patterns: the elimination order, the chordality test, and the maximal cliques.

A pattern is chordal if its vertices have an order in which the later neighbors of each vertex form a clique.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from kernels.data.observed import Observed
from kernels.data.sorting import expand_indptr, sort_by_key
from kernels.runtime.array_types import Array
from kernels.runtime.jit import kernel


@kernel
def _run_maximum_cardinality_search(indptr: Array, cols: Array, order: Array) -> None:
    """Fill `order` from its end by maximum cardinality search (Tarjan and Yannakakis, 1984).

    There is one stack, a linked list, for each count of ordered neighbors. A vertex is pushed whenever its
    count increases, and its stale items in the other stacks are skipped.
    """
    vertex_count = order.size
    neighbor_counts = np.zeros(vertex_count, np.int32)  # -1 marks a vertex that is already in `order`.
    stack_tops = np.full(vertex_count + 1, -1, np.int64)
    capacity = vertex_count + cols.size // 2
    item_vertices = np.empty(capacity, np.int32)
    next_items = np.empty(capacity, np.int64)
    for vertex in range(vertex_count):
        item_vertices[vertex] = vertex
        next_items[vertex] = vertex - 1
    stack_tops[0] = vertex_count - 1
    item_count = vertex_count
    max_count = 0
    remaining_count = vertex_count
    while remaining_count > 0:
        item = stack_tops[max_count]
        if item < 0:
            max_count -= 1
            continue
        vertex = item_vertices[item]
        stack_tops[max_count] = next_items[item]
        if neighbor_counts[vertex] != max_count:
            continue
        remaining_count -= 1
        order[remaining_count] = vertex
        neighbor_counts[vertex] = -1
        for entry in range(indptr[vertex], indptr[vertex + 1]):
            neighbor = cols[entry]
            if neighbor_counts[neighbor] >= 0:
                neighbor_counts[neighbor] += 1
                item_vertices[item_count] = neighbor
                next_items[item_count] = stack_tops[neighbor_counts[neighbor]]
                stack_tops[neighbor_counts[neighbor]] = item_count
                item_count += 1
        max_count += 1


@kernel
def _find_nonchordal_vertex(indptr: Array, cols: Array) -> int:
    """Return a vertex with two later neighbors that are not adjacent, or -1 if there is none."""
    for vertex in range(indptr.size - 1):
        if indptr[vertex + 1] - indptr[vertex] > 2:
            parent = cols[indptr[vertex] + 1]
            parent_entry = indptr[parent]
            parent_stop = indptr[parent + 1]
            for entry in range(indptr[vertex] + 2, indptr[vertex + 1]):
                while parent_entry < parent_stop and cols[parent_entry] < cols[entry]:
                    parent_entry += 1
                if parent_entry == parent_stop or cols[parent_entry] != cols[entry]:
                    return vertex
    return -1


@kernel
def gather_block(indptr: Array, cols: Array, values: Array, members: Array, block: Array) -> None:
    """Copy the submatrix of the clique `members`, in ascending order, to the top left of `block`."""
    for i in range(members.size):
        entry = indptr[members[i]]
        for j in range(i, members.size):
            while cols[entry] != members[j]:
                entry += 1
            value = values[entry]
            block[i, j] = value
            block[j, i] = value


@dataclass(frozen=True, eq=False)
class OrderedPattern:
    """The upper triangle of a symmetric matrix permuted by `order`, in CSR format with a full diagonal."""

    order: Array
    indptr: Array
    cols: Array
    values: Array

    @cached_property
    def is_chordal(self) -> bool:
        """Whether `order` is a perfect elimination order."""
        return _find_nonchordal_vertex(self.indptr, self.cols) < 0

    @cached_property
    def supernode_bounds(self) -> Array:
        """The bounds of the supernodes: ranges of vertices in which each row is the tail of the previous one.

        The first row of a supernode is its clique, which begins with the supernode's own vertices.
        """
        row_lengths = np.diff(self.indptr)
        next_vertices = np.arange(1, self.order.size)
        parents = self.cols[self.indptr[:-2] + 1]
        is_nested = (row_lengths[:-1] == row_lengths[1:] + 1) & (parents == next_vertices)
        return np.r_[0, next_vertices[~is_nested], self.order.size]

    def get_clique(self, supernode: int) -> tuple[Array, Array]:
        """Return the vertices of the clique of `supernode`, and their submatrix."""
        vertex = self.supernode_bounds[supernode]
        members = self.cols[self.indptr[vertex] : self.indptr[vertex + 1]]
        block = np.empty((members.size, members.size))
        gather_block(self.indptr, self.cols, self.values, members, block)
        return members, block


def compute_elimination_order(observed: Observed, values: Array) -> OrderedPattern:
    """Order a symmetric pattern with a full diagonal. The order is perfect if the pattern is chordal."""
    vertex_count = observed.shape[0]
    order = np.empty(vertex_count, np.int32)
    _run_maximum_cardinality_search(observed.indptr, observed.cols, order)
    inverse_order = np.empty(vertex_count, np.int32)
    inverse_order[order] = np.arange(vertex_count, dtype=np.int32)
    rows = np.repeat(inverse_order, np.diff(observed.indptr))
    cols = inverse_order[observed.cols]
    is_upper = rows <= cols
    # Two stable sorts, by column and then by row, leave the columns of each row in ascending order.
    column_indptr, rows, values = sort_by_key(cols[is_upper], vertex_count, rows[is_upper], values[is_upper])
    indptr, cols, values = sort_by_key(rows, vertex_count, expand_indptr(column_indptr), values)
    return OrderedPattern(order, indptr, cols, values)

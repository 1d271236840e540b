"""Tensor-train contraction along an index tree: interface vectors, and backpropagation through them.

A core has the shape (left rank, axis length, right rank). The interface vector of a node is the product of
the core slices on the path to it. A table has one such row for each node of a level, padded with zeros to a
multiple of the SIMD width. To contract from the last axis, apply the same functions to `reverse_cores`.
"""

from collections.abc import Sequence

import numpy as np

from kernels.runtime.array_types import Array
from kernels.runtime.parallel import parallel_kernel, partition_by_cost, partition_evenly
from kernels.runtime.simd import (
    QUAD_VECTOR,
    add_outer,
    fma,
    load,
    load_scalar,
    make_tile,
    pad_columns,
    splat,
    store,
)
from kernels.tensor.index_tree import TreeLevel

INTERFACE_LANES = len(QUAD_VECTOR)
# Number of nodes whose rows stay in the cache while all tiles of a slice are accumulated. Empirical.
_OUTER_PRODUCT_CHUNK_SIZE = 64


def reverse_cores(cores: Sequence[Array]) -> list[Array]:
    """Return the cores of the tensor with its axes reversed."""
    return [core.T for core in cores[::-1]]


@parallel_kernel
def _extend_nodes(
    node_start: int, node_stop: int, parent: Array, index: Array, table: Array, slices: Array, out: Array
) -> None:
    """Set ``out[node]`` to ``table[parent[node]] @ slices[index[node]]``, two SIMD vectors at a time."""
    _, left_rank, width = slices.shape
    table_width = table.shape[1]
    for node in range(node_start, node_stop):
        row_offset = load_scalar(parent, node) * table_width
        slice_offset = load_scalar(index, node) * left_rank * width
        for j in range(0, width - INTERFACE_LANES, 2 * INTERFACE_LANES):
            low_sum = splat(0, out, QUAD_VECTOR)
            high_sum = low_sum
            for i in range(left_rank):
                coefficient = load_scalar(table, row_offset + i)
                offset = slice_offset + i * width + j
                low_sum = fma(coefficient, load(slices, offset, QUAD_VECTOR), low_sum)
                high_sum = fma(coefficient, load(slices, offset + INTERFACE_LANES, QUAD_VECTOR), high_sum)
            store(out, node * width + j, low_sum)
            store(out, node * width + j + INTERFACE_LANES, high_sum)
        if width % (2 * INTERFACE_LANES):  # One vector remains at the end of the row.
            tail_sum = splat(0, out, QUAD_VECTOR)
            for i in range(left_rank):
                coefficient = load_scalar(table, row_offset + i)
                offset = slice_offset + (i + 1) * width - INTERFACE_LANES
                tail_sum = fma(coefficient, load(slices, offset, QUAD_VECTOR), tail_sum)
            store(out, (node + 1) * width - INTERFACE_LANES, tail_sum)


def extend_interfaces(table: Array, core: Array, parent: Array, index: Array) -> Array:
    """Return the table whose row k is ``table[parent[k]] @ core[:, index[k]]``."""
    left_rank, axis_length, right_rank = core.shape
    padded_rows = pad_columns(core.transpose(1, 0, 2).reshape(-1, right_rank), INTERFACE_LANES)
    slices = padded_rows.reshape(axis_length, left_rank, -1)
    extended = np.empty((index.size, slices.shape[2]))
    _extend_nodes(
        partition_evenly(index.size, extended.size * left_rank), parent, index, table, slices, extended
    )
    return extended


def make_root_interface() -> Array:
    """Return the table of the root of a tree, which is the padded 1 x 1 identity."""
    return np.eye(1, INTERFACE_LANES)


def compute_interfaces(cores: Sequence[Array], levels: Sequence[TreeLevel]) -> list[Array]:
    """Return the table at each depth, root first."""
    tables = [make_root_interface()]
    for core, level in zip(cores, levels, strict=False):
        tables.append(extend_interfaces(tables[-1], core, level.parent, level.index))
    return tables


@parallel_kernel
def _sum_outer_products_kernel(
    index_start: int,
    index_stop: int,
    indptr: Array,
    nodes: Array,
    parent: Array,
    left: Array,
    right: Array,
    out: Array,
) -> None:
    """Add ``outer(left[parent[node]], right[node])`` to ``out[index]`` for each node of each index."""
    _, height, width = out.shape
    for index in range(index_start, index_stop):
        for chunk_start in range(indptr[index], indptr[index + 1], _OUTER_PRODUCT_CHUNK_SIZE):
            for i in range(0, height, INTERFACE_LANES):
                for j in range(0, width, INTERFACE_LANES):
                    tile = make_tile(splat(0, out, QUAD_VECTOR), QUAD_VECTOR)
                    chunk_stop = min(chunk_start + _OUTER_PRODUCT_CHUNK_SIZE, indptr[index + 1])
                    for k in range(chunk_start, chunk_stop):
                        node = load_scalar(nodes, k)
                        left_offset = load_scalar(parent, node) * height + i
                        tile = add_outer(tile, left, left_offset, load(right, node * width + j, QUAD_VECTOR))
                    for row in range(INTERFACE_LANES):
                        offset = (index * height + i + row) * width + j
                        store(out, offset, load(out, offset, QUAD_VECTOR) + tile[row])


def sum_outer_products(level: TreeLevel, left: Array, right: Array) -> Array:
    """Return the sum of ``outer(left[parent], right[node])`` over each index's nodes, shaped as a core."""
    indptr, nodes = level.nodes_by_index
    sums = np.zeros((level.axis_length, left.shape[1], right.shape[1]))
    block_bounds = partition_by_cost(indptr, right.size * left.shape[1])
    _sum_outer_products_kernel(block_bounds, indptr, nodes, level.parent, left, right, sums)
    return sums.transpose(1, 0, 2)


def backpropagate_to_cores(
    cores: Sequence[Array],
    levels: Sequence[TreeLevel],
    tables: Sequence[Array],
    table_gradient: Array,
    core_index: int | None = None,
) -> list[Array]:
    """Return the gradients in the cores of `levels`, given the gradient in ``tables[-1]``.

    If `core_index` is not None, the list has only the gradient in that core.
    """
    min_depth = 0 if core_index is None else core_index
    table_gradient = pad_columns(table_gradient, INTERFACE_LANES)
    gradients = []
    for depth in reversed(range(min_depth, len(levels))):
        core = cores[depth]
        level = levels[depth]
        if core_index is None or core_index == depth:
            padded_gradient = sum_outer_products(level, tables[depth], table_gradient)
            gradients.append(padded_gradient[: core.shape[0], :, : core.shape[2]])
        if depth > min_depth:
            nodes = np.arange(len(table_gradient), dtype=np.int32)
            table_gradient = level.parent_sum_matrix @ extend_interfaces(
                table_gradient, core.T, nodes, level.index
            )
    return gradients[::-1]

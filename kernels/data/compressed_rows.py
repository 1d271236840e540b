"""The CSR and CSC views of the observed entries that row kernels take."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from kernels.data.observed import Observed
from kernels.data.sorting import expand_indptr, sort_by_key
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import partition_by_cost


class CSRMatrix(NamedTuple):
    """A matrix in compressed sparse row format. `weights` is None if every entry has weight 1."""

    indptr: Array
    cols: Array
    values: Array
    weights: Any


def build_csr_and_csc(
    observed: Observed, weights: Array | None, dtype: DTypeLike
) -> tuple[CSRMatrix, CSRMatrix]:
    """Return the observed matrix and its transpose, with values in at most the precision of `dtype`."""
    values = observed.values.astype(min(np.dtype(dtype), observed.values.dtype), copy=False)
    rows = expand_indptr(observed.indptr)
    column_count = observed.shape[1]
    transposed_weights = None
    if weights is not None:
        transposed_weights = sort_by_key(observed.cols, column_count, rows, weights).values
    transposed = sort_by_key(observed.cols, column_count, rows, values)
    csr = CSRMatrix(observed.indptr, observed.cols, values, weights)
    csc = CSRMatrix(transposed.indptr, transposed.indices, transposed.values, transposed_weights)
    return csr, csc


def partition_rows(rows: CSRMatrix, row_cost: int, entry_cost: float) -> Array:
    """Return the block bounds that partition `rows` into blocks of equal cost.

    An entry costs `entry_cost` multiply-adds, and a row has a fixed overhead of `row_cost` entries.
    """
    cumulative_costs = rows.indptr + row_cost * np.arange(rows.indptr.size)
    return partition_by_cost(cumulative_costs, cumulative_costs[-1] * entry_cost)

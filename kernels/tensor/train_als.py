"""Sweeps of alternating least squares over the cores of a tensor train.

Each slice of a core is one row least-squares problem. A row of its design matrix is the Kronecker product of
an entry's two interface vectors. The row kernels solve these problems in batches of slices.
"""

from collections.abc import Iterator
from math import sqrt
from threading import get_ident
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from kernels.data.compressed_rows import CSRMatrix
from kernels.data.observed import Observed
from kernels.data.sorting import sort_by_key
from kernels.factorization.als_sweeps import FLOAT32_MIN_STEP
from kernels.factorization.row_least_squares import RowProblem, refit_rows
from kernels.linalg.kronecker import compute_kronecker_rows
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import map_in_threads, partition_evenly
from kernels.runtime.simd import allocate_aligned, pad_columns
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR
from kernels.tensor.index_tree import build_index_tree
from kernels.tensor.train_contraction import (
    compute_interfaces,
    extend_interfaces,
    make_root_interface,
    reverse_cores,
)
from kernels.tensor.train_model import TensorTrain, split_core

# Maximum element count of the design matrix of one batch of slices. Empirical.
_TT_ALS_MAX_DESIGN_SIZE = 2**19
# The over-relaxation is this multiple of the largest core's parameter count per entry, up to the maximum.
# Empirical.
_TT_ALS_OVERRELAXATION_SLOPE = 1.5
_TT_ALS_MAX_OVERRELAXATION = 0.3
# Relative ridge that keeps every Gram matrix positive definite. Empirical.
_TT_ALS_MIN_RIDGE = 1e-12
# Largest slice size for the direct solver. Up to it, conjugate gradients are no faster and would need another
# compilation. Empirical.
_TT_ALS_MAX_DIRECT_SIZE = 32
# Estimated multiply-adds per element of a design matrix, which set the thread count. Empirical.
_TT_ALS_DESIGN_COST = 4
_TT_ALS_REFIT_COST = 50


class _AxisEntries(NamedTuple):
    """The entries sorted by their index on one axis, with their nodes in the left and right index trees."""

    indptr: Array
    left_nodes: Array
    right_nodes: Array
    values: Array


class TTSweepResult(NamedTuple):
    """The train after a sweep, and the norms of its residual and of the update, relative to the data."""

    train: TensorTrain
    residual: float
    change: float


class TTALSState:
    """The observed entries, sorted for each core. Sweeps use float32 until the update is too small for it."""

    def __init__(self, observed: Observed) -> None:
        self._observed = observed
        self._dtype: DTypeLike = np.float32
        # Design matrices by slice size and thread. Allocating one costs as much as filling it.
        self._design_buffers: dict[tuple[int, int], Array] = {}
        indices = observed.indices
        self._left_levels, left_nodes = build_index_tree(indices[:-1], observed.shape[:-1], observed.size)
        self._right_levels, right_nodes = build_index_tree(
            indices[1:], observed.shape[1:], observed.size, backward=True
        )
        right_nodes.reverse()  # Now both lists are indexed by axis.
        self._axis_entries = [_AxisEntries(observed.indptr, left_nodes[0], right_nodes[0], observed.values)]
        for axis in range(1, len(indices)):
            sort_arguments = (indices[axis], observed.shape[axis], left_nodes[axis])
            indptr, sorted_left_nodes, sorted_values = sort_by_key(*sort_arguments, observed.values)
            if axis == len(indices) - 1:
                sorted_right_nodes = right_nodes[axis]  # All are the root, so they need no sorting.
            else:
                sorted_right_nodes = sort_by_key(*sort_arguments, right_nodes[axis])[2]
            self._axis_entries.append(
                _AxisEntries(indptr, sorted_left_nodes, sorted_right_nodes, sorted_values)
            )

    def run_sweep(self, train: TensorTrain, ridge: float, relative_noise: float) -> TTSweepResult:
        """Refit each core of `train`, from the first to the last.

        The penalty of each parameter is the larger of `ridge` and the ridge of a Gaussian prior of the
        parameter's own variance, with noise of norm `relative_noise` times that of the data. Both are
        relative to the mean diagonal element of the Gram matrix.
        """
        observed = self._observed
        cores = list(train.truncate_ranks().cores)
        right_tables = compute_interfaces(reverse_cores(cores), self._right_levels)
        left_table = make_root_interface()
        noise_variance = (relative_noise * observed.norm) ** 2 / observed.size / observed.density
        overrelaxation = max(core.size for core in cores) * _TT_ALS_OVERRELAXATION_SLOPE / observed.size
        relaxation = 1 + min(overrelaxation, _TT_ALS_MAX_OVERRELAXATION)

        for axis, entries in enumerate(self._axis_entries):
            left_rank, axis_length, right_rank = cores[axis].shape
            slice_size = left_rank * right_rank
            slices = pad_columns(
                cores[axis].transpose(1, 0, 2).reshape(axis_length, -1), HALF_LANES, self._dtype
            )
            problem = RowProblem(
                slice_size, self._compute_ridges(slices, ridge, noise_variance), relaxation, False
            )
            statistics = self._refit_core(
                entries, left_table, right_tables.pop(), slices, right_rank, problem
            )
            refitted = slices[:, :slice_size].reshape(axis_length, left_rank, right_rank)
            cores[axis] = refitted.transpose(1, 0, 2).astype(float)
            if axis < len(cores) - 1:
                cores[axis], remainder = split_core(cores[axis])
                cores[axis + 1] = np.tensordot(remainder, cores[axis + 1], 1)
                level = self._left_levels[axis]
                left_table = extend_interfaces(left_table, cores[axis], level.parent, level.index)

        updated = TensorTrain(tuple(cores))
        residual = sqrt(abs(statistics[:, 0].sum())) / observed.norm
        change = updated.compute_distance(train) * sqrt(observed.density) / observed.norm
        if change < FLOAT32_MIN_STEP and self._dtype == np.float32:
            self._dtype = np.float64
            self._design_buffers = {}
        return TTSweepResult(updated, residual, change)

    def _compute_ridges(self, slices: Array, ridge: float, noise_variance: float) -> Array:
        """Return the penalty of each column of `slices`; see `run_sweep`."""
        mean_squares = np.mean(slices * slices, axis=0, dtype=float)
        prior_ridges = noise_variance / (mean_squares + noise_variance + FLOAT64_MIN_DENOMINATOR)
        ridges = self._observed.density * np.maximum(prior_ridges, ridge + _TT_ALS_MIN_RIDGE)
        return ridges.astype(self._dtype)

    def _refit_core(
        self,
        entries: _AxisEntries,
        left_table: Array,
        right_table: Array,
        slices: Array,
        right_rank: int,
        problem: RowProblem,
    ) -> Array:
        """Refit `slices`, the flattened slices of a core, in place. Return the statistics of `refit_rows`."""
        indptr = entries.indptr
        left_rank = problem.rank // right_rank
        width = slices.shape[1]
        batches = list(_split_slices(indptr, _TT_ALS_MAX_DESIGN_SIZE // width))
        max_entry_count = max(indptr[batch.stop] - indptr[batch.start] for batch in batches)
        left_table = left_table.astype(slices.dtype, copy=False)
        right_table = right_table.astype(slices.dtype, copy=False)
        design_rows = np.arange(max_entry_count, dtype=np.int32)
        # The interfaces are orthonormal, so all columns of the design matrix have the same mean square.
        mean_squares = np.full(width, self._observed.density * len(slices) / self._observed.size)

        def refit_batch(batch: slice) -> Array:
            key = (problem.rank, get_ident())
            if key not in self._design_buffers or len(self._design_buffers[key]) <= max_entry_count:
                self._design_buffers[key] = allocate_aligned((max_entry_count + 1, width), slices.dtype)
            design = self._design_buffers[key]
            start = indptr[batch.start]
            stop = indptr[batch.stop]
            compute_kronecker_rows(
                partition_evenly(stop - start, _TT_ALS_DESIGN_COST * (stop - start) * width),
                left_table,
                entries.left_nodes[start:],
                right_table,
                entries.right_nodes[start:],
                left_rank,
                right_rank,
                design,
            )
            values = entries.values[start:stop].astype(slices.dtype, copy=False)
            rows = CSRMatrix(indptr[batch.start : batch.stop + 1] - start, design_rows, values, None)
            return refit_rows(
                rows, slices[batch], design, problem, sizes=mean_squares, largest_gram=_TT_ALS_MAX_DIRECT_SIZE
            )

        cost = _TT_ALS_REFIT_COST * self._observed.size * width
        return np.concatenate(map_in_threads(refit_batch, batches, cost))


def _split_slices(indptr: Array, max_entry_count: int) -> Iterator[slice]:
    """Yield ranges of core slices with at most `max_entry_count` entries, or single slices with more."""
    slice_count = indptr.size - 1
    start = 0
    while start < slice_count:
        stop = int(indptr.searchsorted(indptr[start] + max_entry_count, "right")) - 1
        stop = min(max(stop, start + 1), slice_count)
        yield slice(start, stop)
        start = stop

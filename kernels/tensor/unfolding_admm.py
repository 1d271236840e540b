"""Consensus ADMM on the nuclear norms of all unfoldings of a dense tensor, for `halrtc` and `lrtc_tnn`."""

from collections.abc import Iterator, Sequence
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_number
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from kernels.runtime.parallel import parallel_kernel, partition_evenly
from kernels.solver.steps import Step
from kernels.tensor.dense_model import DenseTensor
from kernels.tensor.unfolding_shrinkage import shrink_unfoldings

UNFOLDING_ADMM_DEFAULT_TOL = 1e-6  # Empirical.
# Number of entries that are updated together, so that they stay in the L1 cache. Empirical.
_ADMM_CHUNK_SIZE = 512
# Estimated multiply-adds per entry and axis of the consensus update. It sets the thread count.
_ADMM_UPDATE_COST = 10
# Number of dense copies of the tensor that the memory check allows: fixed, and for each axis. Estimates.
_ADMM_BASE_COPY_COUNT = 6
_ADMM_COPY_COUNT_PER_AXIS = 5
# Maximum ratio of rho to its value in the first iteration. Empirical.
_ADMM_MAX_RHO_RATIO = 1e10
# Weight of the residual in the stopping measure. The update alone is also zero in the first iterations,
# while all singular values are below the threshold. Empirical.
_ADMM_RESIDUAL_WEIGHT = 1e-3


def observe_dense(data: ObservedLike) -> Observed:
    """Convert `data`, and raise MemoryError if the dense copies of `iterate_unfolding_admm` do not fit."""
    observed = observe_real(data)
    copy_count = _ADMM_BASE_COPY_COUNT + _ADMM_COPY_COUNT_PER_AXIS * len(observed.shape)
    require_memory((*observed.shape, copy_count), "use tt_als, which stores only the observed entries")
    return observed


def check_axis_weights(weights: Sequence[float] | None, order: int) -> Array:
    """Return one positive weight for each of the `order` axes, normalized to a sum of 1."""
    if weights is None:
        return np.full(order, 1 / order)
    if np.shape(weights) != (order,):
        raise ValueError(f"weights must have one number for each of the {order} axes, got {weights}.")
    axis_weights = np.array([check_number("each of weights", weight, strict=True) for weight in weights])
    return axis_weights / axis_weights.sum()


class _ConsensusState(NamedTuple):
    """The flattened tensors of the ADMM, in the notation of `halrtc`."""

    consensus: Array  # Z.
    is_observed: Array
    previous_estimate: Array
    primals: Array  # Row k is X_k.
    duals: Array  # Row k is Y_k / rho.


@parallel_kernel
def _update_consensus(
    chunk_start: int,
    chunk_stop: int,
    state: _ConsensusState,
    weights: Array,
    rho_ratio: float,
    average_primals: bool,
    estimate: Array,
    squared_norms: Array,
) -> None:
    """Update Z and the duals, and overwrite each primal with the input of its next shrinkage.

    `rho_ratio` is the previous rho divided by the next. The two rows of `squared_norms` receive each chunk's
    squared residual and squared update of `estimate`.
    """
    order = len(weights)
    totals = np.empty(_ADMM_CHUNK_SIZE)
    for chunk in range(chunk_start, chunk_stop):
        start = chunk * _ADMM_CHUNK_SIZE
        stop = (chunk + 1) * _ADMM_CHUNK_SIZE
        consensus = state.consensus[start:stop]
        is_observed = state.is_observed[start:stop]
        previous = state.previous_estimate[start:stop]
        current = estimate[start:stop]

        for i in range(consensus.size):
            totals[i] = 0
            current[i] = 0
        for axis in range(order):
            primal = state.primals[axis][start:stop]
            dual = state.duals[axis][start:stop]
            weight = weights[axis]
            for i in range(consensus.size):
                totals[i] += primal[i] + dual[i]
                current[i] += weight * primal[i]

        squared_residual = 0.0
        squared_update = 0.0
        for i in range(consensus.size):
            # The loads are unconditional and the mask is a factor, so that the loop vectorizes.
            old_consensus = consensus[i]
            mean = totals[i] / order
            weighted_primal = current[i]
            new_consensus = old_consensus if is_observed[i] else mean
            consensus[i] = new_consensus
            new_estimate = weighted_primal if average_primals else new_consensus
            current[i] = new_estimate
            squared_residual += is_observed[i] * (weighted_primal - new_consensus) ** 2
            squared_update += (new_estimate - previous[i]) ** 2
        squared_norms[0, chunk] = squared_residual
        squared_norms[1, chunk] = squared_update

        for axis in range(order):
            primal = state.primals[axis][start:stop]
            dual = state.duals[axis][start:stop]
            for i in range(consensus.size):
                new_dual = rho_ratio * (dual[i] + primal[i] - consensus[i])
                dual[i] = new_dual
                primal[i] = consensus[i] - new_dual


def _initialize_consensus_state(observed: Observed, start: DenseTensor | None) -> _ConsensusState:
    """Return the state whose missing entries are those of `start`, or zero."""
    consensus, is_observed = observed.to_dense_with_mask()
    if start is not None:
        consensus = np.where(is_observed, consensus, start.to_dense())
    consensus = consensus.ravel()
    order = len(observed.shape)
    return _ConsensusState(
        consensus=consensus,
        is_observed=is_observed.ravel(),
        previous_estimate=consensus.copy(),
        primals=np.tile(consensus, (order, 1)),
        duals=np.zeros((order, consensus.size)),
    )


def iterate_unfolding_admm(
    observed: Observed,
    start: DenseTensor | None,
    rng: Generator,
    *,
    weights: Array,
    unpenalized_counts: Sequence[int],
    rho: float | None,
    growth: float,
    average_primals: bool,
) -> Iterator[Step[DenseTensor]]:
    """Yield the iterates of the ADMM of `halrtc`. `rho` is in the inverse of the unscaled data's units.

    The estimate is the weighted average of the X_k if `average_primals` is True, and otherwise Z.
    """
    growth = check_number("growth", growth, 1)
    rho = 1 / observed.norm if rho is None else check_number("rho", rho, strict=True) * observed.scale
    rho *= growth
    max_rho = _ADMM_MAX_RHO_RATIO * rho

    state = _initialize_consensus_state(observed, start)
    primal_tensors = list(state.primals.reshape(-1, *observed.shape))
    chunk_count = ceil(state.consensus.size / _ADMM_CHUNK_SIZE)
    squared_norms = np.empty((2, chunk_count))
    block_bounds = partition_evenly(chunk_count, _ADMM_UPDATE_COST * state.primals.size)
    while True:
        shrink_unfoldings(primal_tensors, list(weights / rho), unpenalized_counts)
        previous_rho = rho
        rho = min(growth * rho, max_rho)
        estimate = np.empty(state.consensus.size)
        _update_consensus(
            block_bounds, state, weights, previous_rho / rho, average_primals, estimate, squared_norms
        )
        state = state._replace(previous_estimate=estimate)
        residual, change = np.sqrt(squared_norms.sum(axis=1)) / observed.norm
        yield Step(
            DenseTensor(estimate.reshape(observed.shape)),
            residual=residual,
            change=change,
            stopping_measure=max(change, _ADMM_RESIDUAL_WEIGHT * residual),
        )

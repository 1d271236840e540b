"""Partition work into blocks, and run them on several threads if the work is large enough."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, Concatenate, NamedTuple

import numpy as np
from numba import get_num_threads

from kernels.runtime.array_types import Array
from kernels.runtime.blas import is_blas_limited, limit_blas_threads
from kernels.runtime.compatibility import import_numba_internals
from kernels.runtime.executor import ThreadRunner, make_block_runner, map_with_runner, run_on_executor_threads

# The multiply-adds below which waking a thread costs more time than it saves. Empirical.
MIN_COST_PER_THREAD = 100_000

# A thread that runs Python code needs this many times `MIN_COST_PER_THREAD`. Empirical.
_PYTHON_THREAD_COST_FACTOR = 50

# The elements in a chunk of `map_chunks`: 1 MiB of float64, so that temporaries stay in the CPU cache.
_MAP_CHUNK_ELEMENT_COUNT = 2**17

# The assumed cost of NumPy code in `map_chunks`, in multiply-adds per element. Empirical.
_MAP_CHUNK_COST_PER_ELEMENT = 10


class _ThreadBackend(NamedTuple):
    """The two operations that a thread pool provides; `make_block_runner` and `ThreadRunner` define them."""

    make_runner: Callable[[Callable[..., None]], Callable[..., None]]
    run_on_threads: ThreadRunner


def _select_thread_backend() -> _ThreadBackend:
    launcher = import_numba_internals("launcher")
    if launcher is None:
        return _ThreadBackend(make_block_runner, run_on_executor_threads)
    return _ThreadBackend(launcher.make_launcher, launcher.run_on_numba_threads)


_THREAD_BACKEND = _select_thread_backend()


def parallel_kernel[**Arguments](
    block: Callable[Concatenate[int, int, Arguments], None],
) -> Callable[Concatenate[Array, Arguments], None]:
    """Turn ``block(start, stop, ...)`` into ``run(bounds, ...)``, which calls it for adjacent bounds.

    Blocks must write to disjoint memory, and no sum may be split at a bound that depends on the thread
    count. Results are then bit-identical for every thread count.
    """
    run_blocks = _THREAD_BACKEND.make_runner(block)

    @wraps(block)
    def run(bounds: Array, *arguments: Any) -> None:
        block_count = bounds.size - 1
        thread_count = min(block_count, get_num_threads()) if block_count > 1 else 1
        run_blocks(thread_count, bounds, *arguments)

    return run  # type: ignore[return-value]


def _choose_block_count(cost: float) -> int:
    """Return the number of threads to use for `cost` multiply-adds."""
    if cost < 2 * MIN_COST_PER_THREAD:
        return 1
    return min(get_num_threads(), int(cost / MIN_COST_PER_THREAD))


def partition_evenly(count: int, cost: float) -> Array:
    """Return the block bounds for `count` items of equal cost, which total `cost` multiply-adds."""
    block_count = _choose_block_count(cost)
    return np.arange(block_count + 1) * count // block_count


def partition_by_cost(cumulative_costs: Array, cost: float) -> Array:
    """Return the block bounds for rows that total `cost` multiply-adds.

    ``cumulative_costs[i]`` is proportional to the cost of the rows before row i, like a CSR ``indptr``.
    """
    bounds = cumulative_costs.searchsorted(partition_evenly(cumulative_costs[-1], cost))
    bounds[-1] = cumulative_costs.size - 1
    return bounds


def map_in_threads(function: Callable[[Any], Any], items: Iterable[Any], cost: float) -> list[Any]:
    """Return ``function(item)`` for each item. The calls release the GIL for `cost` multiply-adds in total.

    The threads are those that run the kernels, since a second pool would compete with them for the cores.
    """
    items = list(items)
    thread_count = min(_choose_block_count(cost / _PYTHON_THREAD_COST_FACTOR), len(items))
    if thread_count <= 1:
        return [function(item) for item in items]
    if is_blas_limited():
        # A BLAS limit can be thread-local, so the worker threads repeat the caller's.
        function = limit_blas_threads()(function)
    return map_with_runner(function, items, thread_count, _THREAD_BACKEND.run_on_threads)


def map_chunks(
    function: Callable[[slice], Any], row_count: int, min_chunk_size: int = 1, width: int = 1
) -> list[Any]:
    """Return ``function(rows)`` for consecutive slices of `row_count` rows, each of `width` elements.

    The slices fit the CPU cache, unless `min_chunk_size` rows exceed it, and do not depend on the thread
    count.
    """
    chunk_size = max(_MAP_CHUNK_ELEMENT_COUNT // width, min_chunk_size)
    if row_count <= chunk_size:
        return [function(slice(0, row_count))]
    chunks = [slice(start, min(start + chunk_size, row_count)) for start in range(0, row_count, chunk_size)]
    return map_in_threads(function, chunks, _MAP_CHUNK_COST_PER_ELEMENT * row_count * width)

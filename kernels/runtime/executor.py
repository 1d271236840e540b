"""Run code that releases the GIL on a pool of Python threads."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import pairwise
from threading import Lock
from typing import Any

from numba import config

from kernels.runtime.array_types import Array
from kernels.runtime.jit import kernel

type ThreadRunner = Callable[[int, Callable[[], None]], None]
"""``run(thread_count, task)`` calls ``task()`` on 1 to `thread_count` threads. `task` must not raise."""


class _WorkerThreads:
    """The thread pool of this process. It serves one caller at a time, and starts threads on demand."""

    def __init__(self) -> None:
        self._reset()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._reset)  # A forked child inherits no threads.

    def _reset(self) -> None:
        self.lock = Lock()
        worker_count = max(config.NUMBA_NUM_THREADS - 1, 1)  # The calling thread also works.
        self.executor = ThreadPoolExecutor(worker_count, thread_name_prefix="rankfill")


_WORKER_THREADS = _WorkerThreads()


def _run_unless_canceled(task: Callable[[], None], task_lock: Lock) -> None:
    if task_lock.acquire(blocking=False):
        try:
            task()
        finally:
            task_lock.release()


def run_on_executor_threads(thread_count: int, task: Callable[[], None]) -> None:
    """Call `task` on this thread and on up to ``thread_count - 1`` workers. `task` must not raise.

    Nested and concurrent calls use only their own thread, which prevents oversubscription.
    """
    pool_lock = _WORKER_THREADS.lock
    if not pool_lock.acquire(blocking=False):
        task()
        return
    try:
        task_locks = [Lock() for _ in range(thread_count - 1)]
        with suppress(RuntimeError):  # The interpreter is shutting down, or cannot start a thread.
            for task_lock in task_locks:
                _WORKER_THREADS.executor.submit(_run_unless_canceled, task, task_lock)
        task()
        # Acquiring a lock waits for a worker that has started, and cancels one that has not. This is faster
        # than waiting for futures.
        for task_lock in task_locks:
            task_lock.acquire()
    finally:
        pool_lock.release()


def map_with_runner(
    function: Callable[[Any], Any], items: Sequence[Any], thread_count: int, run_on_threads: ThreadRunner
) -> list[Any]:
    """Return ``function(item)`` for each item. The first exception cancels the items not yet started."""
    results = [None] * len(items)
    errors: list[BaseException] = []
    pending_indices = iter(range(len(items)))  # Shared by the threads. The GIL makes `next` atomic.

    def process_pending_items() -> None:
        try:
            for index in pending_indices:
                if errors:
                    return
                results[index] = function(items[index])
        except BaseException as error:
            errors.append(error)

    run_on_threads(thread_count, process_pending_items)
    if errors:
        raise errors[0]
    return results


def make_block_runner(block: Callable[..., None]) -> Callable[..., None]:
    """Compile ``block(start, stop, *arguments)``, and return ``run(thread_count, bounds, *arguments)``."""
    compiled_block = kernel(block)

    def run_blocks(thread_count: int, bounds: Array, *arguments: Any) -> None:
        block_ranges = pairwise(bounds.tolist())
        if thread_count == 1:
            for start, stop in block_ranges:
                compiled_block(start, stop, *arguments)
            return

        def run_block(block_range: tuple[int, int]) -> None:
            compiled_block(*block_range, *arguments)

        map_with_runner(run_block, list(block_ranges), thread_count, run_on_executor_threads)

    return run_blocks

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Barrier, local

import numba
import pytest
from threadpoolctl import ThreadpoolController

import kernels.runtime.blas
from kernels.runtime.blas import limit_blas_threads
from kernels.runtime.parallel import map_in_threads


class ThreadLocalLibrary(local):
    """A controller whose limit applies to the calling thread only, like MKL's."""

    internal_api = "mkl"
    filepath = "thread_local_blas"
    thread_count = 2

    def info(self, debugging_info):
        return {"thread_limit_scope": "current_thread"}

    def get_num_threads(self):
        return self.thread_count

    def set_num_threads(self, thread_count):
        self.thread_count = thread_count


@pytest.fixture
def get_thread_counts():
    """Set the loaded BLAS libraries to two threads, and return a function that reads their counts."""
    controller = ThreadpoolController().select(user_api="blas")
    if not controller.lib_controllers:
        pytest.skip("needs a BLAS library that threadpoolctl controls")
    with controller.limit(limits=2):
        # A single-threaded build, such as the one in SCS, stays at one thread.
        libraries = [library for library in controller.lib_controllers if library.num_threads == 2]
        yield lambda: {library.num_threads for library in libraries}


@pytest.fixture
def thread_local_library(monkeypatch):
    library = ThreadLocalLibrary()
    monkeypatch.setattr(kernels.runtime.blas, "_find_blas_libraries", lambda: [library])
    return library


@contextmanager
def limit_blas_threads_on(pool):
    limit = limit_blas_threads()
    pool.submit(limit.__enter__).result()
    try:
        yield
    finally:
        pool.submit(limit.__exit__, None, None, None).result()


def read_counts_during_overlap(read_count):
    """Enter on two threads, and exit in the same order. Return both threads' counts after each exit."""
    counts = []
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        limits = {pool: limit_blas_threads() for pool in (first, second)}
        for pool, limit in limits.items():
            pool.submit(limit.__enter__).result()
        for pool, limit in limits.items():
            pool.submit(limit.__exit__, None, None, None).result()
            counts.append([reader.submit(read_count).result() for reader in limits])
    return counts


def test_limit_is_restored_by_the_last_thread_to_exit(get_thread_counts):
    after_first, after_second = read_counts_during_overlap(get_thread_counts)
    assert after_first[1] == {1}
    assert after_second == [{2}, {2}]


def test_thread_local_limit_is_restored_on_each_thread(thread_local_library):
    assert read_counts_during_overlap(thread_local_library.get_num_threads) == [[2, 1], [2, 2]]


@pytest.mark.skipif(numba.get_num_threads() < 2, reason="needs two threads")
def test_worker_threads_repeat_a_thread_local_limit(thread_local_library):
    barrier = Barrier(2, timeout=60)

    def read_count(_):
        barrier.wait()
        return thread_local_library.get_num_threads()

    with limit_blas_threads():
        assert map_in_threads(read_count, range(2), 1e12) == [1, 1]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_does_not_keep_the_limit_of_another_thread(get_thread_counts):
    with ThreadPoolExecutor(1) as pool, limit_blas_threads_on(pool):
        process_id = os.fork()
        if process_id == 0:
            os._exit(0 if get_thread_counts() == {2} else 1)
        assert os.waitpid(process_id, 0)[1] == 0

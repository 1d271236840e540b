from threading import get_ident
from time import sleep

import numba
import numpy as np
import pytest

from kernels.runtime.parallel import map_chunks, map_in_threads, parallel_kernel
from tests.processes import run_python

requires_two_threads = pytest.mark.skipif(numba.get_num_threads() < 2, reason="needs two threads")

LARGE_COST = 1e12


@parallel_kernel
def raise_at_index(start, stop, failing_index):
    if start <= failing_index < stop:
        raise ValueError("reached failing_index")


@parallel_kernel
def count_visits(start, stop, visit_counts):
    for i in range(start, stop):
        visit_counts[i] += 1


def get_thread_id_after_delay(_):
    sleep(0.01)
    return get_ident()


@requires_two_threads
def test_tasks_run_on_several_threads():
    assert len(set(map_in_threads(get_thread_id_after_delay, range(20), LARGE_COST))) > 1


def test_set_num_threads_limits_the_threads():
    original_thread_count = numba.get_num_threads()
    numba.set_num_threads(1)
    try:
        assert set(map_in_threads(get_thread_id_after_delay, range(5), LARGE_COST)) == {get_ident()}
    finally:
        numba.set_num_threads(original_thread_count)


def test_nested_calls_return_results_in_order():
    def double(value):
        sleep(0.01)
        return sum(map_in_threads(abs, [value, -value], LARGE_COST))

    assert map_in_threads(double, range(20), LARGE_COST) == list(range(0, 40, 2))


@pytest.mark.parametrize("error_type", [ZeroDivisionError, KeyboardInterrupt])
def test_failed_task_cancels_the_pending_tasks_and_releases_the_pool(error_type):
    started_indices = []

    def raise_at_three(index):
        started_indices.append(index)
        sleep(0.001)
        if index == 3:
            raise error_type

    with pytest.raises(error_type):
        map_in_threads(raise_at_three, range(5000), LARGE_COST)
    assert len(started_indices) < 5000
    assert map_in_threads(abs, [-1, -2], LARGE_COST) == [1, 2]
    thread_ids = set(map_in_threads(get_thread_id_after_delay, range(20), LARGE_COST))
    assert len(thread_ids) >= min(2, numba.get_num_threads())


@pytest.mark.parametrize(("row_count", "width"), [(0, 1), (5, 1), (300_001, 1), (1001, 500), (3, 10**6)])
def test_chunks_cover_each_row_once(row_count, width):
    chunks = map_chunks(lambda rows: range(rows.start, rows.stop), row_count, width=width)
    assert [row for chunk in chunks for row in chunk] == list(range(row_count))


@pytest.mark.parametrize("bounds", [[0, 9], [0, 5, 9], [0, 0, 1, 4, 4, 8, 9]])
def test_blocks_cover_each_index_once(bounds):
    visit_counts = np.zeros(9, int)
    count_visits(np.array(bounds), visit_counts)
    assert visit_counts.tolist() == [1] * 9


def test_error_in_a_single_block_reaches_the_caller():
    with pytest.raises(ValueError, match="reached failing_index"):
        raise_at_index(np.array([0, 9]), 7)


@requires_two_threads
def test_error_on_a_worker_thread_reaches_the_caller():
    raise_at_index(np.array([0, 5, 9]), 9)
    # Numba's thread pool cannot propagate the original exception, but the executor can.
    with pytest.raises((RuntimeError, ValueError), match=r"failed on a thread|reached failing_index"):
        raise_at_index(np.array([0, 5, 9]), 7)


def test_editing_a_parallel_kernel_outside_kernels_invalidates_the_cache(tmp_path):
    module_template = """
import numpy as np
from kernels.runtime.parallel import parallel_kernel

@parallel_kernel
def write_value(start, stop, output):
    output[start] = {value}

output = np.zeros(1, int)
write_value(np.arange(2), output)
print(output[0])
"""
    for value in 1, 22:
        (tmp_path / "user_module.py").write_text(module_template.format(value=value))
        process = run_python("import user_module", tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache")
        assert int(process.stdout) == value
    assert list(tmp_path.glob("cache/**/*write_value*.nbc"))

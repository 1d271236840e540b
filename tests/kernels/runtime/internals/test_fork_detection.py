import sys

import pytest

from kernels.runtime.compatibility import USES_NUMBA_INTERNALS
from tests.processes import run_python

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="GNU OpenMP aborts only on Linux"),
    pytest.mark.skipif(not USES_NUMBA_INTERNALS, reason="tests the Numba internals"),
]

USER_PRANGE = """
import numba

@numba.njit(parallel=True)
def sum_range(count):
    total = 0
    for index in numba.prange(count):
        total += index
    return total

sum_range(9)
"""
FORK = """
import os, sys
process_id = os.fork()
if process_id != 0:
    sys.exit(os.waitstatus_to_exitcode(os.waitpid(process_id, 0)[1]))
"""
COUNT_THREADS = """
from threading import get_ident
from kernels.runtime.internals.launcher import run_on_numba_threads

thread_ids = set()
run_on_numba_threads(2, lambda: thread_ids.add(get_ident()))
print(len(thread_ids))
"""


@pytest.mark.parametrize(
    ("prefix", "expected_thread_count"),
    [(USER_PRANGE + FORK, 1), (USER_PRANGE, 2), (FORK, 2)],
    ids=["prange_then_fork", "prange_only", "fork_only"],
)
def test_pool_is_avoided_only_if_inherited_before_import(tmp_path, prefix, expected_thread_count):
    process = run_python(prefix + COUNT_THREADS, tmp_path, NUMBA_NUM_THREADS=2)
    assert int(process.stdout) == expected_thread_count

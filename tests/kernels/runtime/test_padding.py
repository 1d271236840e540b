"""``NUMBA_BOUNDSCHECK`` does not cover vector loads, so here each padded array ends at a guard page."""

import signal
import subprocess
import sys

import pytest

from tests.processes import TIMEOUT_SECONDS, run_python
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs mprotect")

INSTALL_GUARD = """
import ctypes, math, mmap, warnings
import numpy as np
from kernels.runtime import simd

PROT_NONE = 0
mprotect = ctypes.CDLL(None).mprotect
allocation_count = 0

def allocate_guarded(shape, dtype):
    global allocation_count
    allocation_count += 1
    byte_count = int(math.prod(shape)) * np.dtype(dtype).itemsize
    data_page_count = math.ceil(byte_count / mmap.PAGESIZE)
    buffer = np.frombuffer(mmap.mmap(-1, (data_page_count + 2) * mmap.PAGESIZE), np.uint8)
    stop = buffer.size - mmap.PAGESIZE
    for guard_offset in 0, stop:
        assert mprotect(ctypes.c_void_p(buffer.ctypes.data + guard_offset), mmap.PAGESIZE, PROT_NONE) == 0
    return buffer[stop - byte_count : stop].view(dtype).reshape(shape)

simd.allocate_aligned = allocate_guarded
warnings.simplefilter("ignore")
"""
RUN_SOLVERS = """
import rankfill
from tests.support import SOLVERS, make_image_problem, make_low_rank_problem

for solve in SOLVERS:
    for row_count, column_count, rank in (1, 7, 1), (9, 5, 3), (23, 17, 5), (37, 41, 6):
        if solve.is_image_solver:
            data = make_image_problem(41)[1][:row_count, :column_count]
        else:
            data = make_low_rank_problem(row_count, column_count, rank, 0.8, positive=True)[1]
        assert np.isfinite(solve(data, rank, max_iter=3).to_dense()).all(), solve.name

for rank in range(1, 42):
    data = make_low_rank_problem(43, 41, 2, 0.8, positive=True)[1]
    for solve in rankfill.als, rankfill.gauss_newton, rankfill.nonnegative, rankfill.bayesian_ratings:
        previous_count = allocation_count
        solve(data, rank, max_iter=3).to_dense()
        assert allocation_count > previous_count, f"{solve.__name__} bypassed the guard at rank {rank}"
    table = make_low_rank_problem(33 + rank, rank, 1, 0.7)[1]
    rankfill.gaussian_em(table, neighbours=rank, max_iter=3).to_dense()
"""
READ_ROW = """
from kernels.linalg.sparse_products import gather_rows

factor = simd.pad_columns(np.ones((3, 8)), 8)
row_indices = np.array([{row_index}], np.int32)
gather_rows(np.arange(2), np.arange(2), row_indices, np.ones(1), factor, np.zeros((1, 8)))
"""


def test_no_kernel_accesses_memory_past_its_padding():
    run_python(INSTALL_GUARD + RUN_SOLVERS, ROOT)


@pytest.mark.parametrize(("row_index", "expected_status"), [(2, 0), (3, -signal.SIGSEGV)])
def test_guard_page_starts_directly_after_the_last_row(row_index, expected_status):
    source = INSTALL_GUARD + READ_ROW.format(row_index=row_index)
    process = subprocess.run([sys.executable, "-c", source], cwd=ROOT, timeout=TIMEOUT_SECONDS)
    assert process.returncode == expected_status

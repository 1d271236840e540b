"""``rankfill fill`` on .npy, .mat and Matrix Market files."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.io import loadmat, mmread, mmwrite, savemat
from scipy.sparse import coo_array

from tests.file_support import fill_content, fill_path
from tests.support import make_low_rank_problem

TRUTH, INCOMPLETE = make_low_rank_problem(30, 20)


def test_npy_sentinels_are_filled_and_flagged_in_float32():
    np.save("in.npy", np.nan_to_num(INCOMPLETE, nan=-999).astype(np.float32))
    filled = np.load(fill_path("in.npy", "--na", "-999", "--flags", "flags.npy"))
    assert_allclose(filled, TRUTH, atol=1e-4)
    assert filled.dtype == np.float32
    assert_array_equal(np.load("flags.npy"), np.isnan(INCOMPLETE), strict=True)


def test_mat_file_keeps_other_variables():
    savemat("in.mat", {"x": INCOMPLETE, "note": "kept", "other": np.eye(2)})
    variables = loadmat(fill_path("in.mat"))
    assert_allclose(variables["x"], TRUTH, atol=1e-6)
    assert variables["note"][0] == "kept"
    assert_array_equal(variables["other"], np.eye(2))


def test_absent_matrix_market_entries_are_filled():
    indices = np.nonzero(~np.isnan(INCOMPLETE))
    mmwrite("in.mtx", coo_array((INCOMPLETE[indices], indices)))
    assert_allclose(mmread(fill_path("in.mtx"), spmatrix=False), TRUTH, atol=1e-6)


def test_sparse_matrix_that_exceeds_memory_is_rejected():
    content = "%%MatrixMarket matrix coordinate real general\n9000000 9000000 1\n1 1 2.0\n"
    with pytest.raises(SystemExit, match="GB"):
        fill_content(content, input_name="in.mtx")

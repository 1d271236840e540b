import dask.array as da
import numpy as np
import pytest
from distributed import Client
from numpy.testing import assert_array_equal
from skimage import data

from rankfill import inpaint
from tests.dask_cluster import start_local_cluster


def make_incomplete_gray_image():
    truth = np.tile(data.camera(), 2)[:70, :900]
    return np.where(np.random.default_rng(0).random(truth.shape) < 0.5, truth, np.nan)


def test_inpaint_result_is_independent_of_dask_chunks():
    image = data.astronaut()
    missing = np.eye(512, dtype=bool)
    missing[300:, :200] = True  # This hole is too deep for patches.
    missing[90:110, 400:420] = True
    expected = inpaint(image, missing=missing)
    with start_local_cluster() as cluster, Client(cluster):
        result = inpaint(da.from_array(image, (100, 170, 1)), missing=da.from_array(missing, 256))
        assert result.chunks[0][0] == 100
        assert result.dtype == np.uint8
        assert_array_equal(result.compute(), expected)


def test_inpaint_fills_nan_in_gray_dask_array():
    incomplete = make_incomplete_gray_image()
    assert_array_equal(inpaint(da.from_array(incomplete, (33, 250))).compute(), inpaint(incomplete))


def test_inpaint_reports_global_index_of_infinite_pixel_in_dask_array():
    incomplete = make_incomplete_gray_image()
    incomplete[40, 600] = np.inf
    with pytest.raises(ValueError, match=r"got inf at index \(40, 600\)"):
        inpaint(da.from_array(incomplete, 32))

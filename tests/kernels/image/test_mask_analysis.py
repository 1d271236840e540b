import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from scipy.ndimage import binary_dilation

from kernels.image.mask_analysis import compute_known_neighbor_fraction, detect_periodic_mask, dilate_mask

MAX_RADIUS = 12
RADII = st.integers(0, MAX_RADIUS)
KNOWN_FRACTION = 0.25


def make_random_mask():
    return np.random.default_rng(0).random((1, 96, 128)) > KNOWN_FRACTION


@given(st.integers(1, 30), st.integers(1, 30), RADII, RADII, st.integers(0, 1000))
def test_dilate_mask_matches_scipy(height, width, before, after, seed):
    mask = np.random.default_rng(seed).random((height, width)) < 0.02
    footprint = np.zeros((2 * MAX_RADIUS + 1, 2 * MAX_RADIUS + 1), bool)
    extent = slice(MAX_RADIUS - after, MAX_RADIUS + before + 1)
    footprint[extent, extent] = True
    assert_array_equal(dilate_mask(mask, before, after), binary_dilation(mask, footprint))


def test_known_neighbor_fraction_of_random_mask_is_known_fraction():
    missing = make_random_mask()
    assert abs(compute_known_neighbor_fraction(missing, missing) - KNOWN_FRACTION) < 0.02


def test_detect_periodic_mask_separates_lattice_from_random_region():
    missing = make_random_mask()
    missing[..., :64] = True
    missing[:, ::3, :64:2] = False
    is_periodic = detect_periodic_mask(missing)
    assert is_periodic[:, :64].all()
    assert not is_periodic[:, 64:].any()

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

from kernels.image.patch_matching import choose_patch_shape, find_nearest_patches, gather_patches
from kernels.image.planes import allocate_planes
from kernels.runtime.jit import kernel

compiled_find_nearest_patches = kernel(find_nearest_patches)
compiled_gather_patches = kernel(gather_patches)

SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 50), st.integers(1, 50))
PATCH_SIZES = st.integers(1, 18)


def make_random_planes(shape, seed=0):
    """Return planes of small integers, whose patch distances are exact in float32."""
    return allocate_planes(shape, np.random.default_rng(seed).integers(0, 3, shape))


@given(SHAPES, PATCH_SIZES, st.sampled_from([5, 16, 33, 64]), st.integers(1, 60), st.data())
def test_find_nearest_patches_matches_brute_force(shape, patch_size, window_size, count, data):
    guide = make_random_planes(shape)
    weights = make_random_planes(shape, seed=1)
    patch = choose_patch_shape(patch_size, guide)
    patches = sliding_window_view(guide, patch[1:], (1, 2))
    row = data.draw(st.integers(0, patches.shape[1] - 1))
    col = data.draw(st.integers(0, patches.shape[2] - 1))

    corners, distances = compiled_find_nearest_patches(guide, weights, row, col, patch, window_size, count)

    reference = patches[:, row, col, None, None]
    reference_weights = sliding_window_view(weights, patch[1:], (1, 2))[:, row, col, None, None]
    all_distances = (reference_weights * (patches - reference) ** 2).sum(axis=(0, 3, 4))
    top = row - window_size // 2
    left = col - window_size // 2
    window_distances = all_distances[max(top, 0) : top + window_size, max(left, 0) : left + window_size]
    rows, cols = np.divmod(corners, shape[2])
    assert (rows[0], cols[0]) == (row, col)
    assert len(set(corners)) == min(count, window_distances.size)
    assert_array_equal(distances, all_distances[rows, cols])
    assert_allclose(distances, np.sort(window_distances, axis=None)[:count], rtol=1e-3)


@given(SHAPES, PATCH_SIZES, st.integers(1, 60))
def test_gather_patches_returns_zero_padded_columns(shape, patch_size, count):
    planes = make_random_planes(shape)
    patch = choose_patch_shape(patch_size, planes)
    patches = sliding_window_view(planes, patch[1:], (1, 2))
    rng = np.random.default_rng(0)
    rows = rng.integers(patches.shape[1], size=count)
    cols = rng.integers(patches.shape[2], size=count)

    matrix = compiled_gather_patches(planes, rows * shape[2] + cols, patch, 64)

    expected = patches[:, rows, cols].swapaxes(0, 1).reshape(count, -1)
    assert_array_equal(matrix.T, np.pad(expected, ((0, 0), (0, -expected.shape[1] % 64))))

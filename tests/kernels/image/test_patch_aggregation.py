import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from kernels.image.patch_aggregation import add_patch, add_strips, allocate_strips
from kernels.image.patch_matching import choose_patch_shape, make_reference_grid
from kernels.image.planes import allocate_planes
from kernels.runtime.jit import kernel

compiled_add_patch = kernel(add_patch)

SHAPES = st.tuples(st.integers(1, 3), st.integers(1, 50), st.integers(1, 50))


@given(SHAPES, st.integers(1, 18), st.integers(1, 9))
def test_aggregated_grid_matches_direct_sum_and_covers_image(shape, patch_size, stride):
    depth, height, width = shape
    planes = allocate_planes(shape)
    patch = choose_patch_shape(patch_size, planes)
    references = make_reference_grid(planes, patch, stride, shift=(1, 2))
    values = allocate_planes(patch, np.random.default_rng(0).integers(1, 4, patch))
    first_plane = 1
    sums = np.zeros((first_plane + depth, height, width), np.float32)
    expected = np.zeros_like(sums)

    strips = allocate_strips(sums.shape, references, patch, window_size=8, batch_size=10)
    for index, (row, col) in enumerate(references):
        batch = strips.batch_bounds.searchsorted(index, "right") - 1
        compiled_add_patch(strips, batch, first_plane, row * width + col, patch, values, 0)
        expected[first_plane:, row : row + patch.height, col : col + patch.width] += values
    add_strips(strips, sums)

    assert_array_equal(sums, expected)
    assert sums[first_plane:].all()

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from kernels.tensor.unfolding_shrinkage import shrink_unfoldings


def unfold_tensor(tensor, axis):
    return tensor.swapaxes(0, axis).reshape(tensor.shape[axis], -1)


@given(
    st.sampled_from([(3, 1), (30, 2, 4), (5, 6, 7, 2), (70, 60, 50), (9000, 5, 4)]),
    st.floats(0.1, 3),
    st.integers(0, 2),
)
def test_shrinkage_of_each_unfolding_matches_full_svd(shape, threshold, unpenalized_count):
    tensor = np.random.default_rng(0).standard_normal(shape)
    results = [tensor.copy() for _ in shape]
    shrink_unfoldings(results, [threshold] * tensor.ndim, [unpenalized_count] * tensor.ndim)
    for axis, result in enumerate(results):
        left, singular_values, right = np.linalg.svd(unfold_tensor(tensor, axis), full_matrices=False)
        is_dropped = singular_values <= threshold
        singular_values[unpenalized_count:] -= threshold
        singular_values[is_dropped] = 0
        assert np.abs(unfold_tensor(result, axis) - left * singular_values @ right).max() < 1e-8

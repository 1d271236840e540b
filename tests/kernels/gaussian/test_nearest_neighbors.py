import numpy as np
from hypothesis import given
from numpy.testing import assert_allclose

from kernels.gaussian.nearest_neighbors import compute_local_moments
from tests.gaussian_reference import compute_conditional_gaussian
from tests.support import draw_incomplete_array

REFERENCE_COUNT = 45
NEIGHBOR_COUNT = 9


@given(draw_incomplete_array(37))
def test_local_moments_match_brute_force_search(case):
    incomplete, rng = case
    row_count, dim = incomplete.shape
    known = ~np.isnan(incomplete)
    initial_estimate = np.nan_to_num(incomplete)
    reference = rng.standard_normal((REFERENCE_COUNT, dim))
    reference_indices = rng.integers(-1, REFERENCE_COUNT, row_count)

    means, variances = compute_local_moments(
        initial_estimate, known, reference_indices, reference, np.eye(dim), NEIGHBOR_COUNT
    )

    for i, row in enumerate(incomplete):
        distances = (reference - initial_estimate[i]) ** 2 @ np.where(known[i], 1, 0.5)
        order = np.argsort(distances)
        neighbors = reference[order[order != reference_indices[i]][:NEIGHBOR_COUNT]]
        local_covariance = 0.65 * np.cov(neighbors.T, bias=True) + 0.35 * np.eye(dim)
        mean, covariance = compute_conditional_gaussian(row, neighbors.mean(axis=0), local_covariance)
        missing = ~known[i]
        expected_mean = mean.clip(reference.min(axis=0)[missing], reference.max(axis=0)[missing])
        assert_allclose(means[i, missing], expected_mean, atol=2e-3)
        assert_allclose(variances[i, missing], covariance.diagonal(), atol=2e-3)

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from kernels.gaussian.cholesky_conditioning import PIVOT_BLOCK_SIZE, condition_gaussian, fit_gaussian
from kernels.runtime.jit import kernel

compiled_condition_gaussian = kernel(condition_gaussian)
compiled_fit_gaussian = kernel(fit_gaussian)

DIMENSIONS = st.sampled_from([32, 64, 96])
SEEDS = st.integers(0, 1000)


def to_column_major(array):
    return np.array(array, np.float32, order="F")


@given(DIMENSIONS, st.integers(2, 3), st.floats(0, 1), SEEDS)
def test_condition_gaussian_matches_closed_form(dim, layer_count, known_fraction, seed):
    rng = np.random.default_rng(seed)
    factor = rng.standard_normal((dim, 20))
    covariance = factor @ factor.T + np.eye(dim)
    values, prior_means = rng.standard_normal((2, dim, layer_count))
    known = np.flatnonzero(rng.random(dim) < known_fraction)
    means = to_column_major(prior_means)
    variances = to_column_major(covariance.diagonal())
    workspace = to_column_major(np.full((dim, known.size + PIVOT_BLOCK_SIZE), np.nan))

    compiled_condition_gaussian(
        to_column_major(covariance), 1.0, known, to_column_major(values), means, variances, workspace
    )

    gain = np.linalg.solve(covariance[np.ix_(known, known)], covariance[known]).T
    assert_allclose(means, prior_means + gain @ (values - prior_means)[known], atol=1e-3)
    assert_allclose(variances, (covariance - gain @ covariance[known]).diagonal(), atol=1e-3)


@given(DIMENSIONS, st.integers(2, 40), SEEDS)
def test_fit_gaussian_matches_numpy_weighted_moments(dim, sample_count, seed):
    rng = np.random.default_rng(seed)
    layers = rng.standard_normal((3, dim, sample_count)) + 5
    weights = rng.random(sample_count) + 0.1
    samples = to_column_major(np.hstack(layers))

    means, covariance = compiled_fit_gaussian(samples, to_column_major(weights), 2 * sample_count)

    expected_covariance = sum(np.cov(layer, aweights=weights, ddof=0) for layer in layers[:2])
    assert_allclose(means.T, np.average(layers, axis=2, weights=weights), atol=1e-4)
    assert_allclose(covariance, expected_covariance, atol=1e-4)

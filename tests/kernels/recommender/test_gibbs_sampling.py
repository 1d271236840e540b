import numpy as np
from numpy.linalg import inv, norm, solve
from numpy.testing import assert_allclose

from kernels.data.compressed_rows import build_csr_and_csc
from kernels.recommender.gibbs_sampling import sample_posterior_rows
from kernels.runtime.simd import pad_columns
from rankfill import observe


def test_sampled_rows_have_posterior_mean_and_covariance():
    rng = np.random.default_rng(0)
    row_count = 20_000
    rank = 3
    design = rng.standard_normal((5, rank))
    values = rng.standard_normal(5)
    prior_mean = rng.standard_normal(rank)
    prior_precision = np.eye(rank) + 0.5
    observed = observe(np.tile(values, (row_count, 1)))
    rows, _ = build_csr_and_csc(observed, None, np.float32)
    padded_precision = np.zeros((4, 8), np.float32)
    padded_precision[:rank, :rank] = prior_precision
    means = pad_columns(np.tile(prior_mean, (row_count, 1)), 8, np.float32)
    draws = pad_columns(rng.standard_normal((row_count, rank)), 8, np.float32)
    padded_design = pad_columns(design, 8, np.float32)

    sample_posterior_rows(np.array([0, row_count]), rows, padded_design, rank, padded_precision, means, draws)

    precision = prior_precision + design.T @ design
    expected_mean = solve(precision, design.T @ values / observed.scale + prior_precision @ prior_mean)
    assert_allclose(means[7, :rank], expected_mean, atol=1e-5)
    assert_allclose(np.cov(draws[:, :rank].T), inv(precision), atol=0.03 * norm(inv(precision), 2))

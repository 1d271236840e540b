"""Weighted singular value shrinkage, against a full SVD and a random search."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from kernels.matrix.partial_svd import DenseMatrix, LowRankPlusSparse
from kernels.spectral.thresholding import Shrinkage
from rankfill import LowRank, observe
from tests.support import draw_incomplete_array, make_low_rank_problem


def make_random_low_rank(shape, rank, rng):
    return LowRank(rng.standard_normal((shape[0], rank)), rng.standard_normal((shape[1], rank)))


def assert_shrinkage_matches_full_svd(data, low_rank, threshold, leading_weights):
    """Shrink `low_rank` plus the zero-filled `data`. The last of `leading_weights` applies to later terms."""
    u, s, vt = np.linalg.svd(np.nan_to_num(data) + low_rank.left @ low_rank.right.T, full_matrices=False)
    if leading_weights is None:
        weights = np.ones(s.size)
        compute_weights = None
    else:
        weights = np.pad(leading_weights, (0, s.size), mode="edge")[: s.size]

        def compute_weights(singular_values):
            return weights[: singular_values.size]

    matrix = LowRankPlusSparse(low_rank, observe(data), data[~np.isnan(data)])
    shrink = Shrinkage(LowRank.zeros(data.shape), np.random.default_rng(0))
    for _ in range(3):  # Each call warm-starts from the previous subspace.
        result = shrink(matrix, threshold, compute_weights, accuracy=1e-9)
    assert_allclose(result.to_dense(), (u * np.maximum(s - threshold * weights, 0)) @ vt, atol=1e-7)


@given(draw_incomplete_array(), st.floats(0, 6), st.sampled_from([None, np.array([0, 0.5, 1])]))
def test_dense_shrinkage_matches_full_svd(problem, threshold, leading_weights):
    data, rng = problem
    low_rank = make_random_low_rank(data.shape, 2, rng)
    assert_shrinkage_matches_full_svd(data, low_rank, threshold, leading_weights)


@pytest.mark.parametrize("leading_weights", [None, np.array([0, 0, 0.5, 1])])
def test_partial_svd_shrinkage_matches_full_svd(leading_weights, monkeypatch):
    monkeypatch.delattr(LowRankPlusSparse, "to_dense")
    _, data = make_low_rank_problem(500, 400, 2, 0.05)
    low_rank = make_random_low_rank(data.shape, 15, np.random.default_rng(1))
    assert_shrinkage_matches_full_svd(data, low_rank, 100, leading_weights)


@given(st.integers(0, 1000))
def test_shrinkage_attains_minimum_found_by_random_search(seed):
    rng = np.random.default_rng(seed)
    matrix = rng.standard_normal((2, 2))
    weights = np.sort(rng.random(2))

    def compute_objective(candidates):
        squared_distances = np.sum((candidates - matrix) ** 2, axis=(-2, -1))
        return squared_distances / 2 + np.linalg.svd(candidates, compute_uv=False) @ weights

    best_candidate = matrix
    for radius in np.geomspace(2, 1e-3, 12):
        candidates = best_candidate + radius * rng.standard_normal((500, 2, 2))
        best_candidate = candidates[compute_objective(candidates).argmin()]
    search_minimum = compute_objective(best_candidate)

    shrink = Shrinkage(LowRank.zeros(matrix.shape), rng)
    result = shrink(DenseMatrix(matrix), 1, lambda singular_values: weights, accuracy=0)
    assert search_minimum - 0.02 < compute_objective(result.to_dense()) <= search_minimum

"""`estimate_rank`, and completion at the estimated rank by `auto_rank_riemannian`."""

import numpy as np
import pytest

from rankfill import auto_rank_riemannian, estimate_rank
from tests.support import compute_missing_entry_error, make_image_problem, make_low_rank_problem


def make_known_spectrum_data():
    """Return 90% of the entries of a matrix with the singular values 1000, 500, 200 and 100."""
    rng = np.random.default_rng(0)
    u, _ = np.linalg.qr(rng.standard_normal((60, 4)))
    v, _ = np.linalg.qr(rng.standard_normal((50, 4)))
    return np.where(rng.random((60, 50)) < 0.9, (u * [1000, 500, 200, 100]) @ v.T, np.nan)


@pytest.mark.parametrize("noise", [0, 0.05])
@pytest.mark.parametrize("positive", [False, True])
def test_estimate_rank_finds_true_rank(positive, noise):
    true_ranks = list(range(2, 16))
    estimated_ranks = []
    for rank in true_ranks:
        _, data = make_low_rank_problem(200, 200, rank, 0.4, noise=noise, positive=positive, seed=900 + rank)
        estimated_ranks.append(estimate_rank(data))
    assert estimated_ranks == true_ranks


@pytest.mark.parametrize(("threshold", "expected_rank"), [(50, 4), (150, 3), (300, 2), (5000, 1)])
def test_estimate_rank_counts_terms_above_threshold(threshold, expected_rank):
    assert estimate_rank(make_known_spectrum_data(), threshold=threshold, penalty=10) == expected_rank


def test_estimate_rank_is_bounded_by_max_rank():
    assert estimate_rank(make_known_spectrum_data(), max_rank=2) == 2


def test_estimate_rank_returns_one_for_pure_noise():
    _, data = make_low_rank_problem(100, 80, 1, noise=100)
    assert estimate_rank(data) == 1


def test_auto_rank_riemannian_recovers_rank_and_entries():
    truth, data = make_low_rank_problem(150, 120, 7, 0.35)
    result = auto_rank_riemannian(data)
    assert result.model.rank == 7
    assert compute_missing_entry_error(result, truth, data) < 1e-6


def test_auto_rank_riemannian_does_not_overfit_image_without_spectral_gap():
    truth, data = make_image_problem(200, 0.4)
    assert compute_missing_entry_error(auto_rank_riemannian(data), truth, data) < 0.2

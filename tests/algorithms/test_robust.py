"""robust_als and robust_pca on data with outliers."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import coo_array

import rankfill
from kernels.data.compressed_rows import build_csr_and_csc
from kernels.factorization.robust_restarts import compute_cauchy_losses, resample_worst_rows
from tests.support import compute_missing_entry_error, make_low_rank_problem

both_solvers = pytest.mark.parametrize(
    "solve", [rankfill.robust_als, lambda data, rank: rankfill.robust_pca(data)], ids=["als", "pca"]
)


def add_outliers(data, fraction, *, one_sided=False, seed=1):
    """Return `data` with errors of 5 to 15 standard deviations in `fraction` of the entries, and a mask."""
    rng = np.random.default_rng(seed)
    outlier_mask = (rng.random(data.shape) < fraction) & ~np.isnan(data)
    signs = 1 if one_sided else rng.choice([-1, 1], data.shape)
    return data + outlier_mask * signs * rng.uniform(5, 15, data.shape) * np.nanstd(data), outlier_mask


@both_solvers
@pytest.mark.parametrize(("fraction", "one_sided"), [(0, False), (0.05, False), (0.2, False), (0.2, True)])
def test_error_is_near_that_of_least_squares_without_outliers(solve, fraction, one_sided):
    truth, data = make_low_rank_problem(150, 120, 5, 0.5, noise=0.01)
    result = solve(add_outliers(data, fraction, one_sided=one_sided)[0], 5)
    reference_error = compute_missing_entry_error(rankfill.als(data, 5, ridge=0), truth, data)
    assert result.converged
    assert compute_missing_entry_error(result, truth, data) < 1.25 * reference_error


@both_solvers
def test_exact_data_is_split_into_low_rank_and_sparse_parts(solve):
    truth, data = make_low_rank_problem(100, 80, 3, 0.5)
    corrupted, outlier_mask = add_outliers(data, 0.1)
    indices = np.nonzero(~np.isnan(data))
    result = solve(coo_array((corrupted[indices], indices), shape=data.shape), 3)
    sparse_part = result.model.sparse.toarray()
    assert result.model.rank == 3
    assert_allclose(result.to_dense(), truth, atol=1e-5)
    assert_array_equal(sparse_part != 0, outlier_mask)
    assert_allclose(sparse_part, np.nan_to_num(corrupted - data), atol=1e-5)
    assert_array_equal(result.filled()[indices], corrupted[indices])


@both_solvers
@pytest.mark.parametrize(
    ("value", "dtype"),
    [(-9999, float), (1e9, float), (1e300, float), (1e9, np.float32), (9.97e36, np.float32)],
)
def test_magnitude_of_an_outlier_does_not_affect_accuracy(solve, value, dtype):
    truth, data = make_low_rank_problem(60, 50)
    data[4, 5] = value
    result = solve(data.astype(dtype), 2)
    assert result.converged
    assert_allclose(result.to_dense(), truth, atol=1e-5)


@both_solvers
def test_large_offset_does_not_affect_accuracy(solve):
    truth, data = make_low_rank_problem(80, 60, noise=0.01)
    result = solve(add_outliers(data, 0.05)[0] + 1e9, 3)
    assert result.converged
    assert np.sqrt(np.mean((result.to_dense() - 1e9 - truth) ** 2)) < 0.01


@both_solvers
@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize(
    ("m", "n", "rank", "density"), [(120, 60, 5, 0.2), (30, 20, 2, 0.5), (100, 12, 2, 0.6)]
)
def test_small_noisy_data_is_fitted_better_than_by_column_means(solve, m, n, rank, density, offset):
    truth, data = make_low_rank_problem(m, n, rank, density, noise=0.7)
    result = solve(data + offset, rank + (offset != 0))
    missing_mask = np.isnan(data)
    error = np.linalg.norm((result.to_dense() - offset - truth)[missing_mask])
    assert result.converged
    assert error < np.linalg.norm((np.nanmean(data, axis=0) - truth)[missing_mask])


@both_solvers
def test_column_with_larger_units_has_few_outliers(solve):
    _, data = make_low_rank_problem(200, 20, noise=0.05, density=0.8)
    data[:, 3] *= 100
    assert np.count_nonzero(solve(data, 3).model.outlier_cols == 3) < 10


@both_solvers
@pytest.mark.parametrize("noise", [0, 0.01])
def test_fold_in_excludes_and_reports_outliers_of_new_rows(solve, noise):
    truth, data = make_low_rank_problem(90, 50, noise=noise)
    new_rows, outlier_mask = add_outliers(data[80:], 0.1)
    new_rows[0, 0] = 1e9
    outlier_mask[0, 0] = True
    result = solve(add_outliers(data[:80], 0.05)[0], 2).for_rows(new_rows)
    assert_allclose(result.to_dense(), truth[80:], atol=1e-5 + 5 * noise)
    assert_array_equal(np.abs(result.model.sparse.toarray()) > 1, outlier_mask)


@both_solvers
def test_sparse_part_survives_empty_row_and_save(solve, tmp_path):
    _, data = make_low_rank_problem()
    data[3] = np.nan
    data[4, 5] = -9999
    with pytest.warns(rankfill.UndeterminedWarning):
        result = solve(data, 2)
    rankfill.save(result, tmp_path / "result.npz")
    loaded = rankfill.load(tmp_path / "result.npz")
    assert loaded.model.sparse.toarray()[4, 5] + loaded.predict(4, 5) == pytest.approx(-9999)


def test_resampling_corrects_a_row_that_follows_its_outliers():
    rng = np.random.default_rng(0)
    left = rng.normal(size=(20, 2))
    right = rng.normal(size=(30, 2))
    data = left @ right.T
    data[3, :10] = right[:10] @ [3, -3]
    observed = rankfill.observe(data)
    right /= observed.scale
    estimate = left.copy()
    estimate[3] = [3, -3]
    losses = compute_cauchy_losses(data / observed.scale - estimate @ right.T, 1e-6).sum(axis=1)
    rows, _ = build_csr_and_csc(observed, None, float)
    assert resample_worst_rows(rows, estimate, right, losses, 1e-6, rng)
    assert_allclose(estimate, left, atol=1e-6)


def test_robust_als_with_overestimated_rank_fits_no_outlier():
    truth, data = make_low_rank_problem(120, 100, 3, 0.5)
    assert_allclose(rankfill.robust_als(add_outliers(data, 0.05)[0], 6).to_dense(), truth, atol=1e-4)


def test_robust_pca_removes_term_that_fits_outliers_of_one_row():
    truth, data = make_low_rank_problem(100, 80, 3, 0.3, noise=0.01, seed=5)
    result = rankfill.robust_pca(add_outliers(data, 0.2, one_sided=True, seed=105)[0])
    assert result.model.rank == 3
    assert compute_missing_entry_error(result, truth, data) < 0.01


def test_robust_pca_finds_terms_of_very_different_norms():
    rng = np.random.default_rng(0)
    truth = rng.normal(size=(100, 3)) * [1, 1e-2, 1e-4] @ rng.normal(size=(3, 80))
    data, _ = add_outliers(np.where(rng.random(truth.shape) < 0.6, truth, np.nan), 0.05)
    assert_allclose(rankfill.robust_pca(data).to_dense(), truth, atol=1e-6)


@pytest.mark.parametrize(("noise", "sparse_weight"), [(0, None), (0.1, None), (0.1, 0.2)])
def test_plain_robust_pca_attains_the_optimum_of_cvxpy(noise, sparse_weight):
    cvxpy = pytest.importorskip("cvxpy")
    _, data = make_low_rank_problem(16, 12, density=0.8, noise=noise)
    data, _ = add_outliers(data, 0.05)
    observed_mask = ~np.isnan(data)
    weight = sparse_weight or 1 / np.sqrt(observed_mask.mean() * 16)
    low_rank = cvxpy.Variable(data.shape)
    residuals = cvxpy.multiply(observed_mask, np.nan_to_num(data) - low_rank)
    objective = cvxpy.normNuc(low_rank) + weight * cvxpy.sum(cvxpy.abs(residuals))
    expected = cvxpy.Problem(cvxpy.Minimize(objective)).solve(solver="CLARABEL")
    result = rankfill.robust_pca(data, sparse_weight=sparse_weight, plain=True)
    low_rank.value = result.to_dense()
    assert result.converged
    assert objective.value == pytest.approx(expected, rel=1e-5)
    assert_allclose((result.to_dense() + result.model.sparse)[observed_mask], data[observed_mask], atol=1e-3)


@pytest.mark.parametrize("sparse_weight", [0, -1, np.nan])
def test_invalid_sparse_weight_raises_value_error(sparse_weight):
    with pytest.raises(ValueError, match="sparse_weight"):
        rankfill.robust_pca(np.eye(3), sparse_weight=sparse_weight)

import tracemalloc

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from numpy.linalg import norm, svd
from numpy.testing import assert_allclose

import hangzhou_metro
from _images import compute_psnr, load_images
from _tensors import drop_random_entries, make_random_train
from rankfill import CP, TensorTrain, UndeterminedWarning, halrtc, observe, tt_als, tt_core_nuclear
from tests.support import SOLVERS, compute_missing_entry_error

tensor_solvers = pytest.mark.parametrize(
    "solve", [solver for solver in SOLVERS if solver.is_tensor_solver], ids=lambda solver: solver.name
)


def make_rank_two_tensor(shape):
    rng = np.random.default_rng(0)
    return CP(tuple(rng.standard_normal((length, 2)) for length in shape)).to_dense()


@tensor_solvers
@pytest.mark.parametrize("shape", [(14, 15, 16), (9, 8, 9, 10), (12, 1, 13, 14)])
def test_defaults_recover_higher_order_tensors(solve, shape):
    truth = 1e4 * make_rank_two_tensor(shape)
    data = drop_random_entries(truth, 0.7)
    # The t-SVD uses the low rank of the first two axes only, which are short in the four-way shapes.
    max_error = 0.15 if solve.name == "tsvd_nuclear" and len(shape) == 4 else 0.01
    assert compute_missing_entry_error(solve(data), truth, data) < max_error


@tensor_solvers
def test_empty_slice_gets_mean_of_other_slices_with_one_warning(solve):
    data = drop_random_entries(make_rank_two_tensor((8, 9, 10)), 0.7)
    data[:, :, 3] = np.nan
    with pytest.warns(UndeterminedWarning, match="72 entries.*1 empty slice along axis 2") as caught:
        dense = solve(data).to_dense()
    assert len(caught) == 1
    assert_allclose(dense[..., 3], np.delete(dense, 3, axis=2).mean(axis=2), atol=1e-9)


def test_plain_tt_core_nuclear_matches_dense_admm():
    data = drop_random_entries(np.random.default_rng(1).random((4, 5, 3)), 0.7)
    data /= np.nanmax(data)
    cores = list(TensorTrain.make_random(data.shape, (1, 2, 2, 1), np.random.default_rng(0)).cores)
    copies = [np.zeros((3, *core.shape)) for core in cores]
    duals = [np.zeros((3, *core.shape)) for core in cores]
    filled = np.nan_to_num(data, nan=np.nanmean(data))
    data_weight = 2.0
    rho = 1e-3
    for _ in range(60):
        for n, core in enumerate(cores):
            basis = np.eye(core.size).reshape(-1, *core.shape)
            design = np.array(
                [
                    np.einsum("aib,bjc,ckd->ijk", *cores[:n], element, *cores[n + 1 :]).ravel()
                    for element in basis
                ]
            )
            target = data_weight * design @ filled.ravel() + (rho * copies[n] + duals[n]).sum(axis=0).ravel()
            gram = data_weight * design @ design.T + 3 * rho * np.eye(len(design))
            cores[n] = np.linalg.solve(gram, target).reshape(core.shape)
            for axis in range(3):
                transposed = np.moveaxis(cores[n] - duals[n][axis] / rho, axis, 0)
                left, singular_values, right = svd(
                    transposed.reshape(len(transposed), -1), full_matrices=False
                )
                thresholded = left * (singular_values - 0.1 / rho).clip(0) @ right
                copies[n][axis] = np.moveaxis(thresholded.reshape(transposed.shape), 0, axis)
            duals[n] += rho * (copies[n] - cores[n])
        filled = np.where(np.isnan(data), np.einsum("aib,bjc,ckd->ijk", *cores), data)
        rho = 1.1 * rho
    result = tt_core_nuclear(
        data, 2, penalty=0.1 / data_weight, plain=True, callback=lambda result: result.n_iter == 60
    )
    assert_allclose(result.filled(), filled, atol=1e-7)


def test_tt_core_nuclear_reaches_expected_psnr_on_lena(data_directory):
    truth = load_images(["lena_colour"], color=True)[0].pixels
    assert compute_psnr(truth, tt_core_nuclear(drop_random_entries(truth, 0.2), 25).filled()) > 24.7


def test_halrtc_matches_convex_solver():
    data = drop_random_entries(make_rank_two_tensor((4, 5, 3)), 0.6)
    weights = [0.5, 0.3, 0.2]
    variable = cp.Variable(data.size)
    flat_indices = np.arange(data.size).reshape(data.shape)
    is_observed = ~np.isnan(data)
    unfoldings = [
        np.moveaxis(flat_indices, axis, 0).reshape(length, -1) for axis, length in enumerate(data.shape)
    ]
    cost = sum(
        weight * cp.normNuc(variable[unfolding.ravel()].reshape(unfolding.shape, "C"))
        for weight, unfolding in zip(weights, unfoldings, strict=True)
    )
    cp.Problem(cp.Minimize(cost), [variable[flat_indices[is_observed]] == data[is_observed]]).solve(
        cp.CLARABEL
    )
    assert_allclose(halrtc(data, weights=weights, growth=1.01).to_dense().ravel(), variable.value, atol=2e-3)


def test_hangzhou_errors_match_published_values(data_directory, tmp_path):
    hangzhou_metro.main(["--out", str(tmp_path)])
    table = pd.read_csv(tmp_path / "hangzhou_metro.csv").dropna()
    assert len(table) == 3
    assert_allclose(table[["mape", "rmse"]], table[["printed_mape", "printed_rmse"]], rtol=2e-5)


@pytest.mark.parametrize("noise", [0, 0.1])
def test_tt_als_finds_rank_of_each_bond(noise):
    rng = np.random.default_rng(2)
    truth = TensorTrain.make_random((12, 13, 14, 11), (1, 2, 4, 3, 1), rng, 1).to_dense()
    data = drop_random_entries(rng.normal(truth, noise), 0.3)
    result = tt_als(data)
    assert result.model.ranks == (1, 2, 4, 3, 1)
    assert compute_missing_entry_error(result, truth, data) < 1e-5 + noise / 2


def test_tt_als_with_ridge_reaches_stationary_point():
    data = drop_random_entries(np.random.default_rng(0).normal(make_rank_two_tensor((7, 8, 9)), 0.3), 0.6)
    result = tt_als(data, 2, ridge=0.2, tol=1e-12)
    descent = np.nan_to_num(data - result.to_dense()) - 0.2 * np.isfinite(data).mean() * result.to_dense()
    first_core, _, last_core = result.model.cores
    assert norm(np.einsum("ijk,aib,ckd->bjc", descent, first_core, last_core)) < 1e-4 * norm(
        first_core
    ) * norm(last_core)


def test_tt_als_fits_all_entries_after_subsample():
    truth = make_random_train((30, 30, 30), 2).to_dense()
    data = np.random.default_rng(0).normal(truth, 0.1 * truth.std())
    # The relative error of a fit to the subsample alone is 0.02.
    assert norm(tt_als(data, 2).to_dense() - truth) < 0.012 * norm(truth)


def test_tt_als_recovers_large_tensor_without_forming_it():
    rng = np.random.default_rng(0)
    truth = make_random_train((30,) * 5, 2)
    indices = np.unravel_index(np.unique(rng.integers(30**5, size=100_000)), truth.shape)
    tt_als(np.ones((3, 3, 3)), 1)
    tracemalloc.start()
    try:
        result = tt_als(observe(truth.predict(*indices), at=indices, shape=truth.shape), 2)
        assert tracemalloc.get_traced_memory()[1] < 8 * 30**5 / 3
    finally:
        tracemalloc.stop()
    assert result.model.compute_distance(truth) < 1e-5 * truth.compute_magnitude() * 30**2.5


@pytest.mark.parametrize("seed", [2, 3])
def test_tt_core_nuclear_removes_redundant_components(seed):
    truth = make_random_train((30, 30, 30), 5, seed).to_dense()
    data = drop_random_entries(truth, 0.1, seed)
    result = tt_core_nuclear(data, 8)
    assert compute_missing_entry_error(result, truth, data) < 1e-4
    assert result.model.ranks == (1, 8, 8, 1)

"""tucker, cp_wopt, fbcp, tsvd_nuclear and stdc: recovery, noise, and their updates against dense oracles."""

import warnings

import cvxpy as cp
import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose

from algorithms.stdc import _build_chain_laplacian, _solve_stdc_core, _update_stdc_factor
from kernels.tensor.cp_als import CPALSState
from kernels.tensor.shrinkage_sweeps import SweepSettings
from kernels.tensor.tucker_als import TuckerALSState
from kernels.tensor.variational_cp import CPPosterior, VariationalCPState
from rankfill import CP, ConvergenceWarning, Tucker, cp_wopt, fbcp, observe, stdc, tsvd_nuclear, tucker
from tests.support import SOLVERS, compute_missing_entry_error, make_image_problem

NAMES = ["tucker", "cp_wopt", "fbcp", "tsvd_nuclear", "stdc"]
# At the lower density the index trees have one leaf for each entry, and at the higher one for each fiber.
both_tree_layouts = pytest.mark.parametrize(("shape", "density"), [((5, 6, 7), 0.7), ((9, 10, 11), 0.08)])


def make_cp_problem(shape, rank, density, *, noise=0.0, offset=0.0, seed=0):
    rng = np.random.default_rng(seed)
    truth = np.einsum("ir,jr,kr->ijk", *(rng.standard_normal((length, rank)) for length in shape))
    truth = truth / truth.std() + offset
    return truth, np.where(rng.random(shape) < density, truth + noise * rng.standard_normal(shape), np.nan)


def expand_tucker(core, factors):
    return np.einsum("abc,ia,jb,kc->ijk", core, *factors)


def make_tucker_model(shape, ranks):
    rng = np.random.default_rng(1)
    factors = tuple(np.linalg.qr(rng.standard_normal(size)).Q for size in zip(shape, ranks, strict=True))
    return Tucker(rng.standard_normal(ranks), factors)


def solve_masked_least_squares(linear_map, parameter_shape, data, ridge=0.0):
    """Return the ridge regression of the observed entries on the explicit matrix of `linear_map`."""
    is_observed = ~np.isnan(data)
    basis = np.eye(np.prod(parameter_shape)).reshape(-1, *parameter_shape)
    design = np.array([linear_map(element)[is_observed] for element in basis])
    gram = design @ design.T + ridge * np.eye(len(design))
    return np.linalg.solve(gram, design @ data[is_observed]).reshape(parameter_shape)


def test_tucker_model_matches_dense_contraction():
    model = make_tucker_model((5, 6, 7), (2, 4, 3))
    expected = expand_tucker(model.core, model.factors)
    assert_allclose(model.to_dense(), expected)
    assert_allclose(model.predict(*np.indices(model.shape).reshape(3, -1)), expected.ravel())
    assert model.compute_magnitude() == pytest.approx(np.sqrt(np.mean(expected**2)))


def test_tucker_model_rejects_mismatched_factors():
    with pytest.raises(ValueError, match="column counts"):
        Tucker(np.ones((2, 3)), (np.ones((4, 2)), np.ones((4, 2))))


@both_tree_layouts
def test_tucker_core_steps_converge_to_ridge_regression(shape, density):
    observed = observe(make_cp_problem(shape, 3, density)[1])
    model = make_tucker_model(shape, (2, 3, 2))
    state = TuckerALSState(observed, model.ranks)
    core = model.core
    for _ in range(60):
        core = state._refit_core(core, list(model.factors), np.full(model.ranks, 0.5))[0]
    data = observed.to_dense_with_mask(np.nan)[0]
    expected = solve_masked_least_squares(
        lambda core: expand_tucker(core, model.factors), model.ranks, data, 0.5 * observed.density
    )
    assert_allclose(core, expected, atol=1e-6)


def test_tucker_of_complete_matrix_is_truncated_svd():
    rng = np.random.default_rng(0)
    matrix = rng.standard_normal((20, 2)) @ rng.standard_normal((2, 15)) + 1e-3 * rng.standard_normal(
        (20, 15)
    )
    u, singular_values, v_transposed = np.linalg.svd(matrix)
    expected = u[:, :2] * singular_values[:2] @ v_transposed[:2]
    assert_allclose(tucker(matrix, 2).to_dense(), expected, atol=1e-4)


def test_tucker_recovers_unequal_ranks_from_few_entries():
    truth = make_tucker_model((30, 25, 20), (2, 4, 3)).to_dense()
    data = np.where(np.random.default_rng(0).random(truth.shape) < 0.08, truth, np.nan)
    result = tucker(data, (2, 4, 3))
    assert result.model.ranks == (2, 4, 3)
    assert compute_missing_entry_error(result, truth, data) < 1e-4


def test_tucker_reduces_rank_above_product_of_others():
    assert tucker(make_cp_problem((8, 8, 8), 1, 0.8)[1], (1, 2, 5)).model.ranks == (1, 2, 2)


@pytest.mark.parametrize(("ranks", "message"), [((2, 2), "each of the 3 axes"), ((2, 9, 2), r"ranks\[1\]")])
def test_tucker_rejects_invalid_ranks(ranks, message):
    with pytest.raises(ValueError, match=message):
        tucker(np.ones((4, 4, 4)), ranks)


@both_tree_layouts
def test_cp_sweep_matches_dense_ridge_regressions(shape, density):
    observed = observe(make_cp_problem(shape, 3, density)[1])
    data = observed.to_dense_with_mask(np.nan)[0]
    factors = list(make_tucker_model(shape, (2, 2, 2)).factors)
    # The large variance puts every ridge at its limit.
    sweep = CPALSState(observed, 2).run_sweep(CP(tuple(factors)), SweepSettings(1e9, 0.3, 1.0, np.float64))
    for axis in range(3):
        factors = [factor / norm(factor, axis=0) for factor in factors]

        def expand_factor(factor, axis=axis, factors=factors):
            return np.einsum("ir,jr,kr->ijk", *factors[:axis], factor, *factors[axis + 1 :])

        factors[axis] = solve_masked_least_squares(
            expand_factor, factors[axis].shape, data, 0.3 * observed.density
        )
    expected = np.einsum("ir,jr,kr->ijk", *factors)
    assert_allclose(sweep.model.to_dense(), expected, atol=1e-8)
    assert sweep.squared_residual == pytest.approx(np.nansum((data - expected) ** 2))


@pytest.mark.parametrize("seed", range(3))
def test_cp_wopt_recovers_tensor_from_few_entries(seed):
    truth, data = make_cp_problem((30, 30, 30), 5, 0.06, seed=seed)
    assert compute_missing_entry_error(cp_wopt(data, 5), truth, data) < 1e-4


@pytest.mark.parametrize("seed", range(4))
def test_cp_wopt_finds_weak_components(seed):
    rng = np.random.default_rng(seed)
    truth = np.einsum("r,ir,jr,kr->ijk", 0.5 ** np.arange(5), *rng.standard_normal((3, 30, 5)))
    noisy = truth + 0.01 * rng.standard_normal(truth.shape)
    data = np.where(rng.random(truth.shape) < 0.2, noisy, np.nan)
    assert compute_missing_entry_error(cp_wopt(data, 5), truth, data) < 0.01


def test_plain_cp_wopt_recovers_tensor():
    truth, data = make_cp_problem((12, 13, 14), 2, 0.6)
    assert compute_missing_entry_error(cp_wopt(data, 2, plain=True), truth, data) < 1e-4


@pytest.mark.parametrize("solve", [tucker, cp_wopt])
def test_more_parameters_than_entries_is_not_converged(solve):
    _, data = make_cp_problem((12, 12, 12), 2, 0.1)
    with pytest.warns(ConvergenceWarning, match="Lower the rank"):
        assert not solve(data, 8).converged


def test_cp_local_minimum_is_not_converged():
    truth, data = make_cp_problem((20, 20, 20), 3, 0.04)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        result = cp_wopt(data, 3)
    assert result.converged == (compute_missing_entry_error(result, truth, data) < 0.01)


@pytest.mark.parametrize("solve", [tucker, cp_wopt])
def test_inflated_estimate_is_not_converged(solve):
    rng = np.random.default_rng(0)
    vector = np.repeat([1.0, 5.0], 6)
    truth = np.einsum("i,j,k->ijk", vector, vector, vector)
    data = np.where(truth < 100, truth + 0.01 * rng.standard_normal(truth.shape), np.nan)
    with pytest.warns(ConvergenceWarning, match="much larger at the missing entries") as caught:
        assert not solve(data, 1).converged
    assert caught[0].filename == __file__


def test_tsvd_nuclear_is_offset_equivariant():
    _, data = make_cp_problem((14, 12, 11), 2, 0.7)
    assert_allclose(tsvd_nuclear(data + 1e9).to_dense() - 1e9, tsvd_nuclear(data).to_dense(), atol=1e-3)


@pytest.mark.parametrize(
    "solver", [solver for solver in SOLVERS if solver.name in NAMES], ids=lambda solver: solver.name
)
@pytest.mark.parametrize(("density", "noise", "max_ratio"), [(0.5, 1, 1), (0.15, 5, 1.1)])
def test_noisy_data_is_filled_no_worse_than_by_mean(solver, density, noise, max_ratio):
    truth, data = make_cp_problem((14, 14, 14), 2, density, noise=noise, offset=10)
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        errors = solver(data, 4).to_dense() - truth
    is_missing = np.isnan(data)
    assert norm(errors[is_missing]) < max_ratio * norm((np.nanmean(data) - truth)[is_missing])


@pytest.mark.parametrize("noise", [0, 0.3])
@pytest.mark.parametrize("rank", [1, 3, 6])
def test_fbcp_finds_rank(rank, noise):
    truth, data = make_cp_problem((20, 20, 20), rank, 0.4, noise=noise)
    result = fbcp(data)
    assert result.model.rank == rank
    assert compute_missing_entry_error(result, truth, data) < 1e-3 + noise / 2


def make_posterior(shape, rank):
    rng = np.random.default_rng(2)
    means = [rng.standard_normal((length, rank)) for length in shape]
    covariances = [np.tile(0.1 * np.eye(rank), (length, 1, 1)) for length in shape]
    return CPPosterior(means, covariances, rng.uniform(1, 2, rank), 50.0)


@both_tree_layouts
def test_variational_sweep_matches_dense_updates(shape, density):
    observed = observe(make_cp_problem(shape, 3, density)[1])
    data, mask = observed.to_dense_with_mask()
    posterior = make_posterior(shape, 2)
    means = list(posterior.means)
    moments = [np.einsum("ir,is->irs", mean, mean) + 0.1 * np.eye(2) for mean in means]
    for axis in range(3):
        others = [other for other in range(3) if other != axis]
        grams = np.einsum("ijk,jrs,krs->irs", np.moveaxis(mask, axis, 0), *(moments[k] for k in others))
        projections = np.einsum("ijk,jr,kr->ir", np.moveaxis(data, axis, 0), *(means[k] for k in others))
        covariances = np.linalg.inv(50 * grams + np.diag(posterior.precisions))
        means[axis] = 50 * np.einsum("irs,is->ir", covariances, projections)
        moments[axis] = np.einsum("ir,is->irs", means[axis], means[axis]) + covariances
    expected = np.einsum("ir,jr,kr->ijk", *means)
    expected_error = np.sum(data * (data - 2 * expected)) + np.einsum("ijk,irs,jrs,krs", mask, *moments)
    updated = VariationalCPState(observed).run_sweep(posterior).posterior
    assert_allclose(CP(tuple(updated.means)).to_dense(), expected, atol=1e-9)
    assert updated.noise_precision == pytest.approx(observed.size / expected_error)


def test_variational_lower_bound_increases():
    observed = observe(make_cp_problem((6, 9, 14), 2, 0.6, noise=0.3)[1])
    state = VariationalCPState(observed)
    sweeps = [state.run_sweep(make_posterior(observed.shape, 3))]
    for _ in range(30):
        sweeps.append(state.run_sweep(sweeps[-1].posterior))
    assert (np.diff([sweep.lower_bound for sweep in sweeps]) > -1e-8).all()


@pytest.mark.parametrize("plain", [True, False])
@pytest.mark.parametrize("depth", [3, 4])
def test_tsvd_nuclear_minimizes_nuclear_norm_of_block_circulant_matrix(depth, plain):
    _, data = make_cp_problem((4, 3, depth), 2, 0.7, offset=1)
    slices = [cp.Variable((4, 3)) for _ in range(depth)]
    offset = 0 if plain else cp.Variable()
    circulant = cp.bmat([[slices[i - j] - offset for j in range(depth)] for i in range(depth)])
    constraints = [slices[k][i, j] == data[i, j, k] for i, j, k in np.argwhere(~np.isnan(data))]
    cp.Problem(cp.Minimize(cp.normNuc(circulant)), constraints).solve(cp.CLARABEL)
    expected = np.dstack([variable.value for variable in slices])
    assert_allclose(tsvd_nuclear(data, plain=plain, tol=1e-7).to_dense(), expected, atol=2e-3)


def test_stdc_core_is_ridge_regression():
    rng = np.random.default_rng(0)
    target = rng.standard_normal((3, 4, 5))
    factors = [rng.standard_normal((length, length)) for length in target.shape]
    expected = solve_masked_least_squares(
        lambda core: expand_tucker(core, factors), target.shape, target, 0.2
    )
    assert_allclose(_solve_stdc_core(factors, target, 0.2), expected, atol=1e-9)


def test_stdc_factor_steps_converge_to_convex_solution():
    rng = np.random.default_rng(0)
    core, target = rng.standard_normal((2, 3, 4, 5))
    factors = [np.eye(length) for length in core.shape]
    laplacian = _build_chain_laplacian(4)
    for _ in range(200):
        factors[1] = _update_stdc_factor(core, factors, 1, target, laplacian, 3.0, 0.7)
    variable = cp.Variable((4, 4))
    residual = variable @ np.moveaxis(core, 1, 0).reshape(4, -1) - np.moveaxis(target, 1, 0).reshape(4, -1)
    roughness = sum(cp.quad_form(variable[:, k], cp.psd_wrap(laplacian)) for k in range(4))
    objective = cp.normNuc(variable) + 3.0 / 2 * roughness + 0.7 / 2 * cp.sum_squares(residual)
    cp.Problem(cp.Minimize(objective)).solve(cp.CLARABEL)
    assert_allclose(factors[1], variable.value, atol=1e-3)


def test_stdc_smoothness_improves_image():
    truth, data = make_image_problem(48, 0.3)
    smooth_error = compute_missing_entry_error(stdc(data), truth, data)
    assert smooth_error < 0.9 * compute_missing_entry_error(stdc(data, smoothness=0), truth, data)

"""Run with ``pytest tests/benchmarks``; docs/benchmarks.md shows how to catch a regression."""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose

from _tensors import drop_random_entries
from kernels.linalg.sparse_products import multiply_sparse, multiply_sparse_transposed, sample_product
from kernels.matrix.partial_svd import LowRankPlusSparse
from kernels.matrix.rank_one_updates import run_rank_sweep
from kernels.spectral.thresholding import Shrinkage
from rankfill import (
    CP,
    LowRank,
    LowRankImputer,
    Observed,
    affine_sfm,
    complete,
    diagnose,
    estimate_rank,
    implicit_als,
    inpaint,
    load,
    observe,
    recommend,
    save,
    soft_impute_path,
)
from rankfill.cli.parser import main
from tests.support import (
    SOLVERS,
    STRUCTURED,
    compute_missing_entry_error,
    make_image_problem,
    make_low_rank_problem,
)


@pytest.fixture
def measure(benchmark):
    def warm_up_and_benchmark(function, *arguments, **options):
        function(*arguments, **options)  # Exclude compilation from the timing.
        return benchmark(function, *arguments, **options)

    return warm_up_and_benchmark


class SparseProblem(NamedTuple):
    """A partially observed matrix, and random factors of matching shapes."""

    incomplete: np.ndarray
    observed: Observed
    left: np.ndarray
    right: np.ndarray


@pytest.fixture(scope="module")
def problem():
    incomplete = make_low_rank_problem(2000, 2000, 10, density=0.1)[1]
    left, right = np.random.default_rng(0).standard_normal((2, 2000, 10))
    return SparseProblem(incomplete, observe(incomplete), left, right)


def make_cp_tensor():
    return CP(tuple(np.random.default_rng(0).standard_normal((3, 50, 3)))).to_dense()


@pytest.mark.parametrize("solve", SOLVERS, ids=lambda solver: solver.name)
def test_solver(measure, solve):
    if solve.is_image_solver:
        rank = None
        truth, incomplete = make_image_problem(256, 0.3)
    elif solve.is_tensor_solver:
        rank = 3
        truth = make_cp_tensor()
        incomplete = drop_random_entries(truth, 0.4)
    elif solve.name == "gaussian_em":
        rank = None
        truth, incomplete = make_low_rank_problem(20_000, 30, 4, density=0.8)
    elif solve.is_dense:
        rank = 4
        truth, incomplete = make_low_rank_problem(60, 1000, rank, density=0.3)
    else:
        rank = 10
        truth, incomplete = make_low_rank_problem(1000, 1000, rank, density=0.2, positive=True)
    fit = measure(solve, incomplete, rank, max_iter=10_000)
    if solve.name == "implicit_als":
        assert fit.converged
    elif solve.is_image_solver:
        assert compute_missing_entry_error(fit, truth, incomplete) < 0.2
    else:
        max_error = 0.05 if solve.has_custom_contract else 0.02
        assert compute_missing_entry_error(fit, truth, incomplete) < max_error


@pytest.mark.parametrize("solve", STRUCTURED, ids=lambda solver: solver.name)
def test_structured_solver(measure, solve):
    assert measure(solve, solve.make_data(1000)[1]).history.residual[-1] < 1e-6


@pytest.mark.parametrize("kind", ["small", "exact", "noisy", "table", "series", "tensor"])
def test_complete(measure, kind):
    match kind:
        case "small":
            truth, incomplete = make_low_rank_problem(50, 50, 3, 0.7, noise=0.0)
        case "exact":
            truth, incomplete = make_low_rank_problem(1000, 1000, 3, 0.2, noise=0.0)
        case "noisy":
            truth, incomplete = make_low_rank_problem(1000, 1000, 3, 0.2, noise=0.05)
        case "table":
            truth, incomplete = make_low_rank_problem(20_000, 30, 3, 0.7, noise=0.05)
        case "series":
            truth, incomplete = make_low_rank_problem(2000, 30, 3, 0.7, noise=0.05)
        case "tensor":
            truth = make_cp_tensor()
            incomplete = drop_random_entries(np.random.default_rng(1).normal(truth, 0.05), 0.4)
    filled = measure(lambda: complete(incomplete, time=kind == "series").filled())
    assert np.std(filled - truth) < 0.1 * truth.std()


def test_imputer_on_new_rows(measure):
    truth, incomplete = make_low_rank_problem(20_000, 30, 3, 0.8, noise=0.05)
    imputer = LowRankImputer().fit(incomplete[:2000])
    filled = measure(imputer.transform, incomplete)
    assert np.std(filled - truth) < 0.1 * truth.std()


def test_fill_command(measure, tmp_path):
    incomplete = make_low_rank_problem(20_000, 30, 3, 0.8, noise=0.05)[1]
    np.savetxt(tmp_path / "in.csv", incomplete, fmt="%.4f", delimiter=",")
    measure(main, ["fill", str(tmp_path / "in.csv"), "-o", str(tmp_path / "out.csv")])
    assert "nan" not in (tmp_path / "out.csv").read_text()


def test_fold_in_save_and_load(measure, tmp_path):
    truth, incomplete = make_low_rank_problem(20_000, 100, 5, 0.3)
    fit = complete(incomplete[:100])

    def reload_and_fold_in():
        save(fit, tmp_path / "fit.npz")
        return load(tmp_path / "fit.npz").fold_in(incomplete)

    assert_allclose(measure(reload_and_fold_in), truth, atol=1e-4)


def test_soft_impute_path(measure):
    incomplete = make_low_rank_problem(1000, 1000, 10, 0.2, noise=0.1)[1]
    fits = measure(soft_impute_path, incomplete, [80, 40, 20])
    assert fits[-1].model.rank == 10


def test_affine_sfm(measure):
    rng = np.random.default_rng(0)
    cameras = np.linalg.qr(rng.standard_normal((20, 3, 3)))[0][:, :2].reshape(40, 3)
    tracks = cameras @ rng.standard_normal((3, 500))
    is_visible = (rng.random((20, 500)) < 0.5).repeat(2, 0)
    assert measure(affine_sfm, np.where(is_visible, tracks, np.nan)).rms < 1e-6


def test_diagnose(measure, problem):
    assert measure(diagnose, problem.observed, 10, show=False).component_count == 1


def test_recommend(measure, problem):
    fit = implicit_als(abs(problem.incomplete), 32)
    assert measure(recommend, fit).shape == (2000, 10)


def test_estimate_rank(measure):
    incomplete = make_low_rank_problem(200, 200, 10, 0.4, noise=0.05)[1]
    assert measure(estimate_rank, incomplete) == 10


def test_inpaint_a_scratch(measure):
    truth = np.tile(make_image_problem(256)[0], (8, 8))
    missing = np.eye(2048, dtype=bool)
    filled = measure(inpaint, truth, missing=missing)
    assert np.std((filled - truth)[missing]) < 15


def test_observe(measure, problem):
    assert measure(observe, problem.incomplete).size == np.isfinite(problem.incomplete).sum()


def test_sample(measure, problem):
    samples = measure(sample_product, problem.observed, problem.left, problem.right)
    expected = (problem.left @ problem.right.T)[problem.observed.indices]
    assert_allclose(samples, expected, atol=1e-12)


@pytest.mark.parametrize("transposed", [False, True])
def test_sparse_product(measure, problem, transposed):
    multiply = multiply_sparse_transposed if transposed else multiply_sparse
    product = measure(multiply, problem.observed, problem.observed.get_original_values(), problem.left)
    dense = np.nan_to_num(problem.incomplete.T if transposed else problem.incomplete)
    assert_allclose(product, dense @ problem.left, atol=1e-9)


def test_rank_sweep(measure, problem):
    basis = np.linalg.qr(problem.right)[0]
    observed = problem.observed
    _, updated_basis = measure(run_rank_sweep, observed, problem.left, basis, observed.values, 0.0, 0.0)
    assert_allclose(np.linalg.norm(updated_basis, axis=0), np.ones(10))


@pytest.mark.parametrize(("size", "rank"), [(2000, 10), (400, 300)], ids=["partial", "gram"])
def test_shrinkage(measure, size, rank):
    incomplete = make_low_rank_problem(size, size, 10, density=0.1)[1]
    observed = observe(incomplete)
    singular_values = np.linalg.svd(np.nan_to_num(incomplete), compute_uv=False)
    threshold = singular_values[rank - 1 : rank + 1].mean()
    matrix = LowRankPlusSparse.from_sparse(observed, observed.get_original_values())
    shrink = Shrinkage(LowRank.zeros(incomplete.shape), np.random.default_rng(0))
    assert measure(shrink, matrix, threshold, tolerance=1e-3).rank == rank

"""The tensor-train and CP models and their evaluators, compared with dense contraction."""

from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import norm, svd
from numpy.testing import assert_allclose

from kernels.tensor.cp import CPEvaluator
from kernels.tensor.train_initialization import compute_sparse_tt_svd
from kernels.tensor.train_objective import TTEvaluator
from rankfill import CP, TensorTrain, observe

shapes = st.lists(st.integers(1, 6), min_size=2, max_size=5).map(tuple)
generators = st.integers(0, 2**32).map(np.random.default_rng)
densities = st.sampled_from([0.02, 0.3, 1])


def contract_cores(cores):
    return reduce(lambda left, right: np.tensordot(left, right, 1), cores)[0, ..., 0]


def sum_factor_products(factors):
    components = zip(*[factor.T for factor in factors], strict=True)
    return sum(reduce(np.multiply.outer, vectors) for vectors in components)


def make_train(shape, rng):
    return TensorTrain.make_random(shape, [1, *rng.integers(1, 14, len(shape) - 1), 1], rng, 1)


def make_factors(shape, rank, rng):
    return tuple(rng.standard_normal((length, rank)) for length in shape)


def make_observed(shape, density, rng):
    data = np.where(rng.random(shape) < density, rng.standard_normal(shape), np.nan)
    data.flat[rng.integers(data.size)] = 1.5
    return observe(data)


def assert_model_matches(model, expected, rng):
    indices = tuple(rng.integers(length, size=9) for length in expected.shape)
    assert_allclose(model.to_dense(), expected, atol=1e-10)
    assert_allclose(model.predict(*indices), expected[indices], atol=1e-10)
    assert model.compute_magnitude() == pytest.approx(np.sqrt(np.mean(expected**2)))


def assert_evaluator_matches(evaluator, blocks, to_dense, observed, rng):
    expected_residuals = observed.values - to_dense(blocks)[observed.indices]
    assert_allclose(evaluator.compute_residual(blocks), expected_residuals, atol=1e-10)
    residuals = rng.standard_normal(observed.size)
    gradients = evaluator.compute_gradients(blocks, residuals)
    assert len(gradients) == len(blocks)
    for axis, gradient in enumerate(gradients):
        direction = rng.standard_normal(blocks[axis].shape)  # The model is linear in each block.
        derivative = to_dense([*blocks[:axis], direction, *blocks[axis + 1 :]])
        assert np.vdot(gradient, direction) == pytest.approx(
            derivative[observed.indices] @ residuals, abs=1e-9
        )


@given(shapes, generators)
def test_train_entries_match_dense_contraction(shape, rng):
    train = make_train(shape, rng)
    assert_model_matches(train, contract_cores(train.cores), rng)


@given(shapes, densities, generators)
def test_train_evaluator_matches_dense_contraction(shape, density, rng):
    observed = make_observed(shape, density, rng)
    assert_evaluator_matches(
        TTEvaluator(observed), make_train(shape, rng).cores, contract_cores, observed, rng
    )


@given(shapes, densities, generators)
def test_single_core_gradient_matches_full_gradient(shape, density, rng):
    observed = make_observed(shape, density, rng)
    evaluator = TTEvaluator(observed)
    cores = make_train(shape, rng).cores
    residuals = rng.standard_normal(observed.size)
    for axis, expected in enumerate(evaluator.compute_gradients(cores, residuals)):
        assert_allclose(evaluator.compute_gradients(cores, residuals, axis), [expected])


@given(shapes, st.integers(1, 9), generators)
def test_cp_entries_match_sum_of_outer_products(shape, rank, rng):
    factors = make_factors(shape, rank, rng)
    assert_model_matches(CP(factors), sum_factor_products(factors), rng)


@given(shapes, densities, st.integers(1, 9), generators)
def test_cp_evaluator_matches_sum_of_outer_products(shape, density, rank, rng):
    observed = make_observed(shape, density, rng)
    assert_evaluator_matches(
        CPEvaluator(observed), make_factors(shape, rank, rng), sum_factor_products, observed, rng
    )


@given(shapes, generators)
def test_orthogonalized_sum_of_trains_matches_dense_sum(shape, rng):
    train = make_train(shape, rng)
    other = make_train(shape, rng)
    expected = contract_cores(train.cores) + contract_cores(other.cores)
    assert_allclose(contract_cores(train.add_train(other).truncate_ranks().cores), expected, atol=1e-9)


@given(shapes, generators)
def test_train_distance_matches_frobenius_norm(shape, rng):
    train = make_train(shape, rng)
    other = make_train(shape, rng)
    expected = norm(contract_cores(train.cores) - contract_cores(other.cores))
    assert train.compute_distance(other) == pytest.approx(expected)


def test_truncating_one_bond_attains_eckart_young_bound():
    train = TensorTrain.make_random((5, 6, 7), (1, 4, 5, 1), np.random.default_rng(0))
    dropped_values = svd(train.to_dense().reshape(5, -1), compute_uv=False)[2:]
    assert train.compute_distance(train.truncate_ranks((1, 2, 5, 1))) == pytest.approx(norm(dropped_values))


def test_sparse_tt_svd_recovers_fully_observed_train():
    rng = np.random.default_rng(0)
    ranks = (1, 2, 3, 2, 1)
    truth = TensorTrain.make_random((4, 5, 6, 3), ranks, rng).to_dense()
    observed = observe(truth)
    train = compute_sparse_tt_svd(observed, observed.get_original_values(), ranks, rng)
    assert_allclose(train.to_dense(), truth, atol=1e-6)

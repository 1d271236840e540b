"""A fitted imputer and a saved bare model hold no training rows unless the method needs them."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kernels.recommender.model import SampledRatings
from rankfill import LowRankImputer, complete, gaussian_em, load, save
from rankfill.auto.training_rows import drop_training_rows
from tests.support import make_low_rank_problem


def collect_arrays(value):
    """Return the arrays that are reachable through attributes, containers and the bases of views."""
    if isinstance(value, np.ndarray):
        return [value, *collect_arrays(value.base)]
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return [array for item in value for array in collect_arrays(item)]
    return collect_arrays(vars(value)) if hasattr(value, "__dict__") else []


def assert_no_per_row_data(value, row_count):
    arrays = collect_arrays(value)
    assert arrays
    assert [array.shape for array in arrays if array.size and max(array.shape) >= row_count] == []


@pytest.mark.parametrize(
    ("shape", "rank", "noise", "method"), [((400, 6), 2, 0, "gaussian_em"), ((90, 80), 2, 0.05, "rank")]
)
def test_imputer_holds_no_per_row_data_and_fills_as_the_full_result(shape, rank, noise, method):
    data = make_low_rank_problem(*shape, rank, 0.9, noise=noise)[1]
    imputer = LowRankImputer().fit(data)
    assert method in imputer.report_.method
    assert "local" not in imputer.report_.method
    assert_no_per_row_data(imputer, len(data))
    restored = pickle.loads(pickle.dumps(imputer))
    assert_allclose(restored.transform(data), complete(data).fold_in(data), atol=1e-10)
    with pytest.raises(ValueError, match="no training rows"):
        imputer.completion_.filled()


def test_sampled_ratings_drop_their_row_factors_and_draws():
    rng = np.random.default_rng(0)
    data = make_low_rank_problem(90, 80, 2, 0.9, noise=0.05)[1]
    fit = complete(data)
    left = rng.normal(size=(90, 4))
    right = rng.normal(size=(80, 4))
    ratings = SampledRatings(
        left, right, np.array([-9.0, 9]), np.ones(4), np.eye(4), 1.0, left[None], right[None]
    )
    members = tuple(replace(member, model=ratings) for member in fit.model.members)
    fit = replace(fit, model=replace(fit.model, members=members))
    reduced = drop_training_rows(fit)
    assert_no_per_row_data(reduced, len(data))
    assert_array_equal(reduced.fold_in(data), fit.fold_in(data))


def test_result_without_training_rows_can_be_saved(tmp_path):
    data = make_low_rank_problem(90, 80, 2, 0.9, noise=0.05)[1]
    imputer = LowRankImputer().fit(data)
    save(imputer.completion_, tmp_path / "fit.npz")
    assert_array_equal(load(tmp_path / "fit.npz").fold_in(data), imputer.transform(data))


def test_saved_bare_gaussian_holds_only_parameters_and_serves_as_a_start(tmp_path):
    data = make_low_rank_problem(400, 6, 2, 0.9, noise=0.1)[1]
    fit = gaussian_em(data)
    save(fit.model, tmp_path / "model.npz")
    model = load(tmp_path / "model.npz")
    assert_no_per_row_data(model, len(data))
    assert_array_equal(model.covariance, fit.model.covariance)
    assert_array_equal(gaussian_em(data, start=model).filled(), gaussian_em(data, start=fit).filled())
    with pytest.raises(ValueError, match="without its training rows"):
        model.to_dense()


def test_saved_local_gaussian_keeps_only_its_reference_rows(tmp_path):
    data = make_low_rank_problem(400, 6, 2, 0.9, noise=0.1)[1]
    fit = gaussian_em(data, neighbours=20)
    save(fit.model, tmp_path / "model.npz")
    model = load(tmp_path / "model.npz")
    assert_no_per_row_data(replace(model, reference=None), len(data))
    assert_array_equal(replace(fit, model=model).fold_in(data), fit.fold_in(data))


def test_saved_bare_ensemble_of_gaussians_holds_no_per_row_data(tmp_path):
    data = make_low_rank_problem(400, 6, 2, 0.9)[1]
    save(complete(data).model, tmp_path / "model.npz")
    assert_no_per_row_data(load(tmp_path / "model.npz"), len(data))

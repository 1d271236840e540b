import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import movielens
from rankfill import UndeterminedWarning, als, bayesian_ratings, biased_als, implicit_als, observe, recommend
from tests.support import compute_missing_entry_error, make_low_rank_problem

COLUMNS = ("user", "item", "stars")
RECOMMENDERS = {
    "biased": lambda data: biased_als(data, 4),
    "bayesian": lambda data: bayesian_ratings(data, samples=64),
    "implicit": lambda data: implicit_als(data, 4),
}


def make_ratings(user_count=120, item_count=60, density=0.3):
    """Return integer ratings from 1 to 5, with NaN for the missing ones."""
    _, data = make_low_rank_problem(user_count, item_count, 2, density, noise=0.3)
    return (3 + data).round().clip(1, 5)


@pytest.fixture(scope="module")
def table():
    ratings = make_ratings()
    users, items = np.nonzero(~np.isnan(ratings))
    return pd.DataFrame(
        {"user": [f"u{i}" for i in users], "item": 1000 + 7 * items, "stars": ratings[users, items]}
    )


@pytest.fixture(scope="module", params=RECOMMENDERS)
def fit(request, table):
    return RECOMMENDERS[request.param](observe(table, columns=COLUMNS))


def test_biased_als_is_stationary_for_its_objective():
    ratings = 10 * make_ratings()
    ridge = 30
    model = biased_als(ratings, 3, ridge=ridge, tol=1e-10).model
    residuals = np.nan_to_num(ratings - model.left @ model.right.T)
    left = model.left.copy()
    right = model.right
    left[:, 3] -= np.nanmean(ratings)
    assert_allclose((residuals @ right)[:, :4], ridge * left[:, :4], atol=0.02)
    assert_allclose((residuals.T @ model.left)[:, [0, 1, 2, 4]], ridge * right[:, [0, 1, 2, 4]], atol=0.02)


def test_implicit_als_is_stationary_for_its_dense_objective():
    ratings = make_ratings() - 1  # A strength of zero is an interaction too.
    model = implicit_als(ratings, 3, alpha=0.7, ridge=2, tol=2e-10, max_iter=10_000).model
    weighted_residuals = (1 + 0.7 * np.nan_to_num(ratings)) * (
        ~np.isnan(ratings) - model.left @ model.right.T
    )
    assert_allclose(weighted_residuals @ model.right, 2 * model.left, atol=2e-3)
    assert_allclose(weighted_residuals.T @ model.left, 2 * model.right, atol=2e-3)


def test_implicit_als_is_invariant_to_scale_of_strengths():
    ratings = make_ratings()
    assert_allclose(
        implicit_als(1e-8 * ratings, 3).to_dense(), implicit_als(ratings, 3).to_dense(), atol=1e-4
    )


def test_implicit_als_rejects_zero_filled_dense_data():
    with pytest.raises(ValueError, match="zeros count as interactions"):
        implicit_als(np.nan_to_num(make_ratings()), 3)


def test_implicit_als_rejects_negative_strength():
    ratings = make_ratings()
    ratings[2, 3] = -1
    with pytest.raises(ValueError, match=r"must be non-negative, got -1.0 at .*\(2, 3\)"):
        implicit_als(ratings, 3)


@pytest.mark.parametrize("solver", [biased_als, implicit_als])
def test_fold_in_reproduces_rows_of_training_users(solver):
    ratings = make_ratings()
    fit = solver(ratings, 3, ridge=3, tol=1e-9, max_iter=10_000)
    assert_allclose(fit.fold_in(ratings[:9]), fit.filled()[:9], atol=2e-3)
    assert_allclose(fit.fold_in(ratings[4]), fit.fold_in(ratings[:9])[4], atol=1e-9)


def test_bayesian_std_is_calibrated_and_larger_for_user_with_few_ratings():
    truth, ratings = make_low_rank_problem(150, 100, 3, 0.15, noise=0.5)
    ratings[0, 10:] = np.nan
    fit = bayesian_ratings(ratings)
    missing_indices = np.nonzero(np.isnan(ratings))
    new_ratings = np.random.default_rng(1).normal(truth[missing_indices], 0.5 * truth.std())
    assert (
        0.87
        < np.mean(np.abs(fit.predict(*missing_indices) - new_ratings) < 1.645 * fit.std(*missing_indices))
        < 0.93
    )
    assert fit.std(0, np.arange(100)).mean() > 1.2 * fit.std(*missing_indices).mean()


def test_bayesian_model_size_is_independent_of_sample_count():
    sizes = [
        len(pickle.dumps(bayesian_ratings(make_ratings(30, 20, 0.5), samples=count).model))
        for count in (8, 160)
    ]
    assert sizes[0] == sizes[1]


def test_default_rmse_and_coverage_on_movielens(data_directory, tmp_path):
    movielens.main(["--out", str(tmp_path)])
    row = pd.read_csv(tmp_path / "movielens.csv").iloc[0]
    assert row.rmse <= 0.890
    assert 0.87 <= row.within_90_percent_interval <= 0.93


@pytest.mark.parametrize("name", ["biased", "bayesian"])
def test_ratings_are_clipped_and_empty_row_is_near_mean(name):
    ratings = make_ratings()
    ratings[3] = np.nan
    with pytest.warns(UndeterminedWarning, match="1 empty row"):
        dense = RECOMMENDERS[name](ratings).to_dense()
    assert (dense.min(), dense.max()) == (1, 5)
    assert np.abs(dense[3] - np.nanmean(ratings)).mean() < 0.5


def test_predict_treats_unknown_id_as_average(fit):
    assert fit.predict("nobody", 1007) == pytest.approx((fit.model.left @ fit.model.right[1]).mean())
    assert fit.predict("u3", 5) == pytest.approx(
        fit.to_dense()[fit.observed.labels.rows.get_loc("u3")].mean(), abs=0.1
    )


def test_recommend_treats_unknown_user_as_average(fit):
    assert set(recommend(fit, "nobody", 3)) == set(
        1000 + 7 * np.argsort(-fit.model.right @ fit.model.left.mean(axis=0))[:3]
    )


def test_predict_rejects_id_of_wrong_type(fit):
    with pytest.raises(ValueError, match="'1007' does not have the type of the data's ids, such as 1000"):
        fit.predict("u3", "1007")


def test_recommend_returns_unobserved_ids_by_decreasing_score(fit, table):
    scores = fit.observed.labels.to_frame(fit.model.left @ fit.model.right.T)
    users = ["u5", "u77", "u5"]
    for user, items in zip(users, recommend(fit, users, 60), strict=True):
        expected_scores = scores.loc[user].drop(table.item[table.user == user]).sort_values(ascending=False)
        assert list(items) == [*expected_scores.index, *[None] * (60 - len(expected_scores))]


def test_for_rows_accepts_long_table_with_items_in_any_order(fit, table):
    known_rows = table[table.user.isin(["u1", "u2"])]
    new_fit = fit.for_rows(observe(known_rows.assign(user="new " + known_rows.user)[::-1], columns=COLUMNS))
    items = np.setdiff1d(table.item, known_rows.item[known_rows.user == "u2"])
    assert np.corrcoef(new_fit.predict("new u2", items), fit.predict("u2", items))[0, 1] > 0.9
    assert set(recommend(new_fit, "new u2", 5)) <= set(items)


def test_recommend_accepts_low_rank_result():
    ratings = make_ratings()
    fit = als(ratings, 2, ridge=1)
    assert_array_equal(
        recommend(fit, n=1)[:, 0], np.where(np.isnan(ratings), fit.to_dense(), -np.inf).argmax(axis=1)
    )
    assert recommend(fit, [], 3).shape == (0, 3)


@pytest.mark.parametrize(("users", "n", "message"), [(120, 1, "out of range"), (0, 61, "n must be")])
def test_recommend_rejects_out_of_range_argument(users, n, message):
    fit = als(make_ratings(), 2, ridge=1)
    with pytest.raises(ValueError, match=message):
        recommend(fit, users, n)


def test_biased_als_default_ridge_recovers_factors_from_few_ratings():
    truth, ratings = make_low_rank_problem(3000, 1500, 5, density=0.01, noise=0.4)
    assert compute_missing_entry_error(biased_als(ratings, 10), truth, ratings) < 0.65


def test_biased_als_matches_global_mean_on_pure_noise():
    rng = np.random.default_rng(0)
    ratings = rng.normal(3, 1, (120, 60))
    missing_mask = rng.random(ratings.shape) > 0.15
    estimate = biased_als(np.where(missing_mask, np.nan, ratings), 3).to_dense()
    assert np.sqrt(np.mean((estimate - ratings)[missing_mask] ** 2)) < 1.01 * ratings[missing_mask].std()

"""Index handling in `Completion.predict`, and column matching in `Completion.fold_in`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from rankfill import biased_als, gaussian_em, observe, recommend, riemannian_cg
from tests.support import make_low_rank_problem

TRUTH, DATA = make_low_rank_problem()
TRUTH_FRAME = pd.DataFrame(TRUTH).add_prefix("c")
DATA_FRAME = pd.DataFrame(DATA).add_prefix("c")


@pytest.fixture(scope="module")
def array_result():
    return riemannian_cg(DATA, 2)


@pytest.fixture(scope="module")
def frame_result():
    return riemannian_cg(DATA_FRAME[:35], 2)


def test_predict_broadcasts_indices(array_result):
    assert_allclose(array_result.predict(3, [0, 29]), array_result.to_dense()[3, [0, 29]])


def test_predict_returns_scalar_for_scalar_indices(array_result):
    prediction = array_result.predict(3, 4)
    assert np.isscalar(prediction)
    assert prediction == pytest.approx(array_result.to_dense()[3, 4])


def test_predict_accepts_empty_indices(array_result):
    assert array_result.predict([], []).shape == (0,)


@pytest.mark.parametrize(
    ("indices", "message"), [((40, 0), "out of range"), ((0, -1), "out of range"), ((0,), "needs 2 index")]
)
def test_predict_rejects_invalid_indices(array_result, indices, message):
    with pytest.raises(ValueError, match=message):
        array_result.predict(*indices)


def test_fold_in_matches_frame_columns_by_name(frame_result):
    filled = frame_result.fold_in(DATA_FRAME.iloc[35:, ::-1])
    pd.testing.assert_frame_equal(filled, TRUTH_FRAME.iloc[35:, ::-1], atol=1e-5)


def test_fold_in_returns_series_for_series(frame_result):
    pd.testing.assert_series_equal(frame_result.fold_in(DATA_FRAME.iloc[36]), TRUTH_FRAME.iloc[36], atol=1e-5)


def test_fold_in_rejects_unknown_column(frame_result):
    with pytest.raises(ValueError, match="no column 'other'"):
        frame_result.fold_in(DATA_FRAME.assign(other=1))


def test_fold_in_rejects_wrong_column_count(frame_result):
    with pytest.raises(ValueError, match="29 columns"):
        frame_result.fold_in(np.ones(29))


def fit_labeled(index, columns=None, solver=riemannian_cg):
    return solver(pd.DataFrame(DATA, index, columns), 2)


def test_predict_takes_text_and_date_labels():
    dates = pd.date_range("2024-01-01", periods=40)
    result = fit_labeled(dates, DATA_FRAME.columns)
    assert_allclose(result.predict(dates[3], ["c4", "c0"]), result.to_dense()[3, [4, 0]])
    assert result.predict("2024-01-04", "c4") == pytest.approx(result.to_dense()[3, 4])


@pytest.mark.parametrize(
    "index",
    [
        None,
        [f"r{i}" for i in range(40)],
        ["a", "b"] * 20,
        range(1980, 2020),
        pd.date_range("2024", periods=40),
        pd.MultiIndex.from_product([range(8), range(5)]),
    ],
    ids=["default", "text", "duplicates", "years", "dates", "multi-index"],
)
def test_predict_takes_positions_where_they_cannot_be_labels(index):
    result = fit_labeled(index, DATA_FRAME.columns)
    assert_allclose(result.predict([3, 39], 4), result.to_dense()[[3, 39], 4])


def test_predict_takes_integer_labels_that_cannot_be_positions():
    result = fit_labeled(range(1980, 2020))
    assert result.predict(1983, 4) == pytest.approx(result.to_dense()[3, 4])


@pytest.mark.parametrize(
    "index", [range(1, 41), np.arange(1.0, 41), pd.CategoricalIndex(range(1, 41)), [*range(1, 40), "total"]]
)
def test_ambiguous_integer_requires_by(index):
    result = fit_labeled(index)
    with pytest.raises(ValueError, match=r"row 4 is ambiguous.*by='label'.*by='position'"):
        result.predict(4, 0)
    assert result.predict(4, 0, by="label") == pytest.approx(result.to_dense()[3, 0])
    assert result.predict(4, 0, by="position") == pytest.approx(result.to_dense()[4, 0])


def test_position_that_recommend_takes_as_unknown_id_is_ambiguous():
    with pytest.raises(ValueError, match="row 4 is ambiguous"):
        fit_labeled(range(100, 140), solver=biased_als).predict(4, 0)


def test_predict_by_label_agrees_with_recommend():
    result = fit_labeled(range(1, 41), range(1, 31))
    unseen_items = np.flatnonzero(np.isnan(DATA[3])) + 1
    assert recommend(result, 4, n=1) == unseen_items[result.predict(4, unseen_items, by="label").argmax()]


def test_std_takes_labels():
    result = gaussian_em(DATA_FRAME + np.random.default_rng(0).normal(size=DATA.shape))
    assert_allclose(result.std(np.arange(40), "c2"), result.std(np.arange(40), 2, by="position"))


def test_long_table_takes_positions_on_request():
    table = pd.DataFrame({"row": [1, 1, 2], "column": [1, 2, 1], "value": [1, 2, 2]})
    result = riemannian_cg(observe(table, columns=("row", "column", "value")), 1)
    assert result.predict(1, 1) == pytest.approx(1, abs=1e-3)
    assert result.predict(1, 1, by="position") == pytest.approx(4, abs=1e-3)


def test_predict_rejects_duplicate_labels():
    with pytest.raises(ValueError, match="unique row labels, got 'a' twice"):
        fit_labeled(["a", "b"] * 20).predict("a", 0)


def test_predict_rejects_invalid_by(frame_result):
    with pytest.raises(ValueError, match="by must be"):
        frame_result.predict(0, 0, by="index")

"""The input conventions of `LowRankImputer`, and its compatibility with scikit-learn."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks

import rankfill.estimators.imputer
from rankfill import LowRankImputer, complete
from tests.support import make_low_rank_problem


@pytest.mark.parametrize(
    ("dtype", "masked_value"), [(float, -999), (np.float32, np.inf), (np.int16, -999), (object, "n/a")]
)
@pytest.mark.parametrize("container", [np.ma.asarray, list])
def test_masked_cells_are_treated_as_nan(dtype, masked_value, container):
    data = (100 * make_low_rank_problem(100, 6, 2, 0.9)[1]).round()
    missing_mask = np.isnan(data)
    values = np.nan_to_num(data).astype(dtype)
    values[missing_mask] = masked_value
    masked = np.ma.masked_array(values.copy(), missing_mask)
    data_with_nan = container(data.astype(np.float32 if dtype is np.float32 else float))
    expected = LowRankImputer().fit_transform(data_with_nan)
    assert_array_equal(LowRankImputer().fit_transform(container(masked)), expected, strict=True)
    assert_array_equal(masked.data, values)


@pytest.mark.parametrize("n_jobs", [None, -2, 3])
def test_n_jobs_is_passed_on_unchanged(n_jobs, monkeypatch):
    received = []

    def record_jobs(data, *, jobs, **options):
        received.append(jobs)
        return complete(data, **options)

    monkeypatch.setattr(rankfill.estimators.imputer, "complete", record_jobs)
    LowRankImputer(n_jobs=n_jobs).fit(make_low_rank_problem(100, 6, 2, 0.9)[1])
    assert received == [n_jobs]


def test_transform_rejects_integers_that_float64_would_round():
    data = np.arange(60).reshape(20, 3) + 2**60
    imputer = LowRankImputer().fit(data)
    with pytest.raises(ValueError, match=r"integers above 2\*\*53"):
        imputer.transform(data)
    assert_array_equal(imputer.transform(data.astype(float)), data.astype(float))


def test_bounds_hold_when_float64_model_transforms_float32_rows():
    data = make_low_rank_problem(100, 6, 2, 0.9)[1]
    imputer = LowRankImputer(bounds=(-0.1, 0.1)).fit(data)
    estimates = imputer.transform(data.astype(np.float32))[np.isnan(data)]
    assert np.abs(estimates.astype(float)).max() <= 0.1


@pytest.mark.parametrize("shape", [(330, 8), (90, 80)])
def test_new_rows_are_filled_accurately_and_independently_of_their_batch(shape):
    truth, data = make_low_rank_problem(*shape, 2, 0.8, noise=0.05, positive=True)
    new_rows = data[:30]
    imputer = LowRankImputer().fit(data[30:])
    filled = imputer.transform(new_rows)
    residuals = (filled - truth[:30])[np.isnan(new_rows)]
    assert np.sqrt(np.mean(residuals**2)) < 0.1 * np.sqrt(np.mean(truth**2))
    assert_allclose(np.vstack([imputer.transform(row[None]) for row in new_rows]), filled, atol=1e-9)


@parametrize_with_checks([LowRankImputer()])
def test_imputer_passes_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


def test_imputer_works_in_pipeline_with_dataframe_output():
    frame, targets = load_iris(return_X_y=True, as_frame=True)
    incomplete = frame.mask(np.random.default_rng(0).random(frame.shape) < 0.15)
    imputer = LowRankImputer(bounds={frame.columns[0]: (5, 6)})
    pipeline = make_pipeline(imputer, LogisticRegression(max_iter=500)).set_output(transform="pandas")
    pipeline.fit(incomplete, targets)
    filled = pipeline[0].transform(incomplete)
    pd.testing.assert_frame_equal(filled.mask(incomplete.isna()), incomplete)
    assert filled.iloc[:, 0][incomplete.iloc[:, 0].isna()].between(5, 6).all()
    assert pipeline.score(incomplete, targets) > 0.9

"""One outlying predictor does not move an estimate far outside the range of its column."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from rankfill import LowRankImputer, complete


@pytest.fixture(scope="module")
def imputer():
    """Return an imputer for the columns x, 3x and 5 - x, with x from 0 to 10."""
    x = np.random.default_rng(0).uniform(0, 10, 200)
    return LowRankImputer().fit(np.column_stack([x, 3 * x, 5 - x]))


@pytest.mark.parametrize("value", [200, -999, 1e9, 1e300])
def test_outlying_predictor_in_a_new_row_is_ignored(imputer, value):
    filled = imputer.transform([[value, np.nan, 1.0], [value, np.nan, np.nan], [2.0, np.nan, 3.0]])
    assert_allclose(filled[:, 1], [12, 15, 6], atol=1.5)
    assert filled[0, 0] == value


def test_sentinels_in_a_new_row_do_not_support_each_other(imputer):
    assert 0 < imputer.transform([[-999, np.nan, -999]])[0, 1] < 30


@pytest.mark.parametrize("row", [[20.0, np.nan, np.nan], [-8.0, np.nan, np.nan], [500.0, np.nan, -495.0]])
def test_moderate_or_supported_extrapolation_is_kept(imputer, row):
    assert imputer.transform([row])[0, 1] == pytest.approx(3 * row[0], rel=0.02)


def test_extreme_value_of_a_skewed_predictor_has_limited_influence():
    rng = np.random.default_rng(0)
    latent = rng.normal(size=400)
    data = np.column_stack([np.exp(latent), latent + 0.3 * rng.normal(size=400)])
    data[rng.random(400) < 0.2, 1] = np.nan
    data[0] = [150, np.nan]
    fit = complete(data)
    assert abs(fit.filled()[0, 1]) < 2 * np.nanmax(np.abs(data[:, 1]))
    assert fit.predict(0, 1) == pytest.approx(fit.filled()[0, 1])

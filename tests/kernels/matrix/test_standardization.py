"""Column standardization, through the solvers that select their rank."""

from inspect import unwrap

import numpy as np
import pytest
from numpy.linalg import norm
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_iris, load_wine

import rankfill
from kernels.matrix.standardization import standardize_columns
from tests.support import SOLVERS, make_low_rank_problem

STANDARDIZING_NAMES = ("ialm", "svt", "men", "men_sp", "tnnr", "auto_rank_riemannian")


def hide_entries(table, fraction=0.3):
    return np.where(np.random.default_rng(5).random(table.shape) < fraction, np.nan, table)


@pytest.mark.parametrize("load_table", [load_wine, load_iris])
@pytest.mark.parametrize(
    "solver",
    [solver for solver in SOLVERS if solver.name in STANDARDIZING_NAMES],
    ids=lambda solver: solver.name,
)
@pytest.mark.filterwarnings("ignore::rankfill.UndeterminedWarning")
def test_unscaled_table_is_filled_better_than_by_column_means(solver, load_table):
    table = load_table().data
    data = hide_entries(table)
    result = solver(data, rank=1)
    errors = result.filled() - table
    mean_errors = np.where(np.isnan(data), np.nanmean(data, axis=0) - table, 0)
    assert result.converged
    assert norm(errors) < norm(mean_errors)
    assert norm(errors / table.std(axis=0)) < norm(mean_errors / table.std(axis=0))


def test_rank_estimate_is_independent_of_column_units():
    _, data = make_low_rank_problem(100, 40, 3, noise=0.01)
    assert rankfill.estimate_rank(data * np.logspace(-4, 4, 40)) == 3


def test_exact_positive_table_is_not_centered():
    _, data = make_low_rank_problem(80, 24, density=0.8, positive=True)
    assert_array_equal(rankfill.ialm(data).to_dense(), unwrap(rankfill.ialm)(data).to_dense())


def test_plain_ialm_has_lower_nuclear_norm_than_standardized():
    data = hide_entries(load_wine().data[:60])
    assert norm(rankfill.ialm(data, plain=True).filled(), "nuc") < norm(rankfill.ialm(data).filled(), "nuc")


def test_start_and_callback_are_in_units_of_input():
    data = hide_entries(load_wine().data)
    expected = rankfill.ialm(data)
    iterates = []
    result = rankfill.ialm(data, start=expected, callback=iterates.append)
    assert len(iterates) == result.n_iter
    assert_array_equal(iterates[-1].to_dense(), result.to_dense())
    assert_allclose(result.to_dense(), expected.to_dense(), rtol=0.01, atol=0.01)


def test_overfitted_table_warns_and_is_not_converged():
    @standardize_columns(disabled_by=())
    def overfit(observed, callback=None):
        dense, observed_mask = observed.to_dense_with_mask()
        model = rankfill.LowRank(np.where(observed_mask, dense, 5) * observed.scale, np.eye(dense.shape[1]))
        history = np.rec.fromrecords([(0.0, 0.0, 1.0)], names="residual,change,seconds")
        return rankfill.Completion(model, True, history, observed)

    with pytest.warns(rankfill.ConvergenceWarning, match="times as much as the observed"):
        assert not overfit(hide_entries(load_wine().data)).converged


def test_auto_rank_riemannian_regularizes_rows_with_few_entries():
    truth, data = make_low_rank_problem(300, 8, density=0.5, noise=0.2)
    with pytest.warns(rankfill.UndeterminedWarning):
        result = rankfill.auto_rank_riemannian(np.vstack([data, np.full(8, np.nan)]))
    missing_mask = np.isnan(data)
    assert norm((result.to_dense()[:-1] - truth)[missing_mask]) < 0.8 * norm(truth[missing_mask])

"""The table of candidate families, and the interface of a family."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kernels.solver.dense_model import Dense
from kernels.solver.exceptions import emit_warning
from rankfill import ConvergenceWarning, complete, observe
from rankfill.auto.candidates import registry
from rankfill.auto.candidates.base import CandidateKey, UntunedFamily
from rankfill.auto.candidates.registry import FamilyRule, Stage, select_families
from rankfill.auto.ensemble import EnsembleMember
from rankfill.auto.problem import prepare_problem
from rankfill.preprocessing.scaling import ColumnScaler
from tests.support import make_low_rank_problem

# Noise that no built-in family can predict. Its largest magnitude is below 2, so its scale is 1.
TRUTH = np.random.default_rng(0).uniform(-1.9, 1.9, (40, 30))
DATA = np.where(np.random.default_rng(1).random(TRUTH.shape) < 0.8, TRUTH, np.nan)


class OracleFamily(UntunedFamily):
    supports_new_rows = False

    def fit_members(self, training, rng):
        member = EnsembleMember(Dense(TRUTH), ColumnScaler.make_identity(TRUTH.shape[1]))
        yield CandidateKey("oracle", "truth", "oracle"), member


class NonconvergentFamily(OracleFamily):
    def fit_members(self, training, rng):
        emit_warning(ConvergenceWarning("A message: with details.", "a reason"), stacklevel=1)
        yield from super().fit_members(training, rng)


class FailingFamily(UntunedFamily):
    def fit_members(self, training, rng):
        pytest.fail("This family must not be evaluated.")


def register_family(monkeypatch, family, stage, applies=True):
    rule = FamilyRule(lambda problem: applies, family, stage)
    monkeypatch.setattr(registry, "FAMILY_TABLE", (*registry.FAMILY_TABLE, rule))


@pytest.mark.parametrize("stage", Stage)
def test_one_table_row_adds_a_family(monkeypatch, stage):
    register_family(monkeypatch, OracleFamily, stage)
    fit = complete(DATA)
    assert fit.report.chosen == {"oracle": 1.0}
    assert_array_equal(fit.filled(), TRUTH)


def test_new_rows_use_only_families_that_support_them(monkeypatch):
    register_family(monkeypatch, OracleFamily, Stage.PRIMARY)
    assert np.isfinite(complete(DATA).fold_in(DATA[:3])).all()


def test_family_is_skipped_if_its_predicate_is_false(monkeypatch):
    register_family(monkeypatch, FailingFamily, Stage.PRIMARY, applies=False)
    complete(DATA)


def test_exact_fit_skips_later_stages(monkeypatch):
    register_family(monkeypatch, OracleFamily, Stage.PRIMARY)
    register_family(monkeypatch, FailingFamily, Stage.SECONDARY)
    complete(DATA)


def test_low_validation_error_skips_fallback_stage(monkeypatch):
    register_family(monkeypatch, FailingFamily, Stage.FALLBACK)
    complete(make_low_rank_problem(noise=0.1)[1])


def test_refit_warning_is_reported_once_with_its_reason(monkeypatch):
    register_family(monkeypatch, NonconvergentFamily, Stage.PRIMARY)
    with pytest.warns(ConvergenceWarning, match=r"did not converge \(a reason\)") as caught:
        fit = complete(DATA)
    assert [warning.message.reason for warning in caught] == ["a reason"]
    assert not fit.converged


def test_key_identity_ignores_label():
    assert {CandidateKey("family", "a", "rank 1")} == {CandidateKey("family", "a", "rank 2")}
    assert CandidateKey("family", "a", "rank 1") != CandidateKey("family", "b", "rank 1")


@pytest.mark.parametrize(
    ("shape", "density", "has_times", "expected"),
    [
        ((400, 6), 0.9, False, [["GaussianFamily"], [], []]),
        ((400, 6), 0.9, True, [["GaussianFamily", "TimeSeriesFamily"], [], []]),
        ((40, 30), 0.8, False, [["LowRankFamily"], ["GaussianFamily"], []]),
        ((200, 200), 0.05, False, [["LowRankFamily"], [], ["BayesianFamily"]]),
        ((20, 20, 20), 0.5, False, [["ShortTensorTrainFamily"], ["UnfoldingFamily"], []]),
        ((20, 20, 20), 0.02, False, [["TensorTrainFamily"], [], []]),
    ],
)
def test_families_of_each_stage_depend_on_shape_and_density(shape, density, has_times, expected):
    observed = observe(np.ones(shape), known=np.random.default_rng(0).random(shape) < density)
    problem = prepare_problem(observed, np.arange(float(shape[0])) if has_times else None)
    names = [[type(family).__name__ for family in select_families(problem, stage)] for stage in Stage]
    assert names == expected

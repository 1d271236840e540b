"""The protocols that each model class satisfies. A renamed method would disable a capability silently."""

import numpy as np
import pytest

import rankfill
from kernels.solver.protocols import (
    HasFactors,
    Model,
    SupportsFoldIn,
    SupportsStd,
    SupportsUndeterminedFill,
    SupportsUnknownIds,
)
from tests.support import SOLVERS

CAPABILITIES = {HasFactors, SupportsFoldIn, SupportsStd, SupportsUndeterminedFill, SupportsUnknownIds}


def get_capabilities(model):
    assert isinstance(model, Model)
    return {protocol for protocol in CAPABILITIES if isinstance(model, protocol)}


def test_array_is_not_a_model():
    assert not isinstance(np.ones((2, 2)), Model)


def test_dense_model_has_no_optional_capability():
    assert get_capabilities(rankfill.Dense(np.ones((2, 2)))) == set()


@pytest.mark.filterwarnings("ignore::rankfill.ConvergenceWarning")
@pytest.mark.parametrize(
    ("solver_name", "expected"),
    [
        ("svp", {HasFactors, SupportsFoldIn, SupportsUndeterminedFill}),
        ("gaussian_em", {SupportsFoldIn, SupportsStd, SupportsUndeterminedFill}),
        ("biased_als", CAPABILITIES - {SupportsStd}),
        ("bayesian_ratings", CAPABILITIES),
        ("cp_wopt", {SupportsUndeterminedFill}),
    ],
)
def test_fitted_model_has_expected_capabilities(solver_name, expected):
    solver = next(solver for solver in SOLVERS if solver.name == solver_name)
    _, data = solver.make_problem()
    assert get_capabilities(solver(data, max_iter=2).model) == expected

"""The stopping test of a `Step`."""

from math import nan

import pytest

from kernels.solver.steps import Step


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, False),
        ({"stopping_measure": 0.0}, True),
        ({"stopping_measure": 0.1}, True),
        ({"stopping_measure": 0.2}, False),
        ({"stopping_measure": nan}, False),
        ({"remaining_fraction": 0.1}, True),
        ({"remaining_fraction": 0.2}, False),
        ({"stopping_measure": 0.2, "remaining_fraction": 0.1}, True),
        ({"stopping_measure": 0.1, "remaining_fraction": 0.2}, True),
        ({"stopping_measure": 0.2, "is_finished": True}, True),
        ({"stopping_measure": 0.0, "can_stop": False}, False),
        ({"is_finished": True, "can_stop": False}, False),
    ],
    ids=str,
)
def test_has_converged_compares_stopping_fields_with_tol(fields, expected):
    assert Step(None, residual=0.0, change=0.0, **fields).has_converged(tol=0.1) is expected

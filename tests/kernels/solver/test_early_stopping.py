"""The improvement test and the failure count of `EarlyStopping`."""

from math import nan

import pytest

from kernels.solver.early_stopping import EarlyStopping


def test_search_stops_after_max_failures():
    stopping = EarlyStopping("initial", max_failures=2)
    stopping.record_error("best", 1.0)
    stopping.record_error("worse", 2.0)
    assert not stopping.should_stop
    stopping.record_error("diverged", nan)
    assert stopping.should_stop
    assert (stopping.best_model, stopping.best_error) == ("best", 1.0)


def test_improvement_resets_failure_count():
    stopping = EarlyStopping("initial", max_failures=2)
    for error in (1.0, 2.0, 0.9):
        stopping.record_error("model", error)
    assert stopping.failure_count == 0


def test_failure_weight_is_added_to_failure_count():
    stopping = EarlyStopping("initial", max_failures=2)
    stopping.record_error("best", 1.0, failure_weight=2)
    stopping.record_error("worse", 2.0, failure_weight=2)
    assert stopping.failure_count == 2


@pytest.mark.parametrize(("keep_marginal", "expected"), [(False, ("first", 1.0)), (True, ("second", 0.999))])
def test_marginal_improvement_is_a_failure_and_is_kept_only_on_request(keep_marginal, expected):
    stopping = EarlyStopping("initial", max_failures=3, keep_marginal_improvements=keep_marginal)
    stopping.record_error("first", 1.0)
    stopping.record_error("second", 0.999)
    assert stopping.failure_count == 1
    assert (stopping.best_model, stopping.best_error) == expected

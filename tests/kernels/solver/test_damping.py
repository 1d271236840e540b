"""The damping schedule, and the termination of the solvers that use it."""

from itertools import islice
from math import inf, nan

import numpy as np
import pytest

import rankfill
from kernels.distance.stress import NormalSolver
from kernels.factorization.gauss_newton_step import compute_newton_step
from kernels.solver.damping import DampingParameters, DampingSchedule
from tests.support import make_distance_problem, make_low_rank_problem

PARAMETERS = DampingParameters(floor=1 / 16, ceiling=16, decrease_divisor=2, increase_factor=4)
TRIAL_LIMIT = 1000  # More than any solver takes in one iteration. It turns an infinite loop into a failure.


def reject_all_trials(schedule, trial_cost=2.0):
    """Return the dampings of an iteration in which every trial has `trial_cost` and the current cost is 1."""
    dampings = []
    for damping in islice(schedule.iterate_trials(), TRIAL_LIMIT):
        dampings.append(damping)
        assert not schedule.record_trial(trial_cost, 1.0)
    return dampings


@pytest.mark.parametrize("trial_cost", [1.0, 2.0, inf, nan])
def test_rejected_steps_increase_damping_up_to_ceiling(trial_cost):
    schedule = DampingSchedule(0.25, PARAMETERS)
    assert reject_all_trials(schedule, trial_cost) == [0.25, 1, 4]
    assert reject_all_trials(schedule, trial_cost) == []


def test_rejected_step_adds_increase_offset():
    schedule = DampingSchedule(1, PARAMETERS._replace(increase_offset=1))
    assert reject_all_trials(schedule) == [1, 5]


@pytest.mark.parametrize(("accepted_count", "expected"), [(1, [0.5, 2, 8]), (2000, [1 / 16, 0.25, 1, 4])])
def test_accepted_steps_decrease_damping_down_to_floor(accepted_count, expected):
    schedule = DampingSchedule(1, PARAMETERS)
    for _ in range(accepted_count):
        assert schedule.record_trial(0.5, 1.0)
    assert reject_all_trials(schedule) == expected


@pytest.mark.parametrize("initial_damping", [0.0, nan])
def test_degenerate_initial_damping_is_replaced_by_floor(initial_damping):
    assert reject_all_trials(DampingSchedule(initial_damping, PARAMETERS)) == [1 / 16, 0.25, 1, 4]


def test_trial_count_is_bounded_when_damping_does_not_change():
    trials = DampingSchedule(1, PARAMETERS).iterate_trials()
    assert len(list(islice(trials, TRIAL_LIMIT))) < TRIAL_LIMIT


@pytest.mark.parametrize(("trial_cost", "expected"), [(0.5, False), (2.0, False), (inf, True), (nan, True)])
def test_failure_depends_only_on_latest_trial_cost(trial_cost, expected):
    schedule = DampingSchedule(1, PARAMETERS)
    schedule.record_trial(nan, 1.0)
    schedule.record_trial(trial_cost, 1.0)
    assert schedule.has_failed is expected


@pytest.mark.filterwarnings("ignore::rankfill.ConvergenceWarning")
def test_gauss_newton_terminates_after_long_run_of_accepted_steps(monkeypatch):
    """Without a floor, the damping underflows to 0 on this input, and no rejected step increases it again."""
    rng = np.random.default_rng(0)
    left = rng.normal(size=(120, 3)) * [3, 1.5, 0.6]
    matrix = 100 + left @ rng.normal(size=(3, 60)) + rng.normal(size=(120, 60))
    data = np.where(rng.random(matrix.shape) < 0.15, matrix, np.nan)
    dampings = []

    def record_newton_step(*arguments):
        dampings.append(arguments[-1])
        assert len(dampings) < TRIAL_LIMIT
        return compute_newton_step(*arguments)

    monkeypatch.setattr("algorithms.gauss_newton.compute_newton_step", record_newton_step)
    result = rankfill.gauss_newton(data, 4, ridge=0, callback=lambda _: dampings.clear())
    assert np.isfinite(result.to_dense()).all()


def assert_not_converged(solver, data, rank, start):
    with pytest.warns(rankfill.ConvergenceWarning, match="no convergence"):
        result = solver(data, rank, start=start, max_iter=3)
    assert not result.converged
    assert np.isfinite(result.to_dense()).all()


def test_gauss_newton_does_not_converge_when_every_step_is_nan(monkeypatch):
    _, data = make_low_rank_problem()
    start = rankfill.gauss_newton(make_low_rank_problem(seed=1)[1], 2)

    def compute_nan_step(rows, columns, u, v, *_):
        return u * nan, v * nan

    monkeypatch.setattr("algorithms.gauss_newton.compute_newton_step", compute_nan_step)
    assert_not_converged(rankfill.gauss_newton, data, 2, start)


def test_variable_projection_does_not_converge_when_every_factorization_fails(monkeypatch):
    _, data = make_low_rank_problem()
    start = rankfill.variable_projection(make_low_rank_problem(seed=1)[1], 2)

    def raise_linalg_error(*_, **__):
        raise np.linalg.LinAlgError

    monkeypatch.setattr("algorithms.variable_projection.cho_solve", raise_linalg_error)
    assert_not_converged(rankfill.variable_projection, data, 2, start)


def test_edm_does_not_converge_when_every_step_is_nan(monkeypatch):
    _, data = make_distance_problem()
    start = rankfill.edm(make_distance_problem(seed=1)[1], 2)
    monkeypatch.setattr(NormalSolver, "__call__", lambda self, matrix, right, accuracy: right * nan)
    assert_not_converged(rankfill.edm, data, 2, start)

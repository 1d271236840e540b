"""The iteration driver: divergence, warnings, options, the progress bar and the BLAS limit."""

import pickle
from itertools import repeat

import numpy as np
import pytest
from threadpoolctl import ThreadpoolController

from kernels.runtime.blas import limit_blas_threads
from kernels.solver.driver import iterate
from kernels.solver.steps import Step
from rankfill import ConvergenceWarning, LowRank, SolverOptions, observe


def run_constant_solver(value=1.0, residual=0.0, stopping_measure=0.0, **options):
    """Run a solver that repeats one iterate, whose entries all equal `value`."""
    model = LowRank(np.full((2, 1), value), np.ones((2, 1)))
    step = Step(model, residual=residual, change=0.0, stopping_measure=stopping_measure)
    return iterate(lambda observed, start, rng: repeat(step), observe(np.ones((2, 2))), **options)


@pytest.fixture
def get_blas_thread_counts():
    """Set BLAS to two threads, so that a limit of one is detectable, and return a reader of the counts."""
    controller = ThreadpoolController().select(user_api="blas")
    with controller.limit(limits=2):
        libraries = [library for library in controller.lib_controllers if library.num_threads == 2]
        if not libraries:
            pytest.skip("requires a multithreaded BLAS library that threadpoolctl controls")
        yield lambda: {library.num_threads for library in libraries}


def test_diverged_estimate_warns_and_is_not_converged():
    with pytest.warns(ConvergenceWarning, match="diverged") as caught:
        result = run_constant_solver(value=1e6)
    assert not result.converged
    assert caught[0].message.reason == "the estimate diverged to 1e+06, far beyond the data"


def test_nan_residual_raises_floating_point_error():
    with pytest.raises(FloatingPointError, match="diverged"):
        run_constant_solver(value=np.nan, residual=np.nan)


def test_max_iter_warning_has_reason_without_advice():
    with pytest.warns(ConvergenceWarning, match="Increase max_iter") as caught:
        run_constant_solver(stopping_measure=1.0, default_max_iter=3)
    assert caught[0].message.reason == "no convergence after 3 iterations"


def test_warning_reason_defaults_to_message():
    assert ConvergenceWarning("message").reason == "message"


def test_warning_reason_survives_pickling():
    restored = pickle.loads(pickle.dumps(ConvergenceWarning("message", reason="reason")))
    assert str(restored) == "message"
    assert restored.reason == "reason"


def test_explicit_tol_overrides_solver_default():
    assert run_constant_solver(stopping_measure=0.5, default_tol=0.1, tol=0.5).converged


def test_unknown_option_is_reported_with_solver_name():
    with pytest.raises(TypeError, match=r"^solve\(\) got an unexpected keyword argument 'tole'$"):
        run_constant_solver(solver_name="solve", tole=1)


@pytest.mark.parametrize("name", SolverOptions.__annotations__)
def test_solver_option_is_documented(name):
    assert any(line.strip().startswith(f"{name} : ") for line in SolverOptions.__doc__.splitlines())


def test_progress_bar_is_hidden_by_default_outside_terminal(capsys):
    run_constant_solver()
    assert capsys.readouterr().err == ""


def test_progress_bar_is_shown_on_request(capsys):
    run_constant_solver(progress=True)
    assert "it/s" in capsys.readouterr().err


def test_blas_is_limited_to_one_thread_only_during_run(get_blas_thread_counts):
    thread_counts = []
    run_constant_solver(callback=lambda _: thread_counts.append(get_blas_thread_counts()))
    assert thread_counts == [{1}]
    assert get_blas_thread_counts() == {2}


def test_overlapping_blas_limits_are_restored_by_last_exit(get_blas_thread_counts):
    first_limit = limit_blas_threads()
    first_limit.__enter__()
    with limit_blas_threads():
        first_limit.__exit__(None, None, None)
        assert get_blas_thread_counts() == {1}
    assert get_blas_thread_counts() == {2}

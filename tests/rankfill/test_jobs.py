"""`jobs` follows scikit-learn's conventions for ``n_jobs``."""

import os
import signal
from threading import get_ident

import joblib
import pytest

from rankfill.jobs import open_worker_pool
from tests.processes import run_python


def collect_results(function, jobs):
    with open_worker_pool(jobs) as mapper:
        return set(mapper(function, [()] * 4))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@pytest.mark.parametrize("backend", ["loky", "multiprocessing", "threading", "sequential"])
def test_every_backend_returns_results_in_order(backend):
    with joblib.parallel_config(backend), open_worker_pool(2) as mapper:
        assert list(mapper(pow, [(2, 3), (3, 2), (4, 1)])) == [8, 9, 4]
        assert list(mapper(pow, [])) == []


@pytest.mark.parametrize("jobs", [-1, -2, -1000])
def test_negative_jobs_are_accepted(jobs):
    with joblib.parallel_config("threading"):
        assert collect_results(os.getpid, jobs) == {os.getpid()}


def test_none_defers_to_parallel_config():
    assert collect_results(get_ident, None) == {get_ident()}
    assert collect_results(os.getpid, None) == {os.getpid()}
    with joblib.parallel_config("threading", n_jobs=2):
        assert get_ident() not in collect_results(get_ident, None)
        assert collect_results(get_ident, 1) == {get_ident()}


@pytest.mark.parametrize(("jobs", "error"), [(0, ValueError), (1.5, TypeError), (True, TypeError)])
def test_invalid_jobs_raise(jobs, error):
    with pytest.raises(error, match="jobs"):
        collect_results(os.getpid, jobs)


@pytest.mark.skipif(not hasattr(signal, "pthread_sigmask"), reason="needs POSIX")
def test_sigint_is_blocked_in_workers_but_not_in_the_caller(tmp_path):
    source = """
        from signal import SIG_BLOCK, SIGINT, pthread_sigmask
        from rankfill.jobs import open_worker_pool

        with open_worker_pool(2) as mapper:
            worker_masks = mapper(pthread_sigmask, [(SIG_BLOCK, [])] * 4)
            assert SIGINT not in pthread_sigmask(SIG_BLOCK, [])
            assert [SIGINT in mask for mask in worker_masks] == [True] * 4
        """
    run_python(source, tmp_path)

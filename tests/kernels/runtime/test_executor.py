import os
from threading import Barrier, get_ident

import pytest

from kernels.runtime.executor import map_with_runner, run_on_executor_threads
from tests.processes import run_python


def collect_two_thread_ids():
    barrier = Barrier(2, timeout=60)

    def get_thread_id(_):
        barrier.wait()
        return get_ident()

    return set(map_with_runner(get_thread_id, range(2), 2, run_on_executor_threads))


def test_caller_and_worker_run_concurrently():
    assert len(collect_two_thread_ids() - {get_ident()}) == 1


def test_nested_call_uses_only_its_own_thread():
    def is_nested_call_serial(_):
        thread_ids = map_with_runner(lambda _: get_ident(), range(50), 2, run_on_executor_threads)
        return set(thread_ids) == {get_ident()}

    assert all(map_with_runner(is_nested_call_serial, range(50), 2, run_on_executor_threads))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_child_starts_its_own_threads():
    collect_two_thread_ids()
    process_id = os.fork()
    if process_id == 0:
        exit_status = 1
        try:
            exit_status = 0 if len(collect_two_thread_ids()) == 2 else 1
        finally:
            os._exit(exit_status)
    assert os.waitpid(process_id, 0)[1] == 0


def test_call_succeeds_during_interpreter_shutdown(tmp_path):
    source = """
        import atexit
        from kernels.runtime.executor import map_with_runner, run_on_executor_threads

        atexit.register(lambda: print(map_with_runner(abs, [-1, -2], 2, run_on_executor_threads)))
        """
    assert run_python(source, tmp_path).stdout.strip() == "[1, 2]"

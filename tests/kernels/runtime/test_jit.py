from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import TypingError

from kernels.runtime.jit import kernel
from tests.processes import run_python


@kernel
def increment_and_raise(counter):
    counter[0] += 1
    raise ValueError("raised by the kernel")


def test_kernel_that_raises_is_not_run_again():
    counter = np.zeros(1)
    with pytest.raises(ValueError, match="raised by the kernel"):
        increment_and_raise(counter)
    assert counter[0] == 1


def test_compilation_error_reaches_the_caller():
    with pytest.raises(TypingError):
        increment_and_raise(1.0)


def test_kernel_can_call_another_kernel():
    increment = kernel(eval("lambda value: value + 1"))
    increment_twice = kernel(eval("lambda value: increment(increment(value))", {"increment": increment}))
    assert increment_twice(1) == 3


def test_kernel_compiles_outside_the_main_thread():
    increment = kernel(eval("lambda value: value + 1"))  # It has no source file, so it is not cached.
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(increment, 1).result() == 2


def test_disabled_jit_raises_an_error_that_names_the_variable(tmp_path):
    source = """
        import numpy as np
        import pytest
        import rankfill

        large = np.random.default_rng(0).random((800, 800))
        np.fill_diagonal(large, np.nan)
        for data in large[:8, :8], large:
            for solve in rankfill.complete, rankfill.inpaint, lambda data: rankfill.als(data, 1):
                with pytest.raises(RuntimeError, match="NUMBA_DISABLE_JIT"):
                    solve(data)
        """
    run_python(source, tmp_path, NUMBA_DISABLE_JIT=1)

"""Standalone versions of the functions that need other packages or Numba's private API."""

# The bundler substitutes each function here for the function of the same name in kernels/.

import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from numba import njit

from kernels.runtime.executor import make_block_runner, run_on_executor_threads
from kernels.runtime.parallel import _ThreadBackend


def _create_dispatcher(function: Callable[..., Any], **options: Any) -> Any:
    """Apply ``numba.njit``, with Numba's disk cache if possible."""
    is_importable = __name__ in sys.modules  # Numba imports the module when it loads cached code.
    try:
        return njit(cache=is_importable, **options)(function)
    except RuntimeError:  # Numba found no writable cache directory.
        return njit(**options)(function)


def _get_private_helper_options(*, is_inlined: bool) -> dict[str, Any]:
    """Return no options, so that this file does not depend on one Numba version."""
    return {}


def _select_thread_backend() -> _ThreadBackend:
    """Run parallel kernels on a pool of Python threads."""
    return _ThreadBackend(make_block_runner, run_on_executor_threads)


def _find_blas_libraries() -> list[Any]:
    """Return the BLAS libraries to limit. Without threadpoolctl 3.8 or later, set OPENBLAS_NUM_THREADS=1."""
    try:
        controller = import_module("threadpoolctl").get_cached_controller()
    except ImportError, AttributeError:
        return []
    return controller.select(user_api="blas").lib_controllers


def wrap_with_progress_bar(
    steps: Iterator[Any], progress: bool | None, total: int | None = None
) -> Iterator[Any]:
    """Yield `steps`. If `progress` is true, print their count on standard error."""
    for count, step in enumerate(steps, 1):
        if progress:
            print(count, end="\r", file=sys.stderr)
        yield step

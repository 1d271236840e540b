"""Cached kernels that use only Numba's public API, and recover from a cache that fails."""

from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from threading import Lock
from traceback import walk_tb
from typing import Any

from numba import config, njit
from numba.extending import overload

from kernels.runtime.cache import find_cache_directory

_CACHE_CONFIG_LOCK = Lock()


def _apply_cached_njit(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    """Return a dispatcher that uses rankfill's cache directory, or no cache if that is impossible."""
    directory = find_cache_directory()
    if directory is None:
        return njit(**options)(function)
    with _CACHE_CONFIG_LOCK:
        original_directory = config.CACHE_DIR
        config.CACHE_DIR = str(directory)  # Numba reads this setting when it decorates a function.
        try:
            return njit(cache=True, **options)(function)
        except OSError, RuntimeError:  # For example, `function` has no source file.
            return njit(**options)(function)
        finally:
            config.CACHE_DIR = original_directory


def _is_raised_before_execution(error: Exception) -> bool:
    """Return whether `error` comes from Numba's cache or compiler, which are Python code, unlike a kernel."""
    module_names = [frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__)]
    return any(name.startswith("numba.") for name in module_names)


def create_public_dispatcher(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """Apply ``numba.njit`` with a disk cache. After a failed read or write, compile in memory instead."""
    dispatcher = _apply_cached_njit(function, options)

    @wraps(function)
    def call_kernel(*arguments: Any, **keywords: Any) -> Any:
        nonlocal dispatcher
        try:
            return dispatcher(*arguments, **keywords)
        except Exception as error:
            if not _is_raised_before_execution(error):
                raise
        # The kernel has not started, so the call can be repeated. A compilation error is raised again.
        with suppress(OSError):
            # With no signatures, this only empties the cache index. The next process rewrites the files.
            _apply_cached_njit(function, options).recompile()
        dispatcher = njit(**options)(function)
        return dispatcher(*arguments, **keywords)

    # Let other kernels call this one.
    overload(call_kernel, jit_options=options, strict=False)(lambda *arguments, **keywords: function)
    return call_kernel

"""Limit BLAS to one thread while a solver runs."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock, get_ident
from typing import Any

from threadpoolctl import get_cached_controller


def _find_blas_libraries() -> list[Any]:
    """Return threadpoolctl's controller for each loaded BLAS library."""
    return [library for library in get_cached_controller().lib_controllers if library.user_api == "blas"]


def _has_thread_local_limit(library: Any) -> bool:
    """Return whether a limit on `library` applies only to the thread that sets it."""
    if library.internal_api == "openblas" and library.threading_layer != "openmp":
        return False  # threadpoolctl documents this case, which avoids its probe on a new thread.
    return library.info(debugging_info=True)["thread_limit_scope"] == "current_thread"


def _set_blas_thread_count(library: Any, thread_count: int) -> None:
    if library.internal_api != "openblas":
        library.set_num_threads(thread_count)
        return
    # threadpoolctl ignores every thread but the first that set a limit, and any thread can be last to finish.
    library.clear_controlling_thread(force=True)
    library.set_num_threads(thread_count)
    library.clear_controlling_thread()


class _BlasLimit:
    """Counts each thread's uses of the limit: overlapping threadpoolctl limits would never restore it.

    A thread-local limit is restored when its thread exits, and a process-wide one when the last thread does.
    """

    def __init__(self) -> None:
        self.lock = Lock()
        self.depths = Counter[int]()  # Nesting depth by thread id.
        self.is_thread_local: dict[str, bool] = {}  # By library path.
        # The library and its original thread count, by thread id (None if process-wide) and library path.
        self.originals: dict[int | None, dict[str, tuple[Any, int]]] = {}
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._discard_other_threads)

    def acquire(self, thread_id: int) -> None:
        """Enter the limit. The outermost call on a thread limits every loaded library."""
        with self.lock:
            self.depths[thread_id] += 1
            if self.depths[thread_id] == 1:
                for library in _find_blas_libraries():
                    self._limit_library(library, thread_id)

    def release(self, thread_id: int) -> None:
        """Exit the limit, and restore the libraries that no caller still needs limited."""
        with self.lock:
            self.depths -= Counter([thread_id])  # Subtraction removes the entries that reach zero.
            if thread_id not in self.depths:
                self._restore_libraries(thread_id)
            if not self.depths:
                self._restore_libraries(None)

    def _limit_library(self, library: Any, thread_id: int) -> None:
        path = library.filepath
        if path not in self.is_thread_local:
            self.is_thread_local[path] = _has_thread_local_limit(library)
        scope = thread_id if self.is_thread_local[path] else None
        originals = self.originals.setdefault(scope, {})
        thread_count = library.get_num_threads()
        if thread_count not in (None, 1):
            originals.setdefault(path, (library, thread_count))
            _set_blas_thread_count(library, 1)

    def _restore_libraries(self, scope: int | None) -> None:
        for library, thread_count in self.originals.pop(scope, {}).values():
            _set_blas_thread_count(library, thread_count)

    def _discard_other_threads(self) -> None:
        """Release the limits of the threads that do not exist in a forked child."""
        self.lock = Lock()
        for thread_id in self.depths.keys() - {get_ident()}:
            del self.depths[thread_id]
            self.originals.pop(thread_id, None)
        if not self.depths:
            self._restore_libraries(None)


_BLAS_LIMIT = _BlasLimit()


def is_blas_limited() -> bool:
    """Return whether the current thread is inside `limit_blas_threads`."""
    return get_ident() in _BLAS_LIMIT.depths


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, to avoid oversubscription and results that depend on the thread count."""
    thread_id = get_ident()
    try:
        _BLAS_LIMIT.acquire(thread_id)
        yield
    finally:
        _BLAS_LIMIT.release(thread_id)

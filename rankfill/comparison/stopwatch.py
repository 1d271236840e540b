"""Wall time that excludes Numba's compilation."""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import Lock
from time import perf_counter
from typing import Any

from numba.core.event import Listener, install_listener


class Stopwatch(Listener):
    """A clock that is paused between `on_start` and the matching `on_end`, which can nest."""

    def __init__(self) -> None:
        self._lock = Lock()  # Kernels can compile on any thread.
        self._pause_depth = 0
        self._accumulated_seconds = 0.0
        self._resume_time = perf_counter()

    @property
    def seconds(self) -> float:
        """The time since construction, without the pauses."""
        with self._lock:
            running_seconds = 0.0 if self._pause_depth else perf_counter() - self._resume_time
            return self._accumulated_seconds + running_seconds

    def on_start(self, event: Any = None) -> None:
        with self._lock:
            if self._pause_depth == 0:
                self._accumulated_seconds += perf_counter() - self._resume_time
            self._pause_depth += 1

    def on_end(self, event: Any = None) -> None:
        with self._lock:
            # Another thread's compilation can have started before this listener was installed.
            if self._pause_depth > 0:
                self._pause_depth -= 1
                self._resume_time = perf_counter()

    @contextmanager
    def pause(self) -> Iterator[None]:
        """Exclude the time of the ``with`` block."""
        self.on_start()
        try:
            yield
        finally:
            self.on_end()


@contextmanager
def start_stopwatch() -> Iterator[Stopwatch]:
    """Yield a `Stopwatch` that pauses while Numba compiles a function or loads it from its cache."""
    stopwatch = Stopwatch()
    with install_listener("numba:compiler_lock", stopwatch):
        yield stopwatch

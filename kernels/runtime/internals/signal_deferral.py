"""Keep Ctrl-C and other signals from being lost during compilation.

LLVM calls back into Python through ctypes, and llvmlite frees objects in ``__del__``. Python discards an
exception that a signal handler raises in either.
"""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from threading import current_thread, main_thread
from types import FrameType
from typing import Any

from numba.core.event import Listener, install_listener


class _SignalQueue(Listener):
    """Records signals, and calls their `handlers` when the next compiler pass starts."""

    def __init__(self, handlers: dict[int, Callable[..., Any]]) -> None:
        self.handlers = handlers
        self.pending: dict[int, FrameType | None] = {}

    def record_signal(self, number: int, frame: FrameType | None) -> None:
        self.pending[number] = frame

    def deliver_signals(self) -> None:
        while self.pending:
            number, frame = self.pending.popitem()
            self.handlers[number](number, frame)

    def restore_handler(self, number: int) -> None:
        if signal.getsignal(number) == self.record_signal:  # Otherwise a handler has installed another.
            signal.signal(number, self.handlers[number])

    def on_start(self, event: Any) -> None:
        if current_thread() is main_thread():
            self.deliver_signals()

    def on_end(self, event: Any) -> None:
        pass


def _get_python_signal_handlers() -> dict[int, Callable[..., Any]]:
    """Return the handler of each signal that has one in Python, by signal number."""
    handlers: dict[int, Callable[..., Any]] = {}
    for number in signal.valid_signals():
        handler = signal.getsignal(number)
        if callable(handler):
            handlers[number] = handler
    return handlers


@contextmanager
def defer_signals() -> Iterator[None]:
    """Run Python signal handlers only between compiler passes and on exit, where exceptions propagate."""
    if current_thread() is not main_thread():  # Only the main thread runs signal handlers.
        yield
        return
    handlers = _get_python_signal_handlers()
    queue = _SignalQueue(handlers)
    with ExitStack() as stack:
        stack.callback(queue.deliver_signals)
        for number in handlers:
            stack.callback(queue.restore_handler, number)
            signal.signal(number, queue.record_signal)
        stack.enter_context(install_listener("numba:run_pass", queue))
        yield

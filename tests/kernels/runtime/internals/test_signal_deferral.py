import signal
from ctypes import CFUNCTYPE

import pytest
from numba.core.event import Listener, install_listener

from kernels.runtime.compatibility import USES_NUMBA_INTERNALS
from kernels.runtime.jit import kernel

pytestmark = pytest.mark.skipif(not USES_NUMBA_INTERNALS, reason="tests the Numba internals")


class SignalSender(Listener):
    """Raises a signal in a ctypes callback, where Python discards exceptions, at the first matching event."""

    def __init__(self, number, at_end=False):
        self.send_signal = CFUNCTYPE(None)(lambda: signal.raise_signal(number))
        self.at_end = at_end
        self.event_count = 0

    def count_event(self):
        self.event_count += 1
        if self.event_count == 1:
            self.send_signal()

    def on_start(self, event):
        if not self.at_end:
            self.count_event()

    def on_end(self, event):
        if self.at_end:
            self.count_event()


@pytest.fixture
def increment():
    """Return a kernel that has no source file, and therefore no disk cache."""
    return kernel(eval("lambda value: value + 1"))


@pytest.fixture(params=[signal.SIGINT, signal.SIGTERM], ids=lambda number: number.name)
def signal_number(request):
    previous_handler = signal.signal(request.param, signal.default_int_handler)
    yield request.param
    signal.signal(request.param, previous_handler)


@pytest.mark.parametrize("at_end", [False, True])
def test_signal_in_a_ctypes_callback_interrupts_compilation(increment, signal_number, at_end):
    sender = SignalSender(signal_number, at_end)
    with install_listener("numba:compile", sender), pytest.raises(KeyboardInterrupt):
        increment(1)
    assert bool(increment.signatures) == at_end  # An early signal does not wait for the last pass.
    assert signal.getsignal(signal_number) is signal.default_int_handler
    assert increment(1) == 2

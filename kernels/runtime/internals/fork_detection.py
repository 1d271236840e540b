"""Detect a fork that happened before this module was imported, which no fork handler can report."""

from pathlib import Path

from numba import threading_layer

_PF_FORKNOEXEC = 0x40  # Linux's process flag for "forked, but did not exec".
_FLAGS_FIELD_INDEX = 6  # In /proc/self/stat, counted from the field after the command name.


def _is_forked_process() -> bool:
    """Return whether this process was forked without exec. Only Linux reports that."""
    try:
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        return bool(int(fields[_FLAGS_FIELD_INDEX]) & _PF_FORKNOEXEC)
    except OSError, IndexError, ValueError:
        return False


def may_have_inherited_thread_pool() -> bool:
    """Return whether this is a forked process in which Numba's pool or GNU OpenMP is already loaded."""
    if not _is_forked_process():
        return False
    try:
        threading_layer()
    except ValueError:  # Numba has started no pool, but another library can share its OpenMP runtime.
        return b"/libgomp.so" in Path("/proc/self/maps").read_bytes()
    return True

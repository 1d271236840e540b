"""The warnings that solvers issue."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from inspect import currentframe
from types import FrameType
from warnings import warn

from kernels.data.connectivity import Components, count_undetermined, describe_pattern

# The top-level packages of a checkout. The wheel has only the last.
_LIBRARY_PACKAGES = ("algorithms", "kernels", "rankfill")

# The list of the innermost active `capture_warnings`, if any.
_CAPTURED_WARNINGS: ContextVar[list[Warning] | None] = ContextVar("captured_warnings", default=None)


class ConvergenceWarning(UserWarning):
    """A solver stopped without reaching its tolerance, or its estimate diverged.

    Parameters
    ----------
    message : str, default ""
        The full text of the warning.
    reason : str, optional
        The cause alone. By default, `message`.

    Attributes
    ----------
    reason : str
        The cause, without details or advice, such as ``"no convergence after 200 iterations"``.

    Examples
    --------
    >>> import warnings
    >>> import rankfill
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     result = rankfill.svp([[1, 2], [2, None]], rank=1, max_iter=2)
    >>> caught[0].message.reason
    'no convergence after 2 iterations'
    """

    def __init__(self, message: str = "", reason: str | None = None) -> None:
        super().__init__(message)
        self.reason = message if reason is None else reason


class UndeterminedWarning(UserWarning):
    """The observed entries do not determine some of the missing entries.

    This occurs if a row, column or slice has no observed entry, or if the observed pattern is disconnected.
    Such entries are filled with mean values.

    Examples
    --------
    >>> import warnings
    >>> import rankfill
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     result = rankfill.svp([[1, 2], [2, 4], [None, None]], rank=1)
    >>> caught[0].category is rankfill.UndeterminedWarning
    True
    """


@contextmanager
def capture_warnings() -> Iterator[list[Warning]]:
    """Collect the solvers' warnings in a list instead of issuing them.

    Unlike ``warnings.catch_warnings``, this is thread-safe.
    """
    captured: list[Warning] = []
    token = _CAPTURED_WARNINGS.set(captured)
    try:
        yield captured
    finally:
        _CAPTURED_WARNINGS.reset(token)


def emit_warning(warning: Warning, stacklevel: int = 1) -> None:
    """Issue `warning` at the first line outside the library, unless `capture_warnings` is active.

    The search starts at `stacklevel`, which is relative to the caller.
    """
    captured = _CAPTURED_WARNINGS.get()
    if captured is not None:
        captured.append(warning)
        return
    frame = currentframe()
    level = 1
    while frame is not None and (level <= stacklevel or _is_library_frame(frame)):
        frame = frame.f_back
        level += 1
    warn(warning, stacklevel=level)


def _is_library_frame(frame: FrameType) -> bool:
    """Return whether `frame` runs a function of the library, which may be one exported file."""
    if frame.f_globals is globals():
        return frame.f_code.co_name != "<module>"
    return frame.f_globals.get("__name__", "").partition(".")[0] in _LIBRARY_PACKAGES


def warn_undetermined(components: list[Components], stacklevel: int = 1) -> int:
    """Return the number of entries that the pattern does not determine, and warn if there are any."""
    undetermined_count = count_undetermined(components)
    if undetermined_count > 0:
        warning = UndeterminedWarning(
            f"{undetermined_count} entries are not determined by the data, which has "
            f"{describe_pattern(components)}. They were filled with mean values."
        )
        emit_warning(warning, stacklevel + 1)
    return undetermined_count

"""One timed run of one method, whose failure is returned and not raised."""

from collections import deque
from collections.abc import Callable, Iterator
from math import nan
from typing import Any, NamedTuple

from kernels.solver.exceptions import capture_warnings
from kernels.solver.result import Completion
from rankfill.comparison.signatures import Method, accepts_callback, bind_arguments
from rankfill.comparison.stopwatch import start_stopwatch

# A method that calls sys.exit has failed too. KeyboardInterrupt propagates.
_METHOD_FAILURES = (Exception, SystemExit)


class Run(NamedTuple):
    """The outcome of `run_method`. `estimate` is None after a failure."""

    estimate: Any
    seconds: float
    warning: str | None
    failure: str | None


class TracePoint(NamedTuple):
    """The cumulative time and the error of one iterate, or the failure that prevented it."""

    iteration: int
    seconds: float
    relative_error: float
    failure: str | None = None


def _describe_exception(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}"


def run_method(method: Method, data: Any, rank: Any, extract_estimate: Callable[[Any], Any]) -> Run:
    """Apply `method` to `data`, and `extract_estimate` to its result or to the last value that it yields.

    Both calls are timed, since a model can defer its work until it is evaluated.
    """
    solve = bind_arguments(method, data, rank)
    with capture_warnings() as warnings, start_stopwatch() as stopwatch:
        try:
            result = solve()
            if isinstance(result, Iterator):
                result = next(iter(deque(result, maxlen=1)), None)
            estimate = extract_estimate(result)
        except _METHOD_FAILURES as error:
            return Run(None, nan, None, _describe_exception(error))
        return Run(estimate, stopwatch.seconds, str(warnings[0]) if warnings else None, None)


def trace_method(
    method: Method,
    data: Any,
    rank: Any,
    compute_error: Callable[[Any], float],
    *,
    target_error: float,
    timeout: float,
) -> list[TracePoint]:
    """Return a point for each iterate that `method` yields or passes to a callback, or else for its result.

    The method is asked to stop below `target_error` or after `timeout` seconds. `compute_error` is not timed.
    """
    points: list[TracePoint] = []
    solve = bind_arguments(method, data, rank)
    previous_reading = 0.0

    def record_iterate(iterate: Any) -> bool:
        nonlocal previous_reading
        with stopwatch.pause():
            seconds = stopwatch.seconds - previous_reading
            previous_reading = stopwatch.seconds
            if points:
                if isinstance(iterate, Completion) and iterate.n_iter == len(points) + 1:
                    # The driver's own time excludes the construction of the callback's argument.
                    seconds = min(seconds, float(iterate.history.seconds[-1]))
                seconds += points[-1].seconds
            error = compute_error(iterate)
            points.append(TracePoint(len(points) + 1, seconds, error))
            return error < target_error or seconds > timeout

    keywords = {"callback": record_iterate} if accepts_callback(method) else {}
    with capture_warnings(), start_stopwatch() as stopwatch:
        try:
            result = solve(**keywords)
            if isinstance(result, Iterator):
                for iterate in result:
                    if record_iterate(iterate):
                        break
            if not points:
                record_iterate(None if isinstance(result, Iterator) else result)
        except _METHOD_FAILURES as error:
            points.append(TracePoint(len(points) + 1, nan, nan, _describe_exception(error)))
    return points

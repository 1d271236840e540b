"""The damping schedule of the Levenberg-Marquardt solvers."""

from collections.abc import Iterator
from math import ceil, isfinite, log
from typing import NamedTuple


class DampingParameters(NamedTuple):
    """The constants of a `DampingSchedule`.

    Attributes
    ----------
    floor : float
        Lower bound on the damping. It must be positive, since no factor increases a damping of 0.
    ceiling : float
        No trial step is taken at or above this damping.
    decrease_divisor : float
        An accepted step divides the damping by this.
    increase_factor, increase_offset : float
        A rejected step sets the damping to ``increase_factor * damping + increase_offset``.
        `increase_factor` must exceed 1.
    """

    floor: float
    ceiling: float
    decrease_divisor: float
    increase_factor: float
    increase_offset: float = 0.0


class DampingSchedule:
    """Decrease the damping after an accepted step and increase it after a rejected one, within bounds.

    Attributes
    ----------
    has_failed : bool
        Whether the cost of the latest trial was not finite. If an iteration ends on such a trial, its zero
        step is a numerical failure and must not count as convergence. If it ends on a rejected finite cost,
        even the most damped step does not descend, so the iterate is stationary to working precision.
    """

    def __init__(self, initial_damping: float, parameters: DampingParameters) -> None:
        self._parameters = parameters
        self._damping = max(parameters.floor, initial_damping)  # This argument order maps NaN to the floor.
        # Enough trials to go from the floor to the ceiling, and one more for rounding error.
        log_range = log(parameters.ceiling) - log(parameters.floor)
        self._max_trial_count = ceil(log_range / log(parameters.increase_factor)) + 1
        self.has_failed = False

    def iterate_trials(self) -> Iterator[float]:
        """Yield the damping of each trial step of one iteration. Pass each one's cost to `record_trial`."""
        for _ in range(self._max_trial_count):
            if self._damping >= self._parameters.ceiling:
                return
            yield self._damping

    def record_trial(self, trial_cost: float, current_cost: float) -> bool:
        """Update the damping, and return whether the step is accepted: ``trial_cost < current_cost``."""
        parameters = self._parameters
        self.has_failed = not isfinite(trial_cost)
        if trial_cost < current_cost:
            self._damping = max(parameters.floor, self._damping / parameters.decrease_divisor)
            return True
        self._damping = parameters.increase_factor * self._damping + parameters.increase_offset
        return False

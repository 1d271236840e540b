"""The record of one iteration, which a solver yields to the driver."""

from collections.abc import Iterator
from dataclasses import dataclass

from kernels.data.observed import Observed
from kernels.linalg.reductions import compute_norm_and_distance
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR, ROUNDING_RESIDUAL
from kernels.solver.exceptions import ConvergenceWarning
from kernels.solver.protocols import Model


@dataclass(frozen=True)
class Step[M: Model]:
    """One iterate of a solver, in scaled units.

    Attributes
    ----------
    model : Model
        The estimate.
    residual : float
        Norm of the residual on the observed entries, relative to the norm of those entries.
    change : float
        Relative size of the update that produced `model`.
    stopping_measure : float, optional
        The quantity that the solver compares with ``tol``.
    remaining_fraction : float, optional
        For a solver with a fixed schedule, the fraction of the work that remains. ``tol`` bounds it too.
    is_finished : bool
        Whether the solver has completed its work, whatever ``tol`` is.
    can_stop : bool
        False if this iterate must not end the run, for example during initialization.
    warning : ConvergenceWarning, optional
        Why this iterate is unreliable. A run that ends here issues it, and ``converged`` is False.
    """

    model: M
    residual: float
    change: float
    stopping_measure: float | None = None
    remaining_fraction: float | None = None
    is_finished: bool = False
    can_stop: bool = True
    warning: ConvergenceWarning | None = None

    def has_converged(self, tol: float) -> bool:
        """Return whether the run ends at this iterate, given the tolerance `tol`."""
        if not self.can_stop:
            return False
        if self.is_finished:
            return True
        measures = (self.stopping_measure, self.remaining_fraction)
        return any(measure is not None and measure <= tol for measure in measures)


def make_descent_step[M: Model](
    model: M, observed: Observed, residuals: Array, previous_residuals: Array
) -> Step[M]:
    """Return the `Step` of a least-squares iterate, from its residuals on Ω and those of its predecessor.

    The stopping measure is ``min(change, (change / residual)**2)``. The first term detects convergence on
    exact data, and the second on noisy data. These are the two tests of MINPACK.
    """
    residual, change = compute_norm_and_distance(residuals, previous_residuals, observed.norm)
    stopping_measure = change * min(1, change / max(residual**2, FLOAT64_MIN_DENOMINATOR))
    return Step(model, residual=residual, change=change, stopping_measure=stopping_measure)


def iterate_until_stalled[M: Model](
    steps: Iterator[Step[M]], stall_tolerance: float, min_residual: float = ROUNDING_RESIDUAL
) -> Iterator[Step[M]]:
    """Yield `steps` until ``change <= stall_tolerance * residual`` or ``residual < min_residual``."""
    for step in steps:
        yield step
        if step.change <= stall_tolerance * step.residual or step.residual < min_residual:
            return

"""The ALS iteration for a tensor train: the schedule of its ridge, and its stopping measure."""

from collections.abc import Iterator
from itertools import islice

from numpy.linalg import norm

from kernels.data.observed import Observed
from kernels.solver.steps import Step, iterate_until_stalled
from kernels.tensor.train_als import TTALSState
from kernels.tensor.train_model import TensorTrain

# All of these constants are empirical.
TT_ALS_RESIDUAL_WEIGHT = 4  # Multiplies the residual in the stopping measure.
_TT_ALS_NOISE_PER_RESIDUAL = 2.5  # The noise level of the adaptive ridge, relative to the residual.
_TT_ALS_STALL_RATIO = 0.03  # The sweeps have stalled when the update is below this fraction of the residual.
_TT_ALS_PRELIMINARY_TOL_DIVISOR = 10  # A preliminary fit is exact when its residual is below tol over this.


def iterate_tt_sweeps(
    observed: Observed, train: TensorTrain, ridge: float | None
) -> Iterator[Step[TensorTrain]]:
    """Yield ALS sweeps. If `ridge` is given, the adaptive ridge applies only until the sweeps stall."""
    state = TTALSState(observed)
    residual = min(compute_train_residual(observed, train), 1)
    fixed_ridge = 0.0 if ridge is None else ridge
    uses_adaptive_ridge = True
    while True:
        relative_noise = _TT_ALS_NOISE_PER_RESIDUAL * residual if uses_adaptive_ridge else 0.0
        train, residual, change = state.run_sweep(train, fixed_ridge, relative_noise)
        is_final_objective = ridge is None or not uses_adaptive_ridge
        stopping_measure = TT_ALS_RESIDUAL_WEIGHT * residual
        if is_final_objective and residual > 0:
            stopping_measure = min(stopping_measure, (change / residual) ** 2)
        yield Step(train, residual=residual, change=change, stopping_measure=stopping_measure)
        if not is_final_objective and change < _TT_ALS_STALL_RATIO * residual:
            uses_adaptive_ridge = False


def iterate_preliminary_tt_sweeps(
    observed: Observed, train: TensorTrain, stall_ratio: float, tol: float
) -> Iterator[Step[TensorTrain]]:
    """Yield sweeps until the update is below `stall_ratio` times the residual, or the fit is exact."""
    sweeps = iterate_tt_sweeps(observed, train, ridge=None)
    return iterate_until_stalled(sweeps, stall_ratio, tol / _TT_ALS_PRELIMINARY_TOL_DIVISOR)


def run_tt_sweeps(observed: Observed, train: TensorTrain, tol: float, max_sweeps: int) -> Step[TensorTrain]:
    """Return the last of at most `max_sweeps` preliminary sweeps from `train`."""
    sweeps = iterate_preliminary_tt_sweeps(observed, train, _TT_ALS_STALL_RATIO, tol)
    *_, last_step = islice(sweeps, max_sweeps)
    return last_step


def compute_train_residual(observed: Observed, train: TensorTrain) -> float:
    """Return the norm of the residual of `train` on `observed`, relative to the norm of those entries."""
    return float(norm(train.predict(*observed.indices) - observed.values)) / observed.norm

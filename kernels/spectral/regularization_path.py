"""Least squares with a penalty on the singular values that decreases in stages.

The penalty λ is represented by its threshold τ = (λ p)^(1 / (2 - p)), in scaled units.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from math import sqrt
from typing import NamedTuple, Unpack

from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.data.validation import check_integer, check_number
from kernels.matrix.model import LowRank
from kernels.matrix.partial_svd import estimate_spectral_norm
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion
from kernels.solver.steps import Step, make_descent_step
from kernels.spectral.cross_validation import GCVMonitor
from kernels.spectral.measurement_operators import SamplingOperator, SensingOperator
from kernels.spectral.proximal_steps import PenaltyStageIterate, PenaltyStageSolver, SpectralPenalty

# The defaults of tol and max_iter. Empirical.
_PATH_DEFAULT_TOL = 1e-7
_PATH_DEFAULT_MAX_ITER = 20_000

# The initial threshold, relative to the spectral norm of the first gradient step. Empirical.
_PATH_INITIAL_THRESHOLD_FRACTION = 0.9
# The final threshold for a known noise level, relative to the spectral norm of Aᵀ(noise). Empirical.
_PATH_NOISE_THRESHOLD_FRACTION = 0.75
# The lower limit of the threshold, which is a denominator: a few times the float64 machine epsilon.
_PATH_MIN_THRESHOLD = 1e-15
# The default factor per stage: on τ, and with `plain` on λ. Empirical.
_PATH_THRESHOLD_DECAY = 0.6
_PATH_PLAIN_PENALTY_DECAY = 0.9

# The limits that end a stage, for each of the three methods: see `_PenaltyStagePlan`. Empirical.
_PATH_PLAIN_MAX_STEPS = 20
_PATH_PLAIN_MIN_CHANGE = 1e-7
_PATH_MOMENTUM_MAX_STEPS = 60
_PATH_MOMENTUM_STALL_RATIO = 0.005
_PATH_FACTORED_MAX_STEPS = 10
_PATH_FACTORED_STALL_RATIO = 0.04
# The factor on the stall ratio at the final threshold. Empirical.
_PATH_FINAL_STALL_FACTOR = 1e-4


class PathOptions(SolverOptions, total=False):
    """The keywords of `solve_penalty_path`, which `men_sp` documents."""

    noise: float | None
    penalty: float | None
    plain: bool
    decay: float | None
    stage_max_iter: int | None


class _PenaltyStagePlan(NamedTuple):
    """The method of a stage, and the limits that end it.

    A stage ends after `max_steps`, or once the change is within `min_change` or `stall_ratio` * residual.
    """

    run_stage: Callable[[LowRank, float], Iterator[PenaltyStageIterate]]
    max_steps: int
    stall_ratio: float = 0.0
    min_change: float = 0.0

    def has_stalled(self, stage_iterate: PenaltyStageIterate, is_final_stage: bool) -> bool:
        """Return whether the change in `stage_iterate` is small enough to end the stage."""
        stall_ratio = self.stall_ratio
        if is_final_stage:
            stall_ratio *= _PATH_FINAL_STALL_FACTOR
        return stage_iterate.change <= max(stall_ratio * stage_iterate.residual, self.min_change)


def solve_penalty_path(
    operator: SamplingOperator,
    spectral_penalty: SpectralPenalty,
    /,
    *,
    solver_name: str,
    noise: float | None = None,
    penalty: float | None = None,
    plain: bool = False,
    decay: float | None = None,
    stage_max_iter: int | None = None,
    **options: Unpack[SolverOptions],
) -> Completion[LowRank]:
    """Decrease the penalty from near where X = 0 is optimal, until the residual is zero or only noise.

    An unknown keyword is reported against `solver_name`.
    """
    exponent = 1 / (2 - spectral_penalty.p)
    final_tau = _compute_final_threshold(operator, spectral_penalty.p, noise, penalty)
    if decay is not None:
        tau_decay = check_number("decay", decay) ** exponent
        if tau_decay >= 1 or (tau_decay == 0 and not final_tau):
            raise ValueError(
                f"decay must be below 1, and above 0 unless noise or penalty is positive, got {decay}."
            )
    elif plain:
        tau_decay = _PATH_PLAIN_PENALTY_DECAY**exponent
    else:
        tau_decay = _PATH_THRESHOLD_DECAY
    if stage_max_iter is not None:
        stage_max_iter = check_integer("stage_max_iter", stage_max_iter, 1)
    method = partial(
        _iterate_penalty_path,
        operator=operator,
        spectral_penalty=spectral_penalty,
        final_tau=final_tau,
        tau_decay=tau_decay,
        plain=plain,
        stage_max_iter=stage_max_iter,
    )
    return iterate(
        method,
        operator.observed,
        solver_name=solver_name,
        default_tol=_PATH_DEFAULT_TOL,
        default_max_iter=_PATH_DEFAULT_MAX_ITER,
        **options,
    )


def _compute_final_threshold(
    operator: SamplingOperator, p: float, noise: float | None, penalty: float | None
) -> float | None:
    """Return the threshold that `noise` or `penalty` specifies, or None if neither is given."""
    observed = operator.observed
    if noise is not None and penalty is not None:
        raise TypeError(f"Pass only one of noise and penalty, got noise={noise} and penalty={penalty}.")
    if noise is not None:
        noise = check_number("noise", noise)
        scaled_noise = _PATH_NOISE_THRESHOLD_FRACTION * noise / observed.scale / operator.operator_norm
        # The approximate spectral norm of Aᵀ(e), for noise e of unit variance.
        unit_noise_norm = sqrt(operator.mean_eigenvalue) * sum(map(sqrt, observed.shape))
        return scaled_noise * unit_noise_norm
    if penalty is not None:
        penalty = check_number("penalty", penalty)
        normalized_penalty = penalty * p / operator.operator_norm / operator.operator_norm
        return normalized_penalty ** (1 / (2 - p)) / observed.scale
    return None


def _plan_penalty_stages(
    operator: SamplingOperator, stage_solver: PenaltyStageSolver, plain: bool
) -> _PenaltyStagePlan:
    """Choose the method of each stage. ALS sweeps are the fastest, but they need observed entries."""
    if plain:
        run_stage = partial(stage_solver.run_proximal_steps, momentum=False)
        return _PenaltyStagePlan(run_stage, _PATH_PLAIN_MAX_STEPS, min_change=_PATH_PLAIN_MIN_CHANGE)
    if isinstance(operator, SensingOperator):
        run_stage = partial(stage_solver.run_proximal_steps, momentum=True)
        return _PenaltyStagePlan(run_stage, _PATH_MOMENTUM_MAX_STEPS, stall_ratio=_PATH_MOMENTUM_STALL_RATIO)
    return _PenaltyStagePlan(
        stage_solver.run_factored_steps, _PATH_FACTORED_MAX_STEPS, stall_ratio=_PATH_FACTORED_STALL_RATIO
    )


def _compute_initial_threshold(operator: SamplingOperator, start: LowRank, rng: Generator) -> float:
    """Return a threshold slightly below the spectral norm of the gradient at `start`."""
    negative_gradient = operator.add_adjoint(LowRank.zeros(start.shape), operator.compute_residual(start))
    return _PATH_INITIAL_THRESHOLD_FRACTION * estimate_spectral_norm(negative_gradient, rng)


def _iterate_penalty_path(
    observed: Observed,
    start: LowRank | None,
    rng: Generator,
    *,
    operator: SamplingOperator,
    spectral_penalty: SpectralPenalty,
    final_tau: float | None,
    tau_decay: float,
    plain: bool,
    stage_max_iter: int | None,
) -> Iterator[Step[LowRank]]:
    """Yield the iterates of every stage. If `final_tau` is None, cross-validation selects it."""
    model = LowRank.zeros(observed.shape) if start is None else start
    stage_solver = PenaltyStageSolver(operator, spectral_penalty, model, rng)
    plan = _plan_penalty_stages(operator, stage_solver, plain)
    if stage_max_iter is not None:
        plan = plan._replace(max_steps=stage_max_iter)
    monitor = GCVMonitor(operator, stage_solver, spectral_penalty.p)
    tau = _compute_initial_threshold(operator, model, rng)
    if tau_decay == 0:
        tau = 0.0  # Start at the final threshold.
    previous_stage_residuals = None
    while True:
        min_tau = final_tau if final_tau else _PATH_MIN_THRESHOLD
        tau = max(tau, min_tau)
        is_final_stage = tau == final_tau
        stage_iterates = islice(plan.run_stage(model, tau), plan.max_steps)
        for step_count, stage_iterate in enumerate(stage_iterates, start=1):
            model, residual, change = stage_iterate
            is_stage_finished = step_count == plan.max_steps or plan.has_stalled(
                stage_iterate, is_final_stage
            )
            stopping_measure = residual
            if is_stage_finished and is_final_stage:
                # Only the change over a whole stage shows that no term is about to be added.
                residuals = operator.compute_residual(model)
                if previous_stage_residuals is not None:
                    stage_step = make_descent_step(model, observed, residuals, previous_stage_residuals)
                    assert stage_step.stopping_measure is not None
                    stopping_measure = min(residual, stage_step.stopping_measure)
                previous_stage_residuals = residuals
            yield Step(model, residual=residual, change=change, stopping_measure=stopping_measure)
            if is_stage_finished:
                break
        if final_tau is None:
            best_point = monitor.check_overfitting(model, tau, residual)
            if best_point is not None:
                model = best_point.model
                final_tau = best_point.tau
        tau *= tau_decay

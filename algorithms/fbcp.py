"""Fully Bayesian CP factorization, FBCP (Zhao, Zhang and Cichocki, 2015)."""

from collections.abc import Generator as StepGenerator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from math import inf, log, pi, prod
from typing import Unpack

import numpy as np
from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from kernels.runtime.tolerances import FLOAT32_MIN_DENOMINATOR
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step, make_descent_step
from kernels.tensor.cp import CP
from kernels.tensor.cp_als import CPALSState, count_component_parameters
from kernels.tensor.offsets import CP_OFFSETS
from kernels.tensor.shrinkage_sweeps import SHRINKAGE_DEFAULT_TOL, ShrinkageSweeps
from kernels.tensor.variational_cp import CPPosterior, VariationalCPState, VariationalSweep

# All constants are empirical, from random CP tensors with and without noise, and a color image.
_FBCP_DEFAULT_TOL = 1e-5
# The first stage has this rank, and each later stage multiplies the rank by the growth factor.
_FBCP_INITIAL_RANK = 4
_FBCP_RANK_GROWTH = 2
# A stage has at least this many observed entries for each parameter, unless its rank is 1.
_FBCP_MIN_OVERSAMPLING = 2
# The number of ALS sweeps that initialize a stage, at most, and the stopping measure that ends them on noisy
# data.
_FBCP_MAX_INIT_SWEEPS = 200
_FBCP_INIT_TOL = 3e-5
# A stage ends when its stopping measure is below this value, or after this many sweeps.
_FBCP_STAGE_TOL = 1e-3
_FBCP_MAX_STAGE_SWEEPS = 50
# A fit with a smaller residual, relative to that of the mean, is exact, and needs no further component.
_FBCP_EXACT_RESIDUAL = 1e-4
# Number of copies of the row covariances that the memory check allows.
_FBCP_COVARIANCE_COPY_COUNT = 6


@reduce_offset(CP_OFFSETS)
def fbcp(data: ObservedLike, *, max_rank: int = 32, **options: Unpack[SolverOptions]) -> Completion[CP]:
    r"""Complete a tensor by a Bayesian CP factorization that finds its rank (FBCP).

    Parameters
    ----------
    data : array_like, sparse array or Observed
        Real tensor :math:`T` with two or more axes. NaN marks a missing entry; see `observe` for the other
        input formats.
    max_rank : int, default 32
        Upper limit of the rank. Time and memory grow with the square of the rank that is reached.
    **options
        ``tol`` (default 1e-5), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The run converges when the rank is final and the update of the
        observed entries, relative to the data, is below ``tol``, or its square is below ``tol`` times the
        squared residual.

    Returns
    -------
    Completion
        Its ``model`` is a `CP` of the posterior means, with one column for each remaining component.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If a slice has no observed entry, or the observed pattern is disconnected.

    Notes
    -----
    In the model of [1]_, the entries have Gaussian noise of precision :math:`\tau`, and every factor row has
    the prior :math:`N(0, \text{diag}(\lambda)^{-1})`. Variational inference gives each row the posterior

    .. math::
        V = \Big(\tau \sum_e E[b_e b_e^T] + \text{diag}(\lambda)\Big)^{-1}, \quad
        a = \tau V \sum_e T_e E[b_e],

    where :math:`b_e` is the product of the other factors' rows at its entry :math:`e`. The precision
    :math:`\lambda_r` of a component that the data does not support diverges, and the component is removed.

    Unlike in [1]_, the Gamma hyperpriors are taken at their noninformative limit, and each sweep also
    optimizes the scale of each component's factors. Instead of one run from a large rank, stages start from
    the ALS fit of `cp_wopt` at doubling ranks, and then with one component fewer, while the evidence lower
    bound increases. If no stage exceeds the bound of a constant tensor, the estimate is the mean.

    It never forms the dense tensor. ``rankfill export fbcp`` writes this method as one standalone file.

    References
    ----------
    .. [1] Q. Zhao, L. Zhang, A. Cichocki, "Bayesian CP factorization of incomplete tensors with automatic
       rank determination", IEEE TPAMI 37(9), 2015, arXiv:1401.6497.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.einsum("i,j,k->ijk", *np.tile([2.0, 3.0, 4.0, 5.0], (3, 1)))
    >>> data[0, 1, 2] = np.nan  # The true value is 24.
    >>> result = rankfill.fbcp(data)
    >>> round(float(result.filled()[0, 1, 2])), result.model.rank
    (24, 1)
    """
    observed = observe_real(data)
    supported_rank = int(observed.size / _FBCP_MIN_OVERSAMPLING / count_component_parameters(observed.shape))
    shape_rank = prod(observed.shape) // max(observed.shape)
    max_rank = min(check_integer("max_rank", max_rank, 1), max(supported_rank, 1), shape_rank)
    method = partial(_iterate_fbcp, max_rank=max_rank)
    return iterate(method, observed, solver_name="fbcp", default_tol=_FBCP_DEFAULT_TOL, **options)


def _initialize_cp_posterior(
    observed: Observed, state: VariationalCPState, start: CP | None, rank: int, rng: Generator
) -> VariationalSweep:
    """Return a posterior without uncertainty, at the ALS fit of rank `rank` from `start`."""
    require_memory((sum(observed.shape), rank, rank, _FBCP_COVARIANCE_COPY_COUNT), "lower max_rank")
    sweeps = ShrinkageSweeps(observed, CPALSState(observed, rank), allow_mean_fill=False)
    for step in islice(sweeps.iterate_steps(observed, start, rng), _FBCP_MAX_INIT_SWEEPS):
        if step.has_converged(min(_FBCP_INIT_TOL, step.change / 2)) or step.change < SHRINKAGE_DEFAULT_TOL:
            break
    means = list(step.model.factors)
    residuals = state.evaluator.compute_residual(means)
    posterior = CPPosterior(
        means,
        [np.zeros((len(mean), rank, rank)) for mean in means],
        precisions=1 / (np.mean(np.vstack(means) ** 2, axis=0) + FLOAT32_MIN_DENOMINATOR),
        noise_precision=1 / state.limit_noise_variance(float(np.mean(residuals**2))),
    )
    return VariationalSweep(posterior, residuals, -inf)


def _iterate_variational_sweeps(
    observed: Observed, state: VariationalCPState, sweep: VariationalSweep
) -> Iterator[tuple[VariationalSweep, Step[CP]]]:
    """Yield the sweeps that follow `sweep`, until no component remains."""
    while sweep.posterior.rank > 0:
        previous_residuals = sweep.residuals
        sweep = state.run_sweep(sweep.posterior)
        step = make_descent_step(
            CP(tuple(sweep.posterior.means)), observed, sweep.residuals, previous_residuals
        )
        previous_rank = sweep.posterior.rank
        sweep = sweep._replace(posterior=sweep.posterior.remove_irrelevant_components())
        yield sweep, replace(step, can_stop=sweep.posterior.rank == previous_rank)


def _run_fbcp_stage(
    observed: Observed, state: VariationalCPState, start: CP | None, rank: int, rng: Generator
) -> StepGenerator[Step[CP], None, VariationalSweep]:
    """Yield the sweeps from the ALS fit of rank `rank` until they stall, and return the last one."""
    last_sweep = _initialize_cp_posterior(observed, state, start, rank, rng)
    for sweep, step in islice(
        _iterate_variational_sweeps(observed, state, last_sweep), _FBCP_MAX_STAGE_SWEEPS
    ):
        last_sweep = sweep
        yield replace(step, can_stop=False)
        if step.has_converged(_FBCP_STAGE_TOL):
            break
    return last_sweep


def _sort_mean_components(posterior: CPPosterior) -> CP:
    """Return the model of the posterior means, with its components in order of decreasing norm."""
    order = np.argsort(-np.prod([np.linalg.norm(mean, axis=0) for mean in posterior.means], axis=0))
    return CP(tuple(mean[:, order] for mean in posterior.means))


def _iterate_fbcp(observed: Observed, start: CP | None, rng: Generator, max_rank: int) -> Iterator[Step[CP]]:
    """Yield stages of increasing and then decreasing rank, and then continue the best stage."""
    values: Array = np.asarray(observed.values, float)
    mean_model = CP.make_constant(observed.shape, float(values.mean()))
    mean_residual = float(np.linalg.norm(values - values.mean())) / observed.norm
    mean_step = Step(mean_model, residual=mean_residual, change=0.0, is_finished=True)
    if values.min() == values.max():
        yield mean_step
        return

    def is_exact(sweep: VariationalSweep) -> bool:
        return bool(np.linalg.norm(sweep.residuals) < _FBCP_EXACT_RESIDUAL * mean_residual * observed.norm)

    def is_improvement(sweep: VariationalSweep) -> bool:
        bound = mean_bound if best is None else best.lower_bound
        return sweep.posterior.rank > 0 and (sweep.lower_bound > bound or is_exact(sweep))

    state = VariationalCPState(observed)
    mean_bound = -observed.size / 2 * (log(2 * pi * values.var()) + 1)
    best: VariationalSweep | None = None
    rank = _FBCP_INITIAL_RANK if start is None else start.rank
    for stage in range(max_rank):
        rank = min(rank, max_rank)
        sweep = yield from _run_fbcp_stage(observed, state, start, rank, rng)
        if is_improvement(sweep):
            best = sweep
            start = _sort_mean_components(sweep.posterior)
        elif stage > 0:
            break
        if rank == max_rank or is_exact(sweep):
            break
        rank *= _FBCP_RANK_GROWTH
    # With little noise, the sweeps would take very long to merge two components that share a true one.
    while best is not None and best.posterior.rank > 1:
        start = _sort_mean_components(best.posterior)
        sweep = yield from _run_fbcp_stage(observed, state, start, start.rank - 1, rng)
        if not is_improvement(sweep):
            break
        best = sweep
    if best is not None:
        yield from (step for _, step in _iterate_variational_sweeps(observed, state, best))
    yield mean_step

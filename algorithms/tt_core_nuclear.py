"""Tensor-train completion with nuclear norms on the cores, LTTCTNNm (Dou, Wu, Huang and Chen)."""

from collections import abc, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from math import hypot, sqrt
from typing import Unpack

import numpy as np
from numpy.linalg import eigh
from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_number
from kernels.linalg.reductions import compute_norm_and_distance
from kernels.linalg.tall_matrices import dot
from kernels.runtime.array_types import Array
from kernels.solver.driver import SolverOptions, iterate, resolve_tol
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step
from kernels.tensor.offsets import TRAIN_OFFSETS
from kernels.tensor.train_contraction import reverse_cores
from kernels.tensor.train_initialization import compute_sparse_tt_svd, compute_spectral_train, make_mean_train
from kernels.tensor.train_model import TensorTrain, pad_train_with_zeros, propagate_gram
from kernels.tensor.train_objective import TTEvaluator
from kernels.tensor.train_ranks import Ranks, check_bond_ranks, clip_to_feasible_ranks
from kernels.tensor.train_validation import iterate_with_validation
from kernels.tensor.unfolding_shrinkage import shrink_unfoldings

# The parameters of the plain iteration. The initial rho is empirical, and the others are from the paper.
_LTTC_PLAIN_ALPHA = 0.1
_LTTC_PLAIN_INITIAL_RHO = 1e-3
_LTTC_PLAIN_RHO_GROWTH = 1.1
_LTTC_PLAIN_MAX_RHO = 100

# Added to quantities that must be positive. Negligible for scaled data.
_LTTC_MIN_NOISE = 1e-15
_LTTC_MIN_SQUARED_NORM = 1e-60

# The remaining constants are empirical. First, those of the stopping test.
_LTTC_DEFAULT_TOL = 1e-6
_LTTC_EXACT_TOL_FACTOR = 5  # A fit is exact if its residual is below this multiple of tol.
_LTTC_DRIFT_FACTOR = 20  # A fit has converged if its mean update is below this * sqrt(tol) * residual.
_LTTC_DRIFT_WINDOW = 4  # Number of updates in that mean. Momentum makes single updates oscillate.

# Initialization and restarts.
_LTTC_INIT_SVD_SCALE = 0.1  # Multiplies the TT-SVD.
_LTTC_INIT_NOISE_SCALE = 0.3  # Size of the random train, relative to the data.
_LTTC_RESTART_NOISE_LEVELS = (1, 0.1, 0.01, 0.001)  # The maximum noise of each run, relative to the data.
_LTTC_RESTART_IMPROVEMENT = 0.7  # A run replaces the best one if it reduces the residual by this factor.
_LTTC_FAILED_RESIDUAL = 0.9  # A cold start with a larger relative residual is always restarted.
_LTTC_MIN_EXPLAINED_FRACTION = 0.1  # A missing component explains at least this much of the residual,
_LTTC_CHANCE_FACTOR = 5  # and this multiple of what it would explain by chance.

# Rank reduction.
_LTTC_STALL_STEP_COUNT = 150  # A fit that is not exact after this many steps has stalled.
_LTTC_REDUCTION_MAX_RESIDUAL = 0.1  # Lower ranks are tried only below this relative residual,
_LTTC_REDUCTION_MIN_DISTANCE = 0.5  # and if truncation changes the train by this fraction of the residual.

# The accelerated iteration.
_LTTC_PENALTY_DIVISOR = 15  # The default penalty is the gradient caused by the noise, divided by this.
_LTTC_HIGH_NOISE_SLOPE = 3  # It is multiplied by 1 + this * the squared relative residual,
_LTTC_MAX_HIGH_NOISE_FACTOR = 2  # up to this maximum, beyond which it can remove every component.
_LTTC_INITIAL_NOISE_FACTOR = 3  # The initial annealed noise of a cold start, relative to the maximum noise.
_LTTC_ANNEALING_DECAY = 0.85  # Multiplies the annealed noise in each step.
_LTTC_RHO_FACTOR = 1.5  # The ratio of rho to the penalty, for a core of unit scale.
_LTTC_MOMENTUM_OFFSET = 3  # The momentum is k / (k + this), k steps after a restart,
_LTTC_MAX_MOMENTUM = 0.7  # up to this maximum.
_LTTC_INITIAL_CURVATURE_FACTOR = 10  # The initial inverse step size, relative to the observed fraction.
_LTTC_CURVATURE_DECAY = 0.85  # The inverse step size decreases by at most this factor in each step,
_LTTC_CURVATURE_MARGIN = 1.3  # and is at least this multiple of the measured curvature.
_LTTC_MIN_MEASURABLE_STEP = 1e-7  # A smaller relative step is too inexact to measure the curvature.


@reduce_offset(TRAIN_OFFSETS, disabled_by=("plain", "penalty"))
def tt_core_nuclear(
    data: ObservedLike,
    rank: Ranks,
    *,
    penalty: float | None = None,
    plain: bool = False,
    **options: Unpack[SolverOptions],
) -> Completion[TensorTrain]:
    r"""Complete a tensor as a tensor train whose cores have low rank in each of their three unfoldings.

    Parameters
    ----------
    data : array_like, sparse array or Observed
        Real tensor :math:`T` with two or more axes. NaN marks a missing entry; see `observe` for the other
        input formats.
    rank : int or sequence of int
        The tensor-train rank: one for all bonds, or one for each bond.
    penalty : float, optional
        :math:`w`, which is :math:`\alpha / \lambda` in [1]_, for :math:`T` in the data's units. By default it
        increases with the residual, so that it suits noisy data and vanishes on exact data. If it is given,
        the rank is not lowered.
    plain : bool, default False
        If True, iterate as in [1]_: from standard normal cores, with :math:`\alpha = 0.1` and a :math:`\rho`
        that is multiplied by 1.1 in each step, from 0.001 to 100. Those values, and the default
        :math:`w = 1`, are for data scaled to a maximum magnitude of 1.
    **options
        ``tol`` (default 1e-6), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The run converges when the relative residual is below ``5*tol``,
        or the mean update of the observed entries is below ``20*sqrt(tol)`` times the residual. With
        `plain`, ``tol`` bounds the relative update.

    Returns
    -------
    Completion
        Its ``model`` is a `TensorTrain`.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, the estimate diverges, or the observed entries do not
        determine the model. ``converged`` is then False.
    UndeterminedWarning
        If a slice has no observed entry, or the observed pattern is disconnected.

    Notes
    -----
    ADMM, with one copy of each core :math:`G_n` for each unfolding, minimizes

    .. math:: \|P_\Omega(\Psi(G) - T)\|^2 / 2 + w \sum_n \sum_{i=1}^3 \|(G_n)_{(i)}\|_*.

    The filled tensor of [1]_ is stored as a train plus its residual, and never formed. Unlike [1]_, it starts
    from a sparse TT-SVD, the gradient step has momentum and is as long as the sampling allows, and
    :math:`\rho` has a fixed ratio to :math:`w`. A nearly exact fit that stalls is retried at lower ranks.
    Unless `plain` is True, the fit is validated, and repeated from an ALS start if it fails; see `tt_als`.
    ``rankfill export tt_core_nuclear`` writes this method as one standalone file.

    References
    ----------
    .. [1] Dou, Wu, Huang, Chen, "Low-rank tensor completion based on tensor train decomposition" (in
       Chinese).

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.einsum("i,j,k->ijk", *np.tile([2.0, 3.0, 4.0, 5.0], (3, 1)))
    >>> data[0, 1, 2] = np.nan  # The true value is 24.
    >>> result = rankfill.tt_core_nuclear(data, rank=1)
    >>> round(float(result.filled()[0, 1, 2]))
    24
    """
    observed = observe_real(data)
    ranks = check_bond_ranks(rank, observed.shape)
    if penalty is not None:
        penalty = check_number("penalty", penalty, strict=True) / observed.scale
        penalty /= observed.scale ** (1 - 1 / len(observed.shape))
        if penalty == 0:  # The division underflowed, and the ADMM needs a positive penalty.
            penalty = None
    tol = resolve_tol(options, _LTTC_DEFAULT_TOL)
    if plain:
        method = partial(_iterate_plain_admm, ranks=ranks, penalty=penalty)
    else:
        solver = partial(_iterate_with_restarts, penalty=penalty, tol=tol)
        method = partial(
            iterate_with_validation, solver=solver, ranks=ranks, tol=tol, can_lower_ranks=penalty is None
        )
    return iterate(method, observed, solver_name="tt_core_nuclear", default_tol=_LTTC_DEFAULT_TOL, **options)


class _CoreADMM:
    """The ADMM state: three copies of each core, and their dual variables divided by the penalty."""

    def __init__(self, observed: Observed, train: TensorTrain) -> None:
        self.evaluator = TTEvaluator(observed)
        self._copies = [np.zeros((3, *core.shape)) for core in train.cores]
        self._duals = [np.zeros((3, *core.shape)) for core in train.cores]

    def take_step(
        self,
        train: TensorTrain,
        base: TensorTrain,
        residuals: Array,
        penalty: float,
        rhos: Sequence[float],
        step_size: float = 1.0,
    ) -> TensorTrain:
        """Fit each core of `train` to the filled tensor, ``base + step_size * residuals``."""
        cores = list(train.cores)
        # The inner products of the interfaces: of the train with itself (gram), and with `base` (cross).
        right_grams = [np.ones((1, 1))]
        right_crosses = [np.ones((1, 1))]
        for core, base_core in zip(reverse_cores(cores[1:]), reverse_cores(base.cores[1:]), strict=True):
            right_grams.append(propagate_gram(right_grams[-1], core, core))
            right_crosses.append(propagate_gram(right_crosses[-1], base_core, core))
        left_gram = np.ones((1, 1))
        left_cross = np.ones((1, 1))
        for axis, rho in enumerate(rhos):
            gradient = self.evaluator.compute_gradients(cores, residuals, axis)[0]
            target = (
                step_size * gradient + np.tensordot(left_cross, base.cores[axis], 1) @ right_crosses.pop()
            )
            target += (rho * self._copies[axis] + penalty * self._duals[axis]).sum(axis=0)
            cores[axis] = _solve_core_system(left_gram, right_grams.pop(), 3 * rho, target)
            left_gram = propagate_gram(left_gram, cores[axis], cores[axis])
            left_cross = propagate_gram(left_cross, cores[axis], base.cores[axis])
        self._update_copies_and_duals(cores, penalty, rhos)
        return TensorTrain(tuple(cores))

    def _update_copies_and_duals(self, cores: Sequence[Array], penalty: float, rhos: Sequence[float]) -> None:
        """Apply equations (12) and (13) of the paper."""
        for core, copies, duals, rho in zip(cores, self._copies, self._duals, rhos, strict=True):
            threshold = penalty / rho
            copies[:] = [core - threshold * dual for dual in duals]
            shrink_unfoldings(list(copies), thresholds=[threshold] * 3, unpenalized_counts=[0] * 3)
            for copy, dual in zip(copies, duals, strict=True):
                dual += (copy - core) / threshold


def _solve_core_system(left_gram: Array, right_gram: Array, ridge: float, target: Array) -> Array:
    """Solve ``left_gram @ G @ right_gram + ridge * G = target`` for the core G: equations (10) and (11)."""
    left_values, left_vectors = eigh(left_gram)
    right_values, right_vectors = eigh(right_gram)
    eigenvalues = np.abs(left_values[:, None, None] * right_values) + ridge
    solution_in_eigenbasis = np.tensordot(left_vectors.T, target, 1) @ right_vectors / eigenvalues
    return np.tensordot(left_vectors, solution_in_eigenbasis, 1) @ right_vectors.T


def _iterate_plain_admm(
    observed: Observed,
    start: TensorTrain | None,
    rng: Generator,
    ranks: tuple[int, ...],
    penalty: float | None,
) -> Iterator[Step[TensorTrain]]:
    """Yield the paper's iterates, with its parameters rescaled to the maximum magnitude of the data."""
    order = len(observed.shape)
    peak = float(np.abs(observed.values).max())
    if peak == 0:
        peak = 1.0
    if penalty is None:
        penalty = peak ** (2 - 1 / order)
    if start is None:
        train = TensorTrain.make_random(observed.shape, ranks, rng).apply_scale(peak)
        base = make_mean_train(observed)
    else:
        train = start.resize_ranks(ranks, rng)
        base = train
    admm = _CoreADMM(observed, train)
    residuals = admm.evaluator.compute_residual(base.cores)
    rho = _LTTC_PLAIN_INITIAL_RHO
    while True:
        scaled_rho = rho / _LTTC_PLAIN_ALPHA * penalty / peak ** (1 / order)
        train = admm.take_step(train, base, residuals, penalty, [scaled_rho] * order)
        base = train
        rho = min(_LTTC_PLAIN_RHO_GROWTH * rho, _LTTC_PLAIN_MAX_RHO)
        previous_residuals = residuals
        residuals = admm.evaluator.compute_residual(train.cores)
        residual, change = compute_norm_and_distance(residuals, previous_residuals, observed.norm)
        yield Step(train, residual=residual, change=change, stopping_measure=change)


def _iterate_with_restarts(
    observed: Observed,
    start: TensorTrain | None,
    rng: Generator,
    ranks: tuple[int, ...],
    penalty: float | None,
    tol: float,
) -> Iterator[Step[TensorTrain]]:
    """Yield the iterates of one or more runs, and finally the best result.

    A component that the large initial penalty removes cannot return. If the residual contains such a
    component, the run is repeated with a smaller initial penalty.
    """
    exact_residual = _LTTC_EXACT_TOL_FACTOR * tol
    is_cold_start = start is None
    best_step = None
    for max_noise in observed.root_mean_square * np.array(_LTTC_RESTART_NOISE_LEVELS):
        if start is None:
            train = _make_perturbed_init(observed, ranks, rng)
        else:
            train = start.resize_ranks(ranks, rng).balance_cores()
        steps = _iterate_accelerated_admm(observed, train, penalty, max_noise, anneal=start is None)
        start = None  # Only the first run is warm-started.
        step = yield from _iterate_until_converged(islice(steps, _LTTC_STALL_STEP_COUNT), tol)
        if penalty is None and step.residual > exact_residual:
            yield from _iterate_at_lower_ranks(observed, step, tol)
        if not step.has_converged(tol):
            step = yield from _iterate_until_converged(steps, tol)
        if best_step is None or step.residual < _LTTC_RESTART_IMPROVEMENT * best_step.residual:
            best_step = step
        if best_step.residual <= exact_residual:
            break
        if is_cold_start and best_step.residual >= _LTTC_FAILED_RESIDUAL:
            continue
        if penalty is not None or not _has_residual_component(observed, best_step.model, rng):
            break
    assert best_step is not None
    yield best_step


def _iterate_until_converged(
    steps: Iterator[Step[TensorTrain]], tol: float
) -> abc.Generator[Step[TensorTrain], None, Step[TensorTrain]]:
    """Yield the `steps` before the first one that meets `tol`, and return the last one consumed."""
    for step in steps:
        if step.has_converged(tol):
            break
        yield step
    return step


def _iterate_at_lower_ranks(
    observed: Observed, stalled_step: Step[TensorTrain], tol: float
) -> Iterator[Step[TensorTrain]]:
    """Refit at decreasing ranks. Yield a refit only if it is exact, and otherwise repeat `stalled_step`.

    With few entries, redundant components can cancel on the observed entries and so form a local minimum.
    """
    tensor_norm = observed.norm / sqrt(observed.density)
    min_distance = _LTTC_REDUCTION_MIN_DISTANCE * stalled_step.residual * tensor_norm
    step = stalled_step
    while max(step.model.ranks) > 1 and step.residual < _LTTC_REDUCTION_MAX_RESIDUAL:
        max_rank = max(step.model.ranks) - 1
        ranks = clip_to_feasible_ranks([min(rank, max_rank) for rank in step.model.ranks], observed.shape)
        train = step.model.truncate_ranks(ranks)
        if step is stalled_step and train.compute_distance(stalled_step.model) < min_distance:
            return  # The weakest components are smaller than the residual, as with noisy data.
        steps = _iterate_accelerated_admm(observed, train, None, observed.root_mean_square, anneal=False)
        for step in islice(steps, _LTTC_STALL_STEP_COUNT):
            if step.residual <= _LTTC_EXACT_TOL_FACTOR * tol:
                yield replace(step, model=pad_train_with_zeros(step.model, stalled_step.model.ranks))
            yield replace(stalled_step, can_stop=False)
            if step.has_converged(tol):
                break


def _make_perturbed_init(observed: Observed, ranks: tuple[int, ...], rng: Generator) -> TensorTrain:
    """Return a TT-SVD, which finds the strong components, plus noise, which seeds the weak ones."""
    train = compute_spectral_train(observed, observed.values, ranks, rng)
    train = train.apply_scale(_LTTC_INIT_SVD_SCALE).balance_cores()
    noise_std = _LTTC_INIT_NOISE_SCALE * observed.root_mean_square
    noise = TensorTrain.make_random(observed.shape, train.ranks, rng, noise_std)
    return TensorTrain(tuple(map(np.add, train.cores, noise.cores, strict=True)))


def _has_residual_component(observed: Observed, train: TensorTrain, rng: Generator) -> bool:
    """Return whether a rank-one tensor explains a significant fraction of the residual of `train`."""
    residuals = observed.values - train.predict(*observed.indices)
    component = compute_sparse_tt_svd(observed, residuals, [1] * len(train.ranks), rng)
    values = component.predict(*observed.indices)
    min_fraction = max(
        _LTTC_MIN_EXPLAINED_FRACTION, _LTTC_CHANCE_FACTOR * sum(observed.shape) / observed.size
    )
    return dot(values, residuals) ** 2 > min_fraction * dot(values, values) * dot(residuals, residuals)


def _extrapolate_train(train: TensorTrain, previous_train: TensorTrain, momentum: float) -> TensorTrain:
    """Return `train` plus `momentum` times the last update of each core."""
    pairs = zip(train.cores, previous_train.cores, strict=True)
    return TensorTrain(tuple(core + momentum * (core - previous_core) for core, previous_core in pairs))


def _compute_core_rho(core: Array, penalty: float) -> float:
    """Return the ADMM parameter rho for `core`, inversely proportional to its typical singular value."""
    rank_sum = len(core) + core.shape[2]
    return _LTTC_RHO_FACTOR * penalty * sqrt(rank_sum / (dot(core, core) + _LTTC_MIN_SQUARED_NORM))


def _iterate_accelerated_admm(
    observed: Observed, train: TensorTrain, penalty: float | None, max_noise: float, anneal: bool
) -> Iterator[Step[TensorTrain]]:
    """Yield ADMM iterates with momentum and an adaptive step size.

    If `penalty` is None, it increases with the RMS residual, up to `max_noise`. With `anneal`, it starts
    larger, which removes the initialization's noise from the missing entries.
    """
    admm = _CoreADMM(observed, train)
    tensor_norm = observed.norm / sqrt(observed.density)
    # The gradient that unit noise causes in one core, if all cores have the same norm.
    noise_gradient = sqrt(observed.density * max(observed.shape)) * tensor_norm ** (
        1 - 1 / len(observed.shape)
    )
    penalty_per_noise = noise_gradient / _LTTC_PENALTY_DIVISOR
    data_scale = observed.norm / sqrt(observed.size)
    annealed_noise = _LTTC_INITIAL_NOISE_FACTOR * max_noise if anneal else 0.0
    inverse_step_size = min(_LTTC_INITIAL_CURVATURE_FACTOR * observed.density, 1)
    steps_since_restart = 0
    previous_train = train
    residuals = admm.evaluator.compute_residual(train.cores)
    recent_residuals = deque([residuals], maxlen=_LTTC_DRIFT_WINDOW)
    while True:
        annealed_noise *= _LTTC_ANNEALING_DECAY
        annealed_penalty = penalty_per_noise * annealed_noise
        if penalty is None:
            noise = min(sqrt(dot(residuals, residuals) / observed.size), max_noise)
            high_noise_factor = min(
                1 + _LTTC_HIGH_NOISE_SLOPE * (noise / data_scale) ** 2, _LTTC_MAX_HIGH_NOISE_FACTOR
            )
            target_penalty = high_noise_factor * penalty_per_noise * (noise + _LTTC_MIN_NOISE)
        else:
            target_penalty = penalty
        step_penalty = max(target_penalty, annealed_penalty) / inverse_step_size

        # Take one ADMM step from the extrapolated train.
        momentum = min(
            steps_since_restart / (steps_since_restart + _LTTC_MOMENTUM_OFFSET), _LTTC_MAX_MOMENTUM
        )
        base = _extrapolate_train(train, previous_train, momentum)
        base_residuals = admm.evaluator.compute_residual(base.cores) if momentum > 0 else residuals
        rhos = [_compute_core_rho(core, step_penalty) for core in train.cores]
        previous_train = train
        previous_residuals = residuals
        train = admm.take_step(base, base, base_residuals, step_penalty, rhos, 1 / inverse_step_size)
        residuals = admm.evaluator.compute_residual(train.cores)

        residual, change = compute_norm_and_distance(residuals, previous_residuals, observed.norm)
        _, drift = compute_norm_and_distance(
            residuals, recent_residuals[0], observed.norm * len(recent_residuals)
        )
        recent_residuals.append(residuals)
        stopping_measure = residual / _LTTC_EXACT_TOL_FACTOR
        if residual > 0 and annealed_penalty <= target_penalty:
            stopping_measure = min(stopping_measure, (drift / (_LTTC_DRIFT_FACTOR * residual)) ** 2)
        yield Step(train, residual=residual, change=change, stopping_measure=stopping_measure)

        # Restart the momentum unless the ADMM step is at an acute angle to the whole update.
        _, step_norm = compute_norm_and_distance(residuals, base_residuals, observed.norm)
        _, momentum_norm = compute_norm_and_distance(previous_residuals, base_residuals, observed.norm)
        if hypot(step_norm, change) > momentum_norm:
            steps_since_restart += 1
        else:
            steps_since_restart = 0

        # The curvature along the step is the fraction of its squared norm on the observed entries.
        distance = train.compute_distance(base)
        if distance > _LTTC_MIN_MEASURABLE_STEP * tensor_norm:
            curvature = (step_norm * observed.norm / distance) ** 2
            inverse_step_size = max(
                _LTTC_CURVATURE_DECAY * inverse_step_size, _LTTC_CURVATURE_MARGIN * curvature
            )
            inverse_step_size = min(inverse_step_size, 1)

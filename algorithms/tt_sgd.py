"""Tensor-train stochastic gradient descent, TT-SGD (Yuan, Zhao, Gui and Cao, 2019)."""

from collections.abc import Iterator
from functools import partial
from typing import Unpack

from numpy.linalg import norm
from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer, check_number
from kernels.solver.driver import SolverOptions, iterate, resolve_tol
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step, make_descent_step
from kernels.tensor.offsets import TRAIN_OFFSETS
from kernels.tensor.train_adam import TTAdamOptimizer
from kernels.tensor.train_initialization import make_descent_start
from kernels.tensor.train_model import TensorTrain
from kernels.tensor.train_objective import TTEvaluator, compute_decay_per_variance
from kernels.tensor.train_ranks import Ranks, check_bond_ranks
from kernels.tensor.train_validation import iterate_with_validation

# All of these constants are empirical.
_TT_SGD_DEFAULT_TOL = 1e-6
_TT_SGD_MIN_STEP_COUNT = 5000  # Lower limit of the default number of steps in an iteration.
_TT_SGD_RATE_DECAY = 0.8  # Multiplies the learning rate after an iteration that does not reduce the residual.
_TT_SGD_FULL_RATE_RESIDUAL = 0.3  # A start with a lower relative residual has a proportionally lower rate.


@reduce_offset(TRAIN_OFFSETS)
def tt_sgd(
    data: ObservedLike,
    rank: Ranks,
    *,
    rate: float = 0.01,
    steps: int | None = None,
    plain: bool = False,
    **options: Unpack[SolverOptions],
) -> Completion[TensorTrain]:
    r"""Complete a tensor by stochastic gradient descent on a tensor train (TT-SGD), with Adam.

    Parameters
    ----------
    data : array_like, sparse array or Observed
        Real tensor :math:`T` with two or more axes. NaN marks a missing entry; see `observe` for the other
        input formats.
    rank : int or sequence of int
        The tensor-train rank: one for all bonds, or one for each bond.
    rate : float, default 0.01
        The initial learning rate, for data scaled to a maximum magnitude between 1 and 2. Unless `plain` is
        True, it is lower for a start whose relative residual is below 0.3.
    steps : int, optional
        Number of steps in one iteration. The default is the number of observed entries, and at least 5000.
    plain : bool, default False
        If True, start from small random cores and use no weight decay and no validation, as in [1]_.
    **options
        ``tol`` (default 1e-6), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The run converges when the update of the observed entries,
        relative to the data, is below ``tol``, or its square is below ``tol`` times the squared residual.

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
    Each step uses one random observed entry. With its error :math:`e` and its interface vectors :math:`l`
    and :math:`r`, the gradient in its slice of a core is :math:`e\,l r^T`. Unlike in [1]_, the learning rate
    is multiplied by 0.8 whenever an iteration does not reduce the residual, so that the run can converge.
    Unless `plain` is True, it starts from a sparse TT-SVD, has a weight decay proportional to the squared
    residual, which vanishes on exact data, and validates the fit and repeats it from an ALS start if it
    fails; see `tt_als`.
    ``rankfill export tt_sgd`` writes this method as one standalone file.

    References
    ----------
    .. [1] L. Yuan, Q. Zhao, L. Gui, J. Cao, "High-order tensor completion via gradient-based optimization
       under tensor train format", Signal Processing: Image Communication 73, 2019, arXiv:1804.01983.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.einsum("i,j,k->ijk", *np.tile([2.0, 3.0, 4.0, 5.0], (3, 1)))
    >>> data[0, 1, 2] = np.nan  # The true value is 24.
    >>> result = rankfill.tt_sgd(data, rank=1)
    >>> round(float(result.filled()[0, 1, 2]))
    24
    """
    observed = observe_real(data)
    ranks = check_bond_ranks(rank, observed.shape)
    rate = check_number("rate", rate, strict=True)
    if steps is None:
        steps = max(observed.size, _TT_SGD_MIN_STEP_COUNT)
    step_count = check_integer("steps", steps, 1)
    solver = partial(_iterate_tt_sgd, learning_rate=rate, step_count=step_count, plain=plain)
    if plain:
        method = partial(solver, ranks=ranks)
    else:
        tol = resolve_tol(options, _TT_SGD_DEFAULT_TOL)
        method = partial(iterate_with_validation, solver=solver, ranks=ranks, tol=tol)
    return iterate(method, observed, solver_name="tt_sgd", default_tol=_TT_SGD_DEFAULT_TOL, **options)


def _iterate_tt_sgd(
    observed: Observed,
    start: TensorTrain | None,
    rng: Generator,
    ranks: tuple[int, ...],
    learning_rate: float,
    step_count: int,
    plain: bool,
) -> Iterator[Step[TensorTrain]]:
    """Yield the train after every `step_count` Adam steps."""
    train = make_descent_start(observed, start, ranks, rng, plain)
    evaluator = TTEvaluator(observed)
    optimizer = TTAdamOptimizer(observed, train)
    residuals = evaluator.compute_residual(train.cores)
    decay_per_variance = 0.0 if plain else compute_decay_per_variance(observed, ranks)
    if not plain:
        # Adam's step length does not depend on the residual, so the full rate would undo an accurate start.
        learning_rate *= min(1, float(norm(residuals)) / observed.norm / _TT_SGD_FULL_RATE_RESIDUAL)
    while True:
        weight_decay = decay_per_variance * float(norm(residuals)) ** 2 / observed.size
        entries = rng.integers(observed.size, size=step_count)
        train = optimizer.run_steps(entries, learning_rate, weight_decay)
        previous_residuals = residuals
        residuals = evaluator.compute_residual(train.cores)
        yield make_descent_step(train, observed, residuals, previous_residuals)
        if norm(residuals) >= norm(previous_residuals):
            learning_rate *= _TT_SGD_RATE_DECAY

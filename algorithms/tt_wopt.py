"""Tensor-train weighted optimization, TT-WOPT (Yuan, Zhao and Cao, 2017)."""

from collections.abc import Iterator
from functools import partial
from itertools import islice
from math import exp, sqrt
from typing import Unpack

from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.linalg.tall_matrices import dot
from kernels.runtime.array_types import Array
from kernels.solver.driver import DEFAULT_TOL, SolverOptions, iterate, resolve_tol
from kernels.solver.lbfgs import Blocks, minimize_with_lbfgs
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step, make_descent_step
from kernels.tensor.offsets import TT_WOPT_OFFSETS
from kernels.tensor.train_initialization import make_descent_start
from kernels.tensor.train_model import TensorTrain
from kernels.tensor.train_objective import TTEvaluator, compute_decay_per_variance
from kernels.tensor.train_ranks import Ranks, check_bond_ranks, count_train_parameters
from kernels.tensor.train_validation import iterate_with_validation

# Number of L-BFGS iterations between two rebalancings of the cores. Empirical.
_TT_WOPT_BALANCING_INTERVAL = 50
# Upper limit of the exponent of the penalty factor, which prevents overflow in a line search.
_TT_WOPT_MAX_PENALTY_EXPONENT = 100


@reduce_offset(TT_WOPT_OFFSETS)
def tt_wopt(
    data: ObservedLike, rank: Ranks, *, plain: bool = False, **options: Unpack[SolverOptions]
) -> Completion[TensorTrain]:
    r"""Complete a tensor by L-BFGS on all cores of a tensor train (TT-WOPT).

    Parameters
    ----------
    data : array_like, sparse array or Observed
        Real tensor :math:`T` with two or more axes. NaN marks a missing entry; see `observe` for the other
        input formats.
    rank : int or sequence of int
        The tensor-train rank: one for all bonds, or one for each bond.
    plain : bool, default False
        If True, start from small random cores and use no weight decay and no validation, as in [1]_.
    **options
        ``tol`` (default 1e-8), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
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
    It minimizes :math:`\|P_\Omega(\Psi(G) - T)\|^2` over the cores :math:`G` of the train :math:`\Psi(G)`,
    and never forms the dense tensor. Unlike [1]_, it rebalances the cores every 50 iterations, since unequal
    norms make the problem ill-conditioned. Unless `plain` is True, it starts from a sparse TT-SVD, has a
    weight decay proportional to the squared residual, which vanishes on exact data, and validates the fit and
    repeats it from an ALS start if it fails; see `tt_als`. ``rankfill export tt_wopt`` writes this method as
    one standalone file.

    References
    ----------
    .. [1] L. Yuan, Q. Zhao, J. Cao, "Completion of high order tensor data with missing entries via
       tensor-train decomposition", ICONIP 2017, arXiv:1709.02641.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.einsum("i,j,k->ijk", *np.tile([2.0, 3.0, 4.0, 5.0], (3, 1)))
    >>> data[0, 1, 2] = np.nan  # The true value is 24.
    >>> result = rankfill.tt_wopt(data, rank=1)
    >>> round(float(result.filled()[0, 1, 2]))
    24
    """
    observed = observe_real(data)
    ranks = check_bond_ranks(rank, observed.shape)
    solver = partial(_iterate_tt_wopt, plain=plain)
    if plain:
        method = partial(solver, ranks=ranks)
    else:
        tol = resolve_tol(options, DEFAULT_TOL)
        method = partial(iterate_with_validation, solver=solver, ranks=ranks, tol=tol)
    return iterate(method, observed, solver_name="tt_wopt", **options)


class _PenalizedTTObjective:
    """The squared residual times ``exp(weight * s)``, where s is the sum of the squared parameters.

    Its stationary points are those of a weight decay of `weight` times the squared residual. Unlike an
    objective with that weight decay, it is the same function in every iteration, as L-BFGS requires.
    """

    def __init__(self, observed: Observed, weight: float) -> None:
        self._evaluator = TTEvaluator(observed)
        self._weight = weight

    def compute_residual_factor(self, cores: Blocks) -> float:
        """Return the factor that multiplies each residual."""
        exponent = self._weight * sum(dot(core, core) for core in cores)
        return sqrt(exp(min(exponent, _TT_WOPT_MAX_PENALTY_EXPONENT)))

    def compute_residuals(self, cores: Blocks) -> Array:
        """Return the residuals whose sum of squares is the objective."""
        residuals = self._evaluator.compute_residual(cores)
        residuals *= self.compute_residual_factor(cores)
        return residuals

    def compute_negative_gradients(self, cores: Blocks, residuals: Array) -> Blocks:
        """Return the negative gradient of half the objective, given the result of `compute_residuals`."""
        factor = self.compute_residual_factor(cores)
        weight_decay = self._weight * dot(residuals, residuals)
        pairs = zip(self._evaluator.compute_gradients(cores, residuals), cores, strict=True)
        return [factor * gradient - weight_decay * core for gradient, core in pairs]


def _iterate_tt_wopt(
    observed: Observed, start: TensorTrain | None, rng: Generator, ranks: tuple[int, ...], plain: bool
) -> Iterator[Step[TensorTrain]]:
    """Yield L-BFGS iterates, restarting from rebalanced cores at a fixed interval."""
    train = make_descent_start(observed, start, ranks, rng, plain)
    # With no more entries than a rank-one train has parameters, the penalty would shrink the train to zero.
    has_penalty = not plain and observed.size > count_train_parameters((1,) * len(ranks), observed.shape)
    weight = compute_decay_per_variance(observed, ranks) / observed.size if has_penalty else 0.0
    objective = _PenalizedTTObjective(observed, weight)
    while True:
        iterates = minimize_with_lbfgs(
            train.cores, objective.compute_residuals, objective.compute_negative_gradients
        )
        for cores, residuals, previous_residuals in islice(iterates, _TT_WOPT_BALANCING_INTERVAL):
            train = TensorTrain(tuple(cores))
            factor = objective.compute_residual_factor(cores)
            yield make_descent_step(train, observed, residuals / factor, previous_residuals / factor)
        train = train.balance_cores()

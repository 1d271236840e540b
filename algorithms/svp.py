"""Singular value projection (Jain, Meka and Dhillon, 2010)."""

from collections.abc import Iterator
from functools import partial
from typing import Unpack

from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer
from kernels.factorization.regularization import select_regularization
from kernels.linalg.reductions import compute_pair_sums
from kernels.linalg.sparse_products import compute_residual
from kernels.linalg.tall_matrices import add_scaled_array, dot
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FIXED_RANK_OFFSETS
from kernels.matrix.partial_svd import (
    LowRankPlusSparse,
    compute_leading_triplets,
    refine_triplets,
    resize_basis,
)
from kernels.matrix.rank_continuation import iterate_with_rank_continuation
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step, make_descent_step

# The initial step size, times the sampling density: the usual 3 / (4 p) of Jain, Meka and Dhillon.
_SVP_INITIAL_STEP_FACTOR = 0.75
# A step size up to 1 never increases the residual, because the gradient has Lipschitz constant 1.
_SVP_SAFE_STEP_SIZE = 1.0
# The factor on the step size when the iterates oscillate. Empirical.
_SVP_OSCILLATION_DECAY = 0.8
# After this many steps with momentum, a rejected step only restarts the momentum. Empirical.
_SVP_MIN_MOMENTUM_STEPS = 3
# The number of basis vectors beyond the rank, and of subspace iterations for the initial basis. Empirical.
_SVP_OVERSAMPLING = 2
_SVP_INITIAL_PASSES = 6


@reduce_offset(FIXED_RANK_OFFSETS)
def svp(
    data: ObservedLike,
    rank: int,
    *,
    plain: bool = False,
    ridge: float | None = None,
    **options: Unpack[SolverOptions],
) -> Completion[LowRank]:
    r"""Complete a matrix of known rank by singular value projection (SVP).

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real matrix :math:`M`. NaN marks a missing entry; see `observe` for the other input formats.
    rank : int
        Rank :math:`r` of the estimate, from 1 to ``min(m, n)``.
    plain : bool, default False
        If True, start from zero at rank `rank` and use no momentum or regularization, as in [1]_. By default
        the rank increases in stages and the steps have momentum; without those, data with a nonzero mean or
        few entries takes thousands of iterations.
    ridge : {None, 0}, default None
        If None, noisy data is regularized as in `als`: once the iteration stalls, sweeps of `als` under
        priors estimated from the data finish the fit. If 0, the result is the least-squares fit.
    **options
        ``tol`` (default 1e-8), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. ``tol`` bounds the update on the observed entries relative to the
        data or, if that is smaller, the squared update relative to the squared residual.

    Returns
    -------
    Completion
        Its ``model`` is a `LowRank` with factors of shapes (m, rank) and (n, rank).

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If the observed pattern does not determine some entries, as in an empty row.

    Notes
    -----
    Each iteration is the projected gradient step :math:`X \gets \Pi_r(X + \eta P_\Omega(M - X))`, where
    :math:`\Pi_r` keeps the leading :math:`r` singular triplets, and :math:`\eta = 3 / (4p)` at sampling
    density :math:`p`. That step size can diverge, so unlike in [1]_, a step that increases the residual is
    repeated with :math:`\eta` halved. :math:`\Pi_r` is one subspace iteration from the previous subspace.

    ``rankfill export svp`` writes this method as one standalone file.

    References
    ----------
    .. [1] P. Jain, R. Meka, I. Dhillon, "Guaranteed rank minimization via singular value projection", NeurIPS
       2010, arXiv:0909.5457.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> result = rankfill.svp(data, rank=2)
    >>> np.allclose(result.filled(), truth, atol=1e-3)
    True
    """
    observed = observe_real(data, ndim=2)
    rank = check_integer("rank", rank, 1, min(observed.shape))
    if plain:
        method = partial(_iterate_svp, rank=rank, accelerate=False)
    else:
        method = partial(iterate_with_rank_continuation, steps=_iterate_svp, rank=rank)
    return iterate(select_regularization(method, rank, ridge, plain), observed, solver_name="svp", **options)


def _iterate_svp(
    observed: Observed,
    start: LowRank | None,
    rng: Generator,
    rank: int | None = None,
    accelerate: bool = True,
) -> Iterator[Step[LowRank]]:
    """Yield the iterates at `rank`, by default that of `start`. `accelerate` enables Nesterov's momentum."""
    model = LowRank.zeros(observed.shape) if start is None else start
    if rank is None:
        rank = model.rank
    residuals = compute_residual(observed, model.left, model.right)
    basis_width = rank + _SVP_OVERSAMPLING
    if start is None:
        basis = compute_leading_triplets(
            LowRankPlusSparse.from_sparse(observed, residuals), basis_width, _SVP_INITIAL_PASSES, rng
        ).v
    else:
        basis = start.right

    previous_model = model
    previous_residuals = residuals
    step_size = _SVP_INITIAL_STEP_FACTOR / observed.density
    steps_since_restart = 0
    while True:
        # Take a gradient step from the extrapolated point, and project it on the matrices of this rank.
        momentum = steps_since_restart / (steps_since_restart + 3) if accelerate else 0.0
        gradient_step = LowRankPlusSparse(
            model.extrapolate_from(previous_model, momentum),
            observed,
            add_scaled_array(
                step_size * (1 + momentum) * residuals, -step_size * momentum, previous_residuals
            ),
        )
        triplets = refine_triplets(
            gradient_step, gradient_step.matmat(resize_basis(basis, basis_width, observed.shape, rng))
        )
        trial = triplets.to_low_rank(rank)
        trial_residuals = compute_residual(observed, trial.left, trial.right)
        trial_cost, _, squared_change = compute_pair_sums(trial_residuals, residuals)

        is_safe_step = momentum == 0 and step_size <= _SVP_SAFE_STEP_SIZE
        if trial_cost > dot(residuals, residuals) and not is_safe_step:
            # There are at most log2(step_size) + 2 retries: the first restarts the momentum, and each later
            # one halves the step size.
            if not accelerate or steps_since_restart < _SVP_MIN_MOMENTUM_STEPS:
                step_size = max(step_size / 2, _SVP_SAFE_STEP_SIZE)
            steps_since_restart = 0
            continue
        if accelerate:
            _, _, squared_two_step_change = compute_pair_sums(trial_residuals, previous_residuals)
            if squared_two_step_change < squared_change:  # The iterates oscillate.
                step_size = max(_SVP_OSCILLATION_DECAY * step_size, _SVP_SAFE_STEP_SIZE)

        previous_model = model
        previous_residuals = residuals
        model = trial
        residuals = trial_residuals
        basis = triplets.v
        steps_since_restart += 1
        yield make_descent_step(model, observed, residuals, previous_residuals)

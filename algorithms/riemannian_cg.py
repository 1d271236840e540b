"""Riemannian conjugate gradients at a fixed rank (Vandereycken, 2013)."""

from functools import partial
from typing import Unpack

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.validation import check_integer
from kernels.factorization.regularization import select_regularization
from kernels.matrix.fixed_rank_manifold import iterate_riemannian_cg
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FIXED_RANK_OFFSETS
from kernels.matrix.rank_continuation import iterate_with_rank_continuation
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion


@reduce_offset(FIXED_RANK_OFFSETS)
def riemannian_cg(
    data: ObservedLike, rank: int, *, ridge: float | None = None, **options: Unpack[SolverOptions]
) -> Completion[LowRank]:
    r"""Complete a matrix of known rank by conjugate gradients on the manifold of matrices of that rank.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real matrix :math:`M`. NaN marks a missing entry; see `observe` for the other input formats.
    rank : int
        Rank :math:`r` of the estimate, from 1 to ``min(m, n)``.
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
    The objective is :math:`\|P_\Omega(X - M)\|^2 / 2`. Each iteration projects the gradient on the tangent
    space, adds the previous direction with the Polak-Ribière coefficient, and retracts a step to the
    manifold. The step size is the exact minimizer on the tangent space, halved until the Armijo condition
    holds. An iteration costs :math:`O(|\Omega| r + (m + n) r^2)`.

    Unlike in [1]_, the retraction is the projector-splitting one, which needs no SVD, and the rank increases
    to `rank` in stages.

    ``rankfill export riemannian_cg`` writes this method as one standalone file.

    References
    ----------
    .. [1] B. Vandereycken, "Low-rank matrix completion by Riemannian optimization", SIAM J. Optim. 23(2),
       2013, doi:10.1137/110845768.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> result = rankfill.riemannian_cg(data, rank=2)
    >>> np.allclose(result.filled(), truth, atol=1e-3)
    True
    """
    observed = observe_real(data, ndim=2)
    rank = check_integer("rank", rank, 1, min(observed.shape))
    method = partial(iterate_with_rank_continuation, steps=iterate_riemannian_cg, rank=rank)
    return iterate(
        select_regularization(method, rank, ridge), observed, solver_name="riemannian_cg", **options
    )

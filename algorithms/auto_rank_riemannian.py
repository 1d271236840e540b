"""Riemannian completion at an estimated rank: Algorithm 2 of Liu, Liu, Huang and Su (2019)."""

from collections.abc import Iterator
from dataclasses import replace
from math import sqrt
from typing import Unpack

from numpy.random import Generator

from algorithms.als import als
from algorithms.estimate_rank import RANK_ESTIMATION_DEFAULT_MAX_ITER, SWEEP_TOLERANCE, make_rank_estimator
from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.matrix.fixed_rank_manifold import iterate_riemannian_cg
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FREE_RANK_OFFSETS
from kernels.matrix.standardization import standardize_columns
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.exceptions import capture_warnings
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step

# Least squares overfits noisy data that has fewer entries per parameter than this. Empirical.
_AUTO_RANK_MIN_OVERSAMPLING = 4
# A relative residual below this value is not noise. Empirical.
_AUTO_RANK_EXACT_RESIDUAL = 1e-6
# The ridge of the refit, relative to the spectral norm of the noise. Empirical.
_AUTO_RANK_RIDGE_FRACTION = 0.2


@standardize_columns(disabled_by=("threshold", "penalty"))
@reduce_offset(FREE_RANK_OFFSETS, disabled_by=("threshold",))
def auto_rank_riemannian(
    data: ObservedLike,
    *,
    threshold: float | None = None,
    penalty: float = 0.0,
    max_rank: int | None = None,
    **options: Unpack[SolverOptions],
) -> Completion[LowRank]:
    r"""Complete a matrix of unknown rank by rank estimation and Riemannian conjugate gradients.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real matrix :math:`M`. NaN marks a missing entry; see `observe` for the other input formats.
    threshold : float, optional
        The weight :math:`\sqrt{2 \alpha}` that a term must exceed, in the units of the data. If it is given,
        there is no pilot fit: the sweeps start from the SVD of the zero-filled data, as in [1]_.
    penalty : float, default 0
        The penalty :math:`\mu` on the weights of the terms, in the units of the data.
    max_rank : int, optional
        The largest rank to consider, by default ``min(m, n)``. With `threshold` it is the initial rank, by
        default ``min(m, n, 50)``.
    **options
        ``tol`` (default 1e-8, on the update, as in `riemannian_cg`), ``max_iter`` (default 20000, for both
        stages together), ``start``, ``seed``, ``callback`` and ``progress``; see `SolverOptions`.

    Returns
    -------
    Completion
        Its ``model`` is a `LowRank`, and ``model.rank`` is the estimated rank.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If the observed pattern does not determine some entries, as in an empty row.

    Notes
    -----
    Algorithm 1 of [1]_ supplies a rank and a matrix of that rank; see `estimate_rank` for its objective and
    its pilot fit. From that matrix, the iteration of `riemannian_cg` minimizes
    :math:`\|P_\Omega(X - M)\|^2 / 2`. That overfits noisy data with fewer than four entries per parameter. In
    that case `als` refits the model at the same rank, with a ridge in proportion to the noise.

    A table with columns in very different units, or with few columns and large means, is solved with
    standardized columns, unless `threshold` or `penalty` is given. The objective and ``history`` then refer
    to those columns.

    ``rankfill export auto_rank_riemannian`` writes this method as one standalone file.

    References
    ----------
    .. [1] J. Liu, H. Liu, K. Huang, L. Su, "Automatic rank estimation based Riemannian optimization matrix
       completion algorithm and application to image completion", J. Electron. Inf. Technol. 41(11), 2019,
       doi:10.11999/JEIT181076.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> result = rankfill.auto_rank_riemannian(data)
    >>> result.model.rank
    2
    >>> np.allclose(result.filled(), truth, atol=1e-3)
    True
    """
    observed = observe_real(data, ndim=2)
    iterate_rank_estimation = make_rank_estimator(observed, threshold, penalty, max_rank)

    def iterate_both_stages(
        observed: Observed, start: LowRank | None, rng: Generator
    ) -> Iterator[Step[LowRank]]:
        for step in iterate_rank_estimation(observed, start, rng):
            yield replace(step, can_stop=False)
            if step.has_converged(SWEEP_TOLERANCE):
                break
        yield from iterate_riemannian_cg(observed, step.model, rng)

    result = iterate(
        iterate_both_stages,
        observed,
        solver_name="auto_rank_riemannian",
        default_max_iter=RANK_ESTIMATION_DEFAULT_MAX_ITER,
        **options,
    )
    return _regularize_sparse_fit(result, options.get("seed", 0)) if result.converged else result


def _regularize_sparse_fit(result: Completion[LowRank], seed: int) -> Completion[LowRank]:
    """Refit `result` with a ridge penalty at the same rank, if it has noise and few entries per parameter."""
    observed = result.observed
    rank = result.model.rank
    parameter_count = rank * (sum(observed.shape) - rank)
    residual = result.history.residual[-1]
    if observed.size >= _AUTO_RANK_MIN_OVERSAMPLING * parameter_count or residual < _AUTO_RANK_EXACT_RESIDUAL:
        return result
    noise_std = residual * observed.norm / sqrt(max(observed.size - parameter_count, 1))
    ridge = _AUTO_RANK_RIDGE_FRACTION * noise_std * observed.noise_spectral_norm * observed.scale
    # The first fit has already warned of any undetermined entries.
    with capture_warnings():
        refit = als(observed, rank, ridge=ridge, seed=seed, progress=False)
    return replace(result, model=refit.model) if refit.converged else result

"""Truncated nuclear norm regularization, TNNR (Hu, Zhang, Ye, Li and He, 2013)."""

from typing import Any, Unpack

import numpy as np

from kernels.data.conversion import ObservedLike
from kernels.data.validation import check_integer
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FREE_RANK_OFFSETS
from kernels.matrix.standardization import standardize_columns
from kernels.runtime.array_types import Array
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.spectral.measurement_operators import make_measurement_operator
from kernels.spectral.proximal_steps import SpectralPenalty
from kernels.spectral.regularization_path import PathOptions, solve_penalty_path

# A leading singular value is unpenalized only from this multiple of the threshold. Empirical.
_TNNR_MIN_UNPENALIZED_VALUE = 3


@standardize_columns(disabled_by=("plain", "operator", "shape", "noise", "penalty"))
@reduce_offset(FREE_RANK_OFFSETS, disabled_by=("plain", "operator", "shape"))
def tnnr(
    data: ObservedLike,
    rank: int,
    *,
    operator: Any = None,
    shape: tuple[int, int] | None = None,
    **options: Unpack[PathOptions],
) -> Completion[LowRank]:
    r"""Recover a matrix by truncated nuclear norm regularization (TNNR).

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed
        Real matrix of shape (m, n), in which NaN marks a missing entry; see `observe` for the other input
        formats. With `operator`, the vector of measurements :math:`b`.
    rank : int
        The number :math:`r` of unpenalized singular values, from 1 to ``min(m, n)``. The rank of the estimate
        can be higher.
    operator : scipy.sparse.linalg.LinearOperator or matrix, optional
        The real operator :math:`A`, with ``b = operator @ X.ravel()``. By default :math:`A` selects the
        observed entries.
    shape : tuple of int, optional
        The shape (m, n) of :math:`X`. It must be passed together with `operator`.
    **options
        ``noise``, ``penalty``, ``plain``, ``decay`` and ``stage_max_iter``; see `men_sp`. Also ``tol``
        (default 1e-7, as in `men_sp`), ``max_iter`` (default 20000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`.

    Returns
    -------
    Completion
        Its ``model`` is a `LowRank`, whose rank the solver determines.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If the observed pattern does not determine some entries, as in an empty row.

    Notes
    -----
    The objective is :math:`\|A(X) - b\|^2 / 2 + \lambda \sum_{i > r} \sigma_i(X)`, for a :math:`\lambda` that
    decreases in stages.

    [1]_ solves a convex problem for each new estimate of the leading :math:`r` singular vectors. Here they
    are updated in every step, by the iteration of `men_sp` with weights of 0 and 1. A term is unpenalized
    only once it has reached three times the threshold: with no penalty, a term that is still noise would
    overfit the sampling pattern.

    A table with columns in very different units, or with few columns and large means, is solved with
    standardized columns, unless `operator`, ``noise``, ``penalty`` or ``plain`` is given. The objective and
    ``history`` then refer to those columns.

    ``rankfill export tnnr`` writes this method as one standalone file.

    References
    ----------
    .. [1] Y. Hu, D. Zhang, J. Ye, X. Li, X. He, "Fast and accurate matrix completion via truncated nuclear
       norm regularization", IEEE TPAMI 35(9), 2013.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> result = rankfill.tnnr(data, rank=2)
    >>> np.allclose(result.filled(), truth, atol=1e-3)
    True
    """
    measurement_operator = make_measurement_operator(data, operator, shape)
    rank = check_integer("rank", rank, 1, min(measurement_operator.observed.shape))

    def compute_weights(singular_values: Array, previous_values: Array) -> Array:
        """Return 1 for a penalized term, and otherwise 0. The values are in units of the threshold."""
        is_trailing = np.arange(singular_values.size) >= rank
        is_small = previous_values < _TNNR_MIN_UNPENALIZED_VALUE
        return np.where(is_trailing | is_small, 1.0, 0.0)

    return solve_penalty_path(
        measurement_operator, SpectralPenalty(compute_weights), solver_name="tnnr", **options
    )

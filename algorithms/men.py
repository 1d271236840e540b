"""The matrix elastic net, MEN: the baseline of Zhang, Zhao and Cao (2016)."""

from math import sqrt
from typing import Any, Unpack

import numpy as np

from kernels.data.conversion import ObservedLike
from kernels.data.validation import check_number
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FREE_RANK_OFFSETS
from kernels.matrix.standardization import standardize_columns
from kernels.runtime.array_types import Array
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.spectral.measurement_operators import make_measurement_operator
from kernels.spectral.proximal_steps import SpectralPenalty
from kernels.spectral.regularization_path import PathOptions, solve_penalty_path

# The default epsilon, times an estimate of the Frobenius norm of the complete matrix. Empirical.
_MEN_RELATIVE_EPSILON = 0.03


@standardize_columns(disabled_by=("plain", "operator", "shape", "noise", "penalty", "epsilon"))
@reduce_offset(FREE_RANK_OFFSETS, disabled_by=("plain", "operator", "shape", "epsilon"))
def men(
    data: ObservedLike,
    *,
    operator: Any = None,
    shape: tuple[int, int] | None = None,
    epsilon: float | None = None,
    **options: Unpack[PathOptions],
) -> Completion[LowRank]:
    r"""Recover a matrix of unknown rank with the matrix elastic net (MEN).

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed
        Real matrix of shape (m, n), in which NaN marks a missing entry; see `observe` for the other input
        formats. With `operator`, the vector of measurements :math:`b`.
    operator : scipy.sparse.linalg.LinearOperator or matrix, optional
        The real operator :math:`A`, with ``b = operator @ X.ravel()``. By default :math:`A` selects the
        observed entries.
    shape : tuple of int, optional
        The shape (m, n) of :math:`X`. It must be passed together with `operator`.
    epsilon : float, optional
        The weight :math:`\epsilon`, for :math:`X` in the units of the data. Zero gives the minimum nuclear
        norm. The default is 0.03 divided by an estimate of :math:`\|X\|_F`, which on the images of [1]_ is
        near the paper's 1e-6.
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
    The objective is :math:`\|A(X) - b\|^2 / 2 + \lambda (\|X\|_* + \epsilon \|X\|_F^2)`. This is the convex
    case :math:`p = 1` of `men_sp`, and :math:`\lambda` decreases in the same way. It needs more data than
    `men_sp` for exact recovery.

    A table with columns in very different units, or with few columns and large means, is solved with
    standardized columns, unless `operator`, `epsilon`, ``noise``, ``penalty`` or ``plain`` is given. The
    objective and ``history`` then refer to those columns.

    ``rankfill export men`` writes this method as one standalone file.

    References
    ----------
    .. [1] Zhang, Zhao, Cao, "Regularization algorithm for matrix recovery based on reweighted nuclear norm"
       (in Chinese), 2016, doi:10.3969/j.issn.2096-2835.2016.04.020.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> result = rankfill.men(data)
    >>> np.allclose(result.filled(), truth, atol=1e-3)
    True
    """
    measurement_operator = make_measurement_operator(data, operator, shape)
    if epsilon is None:
        observed = measurement_operator.observed
        root_mean_eigenvalue = sqrt(measurement_operator.mean_eigenvalue)
        epsilon = _MEN_RELATIVE_EPSILON * root_mean_eigenvalue / observed.norm / observed.scale

    def compute_weights(singular_values: Array, previous_values: Array) -> Array:
        return np.ones(singular_values.size)

    spectral_penalty = SpectralPenalty(compute_weights, epsilon=check_number("epsilon", epsilon))
    return solve_penalty_path(measurement_operator, spectral_penalty, solver_name="men", **options)

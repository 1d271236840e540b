"""Matrix recovery with a Schatten-p elastic net, MEN-Sp (Zhang, Zhao and Cao, 2016)."""

from typing import Any, Unpack

import numpy as np

from kernels.data.conversion import ObservedLike
from kernels.data.validation import check_choice, check_number
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FREE_RANK_OFFSETS
from kernels.matrix.standardization import standardize_columns
from kernels.runtime.array_types import Array
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.spectral.measurement_operators import make_measurement_operator
from kernels.spectral.proximal_steps import SpectralPenalty
from kernels.spectral.regularization_path import PathOptions, solve_penalty_path

# The lower limit of a singular value that is raised to the negative power p - 1, which keeps it finite.
_MEN_SP_MIN_SINGULAR_VALUE = 1e-100


@standardize_columns(disabled_by=("plain", "operator", "shape", "noise", "penalty", "epsilon"))
@reduce_offset(FREE_RANK_OFFSETS, disabled_by=("plain", "operator", "shape", "penalty", "epsilon"))
def men_sp(
    data: ObservedLike,
    *,
    operator: Any = None,
    shape: tuple[int, int] | None = None,
    p: float = 0.5,
    epsilon: float = 0.0,
    algorithm: str = "majorize",
    **options: Unpack[PathOptions],
) -> Completion[LowRank]:
    r"""Recover a matrix of low but unknown rank, from observed entries or any linear measurements.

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
    p : float, default 0.5
        The Schatten exponent, above 0 and at most 1.
    epsilon : float, default 0
        The weight :math:`\epsilon`, for :math:`X` in the units of the data.
    algorithm : {"majorize", "alternating"}, default "majorize"
        Algorithm 2.2 of [1]_, with :math:`w = z^{p-1}`, or Algorithm 2.1, with
        :math:`w = (\sigma + \tau)^{p-1}` from the previous iterate and
        :math:`\tau^{2-p} = \lambda p / \alpha`.
    **options
        The keywords under Other Parameters, and ``tol`` (default 1e-7), ``max_iter`` (default 20000),
        ``start``, ``seed``, ``callback`` and ``progress``; see `SolverOptions`. ``tol`` bounds the relative
        residual or, at the final :math:`\lambda`, the update over one stage, measured as in `svp`.

    Returns
    -------
    Completion
        Its ``model`` is a `LowRank`, whose rank the solver determines.

    Other Parameters
    ----------------
    noise : float, optional
        The standard deviation of the noise in the data, which determines the final :math:`\lambda`. Zero fits
        the data exactly. By default :math:`\lambda` decreases until generalized cross-validation detects
        overfitting.
    penalty : float, optional
        The final :math:`\lambda`, as an alternative to `noise`.
    plain : bool, default False
        If True, take only the steps of [1]_. Recovery can then take thousands of iterations.
    decay : float, optional
        The factor on :math:`\lambda` after each stage; 0 starts at the final value. The default is 0.9 with
        `plain`, and otherwise :math:`0.6^{2-p}`.
    stage_max_iter : int, optional
        The maximum number of iterations in a stage. The default is 20 with `plain`, and otherwise 60 with
        `operator` and 10 without. With `plain`, 1 gives the listings of [1]_, which for difficult problems
        need a `decay` of about 0.99.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If the observed pattern does not determine some entries, as in an empty row.

    Notes
    -----
    For a :math:`\lambda` that decreases in stages, the objective is the Schatten-p elastic net

    .. math:: \|A(X) - b\|^2 / 2 + \lambda (\sum_i \sigma_i(X)^p + \epsilon \|X\|_F^2).

    With :math:`\alpha \ge \|A\|^2`, a step of [1]_ maps the singular values :math:`z` of
    :math:`X + A^T (b - A(X)) / \alpha` to
    :math:`\max(\alpha z - \lambda p w, 0) / (\alpha + 2 \lambda \epsilon)`.

    The SVD of a large matrix is one subspace iteration from the previous subspace. The listings of [1]_
    decrease :math:`\lambda` after every step. Without `plain`, a stage for observed entries is one step
    followed by sweeps of `als`, in which each term has the ridge that gives the same fixed points. For an
    operator, the steps have momentum.

    A table with columns in very different units, or with few columns and large means, is solved with
    standardized columns, unless `operator`, `epsilon`, ``noise``, ``penalty`` or ``plain`` is given. The
    objective and ``history`` then refer to those columns.

    ``rankfill export men_sp`` writes this method as one standalone file.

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
    >>> result = rankfill.men_sp(data)
    >>> np.allclose(result.filled(), truth, atol=1e-3)
    True

    Recover a 10 x 10 matrix of rank 1 from 60 random measurements:

    >>> truth = np.outer(rng.normal(size=10), rng.normal(size=10))
    >>> operator = rng.normal(size=(60, 100))
    >>> result = rankfill.men_sp(operator @ truth.ravel(), operator=operator, shape=(10, 10))
    >>> np.allclose(result.filled(), truth, atol=1e-3)
    True
    """
    measurement_operator = make_measurement_operator(data, operator, shape)
    if check_number("p", p, strict=True) > 1:
        raise ValueError(f"p must be at most 1, got {p}.")
    check_choice("algorithm", algorithm, ("majorize", "alternating"))

    def compute_weights(singular_values: Array, previous_values: Array) -> Array:
        """Return w. The arguments are z and σ in units of τ."""
        if algorithm == "majorize":
            return np.maximum(singular_values, _MEN_SP_MIN_SINGULAR_VALUE) ** (p - 1)
        return (previous_values + 1) ** (p - 1)

    spectral_penalty = SpectralPenalty(compute_weights, p=p, epsilon=check_number("epsilon", epsilon))
    return solve_penalty_path(measurement_operator, spectral_penalty, solver_name="men_sp", **options)

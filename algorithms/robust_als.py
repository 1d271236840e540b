"""Alternating least squares with iterative reweighting, for a matrix of known rank with outliers."""

from functools import partial
from typing import Unpack

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.validation import check_integer
from kernels.factorization.robust_sweeps import iterate_robust_sweeps
from kernels.matrix.robust_model import RobustLowRank
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion


def robust_als(data: ObservedLike, rank: int, **options: Unpack[SolverOptions]) -> Completion[RobustLowRank]:
    r"""Complete a matrix of known rank in which some observed entries are outliers.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real matrix :math:`M`. NaN marks a missing entry; see `observe` for the other input formats.
    rank : int
        Rank of the estimate, from 1 to ``min(m, n)``. A constant offset counts as one more.
    **options
        ``tol`` (default 1e-8), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The run has converged when the weighted residual is below ``tol``
        times the spread of the data, or the step of a sweep is below ``10 * sqrt(tol)`` times that residual.

    Returns
    -------
    Completion
        Its ``model`` is a `RobustLowRank`. ``to_dense`` and ``predict`` give the low-rank part, and
        ``model.sparse`` the outliers' residuals. ``filled`` keeps every observed value, outliers too.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.
    UndeterminedWarning
        If a row or column has no observed entry, or the observed pattern is disconnected.

    See Also
    --------
    robust_pca : The convex method, which needs no rank.

    Notes
    -----
    The initial estimate consists of the column medians and the leading singular vectors of the clipped
    deviations from them. Each iteration is a sweep of `als`, in which an entry with residual :math:`r_{ij}`
    has the weight [1]_

    .. math:: w_{ij} = \frac{1}{1 + (r_{ij} / 3 s_{ij})^4}.

    The standard deviation :math:`s_{ij}` is estimated from the median absolute residual of row :math:`i`, of
    column :math:`j` or of all entries, whichever is largest. The outliers are the entries beyond
    :math:`4 s_{ij}`.

    The rows of each factor have a Gaussian prior, whose mean and variances are estimated as in variational
    Bayes [2]_. The resulting ridge penalty prevents overfitting on noisy data, and vanishes on exact data.

    ``rankfill export robust_als`` writes this method as one standalone file.

    References
    ----------
    .. [1] P. Holland, R. Welsch, "Robust regression using iteratively reweighted least-squares",
       Communications in Statistics 6(9), 1977.
    .. [2] Y. J. Lim, Y. W. Teh, "Variational Bayesian approach to movie rating prediction", KDD Cup 2007.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.outer(np.arange(1.0, 13), np.arange(1.0, 11))
    >>> data[2, 3] = np.nan
    >>> data[4, 5] = -9999
    >>> result = rankfill.robust_als(data, rank=1)
    >>> result.predict([2, 4], [3, 5]).round(3).tolist()
    [12.0, 30.0]
    >>> result.model.outlier_rows.tolist(), result.model.outlier_cols.tolist()
    ([4], [5])
    """
    observed = observe_real(data, ndim=2)
    rank = check_integer("rank", rank, 1, min(observed.shape))
    return iterate(partial(iterate_robust_sweeps, rank=rank), observed, solver_name="robust_als", **options)

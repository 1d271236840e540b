"""Singular value thresholding (Cai, Candès and Shen, 2010)."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from math import ceil, inf, sqrt
from typing import Unpack

import numpy as np
from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_number
from kernels.linalg.reductions import compute_norm_and_distance
from kernels.linalg.sparse_products import compute_residual
from kernels.linalg.tall_matrices import add_scaled_array, dot
from kernels.matrix.model import LowRank
from kernels.matrix.offsets import FREE_RANK_OFFSETS
from kernels.matrix.partial_svd import LowRankPlusSparse, estimate_spectral_norm
from kernels.matrix.standardization import standardize_columns
from kernels.runtime.array_types import Array
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.lbfgs import compute_lbfgs_direction
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step
from kernels.spectral.thresholding import Shrinkage

# The defaults of tol and max_iter. Empirical.
_SVT_DEFAULT_TOL = 1e-6
_SVT_DEFAULT_MAX_ITER = 10_000
# The default threshold, relative to an estimate of the Frobenius norm of the complete matrix. Empirical.
_SVT_THRESHOLD_FACTOR = 5
# The error allowed in a shrinkage, relative to the norm of the residual. Empirical.
_SVT_SHRINKAGE_ACCURACY = 0.03
# The number of updates that L-BFGS stores. Empirical.
_SVT_LBFGS_MEMORY = 5
# The line search: the number of trials, the most negative accepted directional derivative relative to the
# initial one, and the smallest factor of one backtracking step. Empirical.
_SVT_MAX_LINE_SEARCH_TRIALS = 20
_SVT_MAX_OVERSHOOT = 0.8
_SVT_MIN_BACKTRACKING_FACTOR = 0.1
# A step is rejected if the rank reaches twice the previous rank plus this margin. Such a step has raised the
# sampling noise above the threshold, and would need a full SVD. Empirical.
_SVT_RANK_MARGIN = 12


@standardize_columns(disabled_by=("threshold", "step"))
@reduce_offset(FREE_RANK_OFFSETS, disabled_by=("threshold", "step"))
def svt(
    data: ObservedLike,
    *,
    threshold: float | None = None,
    step: float | None = None,
    **options: Unpack[SolverOptions],
) -> Completion[LowRank]:
    r"""Complete a matrix of unknown rank by singular value thresholding (SVT).

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Real matrix :math:`M`. NaN marks a missing entry; see `observe` for the other input formats.
    threshold : float, optional
        The threshold :math:`\tau`, in the units of the data. The default is :math:`5 \sqrt{mn}` times the
        root mean square of the observed values.
    step : float, optional
        A fixed step size :math:`\delta`, as in [1]_. A value below 2 is safe but slow, and the usual
        1.2 / density can diverge. By default the same dual is maximized by L-BFGS with a line search.
    **options
        ``tol`` (default 1e-6, on the relative residual), ``max_iter`` (default 10000), ``start``, ``seed``,
        ``callback`` and ``progress``; see `SolverOptions`. The iterate is :math:`W`, so ``start`` supplies
        only the initial subspace.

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
    The solution minimizes :math:`\tau \|X\|_* + \|X\|_F^2 / 2` over the matrices that agree with the observed
    entries. It approaches that of `ialm` as :math:`\tau` increases. With :math:`D_\tau` subtracting
    :math:`\tau` from every singular value, [1]_ repeats :math:`X = D_\tau(W)` and
    :math:`W \gets W + \delta P_\Omega(M - X)`, which is gradient ascent on the dual.

    A table with columns in very different units, or with few columns and large means, is solved with
    standardized columns, unless `threshold` or `step` is given. The objective and ``history`` then refer to
    those columns.

    ``rankfill export svt`` writes this method as one standalone file.

    References
    ----------
    .. [1] J.-F. Cai, E. Candès, Z. Shen, "A singular value thresholding algorithm for matrix completion",
       SIAM J. Optim. 20(4), 2010, arXiv:0810.3286.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> truth = rng.normal(size=(40, 2)) @ rng.normal(size=(2, 30))
    >>> data = np.where(rng.random(truth.shape) < 0.8, truth, np.nan)
    >>> result = rankfill.svt(data)
    >>> np.allclose(result.filled(), truth, atol=1e-3)
    True
    """
    observed = observe_real(data, ndim=2)
    if threshold is None:
        tau = _SVT_THRESHOLD_FACTOR * observed.norm / sqrt(observed.density)
    else:
        tau = check_number("threshold", threshold, strict=True) / observed.scale
    if step is not None:
        step = check_number("step", step, strict=True)
    return iterate(
        partial(_iterate_svt, tau=tau, fixed_step_size=step),
        observed,
        solver_name="svt",
        default_tol=_SVT_DEFAULT_TOL,
        default_max_iter=_SVT_DEFAULT_MAX_ITER,
        **options,
    )


def _iterate_svt(
    observed: Observed, start: LowRank | None, rng: Generator, tau: float, fixed_step_size: float | None
) -> Iterator[Step[LowRank]]:
    """Yield the primal iterates of dual ascent, by L-BFGS if `fixed_step_size` is None.

    The gradient of the dual is the residual of the primal iterate.
    """
    shrink = Shrinkage(LowRank.zeros(observed.shape) if start is None else start, rng)
    residuals = observed.values.astype(float)
    initial_step_size = 1.0 if fixed_step_size is None else fixed_step_size
    dual = _initialize_svt_dual(observed, residuals, tau, initial_step_size, rng)
    update = np.zeros(observed.size)
    max_rank = inf
    lbfgs_memory: deque[tuple[Array, Array]] = deque(maxlen=_SVT_LBFGS_MEMORY)
    while True:
        previous_residuals = residuals
        initial_derivative = dot(update, residuals)
        tolerance = _SVT_SHRINKAGE_ACCURACY * sqrt(dot(residuals, residuals))
        for _ in range(_SVT_MAX_LINE_SEARCH_TRIALS):
            trial_dual = add_scaled_array(dual, 1.0, update)
            model = shrink(
                LowRankPlusSparse.from_sparse(observed, trial_dual),
                tau,
                tolerance=tolerance,
                max_rank=max_rank,
            )
            residuals = compute_residual(observed, model.left, model.right)
            if fixed_step_size is not None:
                break
            # The dual is concave, so its directional derivative detects an overshoot. The change in its value
            # would be below the rounding error.
            trial_derivative = dot(update, residuals)
            if trial_derivative >= -_SVT_MAX_OVERSHOOT * initial_derivative and model.rank < max_rank:
                break
            backtracking_factor = _compute_svt_backtracking_factor(initial_derivative, trial_derivative)
            update = backtracking_factor * update
            initial_derivative *= backtracking_factor
        dual = trial_dual
        residual, change = compute_norm_and_distance(residuals, previous_residuals, observed.norm)
        yield Step(model, residual=residual, change=change, stopping_measure=residual)

        if fixed_step_size is None:
            gradient_change = add_scaled_array(previous_residuals, -1.0, residuals)
            if dot(update, gradient_change) > 0:
                lbfgs_memory.append((update, gradient_change))
            update = compute_lbfgs_direction(residuals, lbfgs_memory)
            max_rank = 2 * model.rank + _SVT_RANK_MARGIN
        else:
            update = fixed_step_size * residuals


def _initialize_svt_dual(
    observed: Observed, values: Array, tau: float, step_size: float, rng: Generator
) -> Array:
    """Return the dual variable after the initial steps in which X = 0, so that the gradient is `values`."""
    spectral_norm = estimate_spectral_norm(LowRankPlusSparse.from_sparse(observed, values), rng)
    if spectral_norm == 0:
        spectral_norm = 1.0
    skipped_step_count = ceil(tau / (step_size * spectral_norm))
    return skipped_step_count * step_size * values


def _compute_svt_backtracking_factor(initial_derivative: float, trial_derivative: float) -> float:
    """Return the factor on a rejected step: the secant estimate of where the directional derivative is 0."""
    if initial_derivative == 0:
        return 1.0
    # A step that is rejected only for its rank is shortened like the smallest rejected overshoot.
    trial_derivative = min(trial_derivative, -_SVT_MAX_OVERSHOOT * initial_derivative)
    return max(initial_derivative / (initial_derivative - trial_derivative), _SVT_MIN_BACKTRACKING_FACTOR)

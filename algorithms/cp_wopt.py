"""CP weighted optimization, CP-WOPT (Acar, Dunlavy, Kolda and Mørup, 2011)."""

from collections.abc import Iterator
from functools import partial
from math import prod, sqrt
from typing import Unpack

from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer
from kernels.runtime.memory import require_memory
from kernels.solver.driver import SolverOptions, iterate, resolve_tol
from kernels.solver.lbfgs import minimize_with_lbfgs
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step, make_descent_step
from kernels.tensor.cp import CP, CPEvaluator, copy_cp_components
from kernels.tensor.cp_als import CPALSState
from kernels.tensor.offsets import CP_OFFSETS
from kernels.tensor.shrinkage_sweeps import SHRINKAGE_DEFAULT_TOL, ShrinkageSweeps

# Root mean square of the random initial model, relative to that of the data. Empirical.
_CP_WOPT_INIT_SCALE = 0.03
# Number of copies of the factors that the memory check allows, mostly for the L-BFGS history. An estimate.
_CP_WOPT_COPY_COUNT = 24


@reduce_offset(CP_OFFSETS)
def cp_wopt(
    data: ObservedLike, rank: int, *, plain: bool = False, **options: Unpack[SolverOptions]
) -> Completion[CP]:
    r"""Complete a tensor as a sum of outer products, fitted to the observed entries (CP-WOPT).

    Parameters
    ----------
    data : array_like, sparse array or Observed
        Real tensor :math:`T` with two or more axes. NaN marks a missing entry; see `observe` for the other
        input formats.
    rank : int
        Number of outer products.
    plain : bool, default False
        If True, minimize the squared residual without a penalty, in all factors at once, as in [1]_.
    **options
        ``tol`` (default 1e-6, or 1e-8 if `plain`), ``max_iter`` (default 2000), ``start``, ``seed``,
        ``callback`` and ``progress``; see `SolverOptions`. The run converges when the update of the observed
        entries, relative to the data, is below ``tol``, or its square is below ``tol`` times the squared
        residual (about ``30 * tol`` unless `plain`).

    Returns
    -------
    Completion
        Its ``model`` is a `CP`.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, the estimate diverges, the model has more parameters
        than there are observed entries, it overfits them, or it may be a local minimum.
    UndeterminedWarning
        If a slice has no observed entry, or the observed pattern is disconnected.

    Notes
    -----
    Unlike in [1]_, the default is alternating least squares, with a ridge penalty on each outer product: the
    error that the noise causes in its parameters, divided by its squared norm. The variance of the noise is
    estimated from the residual, so the penalty vanishes on exact data. It keeps the components bounded, and
    shrinks a redundant one, which can then fit a component that the others have missed. The start is the
    decomposed core of a rough `tucker` fit, which has fewer local minima, and a doubtful fit is repeated. If
    generalized cross-validation rates the result below the mean, the estimate is the mean.

    With `plain`, L-BFGS (the paper uses nonlinear conjugate gradients) starts from small random factors. It
    can end in a local minimum, and since a best fit of a given rank need not exist, its components can
    diverge on real data.

    Neither form builds the dense tensor. ``rankfill export cp_wopt`` writes this method as one standalone
    file.

    References
    ----------
    .. [1] E. Acar, D. Dunlavy, T. Kolda, M. Mørup, "Scalable tensor factorizations for incomplete data",
       Chemometrics and Intelligent Laboratory Systems 106(1), 2011, arXiv:1005.2197.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.einsum("i,j,k->ijk", *np.tile([2.0, 3.0, 4.0, 5.0], (3, 1)))
    >>> data[0, 1, 2] = np.nan  # The true value is 24.
    >>> result = rankfill.cp_wopt(data, rank=1)
    >>> round(float(result.filled()[0, 1, 2]))
    24
    """
    observed = observe_real(data)
    max_rank = prod(observed.shape) // max(observed.shape)
    rank = check_integer("rank", rank, 1, max_rank)
    require_memory((sum(observed.shape), rank, _CP_WOPT_COPY_COUNT), "lower the rank")
    if plain:
        return iterate(partial(_iterate_cp_wopt, rank=rank), observed, solver_name="cp_wopt", **options)
    sweeps = ShrinkageSweeps(observed, CPALSState(observed, rank))
    method = partial(sweeps.iterate_diagnosed_steps, tol=resolve_tol(options, SHRINKAGE_DEFAULT_TOL))
    return iterate(method, observed, solver_name="cp_wopt", default_tol=SHRINKAGE_DEFAULT_TOL, **options)


def _iterate_cp_wopt(observed: Observed, start: CP | None, rng: Generator, rank: int) -> Iterator[Step[CP]]:
    """Yield L-BFGS iterates. Components that `start` does not provide are initialized at random."""
    model = CP(tuple(rng.standard_normal((axis_length, rank)) for axis_length in observed.shape))
    model = model.apply_scale(_CP_WOPT_INIT_SCALE * observed.root_mean_square / sqrt(rank))
    if start is not None:
        copy_cp_components(start, model)
    evaluator = CPEvaluator(observed)
    iterates = minimize_with_lbfgs(model.factors, evaluator.compute_residual, evaluator.compute_gradients)
    for factors, residuals, previous_residuals in iterates:
        yield make_descent_step(CP(tuple(factors)), observed, residuals, previous_residuals)

"""Alternating least squares for tensor trains (Grasedyck, Kluge and Krämer, 2015)."""

from collections import abc
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from math import prod, sqrt
from typing import Unpack

from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_number
from kernels.solver.driver import SolverOptions, iterate, resolve_tol
from kernels.solver.offsets import reduce_offset
from kernels.solver.result import Completion
from kernels.solver.steps import Step
from kernels.tensor.offsets import TRAIN_OFFSETS
from kernels.tensor.train_initialization import compute_spectral_train
from kernels.tensor.train_model import TensorTrain
from kernels.tensor.train_ranks import Ranks, check_bond_ranks, list_core_shapes
from kernels.tensor.train_sweeps import (
    TT_ALS_RESIDUAL_WEIGHT,
    compute_train_residual,
    iterate_preliminary_tt_sweeps,
    iterate_tt_sweeps,
)
from kernels.tensor.train_validation import iterate_with_searched_ranks, iterate_with_validation

# All of these constants are empirical.
_TT_ALS_DEFAULT_TOL = 1e-6

# The preliminary fit to a subsample.
_TT_ALS_ENTRIES_PER_PARAMETER = 4  # Minimum sample size, per axis and parameter of the largest core.
_TT_ALS_FIBER_PAIR_FACTOR = 300  # Sets the sample size at which the TT-SVD has enough pairs in each fiber.
_TT_ALS_SWEEP_SAMPLE_DIVISOR = 4  # The sweeps use a sample that is this many times smaller than that.
_TT_ALS_MIN_SUBSAMPLING_GAIN = 1.5  # A sample is drawn only if it is this many times smaller than the data.
_TT_ALS_SAMPLE_DRAW_FACTOR = 1.1  # With the margin, draws enough intervals to reach the last entry.
_TT_ALS_SAMPLE_DRAW_MARGIN = 100
_TT_ALS_SAMPLE_STALL_RATIO = 0.1
_TT_ALS_SAMPLE_MAX_SWEEPS = 50


@reduce_offset(TRAIN_OFFSETS, disabled_by=("ridge",))
def tt_als(
    data: ObservedLike,
    rank: Ranks | None = None,
    *,
    ridge: float | None = None,
    **options: Unpack[SolverOptions],
) -> Completion[TensorTrain]:
    r"""Complete a tensor of low tensor-train rank by alternating least squares (ALS).

    Parameters
    ----------
    data : array_like, sparse array or Observed
        Real tensor :math:`T` with two or more axes. NaN marks a missing entry; see `observe` for the other
        input formats.
    rank : int or sequence of int, optional
        One rank for all bonds, or one for each bond. By default, the ranks increase while the validation
        error on a tenth of the entries decreases, and each is then reduced as far as that error allows. If
        a given rank overfits and `ridge` is None, lower ranks are fitted and the cores are padded with zeros.
    ridge : float, optional
        Adds `ridge` times the observed fraction times :math:`\|X\|_F^2` to the squared residual; 0 gives
        plain least squares. By default, each component has the ridge of a Gaussian prior of its own size,
        with the residual as the noise. That ridge vanishes on exact data.
    **options
        ``tol`` (default 1e-6), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The run converges when the relative residual is below ``tol/4``,
        or a sweep's update is below ``sqrt(tol)`` times the residual.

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
    A sweep solves a least-squares problem for each slice of each core. Time and memory are proportional to
    the observed entries; the dense tensor is never formed. Unlike [1]_, it starts from a sparse TT-SVD of
    the saturated values, and a ridge that decreases with the residual stabilizes the sweeps. If there are
    many entries, a random subsample is fitted first.

    Unless the entries far outnumber the parameters and the fit is good, the first iterations exclude up to a
    tenth of the entries, to validate the fit. If it fails, it is repeated from a rank search up to `rank`. If
    it still does not generalize, there is a warning, and an estimate that is no better than the mean is
    replaced by the mean. There is no validation with ``start``, or with fewer than 200 entries.
    ``rankfill export tt_als`` writes this method as one standalone file.

    References
    ----------
    .. [1] L. Grasedyck, M. Kluge, S. Krämer, "Variants of alternating least squares tensor completion in the
       tensor train format", SIAM J. Sci. Comput. 37(5), 2015, arXiv:1509.00311.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = np.einsum("i,j,k->ijk", *np.tile([2.0, 3.0, 4.0, 5.0], (3, 1)))
    >>> data[0, 1, 2] = np.nan  # The true value is 24.
    >>> result = rankfill.tt_als(data, rank=1)
    >>> round(float(result.filled()[0, 1, 2]))
    24
    """
    observed = observe_real(data)
    ranks = None if rank is None else check_bond_ranks(rank, observed.shape)
    ridge = None if ridge is None else check_number("ridge", ridge)
    tol = resolve_tol(options, _TT_ALS_DEFAULT_TOL)
    solver = partial(iterate_tt_als, ridge=ridge, tol=tol)
    if ranks is None:
        method = partial(iterate_with_searched_ranks, solver=solver, tol=tol)
    else:
        method = partial(
            iterate_with_validation, solver=solver, ranks=ranks, tol=tol, can_lower_ranks=ridge is None
        )
    return iterate(method, observed, solver_name="tt_als", default_tol=_TT_ALS_DEFAULT_TOL, **options)


def iterate_tt_als(
    observed: Observed,
    start: TensorTrain | None,
    rng: Generator,
    ranks: tuple[int, ...],
    ridge: float | None,
    tol: float,
) -> Iterator[Step[TensorTrain]]:
    """Choose the initial train, and yield the sweeps from it, without validation."""
    if start is None:
        train = yield from _iterate_tt_initialization(observed, ranks, rng, tol)
    else:
        train = start.resize_ranks(ranks, rng)
    yield from iterate_tt_sweeps(observed, train, ridge)


def _iterate_tt_initialization(
    observed: Observed, ranks: tuple[int, ...], rng: Generator, tol: float
) -> abc.Generator[Step[TensorTrain], None, TensorTrain]:
    """Return the initial train: a TT-SVD, refined on a subsample if there are many entries."""
    max_core_size = max(map(prod, list_core_shapes(ranks, observed.shape)))
    min_sample_size = _TT_ALS_ENTRIES_PER_PARAMETER * len(observed.shape) * max_core_size
    svd_sample_size = sqrt(_TT_ALS_FIBER_PAIR_FACTOR * ranks[-2] * observed.size / observed.density)
    sample = _subsample_entries(observed, max(min_sample_size, svd_sample_size), rng)
    train = compute_spectral_train(sample, sample.values, ranks, rng)
    sample = _subsample_entries(
        sample, max(min_sample_size, svd_sample_size / _TT_ALS_SWEEP_SAMPLE_DIVISOR), rng
    )
    if sample is observed:
        return train
    for step in islice(
        iterate_preliminary_tt_sweeps(sample, train, _TT_ALS_SAMPLE_STALL_RATIO, tol),
        _TT_ALS_SAMPLE_MAX_SWEEPS,
    ):
        yield replace(step, can_stop=False)
    residual = compute_train_residual(observed, step.model)
    yield replace(step, residual=residual, stopping_measure=TT_ALS_RESIDUAL_WEIGHT * residual)
    return step.model


def _subsample_entries(observed: Observed, sample_size: float, rng: Generator) -> Observed:
    """Return about `sample_size` random entries, or `observed` itself if it is not much larger."""
    if _TT_ALS_MIN_SUBSAMPLING_GAIN * sample_size > observed.size:
        return observed
    draw_count = int(_TT_ALS_SAMPLE_DRAW_FACTOR * sample_size) + _TT_ALS_SAMPLE_DRAW_MARGIN
    # The intervals between the entries of a Bernoulli sample are geometrically distributed.
    entries = rng.geometric(sample_size / observed.size, draw_count).cumsum() - 1
    return observed.select_entries(entries[entries < observed.size])

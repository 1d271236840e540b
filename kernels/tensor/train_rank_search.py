"""The search for the bond ranks of a tensor train, by ALS and the error on validation entries."""

from math import inf

from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.solver.early_stopping import EarlyStopping
from kernels.solver.generalization import score_generalization
from kernels.tensor.train_initialization import compute_spectral_train
from kernels.tensor.train_model import TensorTrain
from kernels.tensor.train_ranks import clip_to_feasible_ranks
from kernels.tensor.train_sweeps import (
    compute_train_residual,
    run_tt_sweeps,
)

# All of these constants are empirical.
_TT_SEARCH_MAX_SWEEPS = 30  # For each set of ranks.
_TT_SEARCH_MAX_FAILURES = 3  # Consecutive rank increases without an improvement.
_TT_SEARCH_SOFT_LIMIT_RATIO = 0.9  # Beyond the soft limit, the error must decrease by this factor.
_TT_SEARCH_GROWTH_DIVISOR = 6  # A rank r increases by 1 + r // this.
_TT_SEARCH_NEW_COMPONENT_SCALE = 0.5  # Damps the components that a rank increase adds.
_TT_SEARCH_PRUNING_RATIO = 1.002  # Pruning may increase the validation error by this factor,
_TT_SEARCH_PRUNING_TOL_FACTOR = 10  # plus this multiple of tol.


def search_tt_ranks(
    training: Observed,
    validation: Observed,
    rng: Generator,
    tol: float,
    soft_limit: float = inf,
    max_ranks: tuple[int, ...] | None = None,
) -> TensorTrain:
    """Increase the ranks while the error on `validation` decreases, and return the best train, pruned.

    Once a rank reaches `soft_limit`, the search continues only while the error decreases quickly. No rank
    exceeds its value in `max_ranks`, which has 1 at both ends.
    """
    train = compute_spectral_train(training, training.values, (1,) * (len(training.shape) + 1), rng)
    stopping = EarlyStopping(train, max_failures=_TT_SEARCH_MAX_FAILURES)
    # This terminates: the best error must decrease geometrically, and the shape bounds the ranks.
    while True:
        train = _fit_with_restart(training, validation, train, rng, tol)
        error = compute_train_residual(validation, train)
        is_too_slow = (
            max(train.ranks) >= soft_limit and error > _TT_SEARCH_SOFT_LIMIT_RATIO * stopping.best_error
        )
        stopping.record_error(train, error)
        inner_ranks = [rank + 1 + rank // _TT_SEARCH_GROWTH_DIVISOR for rank in train.ranks[1:-1]]
        if max_ranks is not None:
            inner_ranks = list(map(min, inner_ranks, max_ranks[1:-1], strict=True))
        next_ranks = clip_to_feasible_ranks((1, *inner_ranks, 1), training.shape)
        if stopping.best_error < tol or stopping.should_stop or is_too_slow or next_ranks == train.ranks:
            break
        train = _increase_tt_ranks(training, train, next_ranks, rng)
    max_error = _TT_SEARCH_PRUNING_RATIO * stopping.best_error + _TT_SEARCH_PRUNING_TOL_FACTOR * tol
    return _prune_tt_ranks(stopping.best_model, validation, max_error)


def _fit_with_restart(
    training: Observed, validation: Observed, train: TensorTrain, rng: Generator, tol: float
) -> TensorTrain:
    """Run ALS from `train`, and if that overfits, from a spectral start too. Return the better result.

    With few entries, a fit of too low a rank can be a local minimum that higher ranks would inherit.
    """
    step = run_tt_sweeps(training, train, tol, _TT_SEARCH_MAX_SWEEPS)
    score = score_generalization(step.model, step.residual, training, validation)
    if score.is_accurate or not score.has_generalization_gap or max(train.ranks) == 1:
        return step.model
    start = compute_spectral_train(training, training.values, train.ranks, rng)
    restarted = run_tt_sweeps(training, start, tol, _TT_SEARCH_MAX_SWEEPS).model
    return min(step.model, restarted, key=lambda model: compute_train_residual(validation, model))


def _increase_tt_ranks(
    training: Observed, train: TensorTrain, ranks: tuple[int, ...], rng: Generator
) -> TensorTrain:
    """Return `train` plus a TT-SVD of its residual, with the given `ranks`."""
    increments = [max(new - old, 1) for new, old in zip(ranks, train.ranks, strict=True)]
    residuals = training.values - train.predict(*training.indices)
    correction = compute_spectral_train(
        training, residuals, clip_to_feasible_ranks(increments, train.shape), rng
    )
    return train.add_train(correction.apply_scale(_TT_SEARCH_NEW_COMPONENT_SCALE)).truncate_ranks(ranks)


def _prune_tt_ranks(train: TensorTrain, validation: Observed, max_error: float) -> TensorTrain:
    """Reduce each rank of `train` for as long as the error on `validation` is at most `max_error`."""
    for bond in range(1, len(train.shape)):
        while train.ranks[bond] > 1:
            ranks = list(train.ranks)
            ranks[bond] -= 1
            pruned = train.truncate_ranks(clip_to_feasible_ranks(ranks, train.shape))
            if compute_train_residual(validation, pruned) > max_error:
                break
            train = pruned
    return train

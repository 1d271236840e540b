"""Validation of a tensor-train solver's fit, and recovery from overfitting or a wrong local minimum."""

from collections import abc
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, islice
from math import inf

from numpy.random import Generator

from kernels.data.observed import Observed
from kernels.solver.exceptions import ConvergenceWarning
from kernels.solver.generalization import (
    MIN_SIZE_FOR_VALIDATION,
    FoldFit,
    GeneralizationScore,
    diagnose_generalization,
    diagnose_parameter_count,
    may_overfit,
    score_folds,
    score_generalization,
    split_for_validation,
    split_further_folds,
)
from kernels.solver.steps import Step, iterate_until_stalled
from kernels.tensor.train_initialization import compute_spectral_train, make_mean_train
from kernels.tensor.train_model import TensorTrain, pad_train_with_zeros
from kernels.tensor.train_rank_search import search_tt_ranks
from kernels.tensor.train_ranks import clip_to_feasible_ranks, count_train_parameters
from kernels.tensor.train_sweeps import (
    compute_train_residual,
    run_tt_sweeps,
)

# ``solver(observed, start, rng, ranks)`` yields the iterates of one method.
TrainSolver = Callable[
    [Observed, TensorTrain | None, Generator, tuple[int, ...]], Iterator[Step[TensorTrain]]
]

# All of these constants are empirical.

# With this many entries per parameter, all entries are fitted first, and validation follows only if needed.
_TT_AMPLE_ENTRIES_PER_PARAMETER = 30
# Maximum number of validation entries for given ranks, and for the rank search, which compares close errors.
_TT_MAX_VALIDATION_SIZE = 1000
_TT_SEARCH_MAX_VALIDATION_SIZE = 50_000

# A trial fit ends after this many iterations,
_TT_TRIAL_MAX_STEPS = 300
# or when the update is below this fraction of the residual,
_TT_TRIAL_STALL_RATIO = 0.01
# or when this many consecutive iterations do not reduce the residual by the factor below.
_TT_TRIAL_MAX_FAILURES = 8
_TT_TRIAL_IMPROVEMENT_RATIO = 0.99
# The update is not tested in this many first iterations, since a gradient method starts with short steps.
_TT_TRIAL_MIN_STEPS = 5
# The rank search after a failed trial ends at this relative validation error.
_TT_RECOVERY_TOL = 1e-5
# Its result replaces the first trial unless its validation error is larger by this factor.
_TT_LOWER_RANK_ERROR_RATIO = 1.05

# An inconclusive score is pooled with further folds, up to this many validation entries in all.
_TT_POOLED_VALIDATION_SIZE = 300

# A fit to all entries with a relative residual below this value is exact,
_TT_EXACT_RESIDUAL = 1e-4
# and it needs no validation if there are this many entries per parameter.
_TT_CERTAIN_ENTRIES_PER_PARAMETER = 1.25
_TT_EXACT_MAX_SWEEPS = 200
# The tolerance of the fit with one more rank, which is truncated to start the exact fit.
_TT_OVERPARAMETERIZED_TOL = 0.1
# Above this rank, sweeps are too slow to spend on a trial whose validation error is already low.
_TT_MAX_RETRY_RANK = 10


def iterate_with_validation(
    observed: Observed,
    start: TensorTrain | None,
    rng: Generator,
    solver: TrainSolver,
    ranks: tuple[int, ...],
    tol: float,
    can_lower_ranks: bool = True,
) -> Iterator[Step[TensorTrain]]:
    """Yield the iterates of `solver`: a trial fit without the validation entries, then a fit to all entries.

    If the trial fails or overfits and `can_lower_ranks` is True, it is repeated from the result of a rank
    search up to `ranks`. The better trial continues, with its cores padded to `ranks`. If it does not
    generalize, the steps have a warning. A `start` may have been fitted to any entry, so it is not validated.
    """
    parameter_count = count_train_parameters(ranks, observed.shape)
    if start is not None or observed.density == 1 or observed.size < MIN_SIZE_FOR_VALIDATION:
        warning = diagnose_parameter_count(observed, parameter_count) if start is None else None
        yield from _annotate_steps(solver(observed, start, rng, ranks), ranks, warning)
        return
    if observed.size >= _TT_AMPLE_ENTRIES_PER_PARAMETER * parameter_count:
        for iteration, step in enumerate(solver(observed, None, rng, ranks)):
            is_checkpoint = step.has_converged(tol) or iteration == _TT_TRIAL_MAX_STEPS
            if is_checkpoint and may_overfit(observed, step.residual, parameter_count):
                break
            yield step

    training, validation = split_for_validation(observed, rng, _TT_MAX_VALIDATION_SIZE)
    step = yield from _iterate_trial(solver(training, None, rng, ranks), ranks, tol)
    score = score_generalization(step.model, step.residual, training, validation)
    has_failed = score.is_interpolating or not (score.is_accurate or score.has_low_error)
    is_improvable = (score.is_overfitting or not score.is_accurate) and max(ranks) <= _TT_MAX_RETRY_RANK
    if can_lower_ranks and (has_failed or is_improvable):
        train = search_tt_ranks(training, validation, rng, _TT_RECOVERY_TOL, max_ranks=ranks)
        new_step = yield from _iterate_trial(solver(training, train, rng, train.ranks), ranks, tol)
        new_score = score_generalization(new_step.model, new_step.residual, training, validation)
        if new_score.validation_error < _TT_LOWER_RANK_ERROR_RATIO * score.validation_error:
            step = new_step

    score = _cross_validate_inconclusive_fit(
        observed, FoldFit(step.model, step.residual, training, validation), step.model.ranks, rng, tol
    )
    if can_lower_ranks:
        yield from _iterate_final_fit(observed, step.model, score, rng, solver, ranks, tol)
    else:
        warning = diagnose_generalization(score, observed.size, parameter_count)
        yield from _annotate_steps(solver(observed, step.model, rng, ranks), ranks, warning)


def iterate_with_searched_ranks(
    observed: Observed, start: TensorTrain | None, rng: Generator, solver: TrainSolver, tol: float
) -> Iterator[Step[TensorTrain]]:
    """Yield the iterates of `solver` from `start`, or else from the result of a rank search."""
    if start is not None:
        yield from solver(observed, start, rng, start.ranks)
        return
    training, validation = split_for_validation(observed, rng, _TT_SEARCH_MAX_VALIDATION_SIZE)
    if training.size == 0 or validation.size == 0:
        yield from solver(observed, None, rng, (1,) * (len(observed.shape) + 1))
        return
    train = search_tt_ranks(training, validation, rng, tol)
    if observed.density == 1 or observed.size < MIN_SIZE_FOR_VALIDATION:
        yield from solver(observed, train, rng, train.ranks)
        return
    fit = FoldFit(train, compute_train_residual(training, train), training, validation)
    score = _cross_validate_inconclusive_fit(observed, fit, train.ranks, rng, tol)
    yield from _iterate_final_fit(observed, train, score, rng, solver, train.ranks, tol)


def _cross_validate_inconclusive_fit(
    observed: Observed, fit: FoldFit, ranks: tuple[int, ...], rng: Generator, tol: float
) -> GeneralizationScore:
    """Return the score of `fit`, pooled with ALS fits to further folds if its gain is not significant.

    A few dozen validation entries with heavy tails cannot confirm even a large gain over the mean.
    """
    score = score_folds([fit])
    if score.has_significant_gain or score.gain_z_score <= 0 or score.is_interpolating:
        return score
    fits = [fit]
    fold_count = _TT_POOLED_VALIDATION_SIZE // fit.validation.size - 1
    for training, validation in split_further_folds(observed, fit.validation, rng, max(fold_count, 0)):
        start = compute_spectral_train(training, training.values, ranks, rng)
        step = run_tt_sweeps(training, start, tol, _TT_EXACT_MAX_SWEEPS)
        fits.append(FoldFit(step.model, step.residual, training, validation))
    pooled_score = score_folds(fits)
    return pooled_score if pooled_score.has_significant_gain else score


def _iterate_final_fit(
    observed: Observed,
    trial: TensorTrain,
    score: GeneralizationScore,
    rng: Generator,
    solver: TrainSolver,
    ranks: tuple[int, ...],
    tol: float,
) -> Iterator[Step[TensorTrain]]:
    """Yield the fit to all entries from an exact train, or else from `trial`. The mean replaces a failure."""
    exact_train = _find_exact_train(observed, trial, score, ranks, rng, tol)
    if exact_train is not None:
        return _annotate_steps(solver(observed, exact_train, rng, exact_train.ranks), ranks, None)
    warning = diagnose_generalization(score, observed.size, count_train_parameters(ranks, observed.shape))
    steps = (
        solver(observed, trial, rng, trial.ranks) if score.is_better_than_mean else _iterate_mean(observed)
    )
    return _annotate_steps(steps, ranks, warning)


def _iterate_mean(observed: Observed) -> Iterator[Step[TensorTrain]]:
    """Yield one final step, whose model is the mean of the observed values."""
    train = make_mean_train(observed)
    yield Step(train, residual=compute_train_residual(observed, train), change=0.0, is_finished=True)


def _annotate_steps(
    steps: Iterator[Step[TensorTrain]], ranks: tuple[int, ...], warning: ConvergenceWarning | None
) -> Iterator[Step[TensorTrain]]:
    """Yield `steps` with `warning`, and with their cores padded to `ranks`."""
    for step in steps:
        yield replace(step, model=pad_train_with_zeros(step.model, ranks), warning=warning)


def _iterate_trial(
    steps: Iterator[Step[TensorTrain]], ranks: tuple[int, ...], tol: float
) -> abc.Generator[Step[TensorTrain], None, Step[TensorTrain]]:
    """Yield `steps`, padded to `ranks`, until they converge or stall. Return the last one, not padded."""
    best_residual = inf
    failure_count = 0
    trial_steps = chain(
        islice(steps, _TT_TRIAL_MIN_STEPS), iterate_until_stalled(steps, _TT_TRIAL_STALL_RATIO)
    )
    for step in islice(trial_steps, _TT_TRIAL_MAX_STEPS):
        yield replace(step, model=pad_train_with_zeros(step.model, ranks), can_stop=False)
        failure_count += 1
        if step.residual < _TT_TRIAL_IMPROVEMENT_RATIO * best_residual:
            best_residual = step.residual
            failure_count = 0
        if step.has_converged(tol) or failure_count == _TT_TRIAL_MAX_FAILURES:
            break
    return step


def _find_exact_train(
    observed: Observed,
    trial: TensorTrain,
    score: GeneralizationScore,
    ranks: tuple[int, ...],
    rng: Generator,
    tol: float,
) -> TensorTrain | None:
    """Return an ALS fit that is exact on more entries than it has parameters, or None.

    Near the minimum sample size, `trial` can be a wrong local minimum whose errors the few validation entries
    miss. This fit uses all entries, and starts with one more rank, which absorbs a spurious component.
    """
    max_parameter_count = observed.size / _TT_CERTAIN_ENTRIES_PER_PARAMETER
    if count_train_parameters(ranks, observed.shape) > max_parameter_count:
        ranks = trial.ranks
    parameter_count = count_train_parameters(ranks, observed.shape)
    if parameter_count > max_parameter_count or score.validation_error < _TT_EXACT_RESIDUAL:
        return None
    if score.has_low_error and max(ranks) > _TT_MAX_RETRY_RANK:
        return None
    if score.is_accurate:
        is_suspect = score.is_overfitting or may_overfit(observed, score.training_error, parameter_count)
        if not is_suspect:
            return None
    larger_ranks = clip_to_feasible_ranks((1, *[rank + 1 for rank in ranks[1:-1]], 1), observed.shape)
    start = compute_spectral_train(observed, observed.values, larger_ranks, rng)
    step = run_tt_sweeps(observed, start, _TT_OVERPARAMETERIZED_TOL, _TT_EXACT_MAX_SWEEPS)
    starts = [step.model.truncate_ranks(ranks)]
    if score.is_overfitting:
        starts.append(trial)  # A solver's penalty can hold it near the exact fit.
    for start in starts:
        step = run_tt_sweeps(observed, start, min(tol, _TT_EXACT_RESIDUAL), _TT_EXACT_MAX_SWEEPS)
        if step.residual < _TT_EXACT_RESIDUAL:
            return step.model
    return None

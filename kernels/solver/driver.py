"""The iteration driver of all solvers: scaling, seeding, stopping, history, callbacks and progress."""

from collections.abc import Callable, Iterator
from dataclasses import fields
from itertools import islice
from time import perf_counter
from typing import Any, Never, TypedDict

import numpy as np
from numpy.random import Generator

from kernels.data.connectivity import find_components
from kernels.data.observed import Observed
from kernels.data.validation import check_integer, check_number
from kernels.runtime.blas import limit_blas_threads
from kernels.solver.exceptions import ConvergenceWarning, emit_warning, warn_undetermined
from kernels.solver.progress import wrap_with_progress_bar
from kernels.solver.protocols import Model, SupportsUndeterminedFill
from kernels.solver.result import HISTORY_DTYPE, Completion
from kernels.solver.steps import Step

# The stopping criteria of a solver that sets no defaults of its own. Empirical.
DEFAULT_TOL = 1e-8
DEFAULT_MAX_ITER = 2000

# A model of this magnitude has diverged. Empirical: ten times the bound of 2 on the scaled data.
_DIVERGENCE_THRESHOLD = 20.0


class SolverOptions(TypedDict, total=False):
    """The optional keywords that every solver accepts as ``**options``.

    Any other keyword that the solver does not define raises TypeError.

    Attributes
    ----------
    tol : float
        Stop when the solver's stopping measure is at most this value. Each solver documents its measure and
        its default.
    max_iter : int
        Stop after this many iterations, with a `ConvergenceWarning`. Each solver documents its default.
    start : Completion or model, default None
        An earlier result, or its model, to warm-start from. It must be finite and have the shape of the data,
        and is not modified.
    seed : int, default 0
        Seed of the random generator. The result for a seed is bit-identical on any number of threads.
    callback : callable, default None
        Called with the current `Completion` after each iteration. A true return value stops the run, without
        a `ConvergenceWarning`.
    progress : bool or None, default None
        Whether to show a progress bar on standard error. If None, it appears when a run in a terminal takes
        more than two seconds.

    Examples
    --------
    >>> import rankfill
    >>> options = rankfill.SolverOptions(seed=1, callback=lambda result: result.n_iter == 2)
    >>> rankfill.svp([[1, 2], [2, None]], rank=1, **options).n_iter
    2
    """

    tol: float
    max_iter: int
    start: Any
    seed: int
    callback: Callable[[Completion[Any]], Any] | None
    progress: bool | None


def iterate[M: Model](
    method: Callable[[Observed, Any, Generator], Iterator[Step[M]]],
    observed: Observed,
    *,
    solver_name: str = "iterate",
    default_tol: float = DEFAULT_TOL,
    default_max_iter: int = DEFAULT_MAX_ITER,
    tol: float | None = None,
    max_iter: int | None = None,
    start: Any = None,
    seed: int = 0,
    callback: Callable[[Completion[M]], Any] | None = None,
    progress: bool | None = None,
    **unknown_options: Never,
) -> Completion[M]:
    """Run a solver's iteration until it converges, reaches `max_iter`, or is stopped by `callback`.

    Parameters
    ----------
    method : callable
        ``method(observed, start, rng)`` yields one `Step` per iteration. `start` is a model or None.
        Both it and the yielded models are in scaled units, like ``observed.values``.
    observed : Observed
        The data.
    solver_name : str
        Name of the public function, for the error message about an unknown keyword.
    default_tol, default_max_iter
        The solver's defaults for `tol` and `max_iter`.
    tol, max_iter, start, seed, callback, progress
        The user's options; see `SolverOptions`.

    Returns
    -------
    Completion
        The last model, in the units of the input.

    Raises
    ------
    FloatingPointError
        If a residual is not finite.
    """
    if unknown_options:
        raise TypeError(f"{solver_name}() got an unexpected keyword argument {min(unknown_options)!r}")
    tol = check_number("tol", default_tol if tol is None else tol)
    max_iter = check_integer("max_iter", default_max_iter if max_iter is None else max_iter, low=1)
    history: list[tuple[float, float, float]] = []
    warning = None

    def make_completion(model: M, converged: bool) -> Completion[M]:
        records = np.array(history, HISTORY_DTYPE).view(np.recarray)
        return Completion(model.apply_scale(observed.scale), converged, records, observed)

    with limit_blas_threads():
        steps = method(observed, _prepare_start(start, observed), np.random.default_rng(seed))
        start_time = perf_counter()
        for step in wrap_with_progress_bar(islice(steps, max_iter), progress):
            if not np.isfinite(step.residual):
                raise FloatingPointError(
                    f"The solver diverged in iteration {len(history) + 1}: the residual is {step.residual}."
                )
            history.append((step.residual, step.change, perf_counter() - start_time))
            should_stop = step.has_converged(tol)
            converged = should_stop and step.warning is None
            if callback is not None and callback(make_completion(step.model, converged)):
                break
            if should_stop:
                warning = step.warning
                break
            start_time = perf_counter()
        else:
            warning = step.warning or _make_max_iter_warning(step, len(history), tol)

        model = _fill_undetermined_entries(step.model, observed)
        magnitude = model.compute_magnitude()
        if np.isnan(magnitude) or magnitude >= _DIVERGENCE_THRESHOLD:
            converged = False
            warning = _make_divergence_warning(magnitude * observed.scale)
    if warning is not None:
        emit_warning(warning)
    return make_completion(model, converged)


def resolve_tol(options: SolverOptions, default_tol: float) -> float:
    """Return the validated ``tol`` of `options`, or `default_tol` if it is absent or None."""
    tol = options.get("tol")
    return default_tol if tol is None else check_number("tol", tol)


def _prepare_start(start: Any, observed: Observed) -> Any:
    """Validate the `start` option, and return its model in scaled units, or None."""
    if start is None:
        return None
    model = start.model if isinstance(start, Completion) else start
    if not isinstance(model, Model):
        raise TypeError(f"start must be an earlier result or its model, got {type(model).__name__}.")
    if model.shape != observed.shape:
        raise ValueError(f"start has shape {model.shape}, but the data has shape {observed.shape}.")
    parameters = _get_model_parameters(model)
    if not all(np.isfinite(parameter).all() for parameter in parameters):
        raise ValueError("start must be finite, got a model with NaN or inf.")
    if any(map(np.iscomplexobj, parameters)) and not observed.is_complex:
        raise TypeError("start is complex, but the data is real.")
    return model.apply_scale(1 / observed.scale)


def _get_model_parameters(model: Any) -> list[Any]:
    """Return the field values of the dataclass `model`, with tuples flattened."""
    parameters: list[Any] = []
    for field in fields(model):
        value = getattr(model, field.name)
        if isinstance(value, tuple):
            parameters.extend(value)
        else:
            parameters.append(value)
    return parameters


def _fill_undetermined_entries[M: Model](model: M, observed: Observed) -> M:
    """Assign mean values to the entries that the observed pattern does not determine, with a warning."""
    if observed.size == 0 or not isinstance(model, SupportsUndeterminedFill):
        return model
    components = [find_components(observed, axis) for axis in range(1, len(observed.shape))]
    undetermined_count = warn_undetermined(components)
    if undetermined_count == 0:
        return model
    return model.fill_undetermined(components)


def _make_max_iter_warning(step: Step[Any], iteration_count: int, tol: float) -> ConvergenceWarning:
    """Return the warning for a run that ended at `step` without converging."""
    if step.remaining_fraction is not None:
        details = f"{step.remaining_fraction:.0%} of the schedule remains"
    elif step.can_stop and step.stopping_measure is not None:
        details = f"the stopping measure is {step.stopping_measure:.2g} and tol is {tol:.2g}"
    else:
        details = "the solver has not reached its stopping test"
    reason = f"no convergence after {iteration_count} iterations"
    advice = "Increase max_iter, or warm-start from this result with start=."
    return ConvergenceWarning(f"{reason}: {details}. {advice}", reason=reason)


def _make_divergence_warning(magnitude: float) -> ConvergenceWarning:
    """Return the warning for a model that reached `magnitude`, in the units of the input."""
    reason = f"the estimate diverged to {magnitude:.2g}, far beyond the data"
    advice = "Lower the rank, or use a penalty."
    return ConvergenceWarning(f"{reason}: there are too few entries for this model. {advice}", reason=reason)

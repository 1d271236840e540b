"""Running a solver on transformed data, with its start, callback and result in the units of the input."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.solver.result import HISTORY_DTYPE, Completion


def has_any_option(options: Mapping[str, Any], names: Collection[str]) -> bool:
    """Return whether any of the keywords `names` is in `options` with a value other than None, False or 0."""
    values = (options.get(name) for name in names)
    return any(value is not None and not (np.isscalar(value) and not value) for value in values)


def get_start_model(options: Mapping[str, Any], model_type: type, observed: Observed) -> Any:
    """Return the model of the ``start`` option, or None if it is absent or has the wrong type or shape."""
    start = options.get("start")
    model: Any = start.model if isinstance(start, Completion) else start
    is_valid = isinstance(model, model_type) and getattr(model, "shape", None) == observed.shape
    return model if is_valid else None


def replace_scaled_values(observed: Observed, values: Array) -> Observed:
    """Return the pattern and labels of `observed` with `values`, which are in its scaled units."""
    transformed = observed.replace_values(values)
    return replace(transformed, scale=transformed.scale * observed.scale, labels=observed.labels)


def solve_transformed(
    solve: Callable[..., Completion[Any]],
    transformed: Observed,
    options: Mapping[str, Any],
    restore_result: Callable[[Completion[Any]], Completion[Any]],
) -> Completion[Any]:
    """Return ``solve(transformed, **options)``, with `restore_result` applied to the callback's argument."""
    callback = options.get("callback")
    if callback is not None:
        options = {**options, "callback": lambda result: callback(restore_result(result))}
    return solve(transformed, **options)


def extend_history(earlier: Array, history: Array, factor: float) -> np.recarray[Any, Any]:
    """Return the records `earlier`, and then `history` with its residuals and changes times `factor`."""
    records = np.array(history, HISTORY_DTYPE)
    records["residual"] *= factor
    records["change"] *= factor
    return np.concatenate([earlier, records]).view(np.recarray)

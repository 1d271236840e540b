"""``rankfill fill`` for a .npy, .mat or Matrix Market file."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from scipy.sparse import issparse

from kernels.data.conversion import observe_real
from kernels.data.validation import check_real
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from rankfill.auto.completion import complete
from rankfill.cli.fill_request import FillRequest, FillResult
from rankfill.cli.summary import NO_MISSING_VALUES_SUMMARY, format_summary
from rankfill.io.arrays import ArrayFile, read_array
from rankfill.io.formats import translate_read_errors, write_array_or_table, write_flags
from rankfill.io.tables.exact_numbers import cast_saturating, has_large_integers

# The number of dense copies of the array for which memory must be available. An estimate.
_DENSE_COPY_COUNT = 3
_TENSOR_SUFFIXES = (".npy", ".mat")


def fill_array(request: FillRequest) -> FillResult:
    """Read the array, and estimate its NaNs, its ``--na`` values and, if it is sparse, its absent entries."""
    options = request.read_options
    if options.keep or isinstance(options.time, str) or request.column_bounds:
        raise ValueError(
            "An array has no named columns, so --keep, --bounds-of and --time COLUMN do not apply."
        )
    with translate_read_errors(request.input_path):
        file = _read_checked_array(request)
        original, values = _convert_to_dense(file.array)
    file = file._replace(array=original)  # Releases a sparse input.
    values[options.find_sentinels(original, values)] = np.nan
    missing_mask = np.isnan(values)

    needs_original_dtype = _exceeds_float64(original, ~missing_mask)
    if needs_original_dtype and original.dtype.kind == "f" and request.output_suffix != ".npy":
        raise ValueError(
            f"{request.input_path} has {original.dtype} values, which only a .npy output preserves."
        )

    summary = NO_MISSING_VALUES_SUMMARY
    if missing_mask.any():
        summary = _fill_in_place(request, values, missing_mask)
    if needs_original_dtype:
        estimates = values[missing_mask]
        values = original.astype(original.dtype.newbyteorder("="))
        values[missing_mask] = cast_saturating(estimates, values.dtype)
    return FillResult(
        write_data=partial(write_array_or_table, file=file._replace(array=values)),
        write_flags=partial(write_flags, missing_mask=missing_mask),
        summary=summary,
    )


def _read_checked_array(request: FillRequest) -> ArrayFile:
    """Read the input, and check that its dense form fits in memory and in each output format."""
    file = read_array(
        request.input_path, request.read_options.sheet, keep_other_variables=request.output_suffix == ".mat"
    )
    shape = file.array.shape
    require_memory(
        (*shape, _DENSE_COPY_COUNT), "call rankfill.complete and predict the entries that you need"
    )
    if len(shape) > 2 and any(path.suffix.lower() not in _TENSOR_SUFFIXES for path in request.output_paths):
        raise ValueError(f"The array has {len(shape)} axes, which only .npy and .mat outputs support.")
    return file


def _convert_to_dense(array: Any) -> tuple[Array, Array]:
    """Return a dense array with the exact values of `array`, and a writable floating-point version.

    In the latter, the absent entries of a sparse `array` are NaN. The two may be the same object.
    """
    if not issparse(array):
        dtype = np.float32 if array.dtype == np.float32 else np.float64
        return array, check_real(array).astype(dtype)
    observed = observe_real(array)
    unscaled = replace(observed, values=observed.get_original_values())
    values, _ = unscaled.to_dense_with_mask(np.nan)
    original = array.toarray() if has_large_integers(array.data) else values
    return original, values


def _exceeds_float64(array: Array, observed_mask: Array) -> bool:
    """Return whether converting `array` to float64 may change a value under `observed_mask`."""
    if array.dtype.kind in "iu":
        return has_large_integers(array[observed_mask])
    if np.can_cast(array.dtype, np.float64):
        return False
    observed = array[observed_mask]
    return bool((observed.astype(np.float64) != observed).any())


def _fill_in_place(request: FillRequest, values: Array, missing_mask: Array) -> str:
    """Overwrite `values` under `missing_mask` with the estimates of `complete`, and return the summary."""
    is_vector = values.size in values.shape  # A single row or column is one variable.
    data = values.reshape(-1, 1) if is_vector else values
    fit = complete(
        data, time=request.read_options.time, bounds=request.default_bounds, **request.search_options
    )
    values[missing_mask] = cast_saturating(fit.to_dense().reshape(values.shape)[missing_mask], values.dtype)

    if data.ndim != 2:
        return format_summary(fit, [("all", int(missing_mask.sum()))])
    column_counts = missing_mask.reshape(data.shape).sum(axis=0).tolist()
    missing_counts = [(f"column {number}", count) for number, count in enumerate(column_counts, start=1)]
    return format_summary(fit, missing_counts)

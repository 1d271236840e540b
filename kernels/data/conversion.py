"""`observe`, which validates and converts the input of every solver."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.sparse import issparse

from kernels.data.exact_values import EXACT_INTEGER_LIMIT, encode_exact_values, is_extended_precision
from kernels.data.extraction import extract_coo_entries, extract_dense_entries, extract_sparse_entries
from kernels.data.labels import Labels, extract_frame_values, is_frame, parse_long_table
from kernels.data.observed import Observed, normalize_values
from kernels.data.validation import check_integer, check_real
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory

ObservedLike = Any  # Any input that `observe` accepts.

# Indexes and factors take memory for every row and column, observed or not. The axis lengths of sparse input
# may therefore sum to at most the base plus the allowance for each entry. The base admits any number of
# entries in 10**6 x 10**6. A matrix exceeds the limit only if over 99% of its rows and columns are empty.
_BASE_TOTAL_AXIS_LENGTH = 5_000_000
_AXIS_LENGTH_PER_ENTRY = 200

# Derived: indices are stored as int32.
_MAX_OBSERVED_AXIS_LENGTH = 2**31 - 1


def observe(
    data: ObservedLike,
    *,
    known: Any = None,
    at: Any = None,
    shape: tuple[int, ...] | None = None,
    columns: tuple[Any, Any, Any] | None = None,
    ndim: int | None = None,
) -> Observed:
    """Validate `data` and collect its observed entries.

    Every solver applies this function to its data. Call it directly to use `known`, `at` or `columns`, or to
    convert the data once for several solvers. The input is copied and never modified.

    Parameters
    ----------
    data : array_like, masked array, DataFrame, SciPy sparse array or Observed
        In dense input, NaN, None, NA and masked cells are missing. In a sparse array, the stored entries are
        observed, including stored zeros.
    known : array_like of bool, optional
        True at the observed entries of dense `data`. The values of the other entries are ignored.
    at : tuple of array_like of int, optional
        The indices of the values in the 1-D `data`, one array for each axis of `shape`.
    shape : tuple of int, optional
        Shape of the complete array. Required with `at`, and invalid without it.
    columns : tuple of three column labels, optional
        Read the DataFrame `data` as a long table with one entry per row. The labels name the columns with
        the row id, the column id and the value. The ids are arbitrary.
    ndim : int, optional
        The required number of axes. By default, any number from 2 is valid.

    Returns
    -------
    Observed
        The entries in row-major order.

    Raises
    ------
    TypeError
        If `data` is not numeric, if more than one of `known`, `at` and `columns` is passed, or if only one of
        `at` and `shape` is.
    ValueError
        If no entry is observed, an observed value is not finite, or an index is duplicated or out of range.
        Also if the axis lengths of a sparse array, or of `shape`, sum to more than 5,000,000 plus 200 per
        entry.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rankfill.observe([[1, np.nan], [3, 4]]).density
    0.75

    The same entries in coordinate format:

    >>> observed = rankfill.observe([4, 1, 3], at=([1, 0, 1], [1, 0, 0]), shape=(2, 2))
    >>> observed.get_original_values().tolist()
    [1.0, 3.0, 4.0]
    """
    format_options = {"known": known, "at": at, "columns": columns}
    passed_names = [name for name, value in format_options.items() if value is not None]
    if len(passed_names) > 1:
        raise TypeError(f"Pass only one of known, at and columns, got {' and '.join(passed_names)}.")
    if (at is None) != (shape is None):
        missing_name = "at" if at is None else "shape"
        raise TypeError(f"at and shape must be passed together, got {missing_name}=None.")
    if known is not None and (issparse(data) or isinstance(data, Observed)):
        raise TypeError(
            f"known requires dense data, got {type(data).__name__}, whose stored entries are all observed."
        )
    observed = _collect_entries(data, ndim=ndim, known=known, at=at, shape=shape, columns=columns)
    if observed.size == 0:
        raise ValueError("data must have an observed entry, but no entry is observed.")
    return observed


def observe_real(data: ObservedLike, ndim: int | None = None) -> Observed:
    """Apply `observe` for a solver that does not support complex values."""
    observed = observe(data, ndim=ndim)
    if observed.is_complex:
        raise TypeError(
            "This method requires real data, got complex values. Use als, soft_impute or gauss_newton."
        )
    return observed


def observe_new_rows(data: ObservedLike, fitted: Observed) -> Observed:
    """Collect the entries of new rows, in the column order of `fitted`. The result may have no entries."""
    column_count = fitted.shape[1]
    rows = _collect_entries(data, ndim=2, fitted_column_count=column_count)
    if rows.is_complex and not fitted.is_complex:
        raise TypeError("The new rows are complex, but the model is real.")
    if rows.labels and fitted.labels and not rows.labels.cols.equals(fitted.labels.cols):
        fitted_columns = fitted.labels.get_column_indices(rows.labels.cols)
        reordered = _collect_entries(
            rows.get_original_values(),
            ndim=2,
            at=(rows.indices[0], fitted_columns[rows.cols]),
            shape=(rows.shape[0], column_count),
            fitted_column_count=column_count,
        )
        rows = replace(reordered, labels=replace(rows.labels, cols=fitted.labels.cols))
    if rows.shape[1] != column_count:
        raise ValueError(f"The new rows have {rows.shape[1]} columns, but the model has {column_count}.")
    return rows


def _collect_entries(
    data: ObservedLike,
    *,
    ndim: int | None,
    known: Any = None,
    at: Any = None,
    shape: Any = None,
    columns: Any = None,
    fitted_column_count: int = 0,
) -> Observed:
    """Convert any input format of `observe`, without requiring an observed entry."""
    if isinstance(data, Observed):
        _check_shape(data.shape, ndim)
        return data

    # Reduce every format to dense `data`, or to 1-D `data` with the indices `at`.
    labels = None
    source = data  # The values before any conversion to floating point.
    if columns is not None:
        data, at, labels = parse_long_table(data, columns)
        shape = (len(labels.rows), len(labels.cols))
    elif issparse(data):
        shape = _check_shape(data.shape, ndim)
        # This check comes first because the format conversion can allocate memory for every row.
        _check_total_axis_length(shape, data.nnz, fitted_column_count)
        data, at = extract_sparse_entries(data)
        source = data
    elif is_frame(data):
        labels = Labels.from_frame(data)
        if is_frame(known) and not Labels.from_frame(known).is_equal(labels):
            raise ValueError("known must have the same row and column labels as the data, in the same order.")
        data = extract_frame_values(data)

    unmasked = check_real(data, or_complex=True)
    shape = _check_shape(unmasked.shape if shape is None else shape, ndim)
    if at is not None and columns is None:
        _check_total_axis_length(shape, unmasked.size, fitted_column_count)
    array = np.where(data.mask, np.nan, unmasked) if np.ma.is_masked(data) else unmasked
    if at is None:
        observed = extract_dense_entries(array, known, labels)
    else:
        observed = extract_coo_entries(array, at, shape, labels)
    observed = normalize_values(observed)

    if observed.scale < EXACT_INTEGER_LIMIT and not is_extended_precision(unmasked.dtype):
        return observed
    if columns is not None:
        source = source[columns[2]].dropna()
    return _attach_exact_values(observed, source, unmasked, at)


def _attach_exact_values(observed: Observed, source: Any, array: Array, at: Any) -> Observed:
    """Return `observed` with the original values from `source`, if the conversion to floats rounded any."""
    # Input in coordinate format is 1-D and in any order, whereas `observed` is in row-major order.
    indices = observed.indices if at is None else (np.lexsort(tuple(at)[::-1]),)
    exact_values = encode_exact_values(source, array, indices, observed.get_original_values())
    if exact_values is None:
        return observed
    return replace(observed, original_values=exact_values)


def _check_total_axis_length(shape: tuple[int, ...], entry_count: int, fitted_column_count: int) -> None:
    """Check that `shape` is in proportion to `entry_count`, not counting the columns of a fitted model."""
    limit = _BASE_TOTAL_AXIS_LENGTH + _AXIS_LENGTH_PER_ENTRY * int(entry_count)
    advice = "renumber the indices without the unused ones, or pass ids with observe(frame, columns=...)"
    if sum(shape) - min(fitted_column_count, shape[1]) > limit:
        raise ValueError(
            f"shape {shape} is too large for {entry_count:,} entries: the axis lengths must sum to at most "
            f"{limit:,} ({_BASE_TOTAL_AXIS_LENGTH:,} plus {_AXIS_LENGTH_PER_ENTRY} per entry); {advice}."
        )
    require_memory((sum(shape), 2), advice)


def _check_shape(shape: tuple[int, ...], ndim: int | None) -> tuple[int, ...]:
    """Check the number of axes and their lengths, and return `shape` as a tuple of Python integers."""
    if len(shape) < 2 or (ndim and len(shape) != ndim):
        expected_ndim = ndim if ndim else "at least 2"
        raise ValueError(f"data must have {expected_ndim} axes, got shape {shape}.")
    if 0 in shape:
        raise ValueError(f"data has shape {shape}, so no entry is observed.")
    return tuple(
        check_integer("The length of an axis", length, 1, _MAX_OBSERVED_AXIS_LENGTH) for length in shape
    )

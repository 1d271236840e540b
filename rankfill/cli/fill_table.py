"""``rankfill fill`` for a CSV, TSV, Parquet or Excel file."""

from math import ceil, isfinite, log10
from typing import BinaryIO

import numpy as np
import pandas as pd

from kernels.data.exact_values import EXACT_INTEGER_LIMIT
from kernels.runtime.array_types import Array
from rankfill.auto.completion import complete
from rankfill.auto.result import AutoCompletion
from rankfill.cli.fill_request import Bounds, FillRequest, FillResult
from rankfill.cli.summary import MAX_LISTED_COLUMNS, NO_MISSING_VALUES_SUMMARY, format_summary
from rankfill.io.formats import WORKBOOK_SUFFIXES, read_table, translate_read_errors, write_flags
from rankfill.io.tables.column_roles import TimeColumn, find_time_column, select_numeric_columns
from rankfill.io.tables.exact_numbers import match_integer_column, read_exact_column
from rankfill.io.tables.number_parsing import ParsedColumn
from rankfill.io.tables.table import ColumnEstimates, FilledValues, Table
from rankfill.io.tables.writers import write_table

# The keys are column indices of the table.
type NumericColumns = dict[int, ParsedColumn]

# Estimates are rounded to the expected error divided by this, which keeps about two of its digits. Empirical.
_ERROR_TO_RESOLUTION_RATIO = 30
# The range of that resolution, relative to the largest estimate: about 4 to 12 digits. Empirical.
_MAX_RELATIVE_RESOLUTION = 1e-3
_MIN_RELATIVE_RESOLUTION = 1e-11
# NumPy rounds by multiplying by 10**decimals, which overflows float64 above 308 decimals.
_MAX_DECIMAL_COUNT = 300


def fill_table(request: FillRequest) -> FillResult:
    """Read the table, and estimate the missing values of its numeric columns."""
    with translate_read_errors(request.input_path):
        table = read_table(request.input_path, request.read_options)
        columns = select_numeric_columns(table, request.read_options)
        if not columns:
            raise ValueError("The table has no numeric column to fill.")
        time_column = find_time_column(table, request.read_options, columns)
        bounds = _resolve_bounds(request, table, columns)
        _check_workbook_conversion(request, table)

    filled_values: FilledValues = {}
    summary_lines = [NO_MISSING_VALUES_SUMMARY]
    if any(column.missing_mask.any() for column in columns.values()):
        fit = _complete_columns(request, columns, time_column, bounds)
        filled_values = _extract_estimates(fit, table, columns, bounds)
        summary_lines = _describe_fit(fit, table, columns, time_column)
    unchanged_labels = _list_unchanged_columns(table, columns)
    if unchanged_labels:
        summary_lines.append(f"Unchanged columns: {', '.join(unchanged_labels[:MAX_LISTED_COLUMNS])}.")

    def write_data(stream: BinaryIO, suffix: str) -> None:
        if suffix == request.input_suffix:
            table.write_filled(stream, filled_values)
            return
        output_columns = list(table.cells)
        for index, column in columns.items():
            output_columns[index] = _build_output_column(table.cells[index], column, filled_values.get(index))
        write_table(stream, suffix, table.names, output_columns)

    def write_missing_mask(stream: BinaryIO, suffix: str) -> None:
        missing_mask = np.zeros((table.cells[0].size, len(table.cells)), bool)
        for index, column in columns.items():
            missing_mask[:, index] = column.missing_mask
        write_flags(stream, suffix, missing_mask, table.names)

    return FillResult(write_data, write_missing_mask, "\n".join(summary_lines))


def _resolve_bounds(request: FillRequest, table: Table, columns: NumericColumns) -> dict[int, Bounds]:
    """Map the index of each bounded column to its bounds."""
    bounds: dict[int, Bounds] = {}
    if request.default_bounds is not None:
        bounds = dict.fromkeys(columns, request.default_bounds)
    for name, column_bounds in request.column_bounds.items():
        bounds[table.find_column(name)] = column_bounds
    non_numeric_columns = bounds.keys() - columns.keys()
    if non_numeric_columns:
        label = table.get_column_label(min(non_numeric_columns))
        raise ValueError(f"--bounds-of must name a numeric column that is filled, got {label!r}.")
    return bounds


def _check_workbook_conversion(request: FillRequest, table: Table) -> None:
    """Raise ValueError if the output format would lose formulas or merged cells, which are read as None."""
    if request.input_suffix not in WORKBOOK_SUFFIXES or request.output_suffix == request.input_suffix:
        return
    if any(None in cells.tolist() for cells in table.cells):
        raise ValueError(
            f"The table has formulas or merged cells, which only a {request.input_suffix} output preserves."
        )


def _complete_columns(
    request: FillRequest, columns: NumericColumns, time_column: TimeColumn | None, bounds: dict[int, Bounds]
) -> AutoCompletion:
    """Run `complete` on a frame whose column labels are the keys of `columns`."""
    times = None if time_column is None else time_column.times
    frame = pd.DataFrame({index: column.values for index, column in columns.items()}, index=times)
    # `time` must have no missing values, so incomplete times are passed only as the index of the frame.
    time = request.read_options.time if times is None or times.hasnans else times
    return complete(frame, time=time, bounds=bounds, **request.search_options)


def _extract_estimates(
    fit: AutoCompletion, table: Table, columns: NumericColumns, bounds: dict[int, Bounds]
) -> FilledValues:
    """Return the rounded estimates of `fit` for the missing cells."""
    dense = fit.to_dense()
    filled_values = {}
    for fit_index, (table_index, column) in enumerate(columns.items()):
        rows = np.flatnonzero(column.missing_mask)
        if not rows.size:
            continue
        estimates = _round_to_error(dense[rows, fit_index], fit.report.column_errors[fit_index])
        estimates = _clip_to_bounds(estimates, bounds.get(table_index, (None, None)))
        exact_values = read_exact_column(table.cells[table_index], column.values)
        if exact_values is not None:
            estimates = match_integer_column(estimates, exact_values)
        filled_values[table_index] = ColumnEstimates(rows, estimates)
    return filled_values


def _round_to_error(estimates: Array, expected_error: float) -> Array:
    """Round away the digits of `estimates` that are insignificant relative to `expected_error`."""
    magnitude = float(np.abs(estimates).max())
    if magnitude == 0:
        magnitude = 1.0
    resolution = expected_error / _ERROR_TO_RESOLUTION_RATIO if isfinite(expected_error) else 0
    resolution = np.clip(
        resolution, _MIN_RELATIVE_RESOLUTION * magnitude, _MAX_RELATIVE_RESOLUTION * magnitude
    )
    decimal_count = min(ceil(-log10(resolution)), _MAX_DECIMAL_COUNT)
    return estimates.round(decimal_count)


def _clip_to_bounds(estimates: Array, bounds: Bounds) -> Array:
    low, high = bounds
    return estimates.clip(-np.inf if low is None else low, np.inf if high is None else high)


def _describe_fit(
    fit: AutoCompletion, table: Table, columns: NumericColumns, time_column: TimeColumn | None
) -> list[str]:
    """Return the parts of the summary that describe the estimates and the time column."""
    missing_counts = [
        (table.get_column_label(index), int(column.missing_mask.sum())) for index, column in columns.items()
    ]
    lines = [format_summary(fit, missing_counts, table.sheet_name)]
    if time_column is not None:
        lines.append(f"Time: {table.get_column_label(time_column.column)}.")
    return lines


def _list_unchanged_columns(table: Table, columns: NumericColumns) -> list[str]:
    """Return the labels of the non-numeric columns that have a name or any content."""
    return [
        table.get_column_label(index)
        for index, name in enumerate(table.names)
        if index not in columns and (name or any(table.cells[index]))
    ]


def _build_output_column(cells: Array, column: ParsedColumn, estimates: ColumnEstimates | None) -> Array:
    """Return a filled column for another file format: as exact objects if needed, else int64 or float64."""
    exact_values = read_exact_column(cells, column.values)
    values = column.values.copy() if exact_values is None else exact_values
    if estimates is not None:
        values[estimates.rows] = estimates.values
    if exact_values is None and (values % 1 == 0).all() and np.abs(values).max() < EXACT_INTEGER_LIMIT:
        return values.astype(np.int64)
    return values

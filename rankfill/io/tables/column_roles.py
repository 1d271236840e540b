"""Infer which columns of a table are numeric variables, identifiers and the time."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import pandas as pd

from kernels.data.exact_values import EXACT_INTEGER_LIMIT
from kernels.runtime.array_types import Array
from rankfill.io.tables.date_parsing import is_monotonic, parse_date_column
from rankfill.io.tables.number_parsing import ParsedColumn
from rankfill.io.tables.table import ReadOptions, Table

_ID_NAME_PATTERN = re.compile(
    r"(?i:(^|[ _.-])(id|key|code|zip|zipcode|postcode|phone|ssn|isbn))$|[a-z]I[dD]$|^(?i:id)[ _]"
)
_TIME_NAME_PATTERN = re.compile(r"(?i)(date|datum|datetime|time|timestamp|year)\b")
_ZERO_PADDED_LINE_PATTERN = re.compile(r"(?m)^\s*0\d+\s*$")

# Limits on YYYYMMDD integers, on MMDD and on DD, for the years 1900 to 2099.
_MIN_INTEGER_DATE = 1900_00_00
_MAX_INTEGER_DATE = 2100_00_00
_MAX_MONTH_AND_DAY = 12_31
_MAX_DAY = 31

# The number of characters of a cell that an error message quotes.
_MAX_QUOTED_CELL_LENGTH = 40


class TimeColumn(NamedTuple):
    """The index of a column, and its values as numbers or timestamps."""

    column: int
    times: pd.Index


def select_numeric_columns(table: Table, options: ReadOptions) -> dict[int, ParsedColumn]:
    """Return the columns to fill: those that are mostly numeric, except identifiers, dates and times.

    Raise ValueError if one of them contains text or an infinity.
    """
    excluded_columns = {table.find_column(name) for name in options.keep}
    if isinstance(options.time, str):
        excluded_columns.add(table.find_column(options.time))

    numeric_columns = {}
    for column, parsed in table.parsed_columns.items():
        if column in excluded_columns:
            continue
        sentinel_mask = options.find_sentinels(table.cells[column], parsed.values)
        values = np.where(sentinel_mask, np.nan, parsed.values)
        observed_values = values[~np.isnan(values)]
        if not _is_mostly_numeric(observed_values.size, int(parsed.text_mask.sum())):
            continue
        if _is_id_column(table, column, observed_values) or _is_numeric_time_column(table, column):
            continue
        _check_numeric_cells(table, column, invalid_mask=parsed.text_mask | np.isinf(values))
        numeric_columns[column] = parsed._replace(
            values=values, missing_mask=parsed.missing_mask | sentinel_mask
        )
    return numeric_columns


def find_time_column(
    table: Table, options: ReadOptions, numeric_columns: Collection[int]
) -> TimeColumn | None:
    """Return the column that ``--time`` names or, without that flag, the first column of dates or times."""
    if isinstance(options.time, str):
        column = table.find_column(options.time)
        return TimeColumn(column, _parse_times(table, column))
    if options.time is not None:
        return None

    excluded_columns = {*numeric_columns, *map(table.find_column, options.keep)}
    for column, cells in enumerate(table.cells):
        if column in excluded_columns:
            continue
        dates = parse_date_column(cells, table.get_column_label(column))
        if dates is not None:
            return TimeColumn(column, dates)
        if _is_numeric_time_column(table, column):
            return TimeColumn(column, pd.Index(table.parsed_columns[column].values))
    return None


def _is_mostly_numeric(number_count: int, text_count: int) -> bool:
    """A single text cell counts as an error in a numeric column, even if there is only one number."""
    return number_count > 0 and (number_count > text_count or text_count == 1)


def _check_numeric_cells(table: Table, column: int, invalid_mask: Array) -> None:
    """Raise ValueError for the first cell of `column` under `invalid_mask`."""
    if not invalid_mask.any():
        return
    row = int(invalid_mask.argmax())
    cell = str(table.cells[column][row])[:_MAX_QUOTED_CELL_LENGTH]
    raise ValueError(
        f"Expected a finite number at {table.describe_cell(row, column)}, got {cell!r}. Correct it, "
        "pass --na to treat it as missing, or pass --keep to exclude the column."
    )


def _is_id_column(table: Table, column: int, observed_values: Array) -> bool:
    """Return whether `column` has integers that are identifiers, row numbers or YYYYMMDD dates."""
    if not np.isfinite(observed_values).all() or (observed_values % 1 != 0).any():
        return False
    name = table.names[column].strip()
    if column in table.id_columns or _ID_NAME_PATTERN.search(name):
        return True
    is_unnamed_first_column = column == 0 and not name and any(table.names)
    if is_unnamed_first_column and (np.diff(observed_values) > 0).all():
        return True
    if _has_only_integer_dates(observed_values) or observed_values.min() > EXACT_INTEGER_LIMIT:
        return True
    strings = [cell for cell in table.cells[column].tolist() if isinstance(cell, str)]
    return _ZERO_PADDED_LINE_PATTERN.search("\n".join(strings)) is not None


def _has_only_integer_dates(values: Array) -> bool:
    is_valid_year = (values > _MIN_INTEGER_DATE) & (values < _MAX_INTEGER_DATE)
    is_valid_month = values % 10_000 <= _MAX_MONTH_AND_DAY
    is_valid_day = values % 100 <= _MAX_DAY
    return bool((is_valid_year & is_valid_month & is_valid_day).all())


def _is_numeric_time_column(table: Table, column: int) -> bool:
    """Return whether `column` has a name such as "year", and monotonic values that are not constant."""
    if column not in table.parsed_columns or not _TIME_NAME_PATTERN.match(table.names[column].strip()):
        return False
    steps = np.diff(table.parsed_columns[column].values)
    return is_monotonic(steps) and bool(steps.any())


def _parse_times(table: Table, column: int) -> pd.Index:
    """Return `column` as timestamps or numbers, or raise ValueError if a cell is invalid or missing."""
    label = table.get_column_label(column)
    parsed = table.parsed_columns.get(column)
    numbers = None if parsed is None or parsed.text_mask.any() else parsed.values

    times = None
    if numbers is None or numbers.min() > _MIN_INTEGER_DATE:
        times = parse_date_column(table.cells[column], label)
    if times is None:
        if numbers is None:
            raise ValueError(f"The --time column {label!r} must contain numbers, or dates in one format.")
        times = pd.Index(numbers)
    if times.hasnans:
        row = int(times.isna().argmax())
        raise ValueError(f"The time is missing at {table.describe_cell(row, column)}.")
    return times

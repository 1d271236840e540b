"""Write columns as a new table file, when the output has another format than the input."""

import csv
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from io import BytesIO, StringIO
from math import isfinite, isnan
from typing import Any, BinaryIO
from zipfile import ZipFile

import pandas as pd
import pyarrow as pa

from kernels.data.exact_values import EXACT_INTEGER_LIMIT
from kernels.runtime.array_types import Array
from rankfill.io.tables.exact_numbers import find_integer_dtype
from rankfill.io.tables.number_parsing import parse_number

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".xlsx", ".parquet")

# Excel's limits. One of its 2**20 rows is reserved for the header.
_EXCEL_MAX_ROW_COUNT = 2**20 - 1
_EXCEL_MAX_COLUMN_COUNT = 2**14
_EXCEL_MAX_TEXT_LENGTH = 2**15 - 1
_EXCEL_MIN_YEAR = 1900
_EXCEL_TIME_RESOLUTION_MICROSECONDS = 1000
# The number of characters of a cell that an error message quotes.
_MAX_QUOTED_TEXT_LENGTH = 30

_FORMULA_PREFIX_PATTERN = re.compile(r"\s*[-+=@].|[\t\r]", re.DOTALL)


def write_table(stream: BinaryIO, suffix: str, names: Sequence[str], columns: Sequence[Array]) -> None:
    """Write `columns` in the format of `suffix`. Text is never converted to a number or a formula."""
    match suffix:
        case ".parquet":
            _write_parquet(stream, names, columns)
        case ".xlsx":
            _check_sheet_shape(len(columns[0]), len(columns))
            _write_sheet(stream, _build_rows(names, columns))
        case ".tsv":
            _write_delimited(stream, _build_rows(names, columns), delimiter="\t")
        case _:
            _write_delimited(stream, _build_rows(names, columns), delimiter=",")


def _build_rows(names: Sequence[str], columns: Sequence[Array]) -> list[Sequence[Any]]:
    """Return the rows of `columns`, after a header if any column has a name."""
    rows: list[Sequence[Any]] = [names] if any(names) else []
    rows.extend(zip(*(column.tolist() for column in columns), strict=True))
    return rows


def _write_delimited(stream: BinaryIO, rows: Iterable[Sequence[Any]], delimiter: str) -> None:
    buffer = StringIO()
    writer = csv.writer(buffer, delimiter=delimiter, lineterminator="\n")
    writer.writerows(map(_escape_formula, row) for row in rows)
    stream.write(buffer.getvalue().encode(errors="surrogateescape"))


def _escape_formula(cell: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet application would evaluate as a formula."""
    is_formula = isinstance(cell, str) and _FORMULA_PREFIX_PATTERN.match(cell) and not parse_number(cell)
    return f"'{cell}" if is_formula else cell


def _write_parquet(stream: BinaryIO, names: Sequence[str], columns: Sequence[Array]) -> None:
    """Write a Parquet file. Empty and duplicate names, which pandas cannot store, get a column number."""
    columns_by_name = {}
    for number, (name, column) in enumerate(zip(names, columns, strict=True), start=1):
        if not name:
            name = f"column {number}"
        elif names.count(name) > 1:
            name = f"{name} {number}"
        columns_by_name[name] = _convert_for_parquet(column)
    pd.DataFrame(columns_by_name).to_parquet(stream)


def _convert_for_parquet(column: Array) -> Any:
    """Return `column` in a type that Arrow stores exactly. If there is no such type, return it as text."""
    if column.dtype != object:
        return column
    cells = column.tolist()
    cell_types = set(map(type, cells))
    if cell_types == {int}:
        dtype = find_integer_dtype(cells)
        if dtype is not None:
            return column.astype(dtype)
    if cell_types <= {int, float, Decimal} and cell_types != {float}:
        decimals = pd.Series([Decimal(str(cell)) for cell in cells], dtype=object)
        try:
            pa.array(decimals)
        except pa.ArrowInvalid:  # The precision exceeds that of decimal256.
            return decimals.map(str)
        return decimals
    if "mixed" in pd.api.types.infer_dtype(column):
        return pd.Series(column).map(str, na_action="ignore")
    return column


def _check_sheet_shape(row_count: int, column_count: int) -> None:
    if row_count > _EXCEL_MAX_ROW_COUNT or column_count > _EXCEL_MAX_COLUMN_COUNT:
        raise ValueError(
            f"A sheet can have at most {_EXCEL_MAX_ROW_COUNT:,} rows and {_EXCEL_MAX_COLUMN_COUNT:,} "
            f"columns, got {row_count:,} rows and {column_count:,} columns."
        )


def _convert_for_sheet(value: Any) -> Any:
    """Return `value` as text if a cell, which stores numbers and times as float64, would change it."""
    if isinstance(value, float) and not isfinite(value):
        return None if isnan(value) else str(value)
    if isinstance(value, int | Decimal) and not isinstance(value, bool):
        is_in_range = -EXACT_INTEGER_LIMIT <= value <= EXACT_INTEGER_LIMIT
        is_exact = is_in_range and Decimal(repr(float(value))) == value
        return value if is_exact else f"{Decimal(value):f}"
    if isinstance(value, datetime | time):
        has_submillisecond_digits = value.microsecond % _EXCEL_TIME_RESOLUTION_MICROSECONDS != 0
        has_nanoseconds = isinstance(value, pd.Timestamp) and value.nanosecond != 0
        if value.tzinfo or has_submillisecond_digits or has_nanoseconds:
            return value.isoformat()
    if isinstance(value, date) and value.year < _EXCEL_MIN_YEAR:
        return value.isoformat()
    return value


def _write_sheet(stream: BinaryIO, rows: list[Sequence[Any]]) -> None:
    """Write a workbook with one sheet, or raise OSError if openpyxl's temporary file is incomplete."""
    from lxml.etree import SerialisationError
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    def make_cell(value: Any) -> Any:
        value = _convert_for_sheet(value)
        if isinstance(value, float | Decimal) and float(f"{float(value):.16g}") != float(value):
            # openpyxl writes 16 significant digits, and a float64 can need 17.
            cell = WriteOnlyCell(sheet, repr(float(value)))
            cell.data_type = "n"
            return cell
        if not isinstance(value, str):
            return value
        if len(value) > _EXCEL_MAX_TEXT_LENGTH or ILLEGAL_CHARACTERS_RE.search(value):
            raise ValueError(
                f"A sheet cannot store the text that starts with {value[:_MAX_QUOTED_TEXT_LENGTH]!r}: it has "
                f"control characters, or more than {_EXCEL_MAX_TEXT_LENGTH:,} characters."
            )
        cell = WriteOnlyCell(sheet, value or None)
        cell.data_type = "s"  # Otherwise openpyxl stores text that starts with "=" as a formula.
        return cell

    workbook = Workbook(write_only=True)
    sheet = workbook.create_sheet("filled")
    # openpyxl writes the sheet to a temporary file, and leaves its archive open after a write error.
    encoded = BytesIO()
    message = "Cannot write the sheet to the system's temporary directory"
    try:
        cell_rows = [list(map(make_cell, row)) for row in rows]
        for row in cell_rows:
            sheet.append(row)
        sheet.close()
    except SerialisationError as error:
        raise OSError(f"{message}: {error}.") from error
    finally:
        # After an error, the sheet's suspended generators would print tracebacks when garbage-collected.
        if not sheet.closed:
            with suppress(Exception):
                sheet.close()
    workbook.save(encoded)
    # lxml ignores an error in its last flush.
    with ZipFile(encoded) as archive:
        if not archive.read(sheet.path.lstrip("/")).endswith(b"</worksheet>"):
            raise OSError(f"{message}: the file was truncated.")
    stream.write(encoded.getbuffer())

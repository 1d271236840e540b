"""Read a sheet of an Excel workbook with openpyxl."""

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any
from warnings import catch_warnings
from zipfile import ZipFile

import numpy as np
from openpyxl import load_workbook
from openpyxl.utils import get_column_letter, range_boundaries

from rankfill.io.tables.cell_types import Row
from rankfill.io.tables.excel_xml import get_sheet_paths, parse_xml, write_workbook
from rankfill.io.tables.table import ReadOptions, Table
from rankfill.io.tables.table_detection import find_layout

type Sheet = Any  # A read-only worksheet. openpyxl has no type annotations.

# A limit on the memory that a highly compressed archive can require. The value is arbitrary.
_MAX_UNCOMPRESSED_GIGABYTES = 2
# Automatic selection skips a sheet in which fewer rows have a number. Empirical.
_MIN_NUMERIC_ROW_COUNT = 2


def read_workbook(path: Path, options: ReadOptions) -> Table:
    """Read ``options.sheet``, or else the first visible sheet with missing values in a numeric column."""
    # openpyxl warns about content that it would drop on saving, but it never saves this workbook.
    with ZipFile(path) as archive, catch_warnings(action="ignore"):
        _check_uncompressed_size(archive)
        with closing(load_workbook(path, read_only=True)) as workbook:
            if options.sheet is None:
                return _read_default_sheet(path, archive, workbook.worksheets, options)
            sheet_names = [sheet.title for sheet in workbook.worksheets]
            if options.sheet not in sheet_names:
                choices = ", ".join(map(repr, sheet_names))
                raise ValueError(f"The workbook has no sheet {options.sheet!r}. Choose from {choices}.")
            return _build_table(path, options.sheet, _read_rows(archive, workbook[options.sheet]), options)


def _check_uncompressed_size(archive: ZipFile) -> None:
    byte_count = sum(member.file_size for member in archive.infolist())
    if byte_count > _MAX_UNCOMPRESSED_GIGABYTES * 10**9:
        raise ValueError(f"The uncompressed workbook exceeds the limit of {_MAX_UNCOMPRESSED_GIGABYTES} GB.")


def _read_default_sheet(path: Path, archive: ZipFile, sheets: list[Sheet], options: ReadOptions) -> Table:
    """Return the first visible table with missing values, else the first visible table, else sheet 1."""
    complete_tables = []
    if len(sheets) > 1:
        for sheet in sheets:
            if sheet.sheet_state != "visible":
                continue
            rows = _read_rows(archive, sheet)
            if _count_numeric_rows(rows) < _MIN_NUMERIC_ROW_COUNT:
                continue
            table = _build_table(path, sheet.title, rows, options)
            if _has_incomplete_numeric_column(table):
                return table
            complete_tables.append(table)
    if complete_tables:
        return complete_tables[0]
    return _build_table(path, sheets[0].title, _read_rows(archive, sheets[0]), options)


def _count_numeric_rows(rows: list[Row]) -> int:
    return sum(any(type(cell) in (int, float) for cell in row) for row in rows)


def _has_incomplete_numeric_column(table: Table) -> bool:
    columns = table.parsed_columns.values()
    return any(column.missing_mask.any() and not np.isnan(column.values).all() for column in columns)


def _read_rows(archive: ZipFile, sheet: Sheet) -> list[Row]:
    """Return the rows of `sheet` for `find_layout`. Formulas and empty merged cells become None."""
    sheet.reset_dimensions()  # Some writers store an incorrect cell range.
    rows = [[_get_cell_value(cell) for cell in row] for row in sheet.rows]
    for row in rows:
        while row and row[-1] == "":
            row.pop()
    width = max(map(len, rows), default=0)
    for row in rows:
        if row:
            row.extend([""] * (width - len(row)))
    _mask_merged_cells(rows, archive.read(get_sheet_paths(archive)[sheet.title]))
    return rows


def _get_cell_value(cell: Any) -> Any:
    if cell.data_type == "f":
        return None
    return "" if cell.value is None else cell.value


def _mask_merged_cells(rows: list[Row], sheet_xml: bytes) -> None:
    """Set the empty cells of merged ranges to None. A read-only openpyxl sheet does not list the ranges."""
    if b"mergeCell" not in sheet_xml:
        return
    for merged_range in parse_xml(sheet_xml).iterfind("{*}mergeCells/{*}mergeCell"):
        min_column, min_row, max_column, max_row = range_boundaries(merged_range.get("ref"))
        columns = slice(min_column - 1, max_column)
        for row in rows[min_row - 1 : max_row]:
            row[columns] = [None if cell == "" else cell for cell in row[columns]]


def _build_table(path: Path, sheet_name: str, rows: list[Row], options: ReadOptions) -> Table:
    """Locate the table in the `rows` of one sheet."""

    def describe_row(row_index: int) -> str:
        return f"row {row_index + 1} of sheet {sheet_name!r}"

    layout = find_layout(rows, options, ".,", describe_row)

    def describe_cell(row: int, column: int) -> str:
        reference = f"{get_column_letter(column + 1)}{layout.row_indices[row] + 1}"
        location = f"cell {reference} of sheet {sheet_name!r}"
        name = layout.names[column]
        return f"{location}, column {name!r}" if name else location

    write_filled = partial(write_workbook, path, sheet_name, layout.row_indices)
    return Table(layout.names, layout.cells, layout.parsed_columns, describe_cell, write_filled, sheet_name)

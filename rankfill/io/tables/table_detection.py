"""Find the data rows of a text file or a sheet, between the header and any totals or footnotes."""

import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from kernels.runtime.array_types import Array
from rankfill.io.tables.cell_types import CellType, Row, classify_cells, is_blank_row
from rankfill.io.tables.decimal_marks import detect_decimal_marks
from rankfill.io.tables.header_detection import find_header
from rankfill.io.tables.number_parsing import ParsedColumn, parse_numeric_column
from rankfill.io.tables.table import ReadOptions

_TOTAL_ROW_PATTERN = re.compile(r"(?i)\s*(grand |sub)?(total|totals|sum|summe|gesamt|mean|average)\s*:?\s*")
# The label of a row of totals is in one of this many leading columns. Empirical.
_TOTAL_LABEL_COLUMN_COUNT = 2
# The number of rows from which the typical row length is taken. Empirical.
_ROW_LENGTH_SAMPLE_SIZE = 1000
# A limit on the memory of the padded cell array, which takes 1.6 GB at this size. The value is arbitrary.
_MAX_CELL_COUNT = 200_000_000
# The first column has row names if more than this fraction of the rows exceed the header. Empirical.
_MIN_ROW_NAME_FRACTION = 0.5


class Layout(NamedTuple):
    """The indices of the data rows in the file, and the name, cells and parse results of each column."""

    row_indices: Array
    names: list[str]
    cells: list[Array]
    parsed_columns: dict[int, ParsedColumn]
    decimal_marks: list[str]


def find_layout(
    rows: list[Row], options: ReadOptions, default_marks: str, describe_row: Callable[[int], str]
) -> Layout:
    """Locate and parse the table in `rows`, whose cells are as described in `cell_types`.

    `default_marks` has the conventional decimal marks of the file format, the most likely first.
    `describe_row` formats an index into `rows` for an error message.
    """
    if all(map(is_blank_row, rows)):
        raise ValueError("The table has no data.")
    na_strings = options.na_strings
    header_index, start = find_header(rows, na_strings)
    header = None if header_index is None else rows[header_index]
    row_indices = np.array(_find_data_rows(rows, header, start, na_strings), int)
    if not row_indices.size:
        raise ValueError("The table has no data rows below its header.")

    def describe_data_row(row: int) -> str:
        return describe_row(row_indices[row])

    names = [] if header is None else ["" if cell is None else str(cell).strip() for cell in header]
    grid = _build_cell_grid([rows[index] for index in row_indices.tolist()], min_width=len(names))
    names = _align_column_names(names, grid, describe_data_row)
    if options.decimal:
        decimal_marks = [options.decimal] * len(names)
    else:
        decimal_marks = detect_decimal_marks(grid, default_marks, describe_data_row)
    parsed_columns = {
        column: parse_numeric_column(grid[:, column], decimal_mark, na_strings)
        for column, decimal_mark in enumerate(decimal_marks)
    }
    return _drop_separator_rows(Layout(row_indices, names, list(grid.T), parsed_columns, decimal_marks))


def _find_data_rows(
    rows: list[Row], header: Row | None, start: int, na_strings: Collection[str]
) -> list[int]:
    """Return the row indices from `start` on, without comments, repeated headers and the footer."""
    if start >= len(rows):
        return []
    length_counts = Counter(map(len, rows[start : start + _ROW_LENGTH_SAMPLE_SIZE]))
    typical_length = length_counts.most_common(1)[0][0]
    stop = len(rows)
    while stop > start and _is_footer_row(rows[stop - 1], rows[stop - 2], typical_length, na_strings):
        stop -= 1
    return [
        index
        for index in range(start, stop)
        if rows[index] != header and not _is_comment_or_empty_line(rows[index], typical_length)
    ]


def _is_footer_row(row: Row, previous_row: Row, typical_length: int, na_strings: Collection[str]) -> bool:
    """Return whether the trailing `row` is blank, a row of totals, or a footnote."""
    if is_blank_row(row):
        return True
    labels = row[:_TOTAL_LABEL_COLUMN_COUNT]
    if any(isinstance(label, str) and _TOTAL_ROW_PATTERN.fullmatch(label) for label in labels):
        return True
    cell_types = classify_cells(row, na_strings)
    if CellType.NUMBER in cell_types or cell_types.count(CellType.TEXT) != 1:
        return False
    return (len(row) == 1 and typical_length > 1) or is_blank_row(previous_row)


def _is_comment_or_empty_line(row: Row, typical_length: int) -> bool:
    """In a table with one column, an empty line is a missing value instead."""
    if len(row) > 1 or typical_length <= 1:
        return False
    text = str(row[0]).strip() if row else ""
    return not text or text.startswith("#")


def _build_cell_grid(data_rows: list[Row], min_width: int) -> Array:
    """Return `data_rows` as a two-dimensional object array, padded with empty strings."""
    width = max(map(len, data_rows))
    if width * len(data_rows) > _MAX_CELL_COUNT:
        raise ValueError(
            f"The table has {len(data_rows):,} rows of up to {width:,} cells, which exceeds the limit of "
            f"{_MAX_CELL_COUNT:,} cells."
        )
    grid = np.empty((len(data_rows), max(width, min_width)), object)
    grid.fill("")
    for grid_row, row in zip(grid, data_rows, strict=True):
        grid_row[: len(row)] = row
    return grid


def _align_column_names(names: list[str], grid: Array, describe_row: Callable[[int], str]) -> list[str]:
    """Return one name for each column of `grid`, or raise ValueError if a row exceeds the header."""
    column_count = grid.shape[1]
    if not names:
        return [""] * column_count
    exceeds_header = (grid[:, len(names) :] != "").any(axis=1)
    if not exceeds_header.any():
        return names + [""] * (column_count - len(names))
    # R's `write.table` omits the header cell of the row names.
    has_row_names = (
        exceeds_header.mean() > _MIN_ROW_NAME_FRACTION
        and column_count == len(names) + 1
        and (grid[:, 0] != "").all()
    )
    if not has_row_names:
        location = describe_row(int(exceeds_header.argmax()))
        raise ValueError(f"The header has {len(names)} cells, but {location} has more cells.")
    return ["", *names]


def _drop_separator_rows(layout: Layout) -> Layout:
    """Remove the rows in which every cell is missing, if other rows have text labels."""
    columns = layout.parsed_columns.values()
    row_mask = ~np.all([column.missing_mask for column in columns], axis=0)
    if row_mask.all() or not any(column.text_mask.any() for column in columns):
        return layout
    return layout._replace(
        row_indices=layout.row_indices[row_mask],
        cells=[cells[row_mask] for cells in layout.cells],
        parsed_columns={
            index: column.select_rows(row_mask) for index, column in layout.parsed_columns.items()
        },
    )

"""Find the header row among titles, group headers and rows of units.

A row is classified by its cells in the columns that are numeric in later rows.
"""

import re
from collections import Counter
from collections.abc import Collection
from itertools import islice, zip_longest
from math import ceil
from typing import NamedTuple

import numpy as np

from rankfill.io.tables.cell_types import CellType, Row, classify_cells, is_blank_row
from rankfill.io.tables.number_parsing import parse_numeric_column

# All of these thresholds are empirical.
# The number of leading non-blank rows that are searched for the header.
_HEADER_SEARCH_ROW_COUNT = 60
# The maximum number of later rows that are sampled to find the numeric columns.
_BODY_SAMPLE_ROW_COUNT = 60
# A row is a title if a complete header is among this many following rows.
_TITLE_LOOKAHEAD_ROW_COUNT = 7
# A row of units without brackets has text in at least this many numeric columns.
_MIN_UNIT_CELL_COUNT = 2
# The maximum range of the steps of an arithmetic progression, relative to its smallest step.
_PROGRESSION_STEP_TOLERANCE = 0.2
# A shorter progression is a header only if it starts with 0 or a year.
_MIN_PROGRESSION_HEADER_LENGTH = 4

_ZERO_OR_YEAR_PATTERN = re.compile(r"0|(19|20)\d\d")


class _RowProfile(NamedTuple):
    """A non-blank row. The first three counts cover only the numeric columns."""

    row_index: int
    cells: Row
    number_count: int
    text_count: int
    missing_count: int
    nonempty_count: int
    has_text_in_any_column: bool


def find_header(rows: list[Row], na_strings: Collection[str]) -> tuple[int | None, int]:
    """Return the index of the header row, or None if there is none, and the index of the first data row."""
    nonblank_indices = (index for index, row in enumerate(rows) if not is_blank_row(row))
    leading_indices = list(islice(nonblank_indices, _HEADER_SEARCH_ROW_COUNT))
    numeric_columns = _find_numeric_columns(rows, leading_indices, na_strings)
    profiles = [_build_row_profile(rows, index, numeric_columns, na_strings) for index in leading_indices]
    profiles = _skip_titles(profiles, len(numeric_columns))

    first = profiles[0]
    is_data = first.text_count == 0 or (first.number_count > 0 and first.missing_count > 0)
    if not is_data:
        return _scan_header_block(profiles)
    if len(profiles) > 1 and _is_numeric_header(first.cells, profiles[1].cells, numeric_columns):
        return first.row_index, first.row_index + 1
    return None, first.row_index


def _find_numeric_columns(
    rows: list[Row], leading_indices: list[int], na_strings: Collection[str]
) -> list[int]:
    """Return the mostly numeric columns, from the second half of `leading_indices` and later rows."""
    midpoint = min(ceil(len(leading_indices) / 2), len(leading_indices) - 1)
    stride = 1 + len(rows) // _BODY_SAMPLE_ROW_COUNT
    sample_indices = [*leading_indices[midpoint:], *range(leading_indices[-1] + 1, len(rows), stride)]
    row_types = [classify_cells(rows[index], na_strings) for index in sample_indices]
    return [
        column
        for column, cell_types in enumerate(zip_longest(*row_types))
        if cell_types.count(CellType.NUMBER) >= max(cell_types.count(CellType.TEXT), 1)
    ]


def _build_row_profile(
    rows: list[Row], row_index: int, numeric_columns: list[int], na_strings: Collection[str]
) -> _RowProfile:
    cells = rows[row_index]
    cell_types = classify_cells(cells, na_strings)
    counts = Counter(cell_types[column] for column in numeric_columns if column < len(cells))
    return _RowProfile(
        row_index,
        cells,
        number_count=counts[CellType.NUMBER],
        text_count=counts[CellType.TEXT],
        missing_count=counts[CellType.MISSING],
        nonempty_count=sum(cell not in ("", None) for cell in cells),
        has_text_in_any_column=CellType.TEXT in cell_types,
    )


def _skip_titles(profiles: list[_RowProfile], numeric_column_count: int) -> list[_RowProfile]:
    """Return `profiles` from the first row that is not a title, or all of them if there is no such row."""
    for offset, profile in enumerate(profiles):
        following = profiles[offset + 1 : offset + 1 + _TITLE_LOOKAHEAD_ROW_COUNT]
        if not _is_title(profile, following, numeric_column_count):
            return profiles[offset:]
    return profiles


def _is_title(profile: _RowProfile, following: list[_RowProfile], numeric_column_count: int) -> bool:
    """Return whether a row has text, and either has few cells or precedes a more complete header."""
    if profile.number_count == numeric_column_count or not profile.has_text_in_any_column:
        return False
    has_few_cells = profile.text_count == 0 or profile.nonempty_count <= numeric_column_count // 2
    if profile.number_count == 0 and has_few_cells:
        return True
    precedes_complete_header = any(row.text_count == numeric_column_count for row in following)
    return numeric_column_count > 1 and precedes_complete_header and profile.text_count < numeric_column_count


def _scan_header_block(profiles: list[_RowProfile]) -> tuple[int, int]:
    """Return the indices of the header row and the first data row, where `profiles` starts with text.

    The header may follow a title or group headers, and precede a row of units.
    """
    header = profiles[0]
    previous = profiles[0]
    for profile in profiles[1:]:
        is_dimensionless_unit_row = previous is header and set(profile.cells) - {""} == {"-"}
        if is_dimensionless_unit_row:
            return header.row_index, profile.row_index + 1
        if profile.number_count > 0 or profile.text_count == 0:
            break
        follows_blank_row = profile.row_index > previous.row_index + 1
        if profile.nonempty_count > header.nonempty_count or follows_blank_row:
            header = profile
        elif not _is_unit_row(profile):
            break
        previous = profile
    return header.row_index, previous.row_index + 1


def _is_unit_row(profile: _RowProfile) -> bool:
    has_brackets = any(str(cell).startswith(("(", "[")) for cell in profile.cells)
    return has_brackets or profile.text_count >= _MIN_UNIT_CELL_COUNT


def _is_numeric_header(row: Row, next_row: Row, numeric_columns: list[int]) -> bool:
    """Return whether `row` has evenly spaced column names, such as years, wavelengths or indices."""
    if len(numeric_columns) < 2 or not _is_arithmetic_progression(row, numeric_columns):
        return False
    if _ZERO_OR_YEAR_PATTERN.fullmatch(str(row[numeric_columns[0]]).strip()):
        return True
    if len(numeric_columns) < _MIN_PROGRESSION_HEADER_LENGTH:
        return False
    return not _is_arithmetic_progression(next_row, numeric_columns)


def _is_arithmetic_progression(row: Row, numeric_columns: list[int]) -> bool:
    """Return whether the cells of `row` in `numeric_columns` increase in approximately equal steps."""
    cells = [row[column] if column < len(row) else "" for column in numeric_columns]
    parsed = parse_numeric_column(np.array(cells, object), decimal_mark=".", na_strings=())
    steps = np.diff(parsed.values)
    return bool(steps.min() > 0 and np.ptp(steps) <= _PROGRESSION_STEP_TOLERANCE * steps.min())

"""Classify the cells of a text file or a sheet.

A cell is a string, a number or a date. It is "" if it is empty, and None if it must not be modified.
"""

from collections.abc import Collection
from enum import StrEnum, auto
from typing import Any

from rankfill.io.tables.number_parsing import parse_number

type Row = list[Any]


class CellType(StrEnum):
    """The content of a cell. Dates and booleans count as text."""

    MISSING = auto()
    NUMBER = auto()
    TEXT = auto()


def classify_cells(row: Row, na_strings: Collection[str]) -> list[CellType]:
    """Return the type of each cell of `row`."""
    return [_classify_cell(cell, na_strings) for cell in row]


def is_blank_row(row: Row) -> bool:
    """Return whether every cell of `row` is empty or whitespace."""
    return all(isinstance(cell, str) and not cell.strip() for cell in row)


def _classify_cell(cell: Any, na_strings: Collection[str]) -> CellType:
    if type(cell) in (int, float):
        return CellType.NUMBER
    if cell is None:
        return CellType.MISSING
    if not isinstance(cell, str):
        return CellType.TEXT
    if cell.strip().lower() in na_strings:
        return CellType.MISSING
    return CellType.NUMBER if parse_number(cell) else CellType.TEXT

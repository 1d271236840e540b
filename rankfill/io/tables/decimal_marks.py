"""Detect whether each column uses a point or a comma as its decimal mark."""

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from kernels.runtime.array_types import Array
from rankfill.io.tables.number_parsing import parse_number

# The maximum number of cells of each column in the first pass. Empirical.
_DECIMAL_MARK_SAMPLE_SIZE = 300


def detect_decimal_marks(grid: Array, default_marks: str, describe_row: Callable[[int], str]) -> list[str]:
    """Return the decimal mark of each column of the two-dimensional object array `grid`.

    A column gets the majority mark of its unambiguous cells, or else that of the whole table, or else a
    point. `default_marks` has the conventional marks of the file format, the most likely first.
    """
    stride = 1 + len(grid) // _DECIMAL_MARK_SAMPLE_SIZE
    column_counts = [_count_decimal_marks(column[::stride]) for column in grid.T]
    if not any(column_counts):
        column_counts = [_infer_decimal_mark(column, default_marks, describe_row) for column in grid.T]
    total_counts = sum(column_counts, Counter[str]())
    table_mark = _get_majority_mark(total_counts, default=".")
    return [_get_majority_mark(counts, default=table_mark) for counts in column_counts]


def _get_majority_mark(counts: Counter[str], default: str) -> str:
    return max(counts, key=counts.__getitem__, default=default)


def _count_decimal_marks(cells: Iterable[Any]) -> Counter[str]:
    """Count, for each decimal mark, the cells that are valid under only that mark."""
    counts = Counter[str]()
    for cell in cells:
        number = parse_number(cell) if isinstance(cell, str) else None
        if number is not None and len(number.values) == 1:
            counts.update(number.values.keys())
    return counts


def _infer_decimal_mark(
    column: Array, default_marks: str, describe_row: Callable[[int], str]
) -> Counter[str]:
    """Count the marks in all cells of `column`. If each is ambiguous, like "1,234", apply `default_marks`.

    Raise ValueError if an unconventional mark occurs together with integers such as "950", since it may then
    be a thousands separator.
    """
    strings = {row: cell for row, cell in enumerate(column.tolist()) if isinstance(cell, str)}
    rows_with_mark = [
        row for row, cell in strings.items() if ("," in cell or "." in cell) and parse_number(cell)
    ]
    if not rows_with_mark:
        return Counter()
    counts = _count_decimal_marks(column[rows_with_mark])
    if counts:
        return counts

    first_row = rows_with_mark[0]
    decimal_mark = "," if "," in strings[first_row] and default_marks != "." else "."
    if decimal_mark != default_marks[0] and any(map(_is_nonzero_integer, strings.values())):
        raise ValueError(
            f"Ambiguous value {strings[first_row]!r} at {describe_row(first_row)}: it may have a decimal "
            "mark or a thousands separator. Pass --decimal."
        )
    return Counter({decimal_mark: 1})


def _is_nonzero_integer(cell: str) -> bool:
    return cell.strip().lstrip("-").isdecimal() and int(cell) != 0

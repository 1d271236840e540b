"""The interface of the table readers: their options, and the table that they return."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO, NamedTuple

import numpy as np

from kernels.data.exact_values import EXACT_INTEGER_LIMIT
from kernels.runtime.array_types import Array
from rankfill.io.tables.exact_numbers import parse_exact_number
from rankfill.io.tables.number_parsing import NA_VALUES, ParsedColumn, parse_number

# The number of column names that an error message lists.
_MAX_LISTED_NAME_COUNT = 12


class ColumnEstimates(NamedTuple):
    """The indices of the data `rows` that are missing in one column, and their estimated `values`."""

    rows: Array
    values: Array


# The keys are column indices.
type FilledValues = dict[int, ColumnEstimates]


class ReadOptions(NamedTuple):
    """The flags of ``rankfill fill`` that control how a file is read."""

    na: Sequence[str] = ()
    keep: Sequence[str] = ()
    sheet: str | None = None
    time: str | bool | None = None
    decimal: str | None = None

    @property
    def na_strings(self) -> frozenset[str]:
        """The strings that denote a missing value, in lower case."""
        return NA_VALUES | {text.strip().lower() for text in self.na}

    def find_sentinels(self, cells: Array, values: Array) -> Array:
        """Return the mask of the `cells` that equal a number in `na`. `values` is `cells` as floats."""
        approximations = []
        sentinels = []
        for text in self.na:
            if number := parse_number(text):
                approximation = number.values["." if "." in number.values else ","]
                approximations.append(approximation)
                sentinels.append(parse_exact_number(text, approximation))
        sentinel_mask = np.isin(values, np.array(approximations, values.dtype))
        # Distinct integers above 2**53 can round to the same float64, so those are compared exactly.
        for index in map(tuple, np.argwhere(sentinel_mask & (np.abs(values) >= EXACT_INTEGER_LIMIT))):
            exact_number = parse_exact_number(cells.item(index), values.item(index))
            sentinel_mask[index] = isinstance(exact_number, float) or exact_number in sentinels
        return sentinel_mask


@dataclass
class Table:
    """The data rows of a table file.

    Attributes
    ----------
    names : list of str
        The name of each column, or "" if it has none.
    cells : list of ndarray
        The cells of each column, as stored in the file.
    parsed_columns : dict of int to ParsedColumn
        The values of each column that may contain numbers.
    describe_cell : callable
        ``describe_cell(row, column)`` formats the location of a cell for an error message.
    write_filled : callable
        ``write_filled(stream, filled_values)`` writes a copy of the file with the missing values replaced.
    sheet_name : str
        The name of the sheet, if the file is a workbook.
    id_columns : set of int
        The columns that the file's metadata declares as its index.
    """

    names: list[str]
    cells: list[Array]
    parsed_columns: dict[int, ParsedColumn]
    describe_cell: Callable[[int, int], str]
    write_filled: Callable[[BinaryIO, FilledValues], None]
    sheet_name: str = ""
    id_columns: set[int] = field(default_factory=set)

    def find_column(self, name: str) -> int:
        """Return the index of a column by its exact name, its case-insensitive name or its 1-based number."""
        target = name.strip()
        names = [column_name.strip() for column_name in self.names]
        matches = [index for index, candidate in enumerate(names) if candidate == target]
        if not matches:
            matches = [
                index for index, candidate in enumerate(names) if candidate.casefold() == target.casefold()
            ]
        if len(matches) == 1:
            return matches[0]
        if matches:
            raise ValueError(f"{len(matches)} columns are named {name!r}. Pass a 1-based column number.")
        if name.isdecimal() and 1 <= int(name) <= len(names):
            return int(name) - 1
        listed_names = ", ".join(map(repr, self.names[:_MAX_LISTED_NAME_COUNT]))
        raise ValueError(f"The table has no column {name!r}. Its first columns are {listed_names}.")

    def get_column_label(self, column: int) -> str:
        """Return the name of `column` on one line, or its 1-based number if it has no name."""
        return " ".join(self.names[column].split()) or f"column {column + 1}"

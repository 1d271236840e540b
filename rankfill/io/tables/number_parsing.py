"""Parse formatted numbers: digit grouping, either decimal mark, currency symbols and percent signs."""

import re
from collections import Counter
from collections.abc import Collection
from functools import cache
from typing import NamedTuple
from unicodedata import normalize

import numpy as np
import pyarrow as pa
from pyarrow import compute

from kernels.runtime.array_types import Array

# The strings that denote a missing value, in lower case.
NA_VALUES = frozenset(
    ["", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "null", "none", r"\n", "?", ".", "-", "--", "–", "—"]
)
# The subset, with exact case, that the vectorized parser recognizes.
_COMMON_NA_VALUES = ["", "NA", "NaN", "nan"]

_NUMBER_PATTERN = re.compile(
    r"""
    (?P<open>[-+(]?)
    (?P<prefix>[$€£¥₹][ ]?)?
    (?P<sign>[-+]?)
    (?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)
    (?P<exponent>[eE][-+]?\d+)?
    (?P<suffix>[ ]?[$€£¥₹%])?
    (?P<close>[-)]?)
    """,
    re.VERBOSE,
)
# The valid digit strings for each decimal mark. Inner groups have 3 digits, or 2 in the Indian system.
_DIGIT_GROUP_PATTERNS = {
    ".": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:[,' ]\d{2,3})*[,' ]\d{3})(?:[.]\d*)?"),
    ",": re.compile(r"(?:\d*|[1-9]\d{0,2}(?:[.' ]\d{2,3})*[.' ]\d{3})(?:[,]\d*)?"),
}
_GROUP_SEPARATOR_PATTERNS = {".": re.compile(r"[^\d.]"), ",": re.compile(r"[^\d,]")}
# NFKC normalization does not convert the minus sign and the typographic apostrophe.
_ASCII_TRANSLATION = str.maketrans("−’", "-'")


class Affixes(NamedTuple):
    """The currency symbol or percent sign before and after a number, with its spacing."""

    prefix: str = ""
    suffix: str = ""

    @property
    def symbol(self) -> str:
        return (self.prefix + self.suffix).strip()


class ParsedNumber(NamedTuple):
    """The interpretations of one cell.

    `values` maps each decimal mark under which the cell is valid to its value. `literals` has the same
    values in Python syntax, before they are rounded to float64.
    """

    values: dict[str, float]
    affixes: Affixes
    literals: dict[str, str]


class ParsedColumn(NamedTuple):
    """The float64 `values` of a column, which are NaN under `missing_mask` and under `text_mask`."""

    values: Array
    missing_mask: Array
    text_mask: Array
    affixes: Affixes = Affixes()

    def select_rows(self, row_mask: Array) -> ParsedColumn:
        """Return the column with only the rows under `row_mask`."""
        return ParsedColumn(
            self.values[row_mask], self.missing_mask[row_mask], self.text_mask[row_mask], self.affixes
        )


@cache
def _get_affixes(prefix: str | None, suffix: str | None) -> Affixes:
    """Return a shared instance. There are few distinct ones, and allocating one for each cell is slow."""
    return Affixes(prefix or "", suffix or "")


def parse_number(cell: str) -> ParsedNumber | None:
    """Parse `cell`, or return None if it is not a number. Parentheses denote a negative number."""
    if not cell.isascii():
        cell = normalize("NFKC", cell).translate(_ASCII_TRANSLATION)
    match = _NUMBER_PATTERN.fullmatch(cell.strip())
    if match is None:
        return None
    is_parenthesized = match["open"] == "("
    if is_parenthesized != (match["close"] == ")"):
        return None
    is_negative = is_parenthesized or "-" in match.group("open", "sign", "close")

    digits = match["digits"]
    literals = {}
    values = {}
    for decimal_mark, pattern in _DIGIT_GROUP_PATTERNS.items():
        if pattern.fullmatch(digits):
            ungrouped_digits = _GROUP_SEPARATOR_PATTERNS[decimal_mark].sub("", digits)
            magnitude = ungrouped_digits.replace(",", ".") + (match["exponent"] or "")
            literals[decimal_mark] = f"-{magnitude}" if is_negative else magnitude
            values[decimal_mark] = float(literals[decimal_mark])
    if not values:
        return None
    return ParsedNumber(values, _get_affixes(match["prefix"], match["suffix"]), literals)


def parse_numeric_column(cells: Array, decimal_mark: str, na_strings: Collection[str]) -> ParsedColumn:
    """Parse an object array of strings, numbers and other objects.

    `decimal_mark` applies to the cells that are valid under both marks. A None cell is neither missing
    nor text.
    """
    plain_column = _parse_plain_column(cells, decimal_mark)
    if plain_column is not None:
        return plain_column

    values = np.full(cells.size, np.nan)
    missing_mask = cells == ""
    text_mask = np.zeros(cells.size, bool)
    affixes_by_row = {}
    for row, cell in enumerate(cells.tolist()):
        if type(cell) in (int, float):
            values[row] = cell
        elif not isinstance(cell, str):
            text_mask[row] = cell is not None
        elif cell.strip().lower() in na_strings:
            missing_mask[row] = True
        elif number := parse_number(cell):
            valid_mark = decimal_mark if decimal_mark in number.values else next(iter(number.values))
            values[row] = number.values[valid_mark]
            affixes_by_row[row] = number.affixes
        else:
            text_mask[row] = True
    if not affixes_by_row:
        return ParsedColumn(values, missing_mask, text_mask)

    affix_counts = Counter(affixes_by_row.values())
    column_affixes = affix_counts.most_common(1)[0][0]
    conflicting_affixes = {affixes for affixes in affix_counts if _is_other_unit(affixes, column_affixes)}
    for row, affixes in affixes_by_row.items():
        if affixes in conflicting_affixes:
            values[row] = np.nan
            text_mask[row] = True
    return ParsedColumn(values, missing_mask, text_mask, column_affixes)


def _is_other_unit(cell_affixes: Affixes, column_affixes: Affixes) -> bool:
    """Return whether a cell has another unit than its column. It may omit a currency, but not a percent."""
    if cell_affixes.symbol == column_affixes.symbol:
        return False
    return bool(cell_affixes.symbol) or "%" in column_affixes.suffix


def _parse_plain_column(cells: Array, decimal_mark: str) -> ParsedColumn | None:
    """Parse with Arrow, or return None unless all cells are unformatted numbers or `_COMMON_NA_VALUES`."""
    try:
        strings = pa.array(cells, pa.large_string())
        if strings.null_count:
            return None
        missing_mask = compute.is_in(strings, pa.array(_COMMON_NA_VALUES, strings.type))
        literals = compute.if_else(missing_mask, None, strings)
        remainder_lengths = compute.binary_length(
            compute.ascii_ltrim(literals, f"0123456789-+eE{decimal_mark}")
        )
        if compute.max(remainder_lengths).as_py():
            return None
        if decimal_mark != ".":
            literals = compute.replace_substring(literals, decimal_mark, ".")
        values = literals.cast(pa.float64()).to_numpy(zero_copy_only=False, writable=True)
    except TypeError, ValueError:
        return None
    return ParsedColumn(values, np.array(missing_mask), np.zeros(cells.size, bool))

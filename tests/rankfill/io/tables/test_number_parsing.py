"""Formatted numbers in cells."""

import numpy as np
import pytest

from rankfill.io.tables.number_parsing import parse_number, parse_numeric_column


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("1,234", {".": 1234, ",": 1.234}),
        ("1.234,5", {",": 1234.5}),
        ("($1,200.50)", {".": -1200.5}),
        ("1\u202f234,5 €", {",": 1234.5}),
        ("0,125", {",": 0.125}),
        ("１２-", {".": -12, ",": -12}),
    ],
)
def test_number_has_a_value_for_each_valid_decimal_mark(cell, expected):
    assert parse_number(cell).values == expected


@pytest.mark.parametrize("cell", ["1.2.3", "12 kg", "(12"])
def test_invalid_number_returns_none(cell):
    assert parse_number(cell) is None


@pytest.mark.parametrize(
    ("cells", "is_text"),
    [
        (["$1", "$2", "3"], False),
        (["$1", "$2", "€3"], True),
        (["1%", "2%", "3"], True),
        (["1", "2", "3%"], True),
    ],
)
def test_cell_with_another_unit_is_text(cells, is_text):
    column = parse_numeric_column(np.array(cells, object), ".", na_strings=())
    assert column.text_mask.tolist() == [False, False, is_text]

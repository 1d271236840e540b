"""Dates in which the order of day and month is ambiguous."""

import numpy as np
import pytest

from rankfill.io.tables.date_parsing import parse_date_column


def test_format_with_regular_steps_is_selected():
    cells = np.array(["01/02/2024", "02/02/2024", "03/02/2024"], object)
    assert parse_date_column(cells, "date").month.tolist() == [2, 2, 2]


def test_irregular_ambiguous_dates_raise():
    cells = np.array(["01/05/2024", "07/02/2024", "03/03/2024", "02/09/2024"], object)
    with pytest.raises(ValueError, match="day or month first"):
        parse_date_column(cells, "date")

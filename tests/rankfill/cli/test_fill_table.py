"""Options and summary of ``rankfill fill`` on a table."""

import datetime
import re

import pandas as pd
import pytest

from tests.file_support import (
    COMPLETE_CSV,
    INCOMPLETE_CSV,
    fill_content,
)


def test_summary_lists_model_and_column_errors(capsys):
    fill_content(INCOMPLETE_CSV)
    summary = capsys.readouterr().out
    assert re.search(r"Filled 3 cells. Chose .*\n.*mean filling.*\n.*\na +1 +\S+\nb +1", summary)
    assert summary.endswith("Unchanged columns: id, site.\n")


def test_complete_table_is_copied(capsys):
    assert fill_content(COMPLETE_CSV).read_text() == COMPLETE_CSV
    assert "no missing values" in capsys.readouterr().out


def test_flags_mark_filled_cells():
    fill_content(INCOMPLETE_CSV, "--flags", "flags.csv")
    assert pd.read_csv("flags.csv").equals(pd.read_csv("in.csv").isna().astype(int))


def test_na_markers_are_filled():
    content = INCOMPLETE_CSV.replace("4,,", "4,-999.0,").replace("0,,3003", "0,n/a,3003")
    assert fill_content(content, "--na", "-999").read_text() == COMPLETE_CSV


def test_kept_column_is_not_filled():
    expected = COMPLETE_CSV.replace(",-19\n", ",\n")
    assert fill_content(INCOMPLETE_CSV, "--keep", "c").read_text() == expected


def test_bounds_clip_estimates():
    expected = COMPLETE_CSV.replace(",-19\n", ",-5\n")
    assert fill_content(INCOMPLETE_CSV, "--bounds", "-5", "none").read_text() == expected


def test_column_bounds_clip_only_their_column():
    expected = COMPLETE_CSV.replace("2002", "99")
    assert fill_content(INCOMPLETE_CSV, "--bounds-of", "b", "0", "99").read_text() == expected


def test_zero_padded_identifier_is_not_filled():
    content = INCOMPLETE_CSV.replace("id", "tag").replace("009", "")
    expected = COMPLETE_CSV.replace("id", "tag").replace("009", "")
    assert fill_content(content).read_text() == expected


@pytest.mark.parametrize(
    ("date_format", "options"),
    [("%Y-%m-%d", []), ("%d/%m/%Y", []), ("%Y%m%d", []), ("%d", ["--time", "when"])],
)
def test_consecutive_missing_values_are_interpolated_in_time(date_format, options, capsys):
    dates = [datetime.date(2024, 1, day) for day in range(1, 30) if day != 12]
    expected = "when,level\n" + "".join(f"{date:{date_format}},{2.5 * date.day:g}\n" for date in dates)
    content = expected.replace(",32.5", ",").replace(",35\n", ",\n")
    assert fill_content(content, *options).read_text() == expected
    assert "Time: when." in capsys.readouterr().out

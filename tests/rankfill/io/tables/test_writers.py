"""Text stays text when a table is converted to another format."""

import openpyxl
import pandas as pd

from tests.file_support import INCOMPLETE_CSV, fill_content, fill_path

CSV_WITH_FORMULA_TEXT = INCOMPLETE_CSV.replace("site 0", "=1+1")


def test_workbook_stores_formula_text_as_string():
    sheet = openpyxl.load_workbook(fill_content(CSV_WITH_FORMULA_TEXT, output_name="out.xlsx")).active
    assert [(cell.value, cell.data_type) for cell in sheet[2][:3]] == [("005", "s"), ("=1+1", "s"), (3, "n")]


def test_csv_escapes_formula_text():
    fill_content(CSV_WITH_FORMULA_TEXT, output_name="in.xlsx")
    lines = fill_path("in.xlsx", output_name="out.csv").read_text().splitlines()
    assert lines[1] == "005,'=1+1,3.0,1501.5,-6"


def test_parquet_keeps_leading_zeros():
    frame = pd.read_parquet(fill_content(INCOMPLETE_CSV, output_name="out.parquet"))
    assert frame.loc[2].tolist() == ["007", "site 2", 4, 2002, -8]

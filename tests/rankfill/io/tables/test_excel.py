"""A filled workbook keeps all of its other content."""

from zipfile import ZipFile

import openpyxl
import pytest

from tests.file_support import HEADER, ROWS, fill_path


@pytest.fixture(autouse=True)
def input_workbook(working_directory):
    """Write a sheet of notes, a sheet with formulas and the missing cells D4 and E12, and a custom member."""
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "Notes"
    sheet = workbook.create_sheet("Data")
    for row_number, (identifier, _, *cells) in enumerate([HEADER, *ROWS], start=1):
        if row_number > 1:
            cells = list(map(float, cells))
        sheet.append([identifier, "=no formula", *cells, f"=C{row_number}*2"])
        sheet.cell(row_number, 2).data_type = "s"
        sheet.cell(row_number, 4).number_format = "0.000"
    sheet["D4"] = None
    sheet["D4"].number_format = "General"
    sheet["E12"] = "n/a"
    workbook.save("in.xlsx")
    with ZipFile("in.xlsx", "a") as archive:
        archive.writestr("customXml/item1.xml", "<kept/>")


def test_missing_cells_are_filled_in_the_format_of_their_column():
    sheet = openpyxl.load_workbook(fill_path("in.xlsx"))["Data"]
    assert sheet["D4"].value == 2002
    assert sheet["D4"].number_format == "0.000"
    assert sheet["E12"].value == -19


def test_text_formulas_and_other_sheets_are_unchanged():
    workbook = openpyxl.load_workbook(fill_path("in.xlsx"))
    assert workbook["Data"]["A4"].value == "007"
    assert workbook["Data"]["B4"].data_type == "s"
    assert workbook["Data"]["F4"].value == "=C4*2"
    assert workbook["Sheet"]["A1"].value == "Notes"


def test_unknown_archive_member_is_copied():
    with ZipFile(fill_path("in.xlsx")) as archive:
        assert archive.read("customXml/item1.xml") == b"<kept/>"


def test_unknown_sheet_error_lists_sheet_names():
    with pytest.raises(SystemExit, match=r"no sheet 'z'\. Choose from 'Sheet', 'Data'"):
        fill_path("in.xlsx", "--sheet", "z")


def test_conversion_that_would_lose_formulas_is_rejected():
    with pytest.raises(SystemExit, match="has formulas"):
        fill_path("in.xlsx", output_name="out.csv")

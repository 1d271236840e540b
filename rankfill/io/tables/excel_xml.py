"""Write filled values into the XML of a workbook, and copy the other members of its archive.

Saving with openpyxl would drop the content that it does not support. Row and column numbers are 1-based.
"""

import posixpath
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from string import digits
from typing import Any, BinaryIO
from zipfile import ZIP_DEFLATED, ZipFile

from lxml import etree
from openpyxl.utils import column_index_from_string, get_column_letter

from kernels.runtime.array_types import Array
from rankfill.io.tables.table import FilledValues

type Element = Any  # An lxml element. lxml has no type annotations.

_WORKBOOK_PATH = "xl/workbook.xml"
_RELATIONSHIPS_PATH = "xl/_rels/workbook.xml.rels"
# The workbook schema fixes the order of its elements: <calcPr> follows the last of these.
_TAGS_BEFORE_CALC_PR = ("sheets", "functionGroups", "externalReferences", "definedNames")
_DEFAULT_STYLE = "0"


def parse_xml(source: bytes) -> Element:
    """Return the root element of `source`, without expanding entities."""
    return etree.fromstring(source, etree.XMLParser(resolve_entities=False))


def get_sheet_paths(archive: ZipFile) -> dict[str, str]:
    """Map the name of each sheet to its path in `archive`."""
    relationships = parse_xml(archive.read(_RELATIONSHIPS_PATH))
    targets = {relationship.get("Id"): relationship.get("Target") for relationship in relationships}
    sheet_paths = {}
    for sheet in parse_xml(archive.read(_WORKBOOK_PATH)).iterfind("{*}sheets/{*}sheet"):
        target = targets[sheet.xpath("string(@*[local-name()='id'])")]
        sheet_paths[sheet.get("name")] = posixpath.join("/xl", target).removeprefix("/")
    return sheet_paths


def write_workbook(
    path: Path, sheet_name: str, row_indices: Array, stream: BinaryIO, filled_values: FilledValues
) -> None:
    """Copy the workbook at `path` to `stream`. `row_indices` are the 0-based data rows of `sheet_name`."""
    with ZipFile(path) as source, ZipFile(stream, "w", ZIP_DEFLATED) as output:
        sheet_paths = get_sheet_paths(source)
        modified_paths = {_WORKBOOK_PATH, *sheet_paths.values()} if filled_values else set()
        for member_path in source.namelist():
            if member_path not in modified_paths:
                output.writestr(member_path, source.read(member_path))
                continue
            root = parse_xml(source.read(member_path))
            if member_path == _WORKBOOK_PATH:
                _request_recalculation(root)
            else:
                _remove_cached_formula_results(root)
            if member_path == sheet_paths[sheet_name]:
                _fill_cells(root.find("{*}sheetData"), row_indices, filled_values)
            content = etree.tostring(root, xml_declaration=True, encoding="UTF-8", standalone=True)
            output.writestr(member_path, content)


def _append_child(parent: Element, local_name: str) -> Element:
    """Append an element in the namespace of `parent`, and return it."""
    namespace_prefix = parent.tag[: parent.tag.find("}") + 1]
    return etree.SubElement(parent, namespace_prefix + local_name)


def _request_recalculation(workbook: Element) -> None:
    """Make a spreadsheet application evaluate all formulas when it opens the file."""
    properties = workbook.find("{*}calcPr")
    if properties is None:
        preceding = [child for child in workbook if etree.QName(child).localname in _TAGS_BEFORE_CALC_PR]
        properties = _append_child(workbook, "calcPr")
        preceding[-1].addnext(properties)
    properties.set("fullCalcOnLoad", "1")


def _remove_cached_formula_results(sheet: Element) -> None:
    """Remove the stored value of each formula, which may depend on a filled cell."""
    for result in sheet.findall("{*}sheetData/{*}row/{*}c/{*}f/../{*}v"):
        result.getparent().remove(result)


def _index_children(parent: Element, parse_reference: Callable[[str], int]) -> dict[int, Element]:
    """Map row or column numbers to the children of `parent`. A child with no reference is the next one."""
    children = {}
    number = 0
    for child in parent:
        reference = child.get("r")
        number = parse_reference(reference) if reference else number + 1
        children[number] = child
    return children


def _parse_column_number(cell_reference: str) -> int:
    return column_index_from_string(cell_reference.rstrip(digits))


def _group_values_by_row(row_indices: Array, filled_values: FilledValues) -> dict[int, dict[int, float]]:
    """Return ``{row number: {column number: value}}``."""
    values_by_row: dict[int, dict[int, float]] = defaultdict(dict)
    for column, (rows, values) in filled_values.items():
        for row_index, value in zip(row_indices[rows].tolist(), values.tolist(), strict=True):
            values_by_row[row_index + 1][column + 1] = value
    return values_by_row


def _fill_cells(sheet_data: Element, row_indices: Array, filled_values: FilledValues) -> None:
    """Write `filled_values` into a <sheetData> element.

    A cell with the default style gets that of the nearest number above it, or else of the last one below.
    """
    values_by_row = _group_values_by_row(row_indices, filled_values)
    rows = _index_children(sheet_data, int)
    column_styles: dict[int, str] = {}
    unstyled_cells = []
    for row_number in (row_indices + 1).tolist():
        if row_number not in rows:
            rows[row_number] = _append_child(sheet_data, "row")
        cells = _index_children(rows[row_number], _parse_column_number)
        for column_number, cell in cells.items():
            if len(cell) > 0 and cell.get("t", "n") == "n":
                column_styles[column_number] = cell.get("s", _DEFAULT_STYLE)

        row_values = values_by_row.get(row_number, {})
        _insert_absent_cells(rows[row_number], row_number, cells, row_values.keys() - cells.keys())
        for column_number, value in row_values.items():
            cell = cells[column_number]
            _set_number(cell, value)
            if cell.get("s", _DEFAULT_STYLE) != _DEFAULT_STYLE:
                continue
            if column_number in column_styles:
                cell.set("s", column_styles[column_number])
            else:
                unstyled_cells.append((column_number, cell))

    for column_number, cell in unstyled_cells:
        cell.set("s", column_styles.get(column_number, _DEFAULT_STYLE))
    for row_number, row in rows.items():
        row.set("r", str(row_number))
    sheet_data[:] = [rows[row_number] for row_number in sorted(rows)]


def _insert_absent_cells(
    row: Element, row_number: int, cells: dict[int, Element], column_numbers: set[int]
) -> None:
    """Create the cells at `column_numbers` in `row` and in `cells`, and keep `row` sorted by column."""
    if not column_numbers:
        return
    for column_number in column_numbers:
        cells[column_number] = _append_child(row, "c")
    row.attrib.pop("spans", None)  # This optional hint of the column range may now be too narrow.
    row[:] = [cells[column_number] for column_number in sorted(cells)]
    for column_number, cell in cells.items():
        cell.set("r", f"{get_column_letter(column_number)}{row_number}")


def _set_number(cell: Element, value: float) -> None:
    """Replace the content of `cell`. A cell without a type attribute is numeric."""
    cell[:] = []
    cell.attrib.pop("t", None)
    _append_child(cell, "v").text = repr(value)

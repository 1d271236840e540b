"""Read and rewrite CSV and TSV files. Only the missing fields are replaced; every other byte is kept."""

import csv
import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import partial
from io import StringIO
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kernels.runtime.array_types import Array
from rankfill.io.tables.cell_types import Row
from rankfill.io.tables.number_parsing import Affixes
from rankfill.io.tables.table import FilledValues, ReadOptions, Table
from rankfill.io.tables.table_detection import Layout, find_layout

# The conventional decimal mark for each delimiter. Other delimiters are used with both marks.
_DEFAULT_DECIMAL_MARKS = {",": ".", ";": ","}
# In order of precedence, for equal scores.
_CANDIDATE_DELIMITERS = "\t;|,"
# The number of lines from which the delimiter is detected. Empirical.
_DELIMITER_SAMPLE_LINE_COUNT = 200
# Subtracted from the score of the comma, which may also be a decimal mark. Empirical.
_COMMA_SCORE_PENALTY = 0.3
# A file is binary if this many leading characters contain more NULs than the limit. Both are empirical.
_BINARY_SAMPLE_LENGTH = 4096
_MAX_NUL_COUNT = 4
# The largest C long on every platform. The default limit of the csv module is 128 KiB.
_MAX_FIELD_LENGTH = 2**31 - 1

# Excel's declaration of the delimiter in the first line.
_DELIMITER_DECLARATION_PATTERN = re.compile(r'"?sep=(.)"?\s*')
_DECIMAL_COMMA_LINE_PATTERN = re.compile(r"\s*(-?\d+(,\d+)?)?\s*")


@dataclass(frozen=True)
class _DelimitedFile:
    """The decoded lines of a file, with their terminators.

    A quoted field can contain line breaks, so record ``i`` is ``lines[line_offsets[i]:line_offsets[i + 1]]``.
    """

    lines: list[str]
    line_offsets: list[int]
    delimiter: str
    encoding: str

    def describe_record(self, record_index: int) -> str:
        return f"line {self.line_offsets[record_index] + 1}"


def read_delimited(path: Path, options: ReadOptions) -> Table:
    """Read a text table, and detect its encoding and its delimiter."""
    lines, encoding = _read_lines(path)
    csv.field_size_limit(_MAX_FIELD_LENGTH)
    delimiter = _detect_delimiter(lines, path.suffix.lower())
    records, line_offsets = _parse_records(lines, delimiter)
    file = _DelimitedFile(lines, line_offsets, delimiter, encoding)
    layout = find_layout(records, options, _DEFAULT_DECIMAL_MARKS.get(delimiter, ".,"), file.describe_record)

    def describe_cell(row: int, column: int) -> str:
        name_or_number = layout.names[column] or column + 1
        return f"{file.describe_record(layout.row_indices[row])}, column {name_or_number!r}"

    write_filled = partial(_write_delimited, file, layout)
    return Table(layout.names, layout.cells, layout.parsed_columns, describe_cell, write_filled)


def _read_lines(path: Path) -> tuple[list[str], str]:
    """Return the lines of a text file, and its encoding."""
    content = path.read_bytes()
    encoding = json.detect_encoding(content)
    # With this error handler, the bytes of any single-byte encoding are written back unchanged.
    text = content.decode(encoding, "surrogateescape")
    if not text.strip():
        raise ValueError("The file is empty.")
    if text[:_BINARY_SAMPLE_LENGTH].count("\0") > _MAX_NUL_COUNT:
        raise ValueError("The file is not a text file: it contains NUL characters.")
    return list(StringIO(text, newline="")), encoding


def _detect_delimiter(lines: list[str], suffix: str) -> str:
    """Return the declared delimiter, or else the one that gives the most consistent field counts."""
    if declaration := _DELIMITER_DECLARATION_PATTERN.fullmatch(lines[0]):
        return declaration[1]
    sample = lines[:_DELIMITER_SAMPLE_LINE_COUNT]
    scores = {delimiter: _score_delimiter(sample, delimiter) for delimiter in _CANDIDATE_DELIMITERS}
    penalized_scores = scores | {",": scores[","] - _COMMA_SCORE_PENALTY}
    delimiter = max(penalized_scores, key=penalized_scores.__getitem__)
    if delimiter == "," and _is_single_decimal_comma_column(sample):
        return ";"
    if scores[delimiter] > 0:
        return delimiter
    return "\t" if suffix == ".tsv" else ","


def _score_delimiter(lines: list[str], delimiter: str) -> float:
    """Return the fraction of records with several fields, and at most one more than the typical number."""
    length_counts = Counter(len(record) for record in csv.reader(lines, delimiter=delimiter) if record)
    split_counts = {length: count for length, count in length_counts.items() if length > 1}
    if not split_counts:
        return 0.0
    typical_length = max(split_counts, key=split_counts.__getitem__)
    consistent_count = sum(count for length, count in split_counts.items() if length <= typical_length + 1)
    return consistent_count / length_counts.total()


def _is_single_decimal_comma_column(lines: list[str]) -> bool:
    return "," not in lines[0] and all(map(_DECIMAL_COMMA_LINE_PATTERN.fullmatch, lines[1:]))


def _parse_records(lines: list[str], delimiter: str) -> tuple[list[Row], list[int]]:
    """Return the fields of each record, and the `line_offsets` of `_DelimitedFile`."""
    records: list[Row] = []
    line_offsets = [0]
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for record in reader:
            records.append(record)
            line_offsets.append(reader.line_num)
    except csv.Error as error:
        raise ValueError(f"Unexpected or unclosed quote at line {line_offsets[-1] + 1} ({error}).") from None
    if lines[0].lstrip('"').startswith("sep="):
        records[0] = []
    return records, line_offsets


def _write_delimited(
    file: _DelimitedFile, layout: Layout, stream: BinaryIO, filled_values: FilledValues
) -> None:
    """Write a copy of `file` to `stream`, with `filled_values` in the missing fields."""
    shape = (layout.row_indices.size, len(layout.names))
    new_fields = np.empty(shape, object)
    filled_mask = np.zeros(shape, bool)
    for column, (rows, values) in filled_values.items():
        affixes = layout.parsed_columns[column].affixes
        new_fields[rows, column] = _format_fields(
            values, affixes, layout.decimal_marks[column], file.delimiter
        )
        filled_mask[rows, column] = True

    field_pattern = re.compile(rf' *"(?:[^"]|"")*"|[^{re.escape(file.delimiter)}]*')
    output_lines = file.lines.copy()
    for row in np.flatnonzero(filled_mask.any(axis=1)).tolist():
        record_index = int(layout.row_indices[row])
        start = file.line_offsets[record_index]
        stop = file.line_offsets[record_index + 1]
        record = "".join(file.lines[start:stop])
        body = record.rstrip("\r\n")
        terminator = record[len(body) :]

        fields = _split_quoted_fields(body, field_pattern) if '"' in body else body.split(file.delimiter)
        filled_columns = filled_mask[row].nonzero()[0].tolist()
        fields += [""] * (filled_columns[-1] + 1 - len(fields))
        for column in filled_columns:
            fields[column] = new_fields[row, column]

        # The record replaces its first line, so that the offsets of later records stay valid.
        output_lines[start:stop] = [""] * (stop - start)
        output_lines[start] = file.delimiter.join(fields) + terminator
    stream.write("".join(output_lines).encode(file.encoding, "surrogateescape"))


def _format_fields(values: Array, affixes: Affixes, decimal_mark: str, delimiter: str) -> Array:
    """Return `values` as strings in the format of their column, without a trailing ".0"."""
    # Each replacement is one pass over the joined text, instead of one call for each value.
    text = "\n".join(map(repr, values.tolist())) + "\n"
    text = text.replace(".0\n", "\n").replace(".", decimal_mark)
    numbers = np.array(text.split(), object)
    quote = '"' if decimal_mark == delimiter else ""
    return (quote + affixes.prefix) + numbers + (affixes.suffix + quote)


def _split_quoted_fields(record: str, field_pattern: re.Pattern[str]) -> list[str]:
    """Split `record` like `csv.reader`, but keep the quotes and the spaces of each field."""
    fields = []
    offset = 0
    while offset <= len(record):
        match = field_pattern.match(record, offset)
        if match is None:
            break
        fields.append(match[0])
        offset = match.end() + 1
    return fields

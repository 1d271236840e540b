"""`rankfill fill` changes no observed value, and its estimates do not overflow their type."""

import csv
import struct
from datetime import datetime
from decimal import Decimal
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import openpyxl
import pyarrow as pa
import pytest
from pyarrow import parquet
from scipy.io import loadmat, mmread, mmwrite, savemat
from scipy.sparse import coo_array

from rankfill.cli import fill_array, fill_table
from rankfill.cli.parser import main

TABLE_SUFFIXES = [".csv", ".parquet", ".xlsx"]
ARRAY_SUFFIXES = [".npy", ".mat", ".mtx"]


@pytest.fixture(autouse=True)
def solver(monkeypatch):
    """Replace `complete` by a stub that predicts `solver.estimate` everywhere."""

    def complete(data, **options):
        report = SimpleNamespace(error=0.0, column_errors=np.zeros(data.shape[1]))
        dense = np.full(data.shape, stub.estimate)
        return SimpleNamespace(to_dense=lambda: dense, report=report, model=dense)

    stub = SimpleNamespace(estimate=6.75)
    monkeypatch.setattr(fill_array, "complete", complete)
    monkeypatch.setattr(fill_table, "complete", complete)
    return stub


def run_fill(input_suffix, output_suffix, *options):
    main(["fill", f"in{input_suffix}", "-o", f"out{output_suffix}", *options])
    return Path(f"out{output_suffix}")


def write_input_column(suffix, values, data_type):
    """Write `values` as the first of two columns."""
    other = [1.5 * index for index in range(len(values))]
    if suffix == ".parquet":
        parquet.write_table(pa.table({"a": pa.array(values, data_type), "b": other}), "in.parquet")
    elif suffix == ".csv":
        with open("in.csv", "w", newline="") as stream:
            csv.writer(stream).writerows([("a", "b"), *zip(values, other, strict=True)])
    else:
        workbook = openpyxl.Workbook()
        workbook.active.append(["a", "b"])
        for index, value in enumerate(values, 2):
            # A numeric cell with all its digits, which openpyxl would round.
            workbook.active.cell(index, 1, None if value is None else str(value)).data_type = "n"
            workbook.active.cell(index, 2, other[index - 2])
        workbook.save("in.xlsx")


def read_first_column(path):
    if path.suffix == ".parquet":
        return parquet.read_table(path)[0].to_pylist()
    if path.suffix == ".csv":
        cells = [row[0] for row in csv.reader(path.read_text().splitlines())]
    elif path.suffix == ".xlsx":
        cells = [row[0] for row in openpyxl.load_workbook(path).active.values]
    elif path.suffix == ".npy":
        return np.load(path)[:, 0].tolist()
    elif path.suffix == ".mat":
        return loadmat(path, spmatrix=False)["data"][:, 0].tolist()
    else:
        return mmread(path, spmatrix=False)[:, 0].tolist()
    return [Decimal(str(cell)) for cell in cells if cell != "a"]


@pytest.mark.parametrize(("input_suffix", "output_suffix"), list(product(TABLE_SUFFIXES, repeat=2)))
@pytest.mark.parametrize(
    ("observed", "data_type"),
    [
        ([3, 2**53 + 1, -(2**63) + 1], pa.int64()),
        ([3, 2**60, 2**64 - 1], pa.uint64()),
        ([3, 10**30 + 1, -5], pa.decimal128(38, 0)),
    ],
)
def test_large_integers_in_tables_are_unchanged(input_suffix, output_suffix, observed, data_type):
    write_input_column(input_suffix, [*observed, None], data_type)
    assert read_first_column(run_fill(input_suffix, output_suffix)) == [*observed, 7]


@pytest.mark.parametrize("output_suffix", TABLE_SUFFIXES)
@pytest.mark.parametrize("input_suffix", [".csv", ".parquet"])
def test_large_decimals_are_unchanged(input_suffix, output_suffix):
    observed = [Decimal("0.25"), Decimal("12345678901234567890.12"), Decimal(2**53 + 1)]
    write_input_column(input_suffix, [*observed, None], pa.decimal128(30, 2))
    assert read_first_column(run_fill(input_suffix, output_suffix)) == [*observed, 6.75]


@pytest.mark.parametrize("output_suffix", TABLE_SUFFIXES)
def test_parquet_decimals_keep_all_digits(output_suffix):
    observed = [Decimal("0.12345678901234567891"), Decimal("2.5")]
    write_input_column(".parquet", [*observed, None], pa.decimal128(30, 20))
    assert read_first_column(run_fill(".parquet", output_suffix)) == [*observed, 6.75]


def test_floats_keep_17_digits_in_a_workbook():
    write_input_column(".csv", [0.1 + 0.2, 2.5, None], None)
    assert read_first_column(run_fill(".csv", ".xlsx"))[0] == Decimal("0.30000000000000004")


@pytest.mark.parametrize("output_suffix", [*ARRAY_SUFFIXES, *TABLE_SUFFIXES])
@pytest.mark.parametrize("input_suffix", ARRAY_SUFFIXES)
@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_large_integers_in_arrays_are_unchanged(input_suffix, output_suffix, dtype):
    sentinel = np.iinfo(dtype).max
    array = np.array([[3, 1], [2**53 + 1, 2], [sentinel - 1, 3], [sentinel, 4]], dtype)
    np.save("in.npy", array)
    savemat("in.mat", {"data": array})
    mmwrite("in.mtx", coo_array(array))
    output = run_fill(input_suffix, output_suffix, "--na", str(sentinel))
    assert read_first_column(output) == [3, 2**53 + 1, sentinel - 1, 7]


def test_large_sentinel_matches_only_itself_in_a_table():
    write_input_column(".csv", [3, 2**60 + 1, 2**60], None)
    assert read_first_column(run_fill(".csv", ".csv", "--na", str(2**60))) == [3, 2**60 + 1, 7]


@pytest.mark.skipif(np.finfo(np.longdouble).nmant <= 52, reason="long double is float64")
def test_extended_precision_is_unchanged():
    third = np.longdouble(1) / 3
    np.save("in.npy", np.array([[third, 1], [np.nan, 2]]))
    assert read_first_column(run_fill(".npy", ".npy")) == [third, 6.75]
    with pytest.raises(SystemExit, match=r"only a \.npy output"):
        run_fill(".npy", ".mat")


@pytest.mark.parametrize(
    ("data_type", "min_value", "max_value"),
    [
        (pa.int8(), -128, 127),
        (pa.uint8(), 0, 255),
        (pa.int64(), -(2**63), 2**63 - 1),
        (pa.uint64(), 0, 2**64 - 1),
        (pa.float16(), -65504, 65504),
        (pa.float32(), -(2.0**128 - 2.0**104), 2.0**128 - 2.0**104),
        (pa.decimal32(2, 1), Decimal("-9.9"), Decimal("9.9")),
        (pa.decimal64(12, 2), Decimal("-9999999999.99"), Decimal("9999999999.99")),
        (pa.decimal128(38, 0), 1 - 10**38, 10**38 - 1),
        (pa.decimal256(40, 1), Decimal("-" + "9" * 39 + ".9"), Decimal("9" * 39 + ".9")),
    ],
    ids=str,
)
def test_estimates_saturate_at_the_limits_of_a_parquet_type(solver, data_type, min_value, max_value):
    write_input_column(".parquet", [1, 2, None], data_type)
    for solver.estimate, expected in (-1e45, min_value), (1e45, max_value):
        output = run_fill(".parquet", ".parquet")
        assert read_first_column(output) == [1, 2, expected]
        assert parquet.read_schema(output)[0].type == data_type


def test_decimal_estimate_that_rounds_up_does_not_overflow(solver):
    solver.estimate = 9.96
    write_input_column(".parquet", [1, 2, None], pa.decimal128(2, 1))
    assert read_first_column(run_fill(".parquet", ".parquet"))[-1] == Decimal("9.9")


def test_estimates_saturate_in_a_float32_array(solver):
    solver.estimate = 1e45
    np.save("in.npy", np.array([[1, 2], [np.nan, 3]], np.float32))
    assert read_first_column(run_fill(".npy", ".npy")) == [1, np.finfo(np.float32).max]


def write_int96_table(**columns):
    table = pa.table(columns | {"level": [1.5, None, 2.5]})
    parquet.write_table(
        table, "in.parquet", use_deprecated_int96_timestamps=True, compression="none", store_schema=False
    )


FAR_DATES = [datetime(1, 1, 1), None, datetime(9999, 12, 31, 23, 59, 59, 999999)]
NANOSECONDS = pa.array([-1, None, 1_700_000_000_123_456_789], pa.timestamp("ns"))


def test_int96_timestamps_are_unchanged():
    nested = [[{"end": value}] for value in FAR_DATES]
    write_int96_table(precise=NANOSECONDS, far=FAR_DATES, nested=nested)
    output = run_fill(".parquet", ".parquet")
    assert parquet.read_table(output)["precise"].chunk(0).equals(NANOSECONDS)
    table = parquet.read_table(output, coerce_int96_timestamp_unit="us")
    assert table["far"].to_pylist() == FAR_DATES
    assert table["nested"].to_pylist() == nested
    assert parquet.read_metadata(output).schema.column(0).physical_type == "INT96"


@pytest.mark.parametrize("output_suffix", [".csv", ".xlsx"])
def test_int96_timestamps_convert_exactly(output_suffix):
    write_int96_table(far=FAR_DATES, precise=NANOSECONDS)
    output = run_fill(".parquet", output_suffix)
    text = (
        output.read_text()
        if output_suffix == ".csv"
        else str([*openpyxl.load_workbook(output).active.values])
    )
    for expected in "0001-01-01 00:00:00", "9999-12-31 23:59:59.999999", "2023-11-14 22:13:20.123456789":
        assert expected in text.replace("T", " ")


def test_int96_far_date_with_nanoseconds_raises():
    write_int96_table(far=FAR_DATES)
    path = Path("in.parquet")
    # An INT96 value starts with the nanoseconds since midnight.
    stored = struct.pack("<q", 86_399_999_999_000)
    path.write_bytes(path.read_bytes().replace(stored, struct.pack("<q", 86_399_999_999_999)))
    with pytest.raises(SystemExit, match="INT96 column 'far'"):
        run_fill(".parquet", ".parquet")

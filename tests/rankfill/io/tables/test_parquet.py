"""A filled Parquet file keeps its schema."""

from decimal import Decimal

import pyarrow as pa
from pyarrow import parquet

from tests.file_support import BASE_VALUES, fill_path


def test_estimates_have_the_type_of_their_column():
    expected = pa.table(
        {
            "text": list("abcdefghijkl"),
            "a": pa.array(BASE_VALUES, pa.float32()),
            "b": pa.array([int(2 * value) for value in BASE_VALUES], pa.int16()),
            "c": pa.array([Decimal(3 * value) for value in BASE_VALUES], pa.decimal128(6, 2)),
        }
    )
    columns = expected.to_pydict()
    for row, name in enumerate("abc", start=1):
        columns[name][row] = None
    parquet.write_table(pa.table(columns, schema=expected.schema), "in.parquet")
    assert parquet.read_table(fill_path("in.parquet")).equals(expected)

"""Read and rewrite Parquet files. The schema is kept, so estimates are cast to the type of their column."""

from decimal import Decimal
from fractions import Fraction
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from kernels.runtime.array_types import Array
from rankfill.io.tables.exact_numbers import cast_saturating
from rankfill.io.tables.number_parsing import ParsedColumn
from rankfill.io.tables.parquet_timestamps import read_exact_table, uses_only_int96
from rankfill.io.tables.table import FilledValues, Table


def read_parquet(path: Path) -> Table:
    """Read a Parquet file. Only its integer, floating-point and decimal columns can be filled."""
    arrow_table = read_exact_table(path)
    names = arrow_table.column_names
    cells = []
    parsed_columns = {}
    for index, column in enumerate(arrow_table.columns):
        if _is_numeric_type(column.type):
            values = column.cast(pa.float64(), safe=False).to_numpy()
            parsed_columns[index] = ParsedColumn(values, np.isnan(values), np.zeros(values.size, bool))
        if pa.types.is_floating(column.type):
            cells.append(parsed_columns[index].values)
        else:
            cells.append(column.to_pandas(integer_object_nulls=True).to_numpy(object, na_value=None))

    def describe_cell(row: int, column: int) -> str:
        return f"row {row + 1}, column {names[column]!r}"

    pandas_metadata = arrow_table.schema.pandas_metadata or {}
    index_names = pandas_metadata.get("index_columns", [])
    id_columns = {index for index, name in enumerate(names) if name in index_names}
    write_filled = partial(_write_parquet, arrow_table, use_int96=uses_only_int96(path))
    return Table(names, cells, parsed_columns, describe_cell, write_filled, id_columns=id_columns)


def _is_numeric_type(data_type: pa.DataType) -> bool:
    return pa.types.is_floating(data_type) or pa.types.is_integer(data_type) or pa.types.is_decimal(data_type)


def _write_parquet(
    table: pa.Table, stream: BinaryIO, filled_values: FilledValues, *, use_int96: bool
) -> None:
    """Write `table` to `stream`, with `filled_values` in the missing cells."""
    for index, (rows, values) in filled_values.items():
        field = table.schema[index]
        estimates = _cast_estimates(values, field.type)
        # Unlike `replace_with_mask`, `take` supports every numeric type.
        source_rows = np.arange(len(table))
        source_rows[rows] = len(table) + np.arange(rows.size)
        column = pa.concat_arrays([*table[index].chunks, estimates]).take(source_rows)
        table = table.set_column(index, field, column)
    parquet.write_table(table, stream, use_deprecated_int96_timestamps=use_int96)


def _cast_estimates(estimates: Array, data_type: pa.DataType) -> pa.Array:
    """Return the nearest values of `data_type` to `estimates`, without overflow."""
    if not pa.types.is_decimal(data_type):
        return pa.array(cast_saturating(estimates.astype(float), data_type.to_pandas_dtype()), data_type)
    # Integer arithmetic is exact at any precision, whereas Decimal's depends on its context.
    max_unscaled = 10**data_type.precision - 1
    multiplier = Fraction(10) ** data_type.scale
    decimals = []
    for estimate in estimates.tolist():
        unscaled = round(Fraction(repr(estimate)) * multiplier)
        clipped = max(-max_unscaled, min(unscaled, max_unscaled))
        decimals.append(Decimal(f"{clipped}e{-data_type.scale}"))
    return pa.array(decimals, data_type)

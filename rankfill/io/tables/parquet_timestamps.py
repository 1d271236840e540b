"""INT96 timestamps in Parquet files, which have a wider range than Arrow's nanosecond timestamps."""

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

from kernels.runtime.array_types import Array

_NANOSECONDS_PER_MICROSECOND = 1000


def read_exact_table(path: Path) -> pa.Table:
    """Read a file. Each INT96 column gets nanoseconds if its values fit, and otherwise microseconds."""
    with parquet.ParquetFile(path) as file:
        table = file.read()
        if not any(column.physical_type == "INT96" for column in file.schema):
            return table
    with parquet.ParquetFile(path, coerce_int96_timestamp_unit="us") as file:
        microsecond_table = file.read()
    for index, field in enumerate(microsecond_table.schema):
        if field.type == table.schema[index].type:
            continue
        if _needs_microseconds(table[index], microsecond_table[index], field.name):
            table = table.set_column(index, field, microsecond_table[index])
    return table


def uses_only_int96(path: Path) -> bool:
    """Return whether the file has timestamps and all are INT96. Arrow writes all as INT96, or none."""
    with parquet.ParquetFile(path) as file:
        has_int96 = any(column.physical_type == "INT96" for column in file.schema)
        return has_int96 and not any(column.logical_type.type == "TIMESTAMP" for column in file.schema)


def _needs_microseconds(
    nanosecond_column: pa.ChunkedArray, microsecond_column: pa.ChunkedArray, name: str
) -> bool:
    """Return whether a value overflowed in nanoseconds. Raise ValueError if neither unit is exact."""
    has_overflow = False
    has_nanoseconds = False
    nanosecond_leaves = _iterate_timestamp_leaves(nanosecond_column.combine_chunks())
    microsecond_leaves = _iterate_timestamp_leaves(microsecond_column.combine_chunks())
    for nanosecond_leaf, microsecond_leaf in zip(nanosecond_leaves, microsecond_leaves, strict=True):
        if nanosecond_leaf.type == microsecond_leaf.type:
            continue
        nanoseconds = _get_ticks(nanosecond_leaf)
        microseconds = _get_ticks(microsecond_leaf)
        has_overflow |= bool((nanoseconds // _NANOSECONDS_PER_MICROSECOND != microseconds).any())
        # Both sides wrap modulo 2**64, so the comparison also holds for values that overflowed.
        has_nanoseconds |= bool((nanoseconds != microseconds * _NANOSECONDS_PER_MICROSECOND).any())
    if has_overflow and has_nanoseconds:
        raise ValueError(
            f"INT96 column {name!r} has both nanosecond digits and dates outside the years 1677 to 2262, "
            "which no Arrow timestamp unit preserves. Round it to microseconds, or store it as text."
        )
    return has_overflow


def _iterate_timestamp_leaves(array: pa.Array) -> Iterator[pa.Array]:
    """Yield the timestamp arrays in `array`, at any depth of structs, lists and maps."""
    if pa.types.is_timestamp(array.type):
        yield array
    elif pa.types.is_struct(array.type):
        for child in array.flatten():
            yield from _iterate_timestamp_leaves(child)
    elif pa.types.is_nested(array.type):
        yield from _iterate_timestamp_leaves(array.values)


def _get_ticks(timestamps: pa.Array) -> Array:
    return timestamps.drop_null().cast(pa.int64()).to_numpy()

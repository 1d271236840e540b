"""Encode frames, indexes and columns exactly, without pickle. The tags are stored names and never change.

Common dtypes are stored as Parquet, which every reader of format 1 understands. Parquet changes or rejects
the others, so they are stored as their component arrays.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC
from io import BytesIO
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from kernels.runtime.array_types import Array
from rankfill.serialization.scalar_codec import TaggedValue, build_object_array, decode_scalar, encode_scalar

_PARQUET_DTYPE_NAMES = frozenset(
    {"bool", "float32", "float64", "datetime64[us]", "datetime64[ns]", "boolean"}
    | {f"{prefix}{bits}" for prefix in ("int", "uint", "Int", "UInt") for bits in (8, 16, 32, 64)}
)


def encode_pandas(value: Any) -> TaggedValue:
    """Encode a DataFrame, an Index or the DataFrame class, or raise a TypeError that names the cause."""
    match value:
        case type() if issubclass(value, pd.DataFrame):
            return TaggedValue("frame type", ())
        case pd.DataFrame():
            return _encode_frame(value)
        case pd.Index():
            return _encode_with_context(_encode_index, value, f"the labels with names {list(value.names)}")
    raise TypeError(f"Cannot save a {type(value).__name__}: only rankfill's own models can be saved.")


def _encode_with_context(encode: Callable[[Any], Any], value: Any, description: str) -> Any:
    """Return ``encode(value)``, with `description` added to the message of an error."""
    try:
        return encode(value)
    except (TypeError, RecursionError, pa.ArrowException) as error:
        raise TypeError(
            f"Cannot save {description}: {error}. Convert to a supported type, such as str."
        ) from error


def _encode_frame(frame: pd.DataFrame) -> TaggedValue:
    """Encode the labels and the columns of `frame`, and its attrs and flags unless they are the defaults."""
    columns = [
        _encode_with_context(_encode_column, column, f"column {name!r}") for name, column in frame.items()
    ]
    encoded = TaggedValue("frame", (encode_pandas(frame.index), encode_pandas(frame.columns), columns))
    if not frame.attrs and frame.flags.allows_duplicate_labels:
        return encoded
    attrs = _encode_with_context(encode_scalar, frame.attrs, "the attrs of the DataFrame")
    return TaggedValue("frame with metadata", (encoded, attrs, frame.flags.allows_duplicate_labels))


def _encode_index(index: pd.Index) -> TaggedValue:
    """Encode the labels, the names and the frequency of `index`."""
    names = encode_scalar(tuple(index.names))
    if isinstance(index, pd.RangeIndex):
        return TaggedValue("range", (index.start, index.stop, index.step, *names))
    if isinstance(index, pd.MultiIndex):
        levels = [_encode_index(level) for level in index.levels]
        return TaggedValue("multiindex", (levels, tuple(index.codes), names))
    values = _encode_column(pd.Series(index, dtype=index.dtype))
    return TaggedValue("index", ([values], names, _encode_frequency(index)))


def _encode_frequency(index: pd.Index) -> Any:
    """Return the alias of the frequency if that determines it, and otherwise the encoded offset."""
    if not isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) or index.freq is None:
        return None
    # The equality of offsets ignores their calendars.
    if "calendar" not in index.freq.kwds:
        with suppress(ValueError):
            if type(index)(index.array, freq=index.freqstr).freq == index.freq:
                return index.freqstr
    return encode_scalar(index.freq)


def _encode_column(column: pd.Series) -> TaggedValue:
    """Encode the values and the dtype of `column`, without its index and its name."""
    array = column.array
    dtype = column.dtype
    match dtype:
        case np.dtype(kind="O"):
            return TaggedValue("objects", (encode_scalar(tuple(column.to_numpy())),))
        case _ if _is_parquet_exact(dtype):
            content = pd.DataFrame({"values": array}).to_parquet()
            return TaggedValue("column", (np.frombuffer(content, np.uint8), str(dtype)))
        case np.dtype():
            return TaggedValue("numpy column", (encode_scalar(column.to_numpy()),))
        case pd.Float32Dtype() | pd.Float64Dtype():
            values = array.to_numpy(dtype.numpy_dtype, na_value=0)
            return TaggedValue("nullable float column", (values, array.isna()))
        case pd.StringDtype():
            cells = tuple(array.to_numpy(object, na_value=None))
            return TaggedValue("string column", encode_scalar((cells, dtype.storage, dtype.na_value)))
        case pd.ArrowDtype():
            return TaggedValue("arrow column", (_write_arrow_stream(array.__arrow_array__()),))
        case pd.CategoricalDtype():
            categories = _encode_index(dtype.categories)
            return TaggedValue("categorical column", (array.codes, categories, dtype.ordered))
        case pd.DatetimeTZDtype():
            return TaggedValue("zoned column", (array.tz_convert(None).to_numpy(), encode_scalar(dtype.tz)))
        case pd.PeriodDtype():
            return TaggedValue("period column", (array.asi8, encode_scalar(dtype.freq)))
        case pd.IntervalDtype():
            endpoints = (_encode_index(array.left), _encode_index(array.right))
            return TaggedValue("interval column", (*endpoints, array.closed))
        case pd.SparseDtype():
            indices = array.sp_index.to_int_index().indices
            parts = (array.sp_values, indices, len(array), array.fill_value, array.kind)
            return TaggedValue("sparse column", encode_scalar(parts))
    raise TypeError(f"the dtype {dtype} is not supported")


def _is_parquet_exact(dtype: Any) -> bool:
    if isinstance(dtype, pd.StringDtype):
        return dtype.storage == "pyarrow" and dtype.na_value is not pd.NA
    return str(dtype) in _PARQUET_DTYPE_NAMES


def _write_arrow_stream(values: pa.ChunkedArray) -> Array:
    if isinstance(values.type, pa.ExtensionType):
        # A process that has not registered the type would read its storage type instead.
        raise TypeError(f"the user-defined Arrow type {values.type} is not supported")
    table = pa.table({"values": values})
    sink = BytesIO()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return np.frombuffer(sink.getvalue(), np.uint8)


def _read_arrow_stream(content: Array) -> pd.Series:
    table = pa.ipc.open_stream(content.tobytes()).read_all()
    table.validate()
    return pd.Series(pd.arrays.ArrowExtensionArray(table["values"]))


def _read_parquet_column(content: Array, dtype_name: str) -> pd.Series:
    """Decode the Parquet file in the byte array `content`, which has one column."""
    try:
        return pd.read_parquet(BytesIO(content.tobytes()))["values"].astype(dtype_name)
    except TypeError, ValueError, NotImplementedError:
        # Version 0.4.0 also wrote dtypes whose names pandas cannot parse, such as Arrow decimals.
        table = pq.read_table(BytesIO(content.tobytes()))
        types_mapper = pd.ArrowDtype if dtype_name.endswith("[pyarrow]") else None
        return table.to_pandas(ignore_metadata=True, types_mapper=types_mapper)["values"]


def _build_index(values: pd.Series, name: Any, frequency: Any) -> pd.Index:
    """Return an index of `values`. `frequency` is None, an alias or an offset."""
    index = pd.Index(values, values.dtype, tupleize_cols=False).rename(name)
    if frequency is None or isinstance(index, pd.PeriodIndex):
        return index
    if not isinstance(frequency, str):
        # The public setter rejects frequencies that pandas itself assigns, as for every second month end of
        # DateOffset(months=1). If a later pandas ignores this attribute, the setter is the fallback.
        index._freq = frequency
        if index.freq is None:
            index.freq = frequency
        return index
    # Version 0.4.0 wrote an alias also where it omits parameters, such as holidays. The labels are intact.
    with suppress(ValueError):
        return type(index)(index, freq=frequency)
    return index


def _build_sparse_column(values: Array, indices: Array, length: int, fill_value: Any, kind: str) -> pd.Series:
    # pandas infers a dtype from an array of objects, but not from an Index of them.
    data = pd.Index(values, object) if values.dtype == object else values
    return pd.Series(
        pd.arrays.SparseArray.from_indices(data, indices, length, fill_value, kind, values.dtype)
    )


def decode_pandas(tag: str, *parts: Any) -> Any:
    """Return the value of a `TaggedValue`, whose `parts` are already decoded."""
    node: list[Any] = [tag, *parts]
    match node:
        case ["frame type"]:
            return pd.DataFrame
        case "frame", index, names, columns:
            return pd.concat(columns, axis=1).set_axis(index).set_axis(names, axis=1)
        case "frame with metadata", frame, attrs, allows_duplicate_labels:
            frame.attrs = attrs
            return frame.set_flags(allows_duplicate_labels=allows_duplicate_labels)
        case "range", start, stop, step, name:
            return pd.RangeIndex(start, stop, step, name=name)
        case "index", [values], [name], frequency:
            return _build_index(values, name, frequency)
        case "index", levels, names, _:  # Written up to version 0.4.0.
            return pd.MultiIndex.from_arrays(levels, names=names)
        case "multiindex", levels, codes, names:
            return pd.MultiIndex(levels, codes, names=names)
        case "objects", cells:
            return pd.Series(build_object_array(cells), dtype=object)
        case "column", content, dtype_name:
            return _read_parquet_column(content, dtype_name)
        case "numpy column", values:
            return pd.Series(values, dtype=values.dtype)
        case "nullable float column", values, missing_mask:
            return pd.Series(pd.arrays.FloatingArray(values, missing_mask))
        case "string column", cells, storage, na_value:
            return pd.Series(build_object_array(cells), dtype=pd.StringDtype(storage, na_value))
        case "arrow column", content:
            return _read_arrow_stream(content)
        case "categorical column", codes, categories, ordered:
            return pd.Series(pd.Categorical.from_codes(codes, categories, ordered))
        case "zoned column", utc_times, zone:
            return pd.Series(utc_times).dt.tz_localize(UTC).dt.tz_convert(zone)
        case "period column", ordinals, frequency:
            return pd.Series(pd.arrays.PeriodArray(ordinals, dtype=pd.PeriodDtype(frequency)))
        case "interval column", left, right, closed:
            return pd.Series(pd.arrays.IntervalArray.from_arrays(left, right, closed))
        case "sparse column", values, indices, length, fill_value, kind:
            return _build_sparse_column(values, indices, length, fill_value, kind)
    return decode_scalar(tag, *parts)

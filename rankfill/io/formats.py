"""Choose the reader or the writer for a file's suffix."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from kernels.runtime.array_types import Array
from rankfill.io.arrays import ARRAY_SUFFIXES, ArrayFile, write_array
from rankfill.io.tables.delimited import read_delimited
from rankfill.io.tables.table import ReadOptions, Table
from rankfill.io.tables.writers import TABLE_SUFFIXES, write_table

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
INPUT_SUFFIXES = (*TABLE_SUFFIXES, ".xlsm", *ARRAY_SUFFIXES)


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception to a ValueError that names `path`. Parsers raise many types for corrupt files."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    except Exception as error:
        raise ValueError(f"{path} cannot be read as a {path.suffix} file: {error}") from error


def read_table(path: Path, options: ReadOptions) -> Table:
    """Read a workbook, a Parquet file or a delimited text file. The first two import their library lazily."""
    suffix = path.suffix.lower()
    if suffix in WORKBOOK_SUFFIXES:
        from rankfill.io.tables.excel import read_workbook

        return read_workbook(path, options)
    if options.sheet:
        raise ValueError("--sheet applies only to workbooks and .mat files.")
    if suffix == ".parquet":
        from rankfill.io.tables.parquet import read_parquet

        return read_parquet(path)
    return read_delimited(path, options)


def write_array_or_table(
    stream: BinaryIO, suffix: str, file: ArrayFile, column_names: Sequence[str] = ()
) -> None:
    """Write ``file.array`` in the format of `suffix`. Only the table formats store `column_names`."""
    if suffix in ARRAY_SUFFIXES:
        write_array(stream, suffix, file)
        return
    array = file.array
    dtype = {"b": np.uint8, "f": np.float64}.get(array.dtype.kind, array.dtype)
    columns = list(array.reshape(len(array), -1).astype(dtype).T)
    write_table(stream, suffix, column_names or [""] * len(columns), columns)


def write_flags(stream: BinaryIO, suffix: str, missing_mask: Array, column_names: Sequence[str] = ()) -> None:
    """Write `missing_mask` as the output of ``--flags``."""
    write_array_or_table(stream, suffix, ArrayFile(missing_mask, "filled"), column_names)

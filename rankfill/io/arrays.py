"""Read and write arrays in .npy, .mat and Matrix Market files."""

from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from scipy.io import loadmat, mmread, mmwrite, savemat
from scipy.io.matlab import matfile_version, varmats_from_mat
from scipy.sparse import issparse

from kernels.runtime.array_types import Array

ARRAY_SUFFIXES = (".npy", ".mat", ".mtx")

# The level 5 MAT-file format, which MATLAB's -v6 and -v7 write: its header size, and SciPy's number for it.
_MAT_HEADER_SIZE = 128
_MAT_LEVEL_5_MAJOR_VERSION = 1


class ArrayFile(NamedTuple):
    """A dense or sparse `array`, its name in a .mat file, and the encoded other variables of that file."""

    array: Any
    variable_name: str = "data"
    other_variables: bytes = b""


def read_array(path: Path, variable_name: str | None, *, keep_other_variables: bool) -> ArrayFile:
    """Read the array to fill. `variable_name` and `keep_other_variables` apply only to a .mat file."""
    match path.suffix.lower():
        case ".npy":
            return ArrayFile(np.load(path, allow_pickle=False))
        case ".mat":
            return _read_mat(path, variable_name, keep_other_variables)
        case _:
            return ArrayFile(mmread(path, spmatrix=False))


def write_array(stream: BinaryIO, suffix: str, file: ArrayFile) -> None:
    """Write `file` in the format of `suffix`. Matrix Market gets a vector as one column."""
    match suffix:
        case ".npy":
            np.save(stream, file.array)
        case ".mat":
            savemat(stream, {file.variable_name: file.array})
            stream.write(file.other_variables)
        case _:
            _write_matrix_market(stream, file.array.reshape(len(file.array), -1))


def _read_mat(path: Path, variable_name: str | None, keep_other_variables: bool) -> ArrayFile:
    """Read one numeric variable of a .mat file."""
    major_version, _ = matfile_version(path)
    if major_version != _MAT_LEVEL_5_MAJOR_VERSION:
        raise ValueError("Only the MATLAB formats -v6 and -v7 are supported. Save the file with -v7.")
    variables = loadmat(path, spmatrix=False)
    if keep_other_variables and "__function_workspace__" in variables:
        raise ValueError("The file contains MATLAB objects, which a .mat output would lose. Write .npy.")
    selected_name = _select_variable(variables, variable_name)
    if not keep_other_variables:
        return ArrayFile(variables[selected_name], selected_name)

    # The other variables are copied as bytes, since `loadmat` and `savemat` do not preserve every type.
    with path.open("rb") as stream:
        variable_files = varmats_from_mat(stream)
    other_variables = b"".join(
        file.getvalue()[_MAT_HEADER_SIZE:] for name, file in variable_files if name != selected_name
    )
    return ArrayFile(variables[selected_name], selected_name, other_variables)


def _select_variable(variables: dict[str, Any], requested_name: str | None) -> str:
    """Return `requested_name`, else the only incomplete numeric array, else the only numeric array."""
    numeric_names = [
        name
        for name, value in variables.items()
        if not name.startswith("_") and value.dtype.kind in "iufc" and max(value.shape) > 1
    ]
    if requested_name:
        candidates = [name for name in numeric_names if name == requested_name]
    else:
        incomplete_names = [name for name in numeric_names if _has_missing_values(variables[name])]
        candidates = incomplete_names or numeric_names
    if len(candidates) == 1:
        return candidates[0]
    if not numeric_names:
        raise ValueError("The file contains no numeric array.")
    raise ValueError(f"Select one of the numeric arrays with --sheet: {', '.join(numeric_names)}.")


def _has_missing_values(array: Any) -> bool:
    return issparse(array) or bool(np.isnan(array).any())


def _write_matrix_market(stream: BinaryIO, matrix: Array) -> None:
    if matrix.dtype == bool:
        matrix = matrix.astype(np.uint8)
    # SciPy's C++ writer also flushes in a destructor, where an exception would abort the process.
    encoded = BytesIO()
    mmwrite(encoded, matrix, symmetry="general")
    stream.write(encoded.getbuffer())

"""`save` and `load`: a result as an .npz file of plain arrays and one JSON tree, with no pickle.

`schema` has the names of the classes and fields in the tree, and `pandas_codec` encodes the labels
and the frames.
"""

import json
from collections.abc import Mapping
from math import prod
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZipFile, ZipInfo

import numpy as np
from numpy.lib import format as npy_format

from kernels.data.observed import Observed
from kernels.data.validation import check_indices
from kernels.runtime.array_types import Array
from kernels.solver.result import Completion
from rankfill.auto.training_rows import drop_training_table
from rankfill.io.atomic import open_atomic
from rankfill.serialization.pandas_codec import decode_pandas, encode_pandas
from rankfill.serialization.scalar_codec import TaggedValue
from rankfill.serialization.schema import MODELS, SCHEMA_BY_CLASS, SCHEMA_BY_NAME

FORMAT_VERSION = 1


def save(fit: Any, path: str | PathLike[str]) -> None:
    """Write a result or a model to a NumPy .npz file.

    Parameters
    ----------
    fit : Completion or model
        The result of a solver or of `complete`, or its ``model`` attribute.
    path : str or path-like
        The output file. No suffix is appended. An existing file is replaced atomically.

    Raises
    ------
    TypeError
        If `fit` has another type, or a column, a label or a value cannot be stored exactly. `path` is then
        left unchanged.
    ValueError
        If `path` does not name a file in an existing directory.
    OSError
        If the file cannot be written.

    See Also
    --------
    load : Read the file.

    Notes
    -----
    A result is stored with its observed entries and labels, so its file is as confidential as the data.
    A `Gaussian` model that is saved without its result, also as a member of the model of `complete`, is
    written without its training table. The file contains no pickle.

    Examples
    --------
    >>> import pathlib
    >>> import tempfile
    >>> import numpy as np
    >>> import rankfill
    >>> fit = rankfill.als([[1, 2], [2, np.nan]], rank=1)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "fit.npz")
    ...     rankfill.save(fit, path)
    ...     loaded = rankfill.load(path)
    >>> np.array_equal(loaded.filled(), fit.filled())
    True
    """
    if not isinstance(fit, (Completion, *MODELS)):
        raise TypeError(f"fit must be a solver's result or its model, got {type(fit).__name__}.")
    arrays: dict[str, Any] = {}
    content = _encode_node(drop_training_table(fit), arrays)
    tree = json.dumps({"rankfill": FORMAT_VERSION, "content": content})
    try:
        _decode_node(content, arrays)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise TypeError(f"Cannot save this result, because load could not restore it: {error}") from error
    with open_atomic(Path(path)) as stream:
        np.savez(stream, allow_pickle=False, tree=np.frombuffer(tree.encode(), np.uint8), **arrays)


def load(path: str | PathLike[str]) -> Any:
    """Read a file that `save` wrote, in this version of rankfill or an earlier one.

    Parameters
    ----------
    path : str or path-like
        The .npz file.

    Returns
    -------
    Completion or model
        The saved result or model, with its original type.

    Raises
    ------
    ValueError
        If the file is corrupt, was not written by `save`, or has a later format version.
    OSError
        If the file cannot be opened.

    See Also
    --------
    save : Write the file.

    Notes
    -----
    The file contains only arrays and JSON. Nothing is unpickled, so loading it executes no code from it.

    Examples
    --------
    >>> import pathlib
    >>> import tempfile
    >>> import numpy as np
    >>> import rankfill
    >>> model = rankfill.LowRank(np.array([[1.0], [2.0]]), np.array([[3.0], [4.0]]))
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     path = pathlib.Path(directory, "model.npz")
    ...     rankfill.save(model, path)
    ...     loaded = rankfill.load(path)
    >>> loaded.to_dense()
    array([[3., 4.],
           [6., 8.]])
    """
    with open(path, "rb") as stream:
        try:
            arrays = _read_arrays(stream)
            tree = json.loads(arrays["tree"].tobytes())
            version = tree["rankfill"]
            if version == FORMAT_VERSION:
                fit = _decode_node(tree["content"], arrays)
                _validate_fit(fit)
                return fit
        except ImportError, MemoryError:
            raise
        except Exception as error:
            # zipfile, its decompressors, NumPy and Arrow have no common exception type for corrupt input.
            raise ValueError(f"{path} is corrupt, or was not written by rankfill.save: {error}") from error
    raise ValueError(
        f"{path} has format {version}, but the latest supported format is {FORMAT_VERSION}. Upgrade rankfill."
    )


def _read_arrays(stream: BinaryIO) -> dict[str, Array]:
    """Return the arrays of an .npz file by name."""
    with ZipFile(stream) as archive:
        members = archive.infolist()
        return {member.filename.removesuffix(".npy"): _read_array(archive, member) for member in members}


def _read_array(archive: ZipFile, member: ZipInfo) -> Array:
    """Read one .npy member, whose header must account for all of its bytes.

    zipfile verifies the checksum only at the end of a member, and NumPy allocates what the header declares.
    """
    with archive.open(member) as stream:
        if npy_format.read_magic(stream) == (1, 0):
            shape, _, dtype = npy_format.read_array_header_1_0(stream)
        else:
            shape, _, dtype = npy_format.read_array_header_2_0(stream)
        declared_size = stream.tell() + prod(shape) * dtype.itemsize
    if declared_size != member.file_size and not dtype.hasobject:
        raise ValueError(f"{member.filename} has {member.file_size} bytes, but declares {declared_size}")
    with archive.open(member) as stream:
        return npy_format.read_array(stream, allow_pickle=False)


def _validate_fit(fit: Any) -> None:
    """Raise an exception unless `fit` is a model, or a result whose indices are within its shape."""
    if isinstance(fit, MODELS):
        return
    if not isinstance(fit, Completion):
        raise ValueError(f"it contains a {type(fit).__name__}, not a result or a model")
    if fit.model.shape != fit.observed.shape:
        raise ValueError(f"its model has shape {fit.model.shape}, but its data {fit.observed.shape}")
    _validate_row_offsets(fit.observed)
    check_indices(fit.observed.indices, fit.model.shape)


def _validate_row_offsets(observed: Observed) -> None:
    """Check the row offsets before a kernel, which checks no bounds, reads them."""
    indptr = observed.indptr
    if indptr.shape != (observed.shape[0] + 1,) or indptr[0] != 0 or (indptr[1:] < indptr[:-1]).any():
        raise ValueError(f"its row offsets are invalid for shape {observed.shape}")
    if any(array.shape != (indptr[-1],) for array in (observed.values, *observed.trailing_indices)):
        raise ValueError(f"its row offsets declare {indptr[-1]} entries, but its arrays have another length")


def _encode_node(value: Any, arrays: dict[str, Array]) -> Any:
    """Return a JSON scalar, or a dict whose only key is the node type. Arrays are added to `arrays`."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.bool_ | np.integer | np.str_):
        return value.item()
    if isinstance(value, np.floating):
        return float(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        name = f"a{len(arrays)}"
        arrays[name] = value
        return {"array": name}
    if isinstance(value, TaggedValue):
        return {"pandas": _encode_node((value.tag, *value.parts), arrays)}
    if isinstance(value, tuple | list):
        return {"tuple": [_encode_node(item, arrays) for item in value]}
    if isinstance(value, dict):
        return {"dict": _encode_node(tuple(value.items()), arrays)}
    if entry := SCHEMA_BY_CLASS.get(type(value)):
        fields = {name: getattr(value, attribute) for name, attribute in entry.attributes.items()}
        for name in entry.optional_fields:
            if _has_default_value(value, entry.attributes[name]):
                del fields[name]
        return {entry.stored_name: {name: _encode_node(item, arrays) for name, item in fields.items()}}
    return _encode_node(encode_pandas(value), arrays)


def _has_default_value(instance: Any, attribute: str) -> bool:
    """Return whether `attribute` of the dataclass `instance` has its default, which is None or an array."""
    field = instance.__dataclass_fields__[attribute]
    if field.default is None:
        return getattr(instance, attribute) is None
    return np.array_equal(getattr(instance, attribute), field.default_factory())


def _decode_node(node: Any, arrays: Mapping[str, Array]) -> Any:
    """Return the value that `_encode_node` encoded as `node`."""
    if not isinstance(node, dict):
        return node
    [(node_type, content)] = node.items()
    match node_type:
        case "array":
            array = arrays[content]
            return array.view(np.recarray) if array.dtype.names else array
        case "tuple":
            return tuple(_decode_node(item, arrays) for item in content)
        case "dict":
            return dict(_decode_node(content, arrays))
        case "pandas":
            return decode_pandas(*_decode_node(content, arrays))
    entry = SCHEMA_BY_NAME[node_type]
    fields = {entry.attributes[name]: _decode_node(item, arrays) for name, item in content.items()}
    return entry.python_class(**fields)

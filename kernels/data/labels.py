"""The row and column labels of pandas input. This module does not import pandas."""

import sys
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from kernels.data.validation import check_indices
from kernels.runtime.array_types import Array

# How the keys of `Completion.predict` are interpreted. None infers it from the labels.
KeyType = Literal["label", "position"] | None

# The values of ``pandas.Index.inferred_type`` for which a label can equal an integer.
_NUMERIC_LABEL_TYPES = (
    "integer",
    "integer-na",
    "floating",
    "decimal",
    "mixed-integer",
    "mixed-integer-float",
)


@dataclass(frozen=True, eq=False)
class Labels:
    """The labels of a matrix.

    Attributes
    ----------
    rows, cols : pandas.Index
        The labels of the two axes.
    frame_type : type
        The DataFrame class of the input.
    has_ids : bool
        True if the labels are the ids of a long table. Users then address entries by id instead of by index.
    """

    rows: Any
    cols: Any
    frame_type: type
    has_ids: bool = False

    @classmethod
    def from_frame(cls, frame: Any) -> Labels:
        """Return the labels of a DataFrame."""
        return cls(frame.index, frame.columns, type(frame))

    def to_frame(self, matrix: Array) -> Any:
        """Return `matrix` as a labeled DataFrame."""
        return self.frame_type(matrix, index=self.rows, columns=self.cols)

    def describe_position(self, position: tuple[int, ...]) -> str:
        """Describe the cell at a (row, column) index by its labels, for an error message."""
        row, column = position
        return f"row {_get_python_label(self.rows, row)!r}, column {_get_python_label(self.cols, column)!r}"

    def is_equal(self, other: Labels) -> bool:
        """Return whether both axes have the same labels as `other`, in the same order."""
        return bool(self.rows.equals(other.rows) and self.cols.equals(other.cols))

    def get_column_indices(self, names: Any) -> Array:
        """Return the index of each of the column labels `names`, all of which must exist."""
        indices = self.cols.get_indexer(names)
        unknown_mask = indices < 0
        if unknown_mask.any():
            raise ValueError(f"The model has no column {names[unknown_mask].tolist()[0]!r}.")
        return indices

    def get_indices(self, *keys: Any, by: KeyType = None, allow_unknown: bool = False) -> tuple[Array, ...]:
        """Return the indices of the row keys and of the column keys; see `Completion.predict`."""
        if len(keys) != 2:
            raise ValueError(f"Expected row ids and column ids, got {len(keys)} arguments.")
        is_positional = [
            self._are_positions(axis, axis_keys, allow_unknown) if by is None else by == "position"
            for axis, axis_keys in enumerate(keys)
        ]
        # The placeholder of an axis with labels is empty, so that only positions are checked.
        positions: list[Any] = [keys[axis] if is_positional[axis] else [] for axis in range(2)]
        indices = check_indices(positions, (len(self.rows), len(self.cols)))
        return tuple(
            indices[axis] if is_positional[axis] else self.get_axis_indices(axis, keys[axis], allow_unknown)
            for axis in range(2)
        )

    def _are_positions(self, axis: int, keys: Any, allow_unknown: bool) -> bool:
        """Return whether `keys` are positions along `axis`, and raise ValueError if that is ambiguous."""
        if self.has_ids:
            return False
        key_array = np.asarray(keys)
        if key_array.size == 0:
            return True
        if key_array.dtype.kind not in "iu":
            return False
        axis_labels = (self.rows, self.cols)[axis]
        if getattr(axis_labels, "categories", axis_labels).inferred_type not in _NUMERIC_LABEL_TYPES:
            return True
        positions = key_array[(key_array >= 0) & (key_array < len(axis_labels))]
        are_all_in_range = positions.size == key_array.size
        conflicts = positions[np.asarray(axis_labels.take(positions)) != positions]
        if conflicts.size == 0:
            return are_all_in_range
        # If unknown ids are allowed, every integer is a valid label.
        if are_all_in_range and not allow_unknown and not axis_labels.isin(np.arange(len(axis_labels))).any():
            return True
        key = int(conflicts[0])
        axis_name = ("row", "column")[axis]
        raise ValueError(
            f"{axis_name} {key} is ambiguous: the {axis_name} labels are numbers, and position {key} has the "
            f"label {_get_python_label(axis_labels, key)!r}. Pass by='label' to select by label, as "
            "recommend does, or by='position' to select by position."
        )

    def get_axis_indices(self, axis: int, ids: Any, allow_unknown: bool) -> Array:
        """Return the indices of `ids` along `axis`.

        An unknown id maps to the length of the axis if `allow_unknown` is True, and otherwise raises
        ValueError.
        """
        axis_labels = (self.rows, self.cols)[axis]
        axis_name = ("row", "column")[axis]
        if not axis_labels.is_unique:
            duplicate = _get_python_label(axis_labels, int(axis_labels.duplicated().argmax()))
            raise ValueError(f"Selection by label needs unique {axis_name} labels, got {duplicate!r} twice.")
        id_array = np.asarray(ids, object if isinstance(ids, list) else None)
        indices = axis_labels.get_indexer(id_array.ravel())
        unknown_mask = indices < 0
        if unknown_mask.any():
            unknown_id = id_array.item(indices.argmin())
            if not allow_unknown:
                raise ValueError(f"{axis_name} id {unknown_id!r} is not in the data.")
            # Passing "7" for 7 is a mistake, and must not be treated as a new id.
            has_other_type = isinstance(unknown_id, str) != isinstance(axis_labels[0], str)
            if has_other_type and not axis_labels.inferred_type.startswith("mixed"):
                raise ValueError(
                    f"{axis_name} id {unknown_id!r} does not have the type of the data's ids, "
                    f"such as {_get_python_label(axis_labels, 0)!r}."
                )
        return np.where(unknown_mask, len(axis_labels), indices).reshape(id_array.shape)


class LongTableEntries(NamedTuple):
    """The entries of a long table in coordinate format, and the ids that the indices refer to."""

    values: Array
    indices: tuple[Array, ...]
    labels: Labels


def _get_python_label(axis_labels: Any, index: int) -> Any:
    """Return one label as a Python object, whose repr, unlike a NumPy scalar's, omits the dtype."""
    return axis_labels[index : index + 1].tolist()[0]


def is_frame(data: Any) -> bool:
    """Return whether `data` is a pandas DataFrame."""
    return isinstance(data, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def extract_frame_values(frame: Any) -> Array:
    """Return the values of a DataFrame as a floating-point array, with NaN for NA."""
    frame = frame.infer_objects()
    for column_index, (name, dtype) in enumerate(frame.dtypes.items()):
        if dtype.kind in "biufc":
            continue
        column = frame.iloc[:, column_index]
        for row, cell in column.dropna().items():
            if not isinstance(cell, int | float | np.integer | np.floating):
                raise TypeError(f"data must be real numbers, got {cell!r} at row {row!r}, column {name!r}.")
        frame.isetitem(column_index, column.astype(object).astype("Float64"))
    return frame.to_numpy(_select_frame_dtype(list(frame.dtypes)), na_value=np.nan)


def _select_frame_dtype(dtypes: list[Any]) -> type:
    """Return float32 if all `dtypes` are, and otherwise a common dtype of at least double precision."""
    if all(dtype == np.float32 for dtype in dtypes):
        return np.float32
    double_dtype = np.complex128 if any(dtype.kind == "c" for dtype in dtypes) else np.float64
    extended_dtypes = {dtype for dtype in dtypes if dtype in (np.longdouble, np.clongdouble)}
    return np.result_type(double_dtype, *extended_dtypes).type


def parse_long_table(table: Any, columns: tuple[Any, Any, Any]) -> LongTableEntries:
    """Read a DataFrame with one entry per row. A row with a missing value contributes only its ids."""
    if not is_frame(table):
        raise TypeError(f"columns requires a pandas DataFrame, got {type(table).__name__}.")
    if len(columns) != 3 or any(name not in table.columns for name in columns):
        raise ValueError(
            f"columns must name the row, column and value among {list(table.columns)}, got {columns}."
        )
    row_name, column_name, value_name = columns
    values = extract_frame_values(table[[value_name]])[:, 0]
    observed_mask = ~np.isnan(values)
    rows, row_ids = _factorize_ids(table, row_name, observed_mask)
    cols, column_ids = _factorize_ids(table, column_name, observed_mask)
    labels = Labels(row_ids, column_ids, type(table), has_ids=True)
    return LongTableEntries(values[observed_mask], (rows, cols), labels)


def _factorize_ids(table: Any, name: Any, observed_mask: Array) -> tuple[Array, Any]:
    """Return the index of each observed entry among the sorted ids in column `name`, and those ids."""
    codes, unique_ids = table[name].factorize(sort=True)
    if (codes < 0).any():
        raise ValueError(f"Missing id at row {table.index[codes.argmin()]}, column {name!r}.")
    return codes[observed_mask], unique_ids.rename(name)

"""The input and the output of `fill_table` and `fill_array`."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from rankfill.io.tables.table import ReadOptions

# The lower and the upper bound. None is unbounded.
type Bounds = tuple[float | None, float | None]
# Writes to a stream, in the format of a lower-case suffix.
type Writer = Callable[[BinaryIO, str], None]


@dataclass(frozen=True)
class FillRequest:
    """The parsed arguments of ``rankfill fill``.

    `column_bounds` overrides `default_bounds`, and `search_options` are keywords of `complete`.
    """

    input_path: Path
    output_path: Path
    flags_path: Path | None
    read_options: ReadOptions
    default_bounds: Bounds | None
    column_bounds: dict[str, Bounds]
    search_options: dict[str, Any]

    @property
    def input_suffix(self) -> str:
        return self.input_path.suffix.lower()

    @property
    def output_suffix(self) -> str:
        return self.output_path.suffix.lower()

    @property
    def output_paths(self) -> list[Path]:
        """The path of the filled data, followed by that of the flags if they are requested."""
        if self.flags_path is None:
            return [self.output_path]
        return [self.output_path, self.flags_path]


class FillResult(NamedTuple):
    """The writers of the filled data and of the flags, and the text to print."""

    write_data: Writer
    write_flags: Writer
    summary: str

"""``rankfill fill``: fill the missing values of a table file or an array file."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path

from rankfill.cli.fill_array import fill_array
from rankfill.cli.fill_request import Bounds, FillRequest
from rankfill.cli.fill_table import fill_table
from rankfill.io.arrays import ARRAY_SUFFIXES
from rankfill.io.atomic import check_output_path, open_outputs
from rankfill.io.formats import INPUT_SUFFIXES
from rankfill.io.tables.table import ReadOptions
from rankfill.io.tables.writers import TABLE_SUFFIXES


def run_command(arguments: Namespace) -> None:
    """Fill the file, and print the summary with any characters that standard output lacks replaced."""
    summary = fill_file(_build_request(arguments))
    encoding = sys.stdout.encoding or "utf-8"
    print(summary.encode(encoding, "replace").decode(encoding))


def fill_file(request: FillRequest) -> str:
    """Validate the paths, then fill the input and write the outputs. Return the summary."""
    _check_paths(request)
    result = fill_array(request) if request.input_suffix in ARRAY_SUFFIXES else fill_table(request)
    with open_outputs(request.output_paths) as streams:
        result.write_data(streams[0], request.output_suffix)
        if request.flags_path is not None:
            result.write_flags(streams[1], request.flags_path.suffix.lower())
    return result.summary


def _build_request(arguments: Namespace) -> FillRequest:
    read_options = ReadOptions(
        na=arguments.na,
        keep=arguments.keep,
        sheet=arguments.sheet,
        time=arguments.time,
        decimal=arguments.decimal,
    )
    return FillRequest(
        input_path=arguments.data,
        output_path=arguments.output,
        flags_path=arguments.flags,
        read_options=read_options,
        default_bounds=_parse_bounds(*arguments.bounds) if arguments.bounds else None,
        column_bounds={name: _parse_bounds(low, high) for name, low, high in arguments.bounds_of},
        search_options={"seed": arguments.seed, "jobs": arguments.jobs, "scheduler": arguments.scheduler},
    )


def _parse_bounds(low: str, high: str) -> Bounds:
    return _parse_bound(low), _parse_bound(high)


def _parse_bound(text: str) -> float | None:
    if text.lower() == "none":
        return None
    try:
        return float(text)
    except ValueError:
        raise ValueError(f"A bound must be a number or 'none', got {text!r}.") from None


def _check_paths(request: FillRequest) -> None:
    """Raise ValueError or OSError if a path is unusable or has an unsupported suffix."""
    request.input_path.stat()  # Raises FileNotFoundError.
    _check_suffix(request.input_path, INPUT_SUFFIXES)

    check_output_path(request.output_path, request.input_path)
    if request.input_suffix in ARRAY_SUFFIXES:
        _check_suffix(request.output_path, (*TABLE_SUFFIXES, *ARRAY_SUFFIXES))
    else:
        _check_suffix(request.output_path, (*TABLE_SUFFIXES, request.input_suffix))

    if request.flags_path is not None:
        check_output_path(request.flags_path, request.input_path)
        _check_suffix(request.flags_path, (*TABLE_SUFFIXES, *ARRAY_SUFFIXES))
        if request.flags_path.resolve() == request.output_path.resolve():
            raise ValueError(f"--flags and --output must name different files, got {request.flags_path}.")


def _check_suffix(path: Path, allowed_suffixes: Sequence[str]) -> None:
    if path.suffix.lower() not in allowed_suffixes:
        raise ValueError(f"{path} must end in one of {', '.join(dict.fromkeys(allowed_suffixes))}.")

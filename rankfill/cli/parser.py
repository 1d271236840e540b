"""Parse the command line, run the command, and convert errors to exit statuses.

Each command is the `run_command` function of the module of its name. That module is imported only when the
command runs, so that ``rankfill --help`` imports neither NumPy nor Numba.
"""

import signal
import sys
import warnings
from argparse import ArgumentParser
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path
from typing import NoReturn

from rankfill import __version__
from rankfill.export.bundler import list_algorithm_names
from rankfill.io.atomic import SIGNAL_EXIT_OFFSET

# The exit status that argparse uses for invalid arguments.
_USAGE_EXIT_STATUS = 2
# These are printed as one line, without a traceback.
_REPORTED_ERRORS = (ImportError, OSError, RuntimeError, TypeError, ValueError, MemoryError)
_OUTPUT_HELP = "output file; its suffix sets the format"


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command in `argv`, by default ``sys.argv[1:]``. Raise SystemExit if it fails."""
    try:
        _dispatch_command(argv)
    except BaseException as error:
        if _is_caused_by_interrupt(error):
            sys.exit(SIGNAL_EXIT_OFFSET + signal.SIGINT)
        raise


def _dispatch_command(argv: Sequence[str] | None) -> None:
    """Parse `argv` and run its command, with one line on standard error for each warning or error."""
    arguments = _build_parser().parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _print_warning
            import_module(f"rankfill.cli.{arguments.command}").run_command(arguments)
    except _REPORTED_ERRORS as error:
        message = " ".join(str(error).splitlines())
        sys.exit(f"rankfill: {message}")


def _print_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
    print(f"rankfill: warning: {message}", file=sys.stderr)


def _is_caused_by_interrupt(error: BaseException | None) -> bool:
    """Search the exception chain: extension modules wrap KeyboardInterrupt in SystemError or ImportError."""
    visited_ids = set()
    while error is not None and id(error) not in visited_ids:
        if isinstance(error, KeyboardInterrupt):
            return True
        visited_ids.add(id(error))
        error = error.__cause__ or error.__context__
    return False


class _Parser(ArgumentParser):
    """A parser that reports invalid arguments in one line, without the usage text."""

    def error(self, message: str) -> NoReturn:
        self.exit(_USAGE_EXIT_STATUS, f"{self.prog}: {message}; see {self.prog} --help\n")


def _build_parser() -> ArgumentParser:
    parser = _Parser(
        prog="rankfill", description="Fill in the missing entries of matrices, tensors and images."
    )
    parser.add_argument("--version", action="version", version=f"rankfill {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    _add_fill_arguments(commands.add_parser("fill", help="fill the missing values of a table or an array"))
    _add_inpaint_arguments(commands.add_parser("inpaint", help="fill the masked pixels of an image file"))
    _add_export_arguments(
        commands.add_parser("export", help="print one algorithm as a standalone Python file")
    )
    return parser


def _add_fill_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "data", type=Path, help="CSV, TSV, Parquet, xlsx, .npy, .mat or Matrix Market (.mtx) file"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help=_OUTPUT_HELP)
    parser.add_argument(
        "--na",
        action="append",
        default=[],
        metavar="VALUE",
        help="additional marker of a missing value, such as -999; repeatable",
    )
    parser.add_argument(
        "--keep",
        action="append",
        default=[],
        metavar="COLUMN",
        help="column that is neither filled nor used as a predictor; repeatable",
    )
    parser.add_argument("--sheet", metavar="NAME", help="sheet of a workbook, or variable of a .mat file")
    parser.add_argument(
        "--time",
        nargs="?",
        const=True,
        metavar="COLUMN",
        help="time column; without COLUMN, the rows are evenly spaced in time",
    )
    parser.add_argument(
        "--bounds",
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="range of the filled values; either bound may be 'none'",
    )
    parser.add_argument(
        "--bounds-of",
        nargs=3,
        action="append",
        default=[],
        metavar=("COLUMN", "LOW", "HIGH"),
        help="range of the filled values of one column; repeatable",
    )
    parser.add_argument(
        "--decimal", choices=[".", ","], metavar="MARK", help="decimal mark, '.' or ',', if it is ambiguous"
    )
    parser.add_argument(
        "--flags", type=Path, metavar="FILE", help="also write a table with 1 for each filled cell"
    )
    parser.add_argument("--seed", type=int, default=0, help="random seed of the validation split")
    parser.add_argument(
        "--jobs",
        type=int,
        default=1,
        metavar="N",
        help="number of processes for the model search; -1 uses all cores, -2 all but one",
    )
    parser.add_argument("--scheduler", metavar="ADDRESS", help="Dask scheduler for the model search")


def _add_inpaint_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("image", type=Path, help="PNG, TIFF, JPEG, BMP or WebP file")
    parser.add_argument(
        "--mask", type=Path, required=True, help="image that is non-zero at the pixels to fill"
    )
    parser.add_argument("-o", "--output", type=Path, required=True, help=_OUTPUT_HELP)
    parser.add_argument("--quality", choices=["fast", "best"], default="fast")
    parser.add_argument(
        "--method", choices=["nonlocal_gaussian", "nonlocal_riemannian"], default="nonlocal_gaussian"
    )


def _add_export_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help=f"one of: {', '.join(list_algorithm_names())}")
    parser.add_argument("-o", "--output", type=Path, help="write this file instead of standard output")
    parser.add_argument(
        "--linked",
        action="store_true",
        help="write only the algorithm, which then imports the installed rankfill",
    )

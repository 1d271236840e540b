"""``rankfill export``: write one algorithm as a Python file."""

import sys
from argparse import Namespace
from contextlib import suppress

from rankfill.export.bundler import export_algorithm, export_linked_algorithm
from rankfill.io.atomic import open_atomic


def run_command(arguments: Namespace) -> None:
    """Write the source of the algorithm to ``--output``, or else to standard output."""
    export = export_linked_algorithm if arguments.linked else export_algorithm
    source = export(arguments.name).encode()  # Python source is UTF-8 on every system.
    if arguments.output is None:
        _write_stdout(source)
        return
    with open_atomic(arguments.output) as stream:
        stream.write(source)


def _write_stdout(content: bytes) -> None:
    """Write and flush all of `content`, or raise OSError."""
    try:
        while content:  # With `python -u`, the stream is raw and a write can be partial.
            byte_count = sys.stdout.buffer.write(content)
            content = content[byte_count:]
        sys.stdout.buffer.flush()
    except OSError:
        # Otherwise the interpreter repeats the flush at exit, and reports the error again.
        with suppress(OSError):
            sys.stdout.close()
        raise

"""Replace files atomically: write a temporary file in the target's directory, sync it, then rename it."""

import errno
import os
import signal
import threading
from collections.abc import Buffer, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from io import BufferedWriter, FileIO, UnsupportedOperation
from pathlib import Path
from secrets import token_hex
from shutil import copymode
from types import FrameType
from typing import BinaryIO, NoReturn

# By convention, the exit status after a signal is this offset plus the signal number.
SIGNAL_EXIT_OFFSET = 128
# Their default action ends the process without running `finally` clauses. Windows has no SIGHUP.
_TERMINATION_SIGNALS = [number for number in signal.Signals if number.name in ("SIGTERM", "SIGHUP")]


def check_output_path(target: Path, *sources: Path) -> None:
    """Raise ValueError or OSError if `target` is not writable, or is one of the `sources`."""
    if target.exists() and any(map(target.samefile, sources)):
        raise ValueError(f"{target} is an input file. Choose another output path.")
    if (target.exists() and not target.is_file()) or not target.parent.is_dir():
        raise ValueError(f"Cannot write {target}: the path must name a file in an existing directory.")
    with suppress(FileNotFoundError):
        target.stat()  # Raises for an overlong name or a symbolic link loop, which `exists` ignores.
        if not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(target))
    # Permission bits do not reflect ACLs, quotas or network file systems, so create a file.
    with _exit_on_termination(), _create_temporary_file(target):
        pass


@contextmanager
def open_atomic(target: Path) -> Iterator[BinaryIO]:
    """Yield a stream whose content replaces `target` if the block and every write succeed."""
    with open_outputs([target]) as (stream,):
        yield stream


@contextmanager
def open_outputs(targets: Sequence[Path]) -> Iterator[list[BinaryIO]]:
    """Yield one stream for each of `targets`. No target is replaced until all files are synced."""
    for target in targets:
        check_output_path(target)
    with _exit_on_termination(), ExitStack() as stack:
        temporary_files = [stack.enter_context(_create_temporary_file(target)) for target in targets]
        streams: list[BinaryIO] = [BufferedWriter(temporary_file) for temporary_file in temporary_files]
        yield streams
        for stream, temporary_file in zip(streams, temporary_files, strict=True):
            stream.flush()
            temporary_file.sync_and_close()
        for temporary_file in temporary_files:
            temporary_file.replace_target()


class _TemporaryFile(FileIO):
    """A new file that records write errors, so that a library cannot suppress one."""

    def __init__(self, path: Path, target: Path) -> None:
        super().__init__(path, "xb")
        self.path = path
        self.target = target
        self.write_error: OSError | None = None

    def fileno(self) -> NoReturn:
        """Force libraries to call `write`. Given a descriptor, NumPy ignores errors in its last flush."""
        raise UnsupportedOperation("The file descriptor of an atomic output is not available.")

    def write(self, data: Buffer, /) -> int:
        try:
            with _attribute_errors_to(self.target):
                return super().write(data)
        except OSError as error:
            self.write_error = error
            raise

    def sync_and_close(self) -> None:
        """Raise any recorded write error, or else flush the file to the storage device and close it."""
        if self.write_error is not None:
            raise self.write_error
        with _attribute_errors_to(self.target):
            os.fsync(super().fileno())
            self.close()

    def replace_target(self) -> None:
        """Rename the file to its target, following symbolic links, and sync the directory."""
        with _attribute_errors_to(self.target):
            self.path.replace(self.target.resolve())
        # Windows and some file systems cannot sync a directory. The content is already durable.
        with suppress(OSError):
            descriptor = os.open(self.path.parent, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextmanager
def _create_temporary_file(target: Path) -> Iterator[_TemporaryFile]:
    """Yield an empty file in the directory of `target`, and delete it on exit unless it was renamed."""
    # `tempfile` would create it with owner-only permissions, which the output would keep.
    path = target.resolve().with_name(f".rankfill-{token_hex(8)}.tmp")
    try:
        with _attribute_errors_to(target):
            temporary_file = _TemporaryFile(path, target)
        with temporary_file:
            # The mode is copied first, so that the content of a private file is never readable by others.
            with suppress(FileNotFoundError):
                copymode(target, path)
            yield temporary_file
    finally:
        with suppress(OSError):
            path.unlink()


@contextmanager
def _attribute_errors_to(target: Path) -> Iterator[None]:
    """Make an OSError name `target` instead of its temporary file."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from error


@contextmanager
def _exit_on_termination() -> Iterator[None]:
    """Convert termination signals to SystemExit, so that cleanup code runs. Custom handlers are kept."""
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _TERMINATION_SIGNALS:
                if signal.getsignal(number) == signal.SIG_DFL:
                    stack.callback(signal.signal, number, signal.SIG_DFL)
                    signal.signal(number, _raise_system_exit)
        yield


def _raise_system_exit(signal_number: int, frame: FrameType | None) -> NoReturn:
    raise SystemExit(SIGNAL_EXIT_OFFSET + signal_number)

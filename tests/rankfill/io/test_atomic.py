"""Outputs are replaced atomically, and every write error is reported."""

import errno
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from rankfill import LowRank, save
from rankfill.cli import fill_array
from rankfill.cli.parser import main
from rankfill.io import atomic
from rankfill.io.atomic import open_atomic, open_outputs
from rankfill.io.images import ImageFile, write_image
from tests.file_support import read_directory
from tests.support import ROOT

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals, modes and resource limits")


@contextmanager
def limit_file_size(byte_count):
    import resource

    previous = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (byte_count, previous[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, previous)


@posix_only
@pytest.mark.parametrize("row_count", [20, 1000])
@pytest.mark.parametrize("suffix", [".npy", ".mat", ".mtx", ".csv", ".parquet", ".xlsx"])
def test_write_error_keeps_previous_output(suffix, row_count):
    np.save("in.npy", np.random.default_rng(0).normal(size=(row_count, 5)))
    arguments = ["fill", "in.npy", "-o", f"out{suffix}"]
    main(arguments)
    output = Path(f"out{suffix}")
    size = output.stat().st_size
    output.write_bytes(b"previous")
    expected = read_directory()
    for size_limit in 200, size // 2, size - 100:
        with pytest.raises(SystemExit, match=r"^rankfill: "), limit_file_size(size_limit):
            main(arguments)
        assert read_directory() == expected


@posix_only
@pytest.mark.parametrize("name", ["out.png", "out.tif", "out.jpg", "out.webp", "out.bmp", "out.npz"])
def test_write_error_keeps_previous_image_or_model(name):
    if name.endswith(".npz"):
        write_output = partial(save, LowRank(np.ones((9, 2)), np.ones((9, 2))), name)
    else:
        pixels = np.random.default_rng(0).integers(0, 256, (9, 9, 3), np.uint8)
        write_output = partial(write_image, Path(name), ImageFile(pixels, has_alpha=False))
    write_output()
    expected = read_directory()
    with pytest.raises(OSError, match=name), limit_file_size(len(expected[name]) - 1):
        write_output()
    assert read_directory() == expected


@posix_only
def test_suppressed_write_error_is_raised():
    with pytest.raises(OSError, match=r"out\.bin"), open_atomic(Path("out.bin")) as stream:  # noqa: SIM117
        with limit_file_size(10), suppress(OSError):
            stream.write(bytes(10**6))
    assert read_directory() == {}


def test_sync_error_in_second_output_keeps_both_targets(monkeypatch):
    synced_sizes = []

    def fail_second_sync(descriptor):
        synced_sizes.append(os.fstat(descriptor).st_size)
        if len(synced_sizes) == 2:
            raise OSError(errno.EIO, "I/O error")

    targets = [Path("data"), Path("flags")]
    for target in targets:
        target.write_bytes(b"previous")
    monkeypatch.setattr(os, "fsync", fail_second_sync)
    with pytest.raises(OSError, match="flags"), open_outputs(targets) as streams:  # noqa: PT012
        streams[0].write(b"abc")
        streams[1].write(b"de")
    assert synced_sizes == [3, 2]
    assert read_directory() == {"data": b"previous", "flags": b"previous"}


@posix_only
def test_temporary_file_is_a_sibling_with_the_permissions_of_the_output():
    Path("reference").touch()
    Path("private").touch(0o600)
    for target, reference in ("new", "reference"), ("private", "private"):
        with open_atomic(Path(target)):
            (temporary_file,) = Path().glob(".rankfill*")
            assert stat.filemode(temporary_file.stat().st_mode) == stat.filemode(os.stat(reference).st_mode)


@posix_only
def test_symbolic_link_is_followed_in_a_worker_thread():
    def write_link():
        with open_atomic(Path("link")) as stream:
            stream.write(b"new")

    Path("link").symlink_to("file")
    with ThreadPoolExecutor(1) as pool:
        pool.submit(write_link).result()
    assert Path("link").is_symlink()
    assert Path("file").read_bytes() == b"new"


@pytest.mark.parametrize("cause", ["directory", "file", "name"])
def test_unwritable_output_is_reported_before_solving(monkeypatch, cause):
    def deny_creation(path, target):
        raise PermissionError(errno.EACCES, "Permission denied")

    np.save("in.npy", [[1, 2], [2, np.nan]])
    Path("out.npy").touch()
    monkeypatch.setattr(fill_array, "complete", lambda *args, **kwargs: pytest.fail("The solver ran."))
    # The permissions are mocked, since they do not apply to root.
    if cause == "directory":
        monkeypatch.setattr(atomic, "_TemporaryFile", deny_creation)
    elif cause == "file":
        monkeypatch.setattr(os, "access", lambda path, mode: False)
    output_name = "x" * 300 + "out.npy" if cause == "name" else "out.npy"
    with pytest.raises(SystemExit, match=r"out\.npy"):
        main(["fill", "in.npy", "-o", output_name])


@posix_only
@pytest.mark.parametrize("signal_name", ["SIGTERM", "SIGHUP", "SIGINT"])
def test_signal_during_write_leaves_no_temporary_file_and_no_traceback(signal_name):
    program = f"""
import os, signal
from rankfill.cli import main
signal.signal(signal.SIGHUP, signal.SIG_DFL)
signal.signal(signal.SIGINT, signal.default_int_handler)
os.fsync = lambda descriptor: signal.raise_signal(signal.{signal_name})
main(["export", "svp", "-o", "out.py"])
"""
    Path("out.py").write_bytes(b"previous")
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert (result.returncode, result.stderr) == (128 + signal.Signals[signal_name], b"")
    assert read_directory() == {"out.py": b"previous"}


def test_signal_handler_is_restored():
    expected = signal.getsignal(signal.SIGTERM)
    with open_atomic(Path("out")):
        pass
    assert signal.getsignal(signal.SIGTERM) == expected

"""Where compiled kernels are stored, and the digests of their sources that identify them."""

import os
import sys
from collections.abc import Iterator
from functools import cache
from hashlib import sha256
from importlib.resources import files
from importlib.resources.abc import Traversable
from pathlib import Path
from zipimport import zipimporter

from numba import config
from platformdirs import user_cache_path

from kernels.runtime.compatibility import USES_NUMBA_INTERNALS

# The top-level package of the kernels: "kernels" in a checkout, "rankfill.kernels" in the wheel.
_KERNELS_PACKAGE = __name__.partition("kernels")[0] + "kernels"
# The hexadecimal digits in a directory name. There are few, because Windows limits the length of a path.
_CACHE_DIRECTORY_NAME_LENGTH = 16


def _read_sources(directory: Traversable, prefix: str = "") -> Iterator[tuple[str, bytes]]:
    """Yield the relative path and content of each module under `directory`, which may be in a zip archive."""
    for entry in sorted(directory.iterdir(), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".pyc")) and entry.is_file():
            yield prefix + entry.name, entry.read_bytes()
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _read_sources(entry, f"{prefix}{entry.name}/")


def _hash_kernel_sources() -> str:
    """Return a digest of what Numba's own cache key omits: callees in other files, and compiler settings."""
    digest = sha256(repr((config.BOUNDSCHECK, USES_NUMBA_INTERNALS)).encode())
    for path, content in _read_sources(files(_KERNELS_PACKAGE)):
        digest.update(os.fsencode(path))
        digest.update(sha256(content).digest())
    return digest.hexdigest()


@cache
def find_cache_directory() -> Path | None:
    """Return a writable directory named by the digest of the kernels' sources, or None if there is none."""
    try:
        root = Path(config.CACHE_DIR or user_cache_path("rankfill"))
        directory = root.absolute() / _hash_kernel_sources()[:_CACHE_DIRECTORY_NAME_LENGTH]
        directory.mkdir(parents=True, exist_ok=True)
    except OSError, RuntimeError:  # platformdirs raises RuntimeError if the home directory is unknown.
        return None
    return directory if os.access(directory, os.W_OK) else None


def hash_source_file(path: str) -> bytes | None:
    """Return a digest of the file at `path`, which may be in a zip archive, or None if it is unreadable."""
    try:
        if getattr(sys, "frozen", False):  # The executable contains the modules.
            status = os.stat(sys.executable)
            content = repr((sys.executable, status.st_size, status.st_mtime_ns)).encode()
        elif os.path.isfile(path):
            content = Path(path).read_bytes()
        else:
            content = zipimporter(os.path.dirname(path)).get_data(path)
    except OSError, ImportError:
        return None
    return sha256(content).digest()

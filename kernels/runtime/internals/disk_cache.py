"""A disk cache for kernels, in which a corrupt file or a failed write only causes recompilation."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any, Self

from numba.core.caching import CompileResultCacheImpl, FunctionCache, IndexDataCacheFile, _CacheLocator

from kernels.runtime.cache import find_cache_directory, hash_source_file

_CHECKSUM_SIZE = sha256().digest_size


class _KernelCacheLocator(_CacheLocator):
    """Assigns a function to rankfill's cache directory, also if its source is in a zip archive."""

    def __init__(self, function: Callable[..., Any], source_path: str) -> None:
        self._py_file = source_path
        self._line_number = function.__code__.co_firstlineno

    @classmethod
    def from_function(cls, function: Callable[..., Any], source_path: str) -> Self:
        return cls(function, source_path)

    def get_cache_path(self) -> str:
        return str(Path(str(find_cache_directory()), self.get_suitable_cache_subpath(self._py_file)))

    def get_source_stamp(self) -> bytes | None:
        return hash_source_file(self._py_file)

    def get_disambiguator(self) -> str:
        return str(self._line_number)


class _ChecksummedCacheFile(IndexDataCacheFile):
    """Verifies each file before unpickling it, since corrupt machine code would crash the process."""

    def _compute_checksum(self, payload: bytes) -> bytes:
        """Return a digest that also differs for another Numba version or source file."""
        digest = sha256(repr((self._version, self._source_stamp)).encode())
        digest.update(payload)
        return digest.digest()

    def _read_verified(self, path: str) -> Any:
        """Return the object stored at `path`, or None if the file is unreadable, corrupt or stale."""
        try:
            content = Path(path).read_bytes()
        except OSError:
            return None
        payload = content[_CHECKSUM_SIZE:]
        if content[:_CHECKSUM_SIZE] != self._compute_checksum(payload):
            return None
        try:
            return pickle.loads(payload)
        except ImportError:  # The kernel was compiled in a module that is not importable under that name.
            return None

    def _write_with_checksum(self, path: str, value: Any) -> None:
        payload = self._dump(value)
        with self._open_for_write(path) as file:
            file.write(self._compute_checksum(payload))
            file.write(payload)

    def _load_index(self) -> dict[Any, str]:
        index = self._read_verified(self._index_path)
        return {} if index is None else index

    def _save_index(self, overloads: dict[Any, str]) -> None:
        self._write_with_checksum(self._index_path, overloads)

    def _load_data(self, name: str) -> Any:
        return self._read_verified(self._data_path(name))

    def _save_data(self, name: str, data: Any) -> None:
        self._write_with_checksum(self._data_path(name), data)

    def save(self, key: Any, data: Any) -> None:
        super().save(key, (key, data))

    def load(self, key: Any) -> Any:
        entry = super().load(key)
        if entry is None:
            return None
        # After a failed or concurrent write, the index can name the data file of another signature.
        stored_key, data = entry
        return data if stored_key == key else None


class _KernelCacheImpl(CompileResultCacheImpl):
    _locator_classes = (_KernelCacheLocator,)


class _KernelCache(FunctionCache):
    _impl_class = _KernelCacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # The directory is in the stamp too, because NUMBA_CACHE_LOCATOR_CLASSES overrides the locator.
        stamp = (self._impl.locator.get_source_stamp(), str(find_cache_directory()))
        self._cache_file = _ChecksummedCacheFile(self.cache_path, self._impl.filename_base, stamp)

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        with suppress(OSError):  # For example, the disk is full. The compiled kernel is still in memory.
            super().save_overload(signature, compile_result)


def enable_disk_cache(dispatcher: Any) -> None:
    """Cache the machine code of `dispatcher`, if there is a cache directory and its source is readable."""
    function = dispatcher.py_func
    if find_cache_directory() and hash_source_file(function.__code__.co_filename):
        dispatcher._cache = _KernelCache(function)

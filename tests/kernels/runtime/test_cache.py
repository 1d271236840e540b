"""The disk cache, with and without the Numba internals."""

import os
import runpy
from zipfile import ZipFile

import pytest

from kernels.runtime.compatibility import USES_NUMBA_INTERNALS, import_numba_internals
from tests.processes import run_python
from tests.support import ROOT

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX")
requires_internals = pytest.mark.skipif(not USES_NUMBA_INTERNALS, reason="tests the checksummed cache")

KERNEL_SOURCE = "from kernels.runtime.jit import kernel\n@kernel\ndef double(value): return 2 * value\n"
CALL_SOURCE = "from doubling import double\nassert double(2) == 4\n"
CORRUPTIONS = {
    "empty": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "zeroed": lambda content: bytes(len(content)),
    "one_bit_flipped": lambda content: content[:-20] + bytes([content[-20] ^ 1]) + content[-19:],
}


@pytest.fixture
def create_kernel(tmp_path, monkeypatch):
    """Return a function that defines one kernel again, with nothing compiled in memory."""
    monkeypatch.setattr(
        import_numba_internals("disk_cache"), "find_cache_directory", lambda: tmp_path / "cache"
    )
    path = tmp_path / "doubling.py"
    path.write_text(KERNEL_SOURCE)
    return lambda: runpy.run_path(str(path), run_name=__name__)["double"]


@requires_internals
@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("suffix", [".nbi", ".nbc"])
def test_corrupt_file_is_recompiled_and_replaced(create_kernel, tmp_path, suffix, corruption):
    create_kernel()(2)
    [path] = tmp_path.rglob(f"*{suffix}")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    recompiled = create_kernel()
    assert recompiled(2) == 4
    assert not recompiled.stats.cache_hits
    loaded = create_kernel()
    assert loaded(2) == 4
    assert loaded.stats.cache_hits


@pytest.mark.parametrize(("suffix", "corruption"), [(".nbi", "empty"), (".nbc", "truncated")])
def test_corrupt_file_is_replaced_without_the_internals(tmp_path, suffix, corruption):
    def call_kernel():
        environment = {"NUMBA_CACHE_DIR": tmp_path / "cache", "NUMBA_DEBUG_CACHE": 1}
        return run_python(CALL_SOURCE, tmp_path, RANKFILL_NUMBA_INTERNALS=0, **environment)

    (tmp_path / "doubling.py").write_text(KERNEL_SOURCE)
    call_kernel()
    [path] = tmp_path.rglob(f"*{suffix}")
    path.write_bytes(CORRUPTIONS[corruption](path.read_bytes()))
    call_kernel()
    assert "data saved" in call_kernel().stdout


@requires_internals
def test_data_file_of_another_signature_is_not_loaded(create_kernel, tmp_path):
    double = create_kernel()
    double(2)
    double(0.25)
    integer_path, float_path = sorted(tmp_path.rglob("*.nbc"))
    float_path.write_bytes(integer_path.read_bytes())
    assert create_kernel()(0.25) == 0.5


@requires_posix
def test_failed_writes_do_not_fail_the_call(tmp_path):
    (tmp_path / "doubling.py").write_text(KERNEL_SOURCE)
    prefix = (
        "import io, resource, signal, sys\n"
        "signal.signal(signal.SIGXFSZ, signal.SIG_IGN)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))\n"
        "sys.stderr = io.TextIOWrapper(io.FileIO('log', 'w'), write_through=True)\n"
    )
    run_python(prefix + CALL_SOURCE, tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


@requires_posix
def test_unknown_home_directory_disables_the_cache(tmp_path):
    (tmp_path / "doubling.py").write_text(KERNEL_SOURCE)
    prefix = "import pwd\npwd.getpwuid = {}.__getitem__\n"
    process = run_python(prefix + CALL_SOURCE, tmp_path, HOME=None, XDG_CACHE_HOME=None, NUMBA_CACHE_DIR=None)
    assert ("no cache can be written" in process.stderr) == USES_NUMBA_INTERNALS
    assert [path.name for path in tmp_path.iterdir()] == ["doubling.py"]


def test_kernel_without_a_source_file_is_compiled():
    namespace = {}
    exec(KERNEL_SOURCE, namespace)
    assert namespace["double"](2) == 4


def test_cache_key_covers_subpackages_in_a_zip_archive(tmp_path):
    archive_path = tmp_path / "application.pyz"
    caller = "from kernels.runtime.jit import kernel\nfrom kernels.nested.values import VALUE\n"
    caller += "@kernel\ndef get_value(): return VALUE\n"
    source = """
        from numba.core.event import install_recorder
        from caller import get_value

        with install_recorder("numba:compile") as recorder:
            print(get_value(), bool(recorder.buffer))
        """
    for value, expects_compilation in (1, True), (1, False), (2, True):
        with ZipFile(archive_path, "w") as archive:
            for path in (ROOT / "kernels").rglob("*.py"):
                archive.write(path, path.relative_to(ROOT))
            archive.writestr("kernels/nested/__init__.py", "")
            archive.writestr("kernels/nested/values.py", f"VALUE = {value}")
            archive.writestr("caller.py", caller)
        process = run_python(source, tmp_path, PYTHONPATH=archive_path, NUMBA_CACHE_DIR=tmp_path / "cache")
        result, was_compiled = process.stdout.split()
        assert int(result) == value
        if USES_NUMBA_INTERNALS:  # Numba's own cache does not support this archive.
            assert was_compiled == str(expects_compilation)

import pytest

from kernels.runtime import cache, compatibility
from tests.processes import run_python


def test_untested_numba_version_disables_the_internals(monkeypatch):
    monkeypatch.delenv("RANKFILL_NUMBA_INTERNALS", raising=False)
    monkeypatch.setattr(compatibility, "TESTED_NUMBA_VERSIONS", {(0, 1)})
    assert not compatibility._can_use_numba_internals()


@pytest.mark.parametrize(("setting", "expected"), [("0", False), (None, True)])
def test_environment_variable_decides_whether_the_internals_are_imported(tmp_path, setting, expected):
    """This also fails when the installed Numba is missing from `TESTED_NUMBA_VERSIONS`."""
    source = """
        import sys
        import algorithms.als

        print("kernels.runtime.internals" in sys.modules)
        """
    assert run_python(source, tmp_path, RANKFILL_NUMBA_INTERNALS=setting).stdout.strip() == str(expected)


def test_cache_key_depends_on_the_use_of_the_internals(monkeypatch):
    original_digest = cache._hash_kernel_sources()
    monkeypatch.setattr(cache, "USES_NUMBA_INTERNALS", not compatibility.USES_NUMBA_INTERNALS)
    assert cache._hash_kernel_sources() != original_digest

"""The table of public names, its stub, and the wheel."""

import ast
import shutil
import subprocess
import sys
from zipfile import ZipFile

import pytest

import rankfill
from kernels.runtime.compatibility import USES_NUMBA_INTERNALS
from rankfill.export.bundler import export_algorithm
from tests.processes import run_python
from tests.support import ROOT


def read_stub_modules(source):
    imports = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    return {alias.asname: node.module for node in imports for alias in node.names}


@pytest.fixture(scope="module")
def wheel_path(tmp_path_factory):
    """Build the wheel from a copy of the sources that has one more sub-package."""
    directory = tmp_path_factory.mktemp("project")
    for name in "rankfill", "algorithms", "kernels":
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in "pyproject.toml", "hatch_build.py", "README.md", "LICENSE":
        shutil.copy(ROOT / name, directory)
    (directory / "kernels/nested").mkdir()
    (directory / "kernels/nested/__init__.py").write_text("from kernels.runtime.jit import kernel\n")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel"], cwd=directory, check=True)
    return next(directory.glob("dist/*.whl"))


def test_stub_has_the_names_of_the_table():
    assert read_stub_modules((ROOT / "rankfill/__init__.pyi").read_bytes()) == rankfill._PUBLIC_MODULES


def test_wheel_has_the_stub_with_relocated_imports(wheel_path):
    with ZipFile(wheel_path) as wheel:
        modules = read_stub_modules(wheel.read("rankfill/__init__.pyi"))
    assert modules.keys() == rankfill._PUBLIC_MODULES.keys()
    assert all(module.startswith("rankfill.") for module in modules.values())


def test_wheel_solves_and_exports_as_a_zip_archive(wheel_path, tmp_path):
    source = """
        import sys
        sys.modules.update(algorithms=None, kernels=None)
        import rankfill, rankfill.kernels.nested
        from rankfill import *
        from rankfill.export.bundler import export_algorithm

        assert ".whl" in rankfill.__file__
        assert abs(svp([[1, 2], [2, None]], 1).filled()[1, 1] - 4) < 1e-4
        with open("exported.py", "w", encoding="utf-8") as file:
            file.write(export_algorithm("svp"))
        """
    run_python(source, tmp_path, PYTHONPATH=wheel_path, NUMBA_CACHE_DIR=tmp_path / "cache")
    assert (tmp_path / "exported.py").read_text(encoding="utf-8") == export_algorithm("svp")
    if USES_NUMBA_INTERNALS:  # Numba's own cache does not support this archive.
        assert list(tmp_path.glob("cache/**/*.nbc"))


def test_wheel_installs_only_the_rankfill_package(wheel_path):
    with ZipFile(wheel_path) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"rankfill"}


def test_installed_wheel_solves_and_exports_with_the_internals_deleted(wheel_path, tmp_path):
    site_directory = tmp_path / "site"
    with ZipFile(wheel_path) as wheel:
        wheel.extractall(site_directory)
    shutil.rmtree(site_directory / "rankfill/kernels/runtime/internals")
    source = f"""
        import sys
        sys.modules.update(algorithms=None, kernels=None)
        import rankfill
        from rankfill.export.bundler import export_algorithm

        assert rankfill.svp.__module__ == "rankfill.algorithms.svp"
        assert rankfill.__file__.startswith({str(site_directory)!r})
        assert abs(rankfill.svp([[1, 2], [2, None]], 1).filled()[1, 1] - 4) < 1e-4
        with open("exported.py", "w", encoding="utf-8") as file:
            file.write(export_algorithm("svp"))
        """
    run_python(source, tmp_path, PYTHONPATH=site_directory, NUMBA_CACHE_DIR=tmp_path / "cache")
    assert (tmp_path / "exported.py").read_text(encoding="utf-8") == export_algorithm("svp")
    assert list(tmp_path.glob("cache/**/*.nbc"))

"""Build hook that moves algorithms/ and kernels/ into rankfill in the wheel, as both names exist on PyPI."""

import re
from pathlib import Path
from shutil import copy
from tempfile import TemporaryDirectory
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

_RELOCATED_IMPORT = re.compile(r"^( *from )(algorithms|kernels)\b", re.MULTILINE)


def _copy_package(source_directory: Path, output_directory: Path) -> None:
    """Copy the modules and stubs of a package, and prefix its imports of the relocated packages."""
    for source_path in [*source_directory.rglob("*.py"), *source_directory.rglob("*.pyi")]:
        source = source_path.read_text(encoding="utf-8")
        output_path = output_directory / source_path.relative_to(source_directory)
        output_path.parent.mkdir(parents=True, exist_ok=True)
        output_path.write_text(_RELOCATED_IMPORT.sub(r"\1rankfill.\2", source), encoding="utf-8")


class RelocationHook(BuildHookInterface):
    """Assembles the package in a temporary directory. An editable install uses the checkout instead."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self.staging_directory = TemporaryDirectory()
        if version == "editable":
            return
        package_directory = Path(self.staging_directory.name)
        _copy_package(Path(self.root, "rankfill"), package_directory)
        for name in ("algorithms", "kernels"):
            _copy_package(Path(self.root, name), package_directory / name)
        (package_directory / "py.typed").touch()
        copy(Path(self.root, "LICENSE"), package_directory)  # Exported files include it.
        build_data["force_include"][str(package_directory)] = "rankfill"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self.staging_directory.cleanup()

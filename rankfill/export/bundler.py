"""Write one algorithm as a standalone file, or as a file that imports the installed rankfill."""

import ast
import sys
from collections.abc import Collection, Mapping
from importlib.resources import files
from itertools import groupby
from textwrap import fill
from typing import Any, cast

from algorithms import __name__ as algorithms_package
from rankfill import __all__ as public_names  # type: ignore[attr-defined]
from rankfill import __version__
from rankfill.export.ordering import order_statements
from rankfill.export.reachability import ReachableCode
from rankfill.export.source_index import SourceIndex
from rankfill.export.source_module import SourceModule

# A pathlib.Path, or a zipfile.Path in a zip archive.
_SOURCE_ROOT = cast(Any, files(algorithms_package)).parent
_HEADER_LINE_LENGTH = 100
# The classes of results and models keep all public methods. `Observed` is the input, and keeps its fields.
_DOCUMENTED_CLASSES = frozenset(public_names) - {"Observed"}


def list_algorithm_names() -> list[str]:
    """Return the names that `export_algorithm` and `export_linked_algorithm` accept."""
    return sorted(path.stem for path in (_SOURCE_ROOT / "algorithms").glob("[a-z]*.py"))


def export_algorithm(name: str) -> str:
    """Return the source of a file for the algorithm `name` that needs only NumPy, SciPy and Numba."""
    _check_algorithm_name(name)
    return bundle_algorithm(SourceIndex(_read_module_source), name, _DOCUMENTED_CLASSES)


def export_linked_algorithm(name: str) -> str:
    """Return the installed source of the algorithm `name`, whose imports suit this installation."""
    _check_algorithm_name(name)
    notice = (
        f"Exported from rankfill {__version__}. It imports internal modules of the installed rankfill, "
        "which can change in any release."
    )
    notice_comment = _render_comment(fill(notice, _HEADER_LINE_LENGTH))
    return "\n".join([_render_license(), notice_comment, _read_module_source(f"algorithms.{name}")])


def bundle_algorithm(index: SourceIndex, name: str, documented_classes: Collection[str]) -> str:
    """Return the function `name` of ``algorithms.<name>``, followed by the code that it can reach."""
    algorithm = index.load_module(f"algorithms.{name}")
    code = ReachableCode(index, documented_classes)
    code.include_names(algorithm, [name])
    public_function = cast(ast.FunctionDef, algorithm.find_binding(name))
    order = order_statements(index, code.statements, public_function)

    docstring = _render_docstring(name, algorithm.docstring)
    sections = ["\n".join([_render_license(), docstring, _render_imports(code.imports)])]
    sections += _render_sections(index, order.preceding, code, algorithm)
    sections.append(algorithm.detach_decorators(public_function))
    sections += _render_sections(index, order.following, code, algorithm)
    return "\n\n".join(sections)


def _render_sections(
    index: SourceIndex, statements: list[ast.stmt], code: ReachableCode, algorithm: SourceModule
) -> list[str]:
    """Return each run of `statements` from one module, with the docstring of the module as its heading."""
    sections: list[str] = []
    for module, section_statements in groupby(statements, index.modules_by_statement.__getitem__):
        source = module.render_source(section_statements, code.omitted_methods)
        if module is not algorithm:
            source = f"{_render_comment(f'---- {module.docstring}')}\n\n{source}"
        elif sections:  # The docstring of `algorithm` is already that of the file.
            source = f"# ---- The rest of the algorithm, which uses the code above on import.\n\n\n{source}"
        sections.append(source)
    return sections


def _check_algorithm_name(name: str) -> None:
    algorithm_names = list_algorithm_names()
    if name not in algorithm_names:
        raise ValueError(f"name must be one of {', '.join(algorithm_names)}, got {name!r}.")


def _read_module_source(module_name: str) -> str:
    return (_SOURCE_ROOT / f"{module_name.replace('.', '/')}.py").read_text(encoding="utf-8")


def _render_comment(text: str) -> str:
    return "".join(f"# {line}".rstrip() + "\n" for line in text.splitlines())


def _render_license() -> str:
    return _render_comment((_SOURCE_ROOT / "LICENSE").read_text(encoding="utf-8"))


def _render_docstring(name: str, docstring: str) -> str:
    """Return the module docstring of the standalone file."""
    notice = (
        f"Exported from rankfill {__version__}. It requires Python 3.14 or later, NumPy, SciPy and Numba. "
        f"`{name}` comes first, followed by the code that it uses. Definitions of the algorithm that need "
        "that code at import time come last."
    )
    string_prefix = "r" if "\\" in docstring else ""
    return f'{string_prefix}"""{docstring}\n\n{fill(notice, _HEADER_LINE_LENGTH)}\n"""\n'


def _render_imports(imports: Mapping[str | None, set[str]]) -> str:
    """Return the external imports: first the standard library, then other packages."""
    lines = [f"import {alias}" for alias in sorted(imports.get(None, ()))]
    for module_name in sorted(filter(None, imports)):
        lines.append(f"from {module_name} import {', '.join(sorted(imports[module_name]))}")
    standard_lines = []
    third_party_lines = []
    for line in lines:
        package = line.split()[1].partition(".")[0]
        if package in sys.stdlib_module_names:
            standard_lines.append(line)
        else:
            third_party_lines.append(line)
    return "\n".join([*standard_lines, "", *third_party_lines]) + "\n"

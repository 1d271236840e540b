"""The parsed modules of algorithms/ and kernels/, and the lookup of a name across them.

This relies on three rules, which tests/test_layout.py enforces: imports are at the top level, project imports
are not renamed, and top-level names are unique.
"""

import ast
from collections.abc import Callable
from importlib.resources import files

from rankfill.export.source_module import SourceModule


def _get_project_module(statement: ast.stmt | None) -> str | None:
    """Return the module in algorithms/ or kernels/ from which `statement` imports, if there is one."""
    if not isinstance(statement, ast.ImportFrom) or statement.module is None:
        return None
    module_name = statement.module.removeprefix("rankfill.")  # The wheel adds this prefix.
    return module_name if module_name.startswith(("algorithms.", "kernels.")) else None


class SourceIndex:
    """The modules that an algorithm imports. ``read_source(module_name)`` returns the text of each."""

    def __init__(self, read_source: Callable[[str], str]) -> None:
        self._read_source = read_source
        self._modules_by_name: dict[str, SourceModule] = {}
        # The module of each top-level statement, in an order in which Python can execute the statements.
        self.modules_by_statement: dict[ast.stmt, SourceModule] = {}
        replacements_path = files("rankfill.export") / "replacements.py"
        self._replacements = SourceModule(replacements_path.read_text(encoding="utf-8"))
        self._add_statements(self._replacements)

    def load_module(self, module_name: str) -> SourceModule:
        """Parse a module and the project modules that it imports."""
        if module_name not in self._modules_by_name:
            module = SourceModule(self._read_source(module_name))
            for statement in module.statements:
                dependency = _get_project_module(statement)
                if dependency is not None:
                    self.load_module(dependency)
            self._modules_by_name[module_name] = module
            self._add_statements(module)
        return self._modules_by_name[module_name]

    def _add_statements(self, module: SourceModule) -> None:
        self.modules_by_statement |= dict.fromkeys(module.statements, module)

    def resolve_name(self, module: SourceModule, name: str) -> ast.stmt | None:
        """Return the definition or external import of `name` in `module`, or None for a local or built-in."""
        statement = module.find_binding(name)
        project_module = _get_project_module(statement)
        if project_module is not None:
            return self.resolve_name(self.load_module(project_module), name)
        replacement = self._replacements.find_binding(name)
        if isinstance(statement, ast.FunctionDef) and isinstance(replacement, ast.FunctionDef):
            return replacement
        return statement

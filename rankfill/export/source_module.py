"""A parsed source file, from which the bundler selects top-level statements."""

import ast
from collections.abc import Container, Iterable
from itertools import pairwise
from typing import cast


def get_bound_names(statement: ast.stmt) -> list[str]:
    """Return the names that a top-level statement defines or imports."""
    targets: list[ast.AST]
    match statement:
        case ast.FunctionDef() | ast.ClassDef():
            return [statement.name]
        case ast.Import() | ast.ImportFrom():
            return [alias.asname or alias.name.partition(".")[0] for alias in statement.names]
        case ast.TypeAlias():
            return [statement.name.id]
        case ast.Assign():
            targets = [*statement.targets]
        case ast.AnnAssign():
            targets = [statement.target]
        case _:
            targets = [statement]
    nodes = [node for target in targets for node in ast.walk(target)]
    return [node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)]


def list_referenced_names(nodes: Iterable[ast.AST]) -> list[str]:
    """Return the identifier of each `ast.Name` within `nodes`."""
    return [child.id for node in nodes for child in ast.walk(node) if isinstance(child, ast.Name)]


def list_default_values(function: ast.FunctionDef) -> list[ast.AST]:
    """Return the default values of the parameters of `function`."""
    return [*function.args.defaults, *filter(None, function.args.kw_defaults)]


def list_evaluated_nodes(statement: ast.stmt) -> list[ast.AST]:
    """Return the parts of `statement` that its execution evaluates. Annotations and type aliases are lazy."""
    match statement:
        case ast.FunctionDef():
            return [*statement.decorator_list, *list_default_values(statement)]
        case ast.ClassDef():
            member_nodes = [node for member in statement.body for node in list_evaluated_nodes(member)]
            return [*statement.decorator_list, *statement.bases, *statement.keywords, *member_nodes]
        case ast.AnnAssign():
            return [] if statement.value is None else [statement.value]
        case ast.TypeAlias():
            return []
    return [statement]


def _is_docstring(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(ast.Constant(str())):
            return True
    return False


class SourceModule:
    """The top-level statements of a source file, with their text."""

    def __init__(self, source: str) -> None:
        tree = ast.parse(source)
        self.docstring = ast.get_docstring(tree) or ""
        self.statements = [statement for statement in tree.body if not _is_docstring(statement)]
        self._lines = source.split("\n")
        self._substituted_lines: dict[ast.stmt, list[str]] = {}
        self._bindings = {name: statement for statement in tree.body for name in get_bound_names(statement)}
        self._attribute_docstrings = {
            statement: successor for statement, successor in pairwise(tree.body) if _is_docstring(successor)
        }

    def find_binding(self, name: str) -> ast.stmt | None:
        """Return the statement that defines or imports `name`, or None if there is none."""
        return self._bindings.get(name)

    def detach_decorators(self, function: ast.FunctionDef) -> str:
        """Return `function` without decorators. `render_source` then renders it as their application."""
        lines = self._lines[function.lineno - 1 : function.end_lineno]
        if function.decorator_list:
            name = function.name
            lines.insert(0, f"# The decorators of `{name}` are applied below, in `{name} = ...`.")
            self._substituted_lines[function] = [
                f"{name} = {ast.unparse(decorator)}({name})"
                for decorator in reversed(function.decorator_list)
            ]
        return "\n".join(lines) + "\n"

    def render_source(self, statements: Iterable[ast.stmt], omitted_methods: Container[ast.stmt] = ()) -> str:
        """Return `statements`, each with its preceding comments and its attribute docstring."""
        lines: list[str] = []
        follows_definition = False
        for statement in statements:
            start = self._find_start_index(statement)
            is_definition = isinstance(statement, ast.FunctionDef | ast.ClassDef)
            if lines and (is_definition or follows_definition):
                lines += ["", ""]
            elif lines and not self._lines[start - 1]:
                lines.append("")
            lines += self._select_lines(statement, omitted_methods)
            follows_definition = is_definition
        return "\n".join(lines) + "\n"

    def _select_lines(self, statement: ast.stmt, omitted_methods: Container[ast.stmt]) -> list[str]:
        """Return the lines of `statement`, without `omitted_methods` and the lines that precede each."""
        if statement in self._substituted_lines:
            return self._substituted_lines[statement]
        lines = []
        start = self._find_start_index(statement)
        members = statement.body if isinstance(statement, ast.ClassDef) else []
        for predecessor, member in pairwise(members):
            if member in omitted_methods:
                lines += self._lines[start : predecessor.end_lineno]
                start = cast(int, member.end_lineno)
        stop = self._attribute_docstrings.get(statement, statement).end_lineno
        return lines + self._lines[start:stop]

    def _find_start_index(self, statement: ast.stmt) -> int:
        """Return the index of the first line of `statement`, including its decorators and comments."""
        decorators = getattr(statement, "decorator_list", [])
        start = min(node.lineno for node in [statement, *decorators]) - 1
        while start > 0 and self._lines[start - 1].startswith("#"):
            start -= 1
        return start

"""Order the statements of a standalone file, so that the algorithm comes first and the file imports.

The library's import order is valid. It remains valid if a definition moves to an earlier position that
follows everything that its execution can reach.
"""

import ast
from typing import NamedTuple

from rankfill.export.reachability import ReachableCode
from rankfill.export.source_index import SourceIndex
from rankfill.export.source_module import (
    get_bound_names,
    list_default_values,
    list_evaluated_nodes,
    list_referenced_names,
)


class StatementOrder(NamedTuple):
    """The statements before and after the public function, which is defined without its decorators.

    If it has decorators, it is also in `following`, at the position where they can be applied.
    """

    preceding: list[ast.stmt]
    following: list[ast.stmt]


def _find_prerequisites(index: SourceIndex, statement: ast.stmt, nodes: list[ast.AST]) -> set[ast.stmt]:
    """Return the top-level statements that `nodes`, which are parts of `statement`, can reach."""
    code = ReachableCode(index, keep_all_methods=True)
    code.include_names(index.modules_by_statement[statement], list_referenced_names(nodes))
    return code.statements - {statement}


def _list_import_time_nodes(statement: ast.stmt) -> list[ast.AST]:
    if isinstance(statement, ast.FunctionDef) and statement.decorator_list:
        return [statement]  # A decorator can call the function, and Numba's evaluate its annotations.
    return list_evaluated_nodes(statement)


def order_statements(
    index: SourceIndex, statements: set[ast.stmt], public_function: ast.FunctionDef
) -> StatementOrder:
    """Put `public_function` after what its defaults need, followed by the rest of its module.

    The statements of that module that need another module at import time, such as kernels, come last.
    """
    import_order = [statement for statement in index.modules_by_statement if statement in statements]
    prerequisites = _find_prerequisites(index, public_function, list_default_values(public_function))
    preceding = [statement for statement in import_order if statement in prerequisites]
    following = []
    remaining = statements - prerequisites
    if not public_function.decorator_list:
        remaining.remove(public_function)
    for statement in index.modules_by_statement[public_function].statements:
        is_definition = bool(get_bound_names(statement))  # Any other statement has a side effect.
        if statement not in remaining or not is_definition:
            continue
        if remaining.isdisjoint(_find_prerequisites(index, statement, _list_import_time_nodes(statement))):
            following.append(statement)
            remaining.remove(statement)
    following += [statement for statement in import_order if statement in remaining]
    return StatementOrder(preceding, following)

import ast

import pytest

from tests.support import ROOT


def read_functions(path):
    statements = ast.parse(path.read_bytes()).body
    return {statement.name: statement for statement in statements if isinstance(statement, ast.FunctionDef)}


def list_parameter_names(function):
    return [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]


REPLACEMENTS = read_functions(ROOT / "rankfill/export/replacements.py")


@pytest.fixture(scope="module")
def library_functions():
    functions = {}
    for path in (ROOT / "kernels").rglob("*.py"):
        functions |= read_functions(path)
    return functions


@pytest.mark.parametrize("name", REPLACEMENTS)
def test_replacement_matches_a_library_function(name, library_functions):
    assert list_parameter_names(REPLACEMENTS[name]) == list_parameter_names(library_functions[name])

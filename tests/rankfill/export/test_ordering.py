import ast

import pytest

from rankfill.export.source_module import get_bound_names
from tests.rankfill.export.bundling import bundle_sources, execute_source

SHARED = """
from functools import wraps
from inspect import signature
OFFSET = 1
class Base: ...
def add_offset(value):
    return value + OFFSET
def inspect_signature(function):
    signature(function)
    return function
def append_suffix(suffix):
    return lambda function: wraps(function)(lambda: function() + suffix)
"""
IMPORTS = """
from inspect import signature
from typing import NamedTuple
from kernels.shared import Base, add_offset, append_suffix, inspect_signature
"""


def list_definitions_in_order(algorithm):
    """Return the names that the export of `algorithm` defines, after checking that it can be imported."""
    source = bundle_sources(IMPORTS + algorithm, SHARED)
    execute_source(source)
    statements = [
        statement for statement in ast.parse(source).body if not isinstance(statement, ast.ImportFrom)
    ]
    return [name for statement in statements for name in get_bound_names(statement)]


@pytest.mark.parametrize(
    "definition", ["def helper(value: Base): ...", "class helper(NamedTuple):\n    value: Base", "helper = 1"]
)
def test_definition_that_needs_no_shared_code_at_import_time_follows_the_public_function(definition):
    names = list_definitions_in_order(f"{definition}\ndef solve(data: Base): return helper")
    assert names == ["solve", "helper", "Base"]


@pytest.mark.parametrize(
    "definition",
    [
        "helper = add_offset(1)",
        "def helper(*, value=add_offset(1)): ...",
        "@inspect_signature\ndef helper(): ...",
        "@signature\ndef helper(value: Base): ...",
        "class helper(Base): ...",
        "class helper:\n    value: int = add_offset(1)",
        "class helper:\n    def __init__(self, value=Base): ...",
        "def call_shared(): return add_offset(1)\nhelper = call_shared()",
    ],
)
def test_definition_that_needs_shared_code_at_import_time_comes_last(definition):
    names = list_definitions_in_order(f"{definition}\ndef solve(): return helper")
    assert (names[0], names[-1]) == ("solve", "helper")


def test_only_the_dependencies_of_its_defaults_precede_the_public_function():
    names = list_definitions_in_order("LOW = 0\nHIGH = add_offset(1)\ndef solve(high=HIGH): return LOW, Base")
    assert names == ["OFFSET", "add_offset", "HIGH", "solve", "LOW", "Base"]


DECORATED_ALGORITHM = """
PREFIX = "a"
@append_suffix("d")
def unused(): ...
@append_suffix("c")
@append_suffix("b")
def solve(prefix=PREFIX): return prefix
"""


def test_decorated_public_function_comes_first():
    names = list_definitions_in_order(DECORATED_ALGORITHM)
    assert names == ["PREFIX", "solve", "append_suffix", "solve", "solve"]


def test_decorators_of_the_public_function_are_applied_in_order():
    assert execute_source(bundle_sources(IMPORTS + DECORATED_ALGORITHM, SHARED))["solve"]() == "abc"

import pytest

from tests.rankfill.export.bundling import bundle_sources, execute_source

SHARED = '''
from dataclasses import dataclass
from functools import singledispatch
from json import JSONEncoder
from operator import methodcaller
from typing import Protocol, runtime_checkable

def compute_area():
    return 6

@runtime_checkable
class SupportsArea(Protocol):
    """A protocol."""
    def get_area(self): ...

class Base:
    """A base class."""
    def get_area(self):
        return compute_area()
    def _get_private(self):
        return 0

@dataclass
class Box(Base):
    size: int = 1
    def __post_init__(self):
        self.size = self._get_initial_size()
    def _get_initial_size(self):
        return 2
    def __neg__(self):
        return -self.size
    def negate(self):
        return -1
    __invert__ = negate

class Encoder(JSONEncoder):
    """The base class calls `default`."""
    def default(self, value):
        return 7

class OnlyMethods:
    def get_first(self): ...

class Unused: ...

@singledispatch
def describe(value):
    return "object"

@describe.register(int)
def _describe_integer(value):
    return "integer"

HANDLERS = []

def register_handler(target):
    return lambda handler: HANDLERS.append(handler.__name__)

@register_handler(Box)
def handle_box(): ...

@register_handler(Unused)
def handle_unused(): ...
'''
IMPORTED_NAMES = "Box, Encoder, HANDLERS, OnlyMethods, SupportsArea, describe, methodcaller"


def export_expression(expression, documented_classes=()):
    algorithm = f"from kernels.shared import {IMPORTED_NAMES}\ndef solve():\n    return {expression}\n"
    return execute_source(bundle_sources(algorithm, SHARED, documented_classes))


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("Box().get_area()", 6),
        ("Box().size", 2),
        ("-Box()", -2),
        ("~Box()", -1),
        ("getattr(Box(), 'get_area')()", 6),
        ("[hasattr(Box(), name) for name in ['get_area']]", [True]),
        ("getattr(Box(), f'get_{\"area\"}')()", 6),
        ("methodcaller('get_' + 'area')(Box())", 6),
        ("isinstance(Box(), SupportsArea)", True),
        ("isinstance(OnlyMethods(), SupportsArea)", False),
        ("Encoder().encode(object())", "7"),
        ("describe(1)", "integer"),
    ],
)
def test_indirectly_used_code_is_included(expression, expected):
    assert export_expression(expression)["solve"]() == expected


def test_unreached_method_is_omitted_with_its_callees():
    namespace = export_expression("Box()")
    assert not hasattr(namespace["Box"], "get_area")
    assert "compute_area" not in namespace


def test_documented_class_keeps_only_its_public_inherited_methods():
    box = export_expression("Box()", documented_classes={"Box"})["solve"]()
    assert box.get_area() == 6
    assert not hasattr(box, "_get_private")


def test_registration_is_included_only_if_its_target_is():
    assert export_expression("Box and HANDLERS")["solve"]() == ["handle_box"]

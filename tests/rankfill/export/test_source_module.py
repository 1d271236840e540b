import ast

import pytest

from rankfill.export.source_module import SourceModule, get_bound_names


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("type Pair[T] = tuple[T, T]", ["Pair"]),
        ("def identity[T](value: T) -> T: ...", ["identity"]),
        ("class Box[T]: ...", ["Box"]),
        ("LIMIT: int = 1", ["LIMIT"]),
        ("LOW, HIGH = 0, 1", ["LOW", "HIGH"]),
        ("SQUARES = [i * i for i in range(3)]", ["SQUARES"]),
        ("import os.path, numpy as np", ["os", "np"]),
    ],
)
def test_bound_names_of_a_statement(source, expected):
    assert get_bound_names(ast.parse(source).body[0]) == expected


def test_statement_is_rendered_with_its_own_comments_and_docstring():
    included = '# First line.\n#: Second line.\nINCLUDED = 1  # Trailing.\n"""Docstring."""\n'
    module = SourceModule(f'# Omitted.\nOMITTED = 0\n"""Omitted."""\n{included}\nLAST = 2\n')
    assert module.render_source([module.find_binding("INCLUDED")]) == included


def test_omitted_method_is_removed_with_its_decorators_and_comments():
    head = "class Box:\n    size: int  # Trailing.\n"
    omitted = "\n    # Omitted.\n    @property\n    def omitted(self):\n        return 0\n"
    tail = "\n    # Included.\n    def included(self):\n        return 1\n"
    module = SourceModule(head + omitted + tail)
    definition = module.find_binding("Box")
    assert module.render_source([definition], {definition.body[1]}) == head + tail

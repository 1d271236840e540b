"""Every ``while True`` yields in each iteration, so that the consumer's ``max_iter`` bounds it."""

import ast

import pytest

from tests.support import ROOT

# The functions with a loop that terminates for a reason that `yields_before_next_iteration` cannot detect.
EXEMPT_FUNCTIONS = {
    "_iterate_svp": "a retry halves eta, and eta <= 1 is never retried",
    "_iterate_soft_impute": "only the first iteration does not yield",
    "_iterate_tt_wopt": "the inner loop yields, and its generator is infinite",
    "_iterate_penalty_path": "the inner loop yields, and every stage has at least one iterate",
    "search_tt_ranks": "the validation error must decrease geometrically, and the shape bounds the ranks",
    "_fit_subset": "each iteration drops a candidate, and a single candidate has a positive weight",
}


def is_infinite_loop(node):
    """Return whether `node` is a ``while True``, or a ``for`` over ``count`` or ``cycle``."""
    if isinstance(node, ast.While):
        return isinstance(node.test, ast.Constant) and bool(node.test.value)
    if isinstance(node, ast.For) and isinstance(node.iter, ast.Call):
        return ast.unparse(node.iter.func).removeprefix("itertools.") in ("count", "cycle")
    return False


def can_skip_rest_of_iteration(node):
    """Return whether `node` has a ``continue`` or ``break`` that belongs to the enclosing loop."""
    if isinstance(node, ast.For | ast.While):
        return any(map(can_skip_rest_of_iteration, node.orelse))
    if isinstance(node, ast.Continue | ast.Break):
        return True
    return any(map(can_skip_rest_of_iteration, ast.iter_child_nodes(node)))


def yields_before_next_iteration(loop):
    """Return whether `loop` reaches an unconditional ``yield`` before any ``continue`` or ``break``."""
    for statement in loop.body:
        if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Yield):
            return True
        if is_infinite_loop(statement) and yields_before_next_iteration(statement):
            return True
        if can_skip_rest_of_iteration(statement):
            return False
    return False


def find_functions_with_unbounded_loops(source):
    """Return the names of the functions with an infinite loop that can repeat without yielding."""
    return {
        function.name
        for function in ast.walk(ast.parse(source))
        if isinstance(function, ast.FunctionDef)
        for node in ast.walk(function)
        if is_infinite_loop(node) and not yields_before_next_iteration(node)
    }


def test_infinite_loops_yield_in_each_iteration():
    function_names = set()
    for package in "algorithms", "kernels", "rankfill":
        for path in (ROOT / package).rglob("*.py"):
            function_names |= find_functions_with_unbounded_loops(path.read_bytes())
    assert function_names == set(EXEMPT_FUNCTIONS)


@pytest.mark.parametrize(
    ("loop", "is_reported"),
    [
        ("while True:\n  yield x", False),
        ("while True:\n  for y in x:\n   continue\n  yield x", False),
        ("while True:\n  x += 1", True),
        ("while True:\n  if x:\n   yield x", True),
        ("while True:\n  if x:\n   continue\n  yield x", True),
        ("while True:\n  yield from x", True),
        ("for k in count():\n  x += k", True),
    ],
)
def test_loop_that_can_repeat_without_yielding_is_reported(loop, is_reported):
    assert bool(find_functions_with_unbounded_loops(f"def solve(x):\n {loop}")) is is_reported

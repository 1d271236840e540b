import ast
import builtins
import re
import subprocess
import sys
from collections import Counter
from functools import cache
from symtable import symtable
from types import ModuleType

import numba.extending
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rankfill
from rankfill.cli.parser import main
from rankfill.export.bundler import export_algorithm, list_algorithm_names
from rankfill.export.source_module import get_bound_names
from tests.processes import run_python
from tests.support import SOLVERS, STRUCTURED, Solver

SOLVERS_BY_NAME = {solver.name: solver for solver in [*SOLVERS, *STRUCTURED, Solver("estimate_rank")]}
# An exported file compiles its kernels from scratch, so the others are compiled only with `-m slow`.
COMPILED_BY_DEFAULT = {"svt", "gaussian_em", "halrtc", "max_det", "totally_nonnegative"}
BLOCK_OTHER_PACKAGES = """
import sys
blocked_packages = "rankfill algorithms kernels tqdm threadpoolctl platformdirs pandas skimage"
sys.modules.update(dict.fromkeys(blocked_packages.split()))
"""
RUN_EXPORT = """
import numpy as np
from {name} import {name}
result = {name}(np.load("input.npy"), *{arguments}, progress=True)
np.save("output.npy", result if isinstance(result, int) else result.filled())
"""
PRIVATE_NUMBA_API = re.compile(
    r"numba\.(core|np)\.(?!cgutils import create_struct_proxy$)|numba\.(core|np) import"
    r"|pipeline_class|call_conv|no_cfunc_wrapper|\b_nrt\b|import_numba_internals",
    re.MULTILINE,
)

get_export = cache(export_algorithm)
for_each_algorithm = pytest.mark.parametrize("name", list_algorithm_names())


def collect_global_names(table):
    """Return the global names that a symbol table and its nested scopes reference."""
    symbols = table.get_symbols()
    names = {symbol.get_name() for symbol in symbols if symbol.is_global() and symbol.is_referenced()}
    return names.union(*map(collect_global_names, table.get_children()))


def list_top_level_names(source):
    return [name for statement in ast.parse(source).body for name in get_bound_names(statement)]


def get_output(result):
    return result if isinstance(result, int) else result.filled()


def list_public_members(value):
    return [name for name in dir(value) if not name.startswith("_")]


def assert_same_documented_members(result, expected, data):
    assert list_public_members(result) == list_public_members(expected)
    assert list_public_members(result.model) == list_public_members(expected.model)
    assert repr(result) == repr(expected)
    indices = [[0, length - 1] for length in expected.model.shape]
    assert_array_equal(result.predict(*indices), expected.predict(*indices))
    if hasattr(expected.model, "std"):
        assert_array_equal(result.std(*indices), expected.std(*indices))
    if hasattr(expected.model, "fold_in"):
        assert_array_equal(result.fold_in(data[:2]), expected.fold_in(data[:2]))


def convert_named_tuples(value, namespace):
    """Rebuild each named tuple in `value` with the class of the same name in `namespace`."""
    if not isinstance(value, tuple):
        return value
    items = [convert_named_tuples(item, namespace) for item in value]
    if type(value) is tuple:
        return tuple(items)
    return namespace[type(value).__name__](*items)


def load_with_library_kernels(name, monkeypatch):
    """Execute the exported file, with each kernel replaced by a call of the library's cached kernel."""
    getattr(rankfill, name)  # Import the library's modules.
    library_namespace = {}
    for module_name, library_module in list(sys.modules.items()):
        if module_name.startswith(("algorithms.", "kernels.")):
            library_namespace |= vars(library_module)
    module = ModuleType(f"exported_{name}")

    def forward_to_library(function):
        def call_kernel(*arguments, **keywords):
            # Numba specializes a kernel on the class of a named tuple.
            library_arguments = convert_named_tuples(arguments, library_namespace)
            result = library_namespace[function.__name__](*library_arguments, **keywords)
            return convert_named_tuples(result, vars(module))

        return call_kernel

    decorators = {"kernel": forward_to_library, "parallel_kernel": forward_to_library}
    vars(module).update(decorators)
    tree = ast.parse(get_export(name))
    tree.body = [
        statement for statement in tree.body if decorators.keys().isdisjoint(get_bound_names(statement))
    ]
    monkeypatch.setitem(sys.modules, module.__name__, module)
    with monkeypatch.context() as patch:
        # Registered overloads of the arithmetic operators would slow down all later compilation.
        patch.setattr(numba.extending, "overload", lambda *arguments, **options: lambda function: function)
        exec(compile(tree, module.__name__, "exec"), vars(module))
    return module


def test_every_export_imports_without_other_packages_and_defines_the_names_it_uses(tmp_path):
    program = BLOCK_OTHER_PACKAGES
    for name in list_algorithm_names():
        source = get_export(name)
        (tmp_path / f"{name}.py").write_text(source, encoding="utf-8")
        used_names = collect_global_names(symtable(source, name, "exec")) - set(dir(builtins))
        program += f"import {name}\n"
        program += f"undefined_names = {used_names} - set(vars({name}))\n"
        program += f"assert not undefined_names, ({name}, undefined_names)\n"
    (tmp_path / "check_exports.py").write_text(program, encoding="utf-8")
    run_python("import check_exports", tmp_path)


@for_each_algorithm
def test_export_binds_each_name_once(name):
    decorator_application = re.compile(rf"^{name} = .*\({name}\)$", re.MULTILINE)
    name_counts = Counter(list_top_level_names(decorator_application.sub("", get_export(name))))
    assert [bound_name for bound_name, count in name_counts.items() if count > 1] == []


@for_each_algorithm
def test_public_function_follows_the_imports_and_the_constants_of_its_defaults(name):
    statements = ast.parse(get_export(name)).body[1:]
    statements = [node for node in statements if not isinstance(node, ast.Import | ast.ImportFrom)]
    function_index = [getattr(node, "name", None) for node in statements].index(name)
    signature_names = {getattr(node, "id", None) for node in ast.walk(statements[function_index].args)}
    assert {
        bound for node in statements[:function_index] for bound in get_bound_names(node)
    } <= signature_names


@for_each_algorithm
def test_export_has_no_private_numba_api(name):
    assert PRIVATE_NUMBA_API.search(get_export(name)) is None


@for_each_algorithm
def test_export_with_library_kernels_reproduces_the_library_result(name, monkeypatch):
    solver = SOLVERS_BY_NAME[name]
    data = solver.make_problem()[1]
    exported_solver = getattr(load_with_library_kernels(name, monkeypatch), name)
    result = exported_solver(data, *solver.get_arguments(data))
    expected = solver(data)
    assert_array_equal(get_output(result), get_output(expected))
    if not isinstance(result, int):
        assert_same_documented_members(result, expected, data)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in COMPILED_BY_DEFAULT else pytest.mark.slow)
        for name in list_algorithm_names()
    ],
)
def test_compiled_export_reproduces_the_library_result(name, tmp_path):
    solver = SOLVERS_BY_NAME[name]
    data = solver.make_problem()[1]
    np.save(tmp_path / "input.npy", data)
    source = subprocess.check_output([sys.executable, "-m", "rankfill", "export", name])
    (tmp_path / f"{name}.py").write_bytes(source)
    program = RUN_EXPORT.format(name=name, arguments=solver.get_arguments(data))
    run_python(BLOCK_OTHER_PACKAGES + program, tmp_path)
    assert_allclose(np.load(tmp_path / "output.npy"), get_output(solver(data)), atol=1e-4)


def test_export_starts_with_the_license_and_the_version():
    source = get_export("svt")
    assert source.startswith("# MIT License")
    assert f"rankfill {rankfill.__version__}" in ast.get_docstring(ast.parse(source))


def test_export_omits_the_unused_definitions_of_a_module():
    assert "soft_impute_path" in vars(sys.modules[rankfill.soft_impute.__module__])
    exported_names = list_top_level_names(get_export("soft_impute"))
    assert "soft_impute" in exported_names
    assert "soft_impute_path" not in exported_names


def test_export_omits_the_kernels_of_other_algorithms():
    assert "take_cg_step" in list_top_level_names(get_export("riemannian_cg"))
    assert "take_cg_step" not in list_top_level_names(get_export("svt"))


def test_export_omits_unreached_methods_and_intrinsics():
    assert "def column_moments(" in get_export("svt")
    assert "def column_moments(" not in get_export("max_det")
    assert "add_outer" in list_top_level_names(get_export("als"))
    assert "add_outer" not in list_top_level_names(get_export("svt"))


@pytest.mark.parametrize("options", [[], ["--linked"]])
def test_unknown_name_exits_with_the_choices(options):
    with pytest.raises(SystemExit, match=r"^rankfill: name must be one of .*svt.*, got 'svd'"):
        main(["export", "svd", *options])

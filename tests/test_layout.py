"""The import directions between packages, and the rules on which `rankfill export` relies."""

import ast
from collections import Counter

import pytest

import rankfill
from rankfill.export.bundler import list_algorithm_names
from rankfill.export.source_module import get_bound_names
from tests.support import ROOT

BASE_KERNELS = {"kernels.runtime", "kernels.data", "kernels.linalg", "kernels.solver"}

# The packages that each package may import, besides itself.
ALLOWED_IMPORTS = {
    "kernels.runtime": set(),
    "kernels.data": {"kernels.runtime"},
    "kernels.linalg": {"kernels.runtime", "kernels.data"},
    "kernels.solver": {"kernels.runtime", "kernels.data", "kernels.linalg"},
    "kernels.matrix": BASE_KERNELS,
    "kernels.gaussian": BASE_KERNELS,
    "kernels.semidefinite": BASE_KERNELS,
    "kernels.distance": BASE_KERNELS,
    "kernels.factorization": {*BASE_KERNELS, "kernels.matrix"},
    "kernels.timeseries": {*BASE_KERNELS, "kernels.gaussian"},
    "kernels.image": {*BASE_KERNELS, "kernels.gaussian"},
    "kernels.spectral": {*BASE_KERNELS, "kernels.matrix", "kernels.factorization"},
    "kernels.tensor": {*BASE_KERNELS, "kernels.matrix", "kernels.factorization"},
    "kernels.recommender": {*BASE_KERNELS, "kernels.matrix", "kernels.factorization"},
    "algorithms": {"kernels"},
    "rankfill.preprocessing": {"kernels"},
    "rankfill.io": {"kernels", "rankfill.preprocessing"},
    "rankfill.export": {"kernels"},
    "rankfill.jobs": {"kernels"},
    "rankfill.diagnostics": {"kernels"},
    "rankfill.applications": {"kernels", "algorithms"},
    "rankfill.inpainting": {"kernels", "algorithms"},
    "rankfill.auto": {"kernels", "algorithms", "rankfill.preprocessing", "rankfill.jobs"},
    "rankfill.comparison": {"kernels", "rankfill.jobs"},
    "rankfill.estimators": {"kernels", "rankfill.auto", "rankfill.preprocessing"},
    "rankfill.serialization": {"kernels", "rankfill.auto", "rankfill.preprocessing", "rankfill.io"},
    "rankfill.cli": {"kernels", "algorithms", "rankfill"},
}
TOP_LEVEL_MODULES = {"kernels.__init__", "rankfill.__init__", "rankfill.__main__"}
PROJECT_PACKAGES = ["algorithms", "kernels", "rankfill", "experiments", "tests"]
INTERNALS_PACKAGE = "kernels.runtime.internals"


def parse_modules(*packages):
    """Return the syntax tree of each module under `packages`, by module name."""
    trees = {}
    for package in packages:
        for path in (ROOT / package).rglob("*.py"):
            module_name = ".".join(path.relative_to(ROOT).with_suffix("").parts)
            trees[module_name] = ast.parse(path.read_bytes())
    return trees


EXPORTABLE_MODULES = parse_modules("algorithms", "kernels")
MODULES = EXPORTABLE_MODULES | parse_modules("rankfill")


def is_within(name, packages):
    return any(name == package or name.startswith(f"{package}.") for package in packages)


def find_imports(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]


def list_imported_names(tree):
    """Return the qualified name of everything that `tree` imports, except metadata such as `__version__`."""
    names = []
    for node in find_imports(tree):
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        names += [prefix + alias.name for alias in node.names if not alias.name.startswith("__")]
    return names


def test_every_module_belongs_to_a_package_of_the_table():
    assert {name for name in MODULES if not is_within(name, ALLOWED_IMPORTS)} == TOP_LEVEL_MODULES


def test_modules_are_found_recursively():
    assert {"algorithms.als", "kernels.runtime.jit", "rankfill.io.tables.delimited"} <= MODULES.keys()


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_package_imports_only_the_allowed_packages(package):
    module_names = [name for name in MODULES if is_within(name, [package])]
    assert module_names
    allowed_packages = {package, *ALLOWED_IMPORTS[package]}
    violations = [
        (module_name, name)
        for module_name in module_names
        for name in list_imported_names(MODULES[module_name])
        if is_within(name, PROJECT_PACKAGES) and not is_within(name, allowed_packages)
    ]
    assert violations == []


def test_imports_are_absolute():
    for module_name, tree in MODULES.items():
        assert not any(getattr(node, "level", 0) for node in find_imports(tree)), module_name


def test_private_numba_api_is_imported_only_within_the_internals():
    private_packages = [INTERNALS_PACKAGE, "numba.core", "numba.np"]
    documented_names = {
        "numba.core.cgutils.create_struct_proxy",
        "numba.core.event.Listener",
        "numba.core.event.install_listener",
    }
    for module_name, tree in MODULES.items():
        if not is_within(module_name, [INTERNALS_PACKAGE]):
            names = {name for name in list_imported_names(tree) if is_within(name, private_packages)}
            assert names <= documented_names, module_name


def test_exportable_modules_import_at_the_top_level():
    for module_name, tree in EXPORTABLE_MODULES.items():
        assert all(node in tree.body for node in find_imports(tree)), module_name


def test_exportable_modules_import_project_definitions_under_their_own_names():
    for module_name, tree in EXPORTABLE_MODULES.items():
        for node in find_imports(tree):
            if any(is_within(name, PROJECT_PACKAGES) for name in list_imported_names(node)):
                assert isinstance(node, ast.ImportFrom), module_name
                assert node.module in EXPORTABLE_MODULES, module_name
                assert not any(alias.asname for alias in node.names), module_name


def test_top_level_names_are_unique():
    name_counts = Counter()
    for tree in EXPORTABLE_MODULES.values():
        for statement in tree.body:
            if not isinstance(statement, ast.Import | ast.ImportFrom):
                name_counts.update(get_bound_names(statement))
    assert name_counts["parallel_kernel"] == 1
    assert [name for name, count in name_counts.items() if count > 1] == []


@pytest.mark.parametrize("name", list_algorithm_names())
def test_algorithm_is_public_and_documents_its_export_command(name):
    assert f"rankfill export {name}" in " ".join(getattr(rankfill, name).__doc__.split())

import runpy

import pytest
from numpy.testing import assert_array_equal

import rankfill
from rankfill.cli.parser import main
from rankfill.export.bundler import export_linked_algorithm, list_algorithm_names
from rankfill.serialization.schema import SCHEMA_BY_CLASS
from tests.processes import run_python
from tests.support import ROOT, Solver

USER_KERNELS = """
from kernels.runtime.jit import jitable, kernel
from kernels.runtime.parallel import parallel_kernel

@jitable
def get_constant():
    return {constant}

@kernel
def call_serially():
    return get_constant()

@parallel_kernel
def fill_block(start, stop, output):
    output[start] = get_constant()

def run_kernels():
    output = np.zeros(1)
    fill_block(np.arange(2), output)
    return call_serially(), int(output[0])
"""


@pytest.mark.parametrize("name", list_algorithm_names())
def test_linked_export_is_the_license_and_the_module(name):
    source = export_linked_algorithm(name)
    assert source.startswith("# MIT License")
    assert source.endswith((ROOT / "algorithms" / f"{name}.py").read_text(encoding="utf-8"))


def test_no_stored_class_is_defined_in_an_algorithm():
    # A linked file would define its own copy, which `save` rejects.
    assert [stored for stored in SCHEMA_BY_CLASS if stored.__module__.startswith("algorithms.")] == []


def test_result_of_a_linked_export_can_be_saved_and_loaded(tmp_path):
    main(["export", "svt", "--linked", "-o", str(tmp_path / "edited_svt.py")])
    data = Solver("svt").make_problem()[1]
    result = runpy.run_path(str(tmp_path / "edited_svt.py"))["svt"](data)
    rankfill.save(result, tmp_path / "result.npz")
    assert_array_equal(rankfill.load(tmp_path / "result.npz").filled(), rankfill.svt(data).filled())


def test_linked_export_can_be_imported_after_it_ran_as_an_unregistered_module(tmp_path):
    source = export_linked_algorithm("svt") + USER_KERNELS.format(constant=1)
    (tmp_path / "edited_svt.py").write_text(source, encoding="utf-8")
    program = """
        from importlib.util import module_from_spec, spec_from_file_location
        spec = spec_from_file_location("unregistered", "edited_svt.py")
        module = module_from_spec(spec)
        spec.loader.exec_module(module)
        assert module.call_serially() == 1
    """
    run_python(program, tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache")
    program = "import edited_svt; assert edited_svt.call_serially() == 1"
    run_python(program, tmp_path, NUMBA_CACHE_DIR=tmp_path / "cache")


@pytest.mark.parametrize("uses_internals", ["1", pytest.param("0", marks=pytest.mark.slow)])
def test_kernel_cache_detects_an_edit_of_a_linked_export(uses_internals, tmp_path):
    environment = {"NUMBA_CACHE_DIR": tmp_path / "cache", "RANKFILL_NUMBA_INTERNALS": uses_internals}
    for constant in [1, 2]:
        source = export_linked_algorithm("svt") + USER_KERNELS.format(constant=constant)
        (tmp_path / "edited_svt.py").write_text(source, encoding="utf-8")
        process = run_python("import edited_svt; print(*edited_svt.run_kernels())", tmp_path, **environment)
        assert process.stdout == f"{constant} {constant}\n"
        assert list((tmp_path / "cache").rglob("edited_svt.*.nbc"))

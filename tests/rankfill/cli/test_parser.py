"""Exit statuses and imports of the command line."""

import re
import subprocess
import sys

import pytest

from rankfill.cli import export, main
from tests.support import ROOT


@pytest.mark.parametrize("wrapper_type", [None, SystemError, ImportError])
def test_interrupt_exits_with_130(monkeypatch, wrapper_type):
    def raise_interrupt(name):
        if wrapper_type is None:
            raise KeyboardInterrupt
        raise wrapper_type from KeyboardInterrupt()

    monkeypatch.setattr(export, "export_algorithm", raise_interrupt)
    with pytest.raises((SystemExit, KeyboardInterrupt)) as raised:
        main(["export", "svp"])
    assert raised.value.args == (130,)


def test_invalid_arguments_exit_with_2_and_one_line(capsys):
    with pytest.raises(SystemExit) as raised:
        main(["fill", "in.csv"])
    assert raised.value.code == 2
    assert re.fullmatch(r"rankfill fill: .*--output.*\n", capsys.readouterr().err)


def test_help_imports_neither_numpy_nor_numba():
    program = """
import sys
sys.modules.update(numpy=None, numba=None)
from rankfill.cli import main
main(["--help"])
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True)
    assert "inpaint" in output

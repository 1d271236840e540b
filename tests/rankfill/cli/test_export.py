"""The outputs of ``rankfill export``."""

import os
import subprocess
import sys

import pytest

from rankfill.cli import main
from rankfill.export.bundler import export_algorithm
from tests.support import ROOT


def test_export_writes_output_file(tmp_path):
    main(["export", "svp", "-o", str(tmp_path / "svp.py")])
    assert (tmp_path / "svp.py").read_bytes() == export_algorithm("svp").encode()


@pytest.mark.skipif(os.name != "posix", reason="needs resource limits")
@pytest.mark.parametrize("unbuffered", ["", "1"])
def test_export_reports_truncated_standard_output(tmp_path, unbuffered):
    size_limit = len(export_algorithm("svp").encode()) - 10
    program = f"""
import resource
from rankfill.cli import main
resource.setrlimit(resource.RLIMIT_FSIZE, ({size_limit}, {size_limit}))
main(["export", "svp"])
"""
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    with (tmp_path / "svp.py").open("wb") as stream:
        result = subprocess.run(
            [sys.executable, "-B", "-c", program],
            cwd=ROOT,
            env=environment,
            stdout=stream,
            stderr=subprocess.PIPE,
        )
    assert result.returncode == 1
    assert len(result.stderr.splitlines()) == 1

"""Run Python source in a new interpreter."""

import os
import subprocess
import sys
from textwrap import dedent

from tests.support import ROOT

TIMEOUT_SECONDS = 300


def run_python(source, working_directory, **environment_overrides):
    """Assert that `source` exits with status 0, and return the process. None unsets a variable."""
    environment = os.environ | {"PYTHONPATH": ROOT} | environment_overrides
    process = subprocess.run(
        [sys.executable, "-B", "-c", dedent(source)],
        cwd=working_directory,
        env={name: str(value) for name, value in environment.items() if value is not None},
        capture_output=True,
        text=True,
        timeout=TIMEOUT_SECONDS,
    )
    assert process.returncode == 0, process.stderr
    return process

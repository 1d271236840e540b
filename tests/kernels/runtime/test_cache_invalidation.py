"""The disk cache is keyed by all kernel sources, not only by the file of the cached function."""

import os
import shutil
import subprocess
import sys

from tests.support import ROOT


def test_editing_callee_in_another_file_invalidates_cache(tmp_path):
    package_directory = shutil.copytree(
        ROOT / "kernels", tmp_path / "kernels", ignore=shutil.ignore_patterns("__pycache__")
    )
    header = "from kernels.runtime.jit import kernel\n"
    caller_source = "from kernels.callee import get_value\n@kernel\ndef call(): return get_value()"
    (package_directory / "caller.py").write_text(header + caller_source)
    command = [sys.executable, "-B", "-c", "from kernels.caller import call; print(call())"]
    environment = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    for value in (1, 2):
        (package_directory / "callee.py").write_text(f"{header}@kernel\ndef get_value(): return {value}")
        assert int(subprocess.check_output(command, cwd=tmp_path, env=environment)) == value
    assert list(tmp_path.glob("cache/**/caller*.nbc"))

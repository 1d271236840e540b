import pytest

import _script


@pytest.fixture(autouse=True)
def figures_directory(tmp_path, monkeypatch):
    """Redirect the default output directory, and disable the rsparse peer."""
    monkeypatch.delenv("RSCRIPT", raising=False)
    monkeypatch.setattr(_script, "FIGURES_DIRECTORY", tmp_path / "figures")
    return tmp_path / "figures"

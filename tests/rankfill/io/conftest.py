import pytest


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """Run each test in its own empty directory."""
    monkeypatch.chdir(tmp_path)

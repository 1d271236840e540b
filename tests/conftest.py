"""The Hypothesis profile and the fixtures of all tests."""

import os
from pathlib import Path

import pooch
import pytest
from hypothesis import settings

settings.register_profile("rankfill", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("rankfill")


@pytest.fixture(autouse=True)
def disable_downloads(monkeypatch):
    """Make every download raise ConnectionError."""

    def raise_connection_error(url, *args, **kwargs):
        raise ConnectionError(f"tests do not download {url}")

    monkeypatch.setattr(pooch, "retrieve", raise_connection_error)


@pytest.fixture
def data_folder(monkeypatch):
    """Return the directory of the third-party data sets, or skip the test if it does not exist."""
    directory = Path(os.environ.get("RANKFILL_DATA") or Path(__file__).parents[2] / "shared/data")
    if not (directory / "images").is_dir():
        pytest.skip("requires the third-party data: set RANKFILL_DATA to its directory")
    monkeypatch.setenv("RANKFILL_DATA", str(directory))
    return directory

"""Stored names do not change.

``saved/`` has one file of each model class for each format version, and their expected estimates.
"""

import json
from dataclasses import fields
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import rankfill
from kernels.spectral.measurement_operators import LinearMeasurements
from rankfill import load, save
from rankfill.serialization.npz import FORMAT_VERSION
from rankfill.serialization.schema import MODELS, SCHEMA_BY_CLASS, STORED_CLASSES

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"
FORMAT_1_FILES = sorted(path for path in SAVED_DIRECTORY.glob("1/*.npz") if path.stem != "expected")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
@pytest.mark.parametrize("model_class", MODELS, ids=lambda model_class: model_class.__name__)
def test_saved_file_loads_and_round_trips(model_class, version, tmp_path):
    stored_name = SCHEMA_BY_CLASS[model_class].stored_name
    fit = load(SAVED_DIRECTORY / f"{version}/{stored_name}.npz")
    save(fit, tmp_path / "again")
    with np.load(SAVED_DIRECTORY / f"{version}/expected.npz") as expected:
        for loaded in fit, load(tmp_path / "again"):
            assert type(loaded.model) is model_class
            assert_allclose(loaded.to_dense(), expected[stored_name], atol=1e-4)
            assert loaded.history.residual.size == loaded.n_iter > 0


def test_format_1_table_keeps_labels_and_report():
    fit = load(SAVED_DIRECTORY / "1/Blend.npz")
    filled = fit.filled()
    assert list(filled.columns) == ["site", "a", "b", "c"]
    assert filled.index[1] == pd.Timestamp("2024-01-02")
    assert fit.fold_in(filled[:2].assign(b=np.nan)).notna().all(axis=None)
    assert fit.report.error < fit.report.mean_error


def test_schema_lists_every_public_model():
    public = [getattr(rankfill, name) for name in rankfill.__all__]
    assert {member for member in public if hasattr(member, "compute_magnitude")} == set(MODELS)


def collect_names(node, prefix=()):
    """Return the path of keys to every key in a JSON tree."""
    if isinstance(node, list):
        return {name for item in node for name in collect_names(item, prefix)}
    names = set()
    if isinstance(node, dict):
        for key, child in node.items():
            names |= {(*prefix, key), *collect_names(child, (*prefix, key))}
    return names


def read_names(path):
    with np.load(path) as archive:
        return collect_names(json.loads(archive["tree"].tobytes()))


@pytest.mark.parametrize("path", FORMAT_1_FILES, ids=lambda path: path.stem)
def test_format_1_file_is_saved_again_with_the_same_names(path, tmp_path):
    save(load(path), tmp_path / "again.npz")
    assert read_names(tmp_path / "again.npz") == read_names(path)


@pytest.mark.parametrize("entry", STORED_CLASSES, ids=lambda entry: entry.stored_name)
def test_schema_lists_every_field(entry):
    assert sorted(entry.attributes.values()) == sorted(field.name for field in fields(entry.python_class))


def test_format_1_operator_fit_is_loaded():
    rng = np.random.default_rng(0)
    expected = np.outer(rng.normal(size=6), rng.normal(size=5))
    fit = load(SAVED_DIRECTORY / "1/Measured.npz")
    assert type(fit.observed) is LinearMeasurements
    assert fit.observed.measurements.shape == (24,)
    assert_allclose(fit.filled(), expected, atol=1e-5)

"""`save` and `load`: round trips and invalid files."""

import json
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

import rankfill
from rankfill import als, complete, load, observe, save
from tests.support import make_low_rank_problem

SAVED_DIRECTORY = Path(__file__).parents[1] / "saved"


@pytest.mark.parametrize(
    "index",
    [
        pd.RangeIndex(5, 45, 2, name="n"),
        pd.date_range("2024", periods=20, tz="Europe/Oslo"),
        pd.period_range("2024", periods=20, freq="M"),
        pd.MultiIndex.from_product([["é", "007"], range(10)], names=["site", 3]),
        pd.CategoricalIndex(list("ab") * 10),
        pd.Index([*range(19), "last"]),
    ],
    ids=lambda index: type(index).__name__,
)
def test_labels_non_numeric_columns_and_report_round_trip(index, tmp_path):
    _, incomplete = make_low_rank_problem(20, 4, 1, 0.9)
    frame = pd.DataFrame(incomplete, index).assign(
        text="=1", day=pd.Timestamp("2020-02-02"), n=pd.array([None, *range(19)], "Int64")
    )
    fit = complete(frame, time=False)
    save(fit, tmp_path / "fit.npz")
    loaded = load(tmp_path / "fit.npz")
    pd.testing.assert_frame_equal(loaded.filled(), fit.filled())
    assert str(loaded.report) == str(fit.report)


@pytest.fixture
def observed_sales():
    sales = pd.DataFrame({"shop": list("aabbc"), "month": [1, 2, 1, 2, 1], "units": [1, 2, 2, 4, 3]})
    return observe(sales, columns=("shop", "month", "units"))


def test_loaded_result_predicts_by_id(observed_sales, tmp_path):
    fit = als(observed_sales, 1)
    save(fit, tmp_path / "fit.npz")
    assert load(tmp_path / "fit.npz").predict("c", 2) == fit.predict("c", 2)


def test_loaded_model_is_a_valid_warm_start(observed_sales, tmp_path):
    fit = als(observed_sales, 1)
    save(fit.model, tmp_path / "model.npz")
    restarted = als(observed_sales, 1, start=load(tmp_path / "model.npz"))
    assert_array_equal(restarted.filled(), als(observed_sales, 1, start=fit).filled())


@pytest.mark.parametrize(
    ("tree", "arrays", "message"),
    [
        ({"rankfill": 99}, {}, r"format 99.*Upgrade"),
        ({"rankfill": 1, "content": {"array": "a0"}}, {"a0": np.array([print])}, "allow_pickle"),
        ({"rankfill": 1, "content": {"Path": {}}}, {}, "not written by rankfill"),
    ],
    ids=["later format", "pickled array", "unknown class"],
)
def test_unsupported_content_raises_value_error(tree, arrays, message, tmp_path):
    np.savez(tmp_path / "fit.npz", tree=np.frombuffer(json.dumps(tree).encode(), np.uint8), **arrays)
    with pytest.raises(ValueError, match=message):
        load(tmp_path / "fit.npz")


def test_truncated_file_raises_value_error(tmp_path):
    (tmp_path / "fit.npz").write_bytes((SAVED_DIRECTORY / "1/LowRank.npz").read_bytes()[:-100])
    with pytest.raises(ValueError, match="is corrupt"):
        load(tmp_path / "fit.npz")


def test_saving_an_array_raises_type_error(tmp_path):
    with pytest.raises(TypeError, match="solver's result"):
        save(np.eye(2), tmp_path / "fit.npz")


def test_corrupt_byte_raises_value_error_or_changes_nothing(tmp_path):
    path = tmp_path / "model.npz"
    # zipfile reads a short member at once, and so verifies its checksum whatever its header declares.
    model = rankfill.LowRank(np.arange(1200.0).reshape(600, 2), np.eye(2))
    save(model, path)
    original = path.read_bytes()
    for offset in [*range(400), *range(len(original) - 300, len(original))]:
        for bit in (0x01, 0x20):
            content = bytearray(original)
            content[offset] ^= bit
            path.write_bytes(content)
            try:
                loaded = load(path)
            except ValueError:
                continue
            assert_array_equal(loaded.left, model.left, strict=True)
            assert_array_equal(loaded.right, model.right, strict=True)


@pytest.mark.parametrize("row_count", [1, 10**15])
def test_array_header_with_wrong_shape_raises_value_error(row_count, tmp_path):
    with ZipFile(tmp_path / "fit.npz", "w") as archive, archive.open("tree.npy", "w") as member:
        header = {"descr": "|u1", "fortran_order": False, "shape": (row_count,)}
        np.lib.format.write_array_header_1_0(member, header)
        member.write(b"{}")
    with pytest.raises(ValueError, match="declares"):
        load(tmp_path / "fit.npz")


def test_invalid_row_offsets_raise_value_error(tmp_path):
    fit = load(SAVED_DIRECTORY / "1/LowRank.npz")
    save(replace(fit, observed=replace(fit.observed, indptr=fit.observed.indptr[::-1])), tmp_path / "fit.npz")
    with pytest.raises(ValueError, match="row offsets"):
        load(tmp_path / "fit.npz")

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rankfill import LowRank, diagnose, incoherence


def test_incoherence_of_constant_matrix_is_one():
    assert incoherence(np.ones((6, 9))) == pytest.approx((1, 1))


def test_incoherence_of_single_entry_is_matrix_size():
    assert incoherence(np.diag([1] + [0] * 7)) == pytest.approx((8, 8))


@given(st.integers(4, 60), st.integers(4, 60), st.integers(1, 4))
def test_incoherence_matches_projectors_and_polar_factor(row_count, column_count, rank):
    rng = np.random.default_rng(row_count * column_count)
    model = LowRank(rng.standard_normal((row_count, rank)), rng.standard_normal((column_count, rank)))
    matrix = model.to_dense()
    inverse = np.linalg.pinv(matrix, 1e-10)
    values, vectors = np.linalg.eigh(matrix.T @ matrix)
    mu0 = (
        max(
            row_count * (matrix @ inverse).diagonal().max(),
            column_count * (inverse @ matrix).diagonal().max(),
        )
        / rank
    )
    polar = matrix @ (vectors[:, -rank:] / np.sqrt(values[-rank:])) @ vectors[:, -rank:].T
    for representation in matrix, model:
        assert incoherence(representation) == pytest.approx(
            (mu0, np.sqrt(row_count * column_count / rank) * np.abs(polar).max())
        )


@pytest.mark.parametrize(
    ("matrix", "message"), [([[1, np.nan]], "no missing"), ([1, 2], "must be a matrix"), ([[0]], "zeros")]
)
def test_incoherence_rejects_invalid_matrix(matrix, message):
    with pytest.raises(ValueError, match=message):
        incoherence(matrix)


def test_diagnose_reports_counts_and_undersampled_labels(capsys):
    matrix = np.full((7, 6), np.nan)
    matrix[:3, :3] = 1
    matrix[3:6, 3:5] = 1
    matrix[6, 4] = 1
    report = diagnose(pd.DataFrame(matrix, columns=list("abcdef")), 2)
    assert (report.entry_count, report.degrees_of_freedom, report.component_count) == (16, 22, 2)
    assert (report.undersampled_rows.tolist(), report.undersampled_columns.tolist()) == ([6], [5])
    text = capsys.readouterr().out
    for expected_text in (
        "0.73",
        "1: 'f'",
        "fewer entries than degrees of freedom",
        f"{2 * 7 * np.log(7):.1e}",
    ):
        assert expected_text in text

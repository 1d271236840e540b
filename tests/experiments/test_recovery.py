"""The threshold search, the ranking scores, and users' methods in the recovery scripts."""

import numpy as np
import pandas as pd
import pytest

import condition_number
import example62_7_solvers
from _recovery import find_min_fractions
from movielens_ranking import score_recommendations

USER_METHODS = """
import numpy as np

def shrink(data, rank):
    for _ in range(rank):
        yield np.nan_to_num(data)

def fail(data):
    raise KeyError("message")
"""


@pytest.fixture
def methods_path(tmp_path):
    path = tmp_path / "mine.py"
    path.write_text(USER_METHODS)
    return path


@pytest.mark.parametrize("thresholds", [[0.45, 0, 2, 0.85, 0.15], [2, 2, 0.15, 0, 0.85]])
def test_search_matches_exhaustive_search(thresholds):
    fractions = [index / 10 for index in range(1, 10)]
    expected = [min((f for f in fractions if f > threshold), default=np.nan) for threshold in thresholds]
    actual = find_min_fractions(lambda fraction, seed: fraction > thresholds[seed], fractions, range(5))
    np.testing.assert_array_equal(actual, expected)


def test_ranking_scores_match_their_definitions():
    scores = score_recommendations(np.arange(10)[None], pd.Series([[0, 2, 77]]))
    assert scores == pytest.approx([0.2, 2 / 3, 1.5 / (1.5 + 1 / np.log2(3))])


def test_convergence_script_traces_a_user_method_with_the_rank(methods_path, tmp_path):
    example62_7_solvers.main(["--quick", "--out", str(tmp_path), "--methods", f"{methods_path}:shrink"])
    table = pd.read_csv(tmp_path / "example62_7_solvers.csv")
    assert table[["method", "iteration"]].to_numpy().tolist() == [["shrink", 1], ["shrink", 2]]


def test_recovery_script_runs_any_algorithm_beside_a_failing_method(methods_path, tmp_path, capsys):
    condition_number.main(["--quick", "--out", str(tmp_path), "--methods", "men", f"{methods_path}:fail"])
    errors = pd.read_csv(tmp_path / "condition_number.csv").groupby("method")["relative_error"]
    assert errors.count().to_dict() == {"men": 2, "fail": 0}
    assert "KeyError: 'message'" in capsys.readouterr().err

import pickle
from itertools import combinations

import cvxpy as cp
import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.linalg import det, eigvalsh, inv, matrix_rank
from numpy.testing import assert_allclose
from scipy.linalg import hilbert
from scipy.sparse import diags_array

from example62_1_max_det import PATH, make_cycle
from insurance_correlation import KNOWN
from kernels.semidefinite.feasibility import PartialCorrelationMatrix
from rankfill import (
    ConvergenceWarning,
    Dense,
    NoCompletionError,
    max_det,
    min_rank_psd,
    observe,
    symmetric_low_rank,
    totally_nonnegative,
)
from tests.support import compute_missing_entry_error, make_gram_problem


@st.composite
def graphs(draw, chordal=False):
    size = draw(st.integers(1, 14))
    seed = draw(st.integers(0, 2**32 - 1))
    graph = nx.gnp_random_graph(size, draw(st.floats(0, 0.8)), seed)
    if chordal:
        graph, _ = nx.complete_to_chordal_graph(graph)
    is_observed = nx.to_numpy_array(graph, range(size)) + np.eye(size) > 0
    return graph, is_observed, np.random.default_rng(seed)


def assert_valid_certificate(error, matrix):
    certificate = error.certificate.toarray()
    assert eigvalsh(certificate)[0] > -1e-12 * certificate.max()
    assert not certificate[np.isnan(matrix)].any()
    assert np.nansum(certificate * matrix) < 0


def test_max_det_matches_textbook_path_example():
    assert_allclose(max_det(PATH).predict([0, 1, 0], [2, 3, 3]), [2 / 3, 1 / 2, 1 / 6])


def test_max_det_matches_textbook_cycle_example():
    assert max_det(make_cycle(0.8, 0.8)).predict(0, 2) == pytest.approx(0.7369, abs=5e-5)


def test_max_det_matches_insurance_determinant():
    assert det(max_det(KNOWN).filled()) == pytest.approx(0.0273482, abs=5e-8)


@given(graphs())
def test_chordality_matches_networkx(case):
    graph, is_observed, _ = case
    assert PartialCorrelationMatrix(np.where(is_observed, 1.0, np.nan)).pattern.is_chordal == nx.is_chordal(
        graph
    )


@given(st.one_of(graphs(), graphs(chordal=True)))
def test_max_det_inverse_is_zero_at_missing_entries(case):
    _, is_observed, rng = case
    factor = rng.standard_normal((len(is_observed), 20)) * rng.lognormal(size=(len(is_observed), 1))
    result = max_det(np.where(is_observed, factor @ factor.T, np.nan))
    deviations = np.linalg.norm(factor, axis=1)
    scales = np.outer(deviations, deviations)
    matrix = result.to_dense() / scales
    assert eigvalsh(matrix)[0] > 0
    assert_allclose(matrix[is_observed], (factor @ factor.T / scales)[is_observed], atol=1e-8)
    assert_allclose(inv(matrix)[~is_observed], 0, atol=1e-9)
    for i, j in rng.integers(len(matrix), size=(20, 2)):
        assert result.predict(i, j) / scales[i, j] == pytest.approx(matrix[i, j], abs=1e-12)


@pytest.mark.filterwarnings("ignore::rankfill.UndeterminedWarning")
@given(graphs(chordal=True), st.integers(1, 5))
def test_singular_blocks_are_completed_at_minimum_rank(case, rank):
    graph, is_observed, rng = case
    factor = rng.standard_normal((len(is_observed), rank))
    factor[rng.integers(len(factor))] = factor[0] * rng.integers(2)
    min_rank = max(matrix_rank(factor[clique]) for clique in nx.find_cliques(graph))
    for solve in max_det, min_rank_psd:
        matrix = solve(np.where(is_observed, factor @ factor.T, np.nan)).to_dense()
        assert eigvalsh(matrix)[0] > -1e-8
        assert_allclose(matrix[is_observed], (factor @ factor.T)[is_observed], atol=1e-8)
    assert matrix_rank(matrix, 1e-8) == min_rank


@pytest.mark.parametrize("seed", range(12))
def test_max_det_solution_and_feasibility_match_cvxpy(seed):
    rng = np.random.default_rng(seed)
    matrix = np.triu(np.where(rng.random((7, 7)) < 0.45, rng.uniform(-0.9, 0.9, (7, 7)), np.nan), 1)
    matrix = matrix + matrix.T + np.eye(7)
    variable = cp.Variable((7, 7), symmetric=True)
    margin = cp.Variable()
    constraints = [variable[~np.isnan(matrix)] == matrix[~np.isnan(matrix)]]
    if cp.Problem(cp.Maximize(margin), [*constraints, variable >> margin * np.eye(7)]).solve(cp.CLARABEL) > 0:
        cp.Problem(cp.Maximize(cp.log_det(variable)), constraints).solve(cp.CLARABEL)
        assert_allclose(max_det(matrix).to_dense(), variable.value, atol=2e-4)
    else:
        with pytest.raises(NoCompletionError) as caught:
            max_det(matrix)
        assert_valid_certificate(caught.value, matrix)


def test_max_det_with_conjugate_gradients_meets_optimality_conditions():
    rng = np.random.default_rng(0)
    truth = np.corrcoef(rng.standard_normal((70, 90)))
    is_observed = np.triu(rng.random((70, 70)) < 0.7) | np.eye(70, dtype=bool)
    matrix = max_det(np.where(is_observed, truth, np.nan)).to_dense()
    assert_allclose(matrix[is_observed], truth[is_observed], atol=1e-8)
    assert_allclose(inv(matrix)[~(is_observed | is_observed.T)], 0, atol=1e-9)


def test_max_det_completes_singular_block_in_nonchordal_pattern():
    matrix = make_cycle(0.5, 1.0)
    assert_allclose(max_det(matrix).to_dense()[0], [1, 0.5, 0.5, 1], atol=1e-6)


@pytest.mark.parametrize(
    ("block", "solve"),
    [
        (make_cycle(0.8, -0.8), max_det),
        (np.array([[1, 0.9, 0.9], [0.9, 1, -0.9], [0.9, -0.9, 1]]), max_det),
        (np.array([[1, 1, 0.5], [1, 1, 0.4], [0.5, 0.4, 1]]), max_det),
        (np.array([[1, 1, 0.5], [1, 1, 0.4], [0.5, 0.4, 1]]), min_rank_psd),
        (np.array([[0, 0.1], [0.1, 1]]), max_det),
        (np.array([[-1.0]]), max_det),
    ],
)
def test_infeasibility_error_has_minimal_variables_and_certificate(block, solve):
    matrix = 0.01 + np.eye(12)
    labels = list("abcdefghijkl")
    matrix[3 : 3 + len(block), 3 : 3 + len(block)] = block
    matrix *= np.outer(np.arange(1, 13), np.arange(1, 13))
    with pytest.raises(NoCompletionError, match="variables 'd'") as caught:
        solve(pd.DataFrame(matrix, labels, labels))
    error = pickle.loads(pickle.dumps(caught.value))
    assert error.variables == labels[3 : 3 + len(block)]
    assert_valid_certificate(error, matrix)


def test_frame_columns_are_aligned_by_label():
    frame = pd.DataFrame(PATH, list("abcd"), list("abcd"))
    expected = max_det(PATH).filled()
    assert_allclose(max_det(frame[list("dbca")]).filled(), expected)


def test_long_table_is_aligned_by_label():
    frame = pd.DataFrame(PATH, list("abcd"), list("abcd"))
    table = frame.where(np.tri(4) > 0).stack().reset_index()
    assert max_det(observe(table, columns=tuple(table.columns))).predict("a", "d") == pytest.approx(1 / 6)


def test_column_label_without_row_raises():
    frame = pd.DataFrame(PATH, list("abcd"), list("abcd"))
    with pytest.raises(ValueError, match="column 'x' has no row"):
        max_det(frame.rename(columns={"d": "x"}))


def test_missing_diagonal_entry_raises():
    with pytest.raises(ValueError, match="diagonal of data must be observed, but is missing for 1"):
        max_det([[1, 0.5], [0.5, np.nan]])


def test_min_rank_psd_raises_on_nonchordal_pattern():
    with pytest.raises(ValueError, match="not chordal"):
        min_rank_psd(make_cycle(0.5, 0.5))


def test_max_det_raises_on_large_nonchordal_pattern():
    with pytest.raises(MemoryError, match="at most 3000 variables"):
        max_det(diags_array([1, 0.1, 0.1], offsets=[0, 1, 3999], shape=(4000, 4000)))


def test_max_det_predicts_on_long_chain_without_dense_matrix():
    result = max_det(diags_array([2, 1.98], offsets=[0, 1], shape=(200_000,) * 2))
    assert_allclose(result.predict([7, 100_000, 0], [7, 100_300, 199_999]), [2, 2 * 0.99**300, 0], atol=1e-12)


def test_min_rank_psd_recovers_matrix_with_full_rank_overlaps():
    truth, matrix = make_gram_problem(200, 3, bandwidth=8)
    assert compute_missing_entry_error(min_rank_psd(matrix), truth, matrix) < 1e-8


@pytest.mark.parametrize("inertia", [(2, 1), (3, 2), (3, 0)])
def test_symmetric_low_rank_respects_inertia_and_recovers_matching_matrix(inertia):
    rng = np.random.default_rng(0)
    factor = rng.standard_normal((60, 3)) * [5, 1, 2]
    truth = factor * [1, 1, -1] @ factor.T
    matrix = np.where(np.triu(rng.random((60, 60)) < 0.5), truth, np.nan)
    result = symmetric_low_rank(matrix, inertia)
    eigenvalues = eigvalsh(result.to_dense())
    assert_allclose(result.to_dense(), result.to_dense().T, atol=1e-10)
    assert (eigenvalues > 1e-8).sum() <= inertia[0]
    assert (eigenvalues < -1e-8).sum() <= inertia[1]
    assert (compute_missing_entry_error(result, truth, matrix) < 1e-3) == (inertia[1] > 0)


def make_noisy_symmetric_problem(noise, offset):
    rng = np.random.default_rng(1)
    factor = rng.standard_normal((70, 3))
    truth = factor @ factor.T + offset
    noisy = truth + noise * rng.standard_normal(truth.shape)
    return truth, np.where(np.triu(rng.random(truth.shape) < 0.2), noisy, np.nan)


@pytest.mark.parametrize(("noise", "offset"), [(0.5, 0), (1.5, 0), (1, 10)])
def test_symmetric_low_rank_beats_mean_on_noisy_data(noise, offset):
    truth, matrix = make_noisy_symmetric_problem(noise, offset)
    result = symmetric_low_rank(matrix, (4, 0))
    assert result.converged
    assert np.linalg.norm(result.to_dense() - truth) < 0.9 * np.linalg.norm(np.nanmean(matrix) - truth)


def test_symmetric_low_rank_is_stationary_for_given_ridge():
    _, matrix = make_noisy_symmetric_problem(1, 3)
    matrix = np.where(np.isnan(matrix), matrix.T, matrix)
    result = symmetric_low_rank(matrix, (3, 0), ridge=4, tol=1e-14)
    factor = result.model.right
    weights = np.eye(70) - (1 - np.nanstd(matrix) / np.sqrt(np.nanmean(matrix**2))) / 70
    residuals = np.nan_to_num(matrix - result.to_dense())
    assert_allclose(residuals @ factor, 4 * weights @ weights @ factor, atol=1e-3)


@pytest.mark.parametrize("truth", [hilbert(5), np.vander([1.0, 2, 3, 4], 5, True), np.tri(4, 3)])
def test_totally_nonnegative_matches_entries_without_negative_minors(truth):
    is_observed = np.random.default_rng(0).random(truth.shape) < 0.7
    matrix = totally_nonnegative(np.where(is_observed, truth, np.nan)).to_dense()
    assert_allclose(matrix[is_observed], truth[is_observed], rtol=2e-7, atol=2e-7)
    for size in range(1, min(matrix.shape) + 1):
        subsets = [list(combinations(range(length), size)) for length in matrix.shape]
        assert min(det(matrix[np.ix_(rows, cols)]) for rows in subsets[0] for cols in subsets[1]) > -1e-9


@pytest.mark.parametrize(("corner", "min_entry"), [(1, 6), (0.01, 600)])
def test_totally_nonnegative_fills_unbounded_entry_near_its_minimum(corner, min_entry):
    result = totally_nonnegative([[corner, 2], [3, np.nan]])
    assert result.converged
    assert type(result.model) is Dense
    assert 0.999 * min_entry < result.predict(1, 1) < 4 * min_entry


def test_totally_nonnegative_warns_on_infeasible_data():
    with pytest.warns(ConvergenceWarning):
        assert not totally_nonnegative([[1, 2], [2, 1]], max_iter=3).converged


def test_totally_nonnegative_raises_on_negative_entry():
    with pytest.raises(ValueError, match=r"\(0, 1\) is negative"):
        totally_nonnegative([[1, -2]])


def test_totally_nonnegative_raises_on_large_matrix():
    with pytest.raises(ValueError, match="at most 144 entries"):
        totally_nonnegative(np.ones((13, 12)))

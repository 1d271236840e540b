import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import least_squares
from scipy.spatial.distance import cdist

import proteins
from _networks import compute_position_error, make_sensor_network, make_shaped_network
from kernels.data.symmetric import observe_symmetric
from kernels.distance.graph import DistanceGraph
from kernels.distance.trilateration import place_points_incrementally
from rankfill import ConvergenceWarning, Points, UndeterminedWarning, edm, observe
from tests.support import make_distance_problem


def observe_edges(points, edges):
    i, j = np.transpose(edges)
    return observe(np.linalg.norm(points[i] - points[j], axis=1), at=(i, j), shape=(len(points),) * 2)


def list_clique_edges(members):
    return [(i, j) for i in members for j in members if i < j]


@given(st.integers(1, 25), st.integers(1, 4), st.booleans(), st.integers(0, 1000))
def test_chain_of_simplices_is_recovered_in_any_order(count, dim, squared, seed):
    rng = np.random.default_rng(seed)
    points = rng.standard_normal((count, dim))
    order = rng.permutation(count)
    truth = cdist(points, points, "sqeuclidean" if squared else "euclidean")
    result = edm(np.where(np.abs(order - order[:, None]) <= dim + 1, truth, np.nan), dim, squared=squared)
    assert_allclose(result.to_dense(), truth, atol=1e-6)


def test_incremental_placement_backtracks_from_wrong_reflection():
    points = np.random.default_rng(0).standard_normal((9, 2))
    strip = [(i, i + k) for k in (1, 2) for i in range(9 - k)]
    # Only the edge (0, 8) determines the reflections.
    problem = DistanceGraph(observe_symmetric(observe_edges(points, [*strip, (0, 8)])), 2, False, {})
    estimate = np.zeros((9, 2))
    assert place_points_incrementally(problem.graph, estimate, np.zeros(9, bool), 1.0, 1e-8, 0, False)
    assert compute_position_error(points, estimate * problem.observed.scale) < 1e-9
    assert problem.loose.size == 0


def test_noisy_fit_matches_least_squares_solution():
    truth, data = make_sensor_network(60, 25, 0.05, seed=1)
    i, j = data.indices
    lengths = data.get_original_values()

    def compute_residuals(coordinates):
        points = coordinates.reshape(-1, 2)
        return np.hypot(*(points[i] - points[j]).T) - lengths

    expected = least_squares(compute_residuals, truth.ravel())
    assert compute_position_error(expected.x.reshape(-1, 2), edm(data, 2).model.points) < 1e-4


@pytest.mark.filterwarnings("ignore::rankfill.UndeterminedWarning")
@pytest.mark.parametrize("seed", range(3))
def test_ambiguous_sensor_is_placed_without_range_violations(seed):
    rng = np.random.default_rng(seed)
    truth = np.vstack([rng.random((150, 2)), [[1.02, 0.45], [1.02, 0.55], [1.24, 0.5]]])
    distances = cdist(truth, truth)
    data = np.triu(np.where(distances < 0.235, distances * rng.normal(1, 0.02, distances.shape), np.nan))
    data += data.T
    errors = [
        compute_position_error(truth, edm(data, 2, start=start).model.points)
        for start in (None, Points(truth))
    ]
    assert errors[0] < 1.1 * errors[1]


def test_anchors_determine_coordinates_without_distances_between_sensors():
    points = 5e6 + 100 * np.random.default_rng(0).random((12, 2))
    labels = list("abcdefghijkl")
    data = np.where(np.arange(12) < 3, cdist(points, points), np.nan)
    data[:3] = np.nan
    estimate = edm(
        pd.DataFrame(data, labels, labels), 2, anchors=dict(zip("abc", points, strict=False))
    ).model.points
    assert_array_equal(estimate[:3], points[:3])
    assert_allclose(estimate, points, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    ("extra_edges", "anchors", "loose"),
    [
        ([(0, 6), (1, 6), *((k, v) for k in (0, 1, 2) for v in (7, 8))], [], [6]),
        ([*list_clique_edges([6, 7, 8]), *((k, v) for k in (0, 1) for v in (6, 7, 8))], [], [6, 7, 8]),
        (list_clique_edges([6, 7, 8]), [], [6, 7, 8]),
        ([(k, v) for k in (0, 1, 2) for v in (6, 7, 8)], [0, 1], [2, 3, 4, 5, 6, 7, 8]),
    ],
    ids=["two distances", "hinge", "disconnected", "two anchors"],
)
def test_loose_points_are_reported(extra_edges, anchors, loose):
    points = np.random.default_rng(0).random((9, 2))
    with pytest.warns(
        UndeterminedWarning, match=f"does not determine {len(loose)} of the points: {loose[0]}"
    ):
        result = edm(
            observe_edges(points, list_clique_edges(range(6)) + extra_edges),
            2,
            anchors={k: points[k] for k in anchors},
        )
    assert result.model.loose.tolist() == loose
    assert result.history.residual[-1] < 1e-8


def test_point_with_collinear_neighbors_is_loose():
    points = np.array([[0, 0], [1, 0], [2.5, 0], [1, 2], [3, 3], [1.2, -1]])
    with pytest.warns(UndeterminedWarning, match="1 of the points: 5"):
        edm(observe_edges(points, [*list_clique_edges(range(5)), (0, 5), (1, 5), (2, 5)]), 2)


def test_outlier_distance_is_reported():
    _, data = make_distance_problem(150, radius=0.25)
    i, j = np.argwhere(np.triu(data > 0.2))[0]
    data[i, j] = data[j, i] = 0.1
    with pytest.warns(ConvergenceWarning, match=f"residual is concentrated at .*{j}"):
        assert not edm(data, 2).converged


def test_protein_structures_are_recovered(data_directory, tmp_path):
    proteins.main(["--seeds", "3", "--out", str(tmp_path)])
    assert pd.read_csv(tmp_path / "proteins.csv").largest_error.max() < 1e-6


@pytest.mark.parametrize(
    ("data", "anchors", "message"),
    [
        ([[0, -1], [-1, 0]], None, r"got -1.0 at .*\(0, 1\)"),
        ([[1, 1], [1, 0]], None, r"got 1.0 at .*\(0, 0\)"),
        ([[0, 1], [1, 0]], {2: (0, 0)}, "out of range"),
        ([[0, 1], [1, 0]], {1: (0, 0, 0)}, "anchor 1 must have 2"),
    ],
)
def test_invalid_input_raises(data, anchors, message):
    with pytest.raises(ValueError, match=message):
        edm(data, 2, anchors=anchors)


@pytest.mark.filterwarnings("ignore::rankfill.UndeterminedWarning")
@pytest.mark.parametrize(("seed", "noise"), [(0, 0), (1, 0.02)])
def test_sparse_network_reaches_residual_of_true_layout(seed, noise):
    rng = np.random.default_rng(seed)
    truth = rng.random((500, 2))
    lengths = cdist(truth, truth)
    data = np.where(np.triu(lengths < 0.0837, 1), lengths * rng.normal(1, noise, lengths.shape), np.nan)
    reference_residual = edm(data, 2, start=Points(truth)).history.residual[-1]
    assert edm(data, 2).history.residual[-1] <= 1.03 * reference_residual + 1e-9


@pytest.mark.filterwarnings("ignore::rankfill.UndeterminedWarning")
@pytest.mark.parametrize(("shape", "noise"), [("strip", 0.2), ("L", 0.2), ("ring", 0.2), ("bar", 0.1)])
def test_narrow_noisy_network_is_unfolded(shape, noise):
    truth, data = make_shaped_network(shape, noise, seed=20)
    dim = truth.shape[1]
    reference_error = compute_position_error(truth, edm(data, dim, start=Points(truth)).model.points)
    assert compute_position_error(truth, edm(data, dim).model.points) < 1.3 * reference_error


@pytest.mark.filterwarnings("ignore::rankfill.UndeterminedWarning")
def test_remaining_fold_is_reported():
    truth, data = make_shaped_network("strip", 0.2, seed=20)
    folded = np.column_stack([np.abs(truth[:, 0] - 22), truth[:, 1]])
    with pytest.warns(ConvergenceWarning, match="appears folded"):
        assert not edm(data, 2, start=Points(folded)).converged


def test_noisy_blocks_in_arbitrary_order_are_not_unfolded():
    rng = np.random.default_rng(0)
    truth = rng.random((36, 2))
    edges = sorted({*list_clique_edges(range(20)), *list_clique_edges(range(15, 36))})
    exact = observe_edges(truth, edges)
    lengths = exact.get_original_values() * rng.normal(1, 0.05, exact.size)
    result = edm(observe(lengths, at=exact.indices, shape=exact.shape), 2)
    assert compute_position_error(truth, result.model.points) < 0.03

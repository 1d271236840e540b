"""The path graph and the likelihood of the pattern."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from scipy.sparse.csgraph import floyd_warshall

from _networks import make_sensor_network
from kernels.data.symmetric import observe_symmetric
from kernels.distance.folds import PathGraph, compute_pattern_cost
from kernels.distance.graph import DistanceGraph


@pytest.mark.parametrize("neighbor_count", [2, 8], ids=["disconnected", "connected"])
def test_path_graph_has_nearest_points_by_shortest_path(neighbor_count):
    _, data = make_sensor_network(50, neighbor_count, 0.1)
    graph = DistanceGraph(observe_symmetric(data), 2, False, {}).graph
    lengths = floyd_warshall(csr_array((graph.values, graph.cols, graph.indptr), (50, 50)))
    is_nearest = lengths <= np.sort(lengths, axis=1)[:, [12]]
    expected = np.where((is_nearest | is_nearest.T) & (lengths > 0), lengths, np.inf)
    assert_allclose(PathGraph(graph, 12).get_path_lengths(*np.indices((50, 50))), expected)


def test_pattern_cost_is_zero_for_disk_graph_and_positive_for_its_fold():
    truth, data = make_sensor_network(100, 10, 0)
    edges = DistanceGraph(observe_symmetric(data), 2, False, {}).edges
    assert compute_pattern_cost(truth, edges) == pytest.approx(0)
    assert compute_pattern_cost(np.abs(truth - [0.5, 0]), edges) > 100

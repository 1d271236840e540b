"""Evidence of folds in a layout, from the pattern of a network that observes mainly short distances.

A fold is a local minimum of the stress in which a part of the layout is reflected onto another. Under noise,
its stress can be as low as that of the true layout, but it has nearby pairs of points that are not observed.
"""

from functools import cached_property
from heapq import heappop, heappush
from math import inf

import numpy as np
from numpy.linalg import norm
from scipy.sparse import csr_array
from scipy.spatial import KDTree
from scipy.special import xlogy

from kernels.data.compressed_rows import CSRMatrix
from kernels.data.sorting import expand_indptr
from kernels.distance.graph import DistanceGraph
from kernels.distance.stress import DistanceEdges
from kernels.runtime.array_types import Array
from kernels.runtime.jit import kernel

# The quantiles of the edge lengths that bound the bins of the pattern's likelihood. Empirical: the bins are
# narrower near the sensing range, where the probability of an observation decreases.
_PATTERN_BIN_QUANTILES = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.98, 1.0)
# Relative widening of the bins, so that rounding cannot exclude the edge that defines a bound.
_PATTERN_BIN_MARGIN = 1e-9

# The remaining constants are tuned on noisy strips, L shapes, rings, bars and random networks. Two points are
# near if they are within the RMS observed distance, which is also the unit of length.
_FOLD_MAX_DEGREE_PER_DIMENSION = 15  # A network with a higher mean degree is not tested.
_FOLD_PATH_DEGREE_RATIO = 3.5  # The degree of the path graph, relative to the mean degree of the network.
_FOLD_MIN_PATH_DEGREE_PER_DIMENSION = 15
_FOLD_MIN_OBSERVED_FRACTION = 0.4  # A layout with fewer of its near pairs observed may have collapsed.
_FOLD_SUSPECT_PATH_EXCESS = 0.75  # A near pair whose shortest path is longer by this much suggests a fold.
_FOLD_PATH_EXCESS = 1.5  # The stricter excess for reporting a fold.
_FOLD_MIN_PAIR_COUNT = 3  # A point is in a fold if it is in this many such pairs.
_FOLD_MIN_POINT_COUNT = 5  # Noise alone displaces fewer points that far.
_LOCALITY_MAX_EDGE_COUNT = 2000  # The sample size of the locality test.
_LOCALITY_MAX_CORRELATION = -0.12  # Between an edge's length and the Jaccard similarity of its ends.


@kernel
def _find_nearest_by_path(graph: CSRMatrix, nearest: Array, path_lengths: Array) -> None:
    """Fill row i of `nearest` and `path_lengths` by Dijkstra's algorithm from i, until the row is full."""
    point_count, max_count = nearest.shape
    tentative_lengths = np.empty(point_count)
    reached_from = np.full(point_count, -1)  # The source for which the tentative length is valid.
    for source in range(point_count):
        reached_from[source] = source
        tentative_lengths[source] = 0.0
        heap = [(0.0, source)]
        count = 0
        while heap and count < max_count:
            length, vertex = heappop(heap)
            if length > tentative_lengths[vertex]:
                continue
            nearest[source, count] = vertex
            path_lengths[source, count] = length
            count += 1
            for entry in range(graph.indptr[vertex], graph.indptr[vertex + 1]):
                neighbor = graph.cols[entry] + 0  # The addition widens int32 to the heap's int64.
                new_length = length + graph.values[entry]
                if reached_from[neighbor] != source or new_length < tentative_lengths[neighbor]:
                    reached_from[neighbor] = source
                    tentative_lengths[neighbor] = new_length
                    heappush(heap, (new_length, neighbor))


class PathGraph:
    """The graph that joins each point to the `degree` points that are nearest by shortest path.

    Attributes
    ----------
    graph : CSRMatrix
        The path lengths, with both triangles and no diagonal.
    edges : DistanceEdges
        The upper triangle of `graph`.
    """

    def __init__(self, network: CSRMatrix, degree: int) -> None:
        point_count = network.indptr.size - 1
        nearest = np.full((point_count, min(degree + 1, point_count)), -1)
        path_lengths = np.empty(nearest.shape)
        _find_nearest_by_path(network, nearest, path_lengths)
        is_edge = nearest >= 0
        is_edge[:, 0] = False  # The source itself.
        sources = is_edge.nonzero()[0]
        targets = nearest[is_edge]
        keys = np.r_[sources * point_count + targets, targets * point_count + sources]
        self._keys, entries = np.unique(keys, return_index=True)
        lengths = np.tile(path_lengths[is_edge], 2)[entries]
        indptr = np.searchsorted(self._keys, point_count * np.arange(point_count + 1))
        self.graph = CSRMatrix(indptr, (self._keys % point_count).astype(np.int32), lengths, None)
        rows = expand_indptr(indptr)
        is_upper = rows < self.graph.cols
        self.edges = DistanceEdges(rows[is_upper], self.graph.cols[is_upper], lengths[is_upper])

    def get_path_lengths(self, rows: Array, cols: Array) -> Array:
        """Return the length of each edge (rows[k], cols[k]), or inf if the graph does not have it."""
        keys = rows * (self.graph.indptr.size - 1) + cols
        entries = np.searchsorted(self._keys, keys).clip(max=self._keys.size - 1)
        return np.where(self._keys[entries] == keys, self.graph.values[entries], inf)


class FoldDetector:
    """Finds pairs of points that are near in a layout, but far apart by shortest path in `problem`."""

    def __init__(self, problem: DistanceGraph) -> None:
        self._problem = problem
        self._mean_degree = problem.graph.cols.size / problem.is_free.size
        self._path_graphs: dict[int, PathGraph] = {}

    def get_path_graph(self, degree_factor: int = 1) -> PathGraph:
        """Return the `PathGraph` with `degree_factor` times the default degree. It is built on first use."""
        if degree_factor not in self._path_graphs:
            min_degree = _FOLD_MIN_PATH_DEGREE_PER_DIMENSION * self._problem.dim
            degree = max(round(_FOLD_PATH_DEGREE_RATIO * self._mean_degree), min_degree)
            self._path_graphs[degree_factor] = PathGraph(self._problem.graph, degree_factor * degree)
        return self._path_graphs[degree_factor]

    def is_fold_possible(self, points: Array) -> bool:
        """Return whether `points` has weak evidence of a fold, which justifies further starts."""
        if not self._is_applicable:
            return False
        pairs = self._find_overlapping_pairs(points, _FOLD_SUSPECT_PATH_EXCESS)
        return pairs is None or pairs.size > 0

    def find_folded_points(self, points: Array) -> Array:
        """Return the indices of the `points` with strong evidence of a fold."""
        no_points = np.zeros(0, int)
        pairs = self._find_overlapping_pairs(points, _FOLD_PATH_EXCESS) if self._is_applicable else None
        if pairs is None:
            return no_points
        folded_points = np.flatnonzero(np.bincount(pairs.ravel()) >= _FOLD_MIN_PAIR_COUNT)
        return folded_points if folded_points.size >= _FOLD_MIN_POINT_COUNT else no_points

    @cached_property
    def _is_applicable(self) -> bool:
        """Whether the network is sparse enough to fold, and its pattern depends on the distances."""
        problem = self._problem
        return 0 < self._mean_degree <= _FOLD_MAX_DEGREE_PER_DIMENSION * problem.dim and _is_local(problem)

    def _find_overlapping_pairs(self, points: Array, min_excess: float) -> Array | None:
        """Return one row for each near pair whose shortest path exceeds its distance by `min_excess`.

        Loose points are excluded, since they are reported as such. The result is None if most near pairs are
        missing, which bounds the memory by the edge count.
        """
        problem = self._problem
        rows, cols, _ = problem.edges
        radius = problem.rms_distance
        tree = KDTree(points)
        near_count = (tree.count_neighbors(tree, radius) - len(points)) // 2
        observed_count = np.count_nonzero(norm(points[rows] - points[cols], axis=1) <= radius)
        if observed_count < _FOLD_MIN_OBSERVED_FRACTION * near_count:
            return None
        if observed_count >= near_count:
            return np.zeros((0, 2), int)
        pairs = tree.query_pairs(radius, output_type="ndarray")
        pairs = pairs[~np.isin(pairs, problem.loose).any(axis=1)]
        path_lengths = self.get_path_graph().get_path_lengths(*pairs.T)
        excesses = path_lengths - norm(points[pairs[:, 0]] - points[pairs[:, 1]], axis=1)
        return pairs[excesses > min_excess * radius]


def _is_local(problem: DistanceGraph) -> bool:
    """Return whether the ends of shorter edges have more neighbors in common, as under a sensing range.

    This needs no layout. It is false for random pairs, and for bands or blocks of points in arbitrary order.
    """
    indptr, neighbors, _, _ = problem.graph
    adjacency = csr_array((np.ones(neighbors.size), neighbors, indptr), problem.observed.shape)
    stride = -(-problem.edges.lengths.size // _LOCALITY_MAX_EDGE_COUNT)
    rows, cols, lengths = (array[::stride] for array in problem.edges)
    common_counts = adjacency[rows].multiply(adjacency[cols]).sum(axis=1)
    degrees = np.diff(indptr)
    similarities = common_counts / (degrees[rows] + degrees[cols] - common_counts)
    covariance = np.mean((similarities - similarities.mean()) * (lengths - lengths.mean()))
    return bool(covariance < _LOCALITY_MAX_CORRELATION * similarities.std() * lengths.std())


def compute_pattern_cost(points: Array, edges: DistanceEdges) -> float:
    """Return the negative log-likelihood that `edges` are the observed pairs of `points`.

    Each pair is observed independently, with a probability that is a step function of its distance. The steps
    are fitted, so the model covers a sensing range, nearest neighbors, and pairs that are missing at random.
    """
    lengths = np.sort(norm(points[edges.rows] - points[edges.cols], axis=1))
    bin_bounds = np.quantile(lengths, _PATTERN_BIN_QUANTILES) * (1 + _PATTERN_BIN_MARGIN)
    tree = KDTree(points)
    pair_counts = np.diff((tree.count_neighbors(tree, bin_bounds) - len(points)) // 2, prepend=0)
    observed_counts = np.diff(np.searchsorted(lengths, bin_bounds, side="right"), prepend=0)
    missing_counts = np.maximum(pair_counts - observed_counts, 0)
    costs = xlogy(pair_counts, pair_counts)
    costs -= xlogy(observed_counts, observed_counts) + xlogy(missing_counts, missing_counts)
    return float(costs.sum())

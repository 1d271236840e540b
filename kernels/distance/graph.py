"""The input of `edm`: the observed distances as a weighted graph, and the anchors."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from math import sqrt
from typing import Any, NamedTuple

import numpy as np
from numpy.linalg import norm
from scipy.linalg import orthogonal_procrustes
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra
from scipy.spatial import KDTree

from kernels.data.compressed_rows import CSRMatrix
from kernels.data.observed import Observed
from kernels.data.validation import check_indices, check_real
from kernels.distance.model import Points
from kernels.distance.rigidity import find_loose_points
from kernels.distance.stress import DistanceEdges, compute_edge_residual, minimize_stress
from kernels.runtime.array_types import Array
from kernels.solver.steps import Step, make_descent_step

# Relative tolerance of the rank of the anchor coordinates. Empirical.
_ANCHOR_RANK_TOLERANCE = 1e-9
# A point's RMS residual is never high below this fraction of the RMS distance. Empirical.
_MIN_HIGH_POINT_RESIDUAL = 1e-6
# Initial points with a relative residual below this value need no refinement. Empirical.
_REFINED_STRESS_RESIDUAL = 1e-13
# Added to each edge length, so that an edge of length 0 is not an implicit zero of the sparse matrix.
_MIN_PATH_EDGE_LENGTH = 1e-300

# The test for a disk graph, in which all pairs within a sensing range are observed. All are empirical.
_DISK_GRAPH_MAX_DENSITY = 0.9  # A denser graph shows no range.
_DISK_GRAPH_RANGE_QUANTILE = 0.98  # The quantile of the edge lengths that estimates the range.
_DISK_GRAPH_RADIUS_FRACTION = 0.85  # Pairs within this fraction of the range are expected to be observed.
_DISK_GRAPH_MAX_MISSING_FRACTION = 0.1  # If this fraction of them is missing, it is not a disk graph.


class RangeViolations(NamedTuple):
    """Unobserved pairs of points within the sensing range, and the distance by which each is within it."""

    rows: Array
    cols: Array
    shortfalls: Array


class DistanceGraph:
    """The observed distances and the anchors, in scaled units and relative to the anchors' centroid.

    Attributes
    ----------
    graph : CSRMatrix
        The distances, not squared, with both triangles and no diagonal.
    edges : DistanceEdges
        The upper triangle of `graph`.
    anchors : ndarray of int
        The indices of the anchors.
    raw_anchor_coordinates, anchor_coordinates : ndarray
        The anchors' coordinates as given, and after scaling and centering.
    is_free : ndarray of bool
        True for each point that is not an anchor.
    has_spanning_anchors : bool
        Whether the anchors affinely span the space.
    loose : ndarray of int
        The indices of the points whose positions are not determined.
    """

    def __init__(self, observed: Observed, dim: int, squared: bool, anchors: Mapping[Any, Any]) -> None:
        self.observed = observed
        self.dim = dim
        self.squared = squared
        exponent = 0.5 if squared else 1.0

        off_diagonal = observed.select_entries(observed.indices[0] != observed.cols)
        distances = off_diagonal.values.astype(float) ** exponent
        self.graph = CSRMatrix(off_diagonal.indptr, off_diagonal.cols, distances, None)
        rows, cols = off_diagonal.indices
        is_upper = rows < cols
        self.edges = DistanceEdges(rows[is_upper], cols[is_upper], distances[is_upper])
        self.distance_norm = float(norm(self.edges.lengths))
        if self.distance_norm == 0:
            self.distance_norm = 1.0
        self.rms_distance = self.distance_norm / sqrt(max(self.edges.lengths.size, 1))

        self.anchors = _check_anchors(observed, anchors, dim)
        self.is_free = ~np.isin(np.arange(observed.shape[0]), self.anchors)
        self.raw_anchor_coordinates = np.array(list(anchors.values()), float).reshape(-1, dim)
        scaled_coordinates = self.raw_anchor_coordinates / observed.scale**exponent
        self.anchor_centroid = scaled_coordinates.sum(axis=0) / max(self.anchors.size, 1)
        self.anchor_coordinates = scaled_coordinates - self.anchor_centroid
        self.has_spanning_anchors = (
            self.anchors.size > dim
            and np.linalg.matrix_rank(self.anchor_coordinates, rtol=_ANCHOR_RANK_TOLERANCE) == dim
        )
        if self.anchors.size and not self.has_spanning_anchors:
            self.loose = np.flatnonzero(self.is_free)
        else:
            self.loose = find_loose_points(self.graph, dim, self.anchors, np.random.default_rng(0))

    def align_to_anchors(self, points: Array) -> Array:
        """Return `points` moved rigidly onto the anchors, or centered if there are no anchors."""
        if self.anchors.size == 0:
            return points - points.mean(axis=0)
        points = points - points[self.anchors].mean(axis=0)
        rotation, _ = orthogonal_procrustes(points[self.anchors], self.anchor_coordinates)
        points = points @ rotation
        points[self.anchors] = self.anchor_coordinates
        return points

    def find_high_residual_points(self, points: Array, ratio: float) -> Array:
        """Return the indices of the points whose mean squared residual exceeds `ratio` times the median.

        Such points indicate a local minimum in which a part of the layout is reflected.
        """
        squared_residuals = compute_edge_residual(points, self.edges) ** 2
        row_sums = np.bincount(self.edges.rows, squared_residuals, len(points))
        column_sums = np.bincount(self.edges.cols, squared_residuals, len(points))
        point_mse = (row_sums + column_sums) / np.diff(self.graph.indptr).clip(1)
        min_mse = (_MIN_HIGH_POINT_RESIDUAL * self.rms_distance) ** 2
        return np.flatnonzero(point_mse > ratio * np.median(point_mse) + min_mse)

    def find_range_violations(self, points: Array) -> RangeViolations | None:
        """Return the unobserved pairs of `points` that are well within the range of the observed distances.

        The result is None unless the data resembles a disk graph, as in a radio sensor network.
        """
        rows, cols, _ = self.edges
        point_count = len(points)
        if not 0 < 2 * rows.size < _DISK_GRAPH_MAX_DENSITY * point_count * (point_count - 1):
            return None
        sensing_range = np.quantile(norm(points[rows] - points[cols], axis=1), _DISK_GRAPH_RANGE_QUANTILE)
        radius = _DISK_GRAPH_RADIUS_FRACTION * sensing_range
        tree = KDTree(points)
        if tree.count_neighbors(tree, radius) > point_count + 2 * rows.size:
            return None
        near_rows, near_cols = tree.query_pairs(radius, output_type="ndarray").T
        is_missing = ~np.isin(near_rows * point_count + near_cols, rows.astype(int) * point_count + cols)
        if np.count_nonzero(is_missing) >= _DISK_GRAPH_MAX_MISSING_FRACTION * near_rows.size:
            return None
        missing_rows = near_rows[is_missing]
        missing_cols = near_cols[is_missing]
        shortfalls = radius - norm(points[missing_rows] - points[missing_cols], axis=1)
        return RangeViolations(missing_rows, missing_cols, shortfalls)

    def compute_shortest_paths(self, sources: Array) -> Array:
        """Return the shortest path lengths from `sources`. Unreachable points get the maximum length."""
        indptr, cols, distances, _ = self.graph
        adjacency = csr_array((distances + _MIN_PATH_EDGE_LENGTH, cols, indptr), self.observed.shape)
        path_lengths = dijkstra(adjacency, indices=sources)
        return np.minimum(path_lengths, path_lengths[np.isfinite(path_lengths)].max())

    def iterate_refinement(self, points: Array) -> Iterator[Step[Points]]:
        """Yield the iterates of stress minimization from `points`."""
        residuals = compute_edge_residual(points, self.edges)
        if norm(residuals) < _REFINED_STRESS_RESIDUAL * self.distance_norm:
            yield self._make_step(points, residuals, residuals)
        for current in minimize_stress(points, self.edges, self.is_free):
            step = self._make_step(current.points, current.residuals, current.previous_residuals)
            yield replace(step, can_stop=False) if current.has_failed else step

    def _make_step(self, points: Array, residuals: Array, previous_residuals: Array) -> Step[Points]:
        """Return the `Step` for `points`, with residuals relative to `distance_norm`."""
        model = Points(points + self.anchor_centroid, self.squared, self.loose)
        scale = self.observed.norm / self.distance_norm
        return make_descent_step(model, self.observed, scale * residuals, scale * previous_residuals)


def _check_anchors(observed: Observed, anchors: Mapping[Any, Any], dim: int) -> Array:
    """Validate the keys and coordinates of `anchors`, and return their row indices."""
    keys = list(anchors)
    if observed.labels:
        indices = observed.labels.get_axis_indices(0, keys, False)
    else:
        indices = check_indices([keys], observed.shape[:1])[0]
    for key, coordinates in anchors.items():
        if np.shape(coordinates) != (dim,) or not np.isfinite(check_real(coordinates)).all():
            raise ValueError(f"anchor {key!r} must have {dim} finite coordinates, got {coordinates!r}.")
    return indices.astype(int)

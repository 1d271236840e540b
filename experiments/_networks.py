"""Sensor networks, and the error of points that were found from their distances."""

import numpy as np
from scipy.linalg import orthogonal_procrustes
from scipy.spatial import KDTree

from kernels.runtime.array_types import Array
from rankfill import Observed, observe


def make_sensor_network(
    count: int, neighbor_count: float, noise: float, seed: int = 0
) -> tuple[Array, Observed]:
    """Return random points in the unit square, and distances to near neighbors with relative `noise`."""
    rng = np.random.default_rng(seed)
    points = rng.random((count, 2))
    radius = np.sqrt(neighbor_count / count / np.pi)
    rows, cols = KDTree(points).query_pairs(radius, output_type="ndarray").T
    distances = np.linalg.norm(points[rows] - points[cols], axis=1) * rng.normal(1, noise, rows.size)
    return points, observe(distances, at=(rows, cols), shape=(count, count))


def compute_position_error(truth: Array, estimate: Array) -> float:
    """Return the root mean square position error after optimal rigid alignment."""
    truth = truth - truth.mean(axis=0)
    estimate = estimate - estimate.mean(axis=0)
    rotation = orthogonal_procrustes(estimate, truth)[0]
    return float(np.linalg.norm(estimate @ rotation - truth) / np.sqrt(len(truth)))

"""Cameras and 3-D points from feature tracks (Tomasi and Kanade, 1992)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Unpack

import numpy as np

from algorithms.variable_projection import variable_projection
from kernels.data.connectivity import find_components
from kernels.data.conversion import observe, observe_real
from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.solver.driver import SolverOptions

# The tracks are 2 x 4 affine cameras times homogeneous points, so each row of a camera needs 4 points.
_AFFINE_RANK = 4

# A point has three unknowns, so it needs the two coordinates of each of two views.
_MIN_COORDINATES_PER_POINT = 4

# The metric has five unknowns besides its scale, and each view gives two equations.
_MIN_VIEW_COUNT = 3

# The metric upgrade fails below these ratios: of the metric's smallest eigenvalue to its largest, and of the
# fifth singular value of its equations to the first. Empirical.
_MIN_METRIC_EIGENVALUE_RATIO = 1e-10
_MIN_EQUATION_SINGULAR_VALUE_RATIO = 1e-8


@dataclass(frozen=True, eq=False)
class Scene:
    """The result of `affine_sfm`, which unpacks as ``cameras, points``.

    Point j appears in view i at ``cameras[i] @ [*points[j], 1]``.

    Parameters
    ----------
    cameras : numpy.ndarray of shape (views, 2, 4)
        Affine cameras. The first looks along the z axis, at a scale of about 1.
    points : numpy.ndarray of shape (points, 3)
        Coordinates, centered on 0, with NaN for a point that is visible in fewer than two views. Affine
        views determine a scene only up to a reflection in depth.
    rms : float
        Root mean square reprojection error of the coordinates that were used.
    converged : bool
        Whether the fit met its tolerance.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> cameras, points = rankfill.Scene(np.eye(2, 4)[None], np.array([[1.0, 2.0, 3.0]]), 0.0, True)
    >>> cameras[0] @ [*points[0], 1]
    array([1., 2.])
    """

    cameras: Array
    points: Array
    rms: float
    converged: bool

    def __iter__(self) -> Iterator[Array]:
        return iter((self.cameras, self.points))


def affine_sfm(tracks: Any, *, restarts: int | None = None, **options: Unpack[SolverOptions]) -> Scene:
    """Reconstruct a rigid scene from the tracks of its points in three or more affine views.

    Parameters
    ----------
    tracks : array_like of shape (views, points, 2), or matrix of shape (2 * views, points)
        Image coordinates, with NaN where a point is not visible. Rows 2i and 2i + 1 of a matrix are x and y
        in view i; see `observe` for its formats.
    restarts : int, optional
        Number of random starts; see `variable_projection`.
    **options
        ``tol`` (default 1e-10), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``, for `variable_projection`; see `SolverOptions`.

    Returns
    -------
    Scene
        The cameras, the points and the reprojection error.

    Raises
    ------
    ValueError
        If there are fewer than three views, a view shares fewer than four points with the others, the views
        are disconnected, or no rigid 3-D scene fits the tracks.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, or the estimate diverges.

    Notes
    -----
    `variable_projection` fits the cameras and points. A metric upgrade, as in [1]_, then makes each camera's
    two axes as nearly orthogonal and equal in length as possible, which assumes square pixels.

    References
    ----------
    .. [1] C. Tomasi, T. Kanade, "Shape and motion from image streams under orthography: a factorization
       method", International Journal of Computer Vision 9(2), 1992.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rng = np.random.default_rng(0)
    >>> points = rng.normal(size=(12, 3))
    >>> rotations = np.linalg.qr(rng.normal(size=(4, 3, 3))).Q
    >>> tracks = points @ rotations[:, :, :2]
    >>> tracks[0, 0] = np.nan
    >>> scene = rankfill.affine_sfm(tracks)
    >>> centered = points - points.mean(axis=0)
    >>> np.allclose(np.linalg.norm(scene.points, axis=1), np.linalg.norm(centered, axis=1))
    True
    """
    observed, is_reconstructable = _select_usable_tracks(_observe_tracks(tracks))
    fit = variable_projection(observed, _AFFINE_RANK, offsets=True, restarts=restarts, **options)
    camera_axes = fit.model.left[:, :3]
    affine_points = fit.model.right[:, :3]
    centroid = affine_points.mean(axis=0)
    translations = camera_axes @ centroid + fit.model.left[:, 3] * fit.model.right[0, 3]
    axis_scale = np.abs(camera_axes).max()
    upgrade = _compute_metric_upgrade(camera_axes / axis_scale) / axis_scale
    cameras = np.column_stack([camera_axes @ upgrade, translations]).reshape(-1, 2, _AFFINE_RANK)
    points = np.full((is_reconstructable.size, 3), np.nan)
    points[is_reconstructable] = np.linalg.solve(upgrade, (affine_points - centroid).T).T
    rms = float(fit.history.residual[-1] * observed.root_mean_square * observed.scale)
    return Scene(cameras, points, rms, fit.converged)


def _observe_tracks(tracks: Any) -> Observed:
    """Return `tracks` as a matrix with two rows for each view."""
    if np.ndim(tracks) == 3:
        shape = np.shape(tracks)
        if shape[2] != 2:
            raise ValueError(f"tracks with three axes must have shape (views, points, 2), got {shape}.")
        tracks = np.asanyarray(tracks).transpose(0, 2, 1).reshape(-1, shape[1])
    return observe_real(tracks, ndim=2)


def _select_usable_tracks(observed: Observed) -> tuple[Observed, Array]:
    """Return the tracks that determine a point, and the mask of their columns in `observed`."""
    row_count, point_count = observed.shape
    if row_count % 2 != 0 or row_count < 2 * _MIN_VIEW_COUNT:
        raise ValueError(f"tracks must have two rows for each of at least three views, got {row_count} rows.")
    rows, cols = observed.indices
    is_reconstructable = np.bincount(cols, minlength=point_count) >= _MIN_COORDINATES_PER_POINT
    is_usable_entry = is_reconstructable[cols]
    usable_rows = rows[is_usable_entry]
    point_counts = np.bincount(usable_rows, minlength=row_count)
    if point_counts.min() < _AFFINE_RANK:
        raise ValueError(
            f"view {point_counts.argmin() // 2} shares {point_counts.min()} points with the other views, but "
            f"a camera requires at least {_AFFINE_RANK}."
        )
    new_column_indices = is_reconstructable.cumsum() - 1
    usable = observe(
        observed.get_original_values()[is_usable_entry],
        at=(usable_rows, new_column_indices[cols[is_usable_entry]]),
        shape=(row_count, int(is_reconstructable.sum())),
    )
    component_count = find_components(usable).count
    if component_count > 1:
        raise ValueError(
            f"the views form {component_count} connected components that share no point. "
            "Reconstruct each separately."
        )
    return usable, is_reconstructable


def _compute_metric_upgrade(camera_axes: Array) -> Array:
    """Return the change of coordinates that makes the cameras closest to scaled rotations.

    It is a root of the symmetric metric Q for which xᵀ Q x = yᵀ Q y and xᵀ Q y = 0, in the least-squares
    sense, where x and y are the axes of a view.
    """
    x_axes = camera_axes[::2]
    y_axes = camera_axes[1::2]
    i, j = np.triu_indices(3)
    multiplicities = np.where(i == j, 2, 1)

    def compute_coefficients(a: Array, b: Array) -> Array:
        """Return the coefficients of aᵀ Q b in the six upper-triangular elements of Q."""
        return (a[:, i] * b[:, j] + a[:, j] * b[:, i]) / multiplicities

    equal_length_equations = compute_coefficients(x_axes, x_axes) - compute_coefficients(y_axes, y_axes)
    orthogonality_equations = 2 * compute_coefficients(x_axes, y_axes)
    equations = np.vstack([equal_length_equations, orthogonality_equations])
    _, singular_values, right_vectors = np.linalg.svd(equations, full_matrices=False)
    metric = np.zeros((3, 3))
    metric[i, j] = right_vectors[-1]
    metric[j, i] = right_vectors[-1]
    eigenvalues, eigenvectors = np.linalg.eigh(metric * np.sign(metric.trace()))
    is_degenerate = eigenvalues[0] <= _MIN_METRIC_EIGENVALUE_RATIO * eigenvalues[2]
    is_ambiguous = singular_values[4] <= _MIN_EQUATION_SINGULAR_VALUE_RATIO * singular_values[0]
    if is_degenerate or is_ambiguous:
        raise ValueError(
            "no rigid scene with depth fits tracks: the views rotate too little, or the object is non-rigid "
            "or planar. variable_projection(tracks, 4, offsets=True) can still complete the tracks."
        )
    metric_root = eigenvectors * np.sqrt(eigenvalues)
    # Rotate and scale the scene so that the first camera looks along the z axis, at a scale of about 1.
    rotation, triangle = np.linalg.qr((camera_axes[:2] @ metric_root).T, mode="complete")
    axis_signs = np.append(np.sign(triangle.diagonal()), 1)
    return metric_root @ rotation * axis_signs / np.abs(triangle.diagonal()).mean()

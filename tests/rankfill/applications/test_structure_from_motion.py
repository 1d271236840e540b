import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from rankfill import affine_sfm


def make_scene(view_count=10, point_count=60):
    """Return points, and their tracks of shape (views, points, 2). A point is in five consecutive views."""
    rng = np.random.default_rng(0)
    points = 50 * rng.standard_normal((point_count, 3))
    rotations = Rotation.random(view_count, rng).as_matrix()[:, :2]
    cameras = rotations * np.linspace(1, 1.5, view_count)[:, None, None]
    tracks = np.einsum("vab,pb->vpa", cameras, points) + rng.normal(300, 40, (view_count, 1, 2))
    tracks[(np.arange(view_count)[:, None] - np.arange(point_count)) % view_count >= 5] = np.nan
    return points, tracks


@pytest.mark.parametrize("as_matrix", [False, True])
def test_affine_sfm_recovers_points_with_two_or_more_views(as_matrix):
    expected_points, tracks = make_scene()
    tracks[1:, 0] = np.nan
    scene = affine_sfm(tracks.transpose(0, 2, 1).reshape(20, -1) if as_matrix else tracks)
    cameras, points = scene
    assert scene.converged
    assert scene.rms < 1e-6
    assert np.isnan(points[0]).all()
    assert_allclose(pdist(points[1:]), pdist(expected_points[1:]), rtol=1e-6)
    assert_allclose(cameras[0, :, :3], np.eye(2, 3), atol=1e-6)
    projections = np.einsum("vab,pb->vpa", cameras, np.c_[points, np.ones(60)])
    assert np.nanmax(np.abs(projections - tracks)) < 1e-5


def test_affine_sfm_rejects_two_views():
    _, tracks = make_scene()
    with pytest.raises(ValueError, match="at least three views"):
        affine_sfm(tracks[:2])


def test_affine_sfm_rejects_disconnected_views():
    _, tracks = make_scene()
    missing = np.full_like(tracks, np.nan)
    with pytest.raises(ValueError, match="2 connected components"):
        affine_sfm(np.concatenate([np.hstack([tracks, missing]), np.hstack([missing, tracks])]))


def test_affine_sfm_rejects_views_without_rotation():
    tracks = np.random.default_rng(0).random((30, 2)) + np.arange(4)[:, None, None]
    with pytest.raises(ValueError, match="no rigid scene"):
        affine_sfm(tracks, restarts=1)


def test_affine_sfm_rejects_view_with_three_points():
    _, tracks = make_scene()
    tracks[4, 3:] = np.nan
    with pytest.raises(ValueError, match="view 4 shares 3 points"):
        affine_sfm(tracks)

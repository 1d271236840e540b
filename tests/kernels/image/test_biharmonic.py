import numpy as np
import pytest
from scipy import sparse
from scipy.sparse.linalg import spsolve

from kernels.image.biharmonic import interpolate_biharmonic
from kernels.image.planes import PlanarImage
from tests.support import make_image_problem


def build_path_laplacian(length):
    difference = sparse.diags_array([-1.0, 1.0], offsets=[0, 1], shape=(length - 1, length))
    return difference.T @ difference


def solve_biharmonic_directly(incomplete):
    """Return the values of the NaN pixels that minimize the squared Laplacian."""
    height, width = incomplete.shape
    laplacian = sparse.kronsum(build_path_laplacian(width), build_path_laplacian(height))
    missing = np.isnan(incomplete).ravel()
    equations = (laplacian @ laplacian).tocsr()[missing]
    return spsolve(equations[:, missing].tocsc(), -equations[:, ~missing] @ incomplete.ravel()[~missing])


@pytest.mark.parametrize(("width", "hole_size", "max_iter"), [(47, 6, 40), (48, 6, 40), (48, 24, 500)])
def test_interpolate_biharmonic_matches_direct_solve(width, hole_size, max_iter):
    _, incomplete = make_image_problem(48, 0.3)
    incomplete = incomplete[:41, :width]
    incomplete[10 : 10 + hole_size, 20 : 20 + hole_size] = np.nan
    missing = np.isnan(incomplete)
    image = PlanarImage.from_image(incomplete[..., None], ~missing[..., None])

    (filled,) = interpolate_biharmonic(image, max_iter) * image.scale.step + image.scale.offset

    errors = filled[missing] - solve_biharmonic_directly(incomplete)
    assert np.sqrt(np.mean(errors**2)) < 0.3

"""Connected components of the observed pattern, compared with SciPy."""

import numpy as np
from hypothesis import given
from numpy.testing import assert_array_equal
from scipy.sparse import block_array, csr_array
from scipy.sparse.csgraph import connected_components

from kernels.data.connectivity import count_undetermined, find_components
from rankfill import observe
from tests.support import draw_incomplete_array


def compute_connected_mask(data):
    """Return the mask of the entries whose row and column are in one component."""
    edges = csr_array(~np.isnan(data))
    _, labels = connected_components(block_array([[None, edges], [edges.T, None]]))
    return np.equal.outer(labels[: len(data)], labels[len(data) :])


@given(draw_incomplete_array(longest=8))
def test_components_match_csgraph(case):
    data, _ = case
    components = find_components(observe(data))
    connected_mask = np.equal.outer(components.rows, components.cols) & (components.cols >= 0)
    assert_array_equal(connected_mask, compute_connected_mask(data))


@given(draw_incomplete_array(longest=8))
def test_undetermined_count_matches_csgraph(case):
    data, _ = case
    assert count_undetermined([find_components(observe(data))]) == (~compute_connected_mask(data)).sum()

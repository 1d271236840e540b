"""The patch groups and the choice of settings in table3_ablation.py."""

import numpy as np
import pytest
from skimage import data

from _images import drop_random_pixels
from _patch_group import _observe_unscaled, average_groups, interpolate_image, match_groups
from _table3_baselines import SOLVERS, complete_whole_image, hold_out_pixels, search_grid
from algorithms.nonlocal_riemannian import GROUP_CG_STEP_COUNT, estimate_group_factors
from kernels.matrix.fixed_rank_manifold import initialize_cg_state, take_cg_step
from rankfill import nonlocal_riemannian


def solve_group_as_in_paper(matrix, initial_matrix):
    observed = _observe_unscaled(matrix)
    state = initialize_cg_state(observed, *estimate_group_factors(observed, initial_matrix))
    for _ in range(GROUP_CG_STEP_COUNT):
        state = take_cg_step(observed, state)
    return state.x.left @ state.x.v.T


def test_groups_with_the_papers_solver_reproduce_nonlocal_riemannian():
    incomplete = drop_random_pixels(data.camera()[150:180, 240:279].astype(float), 50)
    # With known pixels from 0 to 255, the pipeline does not rescale the gray levels.
    incomplete = 255 * (incomplete - np.nanmin(incomplete)) / (np.nanmax(incomplete) - np.nanmin(incomplete))
    initial_estimate = interpolate_image(incomplete)
    groups = match_groups(incomplete)
    estimate, _ = average_groups(solve_group_as_in_paper, incomplete, initial_estimate, groups)
    expected = nonlocal_riemannian(incomplete).to_dense()
    is_missing = np.isnan(incomplete)
    difference = np.linalg.norm((estimate.clip(0, 255) - expected)[is_missing])
    assert difference < 0.05 * np.linalg.norm((initial_estimate - expected)[is_missing])


def test_validation_pixels_are_known_pixels_absent_from_training():
    incomplete = drop_random_pixels(np.ones((40, 50)), 30)
    training, is_validation = hold_out_pixels(incomplete)
    assert is_validation.sum() == np.isfinite(incomplete).sum() // 10
    np.testing.assert_array_equal(np.isfinite(training) + is_validation.astype(int), np.isfinite(incomplete))


def test_grid_search_finds_minimum_of_convex_error():
    grid = {"a": (1, 2, 3, 4, 5), "b": (1, 2, 3, 4, 5, 6, 7)}
    best = search_grid(grid, lambda settings: (settings["a"] - 9) ** 2 + (settings["b"] - 2) ** 2)
    assert best == {"a": 5, "b": 2}


@pytest.mark.parametrize("rank", [2, 8])
def test_validated_rank_recovers_noisy_matrix_below_noise_level(rank):
    rng = np.random.default_rng(0)
    truth = 128 + 10 * rng.normal(size=(60, rank)) @ rng.normal(size=(rank, 60))
    incomplete = drop_random_pixels(truth + rng.normal(size=truth.shape), 80)
    estimate, _ = complete_whole_image(SOLVERS["svp"], incomplete)
    assert np.sqrt(np.mean((estimate - truth) ** 2)) < 1

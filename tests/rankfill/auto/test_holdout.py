"""The held-out entries follow the pattern of the missing entries."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import label

from rankfill import observe
from rankfill.auto.holdout import sample_holdout
from tests.support import draw_incomplete_array


def sample_dense_weights(missing_mask, has_times=True, seed=0):
    """Return the weight of each held-out cell, and 0 for the other cells."""
    observed = observe(np.ones(missing_mask.shape), known=~missing_mask)
    holdout = sample_holdout(observed, 10**6, np.random.default_rng(seed), has_times)
    weights = np.zeros(missing_mask.shape)
    weights[tuple(indices[holdout.entries] for indices in observed.indices)] = holdout.weights
    return weights


def find_run_lengths(mask):
    run_labels, _ = label(mask)
    return set(np.bincount(run_labels)[1:])


@given(draw_incomplete_array(), st.booleans())
def test_entries_are_distinct_and_every_column_keeps_a_training_entry(case, has_times):
    data, rng = case
    observed = observe(data)
    holdout = sample_holdout(observed, 1000, rng, has_times)
    assert (np.diff(holdout.entries) > 0).all()
    assert (holdout.weights > 0).all()
    assert set(np.delete(observed.cols, holdout.entries)) == set(observed.cols)


def test_runs_are_copied_at_full_length_within_their_columns():
    missing_mask = np.zeros((2000, 6), bool)
    missing_mask[100:130, 1] = True
    missing_mask[900:907, 4] = True
    holdout_mask = sample_dense_weights(missing_mask) > 0
    assert find_run_lengths(holdout_mask[:, 1]) == {30}
    assert find_run_lengths(holdout_mask[:, 4]) == {7}
    assert not holdout_mask[:, [0, 2, 3, 5]].any()


def test_jointly_missing_columns_are_held_out_together():
    missing_mask = np.zeros((1000, 8), bool)
    missing_mask[np.random.default_rng(0).random(1000) < 0.1, 2:5] = True
    missing_mask[500:510] = True
    holdout_mask = sample_dense_weights(missing_mask)[~missing_mask.any(axis=1)] > 0
    assert {tuple(np.flatnonzero(row)) for row in holdout_mask} == {(), (2, 3, 4), tuple(range(8))}


def test_trailing_run_is_copied_to_last_observed_rows():
    missing_mask = np.zeros((300, 4), bool)
    missing_mask[-20:, 2] = True
    assert np.flatnonzero(sample_dense_weights(missing_mask)[:, 2]).tolist() == list(range(260, 280))


def test_missing_fibers_of_tensor_are_copied_as_fibers():
    missing_mask = np.broadcast_to(np.random.default_rng(0).random((20, 1, 15)) < 0.3, (20, 12, 15))
    holdout_mask = sample_dense_weights(missing_mask, has_times=False) > 0
    assert holdout_mask.any()
    assert (holdout_mask.all(axis=1) == holdout_mask.any(axis=1)).all()


def test_weights_sum_to_missing_count_of_each_column():
    missing_mask = np.random.default_rng(0).random((3000, 4)) < [0.5, 0.1, 0.01, 0.2]
    weight_sums = [
        sample_dense_weights(missing_mask, has_times=False, seed=seed).sum(axis=0) for seed in range(10)
    ]
    assert np.mean(weight_sums, axis=0) == pytest.approx(missing_mask.sum(axis=0), rel=0.1)

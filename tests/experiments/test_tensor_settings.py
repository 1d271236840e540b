"""The selection of ranks and other settings for the tensor-train paper's figures."""

from functools import partial

import numpy as np
import pytest

from _tensors import (
    RANKS,
    SOLVERS,
    TensorSolver,
    drop_random_entries,
    find_local_minimum,
    restore_image,
    select_options,
)
from rankfill import tt_wopt


def make_noisy_image(rank):
    """Return an image whose unfoldings along the rows and columns have rank `rank`, plus noise."""
    rng = np.random.default_rng(0)
    rows, columns = (np.linalg.qr(np.c_[np.ones(24), rng.normal(size=(24, rank - 1))])[0] for _ in range(2))
    plane = 128 + 200 * rows[:, 1:] @ columns[:, 1:].T
    return plane[..., None] * [1, 0.9, 0.8] + rng.normal(size=(24, 24, 3))


@pytest.mark.parametrize(("radius", "expected"), [(1, 1), (2, 3)])
def test_descent_passes_an_increase_only_within_its_radius(radius, expected):
    errors = [5, 3, 4, 1, 2]
    assert find_local_minimum(errors.__getitem__, range(5), 0, radius) == expected


def test_selection_finds_rank_of_noisy_image():
    incomplete = drop_random_entries(make_noisy_image(3), 0.5)
    assert select_options(SOLVERS["tt_wopt_plain"], incomplete)["rank"] == 3


def test_only_final_fit_receives_validation_entries():
    calls = []

    def record_call(incomplete, rank, **options):
        calls.append((np.isfinite(incomplete).sum(), rank))
        return tt_wopt(incomplete, rank, **options)

    truth = make_noisy_image(3)
    incomplete = drop_random_entries(truth, 0.5)
    result = restore_image(TensorSolver(partial(record_call, plain=True, max_iter=10)), truth, incomplete)
    entry_counts, ranks = zip(*calls, strict=True)
    assert entry_counts[-1] == np.isfinite(incomplete).sum()
    assert np.allclose(np.divide(entry_counts[:-1], entry_counts[-1]), 0.9, atol=0.03)
    assert ranks[-1] == result.rank
    assert set(ranks) <= set(RANKS)


def test_settings_do_not_depend_on_hidden_entries():
    truth = make_noisy_image(3)
    incomplete = drop_random_entries(truth, 0.5)
    other_truth = np.nan_to_num(incomplete)
    first, second = (
        restore_image(SOLVERS["tt_wopt_plain"], image, incomplete) for image in (truth, other_truth)
    )
    assert (first.rank, first.settings) == (second.rank, second.settings)

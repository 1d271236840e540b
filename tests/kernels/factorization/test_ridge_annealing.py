import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kernels.factorization.ridge_annealing import RidgeAnnealing
from rankfill import observe
from tests.support import make_low_rank_problem

TERM_NORMS = np.array([0, 1e-3, 1e3, 2e3])


@pytest.fixture
def annealing():
    observed = observe(make_low_rank_problem()[1])
    return RidgeAnnealing(observed, observed.norm)


def test_ridge_is_inverse_to_term_norm_up_to_a_limit(annealing):
    ridges = annealing.compute_ridges(0.5, TERM_NORMS)
    assert ridges[0] == ridges[1] > ridges[2] > 0
    assert ridges[2] == pytest.approx(2 * ridges[3])


def test_ridge_does_not_decay_while_steps_are_large(annealing):
    expected = annealing.compute_ridges(0.5, TERM_NORMS)
    annealing.decay_if_stalled(residual=0.5, change=0.1)
    assert_array_equal(annealing.compute_ridges(0.5, TERM_NORMS), expected)


def test_ridge_decreases_to_zero_in_six_stalled_sweeps(annealing):
    for _ in range(6):
        assert annealing.is_active
        previous_ridges = annealing.compute_ridges(0.5, TERM_NORMS)
        annealing.decay_if_stalled(residual=0.5, change=0.001)
        assert (annealing.compute_ridges(0.5, TERM_NORMS) < previous_ridges).all()
    assert not annealing.is_active
    assert not annealing.compute_ridges(0.5, TERM_NORMS).any()

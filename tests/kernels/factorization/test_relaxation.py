import numpy as np
import pytest

from kernels.factorization.relaxation import AdaptiveRelaxation, predict_block_coupling
from rankfill import observe


def test_relaxation_accelerates_two_block_iteration():
    cosine = 0.99  # Without relaxation, 100 sweeps reduce the error only to cosine**200 = 0.13.
    relaxation = AdaptiveRelaxation()
    x = y = 1.0
    for _ in range(100):
        x_step = relaxation.factor * (cosine * y - x)
        x += x_step
        y_step = relaxation.factor * (cosine * x - y)
        y += y_step
        relaxation.record_sweep(np.hypot(x_step, y_step))
    assert abs(x) < 1e-6


def test_growing_steps_reduce_relaxation_to_its_minimum():
    relaxation = AdaptiveRelaxation()
    relaxation.restart(min_coupling=0.96)
    relaxation.restart(min_coupling=0.75)
    assert relaxation.factor == pytest.approx(5 / 3)
    for change in range(1, 20):
        relaxation.record_sweep(change)
    assert relaxation.factor == pytest.approx(4 / 3)


def test_predicted_coupling_is_zero_without_missing_entries():
    assert predict_block_coupling(observe(np.ones((8, 6))), rank=2) == 0

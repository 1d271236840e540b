import numpy as np
import pytest

from rankfill import variable_projection
from structure_from_motion import load_tracks


def test_variable_projection_attains_best_known_rmse_on_trimmed_dinosaur(data_directory):
    data = load_tracks("dino_trimmed")
    fit = variable_projection(data, 4, restarts=5)
    assert np.sqrt(np.nanmean((fit.to_dense() - data) ** 2)) == pytest.approx(1.084673, abs=1e-6)

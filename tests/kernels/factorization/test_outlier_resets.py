from unittest.mock import Mock

import numpy as np

from kernels.factorization.outlier_resets import OutlierResets, find_outlier_rows


def test_find_outlier_rows_compares_residuals_per_entry():
    entry_counts = np.r_[2, 1000, 0, np.full(100, 10)]
    squared_residuals = np.r_[1000.0, 1000.0, 0.0, np.ones(100)]
    assert np.flatnonzero(find_outlier_rows(squared_residuals, entry_counts)).tolist() == [0]


def test_rows_are_not_reset_while_steps_are_large():
    reset_rows = Mock(return_value=True)
    assert not OutlierResets(reset_rows).reset_if_stalled(residual=1, change=0.5)
    reset_rows.assert_not_called()


def test_only_effective_resets_count_toward_limit_of_five():
    resets = OutlierResets(Mock(side_effect=[False] * 3 + [True] * 7))
    results = [resets.reset_if_stalled(residual=1, change=0.1) for _ in range(10)]
    assert results == [False] * 3 + [True] * 5 + [False] * 2

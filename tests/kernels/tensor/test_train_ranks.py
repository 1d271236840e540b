import numpy as np
import pytest

from kernels.tensor.train_ranks import check_bond_ranks


def test_integer_rank_is_clipped_to_each_bond():
    assert check_bond_ranks(25, (256, 256, 3)) == (1, 25, 3, 1)


def test_rank_sequence_gets_boundary_ranks():
    assert check_bond_ranks(np.array([2, 4]), (5, 6, 7)) == (1, 2, 4, 1)


@pytest.mark.parametrize(
    ("rank", "message"),
    [([2], "each of the 2 bonds"), ([6, 2], "bond 0 must be"), ([1, 7], r"allows \(1, 6\)")],
)
def test_invalid_rank_sequence_raises(rank, message):
    with pytest.raises(ValueError, match=message):
        check_bond_ranks(rank, (5, 6, 7))

"""The bond ranks of a tensor train: one for each pair of adjacent axes, and a 1 at both ends."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from kernels.data.validation import check_integer

Ranks = int | Sequence[int]


def check_bond_ranks(rank: Any, shape: tuple[int, ...]) -> tuple[int, ...]:
    """Validate the user's `rank`, and return the bond ranks. One integer is clipped to each bond's limit."""
    max_ranks = [min(prod(shape[:bond]), prod(shape[bond:])) for bond in range(1, len(shape))]
    if np.ndim(rank) == 0:
        rank = check_integer("rank", rank, 1, max(max_ranks))
        return (1, *[min(rank, max_rank) for max_rank in max_ranks], 1)
    if len(rank) != len(max_ranks):
        raise ValueError(
            f"rank must be one integer, or one for each of the {len(max_ranks)} bonds, got {rank}."
        )
    inner_ranks = [
        check_integer(f"the rank of bond {bond}", value, 1, max_ranks[bond])
        for bond, value in enumerate(rank)
    ]
    ranks = (1, *inner_ranks, 1)
    feasible_ranks = clip_to_feasible_ranks(ranks, shape)
    if ranks != feasible_ranks:
        raise ValueError(
            "Each rank must be at most an adjacent rank times the length of the axis between them: "
            f"rank={ranks[1:-1]} allows {feasible_ranks[1:-1]}."
        )
    return ranks


def clip_to_feasible_ranks(ranks: Sequence[int], shape: tuple[int, ...]) -> tuple[int, ...]:
    """Limit each bond rank to each adjacent rank times the length of the axis between the two bonds."""
    clipped = list(ranks)
    bonds = range(1, len(shape))
    for bond in [*bonds, *reversed(bonds)]:
        clipped[bond] = min(
            clipped[bond], clipped[bond - 1] * shape[bond - 1], clipped[bond + 1] * shape[bond]
        )
    return tuple(clipped)


def count_train_parameters(ranks: Sequence[int], shape: tuple[int, ...]) -> int:
    """Return the dimension of the manifold of trains: the core sizes, minus a basis change at each bond."""
    return sum(map(prod, list_core_shapes(ranks, shape))) - sum(rank**2 for rank in ranks[1:-1])


def list_core_shapes(ranks: Sequence[int], shape: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """Return (left rank, axis length, right rank) for each core."""
    return list(zip(ranks, shape, ranks[1:], strict=False))

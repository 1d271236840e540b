"""The model of the tensor-train solvers, and its arithmetic."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod, sqrt
from typing import Self

import numpy as np
from numpy.random import Generator

from kernels.data.connectivity import Components, fill_empty_slices, find_empty_slices
from kernels.linalg.sparse_products import sample_product_at
from kernels.linalg.tall_matrices import compute_thin_svd
from kernels.matrix.model import LowRank, fill_undetermined_factors
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from kernels.runtime.parallel import map_chunks
from kernels.tensor.index_tree import Matricization, find_balanced_bond
from kernels.tensor.train_contraction import reverse_cores
from kernels.tensor.train_objective import compute_left_right_interfaces
from kernels.tensor.train_ranks import list_core_shapes

# Number of copies of the cores that the memory check allows for a solver. An estimate.
_TT_CORE_COPY_COUNT = 16
# Added to a norm that can be zero, before a division or a logarithm. Negligible for scaled data.
_TT_MIN_NORM = 1e-30
# Relative magnitude of the random components that `resize_ranks` adds. Empirical.
_TT_RESIZE_NOISE = 1e-3


@dataclass(frozen=True, eq=False)
class TensorTrain:
    """A tensor in the tensor-train (TT) format.

    Entry ``(i, j, ...)`` is ``cores[0][:, i] @ cores[1][:, j] @ ...``.

    Parameters
    ----------
    cores : tuple of ndarray
        One array for each axis, of shape (left rank, axis length, right rank). The first and the last rank
        are 1.

    Raises
    ------
    ValueError
        If there are fewer than two cores, or their shapes do not match.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> train = rankfill.TensorTrain((np.ones((1, 2, 3)), np.ones((3, 2, 1))))
    >>> train.ranks
    (1, 3, 1)
    >>> train.to_dense()
    array([[3., 3.],
           [3., 3.]])
    """

    cores: tuple[Array, ...]

    def __post_init__(self) -> None:
        shapes = [core.shape for core in self.cores]
        if not _are_valid_core_shapes(shapes):
            raise ValueError(
                "cores must be two or more arrays with three axes and matching ranks, with rank 1 at both "
                f"ends, got shapes {shapes}."
            )

    @classmethod
    def make_random(
        cls, shape: tuple[int, ...], ranks: Sequence[int], rng: Generator, entry_std: float | None = None
    ) -> Self:
        """Return a tensor train with normally distributed cores.

        Parameters
        ----------
        shape : tuple of int
            Shape of the tensor.
        ranks : sequence of int
            The rank of every bond, with 1 at both ends.
        rng : numpy.random.Generator
            Source of the random numbers.
        entry_std : float, optional
            Standard deviation of the tensor's entries. By default, the cores are standard normal.

        Returns
        -------
        TensorTrain
            The random tensor.
        """
        core_shapes = list_core_shapes(ranks, shape)
        require_memory((sum(map(prod, core_shapes)), _TT_CORE_COPY_COUNT), "lower the rank")
        train = cls(tuple(rng.standard_normal(core_shape) for core_shape in core_shapes))
        if entry_std is None:
            return train
        return train.apply_scale(entry_std / sqrt(prod(ranks)))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the tensor."""
        return tuple(core.shape[1] for core in self.cores)

    @property
    def ranks(self) -> tuple[int, ...]:
        """The rank of every bond, with 1 at both ends."""
        return (1, *[core.shape[2] for core in self.cores])

    def predict(self, *indices: Array) -> Array:
        """Return the entries at `indices`, which are not validated; `Completion.predict` validates them.

        Parameters
        ----------
        *indices : ndarray of int
            One flat array for each axis.

        Returns
        -------
        ndarray
            One value for each index tuple.
        """

        def predict_chunk(chunk: slice) -> Array:
            matricization = Matricization(tuple(index[chunk] for index in indices), self.shape)
            left, right = compute_left_right_interfaces(self.cores, matricization)
            rank = self.ranks[matricization.bond]
            return sample_product_at(
                matricization.rows, matricization.cols, left[-1][:, :rank], right[-1][:, :rank]
            )

        if indices[0].size == 0:
            return np.empty(0)
        return np.concatenate(map_chunks(predict_chunk, indices[0].size))

    def to_dense(self) -> Array:
        """Return all entries as an array."""
        require_memory(self.shape, "use predict(...) for the entries you need")
        bond = find_balanced_bond(self.shape)
        left = np.ones((1, 1))
        for core in self.cores[:bond]:
            left = (left @ core.reshape(len(core), -1)).reshape(-1, core.shape[2])
        right = np.ones((1, 1))
        for core in reversed(self.cores[bond:]):
            right = (core.reshape(-1, core.shape[2]) @ right).reshape(len(core), -1)
        return (left @ right).reshape(self.shape)

    def apply_scale(self, factor: float) -> Self:
        """Return the tensor multiplied by the positive `factor`."""
        scale_per_core = np.float64(factor) ** (1 / len(self.cores))
        return type(self)(tuple(core * scale_per_core for core in self.cores))

    def compute_magnitude(self) -> float:
        """Return the root mean square of the entries."""
        return sqrt(abs(self._compute_mean_product(self)))

    def compute_distance(self, other: Self) -> float:
        """Return the Frobenius norm of ``self - other``, with an error of about 1e-8 times their norms."""
        mean_square = (
            self._compute_mean_product(self)
            - 2 * self._compute_mean_product(other)
            + other._compute_mean_product(other)
        )
        return sqrt(abs(mean_square)) * prod(map(sqrt, self.shape))

    def _compute_mean_product(self, other: Self) -> float:
        """Return the mean of the elementwise product with `other`."""
        gram = np.ones((1, 1))
        for core, other_core in zip(self.cores, other.cores, strict=True):
            gram = propagate_gram(gram, core, other_core) / core.shape[1]
        return float(gram.item())

    def truncate_ranks(self, ranks: Sequence[int] | None = None) -> Self:
        """Return the tensor truncated by TT rounding.

        Parameters
        ----------
        ranks : sequence of int, optional
            The maximum rank of every bond, with 1 at both ends. By default, no bond is truncated.

        Returns
        -------
        TensorTrain
            A train in which every core but the first consists of right singular vectors.
        """
        cores = _orthogonalize_cores(self.cores)
        reversed_ranks = None if ranks is None else ranks[::-1]
        reversed_cores = _orthogonalize_cores(reverse_cores(cores), reversed_ranks)
        return type(self)(tuple(reverse_cores(reversed_cores)))

    def balance_cores(self) -> Self:
        """Return the same tensor with cores of equal norm, each bond's singular values split evenly."""
        cores = list(self.truncate_ranks().cores)
        for axis in range(len(cores) - 1):
            orthonormal_core, remainder = split_core(cores[axis])
            singular_roots = np.sqrt(np.linalg.norm(remainder, axis=1)) + _TT_MIN_NORM
            cores[axis] = orthonormal_core * singular_roots
            cores[axis + 1] = np.tensordot(remainder / singular_roots[:, None], cores[axis + 1], 1)
        norms = np.array([np.linalg.norm(core) + _TT_MIN_NORM for core in cores])
        scales = np.exp(np.log(norms).mean()) / norms
        return type(self)(tuple(core * scale for core, scale in zip(cores, scales, strict=True)))

    def add_train(self, other: Self) -> Self:
        """Return the sum with `other`. Its inner ranks are the sums of the two trains' ranks."""
        cores = []
        for core, other_core in zip(self.cores, other.cores, strict=True):
            block_diagonal = np.pad(core, [(0, len(other_core)), (0, 0), (0, other_core.shape[2])])
            block_diagonal[len(core) :, :, core.shape[2] :] = other_core
            cores.append(block_diagonal)
        cores[0] = cores[0].sum(axis=0, keepdims=True)
        cores[-1] = cores[-1].sum(axis=2, keepdims=True)
        return type(self)(tuple(cores))

    def resize_ranks(self, ranks: tuple[int, ...], rng: Generator) -> Self:
        """Return an approximation with these `ranks`, by truncation or by adding small random components."""
        if ranks == self.ranks:
            return self
        noise = self.make_random(self.shape, ranks, rng, _TT_RESIZE_NOISE * self.compute_magnitude())
        return self.add_train(noise).truncate_ranks(ranks)

    def fill_undetermined(self, components: list[Components]) -> Self:
        """Return the tensor with each unobserved slice set to the mean of the others.

        A tensor with two axes is filled in the same way as a `LowRank` matrix.
        """
        if len(self.cores) == 2:
            matrix = LowRank(self.cores[0][0], self.cores[1][..., 0].T)
            matrix = fill_undetermined_factors(matrix, components[0])
            return type(self)((matrix.left[None], matrix.right.T[..., None]))
        pairs = zip(self.cores, find_empty_slices(components), strict=True)
        return type(self)(tuple(fill_empty_slices(core, is_empty, axis=1) for core, is_empty in pairs))


def _are_valid_core_shapes(shapes: list[tuple[int, ...]]) -> bool:
    """Return whether cores of these `shapes` form a tensor train."""
    if len(shapes) < 2 or any(len(shape) != 3 for shape in shapes):
        return False
    left_ranks = [shape[0] for shape in shapes]
    right_ranks = [shape[2] for shape in shapes]
    return [*left_ranks, 1] == [1, *right_ranks]


def _orthogonalize_cores(cores: Sequence[Array], max_ranks: Sequence[int] | None = None) -> list[Array]:
    """Make every core but the last left-orthonormal, and truncate each bond to `max_ranks` if given."""
    cores = list(cores)
    for axis in range(len(cores) - 1):
        max_rank = None if max_ranks is None else max_ranks[axis + 1]
        cores[axis], remainder = split_core(cores[axis], max_rank)
        cores[axis + 1] = np.tensordot(remainder, cores[axis + 1], 1)
    return cores


def pad_train_with_zeros(train: TensorTrain, ranks: tuple[int, ...]) -> TensorTrain:
    """Return the same tensor with its cores padded to `ranks`."""
    if train.ranks == ranks:
        return train
    cores = []
    for axis, core in enumerate(train.cores):
        padding = [(0, ranks[axis] - len(core)), (0, 0), (0, ranks[axis + 1] - core.shape[2])]
        cores.append(np.pad(core, padding))
    return TensorTrain(tuple(cores))


def split_core(core: Array, rank: int | None = None) -> tuple[Array, Array]:
    """Factor `core` into a core of its leading `rank` left singular vectors and a matrix."""
    unfolding = core.reshape(-1, core.shape[2])
    if len(unfolding) >= unfolding.shape[1]:
        left, singular_values, right = compute_thin_svd(unfolding)
    else:
        right, singular_values, left = compute_thin_svd(unfolding.T)
    return left[:, :rank].reshape(*core.shape[:2], -1), (right * singular_values).T[:rank]


def propagate_gram(gram: Array, core: Array, other_core: Array) -> Array:
    """Extend `gram`, the inner products of two trains' interface vectors, by one core of each train."""
    product = (gram @ other_core.reshape(len(other_core), -1)).reshape(-1, other_core.shape[2])
    return core.reshape(-1, core.shape[2]).T @ product

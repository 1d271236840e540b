"""The residual of a tensor train on the observed entries, its gradient, and a weight decay."""

from collections.abc import Sequence
from math import prod

from kernels.data.observed import Observed
from kernels.linalg.sparse_products import compute_residual, multiply_sparse, multiply_sparse_transposed
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR
from kernels.tensor.index_tree import Matricization
from kernels.tensor.train_contraction import backpropagate_to_cores, compute_interfaces, reverse_cores

# A factor of 1 gives the most probable cores if the residual equals the noise, but the residual is smaller.
# Empirical, from noisy random trains; at 4, the decay starts to remove every component.
_TT_WEIGHT_DECAY_FACTOR = 3


def compute_left_right_interfaces(
    cores: Sequence[Array], matricization: Matricization
) -> tuple[list[Array], list[Array]]:
    """Return the interface tables of the left and of the right tree of `matricization`."""
    left = compute_interfaces(cores, matricization.left_levels)
    right = compute_interfaces(reverse_cores(cores), matricization.right_levels)
    return left, right


def compute_decay_per_variance(observed: Observed, ranks: Sequence[int]) -> float:
    """Return the ratio of the weight decay of the cores to the mean squared residual.

    It is a multiple of the inverse variance of Gaussian cores whose train has the mean square of `observed`.
    """
    mean_square = max(observed.root_mean_square**2, FLOAT64_MIN_DENOMINATOR)
    order = len(observed.shape)
    precision = prod(rank ** (1 / order) for rank in ranks) / mean_square ** (1 / order)
    return float(_TT_WEIGHT_DECAY_FACTOR * precision)


class TTEvaluator:
    """Evaluates tensor trains on the observed entries, through the sparse matrix of a `Matricization`."""

    def __init__(self, observed: Observed) -> None:
        self._matricization = Matricization(observed.indices, observed.shape)
        self._matrix = self._matricization.to_matrix(observed)

    def compute_residual(self, cores: Sequence[Array]) -> Array:
        """Return the observed values minus the train's values."""
        left, right = compute_left_right_interfaces(cores, self._matricization)
        rank = len(cores[self._matricization.bond])
        return compute_residual(self._matrix, left[-1][:, :rank], right[-1][:, :rank])

    def compute_gradients(
        self, cores: Sequence[Array], residuals: Array, core_index: int | None = None
    ) -> list[Array]:
        """Return the gradient, in each core, of the inner product of `residuals` and the train's values.

        If `core_index` is not None, the list has only the gradient in that core.
        """
        matricization = self._matricization
        left, right = compute_left_right_interfaces(cores, matricization)
        rank = len(cores[matricization.bond])
        gradients = []
        if core_index is None or core_index < matricization.bond:
            table_gradient = multiply_sparse(self._matrix, residuals, right[-1][:, :rank])
            gradients += backpropagate_to_cores(
                cores, matricization.left_levels, left, table_gradient, core_index
            )
        if core_index is None or core_index >= matricization.bond:
            table_gradient = multiply_sparse_transposed(self._matrix, residuals, left[-1][:, :rank])
            reversed_index = None if core_index is None else len(cores) - 1 - core_index
            reversed_gradients = backpropagate_to_cores(
                reverse_cores(cores), matricization.right_levels, right, table_gradient, reversed_index
            )
            gradients += reverse_cores(reversed_gradients)
        return gradients

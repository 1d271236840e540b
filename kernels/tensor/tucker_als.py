"""Sweeps of alternating least squares over the factors and the core of a Tucker model.

The factors are orthonormal. The penalty is a weighted sum of the squared elements of the core, in the basis
of its higher-order SVD. The weight of an element is the sum of the ridges of the slices that contain it.
"""

from functools import reduce
from math import prod

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike

from kernels.data.observed import Observed
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.linalg.sparse_products import compute_residual, multiply_sparse_transposed, sample_product
from kernels.linalg.tall_matrices import dot, orthonormalize_columns
from kernels.runtime.array_types import Array
from kernels.runtime.jit import kernel
from kernels.runtime.parallel import parallel_kernel, partition_evenly
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR
from kernels.tensor.index_tree import TreeLevel
from kernels.tensor.mode_products import fold_axis, multiply_axes, multiply_axis, unfold_axis
from kernels.tensor.shrinkage_sweeps import SweepResult, SweepSettings
from kernels.tensor.tucker_model import Tucker
from kernels.tensor.unfolding_entries import SparseUnfolding

# An element of the core has one ridge for each axis. They share this multiple of the Wiener ridge. Empirical.
_TUCKER_TOTAL_RIDGE = 1.5


def limit_tucker_ranks(ranks: list[int]) -> tuple[int, ...]:
    """Return each rank reduced to the product of the others, which no unfolding of the core can exceed."""
    return tuple(min(rank, prod(ranks) // rank) for rank in ranks)


def count_tucker_parameters(shape: tuple[int, ...], ranks: tuple[int, ...]) -> int:
    """Return the dimension of the manifold of the tensors of multilinear rank `ranks`."""
    return prod(ranks) + sum(rank * (length - rank) for length, rank in zip(shape, ranks, strict=True))


@parallel_kernel
def _contract_nodes(
    start: int, stop: int, table: Array, parent: Array, factor: Array, index: Array, out: Array
) -> None:
    """Add ``factor[index[node]] @ table[parent[node]]`` to ``out[node]`` for the nodes in the range."""
    # Unsigned indices omit Numba's negative-index check.
    for node in range(np.uint64(start), np.uint64(stop)):
        table_row = np.uint32(parent[node])
        for k in range(np.uint64(factor.shape[1])):
            coefficient = factor[np.uint32(index[node]), k]
            for column in range(np.uint64(out.shape[1])):
                out[node, column] += coefficient * table[table_row, k, column]


@kernel
def _scatter_nodes(gradient: Array, parent: Array, factor: Array, index: Array, out: Array) -> None:
    """Add the outer product of ``factor[index[node]]`` and ``gradient[node]`` to ``out[parent[node]]``."""
    for node in range(np.uint64(len(gradient))):
        out_row = np.uint32(parent[node])
        for k in range(np.uint64(factor.shape[1])):
            coefficient = factor[np.uint32(index[node]), k]
            for column in range(np.uint64(gradient.shape[1])):
                out[out_row, k, column] += coefficient * gradient[node, column]


def _is_full_level(level: TreeLevel, entry_count: int) -> bool:
    """Return whether `level` has every pair of a parent and an index, in row-major order."""
    return level.parent_count * level.axis_length <= entry_count


class TuckerALSState:
    """The unfoldings of the observed entries, on which Tucker factors and cores are refitted."""

    def __init__(
        self, observed: Observed, ranks: tuple[int, ...], unfoldings: list[SparseUnfolding] | None = None
    ) -> None:
        self._ranks = ranks
        self.parameter_count = count_tucker_parameters(observed.shape, ranks)
        self._observed = observed
        self._unfoldings = unfoldings or [
            SparseUnfolding(observed, axis) for axis in range(len(observed.shape))
        ]
        # The longest axis leaves the smallest index tree.
        self._core_axis = int(np.argmax(observed.shape))

    def compute_restart_model(self, rng: Generator) -> Tucker:
        """Return a model with random factors."""
        return self.compute_initial_model(rng, None, is_spectral=False)

    def make_constant_model(self, value: float) -> Tucker:
        """Return the model whose entries all equal `value`."""
        core = np.zeros(self._ranks)
        core.flat[0] = value
        return Tucker(core, tuple(map(np.ones, zip(self._observed.shape, self._ranks, strict=True))))

    def compute_initial_model(
        self, rng: Generator, start: Tucker | None, *, is_spectral: bool = True
    ) -> Tucker:
        """Return a model with orthonormal factors, which begin with the columns of those of `start`."""
        ranks = self._ranks
        bases = [
            unfolding.estimate_basis(rank, rng, is_spectral=is_spectral)
            for unfolding, rank in zip(self._unfoldings, ranks, strict=True)
        ]
        if start is None:
            factors = [orthonormalize_columns(basis) for basis in bases]
            penalties = np.zeros(ranks)
            return Tucker(self._refit_core(np.zeros(ranks), factors, penalties)[0], tuple(factors))
        for basis, start_factor in zip(bases, start.factors, strict=True):
            basis[:, : start_factor.shape[1]] = start_factor[:, : basis.shape[1]]
        factors = [np.linalg.qr(basis).Q for basis in bases]
        projections = [factor.T @ old for factor, old in zip(factors, start.factors, strict=True)]
        return Tucker(multiply_axes(start.core, projections), tuple(factors))

    def run_sweep(self, model: Tucker, settings: SweepSettings) -> SweepResult[Tucker]:
        """Refit each factor of `model`, and then its core."""
        core = model.core
        factors = list(model.factors)
        squared_step = 0.0
        energies = []
        for axis in range(core.ndim):
            core, factors[axis], slice_energies = _rotate_to_singular_basis(core, factors[axis], axis)
            energies.append(slice_energies)
        slice_ridges = [
            settings.compute_ridges(axis_energies * core.ndim / _TUCKER_TOTAL_RIDGE)
            for axis_energies in energies
        ]
        penalties = reduce(np.add.outer, slice_ridges)
        for axis in range(core.ndim):
            core, factors[axis], factor_step = self._refit_factor(core, factors, axis, penalties, settings)
            core, factors[axis], energies[axis] = _rotate_to_singular_basis(core, factors[axis], axis)
            squared_step += factor_step
        core, squared_residual, core_step = self._refit_core(core, factors, penalties)

        parameter_count = np.sum(1 / (1 + penalties))
        for factor, ridges in zip(factors, slice_ridges, strict=True):
            parameter_count += (len(factor) - len(ridges)) * np.sum(1 / (1 + ridges))
        return SweepResult(
            Tucker(core, tuple(factors)),
            squared_residual=squared_residual,
            squared_step=squared_step + core_step,
            effective_parameter_count=float(parameter_count),
            min_parameter_energy=float(min(map(np.min, energies))),
        )

    def _refit_factor(
        self, core: Array, factors: list[Array], axis: int, penalties: Array, settings: SweepSettings
    ) -> tuple[Array, Array, float]:
        """Return the new core, the new orthonormal factor of `axis`, and the squared norm of the step."""
        unfolded_core = unfold_axis(core, axis)
        # An orthonormal basis of the core's rows in which the penalty is diagonal.
        row_basis = np.linalg.qr(unfolded_core.T).Q.T
        penalty_matrix = (row_basis * unfold_axis(penalties, axis)) @ row_basis.T
        ridges, rotation = np.linalg.eigh(penalty_matrix)
        row_basis = rotation.T @ row_basis
        basis_core = fold_axis(row_basis, core.shape, axis)

        design = self._build_design(basis_core, factors, axis, settings.dtype)
        coefficients = factors[axis] @ (unfolded_core @ row_basis.T)
        refit = self._unfoldings[axis].refit_factor(coefficients, design, ridges.clip(0), settings.relaxation)
        factor = orthonormalize_columns(refit.factor)
        return multiply_axis(basis_core, factor.T @ refit.factor, axis), factor, refit.squared_step

    def _refit_core(self, core: Array, factors: list[Array], penalties: Array) -> tuple[Array, float, float]:
        """Return `core` after a preconditioned gradient step, and the squared residual and step.

        The factors are orthonormal, so the Hessian is nearly diagonal and one exact line search suffices.
        """
        axis = self._core_axis
        matrix = self._unfoldings[axis].matrix
        factor = factors[axis]
        rank = factor.shape[1]
        ridges = self._observed.density * penalties
        residuals = compute_residual(matrix, factor, self._build_design(core, factors, axis, float)[:, :rank])
        leaf_gradient = multiply_sparse_transposed(matrix, residuals, factor)
        descent = self._backpropagate_to_core(leaf_gradient, factors, axis) - ridges * core
        direction = descent / (1 + penalties)
        update = sample_product(matrix, factor, self._build_design(direction, factors, axis, float)[:, :rank])
        curvature = dot(update, update) + float(np.vdot(direction, ridges * direction))
        step_length = float(np.vdot(descent, direction)) / max(curvature, FLOAT64_MIN_DENOMINATOR)
        residuals -= step_length * update
        return core + step_length * direction, dot(residuals, residuals), step_length**2 * curvature

    def _build_design(self, core: Array, factors: list[Array], axis: int, dtype: DTypeLike) -> Array:
        """Return the padded contraction of `core` with the other factors' rows, at each leaf of `axis`."""
        unfolding = self._unfoldings[axis]
        rank = core.shape[axis]
        transposed = core.transpose(*unfolding.other_axes, axis)
        table = np.zeros((*transposed.shape[:-1], rank + -rank % HALF_LANES), dtype)
        table[..., :rank] = transposed
        for other_axis, level in zip(unfolding.other_axes, unfolding.levels, strict=True):
            factor = np.ascontiguousarray(factors[other_axis], dtype)
            blocks = table.reshape(level.parent_count, factor.shape[1], -1)
            if _is_full_level(level, self._observed.size):
                table = (factor @ blocks).reshape(level.index.size, -1)
            else:
                table = np.zeros((level.index.size, blocks.shape[2]), dtype)
                block_bounds = partition_evenly(len(table), table.size * factor.shape[1])
                _contract_nodes(block_bounds, blocks, level.parent, factor, level.index, table)
        return table

    def _backpropagate_to_core(self, gradient: Array, factors: list[Array], axis: int) -> Array:
        """Apply the adjoint of `_build_design` to `gradient`, which has one unpadded row for each leaf."""
        unfolding = self._unfoldings[axis]
        for other_axis, level in zip(unfolding.other_axes[::-1], unfolding.levels[::-1], strict=True):
            factor = np.ascontiguousarray(factors[other_axis])
            if _is_full_level(level, self._observed.size):
                blocks = factor.T @ gradient.reshape(level.parent_count, level.axis_length, -1)
            else:
                blocks = np.zeros((level.parent_count, factor.shape[1], gradient.shape[1]))
                _scatter_nodes(np.ascontiguousarray(gradient), level.parent, factor, level.index, blocks)
            gradient = blocks.reshape(level.parent_count, -1)
        axes = [*unfolding.other_axes, axis]
        return gradient.reshape([factors[k].shape[1] for k in axes]).transpose(np.argsort(axes))


def _rotate_to_singular_basis(core: Array, factor: Array, axis: int) -> tuple[Array, Array, Array]:
    """Return the core with orthogonal slices along `axis`, its factor, and their energies per parameter."""
    unfolded_core = unfold_axis(core, axis)
    squared_norms, rotation = np.linalg.eigh(unfolded_core @ unfolded_core.T)
    rotation = rotation[:, ::-1]
    energies = squared_norms[::-1].clip(0) / (len(factor) + unfolded_core.shape[1])
    return fold_axis(rotation.T @ unfolded_core, core.shape, axis), factor @ rotation, energies

"""Sweeps of alternating least squares over the factors of a CP model."""

from math import prod

import numpy as np
from numpy.random import Generator
from numpy.typing import DTypeLike

from kernels.data.conversion import observe_real
from kernels.data.observed import Observed
from kernels.linalg.row_accumulation import HALF_LANES
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import parallel_kernel, partition_evenly
from kernels.runtime.simd import pad_columns
from kernels.tensor.cp import CP, copy_cp_components
from kernels.tensor.mode_products import multiply_axis, unfold_axis
from kernels.tensor.shrinkage_sweeps import ShrinkageSweeps, SweepResult, SweepSettings
from kernels.tensor.tucker_als import TuckerALSState, count_tucker_parameters, limit_tucker_ranks
from kernels.tensor.unfolding_entries import SparseUnfolding

# A column of smaller norm is treated as zero. Its square is still a normal float32 number.
_CP_MIN_COLUMN_NORM = 1e-18
# Lower limit of the effective number of observed entries of a credible component. Empirical.
_CP_MIN_SUPPORT = 10
# A Tucker fit initializes the model if its core has at most this multiple of the CP parameters. Empirical.
_CP_MAX_CORE_RATIO = 10
# The core is decomposed up to this many times, until the relative residual is below the limit. Empirical.
_CP_MAX_CORE_TRIALS = 4
_CP_ACCEPTED_CORE_RESIDUAL = 0.1
# This fraction of the largest slice norm of the core limits the amplification of its noise. Empirical.
_CP_MIN_SLICE_FRACTION = 0.01


def count_component_parameters(shape: tuple[int, ...]) -> int:
    """Return the degrees of freedom of one outer product."""
    return sum(shape) - len(shape) + 1


@parallel_kernel
def _multiply_node_rows(
    start: int, stop: int, table: Array, parent: Array, factor: Array, index: Array, out: Array
) -> None:
    """Set ``out[node] = table[parent[node]] * factor[index[node]]`` for the nodes in the range."""
    # Unsigned indices omit Numba's negative-index check.
    for node in range(np.uint64(start), np.uint64(stop)):
        table_row = np.uint32(parent[node])
        factor_row = np.uint32(index[node])
        for column in range(np.uint64(out.shape[1])):
            out[node, column] = table[table_row, column] * factor[factor_row, column]


class CPALSState:
    """The unfoldings of the observed entries, on which CP factors are refitted."""

    def __init__(self, observed: Observed, rank: int) -> None:
        self._observed = observed
        self._rank = rank
        self._unfoldings = [SparseUnfolding(observed, axis) for axis in range(len(observed.shape))]
        self.parameter_count = rank * count_component_parameters(observed.shape)
        if sum(length > 1 for length in observed.shape) <= 2:
            self.parameter_count -= rank * (rank - 1)  # A matrix does not depend on the basis of its factors.

    def compute_initial_model(self, rng: Generator, start: CP | None) -> CP:
        """Return the leading components of `start` and random new ones, or else a spectral start."""
        if start is None:
            return self._compute_cold_model(rng, is_spectral=True)
        observed = self._observed
        model = self._compute_basis_model(rng, is_spectral=False)
        residual = np.linalg.norm(observed.values - start.predict(*observed.indices)) / observed.norm
        model.factors[0][:] *= residual
        copy_cp_components(start, model)
        return model

    def compute_restart_model(self, rng: Generator) -> CP:
        """Return the decomposition of a Tucker fit from random factors."""
        return self._compute_cold_model(rng, is_spectral=False)

    def _compute_basis_model(self, rng: Generator, *, is_spectral: bool) -> CP:
        """Return singular vectors of the unfoldings, or random vectors, scaled to the norm of the data."""
        observed = self._observed
        factors = [
            unfolding.estimate_basis(self._rank, rng, is_spectral=is_spectral)
            for unfolding in self._unfoldings
        ]
        factors[0] *= observed.root_mean_square * np.sqrt(prod(observed.shape) / self._rank)
        return CP(tuple(factors))

    def _compute_cold_model(self, rng: Generator, *, is_spectral: bool) -> CP:
        """Return the CP decomposition of a Tucker fit, or basis vectors for a matrix or too large a core.

        With missing entries, other starts often end with components concentrated on the largest values.
        """
        observed = self._observed
        ranks = limit_tucker_ranks([min(self._rank, length) for length in observed.shape])
        is_determined = count_tucker_parameters(observed.shape, ranks) < observed.size
        if len(ranks) == 2 or not is_determined or prod(ranks) > _CP_MAX_CORE_RATIO * self.parameter_count:
            return self._compute_basis_model(rng, is_spectral=is_spectral)
        tucker_state = TuckerALSState(observed, ranks, self._unfoldings)
        tucker_start = tucker_state.compute_initial_model(rng, None, is_spectral=is_spectral)
        compressed = ShrinkageSweeps(observed, tucker_state).compute_rough_fit(tucker_start).model
        # Equal slice norms give the components similar weights, so that the fit does not miss the weak ones.
        slice_norms = np.linalg.norm(unfold_axis(compressed.core, 0), axis=1)
        slice_norms += _CP_MIN_SLICE_FRACTION * slice_norms.max() + _CP_MIN_COLUMN_NORM
        core = observe_real(multiply_axis(compressed.core, np.diag(1 / slice_norms), 0))
        core_state = CPALSState(core, self._rank)
        core_sweeps = ShrinkageSweeps(core, core_state)
        core_fits = []
        for _ in range(_CP_MAX_CORE_TRIALS):
            core_fits.append(core_sweeps.compute_rough_fit(core_state.compute_initial_model(rng, None)))
            if core_fits[-1].residual < _CP_ACCEPTED_CORE_RESIDUAL:
                break
        core_model = min(core_fits, key=lambda fit: fit.residual).model
        bases = (compressed.factors[0] * slice_norms, *compressed.factors[1:])
        pairs = zip(bases, core_model.factors, strict=True)
        return CP(tuple(basis @ factor for basis, factor in pairs)).apply_scale(core.scale)

    def make_constant_model(self, value: float) -> CP:
        """Return the model whose entries all equal `value`."""
        return CP.make_constant(self._observed.shape, value, self._rank)

    def run_sweep(self, model: CP, settings: SweepSettings) -> SweepResult[CP]:
        """Refit each factor, with a penalty on the squared Frobenius norm of each component."""
        factors, column_norms = zip(*map(_normalize_cp_columns, model.factors), strict=True)
        unit_factors = list(factors)
        weights = np.prod(column_norms, axis=0)
        parameter_count = count_component_parameters(model.shape)
        ridges = settings.compute_ridges(weights**2 / parameter_count)
        squared_step = 0.0
        for axis, unfolding in enumerate(self._unfoldings):
            design = _build_cp_design(unfolding, unit_factors, settings.dtype)
            refit = unfolding.refit_factor(unit_factors[axis] * weights, design, ridges, settings.relaxation)
            unit_factors[axis], weights = _normalize_cp_columns(refit.factor)
            squared_step += refit.squared_step
        scales = weights ** (1 / len(unit_factors))
        # A component that is concentrated on a few entries is as doubtful as a weak one.
        concentrations = np.prod([np.sum(factor**4, axis=0) for factor in unit_factors], axis=0)
        is_supported = self._observed.density > _CP_MIN_SUPPORT * concentrations
        return SweepResult(
            CP(tuple(factor * scales for factor in unit_factors)),
            squared_residual=refit.squared_residual,
            squared_step=squared_step,
            effective_parameter_count=self.parameter_count * float(np.mean(1 / (1 + ridges))),
            min_parameter_energy=float(np.min(weights * is_supported)) ** 2 / parameter_count,
        )


def _normalize_cp_columns(factor: Array) -> tuple[Array, Array]:
    """Return the unit columns of `factor`, and their norms. A zero column becomes constant."""
    norms = np.linalg.norm(factor, axis=0)
    is_zero = norms < _CP_MIN_COLUMN_NORM
    unit_columns = factor / np.where(is_zero, 1, norms)
    unit_columns[:, is_zero] = 1 / np.sqrt(len(factor))
    return unit_columns, np.where(is_zero, 0, norms)


def _build_cp_design(unfolding: SparseUnfolding, factors: list[Array], dtype: DTypeLike) -> Array:
    """Return the padded product of the other factors' rows at each leaf of `unfolding`."""
    padded = [pad_columns(factors[axis], HALF_LANES, dtype) for axis in unfolding.other_axes]
    table = padded[0].take(unfolding.levels[0].index, axis=0)
    for factor, level in zip(padded[1:], unfolding.levels[1:], strict=True):
        product = np.empty((level.index.size, table.shape[1]), dtype)
        block_bounds = partition_evenly(len(product), product.size)
        _multiply_node_rows(block_bounds, table, level.parent, factor, level.index, product)
        table = product
    return table

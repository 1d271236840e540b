"""Random divisions of the known entries into a method's input and the held-out entries that score it."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.linalg import norm
from scipy.sparse import coo_array, issparse

from kernels.data.conversion import ObservedLike, observe
from kernels.data.labels import extract_frame_values, is_frame
from kernels.data.observed import Observed
from kernels.data.validation import check_integer, check_real
from kernels.runtime.array_types import Array
from kernels.solver.protocols import Model
from kernels.solver.result import Completion

# An arbitrary key that makes the masks independent of data from ``default_rng(seed)``.
_MASK_SPAWN_KEY = (62,)


@dataclass(frozen=True, eq=False)
class Entries:
    """Entries of an array of `shape`. `is_sparse` tells whether methods receive them as a sparse array."""

    shape: tuple[int, ...]
    indices: tuple[Array, ...]
    values: Array
    is_sparse: bool

    @classmethod
    def from_data(cls, data: ObservedLike) -> Self:
        """Collect the known entries of any input of `observe`, as floating-point numbers."""
        observed = observe(data)
        is_sparse = issparse(data) or isinstance(data, Observed)
        return cls(observed.shape, observed.indices, observed.values * observed.scale, is_sparse)

    def select(self, mask: Array) -> Entries:
        """Return a copy of the entries where `mask` is True."""
        indices = tuple(index[mask] for index in self.indices)
        return Entries(self.shape, indices, self.values[mask], self.is_sparse)

    def to_array(self) -> Any:
        """Return a new sparse array, or a new dense one with NaN at all other entries."""
        if self.is_sparse:
            return coo_array((self.values, self.indices), shape=self.shape, copy=True)
        array = np.full(self.shape, np.nan, self.values.dtype)
        array[self.indices] = self.values
        return array

    def extract_estimates(self, result: Any) -> Array:
        """Return the values at these entries of a method's `result`: an array, a `Completion` or a model."""
        model = result.model if isinstance(result, Completion) else result
        if self.is_sparse and isinstance(model, Model):
            _check_result_shape(model.shape, self.shape)
            estimates = model.predict(*self.indices)
        else:
            estimates = convert_dense_result(result, self.shape)[self.indices]
        invalid_count = np.count_nonzero(~np.isfinite(estimates))
        if invalid_count:
            raise ValueError(
                f"the result must be finite, got NaN or inf at {invalid_count} held-out entries."
            )
        return estimates

    def compute_residuals(self, estimates: Array) -> Array:
        """Return `estimates` minus the values, in at least double precision."""
        return estimates - self.values.astype(np.result_type(self.values, float))

    def compute_relative_error(self, estimates: Array) -> float:
        """Return the norm of the residuals relative to that of the values, or absolute if these are zero."""
        # SciPy's norm does not overflow or underflow.
        return float(norm(self.compute_residuals(estimates), check_finite=False)) / float(
            norm(self.values) or 1
        )


def convert_dense_result(result: Any, shape: tuple[int, ...]) -> Array:
    """Return a method's `result` as a numeric array of `shape`, with NaN at any masked entries."""
    if result is None:
        raise TypeError("the method must return or yield an array or a Completion, got None.")
    if isinstance(result, Completion | Model):
        array = result.to_dense()
    elif is_frame(result):
        array = extract_frame_values(result)
    else:
        array = check_real(result.toarray() if issparse(result) else result, or_complex=True)
    _check_result_shape(array.shape, shape)
    return np.where(result.mask, np.nan, array) if isinstance(result, np.ma.MaskedArray) else array


def _check_result_shape(shape: tuple[int, ...], expected_shape: tuple[int, ...]) -> None:
    if shape != expected_shape:
        raise ValueError(f"the result must have shape {expected_shape}, got {shape}.")


def find_exact_rank(entries: Entries) -> int | None:
    """Return the numerical rank of a fully known, dense, rank-deficient matrix, and otherwise None."""
    if entries.is_sparse or len(entries.shape) != 2 or entries.values.size < np.prod(entries.shape):
        return None
    rank = max(int(np.linalg.matrix_rank(entries.to_array())), 1)
    return rank if rank < min(entries.shape) else None


def assign_sampling_units(entries: Entries, channel_axis: int | None) -> Array:
    """Return consecutive unit indices, which are equal for entries that differ only along `channel_axis`."""
    if channel_axis is None:
        units = np.arange(entries.values.size)
    else:
        axis_count = len(entries.shape)
        channel_axis = check_integer("channel_axis", channel_axis, -axis_count, axis_count - 1)
        indices = list(entries.indices)
        indices[channel_axis] = np.zeros_like(indices[channel_axis])
        units = np.unique_inverse(np.ravel_multi_index(indices, entries.shape)).inverse_indices
    if units.max() == 0:
        raise ValueError("truth must have at least 2 known entries or pixels, got 1.")
    return units


def split_entries(entries: Entries, units: Array, fraction: float, seed: int) -> tuple[Entries, Entries]:
    """Return the observed and the held-out entries, neither empty. The masks of one `seed` are nested."""
    unit_count = int(units.max()) + 1
    observed_count = min(max(round(fraction * unit_count), 1), unit_count - 1)
    rng = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=_MASK_SPAWN_KEY))
    is_observed = rng.permutation(unit_count)[units] < observed_count
    return entries.select(is_observed), entries.select(~is_observed)

"""The observed entries Ω in compressed sparse row (CSR) format."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import frexp, prod, sqrt
from typing import NamedTuple, Self

import numpy as np

from kernels.data.exact_values import decode_exact_values
from kernels.data.labels import Labels
from kernels.data.sorting import expand_indptr
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import map_chunks

# The minimum chunk size of a per-column reduction, in entries per column. It amortizes the array of column
# totals that each chunk allocates. Empirical.
_MIN_CHUNK_ENTRIES_PER_COLUMN = 8

# The mean number of entries per column in the sample that supplies one value of each column. Empirical.
_SHIFT_SAMPLES_PER_COLUMN = 30


class ColumnMoments(NamedTuple):
    """The mean, standard deviation and number of the observed values in each column."""

    means: Array
    stds: Array
    counts: Array


@dataclass(frozen=True, eq=False)
class Observed:
    """The observed entries of a matrix or tensor, in row-major order.

    Create it with `observe`. Every solver accepts it as its data, and then repeats no conversion.

    Attributes
    ----------
    shape : tuple of int
        Shape of the complete array.
    indptr : ndarray of shape (shape[0] + 1,)
        The entries of row ``i`` are at offsets ``indptr[i]:indptr[i + 1]``.
    trailing_indices : tuple of ndarray
        For each axis after the first, the int32 index of each entry.
    values : ndarray
        The observed values divided by `scale`, as float32, float64 or complex128.
    scale : float
        The power of two that brings the largest magnitude in `values` into [1, 2).
    labels : object or None
        For DataFrame input, the pandas indexes ``labels.rows`` and ``labels.cols``.
    original_values : ndarray or None
        A lossless encoding of the input, if scaling or conversion to float64 would round a value.
        Read it with `get_original_values`.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> observed = rankfill.observe([[1, np.nan], [3, 6]])
    >>> observed.shape, observed.size, observed.scale
    ((2, 2), 3, 4.0)
    >>> observed.values.tolist()
    [0.25, 0.75, 1.5]
    """

    shape: tuple[int, ...]
    indptr: Array
    trailing_indices: tuple[Array, ...]
    values: Array
    scale: float = 1.0
    labels: Labels | None = None
    original_values: Array | None = None

    @classmethod
    def from_csr(
        cls,
        *,
        shape: tuple[int, ...],
        indptr: Array,
        trailing_indices: tuple[Array, ...],
        values: Array,
        scale: float = 1.0,
        labels: Labels | None = None,
        original_values: Array | None = None,
    ) -> Self:
        """Wrap sorted, valid CSR arrays without copying, validating or scaling them.

        Each keyword sets the attribute of the same name. Use `observe` for unvalidated input.
        """
        return cls(
            shape=shape,
            indptr=indptr,
            trailing_indices=trailing_indices,
            values=values,
            scale=scale,
            labels=labels,
            original_values=original_values,
        )

    @property
    def size(self) -> int:
        """The number of observed entries."""
        return self.values.size

    @property
    def density(self) -> float:
        """The fraction of entries that are observed."""
        return self.size / prod(self.shape)

    @property
    def noise_spectral_norm(self) -> float:
        """The approximate spectral norm of a matrix with unit-variance noise at the observed entries."""
        return sum(sqrt(self.size / length) for length in self.shape)

    @property
    def cols(self) -> Array:
        """The index of each entry along axis 1."""
        return self.trailing_indices[0]

    @cached_property
    def indices(self) -> tuple[Array, ...]:
        """The indices of the entries, one array for each axis."""
        return (expand_indptr(self.indptr), *self.trailing_indices)

    @cached_property
    def norm(self) -> float:
        """The Euclidean norm of `values`, or 1 if that is zero: the denominator of relative errors."""
        real_values = _view_as_real(self.values)
        norm = float(np.sqrt(np.einsum("i,i", real_values, real_values, dtype=np.float64)))
        return 1.0 if norm == 0 else norm

    @property
    def root_mean_square(self) -> float:
        """The root mean square of `values`."""
        return self.norm / sqrt(self.size) if self.values.any() else 0.0

    @property
    def is_complex(self) -> bool:
        """Whether the values are complex."""
        return self.values.dtype.kind == "c"

    @cached_property
    def column_counts(self) -> Array:
        """The number of observed entries in each column."""
        column_count = self.shape[1]

        def count_chunk(chunk: slice) -> Array:
            return np.bincount(self.cols[chunk], minlength=column_count)

        chunk_counts = map_chunks(count_chunk, self.size, _MIN_CHUNK_ENTRIES_PER_COLUMN * column_count)
        return np.sum(chunk_counts, axis=0)

    @cached_property
    def column_moments(self) -> ColumnMoments:
        """The mean, standard deviation and count of `values` in each column.

        The mean of an empty column is the median of the other means.
        """
        column_count = self.shape[1]
        counts = self.column_counts
        # Shifting a column by one of its own values makes the moments of a constant column exact.
        shifts = self._sample_value_per_column()

        def sum_chunk(chunk: slice) -> tuple[Array, Array]:
            cols = self.cols[chunk].astype(np.intp)
            shifted = self.values[chunk] - shifts.take(cols)
            sums = np.bincount(cols, shifted, column_count)
            square_sums = np.bincount(cols, shifted * shifted, column_count)
            return sums, square_sums

        chunk_sums = map_chunks(sum_chunk, self.size, _MIN_CHUNK_ENTRIES_PER_COLUMN * column_count)
        divisors = np.maximum(counts, 1)
        shifted_means = sum(sums for sums, _ in chunk_sums) / divisors
        shifted_mean_squares = sum(square_sums for _, square_sums in chunk_sums) / divisors
        means = shifts + shifted_means
        means = np.where(counts > 0, means, np.median(means[counts > 0]))
        stds = np.sqrt(np.maximum(shifted_mean_squares - shifted_means**2, 0))
        return ColumnMoments(means, stds, counts)

    def _sample_value_per_column(self) -> Array:
        """Return one of the values of each column, or NaN for an empty column."""
        column_count = self.shape[1]
        samples = np.full(column_count, np.nan)
        # A strided sample usually reaches every column. If it does not, all entries are read.
        odd_stride = (self.size // (_SHIFT_SAMPLES_PER_COLUMN * column_count)) | 1
        for stride in (odd_stride, 1):
            samples[self.cols[::stride]] = self.values[::stride]
            if not np.isnan(samples[self.column_counts > 0]).any():
                break
        return samples

    def get_original_values(self) -> Array:
        """Return the observed values exactly as they were passed to `observe`.

        Returns
        -------
        ndarray of shape (size,)
            The unscaled values. If float64 would round them, the dtype is integer, long double or object.

        Examples
        --------
        >>> import rankfill
        >>> rankfill.observe([[1, None], [3, 6]]).get_original_values().tolist()
        [1.0, 3.0, 6.0]
        """
        if self.original_values is None:
            return self.values * self.scale
        return decode_exact_values(self.original_values)

    def select_entries(self, selection: Array) -> Observed:
        """Return the entries that a boolean mask or ascending offsets select, with the same scale."""
        entries = np.flatnonzero(selection) if selection.dtype == bool else selection
        return Observed.from_csr(
            shape=self.shape,
            indptr=entries.searchsorted(self.indptr),
            trailing_indices=tuple(index[entries] for index in self.trailing_indices),
            values=self.values[entries],
            scale=self.scale,
        )

    def replace_values(self, values: Array) -> Observed:
        """Return the same pattern with new unscaled `values`. That array is scaled in place and retained."""
        unscaled = Observed.from_csr(
            shape=self.shape, indptr=self.indptr, trailing_indices=self.trailing_indices, values=values
        )
        return normalize_values(unscaled)

    def to_dense_with_mask(self, fill_value: float = 0.0) -> tuple[Array, Array]:
        """Return a dense array of `values` with `fill_value` at missing entries, and the observed mask."""
        dense = np.empty(self.shape)
        observed_mask = np.zeros(self.shape, bool)

        def scatter_chunk(rows: slice) -> None:
            indptr = self.indptr[rows.start : rows.stop + 1]
            entries = slice(indptr[0], indptr[-1])
            flat_indices = expand_indptr(indptr).astype(np.intp)
            for index, length in zip(self.trailing_indices, self.shape[1:], strict=True):
                flat_indices = flat_indices * length + index[entries]
            dense[rows] = fill_value
            dense[rows].ravel()[flat_indices] = self.values[entries]
            observed_mask[rows].ravel()[flat_indices] = True

        map_chunks(scatter_chunk, len(dense), width=dense[0].size)
        return dense, observed_mask

    def describe_entry(self, entry: int) -> str:
        """Describe the entry at offset `entry` by its labels, or else by its index, for an error message."""
        position = tuple(int(index[entry]) for index in self.indices)
        return self.labels.describe_position(position) if self.labels else f"index {position}"


def normalize_values(observed: Observed) -> Observed:
    """Check that the values are finite, and scale them in place to a largest magnitude in [1, 2)."""
    values = _view_as_real(observed.values)
    max_magnitude = max(-float(values.min(initial=0)), float(values.max(initial=0)))
    if not np.isfinite(max_magnitude):
        entry = int(np.isfinite(observed.values).argmin())
        raise ValueError(
            "data must be finite at observed entries, "
            f"got {observed.values[entry]} at {observed.describe_entry(entry)}."
        )
    scale = 1.0
    if max_magnitude > 0:
        _, exponent = frexp(max_magnitude)
        scale = 2.0 ** (exponent - 1)
    # Division by a power of two is exact unless the quotient is subnormal.
    if scale > 1 and _has_underflow(values, np.finfo(values.dtype).tiny * scale):
        observed = replace(observed, original_values=observed.values.copy())
    values /= scale
    return replace(observed, scale=scale)


def _view_as_real(values: Array) -> Array:
    """View a complex array as interleaved real and imaginary parts. A real array keeps its dtype."""
    return values.view(values.real.dtype)


def _has_underflow(values: Array, threshold: float) -> bool:
    """Return whether any nonzero value has a magnitude below `threshold`."""
    small_count = np.count_nonzero(values < threshold) - np.count_nonzero(values <= -threshold)
    return bool(small_count > 0 and small_count > np.count_nonzero(values == 0))

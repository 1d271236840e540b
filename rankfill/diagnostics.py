"""Diagnostics of whether the observed entries can determine a low-rank matrix."""

from dataclasses import dataclass
from math import log, sqrt
from typing import Any, NamedTuple

import numpy as np

from kernels.data.connectivity import find_components
from kernels.data.conversion import ObservedLike, observe
from kernels.data.labels import Labels
from kernels.data.validation import check_integer, check_real
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array
from kernels.solver.result import Completion

# The number of entries of U Vᵀ that are formed at once: 8 MiB of float64.
_PRODUCT_BLOCK_SIZE = 2**20

# Below this number of entries per degree of freedom, the report recommends gauss_newton. Empirical.
_MIN_ALS_OVERSAMPLING = 3

# The layout of the report: the width of its labels, and the maximum number of indices in a line.
_REPORT_LABEL_WIDTH = 40
_MAX_LISTED_INDICES = 5


class Incoherence(NamedTuple):
    """The concentration of a matrix on few entries. Both values are 1 for a constant matrix."""

    mu0: float
    mu1: float


def incoherence(x: Any, rank: int | None = None) -> Incoherence:
    r"""Return the incoherence parameters of a matrix.

    Parameters
    ----------
    x : array_like of shape (m, n), LowRank or Completion
        Real matrix :math:`X` with no missing entry.
    rank : int, optional
        Rank :math:`r`, from 1 to the numerical rank, which is the default. Pass it for noisy data.

    Returns
    -------
    mu0 : float
        The larger of :math:`(m / r) \max_i \|U_i\|^2` and :math:`(n / r) \max_j \|V_j\|^2`, where
        :math:`U \Sigma V^T` is the SVD of :math:`X` truncated to rank :math:`r`.
    mu1 : float
        :math:`\sqrt{mn / r} \max |U V^T|`. The two values form a named tuple.

    Raises
    ------
    ValueError
        If `x` is not a matrix, has a missing or infinite entry, or is zero.

    Examples
    --------
    A single nonzero entry is the most coherent case.

    >>> import numpy as np
    >>> import rankfill
    >>> rankfill.incoherence(np.diag([1, 0, 0, 0]))
    Incoherence(mu0=4.0, mu1=4.0)
    """
    u, v = _compute_singular_vectors(x.model if isinstance(x, Completion) else x)
    numerical_rank = u.shape[1]
    if numerical_rank == 0:
        raise ValueError("x must have a nonzero entry, got a matrix of zeros.")
    rank = numerical_rank if rank is None else check_integer("rank", rank, 1, numerical_rank)
    u = u[:, :rank]
    v = v[:, :rank]
    mu0 = max(len(vectors) * np.einsum("ik,ik->i", vectors, vectors).max() / rank for vectors in (u, v))
    mu1 = sqrt(len(u) * len(v) / rank) * _compute_max_abs_entry(u, v)
    return Incoherence(float(mu0), mu1)


def _compute_singular_vectors(matrix: Any) -> tuple[Array, Array]:
    """Return the left and right singular vectors of a `LowRank` or an array, up to its numerical rank."""
    if isinstance(matrix, LowRank):
        u, singular_values, v = matrix.svd()
        epsilon = np.finfo(float).eps
    else:
        array = check_real(matrix)
        if array.ndim != 2:
            raise ValueError(f"x must be a matrix, got shape {array.shape}.")
        if np.ma.is_masked(matrix) or not np.isfinite(array).all():
            raise ValueError(
                "x must have no missing or infinite entry. For incomplete data, pass a solver's result."
            )
        u, singular_values, v_transposed = np.linalg.svd(array.astype(float), full_matrices=False)
        v = v_transposed.T
        epsilon = np.finfo(array.dtype if array.dtype == np.float32 else float).eps
    threshold = epsilon * max(len(u), len(v)) * singular_values.max(initial=0)
    numerical_rank = np.count_nonzero(singular_values > threshold)
    return u[:, :numerical_rank], v[:, :numerical_rank]


def _compute_max_abs_entry(u: Array, v: Array) -> float:
    """Return max |U Vᵀ|, skipping the pairs of rows that the Cauchy-Schwarz bound excludes."""
    u_norms = np.linalg.norm(u, axis=1)
    v_norms = np.linalg.norm(v, axis=1)
    u_order = np.argsort(-u_norms)
    v_order = np.argsort(-v_norms)
    sorted_v = v[v_order]
    sorted_v_norms = v_norms[v_order]
    max_entry = 0.0
    start = 0
    while start < len(u):
        negated_bounds = -sorted_v_norms * u_norms[u_order[start]]  # Ascending, as searchsorted requires.
        candidate_count = int(negated_bounds.searchsorted(-max_entry))
        if candidate_count == 0:
            break
        block_rows = u_order[start : start + max(_PRODUCT_BLOCK_SIZE // candidate_count, 1)]
        max_entry = max(max_entry, float(np.abs(u[block_rows] @ sorted_v[:candidate_count].T).max()))
        start += block_rows.size
    return max_entry


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis:
    """The result of `diagnose`, which documents the attributes. ``str`` returns the report."""

    shape: tuple[int, ...]
    rank: int
    entry_count: int
    undersampled_rows: Array
    undersampled_columns: Array
    component_count: int
    labels: Labels | None

    @property
    def degrees_of_freedom(self) -> int:
        """The dimension of the set of matrices of this shape and rank."""
        return self.rank * (sum(self.shape) - self.rank)

    @property
    def oversampling(self) -> float:
        """The number of observed entries per degree of freedom."""
        return self.entry_count / self.degrees_of_freedom

    @property
    def sample_bounds(self) -> dict[str, float]:
        """Sample counts that suffice in theory, up to unknown constants, if the incoherence is 1."""
        r = self.rank
        n = max(self.shape)
        return {
            "r n log n (nuclear norm)": r * n * log(n),
            "r n log^2 n (Candes and Recht)": r * n * log(n) ** 2,
            "r^5 n log n (alternating minimization)": r**5 * n * log(n),
        }

    @property
    def recommendation(self) -> str:
        """The conclusion of the report, and the suggested action."""
        if self.oversampling < 1:
            return "Undetermined: there are fewer entries than degrees of freedom. Decrease the rank."
        if self.component_count > 1:
            return "Undetermined between the connected components. Complete each separately."
        if self.undersampled_rows.size or self.undersampled_columns.size:
            return "Undetermined in the undersampled rows and columns. Drop them, or pass ridge to als."
        has_missing_entries = self.entry_count < self.shape[0] * self.shape[1]
        if self.oversampling < _MIN_ALS_OVERSAMPLING and has_missing_entries:
            return "Recovery is possible, but the oversampling is low. Use gauss_newton."
        return "The entry counts are sufficient, unless a few rows or columns dominate the matrix. Use als."

    def __str__(self) -> str:
        row_count, column_count = self.shape
        row_labels = None if self.labels is None else self.labels.rows
        column_labels = None if self.labels is None else self.labels.cols
        observed_percentage = 100 * self.entry_count / (row_count * column_count)
        statistics = {
            "Observed entries": f"{self.entry_count:,} ({observed_percentage:.3g}%)",
            "Degrees of freedom": f"{self.degrees_of_freedom:,}",
            "Oversampling": f"{self.oversampling:.2f}",
            f"Undersampled rows (< {self.rank} entries)": _format_indices(self.undersampled_rows, row_labels),
            f"Undersampled columns (< {self.rank} entries)": _format_indices(
                self.undersampled_columns, column_labels
            ),
            "Connected components": f"{self.component_count:,}",
        }
        lines = [
            f"A {row_count:,} x {column_count:,} matrix at rank {self.rank}",
            *(f"  {name:{_REPORT_LABEL_WIDTH}}{value}" for name, value in statistics.items()),
            "Sample bounds at incoherence 1, as orders of magnitude and not guarantees",
            *(f"  {name:{_REPORT_LABEL_WIDTH}}{bound:.1e}" for name, bound in self.sample_bounds.items()),
            self.recommendation,
        ]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"Diagnosis(rank={self.rank}, oversampling={self.oversampling:.2f})"


def _format_indices(indices: Array, labels: Any) -> str:
    """Return the number of `indices` and the first few, as their `labels` if there are any."""
    if indices.size == 0:
        return "none"
    listed_indices = indices[:_MAX_LISTED_INDICES]
    listed_values = listed_indices if labels is None else labels[listed_indices]
    texts = [repr(value) for value in listed_values.tolist()]
    if indices.size > _MAX_LISTED_INDICES:
        texts.append("...")
    return f"{indices.size:,}: {', '.join(texts)}"


def diagnose(data: ObservedLike, rank: int, *, show: bool = True) -> Diagnosis:
    """Report whether the observed entries can determine a matrix of the given rank.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (m, n)
        Matrix with missing entries; see `observe`. Only the observed pattern is used, and not the values.
    rank : int
        Assumed rank, from 1 to ``min(m, n)``.
    show : bool, default True
        Whether to print the report.

    Returns
    -------
    object
        A record whose ``str`` is the report, with these attributes:

        - ``shape``, ``rank``, ``entry_count`` and ``degrees_of_freedom``.
        - ``oversampling``: the number of observed entries per degree of freedom.
        - ``undersampled_rows`` and ``undersampled_columns``: the indices of those with fewer than `rank`
          observed entries.
        - ``component_count``: the number of connected components of the observed pattern.
        - ``sample_bounds``: theoretical sample counts, up to unknown constants, by name.
        - ``recommendation``: the conclusion, as text.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> diagnosis = rankfill.diagnose([[1, 2, 3], [2, 4, 5], [3, np.nan, np.nan]], rank=2, show=False)
    >>> diagnosis.entry_count, diagnosis.degrees_of_freedom
    (7, 8)
    >>> diagnosis.undersampled_rows
    array([2])
    """
    observed = observe(data, ndim=2)
    rank = check_integer("rank", rank, 1, min(observed.shape))
    row_entry_counts = np.diff(observed.indptr)
    column_entry_counts = np.bincount(observed.cols, minlength=observed.shape[1])
    diagnosis = Diagnosis(
        shape=observed.shape,
        rank=rank,
        entry_count=observed.size,
        undersampled_rows=np.flatnonzero(row_entry_counts < rank),
        undersampled_columns=np.flatnonzero(column_entry_counts < rank),
        component_count=find_components(observed).count,
        labels=observed.labels,
    )
    if show:
        print(diagnosis)
    return diagnosis

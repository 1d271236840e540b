"""Posterior means of the factors of new rows, under a Gaussian prior."""

from math import sqrt

import numpy as np

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.parallel import map_in_threads

# Ridges that keep a Gram matrix invertible when the noise is zero: one relative to its trace, and an absolute
# one for a zero matrix. Empirical.
_FOLD_IN_RELATIVE_RIDGE = 1e-14
_FOLD_IN_ABSOLUTE_RIDGE = 1e-200
# A column of the design that exceeds all others by this factor, as for data with a large offset, would cost a
# Gram matrix half of its 16 digits.
_FOLD_IN_DOMINANCE_RATIO = 1e4
# The approximate number of elements in the design matrices of one batch, which bounds memory use. Empirical.
_FOLD_IN_BATCH_SIZE = 2**18
# The cost estimate for threading, per observed entry and per element of a Gram matrix. Empirical.
_FOLD_IN_COST_FACTOR = 10


def compute_covariance_root(deviations: Array, count: int) -> Array:
    """Return the triangular matrix S for which Sᵀ S is ``deviations.T @ deviations / count``."""
    return np.asarray(np.linalg.qr(deviations / sqrt(count), mode="r"))


def compute_posterior_rows(
    rows: Observed,
    right: Array,
    mean: Array,
    covariance_root: Array,
    noise: float,
    weights: Array | None = None,
) -> Array:
    """Return the posterior mean of the left factor of `rows`, given the column factor `right`.

    The prior of each row is ``mean + z @ covariance_root`` for a standard normal z. The error of an entry has
    variance ``noise**2``, divided by its weight if there are `weights`.
    """
    design = right @ covariance_root.T
    solve_ridge = _solve_ridge_batch_by_svd if _has_dominant_column(design) else _solve_ridge_batch
    prior_prediction = right @ mean
    weight_roots = np.ones(rows.size) if weights is None else np.sqrt(weights)
    targets = weight_roots * (rows.values - prior_prediction[rows.cols])
    entry_counts = np.diff(rows.indptr)
    left = np.empty((rows.shape[0], mean.size), right.dtype)

    def solve_batch(batch: Array) -> None:
        """Write the rows `batch` of `left`. They have the same number of observed entries."""
        entries = rows.indptr[batch, None] + np.arange(entry_counts[batch[0]])
        batch_design = design[rows.cols[entries]] * weight_roots[entries, None]
        coefficients = solve_ridge(batch_design, targets[entries, None], noise)
        left[batch] = mean + coefficients[..., 0] @ covariance_root

    latent_dimension = len(covariance_root)
    batches = _batch_rows_by_entry_count(entry_counts, latent_dimension)
    map_in_threads(solve_batch, batches, _FOLD_IN_COST_FACTOR * rows.size * latent_dimension**2)
    return left


def _solve_ridge_batch(design: Array, targets: Array, noise: float) -> Array:
    """Solve a stack of regressions with ridge ``noise**2``, in the smaller of the primal and dual forms."""
    adjoint = design.conj().mT
    use_dual = design.shape[1] < design.shape[2]
    gram = design @ adjoint if use_dual else adjoint @ design
    diagonal = np.einsum("...ii->...i", gram)  # A writable view.
    trace = diagonal.real.sum(axis=1, keepdims=True)
    diagonal += noise**2 + _FOLD_IN_RELATIVE_RIDGE * trace + _FOLD_IN_ABSOLUTE_RIDGE
    if use_dual:
        return adjoint @ np.linalg.solve(gram, targets)
    return np.linalg.solve(gram, adjoint @ targets)


def _has_dominant_column(design: Array) -> bool:
    """Return whether one column of `design` is too large for the others to be resolved in a Gram matrix."""
    squared_norms = np.sort(np.einsum("ij,ij->j", design, design.conj()).real)
    return squared_norms.size > 1 and squared_norms[-1] > _FOLD_IN_DOMINANCE_RATIO**2 * squared_norms[-2]


def _solve_ridge_batch_by_svd(design: Array, targets: Array, noise: float) -> Array:
    """Solve the regressions of `_solve_ridge_batch` more slowly, without squaring their condition numbers."""
    u, s, vh = np.linalg.svd(design, full_matrices=False)
    ridge = noise**2 + (_FOLD_IN_RELATIVE_RIDGE * s[:, :1]) ** 2 + _FOLD_IN_ABSOLUTE_RIDGE
    gains = s / (s**2 + ridge)
    return vh.conj().mT @ (gains[..., None] * (u.conj().mT @ targets))


def _batch_rows_by_entry_count(entry_counts: Array, latent_dimension: int) -> list[Array]:
    """Partition the row indices into batches of bounded size, in which all rows have the same entry count."""
    order = entry_counts.argsort(kind="stable")
    count_boundaries = np.flatnonzero(np.diff(entry_counts[order])) + 1
    batches: list[Array] = []
    for equal_count_rows in np.split(order, count_boundaries):
        design_size = equal_count_rows.size * entry_counts[equal_count_rows[0]] * latent_dimension
        batch_count = min(1 + design_size // _FOLD_IN_BATCH_SIZE, equal_count_rows.size)
        batches += np.array_split(equal_count_rows, batch_count)
    return batches

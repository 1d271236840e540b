"""The validated input of the semidefinite completions, and certificates that no completion exists."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from scipy.sparse import coo_array

from kernels.data.conversion import ObservedLike
from kernels.data.observed import Observed
from kernels.data.sorting import expand_indptr
from kernels.data.symmetric import describe_variables, observe_symmetric
from kernels.runtime.array_types import Array
from kernels.semidefinite.chordal import OrderedPattern, compute_elimination_order

# Eigenvalues of a correlation matrix with at most this magnitude are rounding errors of the data. Empirical.
_FLOAT32_EIGENVALUE_TOLERANCE = 1e-5
_FLOAT64_EIGENVALUE_TOLERANCE = 1e-9
# Maximum number of variables whose removal from an indefinite clique is tried. It bounds the time. Empirical.
_CLIQUE_MAX_REMOVAL_TRIALS = 50


class NoCompletionError(ValueError):
    """No positive semidefinite matrix has the given entries.

    Attributes
    ----------
    variables : list
        The labels or indices of the rows whose entries conflict.
    certificate : scipy.sparse.coo_array
        A positive semidefinite matrix Y that is zero wherever the data A is missing, with ``sum(Y * A) < 0``.
        For any semidefinite completion, that sum would be at least 0.

    Examples
    --------
    >>> import rankfill
    >>> try:
    ...     rankfill.max_det([[1, 2], [2, 1]])
    ... except rankfill.NoCompletionError as error:
    ...     print(error.variables)
    [0, 1]
    """

    variables: list[Any]
    certificate: Any


class PartialCorrelationMatrix:
    """A partially observed covariance matrix, validated and scaled to a unit diagonal.

    Attributes
    ----------
    observed : Observed
        The covariances, with both triangles.
    deviations : ndarray
        The standard deviation of each variable, or 1 where the variance is 0.
    values : ndarray
        The correlations, in the order of ``observed.values``.
    pattern : OrderedPattern
        The correlations in elimination order.
    eigenvalue_tolerance : float
        Eigenvalues with at most this magnitude count as 0.
    """

    def __init__(self, data: ObservedLike) -> None:
        observed = observe_symmetric(data)
        self.observed: Observed = observed
        rows = expand_indptr(observed.indptr)
        variances = _extract_variances(observed, rows)
        self.deviations = np.sqrt(np.abs(variances))
        self.deviations[variances == 0] = 1
        if variances.min() < 0:
            raise self.make_infeasibility_error(np.array([variances.argmin()]), np.ones((1, 1)))
        if observed.values.dtype == np.float32:
            self.eigenvalue_tolerance = _FLOAT32_EIGENVALUE_TOLERANCE
        else:
            self.eigenvalue_tolerance = _FLOAT64_EIGENVALUE_TOLERANCE
        self.values = observed.values / (self.deviations[rows] * self.deviations[observed.cols])
        self.pattern: OrderedPattern = compute_elimination_order(observed, self.values)

    def check_cliques(self, supernodes: Iterable[int]) -> None:
        """Raise `NoCompletionError` if the clique of one of `supernodes` has a negative eigenvalue."""
        for supernode in supernodes:
            members, block = self.pattern.get_clique(supernode)
            eigenvalues, eigenvectors = np.linalg.eigh(block)
            if eigenvalues[0] < -self.eigenvalue_tolerance:
                subset = self._find_indefinite_subset(block, eigenvectors[:, 0])
                eigenvector = np.linalg.eigh(block[np.ix_(subset, subset)]).eigenvectors[:, 0]
                variables = self.pattern.order[members[subset]]
                raise self.make_infeasibility_error(variables, np.outer(eigenvector, eigenvector))

    def _find_indefinite_subset(self, block: Array, negative_eigenvector: Array) -> Array:
        """Return the indices of a small principal submatrix of `block` with a negative eigenvalue."""
        subset = np.argsort(-np.abs(negative_eigenvector), kind="stable")
        size = 1
        while size < subset.size and not self._has_negative_eigenvalue(block, subset[:size]):
            size *= 2
        subset = subset[:size]
        for index in subset[::-1][:_CLIQUE_MAX_REMOVAL_TRIALS]:
            smaller_subset = subset[subset != index]
            if self._has_negative_eigenvalue(block, smaller_subset):
                subset = smaller_subset
        return subset

    def _has_negative_eigenvalue(self, block: Array, subset: Array) -> bool:
        """Return whether the principal submatrix of `block` on `subset` is not semidefinite."""
        eigenvalues = np.linalg.eigh(block[np.ix_(subset, subset)]).eigenvalues
        return bool(eigenvalues.min(initial=0) < -self.eigenvalue_tolerance)

    def make_infeasibility_error(self, variables: Array, certificate: Array) -> NoCompletionError:
        """Return the error for a `certificate` on the correlations of `variables`."""
        labels, description = describe_variables(self.observed, np.sort(variables))
        error = NoCompletionError(
            f"No positive semidefinite completion exists: "
            f"the entries among the variables {description} conflict."
        )
        rows, cols = certificate.nonzero()
        deviations = self.deviations[variables]
        values = certificate[rows, cols] / (deviations[rows] * deviations[cols])
        error.variables = labels
        error.certificate = coo_array((values, (variables[rows], variables[cols])), self.observed.shape)
        return error


def _extract_variances(observed: Observed, rows: Array) -> Array:
    """Return the diagonal of `observed`, whose entries are in `rows`. It must be fully observed."""
    is_diagonal = rows == observed.cols
    variances = np.full(observed.shape[0], np.nan)
    variances[rows[is_diagonal]] = observed.values[is_diagonal]
    missing_variables = np.flatnonzero(np.isnan(variances))
    if missing_variables.size:
        _, description = describe_variables(observed, missing_variables)
        raise ValueError(f"The diagonal of data must be observed, but is missing for {description}.")
    return variances

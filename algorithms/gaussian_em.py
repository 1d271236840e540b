"""A regularized Gaussian for the rows of a table, fitted by EM (Dempster, Laird and Rubin, 1977).

The parameters of the Gaussian are stored in standardized units as one array of shape (d + 1, d): the
covariance matrix, followed by the mean as a last row.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from math import inf
from typing import NamedTuple, Unpack

import numpy as np
from numpy.random import Generator

from kernels.data.conversion import ObservedLike, observe_real
from kernels.data.observed import Observed
from kernels.data.validation import check_integer, check_number
from kernels.gaussian.model import Gaussian
from kernels.gaussian.precision_conditioning import ConditionalMoments, IncompleteTable
from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory
from kernels.runtime.parallel import map_chunks
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion
from kernels.solver.steps import Step

# The default of ``tol``. Empirical.
_EM_DEFAULT_TOL = 2e-3
# The peak memory, in float64 arrays with the size of the table or of the covariance. Empirical.
_EM_ARRAY_COUNT = 12
# The weight of the squared relative change of the variances in the squared stopping measure. Empirical.
_EM_VARIANCE_CHANGE_WEIGHT = 0.01

# Added to every variance, so that the covariance of exactly low-rank data is invertible. Empirical.
_EM_VARIANCE_FLOOR = 1e-11
# A column's relative ridge is at most this multiple of its observed fraction, because the missing entries
# feed the ridge back into the next covariance. Empirical.
_EM_MAX_RIDGE_PER_OBSERVED_FRACTION = 0.6
_GAUSSIAN_KURTOSIS = 3

# The annealed ridge starts at the first value, and each reduction multiplies it by the second. Empirical.
_EM_INITIAL_ANNEALED_RIDGE = 0.01
_EM_ANNEALING_DECAY = 0.2
# It is reduced when the mean squared change of the imputed values is below this fraction of it, or when
# the stopping measure is below this threshold. Empirical.
_EM_ANNEALING_CHANGE_FRACTION = 0.01
_EM_ANNEALING_CHANGE_THRESHOLD = 0.02
# It is reduced to zero once it is at most this fraction of the smallest unexplained variance. Empirical.
_EM_NEGLIGIBLE_RIDGE_FRACTION = 0.1

# The maximum step length of the extrapolation. Empirical.
_SQUAREM_MAX_STEP_LENGTH = 30
# Added to the norm of the second difference, to prevent division by zero.
_SQUAREM_DENOMINATOR_OFFSET = 1e-100
# The weights of the extrapolated covariance and of the last iterate's. The second keeps their average
# positive definite. Empirical.
_SQUAREM_EXTRAPOLATION_WEIGHT = 0.95
_SQUAREM_ITERATE_WEIGHT = 0.05


def gaussian_em(
    data: ObservedLike, *, shrinkage: float = 1.0, neighbours: int = 0, **options: Unpack[SolverOptions]
) -> Completion[Gaussian]:
    r"""Complete a table that has more rows than columns, with a standard deviation for each estimate.

    The rows are modeled as samples of a multivariate Gaussian, which is fitted by expectation
    maximization (EM) [1]_.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (n, d)
        Real table. NaN marks a missing entry; see `observe` for the other input formats. The cost of a row
        is cubic in its number of missing entries.
    shrinkage : float, default 1.0
        The strength :math:`\kappa` of the ridge on the covariance. With 0, the result is the maximum
        likelihood estimate.
    neighbours : int, default 0
        If positive, refit the mean and the covariance of each row to this many nearest rows, and average
        that covariance with the global one. Try 40 for clustered data or nonlinear relations. At most 4096
        rows are searched.
    **options
        ``tol`` (default 2e-3), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. ``tol`` bounds the change of the missing entries' means, relative
        to their standard deviations, and a tenth of the relative change of their variances.

    Returns
    -------
    Completion
        Its ``model`` is a `Gaussian`, and its ``std`` method gives the standard deviations.

    Raises
    ------
    MemoryError
        If the dense table and its working copies do not fit in memory.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``.
    UndeterminedWarning
        If the pattern of observed entries leaves some entries undetermined.

    Notes
    -----
    Each iteration computes the conditional mean and covariance of the missing entries, and from them a new
    mean and covariance :math:`S`. As in [2]_, a ridge regularizes :math:`S`. Here the ridge of column
    :math:`j`, with :math:`n_j` observed values, is :math:`\min(\kappa d / n_j, 0.6 n_j / n)` times the
    variance that the other columns leave unexplained, and is larger if the column has heavy tails. It is
    independent of the columns' units, and vanishes on exactly low-rank data.

    A second ridge is annealed to zero as the estimates converge. Without it, nearly collinear columns with
    long runs of missing values need thousands of iterations. The iterates are extrapolated by SQUAREM [3]_.

    ``rankfill export gaussian_em`` writes this method as one standalone file.

    References
    ----------
    .. [1] A. Dempster, N. Laird, D. Rubin, "Maximum likelihood from incomplete data via the EM algorithm",
       J. Royal Statistical Society B 39, 1977.
    .. [2] T. Schneider, "Analysis of incomplete climate data", Journal of Climate 14, 2001.
    .. [3] R. Varadhan, C. Roland, "Simple and globally convergent methods for accelerating the convergence of
       any EM algorithm", Scandinavian Journal of Statistics 35, 2008.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> table = [[1, 2], [2, 4], [3, 6], [4, 8], [5, 10], [2, np.nan]]
    >>> result = rankfill.gaussian_em(table)
    >>> result.filled()[5].round(2)
    array([2., 4.])
    >>> bool(result.std(5, 1) < 0.01)
    True
    """
    observed = observe_real(data, ndim=2)
    require_memory(
        (max(observed.shape), observed.shape[1], _EM_ARRAY_COUNT),
        "use riemannian_cg or als, which store only factors",
    )
    shrinkage = check_number("shrinkage", shrinkage)
    neighbor_count = check_integer("neighbours", neighbours, 0)
    method = partial(_iterate_gaussian_em, shrinkage=shrinkage)
    result = iterate(method, observed, solver_name="gaussian_em", default_tol=_EM_DEFAULT_TOL, **options)
    if neighbor_count == 0:
        return result
    rng = np.random.default_rng(options.get("seed", 0))
    return replace(result, model=result.model.fit_local_model(neighbor_count, rng))


class _EMRegularization(NamedTuple):
    """The regularization of each column's variance.

    Attributes
    ----------
    ridge : ndarray
        The ridge, relative to the column's unexplained variance.
    kurtosis_ridge : ndarray
        The additional ridge for heavy tails, relative to the median unexplained variance.
    is_constant : ndarray of bool
        Whether the column is constant. It is then modeled as an independent standard normal variable.
    """

    ridge: Array
    kurtosis_ridge: Array
    is_constant: Array


class _EMUpdate(NamedTuple):
    """The result of one EM step: the M-step's parameters, and two results for the previous parameters."""

    parameters: Array
    moments: ConditionalMoments
    min_unexplained_variance: float


def _iterate_gaussian_em(
    observed: Observed, start: Gaussian | None, rng: Generator, shrinkage: float
) -> Iterator[Step[Gaussian]]:
    """Yield the model after each EM step, and extrapolate from every three iterates."""
    values, known = observed.to_dense_with_mask()
    column_means, column_stds, observed_counts = observed.column_moments
    is_constant = column_stds == 0
    scales = np.where(column_stds > 0, column_stds, 1)
    is_nonempty = np.diff(observed.indptr) > 0
    rows = slice(None) if is_nonempty.all() else is_nonempty  # A slice avoids a copy.
    table = IncompleteTable(values[rows], known[rows], column_means, scales)
    regularization = _compute_em_regularization(table.standardized, observed_counts, is_constant, shrinkage)

    if start is None:
        column_count = observed.shape[1]
        parameters = np.eye(column_count + 1, column_count)
        annealed_ridge = _EM_INITIAL_ANNEALED_RIDGE
    else:
        std_ratios = np.where(is_constant | (start.deviations == 0), 1, start.deviations / scales)
        covariance = start.correlation * np.outer(std_ratios, std_ratios)
        parameters = np.vstack([covariance, (start.mean - column_means) / scales])
        annealed_ridge = 0.0

    reference_indices = np.full(len(values), -1)
    recent_iterates = [parameters]
    previous_moments = None
    while True:
        update = _take_em_step(table, parameters, regularization, annealed_ridge)
        parameters = update.parameters
        change = inf
        if previous_moments is not None:
            rms_change, change = _compute_step_sizes(update.moments, previous_moments)
            annealed_ridge = _anneal_em_ridge(
                annealed_ridge, rms_change, change, update.min_unexplained_variance
            )

        stds = np.sqrt(parameters.diagonal())
        model = Gaussian(
            values,
            known,
            mean=column_means + column_stds * parameters[-1],
            deviations=column_stds * stds,
            correlation=parameters[:-1] / np.outer(stds, stds),
            reference=parameters[:0],
            reference_indices=reference_indices,
        )
        relative_ridge = annealed_ridge / update.min_unexplained_variance
        yield Step(model, residual=0.0, change=min(change, 1), stopping_measure=max(change, relative_ridge))

        previous_moments = update.moments
        recent_iterates.append(parameters)
        if len(recent_iterates) == 3:
            parameters = _extrapolate_squarem(recent_iterates)
            previous_moments = None
            recent_iterates = []


def _compute_em_regularization(
    standardized: Array, observed_counts: Array, is_constant: Array, shrinkage: float
) -> _EMRegularization:
    """Return the ridges of the columns of `standardized`, whose missing entries are 0."""
    row_count, column_count = standardized.shape
    counts = np.maximum(observed_counts, 1)

    def sum_fourth_powers(rows: slice) -> Array:
        return np.square(np.square(standardized[rows])).sum(axis=0)

    kurtosis = sum(map_chunks(sum_fourth_powers, row_count, width=column_count)) / counts
    max_ridge = _EM_MAX_RIDGE_PER_OBSERVED_FRACTION * counts / row_count
    ridge = np.minimum(shrinkage * column_count / counts, max_ridge)
    kurtosis_ridge = shrinkage * np.maximum(kurtosis - _GAUSSIAN_KURTOSIS, 0) / counts
    return _EMRegularization(ridge, kurtosis_ridge, is_constant)


def _take_em_step(
    table: IncompleteTable, parameters: Array, regularization: _EMRegularization, annealed_ridge: float
) -> _EMUpdate:
    """Run one E-step and one regularized M-step from `parameters`."""
    precision = np.linalg.inv(parameters[:-1])
    moments = table.compute_conditional_moments(parameters[-1], precision)

    unexplained_variances = np.minimum(1 / precision.diagonal(), 1)
    total_ridge = (
        regularization.ridge * unexplained_variances
        + regularization.kurtosis_ridge * np.median(unexplained_variances)
        + _EM_VARIANCE_FLOOR
        + annealed_ridge
    )
    new_parameters = moments.second_moments[:, :-1] / len(table.standardized)
    covariance = new_parameters[:-1]
    mean = new_parameters[-1]
    covariance += np.diag(total_ridge) - np.outer(mean, mean)

    is_constant = regularization.is_constant
    mean[is_constant] = 0
    covariance[:, is_constant] = 0
    covariance[is_constant] = 0
    covariance[is_constant, is_constant] = 1
    return _EMUpdate(new_parameters, moments, unexplained_variances.min())


def _compute_step_sizes(moments: ConditionalMoments, previous: ConditionalMoments) -> tuple[float, float]:
    """Return the root mean square change of the missing entries' means, and the stopping measure."""

    def sum_squared_changes(chunk: slice) -> Array:
        variances = moments.variances[chunk]
        squared_mean_changes = (moments.means[chunk] - previous.means[chunk]) ** 2
        variance_changes = previous.variances[chunk] / variances - 1
        mean_term = np.sum(squared_mean_changes / variances)
        variance_term = _EM_VARIANCE_CHANGE_WEIGHT * variance_changes @ variance_changes
        return np.array([squared_mean_changes.sum(), mean_term + variance_term])

    missing_count = moments.means.size
    sums = sum(map_chunks(sum_squared_changes, missing_count))
    rms_change, stopping_measure = np.sqrt(sums / max(missing_count, 1))
    return rms_change, stopping_measure


def _anneal_em_ridge(
    ridge: float, rms_change: float, stopping_measure: float, min_unexplained_variance: float
) -> float:
    """Return the next annealed ridge, which is smaller if the estimates have converged for this one."""
    has_converged = (
        rms_change**2 < _EM_ANNEALING_CHANGE_FRACTION * ridge
        or stopping_measure < _EM_ANNEALING_CHANGE_THRESHOLD
    )
    if not has_converged:
        return ridge
    if ridge > _EM_NEGLIGIBLE_RIDGE_FRACTION * min_unexplained_variance:
        return _EM_ANNEALING_DECAY * ridge
    return 0.0


def _extrapolate_squarem(iterates: list[Array]) -> Array:
    """Extrapolate from three iterates. Using the covariances' square roots keeps the result semidefinite."""
    roots = []
    for parameters in iterates:
        eigenvalues, eigenvectors = np.linalg.eigh(parameters[:-1])
        covariance_root = eigenvectors * np.sqrt(eigenvalues.clip(0)) @ eigenvectors.T
        roots.append(np.vstack([covariance_root, parameters[-1]]))
    first_difference = roots[1] - roots[0]
    second_difference = roots[2] - 2 * roots[1] + roots[0]
    denominator = np.linalg.norm(second_difference) + _SQUAREM_DENOMINATOR_OFFSET
    step_length = np.clip(np.linalg.norm(first_difference) / denominator, 1, _SQUAREM_MAX_STEP_LENGTH)
    extrapolated = roots[0] + 2 * step_length * first_difference + step_length**2 * second_difference
    root = extrapolated[:-1]
    last_covariance = iterates[2][:-1]
    extrapolated[:-1] = (
        _SQUAREM_EXTRAPOLATION_WEIGHT * root @ root.T + _SQUAREM_ITERATE_WEIGHT * last_covariance
    )
    return extrapolated

"""The positive semidefinite completion of minimum rank on a chordal pattern (Dancis, 1992)."""

from collections.abc import Iterator
from typing import Unpack

import numpy as np
from scipy.linalg import orthogonal_procrustes

from kernels.data.conversion import ObservedLike
from kernels.linalg.sparse_products import compute_residual
from kernels.matrix.model import SymmetricLowRank
from kernels.semidefinite.feasibility import PartialCorrelationMatrix
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.result import Completion
from kernels.solver.steps import Step

# The default tol, as a multiple of the largest eigenvalue that is truncated to 0. Empirical.
_MIN_RANK_PSD_TOL_FACTOR = 10


def min_rank_psd(data: ObservedLike, **options: Unpack[SolverOptions]) -> Completion[SymmetricLowRank]:
    r"""Complete a positive semidefinite matrix with a chordal pattern at the minimum rank.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (n, n)
        Symmetric matrix with an observed diagonal and a chordal pattern. NaN marks a missing entry; see
        `observe` for the other input formats. Either triangle is sufficient.
    **options
        ``tol`` (default 1e-8, or 1e-4 for float32 data), ``max_iter`` (default 2000), ``start``, ``seed``,
        ``callback`` and ``progress``; see `SolverOptions`. ``tol`` bounds the relative residual. There is
        one iteration, and ``start`` is not used.

    Returns
    -------
    Completion
        Its ``model`` is a `SymmetricLowRank`, :math:`Y Y^T`.

    Raises
    ------
    NoCompletionError
        If no semidefinite completion exists. It has the conflicting variables and a certificate.
    ValueError
        If the pattern is not chordal.

    Notes
    -----
    The minimum rank is the largest rank of a clique's block. Each block is factored, and the factor is
    rotated onto the rows of :math:`Y` that earlier cliques have determined. Unless those overlaps have full
    rank, other completions of the same rank exist. Eigenvalues of a block of correlations below 1e-9, or 1e-5
    for float32 data, count as 0. ``rankfill export min_rank_psd`` writes this method as one standalone file.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> data = [[1, 2, np.nan], [2, 4, 6], [np.nan, 6, 9]]
    >>> round(float(rankfill.min_rank_psd(data).filled()[0, 2]), 3)
    3.0
    """
    problem = PartialCorrelationMatrix(data)
    if not problem.pattern.is_chordal:
        raise ValueError(
            "The pattern of data is not chordal: it has a cycle of four or more variables without a chord. "
            "Use symmetric_low_rank or max_det."
        )
    return iterate(
        lambda *_: _iterate_clique_alignment(problem),
        problem.observed,
        solver_name="min_rank_psd",
        default_tol=_MIN_RANK_PSD_TOL_FACTOR * problem.eigenvalue_tolerance,
        **options,
    )


def _iterate_clique_alignment(problem: PartialCorrelationMatrix) -> Iterator[Step[SymmetricLowRank]]:
    """Yield the completion, built from one clique at a time in reverse elimination order."""
    pattern = problem.pattern
    observed = problem.observed
    supernode_sizes = np.diff(pattern.supernode_bounds)
    factor = np.zeros((observed.shape[0], 1))
    for supernode in reversed(range(supernode_sizes.size)):
        members, block = pattern.get_clique(supernode)
        eigenvalues, eigenvectors = np.linalg.eigh(block)
        if eigenvalues[0] < -problem.eigenvalue_tolerance:
            problem.check_cliques([supernode])
        eigenvalues[eigenvalues <= problem.eigenvalue_tolerance] = 0
        clique_rank = int(np.count_nonzero(eigenvalues))
        if clique_rank > factor.shape[1]:
            factor = np.pad(factor, [(0, 0), (0, clique_rank - factor.shape[1])])
        rank = factor.shape[1]
        clique_factor = np.zeros((members.size, rank))
        clique_factor[:, : members.size] = (eigenvectors * np.sqrt(eigenvalues))[:, ::-1][:, :rank]

        # The first `new_count` members are new. The rows of the others are already in `factor`.
        new_count = supernode_sizes[supernode]
        if new_count < members.size:
            rotation, _ = orthogonal_procrustes(
                clique_factor[new_count:], factor[members[new_count:]], check_finite=False
            )
        else:
            rotation = np.eye(rank)
        factor[members[:new_count]] = clique_factor[:new_count] @ rotation
    factor = factor[np.argsort(pattern.order)] * problem.deviations[:, None]
    residual = float(np.linalg.norm(compute_residual(observed, factor, factor))) / observed.norm
    yield Step(SymmetricLowRank(factor, factor), residual=residual, change=1.0, stopping_measure=residual)

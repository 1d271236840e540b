"""The model of `nonnegative`."""

from itertools import pairwise
from typing import Self

import numpy as np
from scipy.optimize import nnls

from kernels.data.observed import Observed
from kernels.matrix.model import LowRank
from kernels.runtime.tolerances import FLOAT32_MIN_DENOMINATOR

# Added to the noise level, so that the prior determines a row with few entries in an exact fit. Empirical.
_NONNEGATIVE_FOLD_IN_MIN_NOISE = 1e-12


class NonnegativeLowRank(LowRank):
    """A `LowRank` whose factors are non-negative, also for rows that are folded in.

    Parameters
    ----------
    left : numpy.ndarray of shape (m, rank)
        Non-negative row factor.
    right : numpy.ndarray of shape (n, rank)
        Non-negative column factor.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rankfill.NonnegativeLowRank(np.array([[1.0], [2.0]]), np.array([[3.0], [0.0]])).to_dense()
    array([[3., 0.],
           [6., 0.]])
    """

    def fold_in(self, rows: Observed, noise: float) -> Self:
        """Estimate new rows by non-negative least squares, with shrinkage toward the mean row.

        Parameters
        ----------
        rows : Observed
            The observed entries of the new rows, in the units of the model.
        noise : float
            Standard deviation of the errors of those entries. The shrinkage increases with it.

        Returns
        -------
        NonnegativeLowRank
            The model of `rows`, with the same ``right``.
        """
        mean_row = self.left.mean(axis=0)
        prior_stds = np.sqrt(np.mean(self.left**2, axis=0) + FLOAT32_MIN_DENOMINATOR)
        prior_weights = (noise + _NONNEGATIVE_FOLD_IN_MIN_NOISE) / prior_stds
        left = np.empty((rows.shape[0], self.rank))
        for i, (start, stop) in enumerate(pairwise(rows.indptr)):
            design = np.vstack([self.right[rows.cols[start:stop]], np.diag(prior_weights)])
            targets = np.r_[rows.values[start:stop], prior_weights * mean_row]
            left[i], _ = nnls(design, targets)
        return type(self)(left, self.right)

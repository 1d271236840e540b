"""The model of the dense tensor solvers."""

from typing import Self

import numpy as np

from kernels.data.connectivity import Components, fill_empty_slices, find_empty_slices
from kernels.solver.dense_model import Dense


class DenseTensor(Dense):
    """A low-rank estimate of a tensor, stored entry by entry.

    Parameters
    ----------
    values : ndarray
        All entries of the tensor.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rankfill.DenseTensor(np.zeros((2, 3, 4))).shape
    (2, 3, 4)
    """

    def fill_undetermined(self, components: list[Components]) -> Self:
        """Return the tensor with mean values at the entries that a low rank does not determine.

        An entry between two connected components of the observed pattern gets the mean of the other entries.
        An unobserved slice gets the mean of the other slices.
        """
        values = self.values.copy()
        grid = np.ix_(*map(np.arange, self.shape))
        is_determined = np.ones(self.shape, bool)
        for index, labels in zip(grid[1:], components, strict=True):
            is_determined &= (labels.rows[grid[0]] == labels.cols[index]) & (labels.cols[index] >= 0)
        values[~is_determined] = values[is_determined].mean()
        for axis, is_empty in enumerate(find_empty_slices(components)):
            values = fill_empty_slices(values, is_empty, axis)
        return type(self)(values)

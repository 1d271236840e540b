"""The model of the solvers that store every entry."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from kernels.runtime.array_types import Array


@dataclass(frozen=True, eq=False)
class Dense:
    """A model that stores every entry of an array with any number of axes.

    Parameters
    ----------
    values : ndarray
        The entries.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> model = rankfill.Dense(np.array([[1.0, 2.0], [3.0, 4.0]]))
    >>> model.predict(np.array([0, 1]), np.array([1, 0])).tolist()
    [2.0, 3.0]
    """

    values: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of `values`."""
        return self.values.shape

    def predict(self, *indices: Array) -> Array:
        """Return the float64 entries at `indices`, one integer array for each axis."""
        return self.values[indices].astype(float)

    def to_dense(self) -> Array:
        """Return a C-contiguous float64 copy of `values`."""
        return self.values.astype(float, order="C")

    def apply_scale(self, factor: float) -> Self:
        """Return the model with every entry multiplied by `factor`."""
        return type(self)(self.values * np.float64(factor))

    def compute_magnitude(self) -> float:
        """Return the largest absolute value of an entry."""
        return float(np.abs(self.values).max())

"""The model of `edm`."""

from dataclasses import dataclass, field, replace
from math import sqrt
from typing import Self

import numpy as np
from scipy.spatial.distance import cdist

from kernels.runtime.array_types import Array
from kernels.runtime.memory import require_memory


@dataclass(frozen=True, eq=False)
class Points:
    """A matrix of Euclidean distances, stored as the coordinates of its points.

    Parameters
    ----------
    points : ndarray of shape (n, dim)
        The coordinates.
    squared : bool, default False
        If True, the entries are squared distances.
    loose : ndarray of int, optional
        The indices of the points whose positions the data does not determine. Empty by default.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rankfill.Points(np.array([[0.0, 0.0], [3.0, 4.0]])).to_dense()
    array([[0., 5.],
           [5., 0.]])
    """

    points: Array
    squared: bool = False
    loose: Array = field(default_factory=lambda: np.zeros(0, int))

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the distance matrix."""
        return (len(self.points), len(self.points))

    def _compute_extent(self) -> float:
        """Return the largest coordinate range, or 1 if it is 0. Dividing by it prevents overflow."""
        extent = float(np.ptp(self.points, axis=0).max())
        return 1.0 if extent == 0 else extent

    def predict(self, *indices: Array) -> Array:
        """Return the entries at `indices`, which are not validated; `Completion.predict` validates them.

        Parameters
        ----------
        *indices : ndarray of int
            Two flat arrays: the rows and the columns.

        Returns
        -------
        ndarray
            One distance, or squared distance, for each index pair.
        """
        extent = self._compute_extent()
        offsets = (self.points[indices[0]] - self.points[indices[1]]) / extent
        distances = extent * np.linalg.norm(offsets, axis=1)
        return distances**2 if self.squared else distances

    def to_dense(self) -> Array:
        """Return all entries as an array."""
        require_memory(self.shape, "use predict(rows, cols) for the entries you need")
        extent = self._compute_extent()
        normalized_points = self.points / extent
        distances = cdist(normalized_points, normalized_points)
        distances *= extent
        if self.squared:
            distances **= 2
        return distances

    def apply_scale(self, factor: float) -> Self:
        """Return the model whose entries are multiplied by the positive `factor`."""
        coordinate_scale = sqrt(factor) if self.squared else factor
        return replace(self, points=self.points * coordinate_scale)

    def compute_magnitude(self) -> float:
        """Return the extent divided by the point count, since short distances add up to long ones."""
        return self._compute_extent() / len(self.points)

"""The model of `complete`: a weighted mean of models, each with its own column scaling."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from rankfill.auto.entry_residuals import SUSPECT_SCORE, NoiseModel, compute_entry_residuals, score_entries
from rankfill.auto.predictor_range import PredictorRange
from rankfill.preprocessing.outliers import get_float_values, is_sentinel_code
from rankfill.preprocessing.scaling import ColumnScaler, reshape_for_broadcast


@dataclass(frozen=True, eq=False)
class EnsembleMember:
    """A fitted candidate. Its methods take and return values in normalized units.

    Attributes
    ----------
    model : Model
        The estimate, in the units of `scaler`.
    scaler : ColumnScaler
        The transform from normalized units to those of `model`.
    noise_std : float
        The standard deviation of the noise that `fold_in` assumes, in the units of `model`.
    row_order : ndarray or None
        If given, row i of the data is row ``row_order[i]`` of `model`.
    """

    model: Any
    scaler: ColumnScaler
    noise_std: float = 0.0
    row_order: Array | None = None

    def predict(self, *indices: Array) -> Array:
        """Return the estimates at `indices`: one flat array for each axis."""
        rows = indices[0] if self.row_order is None else self.row_order[indices[0]]
        return self.scaler.inverse_transform(self.model.predict(rows, *indices[1:]), indices[1])

    def to_dense(self) -> Array:
        """Return all estimates as a new array."""
        dense = self.model.to_dense()
        if self.row_order is not None:
            dense = dense[self.row_order]
        cols = reshape_for_broadcast(np.arange(dense.shape[1]), dense.ndim - 2)
        return self.scaler.inverse_transform(dense, cols)

    def fold_in(self, rows: Observed) -> Self:
        """Return the member for new `rows`."""
        model = self.model.fold_in(self.scaler.transform(rows), self.noise_std)
        return replace(self, model=model, row_order=None)


@dataclass(frozen=True, eq=False)
class Blend:
    """The model of `complete`: `scale` times a weighted mean of `members`, limited to `bounds`.

    In a tensor, a column is an index of the second axis. The arrays `bounds`, `column_errors` and `periods`
    are in units of `scale`.

    Attributes
    ----------
    members : tuple
        The fitted candidates. Each has a ``model``, and the column transform of that model.
    weights : ndarray of shape (group_count + 1, len(members))
        The weights for each group of rows. The last row of weights is for new rows.
    row_groups : ndarray of shape (m,)
        Row i of the data uses ``weights[row_groups[i]]``. It is empty if the training rows were dropped, and
        the model then only fills new rows.
    bounds : ndarray of shape (2, n)
        The lower and the upper bound of each column.
    column_errors : ndarray of shape (n,)
        The validation error of each column.
    periods : ndarray of shape (n,)
        For a column of angles, the period by which its values are wrapped into its bounds. Otherwise 0.
    scale : float
        The factor that converts the weighted mean to the units of the data.
    predictor_range : object or None
        The approximate range of each column. An entry of a new row that is far outside it is ignored.
    leverage_mask : ndarray of bool, of shape (m,), or None
        The rows with one extreme entry, whose estimates are limited to the vicinity of `predictor_range`.
    noise : object or None
        If residuals revealed outliers in the training data, the noise level that reveals them in new rows.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> model = rankfill.complete(np.outer(np.arange(1.0, 21.0), np.arange(1.0, 11.0))).model
    >>> model.shape
    (20, 10)
    >>> model.weights
    array([[1.],
           [1.]])
    """

    members: tuple[EnsembleMember, ...]
    weights: Array
    row_groups: Array
    bounds: Array
    column_errors: Array
    periods: Array
    scale: float
    predictor_range: PredictorRange | None = None
    leverage_mask: Array | None = None
    noise: NoiseModel | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the represented array."""
        return len(self.row_groups), *self.members[0].model.shape[1:]

    def predict(self, *indices: Array) -> Array:
        """Return the estimates at `indices`: one flat array of valid indices for each axis."""
        active_members = self._get_active_members()
        groups = self.row_groups[indices[0]]
        total = np.zeros(groups.size)
        for group_weights, member in active_members:
            total += group_weights[groups] * member.predict(*indices)
        if self.predictor_range is not None and self.leverage_mask is not None:
            is_limited = self.leverage_mask[indices[0]]
            limits = self.predictor_range.estimate_limits[:, indices[1][is_limited]]
            total[is_limited] = total[is_limited].clip(*limits)
        return self._postprocess_values(total, indices[1])

    def to_dense(self) -> Array:
        """Return all estimates."""
        axis_count = len(self.shape)
        total = None
        for group_weights, member in self._get_active_members():
            dense = member.to_dense()
            dense *= reshape_for_broadcast(group_weights[self.row_groups], axis_count - 1)
            if total is None:
                total = dense
            else:
                total += dense
        total = np.asarray(total)
        if self.predictor_range is not None and self.leverage_mask is not None:
            total[self.leverage_mask] = total[self.leverage_mask].clip(*self.predictor_range.estimate_limits)
        cols = reshape_for_broadcast(np.arange(self.shape[1]), axis_count - 2)
        return self._postprocess_values(total, cols)

    def std(self, *indices: Array) -> Array:
        """Return the validation error of the column of each position in `indices`."""
        return self.scale * self.column_errors[indices[1]]

    def apply_scale(self, factor: float) -> Self:
        """Return the model of the data multiplied by the positive `factor`."""
        return replace(self, scale=self.scale * factor)

    def compute_magnitude(self) -> float:
        """Return an upper bound on the magnitude of the data, whose normalized values are below 2."""
        return 2 * self.scale

    def fold_in(self, rows: Observed, noise: float) -> Self:
        """Return the model of new `rows`. `noise` is ignored, since each member has its own estimate."""
        is_used = self.weights[-1] > 0
        if not is_used.any():
            raise TypeError(
                "A model of a tensor or of angles cannot fill new rows. Call complete on all the data."
            )
        rows = self._select_predictors(rows)
        members = tuple(self.members[index].fold_in(rows) for index in np.flatnonzero(is_used))
        # The weights for new rows apply to the only row group, and again to further new rows.
        weights = self.weights[[-1, -1]][:, is_used]
        return replace(
            self,
            members=members,
            weights=weights,
            row_groups=np.zeros(rows.shape[0], np.int8),
            leverage_mask=self.predictor_range.find_leverage_rows(rows) if self.predictor_range else None,
        )

    def _select_predictors(self, rows: Observed) -> Observed:
        """Return the entries of new `rows` in normalized units, without their outliers."""
        original_values = get_float_values(rows)
        # An outlier can overflow to inf, which is outside every range.
        with np.errstate(over="ignore"):
            rows = replace(rows, values=original_values / (rows.scale * self.scale))
            if self.predictor_range is None:
                return rows
            is_outlier = self.predictor_range.find_outliers(rows, is_sentinel_code(original_values))
        if is_outlier.any():
            rows = rows.select_entries(~is_outlier)
        if self.noise is None or not rows.size:
            return rows
        member = self.members[self.weights[-1].argmax()]
        residuals = compute_entry_residuals(member, rows)
        scores = score_entries(member, self.noise, rows, rows.values != 0, residuals)
        return rows.select_entries(scores <= SUSPECT_SCORE)

    def _get_active_members(self) -> list[tuple[Array, EnsembleMember]]:
        """Return the members that contribute to the training rows, each after its weight in every group."""
        if not self.row_groups.size:
            raise ValueError(
                "This model holds no training rows, so it cannot predict them. Use the result of complete, "
                "or fill the rows with fold_in or transform."
            )
        member_weights = self.weights[: self.row_groups.max() + 1].T
        pairs = zip(member_weights, self.members, strict=True)
        return [(group_weights, member) for group_weights, member in pairs if group_weights.any()]

    def _postprocess_values(self, values: Array, cols: Array) -> Array:
        """Wrap the angles, clip to the bounds and apply `scale`, all in place, and return `values`."""
        lower_bounds = self.bounds[0, cols]
        upper_bounds = self.bounds[1, cols]
        if self.periods.any():
            periods = self.periods[cols]
            origins = np.where(periods > 0, lower_bounds, 0)
            values -= periods * np.floor((values - origins) / np.where(periods > 0, periods, np.inf))
        values.clip(lower_bounds, upper_bounds, out=values)
        values *= self.scale
        return values

"""The result that every solver returns."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import sqrt
from typing import Any

import numpy as np

from kernels.data.conversion import ObservedLike, observe_new_rows
from kernels.data.exact_values import group_entries_by_column, has_inexact_values, merge_exact_values
from kernels.data.labels import KeyType, is_frame
from kernels.data.observed import Observed
from kernels.data.validation import check_indices
from kernels.runtime.array_types import Array
from kernels.runtime.blas import limit_blas_threads
from kernels.solver.protocols import Model, SupportsFoldIn, SupportsStd, SupportsUnknownIds

HISTORY_DTYPE = np.dtype([("residual", float), ("change", float), ("seconds", float)])


@dataclass(frozen=True, eq=False)
class Completion[M: Model]:
    """The result of a solver: the fitted model, its training data, and the iteration history.

    Attributes
    ----------
    model : object
        The estimate in the units of the input, such as a `LowRank`. Each solver documents its type.
    converged : bool
        Whether the solver reached its tolerance.
    history : numpy.recarray
        One record per iteration, with the fields ``residual`` (the norm of the residual on the observed
        entries, relative to their norm), ``change`` (the relative size of the step) and ``seconds``
        (the duration, excluding callbacks).
    observed : Observed
        The data.

    Examples
    --------
    >>> import rankfill
    >>> result = rankfill.svp([[1, 2], [2, None]], rank=1)
    >>> bool(result.converged)
    True
    >>> result.model.shape
    (2, 2)
    """

    model: M = field(repr=False)
    converged: bool
    history: np.recarray[Any, Any] = field(repr=False)
    observed: Observed = field(repr=False)

    @property
    def n_iter(self) -> int:
        """The number of iterations."""
        return len(self.history)

    def __repr__(self) -> str:
        return (
            f"Completion({type(self.model).__name__} of shape {self.model.shape}, "
            f"converged={self.converged}, n_iter={self.n_iter}, residual={self.history.residual[-1]:.3g})"
        )

    def predict(self, *indices: Any, by: KeyType = None) -> Array:
        """Evaluate the model at some entries, without forming the dense array.

        Parameters
        ----------
        *indices : array_like
            One array for each axis, broadcast together: the labels of a DataFrame, the ids of a long table,
            or positions. A recommender's model treats an unknown label or id as an average user or item.
        by : {"label", "position"}, optional
            How to interpret `indices` if the data has labels. By default they are labels, as in `recommend`,
            except that integers are positions on an axis of a DataFrame where no position can be a label. An
            integer that could select two different rows or columns requires `by`.

        Returns
        -------
        ndarray or scalar
            The estimates, in the broadcast shape of `indices`.

        Raises
        ------
        ValueError
            If a position is out of range, an integer is ambiguous, or a label is unknown and the model is not
            a recommender's.

        Examples
        --------
        >>> import rankfill
        >>> result = rankfill.svp([[1, 2], [2, None]], rank=1)
        >>> result.predict(1, [0, 1]).round(2).tolist()
        [2.0, 4.0]
        >>> import pandas as pd
        >>> result = rankfill.svp(pd.DataFrame([[1, 2], [2, None]], [1, 2], ["a", "b"]), rank=1)
        >>> result.predict(1, "b", by="label").round(2).item()
        2.0
        >>> result.predict(1, 1, by="position").round(2).item()
        4.0
        """
        return self._evaluate_at(self.model.predict, indices, by)

    def std(self, *indices: Any, by: KeyType = None) -> Array:
        """Return the predictive standard deviation of a new observation at some entries.

        Parameters
        ----------
        *indices : array_like
            Labels, ids or positions, as in `predict`.
        by : {"label", "position"}, optional
            How to interpret `indices`, as in `predict`.

        Returns
        -------
        ndarray or scalar
            The standard deviations, in the broadcast shape of `indices`.

        Raises
        ------
        TypeError
            If the model has no predictive distribution. Use `gaussian_em` or `bayesian_ratings`.

        Examples
        --------
        >>> import numpy as np
        >>> import rankfill
        >>> data = np.random.default_rng(0).normal(size=(200, 2))
        >>> data[0, 1] = np.nan
        >>> round(float(rankfill.gaussian_em(data).std(0, 1)))
        1
        """
        if not isinstance(self.model, SupportsStd):
            raise TypeError(
                f"A {type(self.model).__name__} model has no standard deviations. "
                "Use gaussian_em or bayesian_ratings."
            )
        return self._evaluate_at(self.model.std, indices, by)

    def _evaluate_at(self, function: Callable[..., Array], indices: tuple[Any, ...], by: KeyType) -> Array:
        """Validate and broadcast the user's indices or ids, and apply `function` to the flat indices."""
        if by not in (None, "label", "position"):
            raise ValueError(f"by must be 'label', 'position' or None, got {by!r}.")
        labels = self.observed.labels
        if labels:
            allow_unknown = isinstance(self.model, SupportsUnknownIds)
            indices = labels.get_indices(*indices, by=by, allow_unknown=allow_unknown)
        else:
            indices = check_indices(indices, self.model.shape)
        broadcast_indices = np.broadcast_arrays(*indices)
        flat_indices = [index.flatten() for index in broadcast_indices]
        values = function(*flat_indices).reshape(broadcast_indices[0].shape)
        return values[()]  # This converts a 0-D array to a scalar.

    def to_dense(self) -> Array:
        """Evaluate the model at every entry, including the observed ones.

        Returns
        -------
        ndarray
            The estimates, in the shape of the data.

        Raises
        ------
        MemoryError
            If the array would exceed the available memory. Use `predict` instead.

        Examples
        --------
        >>> import rankfill
        >>> rankfill.svp([[1, 2], [2, None]], rank=1).to_dense().round(2).tolist()
        [[1.0, 2.0], [2.0, 4.0]]
        """
        with limit_blas_threads():
            return self.model.to_dense()

    def filled(self) -> Any:
        """Return the data with its observed entries unchanged and its missing entries estimated.

        Returns
        -------
        ndarray or DataFrame
            The completed data, as a DataFrame if the input was one.

        Notes
        -----
        If float64 would round an observed integer, the array, or that column of the DataFrame, has dtype
        int64 or uint64 where that represents the estimates too, and otherwise dtype object.

        Examples
        --------
        >>> import rankfill
        >>> rankfill.svp([[1, 2], [2, None]], rank=1).filled().round(2).tolist()
        [[1.0, 2.0], [2.0, 4.0]]
        """
        observed = self.observed
        dense = self.to_dense()
        original_values = observed.get_original_values()
        if original_values.dtype.kind not in "fc":
            return _fill_large_integers(dense, observed, original_values)
        dense = dense.astype(np.result_type(dense, original_values), copy=False)
        dense[observed.indices] = original_values
        return observed.labels.to_frame(dense) if observed.labels else dense

    def fold_in(self, new_rows: ObservedLike) -> Any:
        """Fill the missing entries of new rows, independently of each other and without refitting.

        Parameters
        ----------
        new_rows : array_like, sparse array, Series, DataFrame or Observed
            One row, or a matrix of rows. Labeled columns are matched by name.

        Returns
        -------
        ndarray, Series or DataFrame
            The completed rows, with the observed entries unchanged.

        Raises
        ------
        TypeError
            If the model does not support new rows.
        ValueError
            If the columns do not match those of the model.

        Examples
        --------
        >>> import rankfill
        >>> result = rankfill.svp([[1, 2], [2, None]], rank=1)
        >>> result.fold_in([3, None]).round(2).tolist()
        [3.0, 6.0]
        """
        if np.ndim(new_rows) == 1:
            return self._fold_in_single_row(new_rows)
        filled = self.for_rows(new_rows).filled()
        labels = self.observed.labels
        if is_frame(new_rows) and labels and not new_rows.columns.equals(labels.cols):
            return filled[new_rows.columns]
        return filled

    def _fold_in_single_row(self, row: Any) -> Any:
        """Apply `fold_in` to a Series, a sequence or a 1-D array."""
        if hasattr(row, "to_frame"):
            filled_frame = self.fold_in(row.to_frame().T)
            return _extract_single_row(filled_frame).rename(row.name)
        if isinstance(row, list | tuple):  # Conversion to an array could round its integers.
            return self.fold_in([row])[0]
        return self.fold_in(np.reshape(row, (1, -1)))[0]

    def for_rows(self, new_rows: ObservedLike) -> Completion[M]:
        """Estimate new rows as `fold_in` does, but return a result instead of a dense array.

        Parameters
        ----------
        new_rows : array_like, sparse array, DataFrame or Observed
            A matrix of rows, or a long table converted by `observe`. Labeled columns are matched by name.

        Returns
        -------
        Completion
            The model and data of the new rows, with the history of the original fit.

        Raises
        ------
        TypeError
            If the model does not support new rows.
        ValueError
            If the columns do not match those of the model.

        Examples
        --------
        >>> import rankfill
        >>> result = rankfill.svp([[1, 2], [2, None]], rank=1)
        >>> result.for_rows([[3, None], [None, 10]]).predict([0, 1], [1, 0]).round(2).tolist()
        [6.0, 5.0]
        """
        observed = self.observed
        model = self.model
        if not isinstance(model, SupportsFoldIn):
            raise TypeError(f"A {type(model).__name__} model cannot fill new rows.")
        rows = observe_new_rows(new_rows, observed)
        # The training RMSE estimates the noise level. It is converted to the scale of the new rows.
        training_rmse = self.history.residual[-1] * observed.norm / sqrt(max(observed.size, 1))
        noise_std = training_rmse * (observed.scale / rows.scale)
        with limit_blas_threads():
            scaled_model = model.apply_scale(1 / rows.scale)
            new_model: Any = scaled_model.fold_in(rows, noise_std).apply_scale(rows.scale)
        return replace(self, model=new_model, observed=rows)


def _fill_large_integers(dense: Array, observed: Observed, original_values: Array) -> Any:
    """Return `dense` with the `original_values` of `observed`, some of which float64 would round."""
    if not observed.labels:
        return merge_exact_values(dense, observed.indices, original_values)
    dense[observed.indices] = original_values
    frame = observed.labels.to_frame(dense)
    for column, entries in group_entries_by_column(observed.cols).items():
        column_values = original_values[entries]
        if has_inexact_values(column_values):
            rows = observed.indices[0][entries]
            frame.isetitem(column, merge_exact_values(dense[:, column], rows, column_values))
    return frame


def _extract_single_row(frame: Any) -> Any:
    """Return the row of a one-row DataFrame, with dtype object if the common dtype would round a value."""
    row = frame.iloc[0]
    cells = frame.astype(object).iloc[0]
    if row.dtype.kind in "fc" and has_inexact_values(cells.dropna().to_numpy()):
        return cells
    return row

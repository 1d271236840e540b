"""The result of `complete`."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from kernels.data.conversion import ObservedLike
from kernels.data.labels import is_frame
from kernels.solver.result import Completion
from rankfill.auto.ensemble import Blend
from rankfill.auto.report import Report
from rankfill.preprocessing.dataframes import merge_filled_columns


@dataclass(frozen=True, eq=False, repr=False)
class AutoCompletion(Completion[Blend]):
    """The result of `complete`: a `Completion` whose model is a `Blend`, with a validation report.

    Attributes
    ----------
    report : Report
        The selected candidates and their validation errors.
    frame : DataFrame or None
        A copy of the input, if that was a DataFrame.
    numeric_column_indices : ndarray of int or None
        The positions in `frame` of the columns that the model covers.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> result = rankfill.complete(np.outer(np.arange(1.0, 21.0), np.arange(1.0, 11.0)))
    >>> result.report.method
    'rank 1'
    >>> result.predict(3, 4).round(3).item()
    20.0
    """

    report: Report
    frame: Any = None
    numeric_column_indices: Any = None

    def __repr__(self) -> str:
        return f"Completion of shape {self.model.shape}. {self.report}"

    def filled(self) -> Any:
        """Return the data with the observed entries unchanged and the missing entries estimated.

        Returns
        -------
        ndarray or DataFrame
            A DataFrame if the input was one, including its non-numeric columns.

        Examples
        --------
        >>> import numpy as np
        >>> import pandas as pd
        >>> import rankfill
        >>> frame = pd.DataFrame({"name": ["a", "b", "c"], "size": [2.0, np.nan, 2.0], "count": [1, 1, 1]})
        >>> rankfill.complete(frame).filled().round(3)
          name  size  count
        0    a   2.0      1
        1    b   2.0      1
        2    c   2.0      1
        """
        if self.frame is None:
            return super().filled()
        bounds = self.model.bounds * self.model.scale
        return merge_filled_columns(self.frame, self.numeric_column_indices, self.to_dense(), bounds)

    def fold_in(self, new_rows: ObservedLike) -> Any:
        """Fill the missing entries of new rows, each independently and without refitting.

        Parameters
        ----------
        new_rows : array_like or DataFrame
            One row or a matrix of rows. The columns of a DataFrame are matched by name. Those that passed
            through `complete` can be present, and pass through again.

        Returns
        -------
        ndarray, Series or DataFrame
            The filled rows.

        Raises
        ------
        TypeError
            If the model is of a tensor or has columns of angles.

        Examples
        --------
        >>> import numpy as np
        >>> import rankfill
        >>> result = rankfill.complete(np.outer(np.arange(1.0, 21.0), [1.0, 2.0, 3.0, 4.0]))
        >>> result.fold_in([5.0, 10.0, np.nan, 20.0]).round(2)
        array([ 5., 10., 15., 20.])
        """
        if self.frame is None or not is_frame(new_rows):
            return super().fold_in(new_rows)
        passthrough_columns = self.frame.columns.delete(self.numeric_column_indices)
        column_indices = np.flatnonzero(~new_rows.columns.isin(passthrough_columns))
        numeric_rows = new_rows.iloc[:, column_indices]
        estimates = super().fold_in(numeric_rows).to_numpy(float)
        bounds = self.model.bounds * self.model.scale
        labels = self.observed.labels
        if labels and not numeric_rows.columns.equals(labels.cols):
            bounds = bounds[:, labels.get_column_indices(numeric_rows.columns)]
        return merge_filled_columns(new_rows, column_indices, estimates, bounds)

    def for_rows(self, new_rows: ObservedLike) -> Completion[Blend]:
        """Return the result for new rows, as `fold_in` computes it, without making them dense.

        Parameters
        ----------
        new_rows : array_like, sparse array, DataFrame or Observed
            A matrix with the numeric columns. Labeled columns are matched by name.

        Returns
        -------
        Completion
            The result for `new_rows`. It has no report.

        Examples
        --------
        >>> import numpy as np
        >>> import rankfill
        >>> result = rankfill.complete(np.outer(np.arange(1.0, 21.0), [1.0, 2.0, 3.0, 4.0]))
        >>> result.for_rows([[5.0, 10.0, np.nan, 20.0]]).predict(0, 2).round(2).item()
        15.0
        """
        return Completion(self.model, self.converged, self.history, self.observed).for_rows(new_rows)

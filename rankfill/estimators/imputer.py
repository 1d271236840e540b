"""`complete` as a scikit-learn transformer."""

from typing import Any, Self

import numpy as np

from kernels.data.conversion import observe
from kernels.data.exact_values import EXACT_INTEGER_LIMIT, has_inexact_values
from kernels.runtime.array_types import Array
from rankfill.auto.completion import complete
from rankfill.auto.training_rows import drop_training_rows
from rankfill.preprocessing.bounds import narrow_bounds

try:
    from sklearn.base import BaseEstimator, OneToOneFeatureMixin, TransformerMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError("LowRankImputer needs scikit-learn 1.10 or later: pip install scikit-learn") from error


def _replace_masked_with_nan(data: Any) -> Any:
    """Return `data` with NaN at the masked cells of a masked array, or of a sequence of masked rows."""
    if isinstance(data, list | tuple) and any(map(np.ma.isMaskedArray, data)):
        return [_replace_masked_with_nan(row) for row in data]
    if not np.ma.is_masked(data):
        return data
    values = np.ma.getdata(data)
    if values.dtype.kind in "SUT":
        values = values.astype(object)
    return np.where(np.ma.getmaskarray(data), np.nan, values)


def _check_lossless_conversion(source: Any, converted: Array) -> None:
    """Raise ValueError if `converted`, the floating-point copy of `source`, has rounded an integer."""
    if not (np.abs(converted) >= EXACT_INTEGER_LIMIT).any():
        return
    if has_inexact_values(observe(source).get_original_values()):
        raise ValueError(
            "X has integers above 2**53, which the floating-point output would round. Exclude their "
            "column, convert it to float, or use rankfill.complete, which preserves them."
        )


class LowRankImputer(OneToOneFeatureMixin, TransformerMixin, BaseEstimator):
    """A scikit-learn transformer that fills NaNs with the model that `complete` selects.

    Each new row is filled independently, without refitting. The rows are treated as unordered. Every column
    is kept, even one that was empty in `fit`. The masked cells of a masked array count as missing.

    Parameters
    ----------
    bounds : (low, high) or dict of column to (low, high), optional
        The range of the filled values, as in `complete`.
    random_state : int, RandomState or None, default 0
        The seed for the choice of held-out entries and for the solvers.
    n_jobs : int, optional
        Number of processes that evaluate the candidates. None means 1, unless ``joblib.parallel_config``
        sets another number. -1 means all cores, -2 all but one, and so on.

    Attributes
    ----------
    completion_ : AutoCompletion
        The result of `complete`, without the training rows: it has shape (0, n_features) and fills new rows.
    report_ : Report
        The selected candidates and their validation errors.

    Notes
    -----
    Outliers and undeclared sentinels, in `fit` or in `transform`, are not used as predictors and are returned
    unchanged. ``report_.outliers`` has the indices of those in the training rows, without their values.

    The fitted imputer stores no training rows, unless ``report_.chosen`` has a ``local gaussian_em``
    candidate. That is a nearest-neighbor method, and each such candidate stores up to 4096 rows.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> training_rows = np.outer(np.arange(1.0, 21.0), [1.0, 2.0, 3.0, 4.0])
    >>> imputer = rankfill.LowRankImputer().fit(training_rows)
    >>> imputer.transform([[5.0, 10.0, np.nan, 20.0]]).round(2)
    array([[ 5., 10., 15., 20.]])
    """

    def __init__(self, *, bounds: Any = None, random_state: Any = 0, n_jobs: int | None = None) -> None:
        self.bounds = bounds
        self.random_state = random_state
        self.n_jobs = n_jobs

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags

    def fit(self, X: Any, y: Any = None) -> Self:
        """Select and fit the model.

        Parameters
        ----------
        X : array_like or DataFrame of shape (n_samples, n_features)
            The training rows, with NaN for a missing value.
        y : object, optional
            Ignored.

        Returns
        -------
        LowRankImputer
            This estimator, fitted.

        Examples
        --------
        >>> import numpy as np
        >>> import rankfill
        >>> training_rows = np.outer(np.arange(1.0, 21.0), np.arange(1.0, 11.0))
        >>> rankfill.LowRankImputer().fit(training_rows).report_.method
        'rank 1'
        """
        data = self._validate_input(X, reset=True)
        completion = complete(data, bounds=self._resolve_bounds(), seed=self._draw_seed(), jobs=self.n_jobs)
        self.completion_ = drop_training_rows(completion)
        self.report_ = self.completion_.report
        return self

    def transform(self, X: Any) -> Array:
        """Return a copy of `X` with its missing values filled.

        Parameters
        ----------
        X : array_like or DataFrame of shape (n_samples, n_features)
            The rows to fill, with NaN for a missing value.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
            The filled rows, in float32 if `X` is and otherwise in float64.

        Raises
        ------
        ValueError
            If `X` has an integer that float64 would round.

        Examples
        --------
        >>> import numpy as np
        >>> import rankfill
        >>> imputer = rankfill.LowRankImputer().fit(np.outer(np.arange(1.0, 21.0), [1.0, 2.0, 3.0, 4.0]))
        >>> imputer.transform([[np.nan, 4.0, 6.0, 8.0]]).round(2)
        array([[2., 4., 6., 8.]])
        """
        check_is_fitted(self)
        data = self._validate_input(X, reset=False).copy()
        _check_lossless_conversion(X, data)
        incomplete_mask = np.isnan(data).any(axis=1)
        if incomplete_mask.any():
            model = self.completion_.model
            lower_bounds, upper_bounds = narrow_bounds(model.bounds * model.scale, data.dtype)
            rows = data[incomplete_mask]
            estimates = self.completion_.fold_in(rows).clip(lower_bounds, upper_bounds)
            data[incomplete_mask] = np.where(np.isnan(rows), estimates, rows)
        return data

    def _validate_input(self, data: Any, reset: bool) -> Array:
        """Return `data` as a floating-point array. If `reset`, record its feature names and count."""
        data = _replace_masked_with_nan(data)
        return validate_data(
            self, data, reset=reset, dtype=[np.float64, np.float32], ensure_all_finite="allow-nan"
        )

    def _resolve_bounds(self) -> Any:
        """Return `bounds` with each feature name replaced by its column index."""
        if not isinstance(self.bounds, dict):
            return self.bounds
        indices = {name: index for index, name in enumerate(getattr(self, "feature_names_in_", []))}
        return {indices.get(name, name): pair for name, pair in self.bounds.items()}

    def _draw_seed(self) -> Any:
        """Return `random_state` if it is an integer, and otherwise an integer drawn from it."""
        if isinstance(self.random_state, int | np.integer):
            return self.random_state
        return check_random_state(self.random_state).randint(2**31)

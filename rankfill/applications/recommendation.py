"""Top-n recommendation from a fitted factor model."""

from typing import Any

import numpy as np

from kernels.data.validation import check_indices, check_integer
from kernels.recommender.top_k import find_top_columns
from kernels.runtime.array_types import Array
from kernels.solver.protocols import HasFactors, SupportsUnknownIds
from kernels.solver.result import Completion


def recommend(fit: Completion[Any], users: Any = None, n: int = 10) -> Array:
    """Return each user's `n` highest-scoring items, excluding the items that are observed for that user.

    Parameters
    ----------
    fit : Completion
        A result with real factors: that of a recommender, of another matrix solver, or of
        ``fit.for_rows(new_users)``.
    users : scalar or array_like, optional
        User ids if the data was a DataFrame, and otherwise row indices. The default is all users, in the
        order of the model's rows. A recommender treats an unknown id as the average user.
    n : int, default 10
        Number of items per user, from 1 to the number of items.

    Returns
    -------
    numpy.ndarray
        Item ids or column indices in order of decreasing score, with the shape of `users` and a last axis of
        length `n`. If a user has fewer unobserved items, the row is padded with None for ids, and with -1
        for indices.

    Raises
    ------
    TypeError
        If `fit` is not a `Completion` whose model has real factors.

    Notes
    -----
    Items are ranked in single precision, and before ratings are clipped to their range.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> fit = rankfill.als([[1, 2, 3], [2, np.nan, np.nan], [3, 6, 9]], rank=1)
    >>> rankfill.recommend(fit, users=1, n=3)
    array([ 2,  1, -1])
    """
    if not isinstance(fit, Completion):
        raise TypeError(f"fit must be the Completion that a solver returns, got {type(fit).__name__}.")
    model = fit.model
    if not isinstance(model, HasFactors) or fit.observed.is_complex:
        raise TypeError(f"fit.model must have real factors left and right, got {type(model).__name__}.")
    labels = fit.observed.labels
    user_count, item_count = model.shape
    n = check_integer("n", n, 1, item_count)
    if users is None:
        rows = np.arange(user_count)
    elif labels is not None:
        rows = labels.get_axis_indices(0, users, strangers=isinstance(model, SupportsUnknownIds))
    else:
        (rows,) = check_indices([users], (user_count,))
    left = model.left
    if isinstance(model, SupportsUnknownIds) and (rows == user_count).any():
        left = model.cold_start_model.left
    columns = find_top_columns(left, model.right, fit.observed, rows.ravel().astype(int), n)
    columns = columns.reshape(*rows.shape, n)
    if labels is None:
        return columns
    item_ids = labels.cols.to_numpy()
    if (columns < 0).any():
        item_ids = np.append(item_ids.astype(object), np.array([None]))  # The index -1 selects this None.
    return item_ids[columns]

"""The models of the recommenders. Rows are users, and columns are items."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import sqrt
from typing import Self

import numpy as np

from kernels.data.connectivity import Components
from kernels.data.observed import Observed
from kernels.linalg.sparse_products import sample_product_at
from kernels.matrix.fold_in import compute_posterior_rows
from kernels.matrix.model import LowRank
from kernels.runtime.array_types import Array

# The range of ``alpha * strength``, within which float32 arithmetic remains usable. Smaller values are raised
# to the minimum, and larger ones are an error. Empirical.
_MIN_CONFIDENCE_WEIGHT = 1e-6
_MAX_CONFIDENCE_WEIGHT = 1e9


class _Recommender:
    """The product ``left @ right.T``, in which the index after the last represents an unknown id."""

    left: Array
    right: Array

    @property
    def shape(self) -> tuple[int, ...]:
        """The numbers of users and of items."""
        return len(self.left), len(self.right)

    @cached_property
    def cold_start_model(self) -> LowRank:
        """The factors, each with its mean row appended to represent an unknown id."""
        left = np.vstack([self.left, self.left.mean(axis=0)])
        right = np.vstack([self.right, self.right.mean(axis=0)])
        return LowRank(left, right)

    def predict(self, *indices: Array) -> Array:
        """Return the entries at flat user and item `indices`. The index after the last is an unknown id."""
        return self.cold_start_model.predict(*indices)

    def to_dense(self) -> Array:
        """Return the entries of all users and items."""
        return LowRank(self.left, self.right).to_dense()


@dataclass(frozen=True, eq=False)
class Ratings(_Recommender):
    """The ratings ``left @ right.T``, clipped to ``bounds``: the model of `biased_als`.

    Parameters
    ----------
    left : numpy.ndarray of shape (m, rank + 2)
        User factor. Its last two columns are the user's bias plus the mean rating, and 1.
    right : numpy.ndarray of shape (n, rank + 2)
        Item factor. Its last two columns are 1, and the item's bias.
    bounds : numpy.ndarray of shape (2,)
        The minimum and maximum rating.
    prior_mean : numpy.ndarray of shape (rank + 2,)
        Mean of a new user's row of `left`.
    prior_covariance_root : numpy.ndarray of shape (k, rank + 2)
        A new user's row is `prior_mean` plus a standard normal row vector times this matrix.
    noise_std : float
        Standard deviation of the noise in a rating.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> model = rankfill.biased_als([[5, 4, 1], [4, np.nan, 1], [2, 1, np.nan]], rank=1, ridge=1).model
    >>> model.left.shape, model.bounds
    ((3, 3), array([1., 5.]))
    """

    left: Array
    right: Array
    bounds: Array
    prior_mean: Array
    prior_covariance_root: Array
    noise_std: float

    def predict(self, *indices: Array) -> Array:
        """Return the ratings at flat user and item `indices`. The index after the last is an unknown id."""
        return super().predict(*indices).clip(*self.bounds)

    def to_dense(self) -> Array:
        """Return the ratings of all users and items."""
        dense = super().to_dense()
        return dense.clip(self.bounds[0], self.bounds[1], out=dense)

    def apply_scale(self, factor: float) -> Self:
        """Return the model of the ratings multiplied by the positive `factor`."""
        user_scales, item_scales = _compute_column_scales(self.left.shape[1], factor)
        return replace(
            self,
            left=self.left * user_scales,
            right=self.right * item_scales,
            bounds=self.bounds * factor,
            prior_mean=self.prior_mean * user_scales,
            prior_covariance_root=self.prior_covariance_root * user_scales,
            noise_std=self.noise_std * factor,
        )

    def compute_magnitude(self) -> float:
        """Return the largest absolute value that a rating can have."""
        return float(np.abs(self.bounds).max())

    def fill_undetermined(self, components: list[Components]) -> Self:
        """Return the model unchanged, since the priors already give undetermined entries mean values."""
        return self

    def fold_in(self, rows: Observed, noise: float) -> Self:
        """Estimate new users by their posterior means.

        Parameters
        ----------
        rows : Observed
            The ratings of the new users, in the units of the model.
        noise : float
            Ignored, since the model has ``noise_std``.

        Returns
        -------
        Ratings
            The model of `rows`, with the same ``right``.
        """
        left = compute_posterior_rows(
            rows, self.right, self.prior_mean, self.prior_covariance_root, self.noise_std
        )
        return replace(self, left=left)


@dataclass(frozen=True, eq=False)
class SampledRatings(Ratings):
    """A posterior mean of the ratings, and a few posterior draws: the model of `bayesian_ratings`.

    Parameters
    ----------
    left, right, bounds, prior_mean, prior_covariance_root, noise_std
        The posterior mean; see `Ratings`.
    left_draws : numpy.ndarray of shape (draws, m, rank + 2)
        Draws of the user factor, with the column layout of `Ratings`.
    right_draws : numpy.ndarray of shape (draws, n, rank + 2)
        The corresponding draws of the item factor.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> ratings = np.random.default_rng(0).integers(1, 6, size=(12, 10))
    >>> rankfill.bayesian_ratings(ratings, rank=2, samples=16).model.left_draws.shape
    (8, 12, 4)
    """

    left_draws: Array
    right_draws: Array

    def apply_scale(self, factor: float) -> Self:
        """Return the model of the ratings multiplied by the positive `factor`."""
        user_scales, item_scales = _compute_column_scales(self.left_draws.shape[2], factor)
        return replace(
            super().apply_scale(factor),
            left_draws=self.left_draws * user_scales,
            right_draws=self.right_draws * item_scales,
        )

    def std(self, *indices: Array) -> Array:
        """Return the standard deviation of a new rating.

        Parameters
        ----------
        *indices : numpy.ndarray
            Flat arrays of user and item indices. The index after the last is an unknown id.

        Returns
        -------
        numpy.ndarray
            The root of the noise variance plus the variance of the draws about the posterior mean.
        """
        users, items = indices
        user_count, item_count = self.shape
        draw_count = len(self.left_draws)
        mean = self.predict(users, items)
        magnitude = self.compute_magnitude()
        scale = (
            magnitude if magnitude != 0 else 1.0
        )  # Scaling prevents overflow and underflow of the squares.
        variance = np.full(mean.size, (self.noise_std / scale) ** 2)
        for k, (left, right) in enumerate(zip(self.left_draws, self.right_draws, strict=True)):
            # In each draw, a different known user or item represents an unknown id.
            draw_users = np.where(users == user_count, k * user_count // draw_count, users)
            draw_items = np.where(items == item_count, k * item_count // draw_count, items)
            ratings = sample_product_at(draw_users, draw_items, left, right).clip(*self.bounds)
            variance += ((ratings - mean) / scale) ** 2 / draw_count
        return scale * np.sqrt(variance)

    def fold_in(self, rows: Observed, noise: float) -> Ratings:  # type: ignore[override]
        """Estimate new users by their posterior means.

        Parameters
        ----------
        rows : Observed
            The ratings of the new users, in the units of the model.
        noise : float
            Ignored, since the model has ``noise_std``.

        Returns
        -------
        Ratings
            The model of `rows`. New users have no draws, so it has no ``std``.
        """
        mean_model = Ratings(
            self.left, self.right, self.bounds, self.prior_mean, self.prior_covariance_root, self.noise_std
        )
        return mean_model.fold_in(rows, noise)


@dataclass(frozen=True, eq=False)
class Preferences(_Recommender):
    """The dimensionless scores ``left @ right.T``: the model of `implicit_als`.

    A score is near 1 for an item that the user interacts with, and near 0 for other items.

    Parameters
    ----------
    left : numpy.ndarray of shape (m, rank)
        User factor.
    right : numpy.ndarray of shape (n, rank)
        Item factor.
    alpha : float
        Confidence per unit of interaction strength, as in `implicit_als`.
    ridge : float
        Ridge penalty, as in `implicit_als`.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> rankfill.Preferences(np.array([[1.0], [0.5]]), np.array([[1.0], [0.0]]), alpha=1, ridge=1).to_dense()
    array([[1. , 0. ],
           [0.5, 0. ]])
    """

    left: Array
    right: Array
    alpha: float
    ridge: float

    def apply_scale(self, factor: float) -> Self:
        """Return the same scores in float64, since they do not depend on the scale of the data."""
        return replace(
            self, left=self.left.astype(float, copy=False), right=self.right.astype(float, copy=False)
        )

    def compute_magnitude(self) -> float:
        """Return the largest root mean square of a row or column."""
        return LowRank(self.left, self.right).compute_magnitude()

    def fold_in(self, rows: Observed, noise: float) -> Self:
        """Estimate new users by minimizing the objective of `implicit_als` with the item factor fixed.

        Parameters
        ----------
        rows : Observed
            The interaction strengths of the new users.
        noise : float
            Ignored.

        Returns
        -------
        Preferences
            The model of `rows`, with the same ``right``.
        """
        weights, targets = compute_confidence_terms(rows, self.alpha)
        # The ridge penalty and the unit weight of all entries act as a Gaussian prior with zero mean.
        prior_precision = self.right.T @ self.right + self.ridge * np.eye(self.right.shape[1])
        prior_covariance_root = np.linalg.inv(np.linalg.cholesky(prior_precision))
        prior_mean = np.zeros(len(prior_precision))
        target_rows = replace(rows, values=targets)
        left = compute_posterior_rows(target_rows, self.right, prior_mean, prior_covariance_root, 1, weights)
        return replace(self, left=left)


def _compute_column_scales(column_count: int, factor: float) -> tuple[Array, Array]:
    """Return the column multipliers of `Ratings.left` and `Ratings.right` that scale ratings by `factor`."""
    roots = np.full(column_count - 2, sqrt(factor))
    return np.r_[roots, factor, 1], np.r_[roots, 1, factor]


def compute_mean_and_range(observed: Observed) -> tuple[float, Array]:
    """Return the mean rating, and an array of the minimum and the maximum."""
    mean = float(observed.values.mean(dtype=float))
    bounds = np.array([observed.values.min(), observed.values.max()], float)
    return mean, bounds


def build_biased_factors(users: Array, items: Array, mean: float) -> tuple[Array, Array]:
    """Return `Ratings.left` and `Ratings.right`, given factors whose last column is the bias."""
    left = np.column_stack([users, np.ones(len(users), users.dtype)])
    left[:, -2] += mean
    right = np.column_stack([items, np.ones(len(items), items.dtype)])
    right[:, -2:] = right[:, [-1, -2]]
    return left, right


def compute_confidence_terms(observed: Observed, alpha: float) -> tuple[Array, Array]:
    """Return each interaction's weight and target, in addition to the weight 1 and target 0 of every entry.

    For a score x and w = alpha * strength, (1 + w) (1 - x)² equals x² + w (1 + 1/w - x)² plus a constant. The
    weight is thus w, raised to `_MIN_CONFIDENCE_WEIGHT`, and the target is 1 + 1/w.
    """
    if observed.values.min(initial=0) < 0:
        entry = int(observed.values.argmin())
        value = observed.get_original_values()[entry]
        raise ValueError(
            f"interaction strengths must be non-negative, got {value} at {observed.describe_entry(entry)}."
        )
    max_weight = alpha * observed.scale * float(observed.values.max(initial=0))
    if max_weight > _MAX_CONFIDENCE_WEIGHT:
        raise ValueError(
            f"alpha times each strength must be at most {_MAX_CONFIDENCE_WEIGHT:g}, got {max_weight:g}. "
            "Decrease alpha, or take logarithms of the strengths."
        )
    weights = np.multiply(observed.values, alpha * observed.scale, dtype=np.float32, casting="unsafe")
    np.maximum(weights, _MIN_CONFIDENCE_WEIGHT, out=weights)
    targets = np.reciprocal(weights)
    targets += 1
    return weights, targets

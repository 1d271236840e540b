"""Remove the training rows from a fitted model, and keep the parameters that fill new rows."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from kernels.data.observed import Observed
from kernels.gaussian.model import Gaussian
from kernels.matrix.fold_in import compute_covariance_root, compute_posterior_rows
from kernels.matrix.model import LowRank
from kernels.recommender.model import Ratings
from kernels.runtime.array_types import Array
from kernels.runtime.blas import limit_blas_threads
from rankfill.auto.ensemble import Blend
from rankfill.auto.result import AutoCompletion


@dataclass(frozen=True, eq=False)
class FactorPrior:
    """A `LowRank` whose left factor is reduced to the `mean` and the `covariance_root` of its rows."""

    right: Array
    mean: Array
    covariance_root: Array

    @classmethod
    def from_low_rank(cls, model: LowRank) -> Self:
        """Return the prior that `LowRank.fold_in` derives from the left factor of `model`."""
        mean = model.left.mean(axis=0)
        with limit_blas_threads():
            covariance_root = compute_covariance_root(np.vstack([model.left - mean, mean]), len(model.left))
        return cls(np.copy(model.right), mean, covariance_root)

    @property
    def shape(self) -> tuple[int, ...]:
        return 0, len(self.right)

    def fold_in(self, rows: Observed, noise: float) -> LowRank:
        """Return the model of new `rows`, whose entries have standard deviation `noise`."""
        left = compute_posterior_rows(rows, self.right, self.mean, self.covariance_root, noise)
        return LowRank(left, self.right)


def drop_training_rows(completion: AutoCompletion) -> AutoCompletion:
    """Return `completion` with no training rows, but with the same `fold_in` and `report`."""
    model = _drop_ensemble_rows(completion.model)
    observed = Observed.from_csr(
        shape=model.shape,
        indptr=np.zeros(1, np.int64),
        trailing_indices=(np.empty(0, np.int32),),
        values=np.empty(0),
    )
    return replace(completion, model=model, observed=observed)


def drop_training_table(model: Any) -> Any:
    """Return a bare model without the copy of the training table that a `Gaussian` holds.

    Other models are returned unchanged, since their arrays are the estimate itself. So is an ensemble with a
    time-series member, whose estimate contains every observed value.
    """
    if isinstance(model, Gaussian):
        return model.drop_training_rows()
    if not isinstance(model, Blend):
        return model
    member_models = [member.model for member in model.members]
    has_gaussian = any(isinstance(member_model, Gaussian) for member_model in member_models)
    is_reducible = all(
        isinstance(member_model, Gaussian | LowRank | Ratings | FactorPrior) for member_model in member_models
    )
    return _drop_ensemble_rows(model) if has_gaussian and is_reducible else model


def _drop_ensemble_rows(model: Blend) -> Blend:
    """Return `model` with only the parameters that fill new rows."""
    members = tuple(
        replace(member, model=_drop_member_rows(member.model), row_order=None) for member in model.members
    )
    return replace(model, members=members, row_groups=np.empty(0, model.row_groups.dtype), leverage_mask=None)


def _drop_member_rows(model: Any) -> Any:
    """Return the parameters of `model.fold_in`. No array is a view, which would retain per-row data."""
    match model:
        case Gaussian():
            return model.drop_training_rows()
        case LowRank():
            return FactorPrior.from_low_rank(model)
        case Ratings():
            left = model.left[:0].copy()
            return Ratings(
                left,
                model.right,
                model.bounds,
                model.prior_mean,
                model.prior_covariance_root,
                model.noise_std,
            )
        case FactorPrior():
            return model
    raise TypeError(f"Cannot drop the training rows of a {type(model).__name__} model.")

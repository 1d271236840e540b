"""The candidates for data with three or more axes."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.random import Generator

from algorithms.gaussian_em import gaussian_em
from algorithms.lrtc_tnn import lrtc_tnn
from algorithms.tt_als import iterate_tt_als, tt_als
from kernels.data.observed import Observed
from kernels.solver.dense_model import Dense
from kernels.solver.driver import iterate
from kernels.solver.exceptions import capture_warnings
from kernels.solver.result import Completion
from kernels.tensor.train_model import TensorTrain
from kernels.tensor.train_rank_search import search_tt_ranks
from rankfill.auto.candidates.base import (
    CandidateFamily,
    CandidateKey,
    KeyedMembers,
    SearchResult,
    compute_member_residuals,
)
from rankfill.auto.candidates.kriging import generate_kriging_members
from rankfill.auto.ensemble import EnsembleMember
from rankfill.auto.validation import ValidationSet
from rankfill.preprocessing.scaling import ColumnScaler

_TNN_KEY = CandidateKey("unfolding", "tnn", "lrtc_tnn")
_WIDE_TNN_KEY = CandidateKey("unfolding", "wide_tnn", "wide lrtc_tnn")
_SQRT_TNN_KEY = CandidateKey("unfolding", "sqrt_tnn", "lrtc_tnn on roots")
_KRIGING_KEY = CandidateKey("unfolding", "kriging", "kriging")
_FIBER_KEY = CandidateKey("unfolding", "fibers", "fibres by gaussian_em")

# All constants in this module are empirical.

# The search for TT ranks ends at this relative validation error.
_TT_SEARCH_TOLERANCE = 1e-6
# From this rank on, the short search continues only while the error falls quickly.
_TT_SHORT_SEARCH_RANK = 8
# A refit uses the exact tolerance if no residual of the searched model reaches this value.
_TT_EXACT_MAX_RESIDUAL = 1e-3
_TT_EXACT_TOLERANCE = 1e-9
_TT_NOISY_TOLERANCE = 1e-3

# The `theta` of each `lrtc_tnn` candidate: the fraction of singular values that have no penalty.
_TNN_THETA = 0.1
_WIDE_TNN_THETA = 0.25
_SQRT_TNN_THETA = 0.2
# Number of sweeps for the rank-1 start of `lrtc_tnn`.
_TNN_START_SWEEPS = 4
# The initial ADMM penalty times the norm of the centered data, and its growth in each iteration.
_TNN_INITIAL_PENALTY = 0.5
_TNN_PENALTY_GROWTH = 1.1
# Lower limit of the standard deviation relative to the root mean square, which is 0 for constant data.
_TNN_MIN_RELATIVE_STD = 1e-6
# `lrtc_tnn` stops when its change and its residual are within these fractions of the standard deviation.
_TNN_CHANGE_TOLERANCE = 4e-3
_TNN_RESIDUAL_TOLERANCE = 0.05

# The exponents of the kriging covariance, tried in order while the validation error falls.
_COVARIANCE_EXPONENTS = 0.4, 0.55, 0.7

# The fiber candidate needs a density above this value, and a shortest axis within these lengths.
_FIBER_MIN_DENSITY = 0.5
_FIBER_MIN_LENGTH = 4
_FIBER_MAX_LENGTH = 64
# The options of `gaussian_em` for the fiber candidate.
_FIBER_NEIGHBOR_COUNT = 40
_FIBER_TOLERANCE = 0.01


class TensorTrainFamily(CandidateFamily[TensorTrain]):
    """`tt_als` with searched ranks. The settings are the best model of the search."""

    supports_new_rows = False
    # From this rank on, the search continues only while the error falls quickly.
    soft_rank_limit: ClassVar[float] = inf

    def search(
        self, training: Observed, validation: ValidationSet, rng: Generator
    ) -> SearchResult[TensorTrain]:
        model = search_tt_ranks(training, validation.entries, rng, _TT_SEARCH_TOLERANCE, self.soft_rank_limit)
        residuals = validation.compute_residuals(_make_tt_member(model))
        return SearchResult(model, {_make_tt_key(model): residuals})

    def refit(
        self,
        training: Observed,
        settings: TensorTrain,
        keys: Collection[CandidateKey],
        rng: Generator,
        *,
        warm_start: bool,
    ) -> KeyedMembers:
        max_residual = np.abs(settings.predict(*training.indices) - training.values).max()
        tol = _TT_EXACT_TOLERANCE if max_residual < _TT_EXACT_MAX_RESIDUAL else _TT_NOISY_TOLERANCE
        # The caller validates the fit, so this omits the validation in `tt_als`.
        fit = iterate(
            partial(iterate_tt_als, ranks=settings.ranks, ridge=None, tol=tol),
            training.replace_values(training.values.copy()),
            start=settings if warm_start else None,
            tol=tol,
            progress=False,
        )
        yield _make_tt_key(settings), _make_tt_member(fit.model)

    def get_scoring_member(self, settings: TensorTrain) -> EnsembleMember:
        return _make_tt_member(settings)


class ShortTensorTrainFamily(TensorTrainFamily):
    """A search that ends early unless the fit is nearly exact, for tensors that have other candidates."""

    soft_rank_limit = _TT_SHORT_SEARCH_RANK


def _make_tt_key(model: TensorTrain) -> CandidateKey:
    return CandidateKey("tensor_train", "als", f"tt_als of rank {model.ranks[1:-1]}")


def _make_tt_member(model: TensorTrain) -> EnsembleMember:
    return EnsembleMember(model, ColumnScaler.make_identity(model.shape[1]))


class TNNVariant(NamedTuple):
    """One `lrtc_tnn` candidate: the transform of the data, and the solver's `theta`."""

    key: CandidateKey
    scaler: ColumnScaler
    theta: float


@dataclass(frozen=True, eq=False)
class UnfoldingSettings:
    """The `lrtc_tnn` variants, the key of the best one, and the exponent of the kriging based on it."""

    variants: tuple[TNNVariant, ...]
    best_key: CandidateKey
    covariance_exponent: float


class UnfoldingFamily(CandidateFamily[UnfoldingSettings]):
    """Two variants of `lrtc_tnn`, kriging based on the better one, and a Gaussian of fibers."""

    supports_new_rows = False

    def search(
        self, training: Observed, validation: ValidationSet, rng: Generator
    ) -> SearchResult[UnfoldingSettings]:
        variants = _list_tnn_variants(training, validation)
        members = {variant.key: _fit_tnn_member(training, variant) for variant in variants}
        residuals = compute_member_residuals(members.items(), validation)
        best_key = min(members, key=lambda key: validation.compute_error(members[key]))

        best_exponent = _COVARIANCE_EXPONENTS[0]
        best_error = inf
        kriging_members = generate_kriging_members(training, members[best_key], _COVARIANCE_EXPONENTS)
        for exponent, member in zip(_COVARIANCE_EXPONENTS, kriging_members, strict=True):
            error = validation.compute_error(member)
            if error >= best_error:
                break
            best_exponent = exponent
            best_error = error
            residuals[_KRIGING_KEY] = validation.compute_residuals(member)

        has_short_axis = _FIBER_MIN_LENGTH <= min(training.shape) <= _FIBER_MAX_LENGTH
        if has_short_axis and training.density > _FIBER_MIN_DENSITY:
            fiber_member = _fit_fiber_member(training, variants[-1].scaler)
            residuals[_FIBER_KEY] = validation.compute_residuals(fiber_member)
        return SearchResult(UnfoldingSettings(variants, best_key, best_exponent), residuals)

    def refit(
        self,
        training: Observed,
        settings: UnfoldingSettings,
        keys: Collection[CandidateKey],
        rng: Generator,
        *,
        warm_start: bool,
    ) -> KeyedMembers:
        if _FIBER_KEY in keys:
            yield _FIBER_KEY, _fit_fiber_member(training, settings.variants[-1].scaler)
        for variant in settings.variants:
            needs_kriging = variant.key == settings.best_key and _KRIGING_KEY in keys
            if variant.key not in keys and not needs_kriging:
                continue
            member = _fit_tnn_member(training, variant)
            yield variant.key, member
            if needs_kriging:
                yield (
                    _KRIGING_KEY,
                    next(generate_kriging_members(training, member, [settings.covariance_exponent])),
                )


def _list_tnn_variants(training: Observed, validation: ValidationSet) -> tuple[TNNVariant, ...]:
    """Return the default variant, and one on square roots or, for data with negative values, a wider one."""
    identity = ColumnScaler.make_identity(training.shape[1])
    default_variant = TNNVariant(_TNN_KEY, identity, _TNN_THETA)
    if min(training.values.min(), validation.entries.values.min()) < 0:
        return default_variant, TNNVariant(_WIDE_TNN_KEY, identity, _WIDE_TNN_THETA)
    sqrt_scaler = replace(identity, sqrt_mask=np.ones(training.shape[1], bool))
    return default_variant, TNNVariant(_SQRT_TNN_KEY, sqrt_scaler, _SQRT_TNN_THETA)


def _fit_tnn_member(training: Observed, variant: TNNVariant) -> EnsembleMember:
    """Run `lrtc_tnn` from a rank-1 fit, with tolerances relative to the standard deviation of the data."""
    transformed = variant.scaler.transform_for_solver(training)
    relative_std = transformed.values.std()
    if transformed.root_mean_square > 0:
        relative_std = relative_std / transformed.root_mean_square
    with capture_warnings():
        start = tt_als(transformed, 1, max_iter=_TNN_START_SWEEPS, progress=False)

    def has_converged(fit: Completion[Any]) -> bool:
        return bool(
            fit.history.change[-1] <= _TNN_CHANGE_TOLERANCE * relative_std
            and fit.history.residual[-1] <= _TNN_RESIDUAL_TOLERANCE * relative_std
        )

    centered_norm = transformed.scale * transformed.norm * max(relative_std, _TNN_MIN_RELATIVE_STD)
    fit = lrtc_tnn(
        transformed,
        theta=variant.theta,
        rho=_TNN_INITIAL_PENALTY / centered_norm,
        growth=_TNN_PENALTY_GROWTH,
        start=start,
        callback=has_converged,
        progress=False,
    )
    return EnsembleMember(fit.model, variant.scaler)


def _fit_fiber_member(training: Observed, scaler: ColumnScaler) -> EnsembleMember:
    """Run local `gaussian_em` on the table whose rows are the fibers along the shortest axis.

    Its errors are weakly correlated with those of the other candidates, which benefits the ensemble.
    """
    axis = int(np.argmin(training.shape))
    fibers = np.moveaxis(scaler.transform(training).to_dense_with_mask(np.nan)[0], axis, -1)
    table = fibers.reshape(-1, fibers.shape[-1])
    fit = gaussian_em(table, neighbours=_FIBER_NEIGHBOR_COUNT, tol=_FIBER_TOLERANCE, progress=False)
    estimate = np.moveaxis(fit.to_dense().reshape(fibers.shape), -1, axis)
    return EnsembleMember(Dense(estimate), scaler)

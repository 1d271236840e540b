"""The Gaussian candidates, for tables with more rows than columns."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from algorithms.gaussian_em import gaussian_em
from kernels.data.observed import Observed
from kernels.gaussian.model import Gaussian
from kernels.runtime.array_types import Array
from rankfill.auto.candidates.base import CandidateFamily, CandidateKey, KeyedMembers, SearchResult
from rankfill.auto.ensemble import EnsembleMember
from rankfill.auto.entry_residuals import select_rows
from rankfill.auto.problem import Problem
from rankfill.auto.validation import ValidationSet
from rankfill.preprocessing.scaling import ColumnScaler

_GLOBAL_KEY = CandidateKey("gaussian", "global", "gaussian_em")
_LOCAL_KEY = CandidateKey("gaussian", "local", "local gaussian_em")
_GLOBAL_SQRT_KEY = CandidateKey("gaussian", "global_sqrt", "gaussian_em on roots")
_LOCAL_SQRT_KEY = CandidateKey("gaussian", "local_sqrt", "local gaussian_em on roots")

# Tolerance of the EM iteration. Empirical.
_EM_TOLERANCE = 0.01
# Number of nearest rows on which a local Gaussian is based. Empirical.
_NEIGHBOR_COUNT = 40
# Column limit of the local candidates, whose cost for each row is cubic in the column count. Empirical.
_MAX_LOCAL_COLUMNS = 200
# The square-root variant transforms the nonnegative columns whose skewness exceeds this value. Empirical.
_SKEWNESS_THRESHOLD = 0.8
# The total default weights of the local and of the global candidates. Empirical.
_LOCAL_DEFAULT_WEIGHT = 0.85
_GLOBAL_DEFAULT_WEIGHT = 0.15
# The search subsamples rows until the sparsest column has this multiple of the column count in entries, and
# at least the minimum. It does not if that would keep more than the given fraction of the rows. Empirical.
_SUBSAMPLE_ASPECT_RATIO = 200
_SUBSAMPLE_MIN_ENTRIES = 5000
_SUBSAMPLE_MAX_FRACTION = 0.5


class GaussianVariant(NamedTuple):
    """A transform of the columns, its two candidates, and the parameters that the search fitted."""

    global_key: CandidateKey
    local_key: CandidateKey
    scaler: ColumnScaler
    parameters: Gaussian | None = None


type GaussianSettings = tuple[GaussianVariant, ...]


@dataclass(frozen=True, eq=False)
class GaussianFamily(CandidateFamily[GaussianSettings]):
    """Global and local `gaussian_em`, with and without a square-root transform of the skewed columns.

    `nonnegative_mask` marks the columns with no negative value, held-out entries included.
    """

    nonnegative_mask: Array

    @classmethod
    def from_problem(cls, problem: Problem) -> Self:
        observed = problem.observed
        negative_counts = np.bincount(observed.cols[observed.values < 0], minlength=observed.shape[1])
        return cls(negative_counts == 0)

    def search(
        self, training: Observed, validation: ValidationSet, rng: Generator
    ) -> SearchResult[GaussianSettings]:
        sample, row_order = _subsample_rows(training, validation.entries, rng)
        fitted_variants = []
        residuals = {}
        for variant in self._list_variants(sample):
            model = _fit_global_model(sample, variant.scaler, None)
            parameters = replace(model, values=np.zeros((0, 0)), known=np.zeros((0, 0), bool))
            fitted_variants.append(variant._replace(parameters=parameters))
            member = EnsembleMember(model, variant.scaler, row_order=row_order)
            residuals[variant.global_key] = validation.compute_residuals(member)
            if variant.global_key == _GLOBAL_KEY and validation.is_exact(residuals[_GLOBAL_KEY]):
                break
            if sample.shape[1] <= _MAX_LOCAL_COLUMNS:
                member = replace(member, model=model.fit_local_model(_NEIGHBOR_COUNT, rng))
                residuals[variant.local_key] = validation.compute_residuals(member)
        return SearchResult(tuple(fitted_variants), residuals)

    def refit(
        self,
        training: Observed,
        settings: GaussianSettings,
        keys: Collection[CandidateKey],
        rng: Generator,
        *,
        warm_start: bool,
    ) -> KeyedMembers:
        for variant in settings:
            if variant.global_key not in keys and variant.local_key not in keys:
                continue
            model = _fit_global_model(training, variant.scaler, variant.parameters if warm_start else None)
            yield variant.global_key, EnsembleMember(model, variant.scaler)
            if variant.local_key in keys:
                local_model = model.fit_local_model(_NEIGHBOR_COUNT, rng)
                yield variant.local_key, EnsembleMember(local_model, variant.scaler)

    def get_scoring_member(self, settings: GaussianSettings) -> EnsembleMember:
        return EnsembleMember(settings[0].parameters, settings[0].scaler)

    def get_default_weights(self, keys: Collection[CandidateKey]) -> dict[CandidateKey, float]:
        local_keys = [key for key in (_LOCAL_KEY, _LOCAL_SQRT_KEY) if key in keys]
        global_keys = [key for key in (_GLOBAL_KEY, _GLOBAL_SQRT_KEY) if key in keys]
        if not local_keys:
            return {}
        local_weights = {key: _LOCAL_DEFAULT_WEIGHT / len(local_keys) for key in local_keys}
        global_weights = {key: _GLOBAL_DEFAULT_WEIGHT / len(global_keys) for key in global_keys}
        return local_weights | global_weights

    def _list_variants(self, training: Observed) -> list[GaussianVariant]:
        """Return the untransformed variant, and the square-root variant if a column qualifies for it."""
        identity = ColumnScaler.make_identity(training.shape[1])
        variants = [GaussianVariant(_GLOBAL_KEY, _LOCAL_KEY, identity)]
        sqrt_mask = _find_skewed_columns(training) & self.nonnegative_mask
        if sqrt_mask.any():
            sqrt_scaler = replace(identity, sqrt_mask=sqrt_mask)
            variants.append(GaussianVariant(_GLOBAL_SQRT_KEY, _LOCAL_SQRT_KEY, sqrt_scaler))
        return variants


def _find_skewed_columns(observed: Observed) -> Array:
    """Return a mask of the columns whose skewness exceeds `_SKEWNESS_THRESHOLD`."""
    means, stds, counts = observed.column_moments
    z_scores = (observed.values - means[observed.cols]) / np.where(stds > 0, stds, 1)[observed.cols]
    cube_sums = np.bincount(observed.cols, z_scores * z_scores * z_scores, stds.size)
    return cube_sums > _SKEWNESS_THRESHOLD * counts


def _fit_global_model(training: Observed, scaler: ColumnScaler, parameters: Gaussian | None) -> Gaussian:
    """Run `gaussian_em` in the units of `scaler`, starting from `parameters` if they are given."""
    transformed = scaler.transform_for_solver(training)
    start = None
    if parameters is not None:
        # The solver checks the shape of its start, which a broadcast array provides without memory.
        start = replace(parameters, values=np.broadcast_to(0.0, transformed.shape))
    return gaussian_em(transformed, start=start, tol=_EM_TOLERANCE, progress=False).model


def _subsample_rows(training: Observed, held_out: Observed, rng: Generator) -> tuple[Observed, Array | None]:
    """Reduce a long table to the rows with `held_out` entries and a random sample of the others.

    Also return the index in the sample of each retained row, or None if the table is unchanged.
    """
    row_count, column_count = training.shape
    target_count = max(_SUBSAMPLE_ASPECT_RATIO * column_count, _SUBSAMPLE_MIN_ENTRIES)
    fraction = target_count / max(training.column_counts.min(), 1)
    if fraction > _SUBSAMPLE_MAX_FRACTION:
        return training, None
    row_mask = (np.diff(held_out.indptr) > 0) | (rng.random(row_count) < fraction)
    sample, _ = select_rows(training, row_mask)
    return sample, row_mask.cumsum() - 1

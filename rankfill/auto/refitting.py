"""Refit the selected candidates to all entries, and assemble the ensemble."""

from dataclasses import replace

import numpy as np
from numpy.random import default_rng

from kernels.data.observed import Observed
from kernels.runtime.array_types import Array
from kernels.runtime.blas import limit_blas_threads
from kernels.solver.exceptions import ConvergenceWarning, capture_warnings
from rankfill.auto.candidates.base import CandidateKey
from rankfill.auto.ensemble import Blend, EnsembleMember
from rankfill.auto.outlier_scores import Selection
from rankfill.auto.predictor_range import PredictorRange
from rankfill.auto.problem import Problem
from rankfill.auto.report import Report
from rankfill.auto.search import SearchedFamily
from rankfill.jobs import Mapper


def refit_ensemble(
    selection: Selection, report: Report, seed: int, mapper: Mapper
) -> tuple[Blend, list[ConvergenceWarning]]:
    """Return the ensemble of the candidates in `selection`, and the convergence warnings of their refits.

    The members are in normalized units, and the ensemble predicts in the user's units and row order.
    """
    problem = selection.problem
    weights = selection.weights
    tasks = []
    for searched in selection.results.families:
        selected_keys = tuple(key for key in searched.keys if key in weights.keys)
        if selected_keys:
            tasks.append((searched._replace(keys=selected_keys), problem.observed, seed))
    members: dict[CandidateKey, EnsembleMember] = {}
    convergence_warnings: list[ConvergenceWarning] = []
    for family_members, family_warnings in mapper(_refit_family, tasks):
        members |= family_members
        convergence_warnings += family_warnings

    ensemble = Blend(
        members=tuple(replace(members[key], row_order=problem.row_order) for key in weights.keys),
        weights=weights.table,
        row_groups=problem.row_groups,
        bounds=_compute_output_bounds(problem),
        column_errors=report.column_errors / problem.scale,
        periods=problem.periods,
        scale=problem.scale,
    )
    if problem.supports_new_rows:
        predictor_range = PredictorRange.from_observed(problem.observed, problem.column_scales)
        leverage_mask = predictor_range.find_leverage_rows(problem.observed)
        ensemble = replace(
            ensemble,
            predictor_range=predictor_range,
            leverage_mask=leverage_mask if problem.row_order is None else leverage_mask[problem.row_order],
            noise=selection.noise,
        )
    return ensemble, convergence_warnings


def _refit_family(
    searched: SearchedFamily, observed: Observed, seed: int
) -> tuple[dict[CandidateKey, EnsembleMember], list[ConvergenceWarning]]:
    """Refit the candidates of `searched`, possibly in a worker process, and collect their warnings."""
    family, settings, keys = searched
    with limit_blas_threads(), capture_warnings() as captured:
        keyed_members = family.refit(observed, settings, keys, default_rng(seed), warm_start=True)
        members = {key: member for key, member in keyed_members if key in keys}
    return members, [warning for warning in captured if isinstance(warning, ConvergenceWarning)]


def _compute_output_bounds(problem: Problem) -> Array:
    """Return the bounds of `problem`, with those of each angle limited to its circle."""
    circles = [problem.angle_origins, problem.angle_origins + problem.periods]
    angle_bounds = np.clip(circles, problem.bounds[0], problem.bounds[1])
    return np.where(problem.periods > 0, angle_bounds, problem.bounds)

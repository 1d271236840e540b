"""The stages of `complete` that follow `prepare_problem`."""

from typing import NamedTuple

import numpy as np

from kernels.runtime.array_types import Array
from kernels.solver.exceptions import ConvergenceWarning
from rankfill.auto.ensemble import Blend
from rankfill.auto.outlier_scores import Selection
from rankfill.auto.outlier_search import exclude_outliers
from rankfill.auto.problem import Problem
from rankfill.auto.refitting import refit_ensemble
from rankfill.auto.report import Report, build_report
from rankfill.auto.search import evaluate_candidates
from rankfill.auto.weighting import fit_ensemble_weights
from rankfill.jobs import Mapper
from rankfill.preprocessing.outliers import get_entry_indices


class PipelineResult(NamedTuple):
    """The fitted ensemble and its report, both in the user's units, and the warnings of the final refits.

    `outliers` has the indices, with shape (k, ndim), of the entries that their residuals excluded.
    """

    model: Blend
    report: Report
    convergence_warnings: list[ConvergenceWarning]
    outliers: Array


def run_pipeline(problem: Problem, seed: int, mapper: Mapper) -> PipelineResult:
    """Select, weight and refit the candidates for `problem`. `mapper` runs the fits of the families."""
    results = evaluate_candidates(problem, seed, mapper)
    weights = fit_ensemble_weights(problem, results)
    initial = Selection(problem, results, weights, outlier_mask=np.zeros(problem.observed.size, bool))
    selection = exclude_outliers(initial, seed, mapper)
    report = build_report(selection.problem, selection.results, selection.weights)
    model, convergence_warnings = refit_ensemble(selection, report, seed, mapper)

    outliers = get_entry_indices(problem.observed, np.flatnonzero(selection.outlier_mask))
    if problem.row_order is not None:
        outliers[:, 0] = problem.row_order.argsort()[outliers[:, 0]]
    return PipelineResult(model, report, convergence_warnings, outliers)

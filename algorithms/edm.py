"""Euclidean distance matrix completion: trilateration, then Levenberg-Marquardt on the stress."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from math import inf, log
from typing import Any, NamedTuple, Unpack
from warnings import warn

import numpy as np
from numpy.linalg import norm
from numpy.random import Generator

from kernels.data.compressed_rows import CSRMatrix
from kernels.data.conversion import ObservedLike
from kernels.data.observed import Observed
from kernels.data.symmetric import describe_variables, observe_symmetric
from kernels.data.validation import check_integer
from kernels.distance.folds import FoldDetector, PathGraph, compute_pattern_cost
from kernels.distance.graph import DistanceGraph, RangeViolations
from kernels.distance.model import Points
from kernels.distance.stress import minimize_stress
from kernels.distance.trilateration import place_points_incrementally, reflect_misplaced_points
from kernels.runtime.array_types import Array
from kernels.runtime.tolerances import FLOAT64_MIN_DENOMINATOR
from kernels.solver.driver import SolverOptions, iterate
from kernels.solver.exceptions import ConvergenceWarning, UndeterminedWarning
from kernels.solver.result import Completion
from kernels.solver.steps import Step

_EDM_MAX_DIM = 16

# The remaining constants are empirical. Lengths are relative to the RMS observed distance.
_EDM_DEFAULT_TOL = 1e-10
_EDM_EXACT_RESIDUAL = 1e-10  # A relative residual that no other start could improve.
_EDM_WARNING_RESIDUAL_RATIO = 300  # A point's squared residual over the median that causes a warning.
_EDM_FOLD_WARNING_MIN_RESIDUAL = 0.02  # A smaller relative residual cannot conceal a fold.

# The refinement and comparison of starts.
_EDM_MAX_ROUNDS = 6  # Rounds of stress minimization and point reflection for each start.
_EDM_MAX_STEPS_PER_ROUND = 30
_EDM_STALL_RATIO = 0.01  # A round ends when the update is below this fraction of the residual.
_EDM_REFLECTION_RATIO = 0.9  # A point is reflected if that reduces its residual by this factor.
_EDM_DISK_GRAPH_BONUS = 0.15  # The maximum relative score reduction for a layout without range violations.

# Incremental placement.
_EDM_PLACEMENT_TOLERANCES = (1e-8, 1e-6, 1e-4, 3e-3, inf)  # Tried in order. With inf there is no search.
_EDM_AMBIGUITY_MAX_TOLERANCE = 1e-5  # Below this tolerance, the opposite reflections are also tried.
_EDM_AMBIGUITY_MIN_DISTANCE = 1e-3  # A point that then moves this far is loose.

# Unfolding: starts that are fitted to the shortest paths between nearby points.
_EDM_UNFOLDING_DEGREE_FACTORS = (1, 2, 1, 2)  # The relative degree of the path graph in each attempt.
_EDM_UNFOLDING_ROUNDS = 2  # Rounds of point reflection and stress minimization on the path graph.
_EDM_UNFOLDING_STEPS_PER_ROUND = 4
_EDM_UNFOLDING_MAX_RESIDUAL_RATIO = 1.25  # The pattern never justifies a larger increase of the residual.

# Restarts from a layout in which some points have high residuals.
_EDM_MAX_RESTARTS = 5
_EDM_RESTART_RESIDUAL_RATIO = 20  # A point's squared residual over the median that causes a restart.
_EDM_RESTART_NOISE = 0.5  # Standard deviation of the extra coordinates.

# Restarts that relocate the points with range violations.
_EDM_MAX_RELOCATIONS = 3
_EDM_RELOCATION_MAX_LOOSE_COUNT = 5  # An exact fit is changed only if it has at most this many loose points.
_EDM_RELOCATION_MIN_SHORTFALL = 0.1  # Smaller violations are ignored.
_EDM_RELOCATION_BASE_COUNT = 10  # Attempt k relocates up to this many times k**2 points.
_EDM_RELOCATION_NEIGHBOR_COUNT = 30  # Number of nearest points from which each is trilaterated.
_EDM_RELOCATION_RATIO = 2.0  # Its residual may increase by up to this factor.

# Landmark MDS, and the fit in a higher dimension.
_EDM_LANDMARK_COUNT = 60
_EDM_MDS_RANK_TOLERANCE = 1e-9  # Smaller relative eigenvalues are dropped.
_EDM_MDS_NOISE = 0.001  # Standard deviation of the extra coordinates that MDS does not provide.
_EDM_EXTRA_DIM = 2
_EDM_JITTER_RATIO = 0.001  # The noise on the given coordinates, relative to that on the extra ones.
_EDM_EXTRA_DIM_RIDGES = (1e-3, 1e-2, 1e-1, 1)  # The ridge on the extra coordinates in each stage.
_EDM_STEPS_PER_RIDGE = 4


def edm(
    data: ObservedLike,
    dim: int,
    *,
    squared: bool = False,
    anchors: Mapping[Any, Any] | None = None,
    **options: Unpack[SolverOptions],
) -> Completion[Points]:
    r"""Complete a Euclidean distance matrix (EDM) by finding points that have the observed distances.

    Parameters
    ----------
    data : array_like, sparse array, DataFrame or Observed, of shape (n, n)
        The distances. NaN marks a missing entry; see `observe` for the other input formats. Either triangle
        is sufficient, and the diagonal may be missing.
    dim : int
        The dimension of the space, from 1 to 16.
    squared : bool, default False
        If True, the data and the result are squared distances.
    anchors : mapping, optional
        Known coordinates, by row index, or by label if the data is a DataFrame. Ruling out rotations and
        reflections requires ``dim + 1`` anchors that are not in one hyperplane.
    **options
        ``tol`` (default 1e-10), ``max_iter`` (default 2000), ``start``, ``seed``, ``callback`` and
        ``progress``; see `SolverOptions`. The run converges when the update of the observed entries,
        relative to the data, is below ``tol``, or its square is below ``tol`` times the squared residual.

    Returns
    -------
    Completion
        Its ``model`` is a `Points`. ``model.points`` has the coordinates, and ``model.loose`` the indices
        of the points that the data does not determine.

    Warns
    -----
    ConvergenceWarning
        If ``max_iter`` is reached before ``tol``, the residual is concentrated at a few points, or the layout
        remains folded.
    UndeterminedWarning
        If ``model.loose`` is not empty.

    Notes
    -----
    It minimizes the stress :math:`\sum_{(i,j) \in \Omega} (\|p_i - p_j\| - d_{ij})^2` from several starts.
    The first places the points one at a time, and searches over reflections where necessary. Unless that
    fits exactly, another is computed from shortest paths, with extra dimensions that are gradually penalized
    away. The same technique corrects partly reflected layouts.

    Under noise, a folded layout can have as low a stress as the true one. If mainly short distances are
    observed, it shows as points that are near in the layout but far apart by shortest path. Further starts
    are then fitted to the shortest paths between nearby points, and the result is the local minimum of the
    stress under which the distances and their pattern are jointly most likely.

    ``rankfill export edm`` writes this method as one standalone file.

    Examples
    --------
    >>> import numpy as np
    >>> import rankfill
    >>> positions = np.array([0.0, 1.0, 3.0, 7.0])
    >>> data = np.abs(positions[:, None] - positions)
    >>> data[0, 3] = data[3, 0] = np.nan
    >>> round(float(rankfill.edm(data, dim=1).filled()[0, 3]), 3)
    7.0
    """
    observed = observe_symmetric(data)
    dim = check_integer("dim", dim, 1, _EDM_MAX_DIM)
    _check_distances(observed)
    problem = DistanceGraph(observed, dim, bool(squared), anchors or {})
    fold_detector = FoldDetector(problem)
    method = partial(_iterate_edm, problem, fold_detector)
    result = iterate(method, observed, solver_name="edm", default_tol=_EDM_DEFAULT_TOL, **options)
    if problem.loose.size:
        _, description = describe_variables(observed, problem.loose)
        warn(
            f"The data does not determine {problem.loose.size} of the points: {description}. "
            "Each has one of the positions that fit.",
            UndeterminedWarning,
            stacklevel=2,
        )
    if result.converged:
        scaled_points = result.model.apply_scale(1 / observed.scale).points
        warning = _diagnose_layout(problem, fold_detector, scaled_points, result.history.residual[-1])
        if warning is not None:
            warn(warning, stacklevel=2)
            result = replace(result, converged=False)
    result.model.points[problem.anchors] = problem.raw_anchor_coordinates
    return result


def _diagnose_layout(
    problem: DistanceGraph, fold_detector: FoldDetector, points: Array, residual: float
) -> ConvergenceWarning | None:
    """Return a warning if `points`, with the relative `residual`, has evidence of a wrong local minimum."""
    outliers = problem.find_high_residual_points(points, _EDM_WARNING_RESIDUAL_RATIO)
    if outliers.size:
        _, description = describe_variables(problem.observed, outliers)
        reason = f"the residual is concentrated at {outliers.size} points"
        explanation = "A distance there is wrong, or the fit is in a local minimum."
        return ConvergenceWarning(f"{reason}: {description}. {explanation}", reason)
    if residual < _EDM_FOLD_WARNING_MIN_RESIDUAL:
        return None
    folded_points = fold_detector.find_folded_points(points)
    if folded_points.size == 0:
        return None
    _, description = describe_variables(problem.observed, folded_points)
    reason = f"the layout appears folded at {folded_points.size} points"
    explanation = "They are near points that are far from them by shortest path. Add distances or anchors."
    return ConvergenceWarning(f"{reason}: {description}. {explanation}", reason)


def _check_distances(observed: Observed) -> None:
    """Raise ValueError if an entry is negative, or a diagonal entry is not zero."""
    rows, cols = observed.indices
    is_invalid = (observed.values < 0) | ((rows == cols) & (observed.values != 0))
    if is_invalid.any():
        entry = int(is_invalid.argmax())
        raise ValueError(
            "Distances must be non-negative, and 0 on the diagonal, "
            f"got {observed.get_original_values()[entry]} at {observed.describe_entry(entry)}."
        )


class _StartResult(NamedTuple):
    """The layout that a start has led to. A lower `score` is better."""

    points: Array
    residual: float
    range_violations: RangeViolations | None
    score: float


class _MultistartSearch:
    """Refines a sequence of starts, each of which is chosen from the best result so far."""

    best: _StartResult

    def __init__(self, problem: DistanceGraph, fold_detector: FoldDetector, rng: Generator) -> None:
        self._problem = problem
        self._fold_detector = fold_detector
        self._rng = rng
        self._has_result = False
        self._scores_by_likelihood = False

    def iterate_starts(self) -> Iterator[Step[Points]]:
        """Yield the refinement steps of every start, and update `best`."""
        problem = self._problem
        for initial_points in self._generate_initial_points():
            points = problem.align_to_anchors(initial_points)
            for _ in range(_EDM_MAX_ROUNDS):
                for step in islice(problem.iterate_refinement(points), _EDM_MAX_STEPS_PER_ROUND):
                    yield replace(step, can_stop=False)
                    if step.change <= _EDM_STALL_RATIO * step.residual or step.residual < _EDM_EXACT_RESIDUAL:
                        break
                self._record_result(step)
                if step.residual < _EDM_EXACT_RESIDUAL:
                    break
                points = step.model.points - problem.anchor_centroid
                moved_count = reflect_misplaced_points(
                    problem.graph, points, problem.is_free, _EDM_REFLECTION_RATIO
                )
                if moved_count == 0:
                    break

    def _record_result(self, step: Step[Points]) -> None:
        """Update `best`. Between similar residuals, the layout that is closest to a disk graph is better."""
        violations = self._problem.find_range_violations(step.model.points)
        score = max(step.residual, _EDM_EXACT_RESIDUAL)
        if self._scores_by_likelihood:
            if step.residual > _EDM_UNFOLDING_MAX_RESIDUAL_RATIO * self.best.residual:
                return
            score = _compute_layout_cost(self._problem, step.model.points, step.residual)
        elif violations is not None:
            relative_violation = float(norm(violations.shortfalls)) / self._problem.distance_norm
            consistency = score / (score + relative_violation)
            score *= 1 - _EDM_DISK_GRAPH_BONUS * consistency
        if not self._has_result or score < self.best.score:
            self.best = _StartResult(step.model.points, step.residual, violations, score)
            self._has_result = True

    def _generate_initial_points(self) -> Iterator[Array]:
        """Yield starts until `best`, which the consumer updates, shows no sign of a local minimum."""
        problem = self._problem
        rng = self._rng
        none_placed = np.zeros_like(problem.is_free)
        max_degree_vertex = int(np.diff(problem.graph.indptr).argmax())
        yield _initialize_incrementally(problem, none_placed, max_degree_vertex)
        if problem.has_spanning_anchors and self.best.residual > _EDM_EXACT_RESIDUAL:
            yield _initialize_incrementally(problem, ~problem.is_free, max_degree_vertex)
        if self.best.residual > _EDM_EXACT_RESIDUAL:
            yield _refine_in_higher_dimension(
                problem, _compute_landmark_mds(problem, rng), rng, _EDM_MDS_NOISE
            )
        yield from self._generate_unfolded_points()
        for _ in range(_EDM_MAX_RESTARTS):
            outliers = problem.find_high_residual_points(self.best.points, _EDM_RESTART_RESIDUAL_RATIO)
            if outliers.size == 0:
                break
            yield _initialize_incrementally(problem, none_placed, int(rng.choice(outliers)))
            yield _refine_in_higher_dimension(problem, self.best.points, rng, _EDM_RESTART_NOISE)
        yield from self._generate_relocations()

    def _generate_unfolded_points(self) -> Iterator[Array]:
        """Yield starts that are fitted to shortest paths, if `best` may be folded.

        Incremental placement keeps one orientation along a strip, and landmark MDS closes a ring.
        """
        problem = self._problem
        detector = self._fold_detector
        if self.best.residual < _EDM_EXACT_RESIDUAL or not detector.is_fold_possible(self.best.points):
            return
        self._scores_by_likelihood = True
        self.best = self.best._replace(
            score=_compute_layout_cost(problem, self.best.points, self.best.residual)
        )
        for degree_factor in _EDM_UNFOLDING_DEGREE_FACTORS:
            paths = detector.get_path_graph(degree_factor)
            yield _fit_path_lengths(paths, _place_by_path_lengths(problem, paths, self._rng))
            if not detector.is_fold_possible(self.best.points):
                return
            yield _fit_path_lengths(paths, _compute_landmark_mds(problem, self._rng)[:, : problem.dim])
            if detector.find_folded_points(self.best.points).size == 0:
                return

    def _generate_relocations(self) -> Iterator[Array]:
        """Yield starts in which the points of `best` with range violations are relocated."""
        problem = self._problem
        for attempt_number in range(1, _EDM_MAX_RELOCATIONS + 1):
            violations = self.best.range_violations
            if violations is None:
                return
            violating_points = np.r_[violations.rows, violations.cols]
            if self.best.residual < _EDM_EXACT_RESIDUAL:  # Only loose points can fit as well elsewhere.
                if attempt_number > 1 or problem.loose.size > _EDM_RELOCATION_MAX_LOOSE_COUNT:
                    return
                violating_points = violating_points[np.isin(violating_points, problem.loose)]
            min_shortfall = _EDM_RELOCATION_MIN_SHORTFALL * problem.rms_distance
            if violating_points.size == 0 or violations.shortfalls.max() <= min_shortfall:
                return
            max_count = _EDM_RELOCATION_BASE_COUNT * attempt_number**2
            yield _relocate_violating_points(problem, self.best.points, violating_points, max_count)


def _iterate_edm(
    problem: DistanceGraph,
    fold_detector: FoldDetector,
    observed: Observed,
    start: Points | None,
    rng: Generator,
) -> Iterator[Step[Points]]:
    """Yield the search over starts, unless `start` is given, and then the final refinement."""
    if start is None:
        search = _MultistartSearch(problem, fold_detector, rng)
        yield from search.iterate_starts()
        points = search.best.points
    elif start.points.shape[1] == problem.dim:
        points = start.points
    else:
        raise ValueError(f"start has {start.points.shape[1]} dimensions, but dim is {problem.dim}.")
    yield from problem.iterate_refinement(problem.align_to_anchors(points))


def _initialize_incrementally(problem: DistanceGraph, is_placed: Array, seed_vertex: int) -> Array:
    """Return points placed by trilateration, at the smallest tolerance for which the search succeeds.

    Points that move when the search prefers the opposite reflections are stored in ``problem.loose``. The
    generic rigidity test misses them if their neighbors lie exactly in a hyperplane.
    """
    scale = problem.rms_distance
    points = np.zeros((is_placed.size, problem.dim))
    points[problem.anchors] = problem.anchor_coordinates
    reflected_points = points.copy()

    def place_points(out: Array, tolerance: float, prefer_reflection: bool) -> bool:
        return place_points_incrementally(
            problem.graph, out, is_placed.copy(), scale, tolerance, seed_vertex, prefer_reflection
        )

    for tolerance in np.array(_EDM_PLACEMENT_TOLERANCES) * scale:
        if place_points(points, tolerance, prefer_reflection=False):
            break
    is_accurate = tolerance < _EDM_AMBIGUITY_MAX_TOLERANCE * scale
    if is_accurate and place_points(reflected_points, tolerance, prefer_reflection=True):
        has_moved = norm(points - reflected_points, axis=1) > _EDM_AMBIGUITY_MIN_DISTANCE * scale
        if not has_moved[problem.anchors].any() and problem.loose.size == 0:
            problem.loose = np.flatnonzero(has_moved)
    return points


def _compute_layout_cost(problem: DistanceGraph, points: Array, residual: float) -> float:
    """Return the negative log-likelihood of the distances and of their pattern, up to a constant.

    The noise is Gaussian, with the variance that is estimated from the relative `residual`.
    """
    distance_cost = problem.edges.lengths.size * log(max(residual, _EDM_EXACT_RESIDUAL))
    return distance_cost + compute_pattern_cost(points, problem.edges)


def _place_by_path_lengths(problem: DistanceGraph, paths: PathGraph, rng: Generator) -> Array:
    """Return points placed by trilateration on `paths`, from a random seed point."""
    point_count = problem.is_free.size
    points = np.zeros((point_count, problem.dim))
    is_placed = np.zeros(point_count, bool)
    seed_vertex = int(rng.integers(point_count))
    place_points_incrementally(paths.graph, points, is_placed, problem.rms_distance, inf, seed_vertex, False)
    return points


def _fit_path_lengths(paths: PathGraph, initial_points: Array) -> Array:
    """Reduce the stress on `paths`, whose edges are long enough to span a fold and so to penalize it."""
    points = initial_points.copy()
    all_free = np.ones(len(points), bool)
    for _ in range(_EDM_UNFOLDING_ROUNDS):
        reflect_misplaced_points(paths.graph, points, all_free, _EDM_REFLECTION_RATIO)
        iterates = minimize_stress(points, paths.edges, all_free)
        *_, last_iterate = islice(iterates, _EDM_UNFOLDING_STEPS_PER_ROUND)
        points = last_iterate.points
    return points


def _relocate_violating_points(
    problem: DistanceGraph, points: Array, violating_points: Array, max_count: int
) -> Array:
    """Trilaterate up to `max_count` of the most frequent `violating_points` again, from shortest paths.

    A sensor on the boundary with few neighbors fits equally well when reflected inward, but it would then be
    within range of more sensors.
    """
    violation_counts = np.bincount(violating_points, minlength=len(points))
    violation_rates = violation_counts / (np.diff(problem.graph.indptr) + 1)
    candidate_count = min(max_count, np.count_nonzero(violation_counts))
    candidates = np.argsort(-violation_rates, kind="stable")[:candidate_count]
    other_points = np.setdiff1d(np.arange(len(points)), candidates)
    points = points.copy()
    for vertex, path_lengths in zip(candidates, problem.compute_shortest_paths(candidates), strict=True):
        neighbors = other_points[np.argsort(path_lengths[other_points])[:_EDM_RELOCATION_NEIGHBOR_COUNT]]
        # A star graph, whose center is local point 0.
        local_indices = np.arange(neighbors.size + 1, dtype=np.int32)
        indptr = np.r_[0, np.full(neighbors.size + 1, neighbors.size)]
        star = CSRMatrix(indptr, local_indices[1:], path_lengths[neighbors], None)
        local_points = points[np.r_[vertex, neighbors]]
        reflect_misplaced_points(star, local_points, local_indices == 0, _EDM_RELOCATION_RATIO)
        points[vertex] = local_points[0]
    return points


def _compute_landmark_mds(problem: DistanceGraph, rng: Generator) -> Array:
    """Return points with extra dimensions, by landmark MDS (de Silva and Tenenbaum, 2004)."""
    point_count = problem.is_free.size
    landmarks = rng.choice(point_count, min(point_count, _EDM_LANDMARK_COUNT), replace=False)
    squared_lengths = problem.compute_shortest_paths(landmarks) ** 2
    squared_lengths -= squared_lengths[:, landmarks].mean(axis=1, keepdims=True)
    landmark_block = squared_lengths[:, landmarks]
    eigenvalues, eigenvectors = np.linalg.eigh(-(landmark_block - landmark_block.mean(axis=0)) / 2)
    width = problem.dim + _EDM_EXTRA_DIM
    eigenvalues = eigenvalues[::-1][:width]
    eigenvectors = eigenvectors[:, ::-1][:, :width]
    eigenvectors = np.where(eigenvalues > _EDM_MDS_RANK_TOLERANCE * eigenvalues[0], eigenvectors, 0.0)
    projection = eigenvectors / np.sqrt(np.abs(eigenvalues) + FLOAT64_MIN_DENOMINATOR)
    return -squared_lengths.T @ projection / 2


def _refine_in_higher_dimension(
    problem: DistanceGraph, initial_points: Array, rng: Generator, noise_scale: float
) -> Array:
    """Minimize the stress with extra dimensions, through which reflected parts can rotate; drop those."""
    point_count, width = initial_points.shape
    points = (
        noise_scale * problem.rms_distance * rng.standard_normal((point_count, problem.dim + _EDM_EXTRA_DIM))
    )
    points[:, :width] = initial_points + _EDM_JITTER_RATIO * points[:, :width]
    all_free = np.ones(point_count, bool)
    for ridge in _EDM_EXTRA_DIM_RIDGES:
        centered = points - points.mean(axis=0)
        principal_axes = np.linalg.eigh(centered.T @ centered).eigenvectors[:, ::-1]
        axis_ridge = np.repeat([0, ridge], [problem.dim, _EDM_EXTRA_DIM])
        iterates = minimize_stress(centered @ principal_axes, problem.edges, all_free, axis_ridge)
        *_, last_iterate = islice(iterates, _EDM_STEPS_PER_RIDGE)
        points = last_iterate.points
    return points[:, : problem.dim].copy()

"""Problem generators and the solver tables that the tests share."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from hypothesis import strategies as st
from numpy.linalg import norm
from scipy.linalg import pascal
from scipy.spatial.distance import cdist
from skimage.data import camera

import rankfill

ROOT = Path(__file__).parents[1]


def make_low_rank_problem(m=40, n=30, rank=2, density=0.6, *, noise=0.0, positive=False, seed=0):
    """Return an m x n matrix, and a noisy copy in which each entry is observed with probability `density`.

    Missing entries are NaN. `noise` is a standard deviation, relative to the root mean square of the matrix.
    """
    rng = np.random.default_rng(seed)
    draw_factor = rng.random if positive else rng.standard_normal
    truth = draw_factor((m, rank)) @ draw_factor((rank, n))
    noisy = truth + noise * np.sqrt(np.mean(truth**2)) * rng.standard_normal((m, n))
    observed_mask = rng.random((m, n)) < density
    return truth, np.where(observed_mask, noisy, np.nan)


def make_image_problem(size=48, density=0.5, seed=0):
    """Return a square grayscale image, and a copy with each pixel observed with probability `density`."""
    truth = camera()[120 : 120 + size, 200 : 200 + size].astype(float)
    observed_mask = np.random.default_rng(seed).random(truth.shape) < density
    return truth, np.where(observed_mask, truth, np.nan)


def compute_missing_entry_error(fit, truth, incomplete):
    """Return the relative error of `fit` on the entries that are NaN in `incomplete`."""
    missing_mask = np.isnan(incomplete)
    return norm((fit.to_dense() - truth)[missing_mask]) / norm(truth[missing_mask])


def compute_psnr(truth, result):
    """Return the peak signal-to-noise ratio in decibels, for 8-bit intensities."""
    return 10 * np.log10(255**2 / np.mean((np.asarray(result, float) - truth) ** 2))


@st.composite
def draw_incomplete_array(draw, max_length=40):
    """Draw a matrix with axis lengths up to `max_length` and at least one observed entry, and a generator."""
    shape = draw(st.tuples(st.integers(1, max_length), st.integers(1, max_length)))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    observed_mask = rng.random(shape) < draw(st.floats(0, 1))
    data = np.where(observed_mask, rng.standard_normal(shape), np.nan)
    data.flat[rng.integers(data.size)] = 1.5
    return data, rng


def make_gram_problem(size=30, rank=2, bandwidth=6, seed=0):
    """Return a positive semidefinite matrix, and a copy with NaN outside a randomly permuted band."""
    rng = np.random.default_rng(seed)
    factor = rng.standard_normal((size, rank))
    permutation = rng.permutation(size)
    truth = factor @ factor.T
    observed_mask = np.abs(permutation - permutation[:, None]) <= bandwidth
    return truth, np.where(observed_mask, truth, np.nan)


def make_distance_problem(size=30, dim=2, radius=0.6, seed=0):
    """Return the distances between random points, and a copy with NaN for those of at least `radius`."""
    points = np.random.default_rng(seed).random((size, dim))
    truth = cdist(points, points)
    return truth, np.where(truth < radius, truth, np.nan)


def make_pascal_problem(size):
    """Return a Pascal matrix of order ``min(size // 6, 6)``, and a copy with a checkerboard of NaN."""
    truth = pascal(min(size // 6, 6)).astype(float)
    missing_mask = np.indices(truth.shape).sum(axis=0) % 2 == 1
    return truth, np.where(missing_mask, np.nan, truth)


@dataclass(frozen=True)
class Solver:
    """A public solver and its properties. Calling it supplies the required rank or penalty."""

    name: str
    required_argument: str = ""
    is_image_solver: bool = False
    is_tensor_solver: bool = False
    is_dense: bool = False
    supports_complex: bool = False
    # The solver has a different type of data or result, and its own tests for the affected behavior.
    has_custom_contract: bool = False

    def get_arguments(self, data, rank=2):
        """Return the positional arguments that follow `data`."""
        if self.required_argument == "penalty":
            penalty = 0.01 * float(np.abs(rankfill.observe(data).get_original_values()).max())
            return (penalty if penalty > 0 else 1.0,)
        if self.required_argument == "rank":
            return (rank,)
        return ()

    def __call__(self, data, rank=2, **options):
        return getattr(rankfill, self.name)(data, *self.get_arguments(data, rank), **options)

    def make_problem(self, large=False):
        """Return the ground truth and incomplete data. A `large` problem runs on several threads."""
        if self.is_image_solver:
            return make_image_problem(96 if large else 32)
        if large:
            return make_low_rank_problem(500, 400, positive=True)
        return make_low_rank_problem(positive=True)


SOLVERS = [
    Solver("svp", "rank"),
    Solver("optspace", "rank"),
    Solver("riemannian_cg", "rank"),
    Solver("als", "rank", supports_complex=True),
    Solver("gradient_descent", "rank"),
    Solver("gauss_newton", "rank", supports_complex=True),
    Solver("variable_projection", "rank", is_dense=True),
    Solver("nonnegative", "rank"),
    Solver("robust_als", "rank"),
    Solver("robust_pca"),
    Solver("biased_als", "rank", has_custom_contract=True),
    Solver("bayesian_ratings", has_custom_contract=True),
    Solver("implicit_als", "rank", has_custom_contract=True),
    Solver("soft_impute", "penalty", supports_complex=True),
    Solver("svt"),
    Solver("ialm"),
    Solver("men"),
    Solver("men_sp"),
    Solver("tnnr", "rank"),
    Solver("auto_rank_riemannian"),
    Solver("gaussian_em", is_dense=True, has_custom_contract=True),
    Solver("nonlocal_gaussian", is_image_solver=True, is_dense=True),
    Solver("nonlocal_riemannian", is_image_solver=True, is_dense=True),
    Solver("tt_core_nuclear", "rank", is_tensor_solver=True),
    Solver("tt_als", "rank", is_tensor_solver=True),
    Solver("tt_wopt", "rank", is_tensor_solver=True),
    Solver("tt_sgd", "rank", is_tensor_solver=True),
    Solver("cp_wopt", "rank", is_tensor_solver=True),
    Solver("tucker", "rank", is_tensor_solver=True),
    Solver("fbcp", is_tensor_solver=True),
    Solver("tsvd_nuclear", is_tensor_solver=True, is_dense=True),
    Solver("stdc", is_tensor_solver=True, is_dense=True),
    Solver("halrtc", is_tensor_solver=True, is_dense=True),
    Solver("lrtc_tnn", is_tensor_solver=True, is_dense=True),
]


@dataclass(frozen=True)
class StructuredSolver:
    """A solver that requires structured data, which ``make_data(size)`` generates."""

    name: str
    make_data: Callable
    extra_arguments: tuple = ()

    def get_arguments(self, data):
        return self.extra_arguments

    def __call__(self, data, **options):
        return getattr(rankfill, self.name)(data, *self.extra_arguments, **options)

    def make_problem(self, large=False):
        return self.make_data(200 if large else 30)


STRUCTURED = [
    StructuredSolver("max_det", make_gram_problem),
    StructuredSolver("min_rank_psd", make_gram_problem),
    StructuredSolver(
        "symmetric_low_rank", lambda size: make_gram_problem(size, bandwidth=size // 2), ((2, 0),)
    ),
    StructuredSolver("edm", make_distance_problem, (2,)),
    StructuredSolver("totally_nonnegative", make_pascal_problem),
]

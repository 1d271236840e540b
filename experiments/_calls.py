"""A benchmark call for each public function, command and file format, for interfaces.py.

Each input factory takes `size`, the approximate number of entries including the missing ones.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import pascal
from scipy.sparse import coo_array
from scipy.spatial import KDTree
from skimage import data, io

import rankfill
from _images import drop_random_pixels
from _matrices import make_random_problem
from _tensors import drop_random_entries, make_random_train
from kernels.runtime.array_types import Array
from rankfill.export.bundler import export_algorithm


def make_matrix(size: float, rank: int = 3, noise: float = 0) -> Any:
    """Return a small square array with half of its entries, or a large 2:3 `Observed` with 1/24 of them."""
    rng = np.random.default_rng(0)
    side = round(size**0.5)
    if size < 1e6:
        truth = rng.random((side, rank)) @ rng.random((rank, side))
        return drop_random_entries(rng.normal(truth, noise / 4), 0.5)
    shape = round(side / 1.5**0.5), round(side * 1.5**0.5)
    problem = make_random_problem(shape, rank, round(size / 24))
    values = rng.normal(problem.values, noise * problem.values.std())
    return rankfill.observe(values, at=(problem.rows, problem.cols), shape=shape)


def make_matrix_with_outliers(size: float) -> rankfill.Observed:
    """Return the entries of `make_matrix`, with errors of 10 standard deviations in 5% of them."""
    observed = rankfill.observe(make_matrix(size, noise=0.01))
    values = observed.get_original_values()
    signs = np.random.default_rng(1).choice([-1, 0, 1], values.size, p=[0.025, 0.95, 0.025])
    return observed.replace_values(values + 10 * values.std() * signs)


def make_counts(size: float) -> rankfill.Observed:
    observed = rankfill.observe(make_matrix(size))
    return observed.replace_values(observed.get_original_values() ** 2)  # The squares have rank 6.


def make_table(size: float) -> Array:
    rng = np.random.default_rng(0)
    width = 50 if size > 2e5 else 10
    return drop_random_entries(
        rng.normal(rng.random((round(size / width), 5)) @ rng.random((5, width)), 0.1), 0.7
    )


def make_tensor(size: float, noise: float = 0) -> Array:
    truth = make_random_train((round(size ** (1 / 3)),) * 3, 3).to_dense()
    return drop_random_entries(np.random.default_rng(0).normal(truth, noise), 0.4)


def make_image(size: float) -> Array:
    side = round(size**0.5)
    return drop_random_pixels(np.tile(data.camera(), (2, 2))[:side, :side].astype(float), 30)


def make_tracks(size: float) -> Array:
    """Return the projections of random points by 20 orthographic cameras, half of them missing."""
    rng = np.random.default_rng(0)
    point_count = round(size / 40)
    cameras = np.linalg.qr(rng.standard_normal((20, 3, 3)))[0][:, :2].reshape(40, 3)
    is_visible = (rng.random((20, point_count)) < 0.5).repeat(2, 0)
    return np.where(is_visible, cameras @ rng.standard_normal((3, point_count)), np.nan)


def make_neighbor_distances(size: float) -> rankfill.Observed:
    """Return the distances from random points to about 30 neighbors each."""
    count = round(size**0.5)
    points = np.random.default_rng(0).random((count, 2))
    rows, cols = KDTree(points).query_pairs((10 / count) ** 0.5, output_type="ndarray").T
    distances = np.linalg.norm(points[rows] - points[cols], axis=1)
    return rankfill.observe(distances, at=(rows, cols), shape=(count, count))


def make_banded_matrix(size: float, ridge: float = 0) -> rankfill.Observed:
    """Return a permuted band of width 10 of a rank-2 semidefinite matrix, with `ridge` on the diagonal."""
    rng = np.random.default_rng(0)
    side = round(size**0.5)
    band_rows, offsets = np.indices((side, 11)).reshape(2, -1)
    band_indices = np.array([band_rows, band_rows + offsets])[:, band_rows + offsets < side]
    rows, cols = rng.permutation(side)[band_indices]
    factor = rng.standard_normal((side, 2))
    values = np.sum(factor[rows] * factor[cols], axis=1)
    values[rows == cols] += ridge
    return rankfill.observe(values, at=(rows, cols), shape=(side, side))


def make_indefinite_matrix(size: float) -> Array:
    """Return part of the lower triangle of a symmetric matrix with inertia (2, 1)."""
    factor = np.random.default_rng(0).standard_normal((round(size**0.5), 3))
    truth = factor * [1, 1, -1] @ factor.T
    return drop_random_entries(np.where(np.tri(len(factor), dtype=bool), truth, np.nan), 0.4)


def make_partial_pascal(size: float) -> Array:
    return np.where(np.indices((6, 6)).sum(axis=0) % 2, np.nan, pascal(6))


def write_table_file(size: float, name: str) -> list[str]:
    frame = pd.DataFrame(make_table(size).round(3)).add_prefix("c")
    getattr(frame, f"to_{name.split('.')[1].replace('xlsx', 'excel')}")(name, index=False)
    return ["fill", name, "-o", f"filled_{name}"]


def write_image_files(size: float) -> list[str]:
    incomplete = make_image(size)
    for name, pixels in ("photo.png", np.nan_to_num(incomplete)), ("mask.png", 255 * np.isnan(incomplete)):
        io.imsave(name, pixels.astype(np.uint8), check_contrast=False)
    return ["inpaint", "photo.png", "--mask", "mask.png", "-o", "filled.png"]


def prepare_exported_solver(size: float, name: str, make_input: Callable[[float], Any]) -> Any:
    """Export solver `name` and return its input. The exported file has its own `Observed` class."""
    path = Path(f"exported_{name}.py")
    if not path.exists():
        path.write_text(export_algorithm(name), "utf-8")
    solver_input = make_input(size)
    if isinstance(solver_input, rankfill.Observed):
        return coo_array((solver_input.get_original_values(), solver_input.indices), solver_input.shape)
    return solver_input


def fit_solver(size: float, solver: str) -> Any:
    return getattr(rankfill, solver)(make_counts(size), 16, max_iter=10)


class BenchmarkCall(NamedTuple):
    """An expression in `x`, a factory for `x` that may write to the working directory, and the large size."""

    code: str
    make_input: Callable[[float], Any]
    large_size: float


_LARGE_MATRIX_SIZE = 9.6e7
_CLI_EXPRESSION = "import_module('rankfill.cli').main(x)"
_make_rank_10_matrix = partial(make_matrix, rank=10)
_make_noisy_matrix = partial(make_matrix, noise=0.2)
CALLS = {
    "complete, exact matrix": BenchmarkCall("rankfill.complete(x)", _make_rank_10_matrix, _LARGE_MATRIX_SIZE),
    "complete, noisy matrix": BenchmarkCall("rankfill.complete(x)", _make_noisy_matrix, _LARGE_MATRIX_SIZE),
    "complete, table": BenchmarkCall("rankfill.complete(x).filled()", make_table, 5e6),
    "complete, series": BenchmarkCall("rankfill.complete(x, time=True).filled()", make_table, 1e6),
    "complete, tensor": BenchmarkCall("rankfill.complete(x).filled()", partial(make_tensor, noise=0.1), 1e6),
    "LowRankImputer": BenchmarkCall("rankfill.LowRankImputer().fit_transform(x)", make_table, 5e6),
    "inpaint": BenchmarkCall("rankfill.inpaint(x)", make_image, 1024**2),
    "rankfill fill, CSV": BenchmarkCall(_CLI_EXPRESSION, partial(write_table_file, name="x.csv"), 5e6),
    "rankfill fill, Parquet": BenchmarkCall(
        _CLI_EXPRESSION, partial(write_table_file, name="x.parquet"), 5e6
    ),
    "rankfill fill, xlsx": BenchmarkCall(_CLI_EXPRESSION, partial(write_table_file, name="x.xlsx"), 2.5e5),
    "rankfill inpaint": BenchmarkCall(_CLI_EXPRESSION, write_image_files, 1024**2),
    "als": BenchmarkCall("rankfill.als(x, 10)", _make_rank_10_matrix, _LARGE_MATRIX_SIZE),
    "als, exported": BenchmarkCall(
        "import_module('exported_als').als(x, 10)",
        partial(prepare_exported_solver, name="als", make_input=_make_rank_10_matrix),
        _LARGE_MATRIX_SIZE,
    ),
    **{
        name: BenchmarkCall(f"rankfill.{name}(x, 3)", make_matrix, _LARGE_MATRIX_SIZE)
        for name in ("riemannian_cg", "gauss_newton", "gradient_descent", "optspace", "svp", "tnnr")
    },
    "soft_impute": BenchmarkCall("rankfill.soft_impute(x, 0.5)", make_matrix, _LARGE_MATRIX_SIZE),
    **{
        name: BenchmarkCall(f"rankfill.{name}(x)", make_matrix, _LARGE_MATRIX_SIZE)
        for name in ("men_sp", "men", "ialm", "svt", "estimate_rank", "auto_rank_riemannian")
    },
    "robust_als": BenchmarkCall("rankfill.robust_als(x, 3)", make_matrix_with_outliers, 1e7),
    "robust_pca": BenchmarkCall("rankfill.robust_pca(x)", make_matrix_with_outliers, 1e7),
    "nonnegative": BenchmarkCall("rankfill.nonnegative(x, 6, max_iter=30)", make_counts, _LARGE_MATRIX_SIZE),
    "gaussian_em": BenchmarkCall("rankfill.gaussian_em(x)", make_table, 5e6),
    "biased_als": BenchmarkCall(
        "rankfill.biased_als(x, 32)", partial(make_matrix, noise=1), _LARGE_MATRIX_SIZE
    ),
    "implicit_als": BenchmarkCall("rankfill.implicit_als(x, 32)", make_counts, _LARGE_MATRIX_SIZE),
    "bayesian_ratings": BenchmarkCall("rankfill.bayesian_ratings(x)", partial(make_matrix, noise=1), 1e7),
    "recommend": BenchmarkCall(
        "rankfill.recommend(x)", partial(fit_solver, solver="implicit_als"), _LARGE_MATRIX_SIZE
    ),
    "save and load": BenchmarkCall(
        "rankfill.save(x, 'x.npz'), rankfill.load('x.npz')",
        partial(fit_solver, solver="als"),
        _LARGE_MATRIX_SIZE,
    ),
    "diagnose": BenchmarkCall("rankfill.diagnose(x, 3, show=False)", make_matrix, _LARGE_MATRIX_SIZE),
    "incoherence": BenchmarkCall(
        "rankfill.incoherence(x)", partial(fit_solver, solver="als"), _LARGE_MATRIX_SIZE
    ),
    "variable_projection": BenchmarkCall("rankfill.variable_projection(x, 3)", make_tracks, 2e6),
    "affine_sfm": BenchmarkCall("rankfill.affine_sfm(x)", make_tracks, 2e6),
    "nonlocal_riemannian": BenchmarkCall("rankfill.nonlocal_riemannian(x)", make_image, 400**2),
    "tt_als": BenchmarkCall("rankfill.tt_als(x, 3)", partial(make_tensor, noise=0.1), 160**3),
    **{
        name: BenchmarkCall(f"rankfill.{name}(x, 3)", make_tensor, 160**3)
        for name in ("tt_core_nuclear", "tt_wopt")
    },
    "cp_wopt": BenchmarkCall("rankfill.cp_wopt(x, 9, max_iter=100)", make_tensor, 160**3),
    "tucker": BenchmarkCall("rankfill.tucker(x, (3, 9, 3))", make_tensor, 160**3),
    "fbcp": BenchmarkCall("rankfill.fbcp(x)", partial(make_tensor, noise=0.1), 60**3),
    **{name: BenchmarkCall(f"rankfill.{name}(x)", make_tensor, 60**3) for name in ("tsvd_nuclear", "stdc")},
    "tt_sgd": BenchmarkCall("rankfill.tt_sgd(x, 3)", make_tensor, 60**3),
    **{name: BenchmarkCall(f"rankfill.{name}(x)", make_tensor, 100**3) for name in ("lrtc_tnn", "halrtc")},
    "max_det": BenchmarkCall("rankfill.max_det(x)", partial(make_banded_matrix, ridge=1), 1e10),
    "min_rank_psd": BenchmarkCall("rankfill.min_rank_psd(x)", make_banded_matrix, 1e8),
    "symmetric_low_rank": BenchmarkCall(
        "rankfill.symmetric_low_rank(x, (2, 1))", make_indefinite_matrix, 1e7
    ),
    "edm": BenchmarkCall("rankfill.edm(x, 2)", make_neighbor_distances, 1e8),
    "totally_nonnegative": BenchmarkCall("rankfill.totally_nonnegative(x)", make_partial_pascal, 36),
}

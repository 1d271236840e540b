"""The methods and test tensors of the tensor-train paper, and the selection of settings by validation."""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from math import inf
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from skimage.transform import resize

from _images import (
    NamedImage,
    compute_psnr,
    compute_relative_error,
    crop_center,
    load_images,
    restore_known_pixels,
)
from _labels import get_method_label
from _script import add_comparison_arguments, build_parser, resolve_methods
from kernels.runtime.array_types import Array
from rankfill import (
    Completion,
    TensorTrain,
    cp_wopt,
    fbcp,
    halrtc,
    stdc,
    tsvd_nuclear,
    tt_als,
    tt_core_nuclear,
    tt_sgd,
    tt_wopt,
    tucker,
)
from rankfill.comparison.curves import Panel, create_figure, draw_curve, escape_mathtext

# The paper's images state no license, so the figures that show images use those of scikit-image.
PHOTOGRAPHS = ["astronaut", "chelsea", "coffee", "rocket"]
# The paper's method and its three baselines, each as published.
PAPER_METHODS = ["tt_core_nuclear_plain", "halrtc", "tt_sgd_plain", "tt_wopt_plain"]
# The candidates of every method that takes a rank.
RANKS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_MAX_ITER = 500  # From the paper.
# An iteration of TT-SGD has one step per known entry, and at least 5000. The paper allows 10⁵ steps in all.
_SGD_MAX_ITER = 100
_TUCKER_MAX_ITER = 100  # Its sweeps are slow at high ranks.
_LEARNING_RATES = (0.001, 0.003, 0.01, 0.03, 0.1)
# The paper's alpha / lambda, for data with a maximum magnitude of 1. It gives no lambda.
_PLAIN_PENALTIES = (0.03, 0.1, 0.3, 1, 3)
_VALIDATION_FRACTION = 0.1
# A validation run ends after this many iterations that do not multiply the error by less than the ratio.
_STALL_ITERATION_COUNT = 30
_STALL_ERROR_RATIO = 0.999

Options = dict[str, Any]


class TensorSolver(NamedTuple):
    """A solver, and the settings that `select_options` searches on an image."""

    solve: Callable[..., Completion[Any]]
    has_rank: bool = True
    stops_early: bool = False
    # The candidate values of each further option. The search starts from the middle one.
    candidates: Mapping[str, Sequence[Any]] = {}


class Restoration(NamedTuple):
    """A completed image, its scores, and the selected rank and other options."""

    pixels: Array
    rse: float
    psnr: float
    rank: int | None
    settings: str


def _solve_plain_core_nuclear(
    incomplete: Array, rank: int, penalty: float, **options: Any
) -> Completion[Any]:
    """Run the paper's iteration, with `penalty` for data scaled to a maximum magnitude of 1."""
    unit = np.nanmax(np.abs(incomplete)) ** (2 - 1 / incomplete.ndim)
    return tt_core_nuclear(incomplete, rank, penalty=penalty * unit, plain=True, **options)


def _solve_halrtc(incomplete: Array, **options: Any) -> Completion[Any]:
    """Run HaLRTC, with almost no weight on the channels of a color image."""
    is_color_image = incomplete.shape[2:] == (3,)
    return halrtc(incomplete, weights=(1, 1, 1e-3) if is_color_image else None, growth=1.1, **options)


SOLVERS = {
    "tt_core_nuclear": TensorSolver(tt_core_nuclear),
    "tt_core_nuclear_plain": TensorSolver(
        _solve_plain_core_nuclear, stops_early=True, candidates={"penalty": _PLAIN_PENALTIES}
    ),
    "halrtc": TensorSolver(_solve_halrtc, has_rank=False),
    "tt_sgd": TensorSolver(
        partial(tt_sgd, max_iter=_SGD_MAX_ITER), stops_early=True, candidates={"rate": _LEARNING_RATES}
    ),
    "tt_sgd_plain": TensorSolver(
        partial(tt_sgd, plain=True, max_iter=_SGD_MAX_ITER),
        stops_early=True,
        candidates={"rate": _LEARNING_RATES},
    ),
    "tt_wopt": TensorSolver(tt_wopt, stops_early=True),
    "tt_wopt_plain": TensorSolver(partial(tt_wopt, plain=True), stops_early=True),
    "tt_als": TensorSolver(tt_als),
    "cp_wopt": TensorSolver(cp_wopt),
    "tucker": TensorSolver(partial(tucker, max_iter=_TUCKER_MAX_ITER)),
    "fbcp": TensorSolver(fbcp, has_rank=False),
    "stdc": TensorSolver(stdc, has_rank=False),
    "tsvd_nuclear": TensorSolver(tsvd_nuclear, has_rank=False),
}


def run_solver(solver: TensorSolver, incomplete: Array, **options: Any) -> Completion[Any]:
    """Run `solver` with `options`. The option ``rank`` is ignored if the solver takes none."""
    rank = options.pop("rank", None)
    rank_arguments = [rank] if solver.has_rank else []
    defaults = {"max_iter": _MAX_ITER, "progress": False} | getattr(solver.solve, "keywords", {})
    with warnings.catch_warnings(action="ignore"):  # Reaching max_iter is part of the comparison.
        return solver.solve(incomplete, *rank_arguments, **defaults | options)


def find_local_minimum(
    compute_error: Callable[[Any], float], values: Sequence[Any], start: Any, radius: int
) -> Any:
    """Descend from `start` to a value that has the lowest error within `radius` indices of `values`."""
    best = start
    for _ in values:
        index = values.index(best)
        neighbors = values[max(index - radius, 0) : index + radius + 1]
        best = min([best, *neighbors], key=compute_error)
        if best == values[index]:
            break
    return best


def _validate_options(
    solver: TensorSolver, training: Array, validation: Array, options: Options
) -> tuple[float, Options]:
    """Return the error on the entries of `validation`, and `options` with the best ``max_iter``, if any."""
    is_validation = np.isfinite(validation)
    errors = []

    def compute_error(fit: Completion[Any]) -> float:
        return float(np.linalg.norm(fit.to_dense()[is_validation].clip(0, 255) - validation[is_validation]))

    def has_stalled(fit: Completion[Any]) -> bool:
        errors.append(compute_error(fit))
        earlier_error = min(errors[:-_STALL_ITERATION_COUNT], default=inf)
        return min(errors) > _STALL_ERROR_RATIO * earlier_error

    if not solver.stops_early:
        return compute_error(run_solver(solver, training, **options)), options
    run_solver(solver, training, callback=has_stalled, **options)
    return min(errors), options | {"max_iter": int(np.argmin(errors)) + 1}


def select_options(solver: TensorSolver, incomplete: Array, seed: int = 0) -> Options:
    """Return the options that best predict a held-out tenth of the known entries of an image.

    The rank is searched first, from half the number of known entries in a row of one channel, and then each
    of the solver's other `candidates`.
    """
    if not solver.has_rank:
        return {}
    is_held_out = np.random.default_rng([seed, 2]).random(incomplete.shape) < _VALIDATION_FRACTION
    training = np.where(is_held_out, np.nan, incomplete)
    validation = np.where(is_held_out, incomplete, np.nan)

    @cache
    def validate(**options: Any) -> tuple[float, Options]:
        return _validate_options(solver, training, validation, options)

    def compute_error(name: str, value: Any) -> float:
        return validate(**options | {name: value})[0]

    side = min(incomplete.shape[:2])
    ranks = [rank for rank in RANKS if rank <= side]
    initial_rank = np.isfinite(incomplete).mean() * side / 2
    options = {"rank": min(ranks, key=lambda rank: abs(rank - initial_rank))}
    options |= {name: values[len(values) // 2] for name, values in solver.candidates.items()}
    for name, values in {"rank": ranks, **solver.candidates}.items():
        # With early stopping, the error is an irregular function of the rank.
        radius = 2 if name == "rank" and solver.stops_early else 1
        options[name] = find_local_minimum(partial(compute_error, name), values, options[name], radius)
    return validate(**options)[1]


def restore_image(method: Any, truth: Array, incomplete: Array, seed: int = 0) -> Restoration:
    """Complete an image with a `TensorSolver` or a user's function. `truth` is used only for the scores."""
    if isinstance(method, TensorSolver):
        options = select_options(method, incomplete, seed)
        estimate = run_solver(method, incomplete, **options).to_dense()
    else:
        options = {}
        estimate = method(incomplete)
    pixels = restore_known_pixels(incomplete, estimate)
    settings = " ".join(f"{name}={value}" for name, value in options.items() if name != "rank")
    scores = (compute_relative_error(truth, pixels), compute_psnr(truth, pixels))
    return Restoration(pixels, *scores, options.get("rank"), settings)


def resolve_tensor_methods(arguments: Namespace) -> dict[str, Any]:
    """Return a `TensorSolver` or a user's function for each name of --methods."""
    return resolve_methods(arguments.methods, SOLVERS)


def build_tensor_parser(
    description: str | None, methods: list[str], *, seed_count: int | None = None
) -> ArgumentParser:
    """Return a parser with --methods and, if `seed_count` is given, --seeds and --replot."""
    parser = build_parser(description, replot=seed_count is not None)
    add_comparison_arguments(parser, SOLVERS, seeds=seed_count is not None)
    parser.set_defaults(methods=methods)
    if seed_count is not None:
        parser.set_defaults(seeds=seed_count)
    return parser


def add_image_arguments(parser: ArgumentParser, images: list[str], side: int) -> None:
    parser.add_argument("--images", nargs="+", default=images, help="color image names or file paths")
    parser.add_argument("--side", type=int, default=side, help=f"maximum side in pixels (default: {side})")


def load_color_images(arguments: Namespace, quick_side: int = 16) -> list[NamedImage]:
    """Load the central square of each image, reduced to --side, with three channels even if it is gray."""
    names = arguments.images[:1] if arguments.quick else arguments.images
    side = quick_side if arguments.quick else arguments.side
    images = []
    for image in load_images(names, color=True):
        pixels = np.dstack([image.pixels] * 3) if image.pixels.ndim == 2 else image.pixels
        pixels = crop_center(pixels, min(pixels.shape[:2]))
        if len(pixels) > side:
            pixels = resize(pixels, (side, side), anti_aliasing=True)
        images.append(NamedImage(image.name, pixels, image.origin))
    return images


def drop_random_entries(truth: Array, rate: float, seed: int = 0) -> Array:
    """Keep each entry with probability `rate`, and put NaN in the others."""
    return np.where(np.random.default_rng(seed).random(truth.shape) < rate, truth, np.nan)


def make_random_train(shape: tuple[int, ...], rank: int, seed: int = 0) -> TensorTrain:
    """Return a tensor train with standard normal cores."""
    return TensorTrain.make_random(
        shape, (1, *[rank] * (len(shape) - 1), 1), np.random.default_rng([seed, 1])
    )


def plot_method_groups(panels: Sequence[Panel], groups: Mapping[str, Sequence[str]]) -> Figure:
    """Draw `panels` once for each titled group of methods, and for the methods that are in no group."""
    plotted = list(dict.fromkeys(label for panel in panels for label in panel.curves))
    rows = {title: [get_method_label(name) for name in names] for title, names in groups.items()}
    rows["Other methods"] = [label for label in plotted if not any(label in row for row in rows.values())]
    rows = {title: row for title, row in rows.items() if set(row) & set(plotted)}
    figure = create_figure(4 * len(panels) + 2.6, 3.1 * len(rows))
    grid = figure.subplots(len(rows), len(panels), squeeze=False, sharey="col")
    for axes_row, (title, labels) in zip(grid, rows.items(), strict=True):
        handles = {}
        for axes, panel in zip(axes_row, panels, strict=True):
            for style_index, label in enumerate(labels):
                if label in panel.curves:
                    handles[escape_mathtext(label)] = draw_curve(axes, panel.curves[label], style_index)
            axes.set(**panel.settings)
            axes.grid(alpha=0.3)
        axes_row[-1].legend(
            handles.values(),
            handles,
            title=title,
            alignment="left",
            loc="upper left",
            bbox_to_anchor=(1, 1),
            frameon=False,
        )
    return figure

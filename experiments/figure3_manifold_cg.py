"""Figure 3 of Liu et al. (2019): conjugate gradients on the manifold, as they run on a real patch group.

Writes figure3_manifold_cg.csv and figure3_manifold_cg.png.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from _patch_group import load_group_from_arguments
from _script import save_table_and_figure
from algorithms.nonlocal_riemannian import GROUP_CG_STEP_COUNT
from kernels.data.observed import Observed
from kernels.matrix.fixed_rank_manifold import (
    CGState,
    ManifoldPoint,
    TangentVector,
    compute_tangent_dot,
    retract_to_manifold,
    transport_tangent,
)
from kernels.runtime.array_types import Array


def flatten_point(point: ManifoldPoint) -> Array:
    return (point.left @ point.v.T).ravel()


def flatten_tangent(point: ManifoldPoint, tangent: TangentVector) -> Array:
    """Return a tangent vector at `point` as a flattened dense matrix."""
    return (tangent.a @ point.v.T + point.u @ tangent.b.T).ravel()


def draw_arrow(axes: Axes, tail: Array, vector: Array, color: str, label: str) -> None:
    axes.quiver(*tail, *vector, angles="xy", scale_units="xy", scale=1, color=color, width=0.006, label=label)
    axes.update_datalim([tail + vector])


def draw_direction(axes: Axes, previous_state: CGState, state: CGState) -> None:
    """Draw the search direction in the tangent plane spanned by its two components."""
    point = previous_state.x
    descent = flatten_tangent(point, state.descent)
    direction = flatten_tangent(point, state.direction)
    transported = flatten_tangent(
        point, transport_tangent(previous_state.direction, previous_state.previous, point)
    )
    basis = np.linalg.qr(np.column_stack([transported, descent]))[0]
    basis *= np.sign([transported @ basis[:, 0], descent @ basis[:, 1]])
    for vector, color, label in [
        (transported, "#0072B2", r"transported previous direction $P_X(\eta_{old})$"),
        (descent, "#E69F00", r"negative gradient $-\xi$"),
        (direction, "#D55E00", r"new direction $\eta = -\xi + \beta P_X(\eta_{old})$"),
    ]:
        draw_arrow(axes, np.zeros(2), vector @ basis, color, label)
    axes.set(title="(a) Directions in the tangent space at X", aspect="equal")
    axes.set(xlabel="Along the previous direction (gray levels)", ylabel="Orthogonal to it (gray levels)")
    axes.margins(0.15, 0.6)
    axes.legend(loc="upper right")


def draw_retraction(axes: Axes, observed: Observed, state: CGState) -> None:
    """Draw the retraction curve, in coordinates parallel and orthogonal to the search direction."""
    origin = state.previous
    direction = flatten_tangent(origin, state.direction)
    length = np.sqrt(compute_tangent_dot(state.direction, state.direction))

    def project_point(point: ManifoldPoint) -> Array:
        displacement = flatten_point(point) - flatten_point(origin)
        parallel = displacement @ direction / length
        return np.array([parallel, -np.linalg.norm(displacement - parallel * direction / length)])

    step = project_point(state.x)
    step_sizes = np.linspace(-1, 1.6) * step[0] / length
    retractions = [retract_to_manifold(observed, origin, size, state.direction) for size in step_sizes]
    curve = np.array([project_point(point) for point in retractions])
    axes.plot(*curve.T, "k", label=r"retractions $R_X(t\eta)$, on the manifold")
    draw_arrow(axes, np.zeros(2), step * [1, 0], "#D55E00", r"step $t\eta$ in the tangent space")
    draw_arrow(axes, step * [1, 0], step * [0, 1], "#009E73", "retraction to the next iterate")
    axes.set(title="(b) The retraction of that step")
    axes.set(xlabel="Along η (gray levels)", ylabel="Orthogonal to η (gray levels)")
    axes.legend(loc="lower left")


def main(argv: Sequence[str] | None = None) -> None:
    group, arguments, committed = load_group_from_arguments(__doc__, argv)
    observed, states = group.compute_cg_states(GROUP_CG_STEP_COUNT)
    table = pd.DataFrame({"step": range(len(states))})
    table["cost"] = [state.x.residuals @ state.x.residuals / 2 for state in states]
    figure = Figure(figsize=(14, 4.2), layout="constrained")
    direction_axes, retraction_axes, cost_axes = figure.subplots(1, 3)
    draw_direction(direction_axes, states[1], states[2])
    draw_retraction(retraction_axes, observed, states[2])
    cost_axes.plot(table["step"], table["cost"], "o-", color="#0072B2")
    cost_axes.set(title="(c) The cost on the observed pixels", xlabel="Iteration", ylabel="Cost f(X)")
    print(table.round(1).to_string(index=False))
    save_table_and_figure(table, figure, "figure3_manifold_cg", arguments.out, committed=committed)


if __name__ == "__main__":
    main()

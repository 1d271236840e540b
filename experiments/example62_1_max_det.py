"""The chapter's Examples 62.1 to 62.3: the largest determinant on a path, and on two 4-cycles.

The chapter states that a cycle with equal edge values has no completion. It does have one; with one sign
flipped it has none.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from _script import build_parser, is_standard_run, save_table_and_figure, show_matrix
from kernels.runtime.array_types import Array
from rankfill import NoCompletionError, max_det

MISSING = np.nan
PATH = np.array([[2, 1, MISSING, MISSING], [1, 3, 2, MISSING], [MISSING, 2, 4, 1], [MISSING, MISSING, 1, 5]])
PUBLISHED_VALUES = {(0, 2): 2 / 3, (1, 3): 1 / 2, (0, 3): 1 / 6}


def make_cycle(value: float, closing_value: float) -> Array:
    """Return a partial 4-cycle with `value` on three edges and `closing_value` on the fourth."""
    return np.array(
        [
            [1, value, MISSING, closing_value],
            [value, 1, value, MISSING],
            [MISSING, value, 1, value],
            [closing_value, MISSING, value, 1],
        ]
    )


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    arguments = parser.parse_args(argv)
    path = max_det(PATH).to_dense()
    completed_cycle = max_det(make_cycle(0.8, 0.8)).to_dense()
    rows = [("path", f"a{i + 1}{j + 1}", path[i, j], value) for (i, j), value in PUBLISHED_VALUES.items()]
    rows.append(("cycle", "a13", completed_cycle[0, 2], np.nan))
    figure = Figure(figsize=(12, 3.3), layout="constrained")
    panels = figure.subplots(1, 4)
    show_matrix(panels[0], path, PATH, "Path; filled entries in bold")
    show_matrix(panels[1], np.linalg.inv(path), PATH, "Its inverse")
    show_matrix(panels[2], completed_cycle, make_cycle(0.8, 0.8), "Cycle")
    try:
        flipped = make_cycle(0.8, -0.8)
        max_det(flipped)
    except NoCompletionError as error:
        print(f"With one sign flipped, {error}")
        rows.append(
            ("flipped cycle", "certificate · data", np.nansum(error.certificate.toarray() * flipped), np.nan)
        )
        show_matrix(panels[3], error.certificate.toarray(), flipped, "One sign flipped: the certificate")
    table = pd.DataFrame(rows, columns=["pattern", "entry", "value", "printed_value"])
    print(table.to_string(index=False, na_rep=""))
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "example62_1_max_det", arguments.out, committed=committed)


if __name__ == "__main__":
    main()

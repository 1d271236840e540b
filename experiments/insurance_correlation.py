"""The completion of largest determinant for an insurer's partly known correlations.

The figures are from Georgescu, Higham and Peters, R. Soc. Open Sci. 5, 2018, as the help of the R package
fungible gives them.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from _script import build_parser, is_standard_run, save_table_and_figure, show_matrix
from rankfill import max_det

KNOWN = np.full((10, 10), np.nan)
KNOWN[0] = [1, 0.25, 0.6, 0.55, 0.65, 0, 0.4, 0.6, 0.2, 0.3]
KNOWN[1:6, 1:6] = [
    [1, 0, 0, 0, 0],
    [0, 1, 0.75, 0.75, 0],
    [0, 0.75, 1, 0.5, 0],
    [0, 0.75, 0.5, 1, 0],
    [0, 0, 0, 0, 1],
]
KNOWN[6:, 6:] = [[1, 0.25, 0.25, 0.5], [0.25, 1, 0.25, 0], [0.25, 0.25, 1, 0], [0.5, 0, 0, 1]]
KNOWN[:, 0] = KNOWN[0]


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    arguments = parser.parse_args(argv)
    filled = max_det(KNOWN).filled()
    table = pd.DataFrame(filled).round(6)
    print(table)
    print(f"Determinant {np.linalg.det(filled):.7f}; the known value is 0.0273482")
    figure = Figure(figsize=(12, 6), layout="constrained")
    left, right = figure.subplots(1, 2)
    show_matrix(left, filled, KNOWN, "Correlations; filled entries in bold")
    show_matrix(right, np.linalg.inv(filled), KNOWN, "Their inverse")
    committed = is_standard_run(parser, arguments)
    save_table_and_figure(table, figure, "insurance_correlation", arguments.out, committed=committed)


if __name__ == "__main__":
    main()

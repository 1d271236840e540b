"""Output for papers: figures as PNG and PDF, and tables as LaTeX and Markdown."""

import re
from collections.abc import Callable
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib import rc_context
from matplotlib.figure import Figure

from _labels import get_column_label, get_method_label

# The suffix of a column that holds the standard deviation of another.
STD_SUFFIX = "_sd"
# A longer table does not fit on a page, and becomes a LaTeX longtable.
_MAX_PAGE_ROW_COUNT = 45
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "*": "{*}", "\n": " "}
    | {"μ": r"$\mu$", "ε": r"$\varepsilon$", "λ": r"$\lambda$", "₀": "$_0$"}
)
_MARKDOWN_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "\\`*_[]<>|$&~"} | {"\n": " "}
)


def write_figure(figure: Figure, directory: Path, name: str) -> None:
    """Write `name`.png and `name`.pdf. Equal figures give identical files."""
    figure.savefig(directory / f"{name}.png", dpi=100)
    with rc_context({"pdf.fonttype": 42}):  # Publishers reject the default Type 3 fonts.
        figure.savefig(directory / f"{name}.pdf", dpi=200, metadata={"CreationDate": None})


def write_typeset_tables(table: pd.DataFrame, directory: Path, name: str) -> None:
    """Write `name`.tex, which requires the booktabs and longtable packages, and `name`.md."""
    latex_cells = _format_cells(table, _LATEX_ESCAPES, _typeset_latex_number)
    markdown_cells = _format_cells(table, _MARKDOWN_ESCAPES, str)
    is_numeric = [pd.api.types.is_numeric_dtype(table[column]) for column in _select_columns(table)]
    latex = latex_cells.to_latex(
        index=False,
        escape=False,
        column_format="".join("r" if numeric else "l" for numeric in is_numeric),
        longtable=len(table) > _MAX_PAGE_ROW_COUNT,
    )
    markdown = markdown_cells.to_markdown(
        index=False,
        disable_numparse=True,
        colalign=["right" if numeric else "left" for numeric in is_numeric],
    )
    (directory / f"{name}.tex").write_text(latex, encoding="utf-8")
    (directory / f"{name}.md").write_text(markdown + "\n", encoding="utf-8")


def _select_columns(table: pd.DataFrame) -> list[Any]:
    """Return the columns of `table` except the standard deviations, which share a cell with their mean."""
    std_columns = {f"{column}{STD_SUFFIX}" for column in table.columns}
    return [column for column in table.columns if column not in std_columns]


def _format_cells(
    table: pd.DataFrame, escapes: dict[int, str], typeset_number: Callable[[str], str]
) -> pd.DataFrame:
    """Return `table` as strings, with labeled columns and methods, and with all text escaped."""

    def format_cell(value: Any, digits: int = 4) -> str:
        if pd.isna(value):
            return ""
        if isinstance(value, bool) or not isinstance(value, Real):
            return str(value).translate(escapes)
        is_exact = isinstance(value, Integral) or (float(value).is_integer() and abs(float(value)) < 1e9)
        return typeset_number(f"{value:.0f}" if is_exact else f"{value:.{digits}g}")

    columns = []
    for column in _select_columns(table):
        values = map(get_method_label, table[column]) if column == "method" else table[column]
        cells = [format_cell(value) for value in values]
        for row, std in enumerate(table.get(f"{column}{STD_SUFFIX}", [])):
            if pd.notna(std):
                cells[row] += f" ± {format_cell(std, digits=2)}"
        columns.append(pd.Series(cells, name=get_column_label(column).translate(escapes), dtype=object))
    return pd.concat(columns, axis="columns")


def _typeset_latex_number(number: str) -> str:
    number = re.sub(r"e([+-]\d+)", lambda match: rf" \times 10^{{{int(match[1])}}}", number)
    return f"${number.replace('inf', r'\infty')}$"

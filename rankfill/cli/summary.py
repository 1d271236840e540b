"""The summary that ``rankfill fill`` prints."""

from math import isfinite

from rankfill.auto.result import AutoCompletion

# The maximum number of columns that the summary names. The value is arbitrary.
MAX_LISTED_COLUMNS = 200

NO_MISSING_VALUES_SUMMARY = "There are no missing values to fill."


def format_summary(fit: AutoCompletion, missing_counts: list[tuple[str, int]], sheet_name: str = "") -> str:
    """Return the report of `fit`, and a table of the filled count and the expected error of each column.

    `missing_counts` has a label and a count for each column of a matrix, or one such pair for a tensor.
    """
    report = fit.report
    errors = report.column_errors if len(fit.model.shape) == 2 else [report.error]
    filled_columns = [
        (label, count, error) for (label, count), error in zip(missing_counts, errors, strict=True) if count
    ]
    listed_columns = filled_columns[:MAX_LISTED_COLUMNS]
    labels = [label for label, _, _ in listed_columns]
    label_width = max(map(len, ["Column", *labels]))

    total_count = sum(count for _, count in missing_counts)
    noun = "cell" if total_count == 1 else "cells"
    location = f" in sheet {sheet_name!r}" if sheet_name else ""
    lines = [
        f"Filled {total_count:,} {noun}{location}. {report}",
        f"{'Column':{label_width}}  {'Filled':>9}  Expected error",
    ]
    for label, count, error in listed_columns:
        error_text = f"{error:.3g}" if isfinite(error) else "unknown"
        lines.append(f"{label:{label_width}}  {count:9,}  {error_text:>14}")
    omitted_count = len(filled_columns) - len(listed_columns)
    if omitted_count:
        lines.append(f"... and {omitted_count:,} more columns. The overall error is {report.error:.3g}.")
    return "\n".join(lines)

"""Parse a column of dates or times, and infer its format."""

import re
from datetime import date
from warnings import catch_warnings

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from kernels.runtime.array_types import Array
from rankfill.io.tables.number_parsing import NA_VALUES

# Digits and a separator, the name of a month or a weekday, or YYYYMMDD.
_DATE_PREFIX_PATTERN = re.compile(r"\s*(\d+[-/.: ]\w|[A-Za-z]{3,9},? \w|(19|20)\d{6}\s*$)")
# Formats that pandas does not infer.
_FALLBACK_DATE_FORMATS = ("%d.%m.%y", "%d/%m/%y", "%m/%d/%y", "%H:%M", "%H:%M:%S")
# Time steps count as regular up to this coefficient of variation. Empirical.
_MAX_REGULAR_STEP_VARIATION = 0.5
# The divisor of that coefficient if the mean step is zero. Arbitrary, and far below one clock tick.
_ZERO_MEAN_STEP_SUBSTITUTE = 1e-9


def parse_date_column(cells: Array, column_label: str) -> pd.DatetimeIndex | None:
    """Return `cells` as UTC timestamps, with NaT for missing values, or None if they are not dates.

    Raise ValueError if the order of day and month is ambiguous and affects the order of the rows.
    """
    missing_mask = np.array([_is_missing(cell) for cell in cells])
    if missing_mask.all():
        return None
    column = pd.Series(cells, dtype=object).mask(missing_mask)
    first_cell = cells[missing_mask.argmin()]
    if isinstance(first_cell, date):
        return pd.DatetimeIndex(pd.to_datetime(column, errors="coerce", utc=True))
    if not _DATE_PREFIX_PATTERN.match(str(first_cell)):
        return None

    strings = column.astype(str).str.strip().mask(missing_mask)
    candidates = _parse_with_each_format(strings, example=str(first_cell).strip())
    if not candidates:
        return None
    if len(candidates) == 1:
        return candidates[0]
    dates = _select_most_regular(candidates)
    if dates is None:
        raise ValueError(
            f"The dates in {column_label}, such as {first_cell!r}, may have the day or month first. "
            "Write them as YYYY-MM-DD, or pass --keep for that column."
        )
    return dates


def is_monotonic(steps: Array) -> bool:
    """Return whether a sequence with the differences `steps` is non-decreasing or non-increasing."""
    return bool((steps >= 0).all() or (steps <= 0).all())


def _is_missing(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and cell.strip().lower() in NA_VALUES)


def _parse_with_each_format(strings: pd.Series, example: str) -> list[pd.DatetimeIndex]:
    """Return the distinct results of the formats that parse all `strings`. ISO 8601 excludes the others."""
    with catch_warnings(action="ignore"):
        inferred_formats = [guess_datetime_format(example, dayfirst) for dayfirst in (False, True)]
    date_formats = dict.fromkeys(["ISO8601", *filter(None, inferred_formats), *_FALLBACK_DATE_FORMATS])
    candidates: list[pd.DatetimeIndex] = []
    for date_format in date_formats:
        try:
            dates = pd.DatetimeIndex(pd.to_datetime(strings, format=date_format, utc=True))
        except ValueError:
            continue
        if date_format == "ISO8601":
            return [dates]
        if not any(dates.equals(candidate) for candidate in candidates):
            candidates.append(dates)
    return candidates


def _select_most_regular(candidates: list[pd.DatetimeIndex]) -> pd.DatetimeIndex | None:
    """Return the candidate with the most regular time steps, since only the steps affect the estimates.

    Return None if no candidate is regular or monotonic, and the first two sort the rows differently.
    """
    candidate_steps = [np.diff(dates.dropna().asi8) for dates in candidates]
    variations = [_compute_step_variation(steps) for steps in candidate_steps if steps.size]
    if not variations:
        return candidates[0]
    is_irregular = min(variations) > _MAX_REGULAR_STEP_VARIATION
    has_same_order = np.array_equal(
        candidates[0].argsort(kind="stable"), candidates[1].argsort(kind="stable")
    )
    if is_irregular and not has_same_order and not any(map(is_monotonic, candidate_steps)):
        return None
    return candidates[int(np.argmin(variations))]


def _compute_step_variation(steps: Array) -> float:
    """Return the coefficient of variation of `steps`."""
    mean_step = abs(float(steps.mean()))
    if mean_step == 0:
        mean_step = _ZERO_MEAN_STEP_SUBSTITUTE
    return steps.std() / mean_step

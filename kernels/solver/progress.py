"""The progress bar."""

import sys
from collections.abc import Iterator

from tqdm import tqdm

# The automatic progress bar appears after this delay, so that short runs print nothing. Empirical.
_PROGRESS_DELAY_SECONDS = 2


def wrap_with_progress_bar[Item](
    steps: Iterator[Item], progress: bool | None, total: int | None = None
) -> Iterator[Item]:
    """Return an iterator over `steps` that shows a progress bar on standard error if `progress` is True.

    If `progress` is None, the bar appears after a delay, and only if standard error is a terminal.
    """
    if progress is None and sys.stderr is not None and sys.stderr.isatty():
        return iter(tqdm(steps, total=total, delay=_PROGRESS_DELAY_SECONDS, leave=False))
    if progress:
        return iter(tqdm(steps, total=total))
    return steps

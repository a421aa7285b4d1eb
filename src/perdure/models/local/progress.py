"""Telling the user about a long wait, on stderr."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from perdure.types.terminal import printable


@contextmanager
def waiting(notice: str, size: int | None = None) -> Iterator[Callable[[int], None]]:
    """Print a line and, on a terminal, a bar under it. Yields a function to call with each count of bytes done."""
    if sys.stderr is not None:
        print(printable(notice), file=sys.stderr, flush=True)
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda done: None
        return

    from rich import progress
    from rich.console import Console

    figures = (
        [progress.DownloadColumn(), progress.TransferSpeedColumn(), progress.TimeRemainingColumn()]
        if size
        else [progress.TimeElapsedColumn()]
    )
    with progress.Progress(
        progress.BarColumn(),
        *figures,
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    ) as bar:
        task = bar.add_task("", total=size)
        yield lambda done: bar.advance(task, done)

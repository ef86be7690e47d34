"""Two ways to show a runner's progress on standard error."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.progress
from rich.console import Console

from .._launch.launcher import print_notice
from .._storage.journal import TrialRecord
from .runner import RunnerProgress, ShowProgress


def log_progress(record: TrialRecord, standing: Callable[[], RunnerProgress]) -> None:
    """Print a line for each trial. This mixes well with the ranks' own output."""
    print_notice(f"{record.result:<10} {record.subject}")


@contextmanager
def progress_bar(total: int | None) -> Iterator[ShowProgress]:
    """Show a bar of `total` subjects on a terminal. A log file gets a line for each trial."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield log_progress
        return
    bar = rich.progress.Progress(
        rich.progress.BarColumn(),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=console,
        transient=True,
        refresh_per_second=2,
    )
    with bar:
        task = bar.add_task("starting", total=total)

        def show(record: TrialRecord, standing: Callable[[], RunnerProgress]) -> None:
            subjects, bugs = standing()
            text = f"{bugs} distinct failures; last: {record.result}"
            bar.update(task, completed=subjects, description=text)

        yield show

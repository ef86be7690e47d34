"""Things that are done to a rank on purpose, to see what its program makes of them.

Faults and jitter are part of a world's spec, because a marker and a reproducer name them there.
`faults.py` carries them out, from the recorder's list of interventions.

Any other intervention travels with the job, wrapped around its body by `Intervened`. It therefore
needs no variable, and its ranks are forked from the templates that are already running.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from ..main import Rank


class Intervention(Protocol):
    """A value that can be pickled, and that changes or observes a rank while its body runs."""

    def applied_to(self, rank: Rank) -> AbstractContextManager[object]:
        """Take effect on entry, and undo that on exit, since the process may be reused.

        It is entered on every rank, so one that is meant for a single rank checks
        `rank.world.rank`. It reports with `rank.note`, and should do so as it goes: a rank that
        hangs, dies or calls `os._exit` never reaches the exit.
        """


@dataclass(frozen=True)
class Intervened:
    """A body that runs another body under interventions. The first of them is the outermost."""

    body: Callable[[Rank], None]
    interventions: tuple[Intervention, ...]

    def __call__(self, rank: Rank) -> None:
        with ExitStack() as stack:
            for intervention in self.interventions:
                stack.enter_context(intervention.applied_to(rank))
            self.body(rank)

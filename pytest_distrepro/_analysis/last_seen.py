"""Says where the ranks were last seen, in a run that has neither a finding nor an end."""

from collections import defaultdict

from .._model.findings import Caveat, Remark
from .._model.frames import own_frames
from .._model.records import Frame
from .._model.run import Run
from .._model.text import place_text

_MOST_LINES = 6


def last_seen(run: Run) -> list[Remark]:
    """Return a remark for each line that ranks were on, the rarest first.

    Ranks are asked for their stacks only while some rank waits for another. Otherwise a rank's last
    call has to do.
    """
    alike: dict[Frame, list[int]] = defaultdict(list)
    for log in run.ranks:
        stack = log.records[-1].stack if log.records else ()
        if log.threads:
            stack = log.threads[0].stack
        if stack and not log.over:
            alike[own_frames(stack)[-1]].append(log.rank)
    return [
        Remark(Caveat.LAST_SEEN, tuple(alike[frame]), (place_text(frame), frame.code))
        for frame in sorted(alike, key=lambda frame: len(alike[frame]))[:_MOST_LINES]
    ]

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
        if log.threads:
            stack = log.threads[0].stack
        elif log.records:
            stack = log.records[-1].stack
        else:
            continue
        if stack and not log.over:
            alike[own_frames(stack)[-1]].append(log.rank)

    rarest_first = sorted(alike, key=lambda frame: len(alike[frame]))
    remarks = []
    for frame in rarest_first[:_MOST_LINES]:
        place = place_text(frame), frame.code
        remarks.append(Remark(Caveat.LAST_SEEN, tuple(alike[frame]), place))
    return remarks

"""Reads one log of any size: each of three readers takes its own messages, in the log's order."""

from __future__ import annotations

from collections.abc import Iterator
from operator import itemgetter

from ..._model.errors import InputError
from ..._model.events import Sign
from ..files import Source
from . import failures, launchers, watchdog
from .facts import Log, Said
from .passages import passages
from .speakers import NOBODY, owner_of

_MOST_MESSAGES = 1 << 19
_WORDS = (*watchdog.WORDS, *launchers.WORDS, *failures.WORDS)


def scan(source: Source) -> Log:
    log = Log(source.name, binary=b"\0" in source.head)
    readers = (
        watchdog.WatchdogReader(log),
        launchers.LauncherReader(log),
        failures.FailureReader(log),
    )
    for text in passages(_counted(source, log), _WORDS):
        settled = max(0, len(log.said) - 1)
        for _, step in sorted((s for each in readers for s in each.steps(text)), key=itemgetter(0)):
            step()
        log.said[settled:] = _kept(log.said[settled:])
        if len(log.reports) + len(log.said) + len(log.warnings) > _MOST_MESSAGES:
            raise InputError(f"{source.name} has over {_MOST_MESSAGES} messages about failures")
    owner = owner_of(source.name)
    for said in log.said if owner != NOBODY else ():
        if said.speaker._replace(pid=None) == NOBODY:
            said.speaker = owner._replace(pid=said.speaker.pid)
    return log


def _kept(latest: list[Said]) -> list[Said]:
    """A job may log an exception at every step. Only the last one can have ended it."""
    latest = [said for said in latest if not said.void]
    survived = (said for said in latest[:-1] if said.went_on and said.event.sign is Sign.RAISED)
    dropped = set(map(id, survived))
    return [said for said in latest if id(said) not in dropped]


def _counted(source: Source, log: Log) -> Iterator[bytes]:
    for chunk in source.chunks():
        log.blank = log.blank and not chunk.strip()
        yield chunk

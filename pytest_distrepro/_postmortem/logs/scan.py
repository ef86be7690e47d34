"""Reads one log of any size. Three readers each take their own messages, in the log's order."""

from __future__ import annotations

import heapq
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter

from ..._model.errors import InputError
from ..files import InputFile
from . import launchers, output, watchdog
from .entries import Item, LaterProgress, LaunchNotes, Log, LogEntry
from .passages import passages
from .speakers import NOBODY, owner_of

_MOST_ITEMS = 1 << 19
_MOST_SURVIVED = 256
_OFFSET = itemgetter(0)
_KEYWORDS = (*watchdog.KEYWORDS, *launchers.KEYWORDS, *output.KEYWORDS)


def scan(source: InputFile) -> Log:
    log = Log(source.name, binary=b"\0" in source.head)
    lines = output.OutputReader(log)
    watchdogs = watchdog.WatchdogReader(log)
    launcher = launchers.LauncherReader(log)
    next_thinning = 4 * _MOST_SURVIVED
    for passage in passages(_chunks(source, log), _KEYWORDS):
        # A passage may have very many lines, so their steps are made only as they are taken.
        messages = sorted(chain(watchdogs.steps(passage), launcher.steps(passage)), key=_OFFSET)
        for _, step in heapq.merge(lines.steps(passage), messages, key=_OFFSET):
            step()
        if len(log.items) > next_thinning:
            log.items = _thinned(log.items)
            next_thinning = min(2 * len(log.items) + 4 * _MOST_SURVIVED, _MOST_ITEMS)
        if len(log.items) > _MOST_ITEMS:
            raise InputError(f"{source.name} has over {_MOST_ITEMS} messages about failures")
    log.items = _thinned(log.items)
    _name_by_file(log)
    return log


def _chunks(source: InputFile, log: Log) -> Iterator[bytes]:
    for chunk in source.chunks():
        log.blank = log.blank and not chunk.strip()
        yield chunk


def _thinned(items: list[Item]) -> list[Item]:
    """Drop the entries that cannot matter, so that memory stays flat.

    A job may log an exception at every step. Only the latest of those can have ended it.
    """
    kept: list[Item] = []
    survived = 0
    for item in reversed(items):
        if isinstance(item, LogEntry):
            if item.void:
                continue
            if item.progress is LaterProgress.LONG:
                survived += 1
                if survived > _MOST_SURVIVED:
                    continue
        kept.append(item)
    return kept[::-1]


def _name_by_file(log: Log) -> None:
    """Give the lines that have no prefix to the rank that the file is named after."""
    owner = owner_of(log.name)
    if owner == NOBODY:
        return
    for item in log.items:
        if isinstance(item, LogEntry) and item.speaker._replace(pid=None) == NOBODY:
            item.speaker = owner._replace(pid=item.speaker.pid)
        elif isinstance(item, LaunchNotes) and NOBODY in item.final_outputs:
            item.final_outputs[owner] = item.final_outputs.pop(NOBODY)

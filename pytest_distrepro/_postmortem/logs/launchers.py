"""Reads what launchers say about a job as a whole: its start, its size and torchrun's summary."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial

from ..._model.events import Event, Sign
from .blanks import unwrapped
from .facts import Log, Said
from .passages import AFTER, Word
from .speakers import Speaker, seconds
from .watchdog import loose

WORDS = (
    *map(Word, (b"ChildFailed", b"OMP_NUM_", b"attempts left", b"Root Cause", b"local_rank: ")),
    *map(Word, (b"closing signal", b"--standalone", b"dist_world_size", b"world_rank=")),
    Word(b"processes registered", AFTER // 4),
)
_GAP = r"(?s:.{0,140}?)"
_PATTERNS = {
    # torch/distributed/elastic/multiprocessing/errors/__init__.py
    "failure": r"(?:`time :`\d{4}-(?P<month>\d\d)-(?P<day>\d\d)_(?P<h>\d\d):(?P<m>\d\d):(?P<s>\d\d)"
    rf"{_GAP})?(?:`host :`(?P<host>[\w.-]{{0,80}}){_GAP})?`rank :`%rank%`(local_rank:`%local%`)`"
    rf"{_GAP}`exitcode :`%code%`(pid:`%pid%`)`",
    "start": r"Setting\s+OMP_NUM_THREADS|attempts\s+left;\s+will\s+restart",
    "stopping": r"Sending\s+process\s+(?P<pid>\d{1,9})\s+closing\s+signal",
    "one_node": r"--standalone\b",
    # DeepSpeed's launcher, and Lightning
    "size": r"(?:dist_world_size=|registered\.\s+Starting\s+with\s+)(?P<size>\d{1,9})",
    # ray/train/_internal/backend_executor.py
    "worker": r"pid=(?P<pid>\d{1,9})\)\s+world_rank=(?P<rank>\d{1,9})",
}
_MESSAGES = {kind: re.compile(loose(pattern)) for kind, pattern in _PATTERNS.items()}
_ROOT_CAUSE = re.compile(r"Root\s+Cause")


class LauncherReader:
    def __init__(self, log: Log) -> None:
        self._log = log

    def steps(self, text: str) -> Iterator[tuple[int, Callable[[], None]]]:
        for kind, pattern in _MESSAGES.items():
            take = getattr(self, f"_on_{kind}")
            yield from ((match.start(), partial(take, match)) for match in pattern.finditer(text))

    def _on_failure(self, match: re.Match[str]) -> None:
        rank, local, code, pid = (
            int("".join(match[name].split())) for name in ("rank", "local", "code", "pid")
        )
        before = match.string[max(0, match.start() - 250) : match.start()]
        first = bool(_ROOT_CAUSE.search(before.rpartition("exitcode")[2]))
        time, host = seconds(match) if match["month"] else None, match["host"] or ""
        event = Event(Sign.EXITED, exit_code=unwrapped(code), time=time, noticed_first=first)
        speaker = Speaker(rank if rank >= 0 else None, local=local, pid=pid, host=host)
        self._log.note(Said(event, speaker))

    def _on_start(self, match: re.Match[str]) -> None:
        """Each node of a job prints this, so it begins another attempt only after a death."""
        log = self._log
        for said in reversed(log.said):
            if said.attempt != log.attempt:
                return
            if said.event.sign in (Sign.EXITED, Sign.STOPPED):
                log.attempt += 1
                return

    def _on_stopping(self, match: re.Match[str]) -> None:
        self._log.launch().workers.add(int(match["pid"]))

    def _on_one_node(self, match: re.Match[str]) -> None:
        self._log.launch().one_node = True

    def _on_size(self, match: re.Match[str]) -> None:
        self._log.launch().group_sizes["0"] = int(match["size"])

    def _on_worker(self, match: re.Match[str]) -> None:
        launch, rank = self._log.launch(), int(match["rank"])
        launch.ranks[int(match["pid"])] = rank
        launch.highest_rank = max(launch.highest_rank, rank)

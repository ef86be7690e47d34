"""Reads what launchers say about a job as a whole: its start, its size and torchrun's summary."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial

from ..._model.events import LogEvent, LogEventKind
from .blanks import exit_code_of
from .clock import seconds
from .entries import LaunchBoundary, Log, LogEntry
from .passages import AFTER, LOOK_BACK, Keyword, Passage
from .speakers import Speaker
from .watchdog import loose

KEYWORDS = (
    Keyword(b"ChildFailed", before=LOOK_BACK),
    Keyword(b"closing signal", before=LOOK_BACK),
    Keyword(b"Killing subprocess", before=LOOK_BACK),
    Keyword(b"Root Cause"),
    Keyword(b"local_rank: "),
    Keyword(b"OMP_NUM_"),
    Keyword(b"attempts left"),
    Keyword(b"nohup: "),
    Keyword(b"WORLD INFO DICT"),
    Keyword(b"--standalone"),
    Keyword(b"dist_world_size"),
    Keyword(b"world_rank="),
    Keyword(b"processes registered", AFTER // 4),
)
_GAP = r"(?s:.{0,140}?)"
_PATTERNS = {
    # torch/distributed/elastic/multiprocessing/errors/__init__.py
    "failure": r"(?:`time :`\d{4}-(?P<month>\d\d)-(?P<day>\d\d)_(?P<h>\d\d):(?P<m>\d\d):(?P<s>\d\d)"
    rf"{_GAP})?(?:`host :`(?P<host>[\w.-]{{0,80}}){_GAP})?`rank :`%rank%`(local_rank:`%local%`)`"
    rf"{_GAP}`exitcode :`%code%`(pid:`%pid%`)`",
    "summary": r"ChildFailedError:",
    "torchrun": r"Setting\s+OMP_NUM_THREADS",
    # A restart by torchrun, the shell, and DeepSpeed's launcher
    "start": r"attempts\s+left;\s+will\s+restart|\bnohup: |WORLD\s+INFO\s+DICT",
    "stopping": r"Sending\s+process\s+(?P<pid>\d{1,9})\s+closing\s+signal",
    "one_node": r"--standalone\b",
    "all_nodes": r"srun: |slurmstepd|mpirun |mpiexec ",
    "gloo": r"gloo/transport|\[Gloo\]|ProcessGroupGloo",
    # DeepSpeed's launcher, and Lightning
    "size": r"(?:dist_world_size=|registered\.\s+Starting\s+with\s+)(?P<size>\d{1,9})",
    # ray/train/_internal/backend_executor.py
    "worker": r"pid=(?P<pid>\d{1,9})\)\s+world_rank=(?P<rank>\d{1,9})",
}
_MESSAGES = {name: re.compile(loose(pattern)) for name, pattern in _PATTERNS.items()}
_ROOT_CAUSE = re.compile(r"Root\s+Cause")


class LauncherReader:
    """The message `name` in `_PATTERNS` is taken by the method `_on_name`."""

    def __init__(self, log: Log) -> None:
        self._log = log

    def steps(self, passage: Passage) -> Iterator[tuple[int, Callable[[], None]]]:
        """Yield where each message begins, and a function that takes it in."""
        for name, pattern in _MESSAGES.items():
            take = getattr(self, f"_on_{name}")
            for match in pattern.finditer(passage.text):
                yield match.start(), partial(take, match)

    def _on_failure(self, match: re.Match[str]) -> None:
        names = "rank", "local", "code", "pid"
        rank, local, code, pid = (int("".join(match[name].split())) for name in names)
        before = match.string[max(0, match.start() - 250) : match.start()]
        since_previous_row = before.rpartition("exitcode")[2]
        event = LogEvent(
            LogEventKind.EXITED,
            exit_code=exit_code_of(code),
            time=seconds(match) if match["month"] else None,
            noticed_first=bool(_ROOT_CAUSE.search(since_previous_row)),
        )
        host = match["host"] or ""
        speaker = Speaker(rank if rank >= 0 else None, local=local, pid=pid, host=host)
        self._log.add(LogEntry(event, speaker))

    def _on_summary(self, match: re.Match[str]) -> None:
        self._log.add_boundary(LaunchBoundary.SUMMARY)

    def _on_start(self, match: re.Match[str]) -> None:
        self._log.add_boundary(LaunchBoundary.START)

    def _on_torchrun(self, match: re.Match[str]) -> None:
        self._log.add_boundary(LaunchBoundary.START)
        self._log.notes().starts += 1

    def _on_stopping(self, match: re.Match[str]) -> None:
        self._log.notes().stopped.add(int(match["pid"]))

    def _on_one_node(self, match: re.Match[str]) -> None:
        self._log.notes().one_node = True

    def _on_all_nodes(self, match: re.Match[str]) -> None:
        self._log.notes().all_nodes = True

    def _on_gloo(self, match: re.Match[str]) -> None:
        self._log.notes().uses_gloo = True

    def _on_size(self, match: re.Match[str]) -> None:
        self._log.notes().group_sizes["0"] = int(match["size"])

    def _on_worker(self, match: re.Match[str]) -> None:
        notes, rank = self._log.notes(), int(match["rank"])
        notes.ranks[int(match["pid"])] = rank
        notes.highest_rank = max(notes.highest_rank, rank)

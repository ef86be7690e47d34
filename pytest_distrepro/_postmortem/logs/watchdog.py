"""Reads what torch's NCCL watchdog says about each rank's calls, and what NCCL says of itself.

A terminal may wrap a message inside any word: each message has two telling words, and its pattern
allows white space between any two characters.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ..._model.records import UNKNOWN_OP, Frame
from ..calls import plain_op, users_stack
from .facts import UNNUMBERED, Log, Report, Warned
from .passages import AFTER, BEFORE, BLOCK, Word
from .speakers import seconds

_NO_NUMBER = 1 << 62  # torch prints -1 as an unsigned number.
_SETTING = rb"\s+(?:version|INFO\s+(?:Using\s+network|NET/(?:OFI|Plugin)|\S*[cC]omm\S* ))"
WORDS = (
    *map(Word, (b"WorkNCCL", b"OpType", b"enqueued", b"ProcessGroupNCCL.cpp")),
    Word(b"NCCL", AFTER // 4, then=re.compile(_SETTING)),
    Word(b"NCCL WARN", AFTER // 4, floods=True),
    Word(b"best knowledge", BLOCK),
    Word(b"Snapshot of", BLOCK),
    Word(b"failed collective:", BLOCK),
)


def loose(pattern: str) -> str:
    """Text in backquotes may be wrapped anywhere. `%name%` is a number, which may be as well."""
    pattern = re.sub(
        "`(.*?)`",
        lambda text: "".join(rf"{re.escape(c)}\s*+" for c in text[1].replace(" ", "")),
        pattern,
    )
    return re.sub(r"%(\w+)%", r"(?P<\1>-?(?:\\s*+\\d){1,20})\\s*+", pattern)


_PREFIX = r"(?:(?!SeqNum)[^\n]){0,80}?"  # A launcher's, on the next line of a message.
_RANKS = r"[\d,\s]+"
_PATTERNS = {
    "work": rf"`WorkNCCL(`(?:`SeqNum=`%seq%`,`{_PREFIX})?`OpType=`(?P<op>[A-Z_\s]{{3,80}})[,)]\s*+"
    rf"(?:{_PREFIX}`NumelIn=`%numel_in%`,`{_PREFIX}`NumelOut=`%numel_out%[,)]\s*+)?"
    rf"(?:{_PREFIX}`Timeout(ms)=`%timeout%`)`"
    r"(?:`ran for`%ran%`m`|(?P<error>`raised`))?)?",
    "status": r"`ast enqueued`(?:`NCCL`)?`work:`%enqueued%`,`"
    r"(?:`last started work:`[^,]{1,60},\s*)?"
    r"(?:`last completed`(?:`NCCL work:`%completed%`.`|`work:`\s*(?P<done>\d{1,18})))?",
    "group": r"`ProcessGroupNCCL initialization options: size:`%size%`,`",
    "stack": r"`Stack trace of the failed collective:`",
    "desync": r"`[`%reporter%`] Timeout at collective:`"
    r"(?P<op>[A-Z_\s]{3,80})`, #`(?P<seq>\d{1,18})",
    "lagging": rf"`[`(?P<ranks>{_RANKS})`]`(?:`joined but did`[^#]{{,40}}`#`%started%`(`"
    rf"|`finished collective #`%finished%`,`|`are the lagging ranks`)",
    "snapshot": r"`#`%seq%(?:`started`|`finished`)`ranks:`",
    "state": rf"`[`(?P<ranks>{_RANKS})`]`(?P<verb>started|finished)\s+(?P<op>[A-Z_]{{3,40}})",
    "launch": r"ChildFailedError|Setting\s+OMP_NUM_THREADS",
    "warning": r"NCCL\s+WARN\s+(?P<text>[^\n\r]{1,200})",
    "nccl": r"NCCL\s+version:?\s+(?P<value>\d+\.\d+\.\d+(?:\+[a-z]+\d+\.\d+)?)",
    "network": r"INFO\s+Using\s+network\s+(?P<value>(?:AWS\s+)?[\w-]+)",
    "plugin": r"NET/OFI\s+(?:Initializing|Using)\s+(?P<value>aws-ofi-nccl\s+[\w.-]+)",
    "loaded": r"NET/Plugin\s*:\s+Loaded\s+net\s+plugin\s+(?P<value>[\w -]{1,60}\(v\d+\))",
    "nranks": r"rank\s+\d+\s+n[rR]anks\s+(?P<size>\d{1,9})\s",
}
_MESSAGES = {kind: re.compile(loose(pattern)) for kind, pattern in _PATTERNS.items()}
# What stands before a message, once its white space is removed.
_HEAD = re.compile(
    r"(?=\[)(?:\[rank(?P<rank>\d{1,9})\]:?(?:[\w.]+Error:)?)?"
    r"(?:\[?[EWI](?:(?P<month>\d\d?)(?P<day>\d\d)(?P<h>\d\d):(?P<m>\d\d):(?P<s>\d\d))?"
    r"[\w./]*:\d+\])?(?:what\(\):)?"
    r"(?:\[PG(?:ID\d+PG)?(?:GUID)?(?P<group>\w+?)(?:\((?P<label>[^\]]*)\))?Rank(?P<member>\d{1,9})\])?"
    r"(?P<echo>(?:\[Rank\d+\])?[A-Za-z]*terminatedwithexception:)?"
    r"(?:\[Rank(?P<local>\d{1,9})\])?(?P<words>[^\[\]]{0,200})\Z"
)
_AT_WORK = re.compile(r"work(?:sequenceid)?:(\d{1,18})\D*\Z")
_HOST = re.compile(r"([\w.-]{1,80}):\d+:\d+ +\[\d+\] +(?:\S+ +)?\Z")
_FRAME = re.compile(r"#(\d{1,4}) +(\S+) +from +(.+):(\d{1,9})\s*$")
_SETTINGS = {"nccl": "nccl", "network": "network", "plugin": "plugin", "loaded": "plugin"}


def _number(text: str | None) -> int | None:
    number = int("".join(text.split())) if text else -1
    return number if 0 <= number < _NO_NUMBER else None


class WatchdogReader:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._launch = 0
        self._timeouts: dict[tuple[int | None, int | None, int | None], Report] = {}
        self._latest: dict[int | None, Report] = {}  # By rank within the group.
        self._witness = Report()
        self._hearsay: set[tuple[object, ...]] = set()
        self._snapshot_number: int | None = None

    def steps(self, text: str) -> Iterator[tuple[int, Callable[[], None]]]:
        """Where each message begins, and what takes it in. They are to be called in order."""
        for kind, pattern in _MESSAGES.items():
            if kind in _SETTINGS:
                take = partial(self._on_setting, _SETTINGS[kind])
            else:
                take = getattr(self, f"_on_{kind}")
            yield from ((match.start(), partial(take, match)) for match in pattern.finditer(text))

    def _on_setting(self, name: str, match: re.Match[str]) -> None:
        self._log.launch().settings.setdefault(name, {})[" ".join(match["value"].split())] = None

    def _report(self) -> Report:
        log = self._log
        position = len(log.reports)
        return Report(launch=self._launch, file=log.name, position=position, attempt=log.attempt)

    def _speaker(self, match: re.Match[str]) -> tuple[Report, str]:
        """Who printed a message, and the words between its prefixes and the match."""
        before = "".join(match.string[max(0, match.start() - BEFORE) : match.start()].split())
        report = self._report()
        if not (head := _HEAD.search(before)):
            return report, before[-200:]
        report.rank, report.local = _number(head["rank"]), _number(head["local"] or head["member"])
        report.group, report.label = head["group"], head["label"] or ""
        report.echo = bool(head["echo"])
        if head["day"]:
            report.time = seconds(head)
        return report, head["words"]

    def _on_work(self, match: re.Match[str]) -> None:
        report, words = self._speaker(match)
        report.stuck, report.ran = _number(match["seq"]), _number(match["ran"])
        report.sizes = _number(match["numel_in"]), _number(match["numel_out"])
        report.op = plain_op("".join(match["op"].split()))
        report.timeout = (_number(match["timeout"]) or 0) / 1000
        report.timed_out, report.interrupted = True, bool(match["error"])
        report.echo |= not words.endswith("timeout:")
        if match["seq"] is None:
            report.stuck, report.numbered = UNNUMBERED, False
        if report.stuck is None:
            return
        key = report.rank, report.local, report.stuck
        first = self._timeouts.get(key)
        if first and (first.work == report.work or (report.echo and report.ran is None)):
            first.group, first.label = first.group or report.group, first.label or report.label
            if report.echo or (first.time, first.launch) == (report.time, report.launch):
                return
        self._timeouts[key] = self._latest[report.local] = self._witness = report
        self._log.reports.append(report)

    def _on_status(self, match: re.Match[str]) -> None:
        report, words = self._speaker(match)
        if report.local is None:
            return
        report.issued = _number(match["enqueued"]) or 0
        report.completed = _number(match["completed"] or match["done"])
        if at_work := _AT_WORK.search(words):
            report.stuck = int(at_work[1])
            timeout = self._timeouts.get((report.rank, report.local, report.stuck))
            if timeout and timeout.group in (None, report.group):
                timeout.group, timeout.label = report.group, report.label
                timeout.issued, timeout.completed = report.issued, report.completed
                return
        elif match["completed"] is None:
            return
        elif (report.completed or 0) < report.issued:
            report.stuck = (report.completed or 0) + 1
        self._log.reports.append(report)

    def _on_group(self, match: re.Match[str]) -> None:
        report, _ = self._speaker(match)
        start = self._log.launch()
        start.highest_rank = max(start.highest_rank, report.rank or 0)
        if report.group is not None:
            start.group_sizes[report.group] = _number(match["size"]) or 0

    def _on_nranks(self, match: re.Match[str]) -> None:
        start = self._log.launch()
        start.largest_group = max(start.largest_group, int(match["size"]))

    def _on_launch(self, match: re.Match[str]) -> None:
        self._launch += 1

    def _on_warning(self, match: re.Match[str]) -> None:
        if (key := (len(self._log.reports), self._launch)) not in self._log.warnings:
            host = _HOST.search(match.string[max(0, match.start() - 200) : match.start()])
            text = " ".join(match["text"].split())
            self._log.warnings[key] = Warned(host[1] if host else "", text, *key)

    def _on_stack(self, match: re.Match[str]) -> None:
        speaker, _ = self._speaker(match)
        frames: list[Frame] = []
        for line in filter(None, match.string[match.end() :][:BLOCK].splitlines()):
            frame = _FRAME.search(line[-1000:])
            if not frame or int(frame[1]) != len(frames):
                break
            frames.append(Frame(frame[3], int(frame[4]), frame[2]))
        for report in reversed(self._log.reports[-BEFORE:]):
            if report.timed_out and report.rank == speaker.rank is not None:
                report.stack = users_stack(frames)
                break

    def _on_desync(self, match: re.Match[str]) -> None:
        local = _number(match["reporter"])
        self._witness = self._latest.get(local) or Report(local=local)
        number = int(match["seq"])
        self._hear([local], number, number, plain_op("".join(match["op"].split())))

    def _on_lagging(self, match: re.Match[str]) -> None:
        started = _number(match["started"])
        self._hear(_ranks(match), started, started or _number(match["finished"]) or 0)

    def _on_snapshot(self, match: re.Match[str]) -> None:
        self._snapshot_number = _number(match["seq"])

    def _on_state(self, match: re.Match[str]) -> None:
        if (number := self._snapshot_number) is not None and (ranks := _ranks(match)):
            stuck = number if match["verb"] == "started" else None
            self._hear(ranks, stuck, number, plain_op(match["op"]))
            highest = max(rank or 0 for rank in ranks)
            self._witness.group_size = max(self._witness.group_size or 0, highest + 1)

    def _hear(
        self, members: list[int | None], stuck: int | None, issued: int, op: str = UNKNOWN_OP
    ) -> None:
        """Every rank prints the whole desync report, so most of what it says is known already."""
        witness = self._witness
        claim = witness.group, witness.stuck, self._launch, stuck, issued, op, tuple(members)
        if claim not in self._hearsay:
            self._hearsay.add(claim)
            told = replace(self._report(), stuck=stuck, issued=issued, op=op, witness=witness)
            self._log.reports += (replace(told, local=member) for member in members)


def _ranks(match: re.Match[str]) -> list[int | None]:
    parts = "".join(match["ranks"].split()).split(",")
    return [int(part) for part in parts if 0 < len(part) < 10]

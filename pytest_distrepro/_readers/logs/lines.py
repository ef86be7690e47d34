"""Picks what torch and NCCL say about a hang out of a log of any size.

A log is mostly other output, so a few rare words are searched for at the speed of memory, and
only the text around them is parsed. A terminal may wrap a message inside any word: each message
has two such words, and its pattern allows white space between any two characters.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from ..._model.errors import InputError
from ..._model.records import UNKNOWN_OP, Frame
from ..calls import plain_op, users_stack
from ..files import Source
from .facts import Death, Launch, Log, Raised, Report, Warned

_MOST_REPORTS = 1 << 19
_BEFORE, _AFTER = 600, 800  # How far a message and its prefixes reach from one of its words.
_LONGEST_BLOCK = 1 << 20  # A desync report lists every rank.
_LONGEST_STACK = 1 << 14
_NO_NUMBER = 1 << 62  # torch prints -1 as an unsigned number.
_WORDS = (b"WorkNCCL", b"OpType", b"enqueued", b"ProcessGroupNCCL.cpp", b"ChildFailed", b"OMP_NUM_")
_ENDING_WORDS = (b"Root Cause", b"gloo/transport")
_BLOCK_WORDS = (b"knowledge", b"Snapshot")
_PHRASES = (
    re.compile(rb"NCCL\s+(?:version|INFO\s+(?:Using\s+network|NET/(?:OFI|Plugin)|\S*[cC]omm\S* ))"),
    re.compile(rb"\]: +[\w.]{0,80}(?:Error|Exception)\b"),
)
_COLOUR = re.compile(rb"\x1b\[[\d;?]*[A-Za-z]")
_STRAY = re.compile("[\ufffd\ufeff\u200b\x01-\x08\x0e-\x1f]")
_QUOTE_MARKS = re.compile(r"([\r\n]) *>[> ]*")
_DAYS_BEFORE = tuple(accumulate((0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30)))


def _loose(pattern: str) -> str:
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
    "work": rf"`WorkNCCL(SeqNum=`%seq%`,`{_PREFIX}`OpType=`(?P<op>[A-Z_\s]{{3,80}})[,)]\s*+"
    rf"(?:{_PREFIX}`NumelIn=`%numel_in%`,`{_PREFIX}`NumelOut=`%numel_out%[,)]\s*+)?"
    rf"(?:{_PREFIX}`Timeout(ms)=`%timeout%`)`(?:`ran for`%ran%`m`)?)?",
    "status": r"`ast enqueued`(?:`NCCL`)?`work:`%enqueued%`,`(?:`last completed NCCL work:`"
    r"%completed%`.`)?",
    "group": r"`ProcessGroupNCCL initialization options: size:`%size%`,`",
    "stack": r"`Stack trace of the failed collective:`",
    "desync": r"`[`%reporter%`] Timeout at collective:`"
    r"(?P<op>[A-Z_\s]{3,80})`, #`(?P<seq>\d{1,18})",
    "lagging": rf"`[`(?P<ranks>{_RANKS})`]`(?:`joined but did`[^#]{{,40}}`#`%started%`(`"
    rf"|`finished collective #`%finished%`,`|`are the lagging ranks`)",
    "snapshot": r"`#`%seq%(?:`started`|`finished`)`ranks:`",
    "state": rf"`[`(?P<ranks>{_RANKS})`]`(?P<verb>started|finished)\s+(?P<op>[A-Z_]{{3,40}})",
    "raised": r"\[rank(?P<rank>\d{1,9})\]: +(?:\w+\.)*(?P<type>\w*(?:Error|Exception))"
    r"(?::(?P<message>[^\n\r]{0,300})|(?=[\r\n]))",
    "launch": r"ChildFailedError|Setting\s+OMP_NUM_THREADS",
    "death": r"`Root Cause (first observed failure)`(?s:.{0,200}?)`time :`\d{4}-(?P<month>\d\d)-"
    r"(?P<day>\d\d)_(?P<h>\d\d):(?P<m>\d\d):(?P<s>\d\d)(?s:.{0,120}?)`host :`(?P<host>[\w.-]{0,80})"
    r"(?s:.{0,120}?)`rank :`%rank%`(`(?s:.{0,140}?)`exitcode :`%code%`(`",
    "warning": r"NCCL\s+WARN\s+(?P<text>[^\n\r]{1,200})",
    "heartbeat": r"`watchdog got stuck for`",
    "gloo": r"gloo/transport\S{0,80}\s+(?:`Timed out waiting`|`Connection closed`|`Read error`)",
    "nccl": r"NCCL\s+version:?\s+(?P<value>\d+\.\d+\.\d+(?:\+[a-z]+\d+\.\d+)?)",
    "network": r"INFO\s+Using\s+network\s+(?P<value>(?:AWS\s+)?[\w-]+)",
    "plugin": r"NET/OFI\s+(?:Initializing|Using)\s+(?P<value>aws-ofi-nccl\s+[\w.-]+)",
    "loaded": r"NET/Plugin\s*:\s+Loaded\s+net\s+plugin\s+(?P<value>[\w -]{1,60}\(v\d+\))",
    "nranks": r"rank\s+\d+\s+n[rR]anks\s+(?P<size>\d{1,9})\s",
}
_MESSAGES = {kind: re.compile(_loose(pattern)) for kind, pattern in _PATTERNS.items()}
# What stands before a message, once its white space is removed.
_HEAD = re.compile(
    r"(?=\[)(?:\[rank(?P<rank>\d{1,9})\]:?(?:[\w.]+Error:)?)?"
    r"(?:\[?[EWI](?:(?P<month>\d\d?)(?P<day>\d\d)(?P<h>\d\d):(?P<m>\d\d):(?P<s>\d\d))?"
    r"[\w./]*:\d+\])?(?:what\(\):)?"
    r"(?:\[PG(?:ID\d+PGGUID)?(?P<group>\w+?)(?:\((?P<label>[^\]]*)\))?Rank(?P<member>\d{1,9})\])?"
    r"(?P<echo>(?:\[Rank\d+\])?[A-Za-z]*terminatedwithexception:)?"
    r"(?:\[Rank(?P<local>\d{1,9})\])?(?P<words>[^\[\]]{0,200})\Z"
)
_AT_WORK = re.compile(r"work(?:sequenceid)?:(\d{1,18})\D*\Z")
_HOST = re.compile(r"([\w.-]{1,80}):\d+:\d+ +\[\d+\] +(?:\S+ +)?\Z")
_FRAME = re.compile(r"#(\d{1,4}) +(\S+) +from +(.+):(\d{1,9})\s*$")
_SYMPTOM = re.compile(r"NCCL|Dist\w+Error|SignalException|[cC]onnection|[tT]imed? ?out")
# The watchdog's own SIGABRT and the launcher's SIGTERM, also as a shell passes them on.
_CONSEQUENCES = (-6, -15, 134, 143)
_SETTINGS = {"nccl": "nccl", "network": "network", "plugin": "plugin", "loaded": "plugin"}


def scan(source: Source) -> Log:
    log = Log(source.name, binary=b"\0" in source.head)
    parser = _Parser(log)
    for text in _passages(source, log):
        parser.feed(text)
        if sum(map(len, (log.reports, log.raised, log.warnings, log.deaths))) > _MOST_REPORTS:
            raise InputError(f"{source.name} has over {_MOST_REPORTS} watchdog messages")
    return log


def _passages(source: Source, log: Log) -> Iterator[str]:
    """The stretches of the log around its telling words, with none cut where two chunks meet."""
    carried = b""
    chunks = source.chunks()
    while (chunk := next(chunks, b"")) or carried:
        log.length += len(chunk.strip()) if len(chunk) < _BEFORE else len(chunk)
        data = carried + chunk.replace(b"\0", b"")
        data = _COLOUR.sub(b"", data) if b"\x1b" in data else data
        keep = max(0, len(data) - _BEFORE - _AFTER) if chunk else len(data)
        for start, end in _spans(data):
            if chunk and end > keep:
                keep = min(keep, start)
                if len(data) - start < 4 * _LONGEST_BLOCK:
                    break
                # One long passage: cut it before a line that begins a message.
                late = len(data) - _LONGEST_BLOCK
                end = keep = max(data.rfind(b"\n", start, late), late - _LONGEST_STACK)
                yield _text(data[start:end])
                break
            yield _text(data[start:end])
        carried = data[keep:]


def _text(data: bytes) -> str:
    text = _STRAY.sub("", data.decode(errors="replace"))
    return _QUOTE_MARKS.sub(r"\1", text) if ">" in text else text


def _spans(data: bytes) -> list[tuple[int, int]]:
    reaches = [
        (found.start(), _AFTER // 4) for phrase in _PHRASES for found in phrase.finditer(data)
    ]
    at = data.find(b"NCCL WARN")
    while at >= 0:  # Only a run's first warning is wanted, and they may come in floods.
        reaches.append((at, _AFTER // 4))
        at = data.find(b"NCCL WARN", at + 4 * _LONGEST_STACK)
    words = dict.fromkeys(_WORDS + _ENDING_WORDS, _AFTER)
    words |= dict.fromkeys(_BLOCK_WORDS, _LONGEST_STACK)
    for word, reach in {**words, b"failed collective:": _LONGEST_STACK}.items():
        at = data.find(word)
        while at >= 0:
            if word not in _BLOCK_WORDS or b" - " in data[max(0, at - 40) : at]:
                reaches.append((at, reach))
            at = data.find(word, at + 1)
    spans: list[tuple[int, int]] = []
    for at, reach in sorted(reaches):
        start, end = max(0, at - _BEFORE), at + reach
        line_end = data.find(b"\n", end, end + (_LONGEST_BLOCK if reach > _AFTER else _AFTER))
        end = max(end, line_end + 1)
        if spans and start <= spans[-1][1]:
            start, end = spans[-1][0], max(end, spans.pop()[1])
        spans.append((start, end))
    return spans


def _number(text: str | None) -> int | None:
    number = int("".join(text.split())) if text else -1
    return number if 0 <= number < _NO_NUMBER else None


def _seconds(stamp: re.Match[str]) -> int:
    day = _DAYS_BEFORE[(int(stamp["month"]) - 1) % 12] + int(stamp["day"])
    return ((day * 24 + int(stamp["h"])) * 60 + int(stamp["m"])) * 60 + int(stamp["s"])


class _Parser:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._launch = 0
        self._timeouts: dict[tuple[int | None, int | None, int | None], Report] = {}
        self._latest: dict[int | None, Report] = {}  # By rank within the group.
        self._witness = Report()
        self._hearsay: set[tuple[object, ...]] = set()
        self._snapshot_number: int | None = None

    def feed(self, text: str) -> None:
        found = [
            (match.start(), kind, match)
            for kind, pattern in _MESSAGES.items()
            for match in pattern.finditer(text)
        ]
        for _, kind, match in sorted(found, key=lambda each: each[0]):
            if kind in _SETTINGS:
                values = self._start().settings.setdefault(_SETTINGS[kind], {})
                values[" ".join(match["value"].split())] = None
            else:
                getattr(self, f"_on_{kind}")(match)

    def _start(self) -> Launch:
        return self._log.launches.setdefault(len(self._log.reports), Launch())

    def _speaker(self, match: re.Match[str]) -> tuple[Report, str]:
        """Who printed a message, and the words between its prefixes and the match."""
        before = "".join(match.string[max(0, match.start() - _BEFORE) : match.start()].split())
        if not (head := _HEAD.search(before)):
            return Report(launch=self._launch), before[-200:]
        report = Report(
            rank=_number(head["rank"]),
            local=_number(head["local"] or head["member"]),
            group=head["group"],
            label=head["label"] or "",
            echo=bool(head["echo"]),
            launch=self._launch,
        )
        if head["day"]:
            report.time = _seconds(head)
        return report, head["words"]

    def _on_work(self, match: re.Match[str]) -> None:
        report, words = self._speaker(match)
        report.stuck, report.ran = _number(match["seq"]), _number(match["ran"])
        report.sizes = _number(match["numel_in"]), _number(match["numel_out"])
        report.op = plain_op("".join(match["op"].split()))
        report.timeout = (_number(match["timeout"]) or 0) / 1000
        report.timed_out = True
        report.echo |= not words.endswith("timeout:")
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
        if at_work := _AT_WORK.search(words):
            report.stuck = int(at_work[1])
            timeout = self._timeouts.get((report.rank, report.local, report.stuck))
            if timeout and timeout.group in (None, report.group):
                timeout.group, timeout.label = report.group, report.label
                timeout.issued = report.issued
                return
        elif match["completed"] is None:
            return
        elif (completed := _number(match["completed"]) or 0) < report.issued:
            report.stuck = completed + 1
        self._log.reports.append(report)

    def _on_group(self, match: re.Match[str]) -> None:
        report, _ = self._speaker(match)
        start = self._start()
        start.highest_rank = max(start.highest_rank, report.rank or 0)
        if report.group is not None:
            start.group_sizes[report.group] = _number(match["size"]) or 0

    def _on_nranks(self, match: re.Match[str]) -> None:
        start = self._start()
        start.largest_group = max(start.largest_group, int(match["size"]))

    def _on_launch(self, match: re.Match[str]) -> None:
        self._launch += 1

    def _on_raised(self, match: re.Match[str]) -> None:
        if not _SYMPTOM.search(match[0]):
            rank, message = int(match["rank"]), (match["message"] or "").strip()
            raised = Raised(rank, match["type"], message, len(self._log.reports), self._launch)
            self._log.raised[rank, self._launch] = raised

    def _on_death(self, match: re.Match[str]) -> None:
        rank, code = _number(match["rank"]), int("".join(match["code"].split()))
        if rank is not None and code not in _CONSEQUENCES:
            self._log.deaths.append(Death(rank, code, match["host"], _seconds(match)))

    def _on_warning(self, match: re.Match[str]) -> None:
        if (key := (len(self._log.reports), self._launch)) not in self._log.warnings:
            host = _HOST.search(match.string[max(0, match.start() - 200) : match.start()])
            text = " ".join(match["text"].split())
            self._log.warnings[key] = Warned(host[1] if host else "", text, *key)

    def _on_heartbeat(self, match: re.Match[str]) -> None:
        self._log.signs.add("heartbeat")

    def _on_gloo(self, match: re.Match[str]) -> None:
        self._log.signs.add("gloo")

    def _on_stack(self, match: re.Match[str]) -> None:
        speaker, _ = self._speaker(match)
        frames: list[Frame] = []
        for line in filter(None, match.string[match.end() :][:_LONGEST_STACK].splitlines()):
            frame = _FRAME.search(line[-1000:])
            if not frame or int(frame[1]) != len(frames):
                break
            frames.append(Frame(frame[3], int(frame[4]), frame[2]))
        for report in reversed(self._log.reports[-_BEFORE:]):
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
            told = Report(stuck=stuck, issued=issued, op=op, witness=witness, launch=self._launch)
            self._log.reports += (replace(told, local=member) for member in members)


def _ranks(match: re.Match[str]) -> list[int | None]:
    parts = "".join(match["ranks"].split()).split(",")
    return [int(part) for part in parts if 0 < len(part) < 10]

"""Reads what torch's NCCL watchdog says about each rank's calls, and what NCCL says of itself.

A terminal may wrap a message inside any word: each message has two keywords, and its pattern
allows white space between any two characters.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial

from ..._model.records import UNKNOWN_OP, Frame
from ..calls import plain_op, users_stack
from .clock import seconds
from .entries import UNNUMBERED, GroupProgress, Log, NcclWarning
from .passages import AFTER, BEFORE, BLOCK, Keyword, Passage

_NO_NUMBER = 1 << 62  # torch prints -1 as an unsigned number.
_SETTING = rb"\s+(?:version|INFO\s+(?:Using\s+network|NET/(?:OFI|Plugin)|\S*[cC]omm\S* ))"
KEYWORDS = (
    *map(Keyword, (b"WorkNCCL", b"OpType", b"enqueued", b"ProcessGroupNCCL.cpp")),
    Keyword(b"NCCL", AFTER // 4, then=re.compile(_SETTING)),
    Keyword(b"NCCL WARN", AFTER // 4, floods=True),
    Keyword(b"best knowledge", BLOCK),
    Keyword(b"Snapshot of", BLOCK),
    Keyword(b"failed collective:", BLOCK),
)


def loose(pattern: str) -> str:
    """Return a pattern in which text in backquotes, and each number `%name%`, may be wrapped."""
    pattern = re.sub(
        "`(.*?)`",
        lambda text: "".join(rf"{re.escape(c)}\s*+" for c in text[1].replace(" ", "")),
        pattern,
    )
    return re.sub(r"%(\w+)%", r"(?P<\1>-?(?:\\s*+\\d){1,20})\\s*+", pattern)


_PREFIX = r"(?:(?!SeqNum)[^\n]){0,80}?"  # A launcher's prefix, on the next line of a message.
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
    "warning": r"NCCL\s+WARN\s+(?P<text>[^\n\r]{1,200})",
    "nccl": r"NCCL\s+version:?\s+(?P<value>\d+\.\d+\.\d+(?:\+[a-z]+\d+\.\d+)?)",
    "network": r"INFO\s+Using\s+network\s+(?P<value>(?:AWS\s+)?[\w-]+)",
    "plugin": r"NET/OFI\s+(?:Initializing|Using)\s+(?P<value>aws-ofi-nccl\s+[\w.-]+)",
    "loaded": r"NET/Plugin\s*:\s+Loaded\s+net\s+plugin\s+(?P<value>[\w -]{1,60}\(v\d+\))",
    "nranks": r"rank\s+(?P<place>\d{1,9})\s+n[rR]anks\s+(?P<size>\d{1,9})\s",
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
    """Reads one log's messages from the watchdog and from NCCL, and adds what they say to it.

    The message `name` in `_PATTERNS` is taken by the method `_on_name`, or is a setting. One
    timeout is told in several messages, so the reader keeps the timeouts that it has seen, and
    later messages fill in their group, their status and their stack.
    """

    def __init__(self, log: Log) -> None:
        self._log = log
        # By rank, place and op number: the timeout, and how many boundaries came before it.
        self._timeouts: dict[tuple[int | None, ...], tuple[GroupProgress, int]] = {}
        self._latest_by_place: dict[int | None, GroupProgress] = {}
        self._latest_by_rank: dict[int | None, GroupProgress] = {}
        # These are for the desync report that is being read.
        self._witness = GroupProgress()
        self._claims: set[tuple[object, ...]] = set()
        self._snapshot_number: int | None = None

    def steps(self, passage: Passage) -> Iterator[tuple[int, Callable[[], None]]]:
        """Yield where each message begins, and a function that takes it in."""
        for name, pattern in _MESSAGES.items():
            if name in _SETTINGS:
                take = partial(self._on_setting, _SETTINGS[name])
            else:
                take = getattr(self, f"_on_{name}")
            for match in pattern.finditer(passage.text):
                yield match.start(), partial(take, match)

    def _on_setting(self, name: str, match: re.Match[str]) -> None:
        value = " ".join(match["value"].split())
        self._log.notes().settings.setdefault(name, {})[value] = None

    def _on_work(self, match: re.Match[str]) -> None:
        report, words = _read_prefixes(match)
        report.stuck = _number(match["seq"])
        report.ran = _number(match["ran"])
        report.sizes = _number(match["numel_in"]), _number(match["numel_out"])
        report.op = plain_op("".join(match["op"].split()))
        report.timeout = (_number(match["timeout"]) or 0) / 1000
        report.timed_out = True
        report.interrupted = bool(match["error"])
        report.echo |= not words.endswith("timeout:")
        if match["seq"] is None:
            report.stuck = UNNUMBERED
            report.numbered = False
        if report.stuck is None:
            return

        key = report.rank, report.place, report.stuck
        first, boundaries = self._timeouts.get(key, (None, 0))
        if first and (first.work == report.work or (report.echo and report.ran is None)):
            # A repeat may name the group where the first message did not.
            first.group = first.group or report.group
            first.label = first.label or report.label
            if report.echo or (first.time, boundaries) == (report.time, self._log.boundaries):
                return
        self._timeouts[key] = report, self._log.boundaries
        self._latest_by_place[report.place] = self._latest_by_rank[report.rank] = report
        self._witness = report
        self._log.add(report)

    def _on_status(self, match: re.Match[str]) -> None:
        report, words = _read_prefixes(match)
        if report.place is None:
            return
        report.issued = _number(match["enqueued"]) or 0
        report.completed = _number(match["completed"] or match["done"])
        if at_work := _AT_WORK.search(words):
            report.stuck = int(at_work[1])
            timeout, _ = self._timeouts.get((report.rank, report.place, report.stuck), (None, 0))
            if timeout and timeout.group in (None, report.group):
                timeout.group, timeout.label = report.group, report.label
                timeout.issued, timeout.completed = report.issued, report.completed
                return
        elif match["completed"] is None:
            return
        elif (report.completed or 0) < report.issued:
            report.stuck = (report.completed or 0) + 1
        self._log.add(report)

    def _on_group(self, match: re.Match[str]) -> None:
        report, _ = _read_prefixes(match)
        notes = self._log.notes()
        if report.rank is not None:
            notes.highest_rank = max(notes.highest_rank, report.rank)
            notes.heard.add(report.rank)
        if report.group is not None:
            notes.group_sizes[report.group] = _number(match["size"]) or 0

    def _on_nranks(self, match: re.Match[str]) -> None:
        notes = self._log.notes()
        size = int(match["size"])
        # A place is a rank only in the largest group, which is taken for the world.
        if size > notes.largest_group:
            notes.largest_group = size
            notes.heard.clear()
        if size == notes.largest_group:
            notes.heard.add(int(match["place"]))

    def _on_warning(self, match: re.Match[str]) -> None:
        notes = self._log.notes()
        if notes.warning is None:
            host = _HOST.search(match.string[max(0, match.start() - 200) : match.start()])
            notes.warning = NcclWarning(host[1] if host else "", " ".join(match["text"].split()))

    def _on_stack(self, match: re.Match[str]) -> None:
        speaker, _ = _read_prefixes(match)
        if speaker.rank is None or speaker.rank not in self._latest_by_rank:
            return
        frames: list[Frame] = []
        for line in filter(None, match.string[match.end() : match.end() + BLOCK].splitlines()):
            frame = _FRAME.search(line[-1000:])
            if not frame or int(frame[1]) != len(frames):
                break
            frames.append(Frame(frame[3], int(frame[4]), frame[2]))
        self._latest_by_rank[speaker.rank].stack = users_stack(frames)

    def _on_desync(self, match: re.Match[str]) -> None:
        place = _number(match["reporter"])
        self._witness = self._latest_by_place.get(place) or GroupProgress(place=place)
        number = int(match["seq"])
        self._add_claim([place], number, number, plain_op("".join(match["op"].split())))

    def _on_lagging(self, match: re.Match[str]) -> None:
        started = _number(match["started"])
        self._add_claim(_ranks(match), started, started or _number(match["finished"]) or 0)

    def _on_snapshot(self, match: re.Match[str]) -> None:
        self._snapshot_number = _number(match["seq"])

    def _on_state(self, match: re.Match[str]) -> None:
        if (number := self._snapshot_number) is not None and (ranks := _ranks(match)):
            stuck = number if match["verb"] == "started" else None
            self._add_claim(ranks, stuck, number, plain_op(match["op"]))
            highest = max(rank or 0 for rank in ranks)
            self._witness.group_size = max(self._witness.group_size or 0, highest + 1)

    def _add_claim(
        self, places: list[int | None], stuck: int | None, issued: int, op: str = UNKNOWN_OP
    ) -> None:
        """Add what a desync report says of some members, unless another rank has printed it."""
        witness = self._witness
        claim = witness.group, witness.stuck, self._log.boundaries, stuck, issued, op, tuple(places)
        if claim in self._claims:
            return
        self._claims.add(claim)
        for place in places:
            report = GroupProgress(place=place, stuck=stuck, issued=issued, op=op, witness=witness)
            self._log.add(report)


def _read_prefixes(match: re.Match[str]) -> tuple[GroupProgress, str]:
    """Return who printed a message and when, and the words between its prefixes and the match."""
    before = "".join(match.string[max(0, match.start() - BEFORE) : match.start()].split())
    head = _HEAD.search(before)
    if not head:
        return GroupProgress(), before[-200:]
    report = GroupProgress(
        rank=_number(head["rank"]),
        place=_number(head["local"] or head["member"]),
        group=head["group"],
        label=head["label"] or "",
        echo=bool(head["echo"]),
        time=seconds(head) if head["day"] else None,
    )
    return report, head["words"]


def _ranks(match: re.Match[str]) -> list[int | None]:
    parts = "".join(match["ranks"].split()).split(",")
    return [int(part) for part in parts if 0 < len(part) < 10]

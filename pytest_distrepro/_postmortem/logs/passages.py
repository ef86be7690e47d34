"""Finds the few stretches of a log that are worth parsing, at the speed of memory.

A log is mostly the same lines over and over, with other numbers in them. So each chunk is reduced
to its distinct lines, without their digits, and searched for keywords. Most chunks have none. In
the others, the text around each keyword is a *passage*. The end of the file is always one, since it
shows whether the job went on.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# These are distances in bytes from a keyword.
BEFORE = 600  # A message and its prefixes reach this far back.
AFTER = 800
LOOK_BACK = 5000  # A process's final output is looked for this far before its end.
BLOCK = 1 << 14  # A list of frames or ranks reaches this far.

_TAIL = 2000
_LONGEST_LINE = 1 << 20  # A desync report lists every rank.
_LONGEST_PREFIX = 1400
_CARRIED = LOOK_BACK + _LONGEST_PREFIX + AFTER
_COLOUR = re.compile(rb"\x1b\[[\d;?]*[A-Za-z]")
_STRAY = re.compile("[\ufffd\ufeff\u200b\x01-\x08\x0e-\x1f]")
_QUOTE_MARKS = re.compile(r"(\A|[\r\n]) *>[> ]*")


class Keyword(NamedTuple):
    """Text that is part of every message of some kind, and is rare in other output."""

    text: bytes  # It has no digit.
    after: int = AFTER
    then: re.Pattern[bytes] | None = None  # This must follow it, and may not ask for a digit.
    floods: bool = False  # It may fill the log, so one in a while is enough.
    before: int = BEFORE

    def offsets(self, data: bytes) -> Iterator[int]:
        offset = data.find(self.text)
        while offset >= 0:
            step = 1
            if not self.then or self.then.match(data, offset + len(self.text)):
                yield offset
                if self.floods:
                    step = 4 * BLOCK
            offset = data.find(self.text, offset + step)


class Passage(NamedTuple):
    text: str
    offset: int  # Roughly how many bytes of the log come before it.


def passages(chunks: Iterator[bytes], keywords: Iterable[Keyword]) -> Iterator[Passage]:
    """Yield the passages in order. One that spans two chunks is carried over, and stays whole."""
    carried = b""
    read = 0
    while (chunk := next(chunks, b"")) or carried:
        read += len(chunk)
        data = carried + chunk.replace(b"\0", b"")
        present = _present(data, keywords)
        if present or not chunk:
            data = _without_colours(data)

        keep = max(0, len(data) - _CARRIED) if chunk else len(data)
        for start, end in _spans(data, present, with_tail=not chunk):
            offset = read - len(data) + start
            if not chunk or end <= keep:
                yield Passage(_text(data[start:end]), offset)
                continue
            keep = min(keep, start)
            if len(data) - start >= 2 * _LONGEST_LINE:
                # It is too long to carry, so cut it at a line end.
                late = len(data) - _LONGEST_LINE // 8
                keep = max(data.rfind(b"\n", start, late), late - _LONGEST_LINE)
                yield Passage(_text(data[start:keep]), offset)
            break
        carried = data[keep:]


def _present(data: bytes, keywords: Iterable[Keyword]) -> list[Keyword]:
    distinct_lines = set(data.translate(None, b"0123456789").split(b"\n"))
    reduced = _without_colours(b"\n".join(distinct_lines) + b"\n")
    return [keyword for keyword in keywords if next(keyword.offsets(reduced), None) is not None]


def _without_colours(data: bytes) -> bytes:
    return _COLOUR.sub(b"", data) if b"\x1b" in data else data


def _text(data: bytes) -> str:
    text = _STRAY.sub("", data.decode(errors="replace")).replace("\xa0", " ")
    return _QUOTE_MARKS.sub(r"\1", text) if ">" in text else text


def _spans(data: bytes, keywords: Iterable[Keyword], *, with_tail: bool) -> list[tuple[int, int]]:
    """Return where the passages begin and end. They are whole lines, and do not overlap."""
    reaches = []
    for keyword in keywords:
        for offset in keyword.offsets(data):
            reaches.append((offset - keyword.before, offset + keyword.after, keyword.after))
    if with_tail:
        reaches.append((len(data) - _TAIL, len(data), 0))

    spans: list[tuple[int, int]] = []
    for start, end, after in sorted(reaches):
        start = max(0, start)
        start = data.rfind(b"\n", max(0, start - _LONGEST_PREFIX), start) + 1 or start
        line_end = data.find(b"\n", end, end + (_LONGEST_LINE if after >= BLOCK else AFTER))
        end = max(end, line_end + 1)
        while spans and start <= spans[-1][1]:
            earlier_start, earlier_end = spans.pop()
            start, end = min(start, earlier_start), max(end, earlier_end)
        spans.append((start, end))
    return spans

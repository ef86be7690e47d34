"""Finds the few stretches of a log that are worth parsing, at the speed of memory.

A log is mostly the same lines over and over, with other numbers in them. So each chunk is boiled
down to its distinct lines, less their digits, and searched for telling words. Most chunks have
none. In the others, the text around each word is a *passage*.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

BEFORE = 600  # How far a message and its prefixes reach back from one of its words.
AFTER = 800
BLOCK = 1 << 14  # How far a list of frames or ranks reaches.

_LONGEST_LINE = 1 << 20  # A desync report lists every rank.
_LONGEST_PREFIX = 2000
_COLOUR = re.compile(rb"\x1b\[[\d;?]*[A-Za-z]")
_STRAY = re.compile("[\ufffd\ufeff\u200b\x01-\x08\x0e-\x1f]")
_QUOTE_MARKS = re.compile(r"(\A|[\r\n]) *>[> ]*")


class Word(NamedTuple):
    text: bytes  # It has no digit.
    reach: int = AFTER
    then: re.Pattern[bytes] | None = None  # What must follow it. That may not ask for a digit.
    floods: bool = False  # It may fill the log, and one in a while is enough.

    def places(self, data: bytes) -> Iterator[int]:
        at = data.find(self.text)
        while at >= 0:
            fits = not self.then or self.then.match(data, at + len(self.text))
            if fits:
                yield at
            at = data.find(self.text, at + (4 * BLOCK if fits and self.floods else 1))


def passages(chunks: Iterator[bytes], words: Iterable[Word]) -> Iterator[str]:
    """None is cut where two chunks meet."""
    carried = b""
    while (chunk := next(chunks, b"")) or carried:
        data = carried + chunk.replace(b"\0", b"")
        shapes = _plain(b"\n".join(set(data.translate(None, b"0123456789").split(b"\n"))) + b"\n")
        present = [word for word in words if next(word.places(shapes), None) is not None]
        data = _plain(data) if present else data
        keep = max(0, len(data) - _LONGEST_PREFIX - AFTER) if chunk else len(data)
        for start, end in _spans(data, present):
            if chunk and end > keep:
                keep = min(keep, start)
                if len(data) - start < 2 * _LONGEST_LINE:
                    break
                # One long passage: cut it before a line that begins a message.
                late = len(data) - _LONGEST_LINE // 8
                end = keep = max(data.rfind(b"\n", start, late), late - _LONGEST_LINE)
                yield _text(data[start:end])
                break
            yield _text(data[start:end])
        carried = data[keep:]


def _plain(data: bytes) -> bytes:
    return _COLOUR.sub(b"", data) if b"\x1b" in data else data


def _text(data: bytes) -> str:
    text = _STRAY.sub("", data.decode(errors="replace")).replace("\xa0", " ")
    return _QUOTE_MARKS.sub(r"\1", text) if ">" in text else text


def _spans(data: bytes, words: Iterable[Word]) -> list[tuple[int, int]]:
    spans: list[tuple[int, int]] = []
    for at, reach in sorted((at, word.reach) for word in words for at in word.places(data)):
        start, end = max(0, at - BEFORE), at + reach
        start = data.rfind(b"\n", max(0, at - _LONGEST_PREFIX), start) + 1 or start
        line_end = data.find(b"\n", end, end + (_LONGEST_LINE if reach >= BLOCK else AFTER))
        end = max(end, line_end + 1)
        if spans and start <= spans[-1][1]:
            start, end = spans[-1][0], max(end, spans.pop()[1])
        spans.append((start, end))
    return spans

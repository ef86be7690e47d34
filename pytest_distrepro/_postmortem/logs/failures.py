"""Reads a log line by line for exceptions, deaths and stacks, keeping each speaker's apart."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from ..._model.events import DEATHS, GAVE_UP, OWN_FAULTS, Event, Sign
from ..._model.records import Frame, Stack
from . import stacks
from .blanks import filled_in
from .facts import Log, Said
from .messages import EXCEPTIONS, LINES, Message, recognise
from .passages import BLOCK, Word
from .speakers import Speaker, optional_int, split_prefixes, time_of

_REACH = 3000  # From a frame or an exception's name to the end of its message.
_LONGEST_LINE = 20_000
_LONGEST_QUOTE = 400
_MOST_LINES = 16  # Of one exception's message.
_MOST_FRAMES = 2000
WORDS = (
    Word(b"Error", _REACH, re.compile(rb"(?<=\wError)[:(\r\n]")),
    Word(b"Exception", _REACH, re.compile(rb"[:(\r\n]")),
    Word(b"KeyboardInterrupt"),
    Word(b'", line ', _REACH),
    Word(b"what():", _REACH),
    Word(b"exception: ", _REACH),
    Word(b"Thread ", BLOCK, re.compile(rb"\w* ?\((?:idle|active)")),
    *{Word(each.word.encode(), floods=each.sign is Sign.NETWORK_ERROR) for each in LINES},
)

_TRACEBACK = re.compile(r"Traceback\s+\(most\s+recent\s+call\s+last\)")
_CHAINED = re.compile(r"During handling of the above|The above exception was the direct")
_NOT_FATAL = re.compile(r"Exception (?:ignored|in thread)|^--- Logging error|^Error in atexit")
_LOGGED = re.compile(r"\b(?:WARN|INFO|DEBUG|[WIV]\d{3,4} )")
# With these, mp.spawn and Ray begin to quote a worker.
_QUOTING = re.compile(
    r"-- Process (?P<local>\d{1,6}) terminated with the following error"
    r"|ray::\S{1,200} \(pid=(?P<pid>\d{1,9})|^\[Rank (?P<rank>\d{1,9})(?: Error Snippet)?\]:?$"
)
_EXCEPTION = re.compile(r"\s*(?:[\w<>]+\.)*(?P<type>[A-Za-z_]\w*)(?:\(\w+\))?(?::\s|:?\s*$)")
_USUAL_TYPE = re.compile(r"[A-Z]\w*(?:Error|Exception)|Exception|KeyboardInterrupt")
_OTHER_TYPE = re.compile(r"[A-Z]\w+|timeout|\w*error")
_NATIVE = re.compile(
    r"(?:what\(\):\s*|(?:terminated with|following async) exception:\s*|\[[^\]]*Rank \d+\]\s*"
    r"|[\w ]{0,40}watchdog thread )+"
)
_NATIVE_START = re.compile(r"what\(\):|(?:terminated with|following async) exception:")
_PLACE = re.compile(r"(?:\[PG (?P<group>[^\]]{1,120}) |\[)Rank (?P<place>\d{1,9})\]")
_LIGHTNING = re.compile(r"\[rank: (\d{1,9})\]")
_ANOTHER_MESSAGE = re.compile(
    r"\s*$|\[?[EWIF]\d{0,4} |\[?\d{4}-\d\d-\d\d|(?:WARNING|ERROR|INFO)\b|frame #|\S+:\d+:\d+ \["
    r"|Exception raised from|terminate called|[=-]{20}"
)
_PROGRESS = re.compile(r"(?i)\b(?:step|epoch|iter|iteration|loss)\b\W{1,3}\d")
_DIGITS = re.compile(r"\d")


@dataclass
class _Exception:
    lines: list[str]
    frames: list[Frame]  # Innermost last.
    speaker: Speaker
    native: bool = False


@dataclass
class _Voice:
    """What one speaker is in the middle of saying."""

    frames: list[Frame] | None = None  # Of a traceback that has begun.
    indent: int = 0  # Of its last frame.
    margin: str = ""  # An unknown prefix of its lines, with zeros for the digits.
    harmless: bool = False  # The next exception ends no process.
    chained: bool = False
    quoted: Speaker | None = None
    exception: _Exception | None = None  # Whose message may go on.
    pending: Said | None = None  # Its place in the log.
    last: Said | None = None
    threads: list[stacks.Thread] = field(default_factory=list)
    stacked: Said | None = None  # What the threads are for.


class FailureReader:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._voices: dict[Speaker, _Voice] = {}
        self._native: _Voice | None = None  # C++ prefixes only the first line of a message.
        self._stacks: dict[Stack, Stack] = {}
        self._unsure: list[Said] = []

    def steps(self, text: str) -> Iterator[tuple[int, Callable[[], None]]]:
        offset = 0
        for line in text.splitlines(keepends=True):
            yield offset, partial(self._read, line[:_LONGEST_LINE].rstrip())
            offset += len(line)
        yield offset, self._end_passage

    def _read(self, line: str) -> None:
        speaker, body = split_prefixes(line)
        voice = self._voices.get(speaker) or self._voices.setdefault(speaker, _Voice())
        if voice.margin and _masked(body[: len(voice.margin)]) == voice.margin:
            body = body[len(voice.margin) :]
        if self._read_stack(voice, speaker, body) or self._read_traceback(voice, speaker, body):
            return
        if self._read_exception(voice, speaker, body):
            return
        found = recognise(body, LINES)
        ends = found and found[0].sign in (*DEATHS, Sign.STOPPED)
        self._go_on(voice, speaker, "" if ends else body)
        if found:
            self._read_message(voice, speaker, body, *found)
        elif self._unsure and _PROGRESS.search(body):
            for said in self._unsure:
                said.went_on = True
            self._unsure.clear()

    def _go_on(self, voice: _Voice, speaker: Speaker, body: str) -> None:
        """Add a line to the exception before it, unless that has ended."""
        if speaker.rank is None and self._native and self._native.exception:
            voice = self._native
        exception = voice.exception
        if exception and len(exception.lines) < _MOST_LINES and not _ANOTHER_MESSAGE.match(body):
            exception.lines.append(body)
        else:
            self._end_exception(voice)

    def _add(self, said: Said, body: str) -> Said:
        said.event.time = time_of(body)
        if (head := _PLACE.search(body, 0, 300)) and said.place is None:
            said.place = int(head["place"])
            if "default_pg" in (head["group"] or "") and said.speaker.rank is None:
                said.speaker = said.speaker._replace(rank=said.place)
        return self._log.note(said)

    def _read_message(
        self, voice: _Voice, speaker: Speaker, body: str, message: Message, match: re.Match[str]
    ) -> None:
        assert message.sign
        if own := _LIGHTNING.search(body):
            speaker = speaker._replace(rank=int(own[1]))
        said = Said(Event(message.sign, _shown(body[match.start() :])), speaker)
        for each in filled_in(said, match):
            self._add(each, body)
        if message.sign in GAVE_UP:  # It may try again.
            self._unsure.append(said)
        elif message.sign is Sign.FATAL:
            self._end_threads(voice)
            voice.stacked = said

    def _read_traceback(self, voice: _Voice, speaker: Speaker, body: str) -> bool:
        if start := _TRACEBACK.search(body):
            self._end_exception(voice)
            self._end_threads(voice)
            before = body[: start.start()]
            # A DataLoader quotes its worker's traceback, and torchrun a rank's.
            voice.chained |= before.endswith("Original ")
            voice.harmless |= bool(_LOGGED.search(before)) or "traceback :" in before
            voice.margin = _masked(before) if before.strip() else ""
            voice.frames = []
        elif frame := stacks.FRAME.search(body):
            self._end_exception(voice)
            voice.frames = voice.frames or []
            voice.indent = frame.start()
            if len(voice.frames) < _MOST_FRAMES:
                voice.frames.append(stacks.frame_of(frame))
        elif _CHAINED.search(body):
            voice.chained = True
        elif _NOT_FATAL.search(body):
            voice.harmless = True
        elif quoting := _QUOTING.search(body):
            self._end_exception(voice)
            rank, local, pid = map(optional_int, quoting.group("rank", "local", "pid"))
            voice.quoted, voice.frames = Speaker(rank, local=local, pid=pid), None
        else:
            return False
        return True

    def _read_exception(self, voice: _Voice, speaker: Speaker, body: str) -> bool:
        if start := _NATIVE_START.search(body):
            lead = _NATIVE.match(body, start.start())
            assert lead
            self._begin(voice, _Exception([body[lead.end() :]], [], speaker, native=True), body)
            self._native = voice
            return True
        named = _EXCEPTION.match(body)
        outdented = bool(voice.frames) and len(body) - len(body.lstrip()) < voice.indent
        if named and (_USUAL_TYPE if not outdented else _OTHER_TYPE).fullmatch(named["type"]):
            text = body[named.start("type") :]
            self._begin(voice, _Exception([text], voice.frames or [], speaker), body)
            voice.frames = None
            return True
        if voice.frames and not voice.frames[-1].code and not outdented:
            voice.frames[-1] = voice.frames[-1]._replace(code=_shown(body))
            return True
        return False

    def _begin(self, voice: _Voice, exception: _Exception, body: str) -> None:
        """What it shows is known only at the end of its message, but its place is here."""
        self._end_exception(voice)
        said = Said(Event(Sign.RAISED), exception.speaker)
        voice.exception = exception
        voice.pending = self._add(said, body if exception.native else "")

    def _end_exception(self, voice: _Voice) -> None:
        exception, said = voice.exception, voice.pending
        if exception is None or said is None:
            return
        voice.exception = voice.pending = None
        event, text = said.event, " ".join(" ".join(exception.lines).split())
        event.text, event.context = _shown(exception.lines[0]), _last_error(exception.lines)
        self._place_in(event, exception.frames[::-1])
        event.maybe_caught = exception.speaker.rank is None and not exception.native
        if found := recognise(text, EXCEPTIONS):
            message, match = found
            if message.sign is None:
                said.void, voice.chained, voice.harmless = True, False, False
                return
            event.sign = message.sign
            event.maybe_caught &= event.sign in OWN_FAULTS | GAVE_UP
            filled_in(said, match)
        if event.sign in DEATHS:
            event.stack = ()  # It is the launcher's.
        elif voice.quoted:
            said.speaker, event.maybe_caught = voice.quoted, False
        if voice.chained and voice.last:
            _join(voice.last, said)
        else:
            voice.last = said
        said.void |= voice.harmless and not exception.native
        voice.chained = voice.harmless = False
        if event.maybe_caught:
            self._unsure.append(said)

    def _read_stack(self, voice: _Voice, speaker: Speaker, body: str) -> bool:
        if process := stacks.SPIED_PROCESS.match(body):
            self._end_threads(voice)
            said = Said(Event(Sign.SEEN), _spied(speaker, process), void=True)
            voice.stacked = self._add(said, "")
        elif thread := stacks.THREAD.match(body):
            name = thread["name"] or ""
            if voice.threads and stacks.ends_a_process(voice.threads, name):
                self._end_threads(voice)
            voice.threads.append(stacks.Thread(name, bool(thread["current"])))
            voice.stacked = voice.stacked or self._add(Said(Event(Sign.SEEN), speaker), "")
        elif voice.threads and (
            frame := stacks.FRAME.search(body) or stacks.SPIED_FRAME.match(body)
        ):
            if len(frames := voice.threads[-1].frames) < _MOST_FRAMES:
                frames.append(stacks.frame_of(frame))
        else:
            return False
        return True

    def _end_threads(self, voice: _Voice) -> None:
        if (said := voice.stacked) and voice.threads:
            thread = stacks.telling_thread(voice.threads, crashed=said.event.sign is Sign.FATAL)
            self._place_in(said.event, thread.frames)
            said.void = said.event.sign is Sign.SEEN and stacks.is_helper(thread.frames)
        voice.threads, voice.stacked = [], None

    def _place_in(self, event: Event, innermost_first: list[Frame]) -> None:
        stack = stacks.users_frames(innermost_first)
        event.stack = self._stacks.setdefault(stack, stack)
        event.call = stacks.waiting_call(innermost_first)

    def _end_passage(self) -> None:
        for speaker, voice in list(self._voices.items()):
            self._end_exception(voice)
            self._end_threads(voice)
            if voice.frames is None:
                del self._voices[speaker]
        self._unsure.clear()


def _join(first: Said, second: Said) -> None:
    """Make one event of an exception, and another that was raised in handling it."""
    earlier, later = first.event, second.event
    passes_on = earlier.sign is Sign.RAISED and later.sign in OWN_FAULTS
    if passes_on:
        first.event = replace(later, context=later.context or earlier.text)
        first.event.stack = later.stack or earlier.stack
    elif earlier.sign is Sign.RAISED and later.sign is Sign.STOPPED:
        first.event = later  # The signal came while an ordinary exception was being handled.
    second.void = True


def _spied(speaker: Speaker, process: re.Match[str]) -> Speaker:
    command = process["command"]
    own = re.search(r"(?:--(?:global[-_])?rank[= ]|\bRANK=)(\d{1,9})", command)
    local = re.search(r"--local[-_]rank[= ](\d{1,6})", command)
    return speaker._replace(
        rank=int(own[1]) if own else speaker.rank,
        local=int(local[1]) if local else speaker.local,
        pid=int(process["pid"]),
    )


def _last_error(lines: list[str]) -> str:
    """NCCL's own account, which torch appends to its general one."""
    _, found, rest = "\n".join(lines).partition("Last error:")
    return _shown(rest.strip().partition("\n")[0]) if found else ""


def _shown(text: str) -> str:
    words = " ".join(text[:2000].split())
    return words if len(words) <= _LONGEST_QUOTE else f"{words[:_LONGEST_QUOTE]}..."


def _masked(text: str) -> str:
    return _DIGITS.sub("0", text)

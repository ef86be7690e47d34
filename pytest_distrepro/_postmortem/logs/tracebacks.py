"""Puts one speaker's lines together into exceptions, from Python and from C++."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from ..._model.events import DEATHS, OWN_FAULTS, PEER_FAILURES, LogEvent, LogEventKind
from ..._model.records import Frame
from . import stacks
from .blanks import fill_in
from .clock import time_of
from .entries import ErrorOrigin, LogEntry
from .messages import EXCEPTIONS, recognise
from .speakers import Speaker, optional_int

_LONGEST_QUOTE = 400
_MOST_LINES = 16  # Of one exception's message.

_HEADER = re.compile(r"Traceback\s+\(most\s+recent\s+call\s+last\)")
_CHAINED = re.compile(r"During handling of the above|The above exception was the direct")
_NOT_FATAL = re.compile(r"Exception (?:ignored|in thread)|^--- Logging error|^Error in atexit")
_LOW_LEVEL = re.compile(r"\b(?:WARN|INFO|DEBUG|[WIV]\d{3,4} )")
_HIGH_LEVEL = re.compile(r"\b(?:ERROR|WARN|CRITICAL)")
# With these, mp.spawn and Ray begin to quote a worker.
_QUOTING = re.compile(
    r"-- Process (?P<local>\d{1,6}) terminated with the following error"
    r"|ray::\S{1,200} \(pid=(?P<pid>\d{1,9})|^\[Rank (?P<rank>\d{1,9})(?: Error Snippet)?\]:?$"
)
_EXCEPTION = re.compile(
    r"\s*(?P<name>(?:[\w<>]+\.+)*(?P<type>[A-Za-z_]\w*))(?:\(\w+\))?(?::\s|:?\s*$)"
)
_USUAL_TYPE = re.compile(r"[A-Z]\w*(?:Error|Exception)|Exception|(?:KeyboardInterrupt)+")
# Other output may land inside a traceback, and "Epoch: 3" or "INFO: saved" is no exception.
_OTHER_TYPE = re.compile(
    r"(?:[\w<>]+\.)+(?:[A-Z]\w*|timeout|\w*error)|[A-Z]+[a-z\d]+[A-Z]\w*(?<!Warning)|timeout|\w*error"
)
_TYPE_IN_A_MIX = re.compile(r"[A-Z]\w*?(?:Error|Exception|Interrupt)")
_NATIVE_START = re.compile(r"what\(\):|(?:terminated with|following async) exception:")
_NATIVE_LEAD = re.compile(
    r"(?:what\(\):\s*|(?:terminated with|following async) exception:\s*|\[[^\]]*Rank \d+\]\s*"
    r"|[\w ]{0,40}watchdog thread )+"
)
_ANOTHER_MESSAGE = re.compile(
    r"\s*$|\[?[EWIF]\d{0,4} |\[?\d{4}-\d\d-\d\d|(?:WARNING|ERROR|INFO)\b|frame #|\S+:\d+:\d+ \["
    r"|Exception raised from|terminate called|[=-]{20}"
)
# A library may log one of these, and then raise an exception that only says that it failed.
_LOGGED_CAUSE = re.compile(r"(?:CUDA|HIP) (?:out of memory|error: ).*")
_RICH_CODE = re.compile(r"│ ❱ *\d+ (?P<code>.*)│")
_REPEATED = re.compile(r"(.{4,}?)\s*(?:\1\s*)+")
_LAUNCHER_FILES = re.compile(
    r"torch/distributed/(?:launcher/api|run|launch)\.py|deepspeed/launcher/|commands/launch\.py"
)
_HELPER_FILES = re.compile(r"<string>|multiprocessing/|/threading\.py")
_DIGITS = re.compile(r"\d")


@dataclass
class _Traceback:
    """The frames so far, of a traceback whose exception is still to come.

    Ranks without a prefix often fail on one line at one moment, and then their tracebacks are
    mixed line by line or word by word. Those are read as one, which has several `copies`.
    """

    frames: list[Frame] = field(default_factory=list)  # The innermost comes last.
    indent: int = 0  # Of its latest frame.
    time: int | None = None  # A logger printed it at this time.
    copies: int = 1
    # The exceptions of the copies that have ended.
    raised: list[LogEntry] = field(default_factory=list)

    def add(self, frame: Frame) -> None:
        is_repeat = self.copies > 1 and any(frame[:2] == each[:2] for each in self.frames)
        if not is_repeat and len(self.frames) < stacks.MOST_FRAMES:
            self.frames.append(frame)

    def add_code(self, line: str) -> None:
        """Give the latest frame its line of code. In a mix, a line may be another frame's."""
        code = line.strip()
        if self.copies > 1:
            repeated = _REPEATED.fullmatch(code[:_LONGEST_QUOTE])
            if not repeated:
                return
            code = repeated[1]
        self.frames[-1] = self.frames[-1]._replace(code=quoted(code))

    def origin(self) -> ErrorOrigin:
        if not self.frames:
            return ErrorOrigin.INNER
        if any(_LAUNCHER_FILES.search(frame.file) for frame in self.frames):
            return ErrorOrigin.LAUNCHER
        outermost = self.frames[0]
        if _HELPER_FILES.search(outermost.file):
            return ErrorOrigin.HELPER
        # A script that cannot be compiled has one frame, which names no function.
        if outermost.function in (*stacks.ENTRY_POINTS, ""):
            return ErrorOrigin.SCRIPT
        return ErrorOrigin.INNER


@dataclass
class _Exception:
    """An exception whose message may go on. Its kind is known only at the end of that."""

    entry: LogEntry
    lines: list[str]
    traceback: _Traceback


class TracebackReader:
    """Reads one speaker's lines. It calls `add` with each entry, and the line that began it."""

    def __init__(self, speaker: Speaker, add: Callable[[LogEntry, str], None]) -> None:
        self._speaker = speaker
        self._add = add
        self._traceback: _Traceback | None = None
        self._exception: _Exception | None = None
        self._latest: LogEntry | None = None
        self._margin = ""  # An unknown prefix of the traceback's lines, with zeros for its digits.
        self._previous_line = ""
        self._logged_cause = ""
        # These say what the lines so far have told of the next exception.
        self._is_harmless = False
        self._is_chained = False
        self._quoted_speaker: Speaker | None = None

    @property
    def is_in_traceback(self) -> bool:
        return self._traceback is not None

    @property
    def is_in_native_message(self) -> bool:
        return self._exception is not None and self._exception.entry.origin is ErrorOrigin.NATIVE

    def without_margin(self, line: str) -> str:
        """Remove the prefix that a logger or a launcher put before the traceback's first line."""
        if self._margin and _masked(line[: len(self._margin)]) == self._margin:
            return line[len(self._margin) :]
        return line

    def read(self, line: str) -> bool:
        """Take a line, and return whether it was part of a traceback or began an exception."""
        # An exception's message may quote a frame, so exceptions are tried before frames.
        return (
            self._read_header(line)
            or self._read_exception(line)
            or self._read_frame(line)
            or self._read_announcement(line)
            or self._read_code(line)
        )

    def read_other(self, line: str) -> None:
        """Take any other line. It may go on with an exception's message."""
        self._previous_line = line
        exception = self._exception
        if exception and len(exception.lines) < _MOST_LINES and not _ANOTHER_MESSAGE.match(line):
            exception.lines.append(line)
            return
        self.end_message()
        if cause := _LOGGED_CAUSE.search(line):
            self._logged_cause = cause[0]

    def read_progress(self) -> None:
        """Note that the speaker has gone on training, and so has left any error behind."""
        self.end_message()
        self._previous_line = self._logged_cause = ""

    def abandon_traceback(self) -> None:
        """Forget a traceback that was cut short, as when the launcher killed its process."""
        self.end_message()
        self._traceback = None

    def _read_header(self, line: str) -> bool:
        headers = list(_HEADER.finditer(line))
        if not headers:
            return False
        before = line[: headers[0].start()]
        # A DataLoader's exception quotes its worker's traceback, and torchrun's summary a rank's.
        is_quoted = before.endswith("Original ")
        self.end_message()
        self._is_chained |= is_quoted
        self._is_harmless |= bool(_LOW_LEVEL.search(before)) or "traceback :" in before

        if self._traceback and not self._speaker.identities() and not is_quoted:
            self._traceback.copies += len(headers)
            return True
        self._margin = _masked(before) if before.strip() and not is_quoted else ""
        self._traceback = _Traceback(copies=len(headers), time=time_of(before))
        if not before and _HIGH_LEVEL.search(self._previous_line, 0, 100):
            self._traceback.time = time_of(self._previous_line)
        return True

    def _read_frame(self, line: str) -> bool:
        frame = stacks.FRAME.search(line) or stacks.RICH_FRAME.search(line)
        if not frame:
            return False
        self.end_message()
        self._traceback = self._traceback or _Traceback()
        self._traceback.indent = frame.start()
        self._traceback.add(stacks.frame_of(frame))
        return True

    def _read_code(self, line: str) -> bool:
        traceback = self._traceback
        if not traceback or not traceback.frames or self._exception:
            return False
        if line.startswith("│"):
            if code := _RICH_CODE.match(line):
                traceback.add_code(code["code"].replace("│", " "))
            return True
        if traceback.frames[-1].code or _indent(line) <= traceback.indent:
            return False
        traceback.add_code(line)
        return True

    def _read_announcement(self, line: str) -> bool:
        """Take a line that says what the next traceback is."""
        if _CHAINED.search(line):
            self.end_message()
            self._is_chained = True
        elif _NOT_FATAL.search(line):
            self.end_message()
            self._is_harmless = True
        elif quoting := _QUOTING.search(line):
            self.abandon_traceback()
            rank, local, pid = map(optional_int, quoting.group("rank", "local", "pid"))
            self._quoted_speaker = Speaker(rank, local=local, pid=pid)
        else:
            return False
        return True

    def _read_exception(self, line: str) -> bool:
        if start := _NATIVE_START.search(line):
            lead = _NATIVE_LEAD.match(line, start.start())
            assert lead
            self._begin(line[lead.end() :], _Traceback(), ErrorOrigin.NATIVE, line)
            return True

        named = _EXCEPTION.match(line)
        if not named:
            return False
        # After a frame, a line that is indented less may name an exception of any type.
        traceback = self._traceback or _Traceback()
        is_outdented = bool(traceback.frames) and _indent(line) < traceback.indent
        is_other_type = is_outdented and _OTHER_TYPE.fullmatch(named["name"])
        if not is_other_type and not _USUAL_TYPE.fullmatch(named["type"]):
            return False

        text = line[named.start("type") :]
        copies = 1
        if traceback.copies > 1:
            text, copies = _untangled(text)
        entry = self._begin(text, traceback, traceback.origin(), "")
        entry.event.time = traceback.time
        entry.event.copies = copies
        traceback.raised.append(entry)
        if sum(each.event.copies for each in traceback.raised) >= traceback.copies:
            self._traceback = None
        return True

    def _begin(self, text: str, traceback: _Traceback, origin: ErrorOrigin, line: str) -> LogEntry:
        self.end_message()
        if origin is ErrorOrigin.LAUNCHER and self._speaker.rank is not None:
            origin = ErrorOrigin.SCRIPT
        entry = LogEntry(LogEvent(LogEventKind.RAISED), self._speaker, origin=origin)
        self._exception = _Exception(entry, [text], traceback)
        self._add(entry, line)
        return entry

    def end_message(self) -> None:
        """Settle what the exception is whose message has been read so far, if there is one."""
        exception, self._exception = self._exception, None
        if exception is None:
            return
        entry, event = exception.entry, exception.entry.event
        is_chained, is_harmless = self._is_chained, self._is_harmless
        logged_cause = self._logged_cause
        self._is_chained = self._is_harmless = False
        self._logged_cause = self._previous_line = ""

        _describe(exception)
        if entry.void:
            return
        if logged_cause and event.kind is LogEventKind.RAISED and event.text.startswith("Runtime"):
            event.context = event.text
            event.text = quoted(f"RuntimeError: {logged_cause}")
            if found := recognise(logged_cause, EXCEPTIONS):
                event.kind = found[0].kind or event.kind

        if event.kind in DEATHS:
            event.stack = ()  # It is the launcher's.
        elif self._quoted_speaker:
            entry.speaker = self._quoted_speaker
            entry.origin = ErrorOrigin.SCRIPT
            event.maybe_caught = False
        if is_chained and self._latest:
            _chain(self._latest, entry)
        else:
            self._latest = entry
        entry.void |= is_harmless and entry.origin is not ErrorOrigin.NATIVE


def _describe(exception: _Exception) -> None:
    """Fill in an exception's entry from its message and its frames."""
    entry, lines, traceback = exception.entry, exception.lines, exception.traceback
    event = entry.event
    first_line = lines[0]
    if first_line.rstrip().endswith(":") and len(lines) > 1:
        first_line += f" {lines[1]}"
    event.text = quoted(first_line)
    event.context = _nccls_own_account(lines)
    stacks.locate(event, traceback.frames[::-1])

    if found := recognise(" ".join(" ".join(lines).split()), EXCEPTIONS):
        message, match = found
        if message.kind is None:
            entry.void = True
            return
        event.kind = message.kind
        fill_in(entry, match)

    # torch prefixes only the exceptions that end a rank, and C++ prints one only as it aborts.
    may_be_caught = entry.origin in (ErrorOrigin.SCRIPT, ErrorOrigin.INNER, ErrorOrigin.HELPER)
    is_failure = event.kind in OWN_FAULTS | PEER_FAILURES
    event.maybe_caught = may_be_caught and is_failure and entry.speaker.rank is None

    # If the tracebacks in a mix were of different errors, nobody can say whose a frame was.
    if len({each.event.text.partition(":")[0] for each in traceback.raised}) > 1:
        for each in traceback.raised:
            each.event.stack, each.event.call = (), ""


def _chain(first: LogEntry, second: LogEntry) -> None:
    """Make one entry of an exception, and another that was raised in handling it."""
    earlier, later = first.event, second.event
    if earlier.kind is LogEventKind.RAISED and later.kind in OWN_FAULTS:
        first.event = replace(later, context=later.context or earlier.text)
        first.event.stack = later.stack or earlier.stack
    elif earlier.kind is LogEventKind.RAISED and later.kind is LogEventKind.STOPPED:
        first.event = later  # The signal came while an ordinary exception was being handled.
    elif earlier.kind in PEER_FAILURES and later.kind is LogEventKind.STOPPED:
        # The first traceback ends where it was interrupted, which may be below the user's code.
        earlier.stack = earlier.stack or later.stack
    if second.origin in (ErrorOrigin.SCRIPT, ErrorOrigin.LAUNCHER):
        first.origin = second.origin  # Only the last traceback of a chain shows how far it went.
    second.void = True


def _untangled(text: str) -> tuple[str, int]:
    """Return one exception's line, and how many processes' lines were mixed in it.

    Python writes the type, the colon and the message one by one, so two processes can give
    "KeyErrorKeyError: : 'a''a'".
    """
    name = _TYPE_IN_A_MIX.match(text)
    if not name:
        return text, 1
    copies = text.count(name[0])
    message = text.replace(name[0], "").lstrip(": ").rstrip(": ")
    repeat = message.find(message[:12], 1) if len(message) > 24 else -1
    if repeat > 0:
        message = message[:repeat].rstrip(": ")
    elif repeated := _REPEATED.fullmatch(message[:_LONGEST_QUOTE]):
        message = repeated[1]
    return f"{name[0]}: {message}".rstrip(), copies


def _nccls_own_account(lines: list[str]) -> str:
    """Return what NCCL said of an error, which torch appends to its own general message."""
    _, found, rest = "\n".join(lines).partition("Last error:")
    if not found:
        return ""
    return quoted(rest.strip().partition("\n")[0])


def quoted(text: str) -> str:
    """Return text from a log as a report shows it: on one line, and not too long."""
    words = " ".join(text[:2000].split())
    return words if len(words) <= _LONGEST_QUOTE else f"{words[:_LONGEST_QUOTE]}..."


def _indent(line: str) -> int:
    return len(line) - len(line.lstrip())


def _masked(text: str) -> str:
    return _DIGITS.sub("0", text)

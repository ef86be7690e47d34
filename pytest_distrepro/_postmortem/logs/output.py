"""Reads a log line by line, and keeps each speaker's lines apart.

A line is part of a traceback, part of a dump of threads, a known message, or ordinary output.
Ordinary output matters too. It shows that the job went on after an error, that it had fallen silent
before it was stopped, and what a process said last if it ended without a known error.
"""

from __future__ import annotations

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

from ..._model.events import FinalOutput, LogEvent, LogEventKind
from .blanks import fill_in
from .clock import may_be_time_zones, time_of
from .entries import LaterProgress, LaunchBoundary, Log, LogEntry
from .messages import LINES, KnownMessage, recognise
from .passages import BEFORE, BLOCK, LOOK_BACK, Keyword, Passage
from .speakers import Speaker, split_prefixes
from .stacks import ThreadDumpReader
from .tracebacks import TracebackReader, quoted

_REACH = 3000  # The bytes from a frame or an exception's name to the end of its message.
_LONGEST_LINE = 20_000
_MOST_RECENT_LINES = 300
_MOST_WATCHED = 4096
_LEAST_LINES_OF_A_RELAUNCH = 5  # So many lines of progress after the job's end show a new launch.
# A rank that exits writes out up to 8 KB of buffered progress, after its traceback.
_MOST_BUFFERED_BYTES = 1 << 16
# A silence is unusual if it lasts this many seconds, and this many times the job's longest pause.
_LEAST_SILENCE, _LEAST_PAUSES = 300, 5


def _keyword_of(message: KnownMessage) -> Keyword:
    is_ending = message.kind in (LogEventKind.EXITED, LogEventKind.STOPPED)
    floods = message.kind is LogEventKind.NETWORK_ERROR
    return Keyword(
        message.keyword.encode(), floods=floods, before=LOOK_BACK if is_ending else BEFORE
    )


KEYWORDS = (
    Keyword(b"Error", _REACH, re.compile(rb"(?<=\wError)[:(\r\n]")),
    Keyword(b"Exception", _REACH, re.compile(rb"[:(\r\n]")),
    Keyword(b"KeyboardInterrupt"),
    Keyword(b"most recent call last", _REACH),
    Keyword(b'", line ', _REACH),
    Keyword("│ ❱".encode(), _REACH),
    Keyword(b"what():", _REACH),
    Keyword(b"exception: ", _REACH),
    Keyword(b" out of memory", BLOCK, floods=True),
    Keyword(b"Thread ", BLOCK, re.compile(rb"\w* ?\((?:idle|active)")),
    *set(map(_keyword_of, LINES)),
)

_PLACE = re.compile(r"(?:\[PG (?P<group>[^\]]{1,120}) |\[)Rank (?P<place>\d{1,9})\]")
_LIGHTNING_RANK = re.compile(r"\[rank: (\d{1,9})\]")
_LAUNCHERS_PID = re.compile(r"[EW]\d{4} [\d:.]+ (\d+) \S*torch/distributed/elastic")
_STOPS_WORKERS = re.compile(r"closing\s+signal|Killing subprocess|ChildFailedError|ProcessExited")
_LAUNCH_BEGINS = re.compile(r"Setting OMP_NUM_THREADS|\bnohup: |WORLD INFO DICT")
_PROGRESS = re.compile(
    r"(?i)\b(?:step|epoch|iter|iteration|loss)\b\W{1,3}\d|\bsav(?:ed|ing) (?:\w+ )?checkpoint"
)
# A bar is drawn once more as its process exits, so only a long run of them is progress.
_PROGRESS_BAR = re.compile(r"\d%\||\dit/s|\ds/it")
# These lines are never a process's last words: they are the launcher's, or routine.
_ROUTINE = re.compile(
    r"^[^A-Za-z]*$|^\s*(?:time|host|rank|exitcode|error_file|traceback)\s*:|^Failures:| FAILED$"
    r"|NO_OTHER_FAILURES|^Root Cause|frame #\d|^Exception raised from|NCCL INFO|OMP_NUM_THREADS"
    r"|distributed[./](?:elastic|run|launch)|\[(?:launch|runner)\.py|^(?:srun|slurmstepd|wandb|nohup)"
    r"|Warning: |warnings\.warn|^\[?W\d{0,4} |^Extension modules|^terminate called after"
)
_SOUNDS_WRONG = re.compile(
    r"(?i)\b(?:error|fault|fatal|fail(?:ed|ure)?|abort(?:ed|ing)?|assert(?:ion)?|not found|no such"
    r"|cannot|can't|could not|denied|expected|invalid|terminate called|exiting)\b"
)


class _Readers(NamedTuple):
    """The readers of one speaker."""

    tracebacks: TracebackReader
    threads: ThreadDumpReader


class OutputReader:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._readers: dict[Speaker, _Readers] = {}
        self._native: TracebackReader | None = None  # C++ prefixes only a message's first line.
        self._progress = _ProgressTracker()
        self._recent: deque[tuple[Speaker, str]] = deque(maxlen=_MOST_RECENT_LINES)
        self._offset = 0  # Of the line that is being read.
        self._progress_since_end: int | None = None  # In lines. It is None while the job runs.

    def steps(self, passage: Passage) -> Iterator[tuple[int, Callable[[], None]]]:
        """Yield where each line begins, and a function that takes it in."""
        if passage.offset - self._offset > _MOST_BUFFERED_BYTES:
            self._readers.clear()  # No traceback goes on after so much other output.
        start = 0
        for line in passage.text.splitlines(keepends=True):
            yield start, partial(self._read, line[:_LONGEST_LINE].rstrip(), passage.offset + start)
            start += len(line)
        yield start, self._end_passage

    def _read(self, line: str, offset: int) -> None:
        self._offset = offset
        speaker, text = split_prefixes(line)
        tracebacks, threads = self._readers_of(speaker)
        text = tracebacks.without_margin(text)
        if _STOPS_WORKERS.search(text):
            self._note_ending()
        elif _LAUNCH_BEGINS.search(text):
            self._progress.forget()
            self._recent.clear()
            self._progress_since_end = None

        if threads.read(text):
            return
        if tracebacks.read(text):
            threads.finish()
            if tracebacks.is_in_native_message:
                self._native = tracebacks
            return
        if speaker.rank is None and self._native and self._native.is_in_native_message:
            tracebacks = self._native

        found = recognise(text, LINES)
        if found:
            self._read_message(speaker, text, *found, tracebacks)
            return
        if _PROGRESS.search(text, 0, 300):
            tracebacks.read_progress()
            self._progress.saw_progress(speaker, offset)
            self._count_progress_since_end()
        else:
            tracebacks.read_other(text)
            if _PROGRESS_BAR.search(text):
                self._progress.saw_bar(offset)
        self._recent.append((speaker, text))

    def _recent_output(self) -> list[tuple[Speaker, str]]:
        """Return the latest lines that the program itself printed, and who printed each."""
        return [line for line in self._recent if not _ROUTINE.search(line[1], 0, 300)]

    def _readers_of(self, speaker: Speaker) -> _Readers:
        if speaker not in self._readers:
            tracebacks = TracebackReader(speaker, self._add)
            self._readers[speaker] = _Readers(tracebacks, ThreadDumpReader(self._log, speaker))
        return self._readers[speaker]

    def _read_message(
        self,
        speaker: Speaker,
        text: str,
        message: KnownMessage,
        match: re.Match[str],
        tracebacks: TracebackReader,
    ) -> None:
        assert message.kind
        threads = self._readers_of(speaker).threads
        if own := _LIGHTNING_RANK.search(text):
            speaker = speaker._replace(rank=int(own[1]))
        entry = LogEntry(LogEvent(message.kind, quoted(text[match.start() :])), speaker)
        if launcher := _LAUNCHERS_PID.search(text, 0, 200):
            entry.launcher = int(launcher[1])
        for copy in fill_in(entry, match):
            self._add(copy, text)

        if entry.event.kind is LogEventKind.STOPPED:
            entry.event.time = time_of(text, 200)
            entry.event.silence = self._silence_before(entry.event.time)
        if entry.is_ending:
            tracebacks.abandon_traceback()
            self._note_ending()
        elif entry.event.kind is LogEventKind.FATAL:
            tracebacks.end_message()
            threads.begin_after(entry)
        else:
            tracebacks.read_other(text)

    def _add(self, entry: LogEntry, line: str) -> None:
        """Add an entry, with the time and the rank that C++ puts at the start of its line."""
        entry.event.time = time_of(line)
        head = _PLACE.search(line, 0, 300)
        if head and entry.place is None:
            entry.place = int(head["place"])
            if "default_pg" in (head["group"] or "") and entry.speaker.rank is None:
                entry.speaker = entry.speaker._replace(rank=entry.place)
        self._log.add(entry)
        if entry.is_error:
            self._progress.watch(entry, self._offset)

    def _count_progress_since_end(self) -> None:
        if self._progress_since_end is None:
            return
        self._progress_since_end += 1
        if self._progress_since_end == _LEAST_LINES_OF_A_RELAUNCH:
            self._log.add_boundary(LaunchBoundary.PROGRESS)
            self._progress_since_end = None

    def _note_ending(self) -> None:
        """Keep each speaker's last words, now that a launcher has seen a process end."""
        final: dict[Speaker, FinalOutput] = {}
        for speaker, text in self._recent_output():
            is_progress = bool(_PROGRESS.search(text, 0, 300))
            is_error = not is_progress and bool(_SOUNDS_WRONG.search(text, 0, 300))
            # An error message stands until the next one, or until the job makes progress.
            if is_error or is_progress or speaker not in final or not final[speaker].is_error:
                final[speaker] = FinalOutput(quoted(text), is_error)
        if final:
            notes = self._log.notes()
            notes.final_outputs = final | notes.final_outputs
        self._recent.clear()
        self._progress.forget()
        self._progress_since_end = 0

    def _silence_before(self, now: int | None) -> int:
        """Return for how many seconds the job had printed nothing, if that was unusually long."""
        times: list[int] = []
        for _, text in self._recent_output():
            if time := time_of(text):
                times.append(time)
            elif _PROGRESS.search(text, 0, 300) or _PROGRESS_BAR.search(text):
                times.clear()  # The job went on, and nothing says until when.
        pause = max((after - before for before, after in pairwise(times)), default=0)
        if not now or not pause:
            return 0
        silence = now - times[-1]
        if silence < max(_LEAST_SILENCE, _LEAST_PAUSES * pause):
            return 0
        return 0 if may_be_time_zones(silence, min(pause, 60)) else silence

    def _end_passage(self) -> None:
        for speaker, (tracebacks, threads) in list(self._readers.items()):
            tracebacks.end_message()
            threads.finish()
            if not tracebacks.is_in_traceback:
                del self._readers[speaker]
        self._recent.clear()


class _ProgressTracker:
    """Marks each error with the training progress that the log shows after it."""

    def __init__(self) -> None:
        self._fresh: list[LogEntry] = []  # No progress has followed these.
        self._near: deque[tuple[int, LogEntry]] = deque()  # No long progress has, by their offsets.
        self._by_process: dict[Speaker, list[LogEntry]] = defaultdict(list)

    def watch(self, entry: LogEntry, offset: int) -> None:
        self._fresh.append(entry)
        self._near.append((offset, entry))
        for identity in entry.speaker.identities():
            watched = self._by_process[identity]
            watched.append(entry)
            del watched[:-_MOST_WATCHED]

    def saw_progress(self, speaker: Speaker, offset: int) -> None:
        for entry in self._fresh:
            if entry.progress is LaterProgress.NONE:
                entry.progress = LaterProgress.BRIEF
        self._fresh.clear()
        for identity in speaker.identities():
            for entry in self._by_process.pop(identity, ()):
                entry.own_progress = True
        self.saw_bar(offset)

    def saw_bar(self, offset: int) -> None:
        while self._near and offset - self._near[0][0] > _MOST_BUFFERED_BYTES:
            _, entry = self._near.popleft()
            entry.progress = LaterProgress.LONG
        del self._fresh[:-_MOST_WATCHED]

    def forget(self) -> None:
        """Stop watching the errors so far, because later progress would be another launch's."""
        self._fresh.clear()
        self._near.clear()
        self._by_process.clear()

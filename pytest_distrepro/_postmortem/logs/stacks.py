"""Reads the frames that tracebacks, faulthandler and py-spy print, and what they wait in."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from ..._model.events import LogEvent, LogEventKind
from ..._model.frames import is_machinery
from ..._model.records import UNKNOWN_OP, Frame, Stack
from ..calls import plain_op, users_stack
from .entries import Log, LogEntry
from .speakers import Speaker

# A traceback has a comma after the line's number, and faulthandler has none. The frame of a syntax
# error names no function.
FRAME = re.compile(
    r'File\s+"(?P<file>[^"]{1,500})",\s+line\s+(?P<line>\d{1,9})(?:,?\s+in\s+(?P<in>\S+)|\s*$)'
)
RICH_FRAME = re.compile(r"│ (?P<file>\S{1,500}):(?P<line>\d{1,9}) in (?P<in>\S+) +│")
_SPIED_FRAME = re.compile(r"\s*(?P<in>\S+)\s+\((?P<file>[^()]{1,500}?):(?P<line>\d{1,9})\)\s*$")
_SPIED_PROCESS = re.compile(r"\s*Process\s+(?P<pid>\d{1,9}):\s+(?P<command>\S.*)")
_THREAD = re.compile(
    r"\s*(?:(?P<current>Current\s+thread|Stack)|Thread)(?:\s+\w+)?(?:\s+\[.{0,40}\])?\s+"
    r'\((?:most\s+recent\s+call\s+first|idle|active)[^)]*\)(?::\s+"(?P<name>[^"]*)")?'
)
DEVICE_WAIT = "synchronize"
MOST_FRAMES = 2000

_DISTRIBUTED = ("distributed/distributed_c10d.py", "distributed/_functional_collectives.py")
_MEETINGS = ("init_process_group", "new_group", "destroy_process_group", "batch_isend_irecv")
# In these torch waits for the GPU or for its own collectives. The stack does not show which.
_WAITS = {
    ("torch/cuda/__init__.py", "synchronize"): DEVICE_WAIT,
    ("torch/cuda/streams.py", "synchronize"): DEVICE_WAIT,
    ("torch/autograd/graph.py", "_engine_run_backward"): "backward",
    ("torch/autograd/__init__.py", "backward"): "backward",
    ("torch/distributed/utils.py", "_verify_param_shape_across_processes"): "all_gather",
    ("torch/distributed/utils.py", "_sync_params_and_buffers"): "broadcast",
    ("torch/nn/parallel/distributed.py", "_distributed_broadcast_coalesced"): "broadcast",
}
_VAGUE_WAITS = frozenset({DEVICE_WAIT, "backward"})
ENTRY_POINTS = ("<module>", "_run_module_as_main")
_HELPERS = re.compile(
    r"torch/distributed/launcher/api\.py|deepspeed/launcher/|accelerate/commands/launch\.py"
    r"|data/_utils/worker\.py|_inductor/compile_worker/|multiprocessing/resource_tracker\.py"
    r"|multiprocessing/(?:spawn\.py:join|managers\.py:_run_server|pool\.py:worker)"
)
_SHORTENED = re.compile(r"torch/|(?:threading|runpy|selectors|queue|subprocess|contextlib)\.py$")


def frame_of(match: re.Match[str]) -> Frame:
    return Frame(match["file"], int(match["line"]), match["in"] or "")


def users_frames(innermost_first: Sequence[Frame]) -> Stack:
    """Return the frames of the user's code. py-spy leaves out the start of a library's path."""
    return users_stack(frame for frame in innermost_first if not _SHORTENED.match(frame.file))


def waiting_call(innermost_first: Sequence[Frame]) -> str:
    """Return the function of torch's in which a stack waits for other ranks, if there is one."""
    call = ""
    for frame in innermost_first:
        if frame.file.endswith(_DISTRIBUTED):
            # The outermost is the one that the program called.
            if frame.function in _MEETINGS or plain_op(frame.function) != UNKNOWN_OP:
                call = frame.function
        elif not is_machinery(frame.file) and not _SHORTENED.match(frame.file):
            break
        for (file, function), name in _WAITS.items():
            if not call and function == frame.function and frame.file.endswith(file):
                call = name
    return call


@dataclass
class Thread:
    name: str = ""
    current: bool = False
    frames: list[Frame] = field(default_factory=list)  # The innermost comes first.

    @property
    def is_main(self) -> bool:
        if self.name:
            return self.name == "MainThread"
        return bool(self.frames) and self.frames[-1].function != "_bootstrap"


def telling_thread(threads: Sequence[Thread], *, crashed: bool = False) -> Thread:
    """Return the thread that crashed, or one that is in a collective, or else the main thread."""

    def interest(thread: Thread) -> tuple[bool, ...]:
        call = waiting_call(thread.frames)
        return crashed and thread.current, bool(call) and call not in _VAGUE_WAITS, thread.is_main

    return max(reversed(threads), key=interest)  # faulthandler prints the main thread last.


def is_helper(frames: Sequence[Frame]) -> bool:
    """Return whether a process is a launcher or one of a rank's workers, and so no rank itself."""
    return not frames or any(_HELPERS.search(f"{each.file}:{each.function}") for each in frames)


def locate(event: LogEvent, innermost_first: Sequence[Frame]) -> None:
    """Give an event the user's frames of a stack, and the call in which that waits."""
    event.stack = _shared(users_frames(innermost_first))
    event.call = waiting_call(innermost_first)


@lru_cache(1024)
def _shared(stack: Stack) -> Stack:
    """Return one object for all equal stacks, since thousands of ranks may print the same."""
    return stack


class ThreadDumpReader:
    """Reads one speaker's dumps of all threads, as py-spy and faulthandler print them."""

    def __init__(self, log: Log, speaker: Speaker) -> None:
        self._log = log
        self._speaker = speaker
        self._entry: LogEntry | None = None  # The threads are this entry's.
        self._threads: list[Thread] = []

    def begin_after(self, crash: LogEntry) -> None:
        """Take the threads that follow for those of a fatal error."""
        self.finish()
        self._entry = crash

    def read(self, line: str) -> bool:
        """Take a line, and return whether it was part of a dump."""
        if process := _SPIED_PROCESS.match(line):
            self.finish()
            self._begin(_named_by_command(self._speaker, process))
        elif thread := _THREAD.match(line):
            name = thread["name"] or ""
            if self._threads and self._is_of_another_process(name):
                self.finish()
            self._threads.append(Thread(name, bool(thread["current"])))
            if self._entry is None:
                self._begin(self._speaker)
        elif self._threads and (frame := FRAME.search(line) or _SPIED_FRAME.match(line)):
            frames = self._threads[-1].frames
            if len(frames) < MOST_FRAMES:
                frames.append(frame_of(frame))
        else:
            return False
        return True

    def finish(self) -> None:
        entry = self._entry
        if entry and self._threads:
            crashed = entry.event.kind is LogEventKind.FATAL
            thread = telling_thread(self._threads, crashed=crashed)
            locate(entry.event, thread.frames)
            entry.void = not crashed and is_helper(thread.frames)
        self._entry = None
        self._threads = []

    def _begin(self, speaker: Speaker) -> None:
        # It is void until its threads have been read.
        self._entry = LogEntry(LogEvent(LogEventKind.SEEN), speaker, void=True)
        self._log.add(self._entry)

    def _is_of_another_process(self, next_name: str) -> bool:
        """Return whether the next thread begins another dump, where no line says so."""
        if next_name:
            return next_name == "MainThread" and any(t.name == next_name for t in self._threads)
        last = self._threads[-1]
        return not last.name and bool(last.frames) and last.frames[-1].function in ENTRY_POINTS


def _named_by_command(speaker: Speaker, process: re.Match[str]) -> Speaker:
    """Return the speaker with the process id, and any rank, that py-spy's heading shows."""
    command = process["command"]
    speaker = speaker._replace(pid=int(process["pid"]))
    if rank := re.search(r"(?:--(?:global[-_])?rank[= ]|\bRANK=)(\d{1,9})", command):
        speaker = speaker._replace(rank=int(rank[1]))
    if local := re.search(r"--local[-_]rank[= ](\d{1,6})", command):
        speaker = speaker._replace(local=int(local[1]))
    return speaker

"""Reads the frames that tracebacks, faulthandler and py-spy print, and what they wait in."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from ..._model.frames import is_machinery
from ..._model.records import UNKNOWN_OP, Frame, Stack
from ..calls import plain_op, users_stack

# A traceback has a comma after the line's number, and faulthandler none.
FRAME = re.compile(
    r'File\s+"(?P<file>[^"]{1,500})",\s+line\s+(?P<line>\d{1,9}),?\s+in\s+(?P<in>\S+)'
)
SPIED_FRAME = re.compile(r"\s*(?P<in>\S+)\s+\((?P<file>[^()]{1,500}?):(?P<line>\d{1,9})\)\s*$")
SPIED_PROCESS = re.compile(r"\s*Process\s+(?P<pid>\d{1,9}):\s+(?P<command>\S.*)")
THREAD = re.compile(
    r"\s*(?:(?P<current>Current\s+thread|Stack)|Thread)(?:\s+\w+)?(?:\s+\[.{0,40}\])?\s+"
    r'\((?:most\s+recent\s+call\s+first|idle|active)[^)]*\)(?::\s+"(?P<name>[^"]*)")?'
)
DEVICE_WAIT = "synchronize"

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
VAGUE_WAITS = frozenset({DEVICE_WAIT, "backward"})
_ENTRY_POINTS = ("<module>", "_run_module_as_main")
_HELPERS = re.compile(
    r"torch/distributed/launcher/api\.py|deepspeed/launcher/|accelerate/commands/launch\.py"
    r"|data/_utils/worker\.py|_inductor/compile_worker/|multiprocessing/resource_tracker\.py"
    r"|torch/multiprocessing/spawn\.py:join"
)
_SHORTENED = re.compile(r"torch/|(?:threading|runpy|selectors|queue|subprocess|contextlib)\.py$")


def frame_of(match: re.Match[str]) -> Frame:
    return Frame(match["file"], int(match["line"]), match["in"])


def users_frames(innermost_first: Sequence[Frame]) -> Stack:
    """py-spy leaves out the start of a library's path."""
    return users_stack(frame for frame in innermost_first if not _SHORTENED.match(frame.file))


def waiting_call(innermost_first: Sequence[Frame]) -> str:
    """The function of torch's in which a stack waits for other ranks, or else nothing."""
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
    frames: list[Frame] = field(default_factory=list)  # Innermost first.


def telling_thread(threads: Sequence[Thread], *, crashed: bool) -> Thread:
    """The one that crashed, or one in a collective, or else the main thread."""

    def rank(thread: Thread) -> tuple[bool, ...]:
        call = waiting_call(thread.frames)
        outermost = thread.frames[-1].function if thread.frames else "_bootstrap"
        main = thread.name == "MainThread" or (not thread.name and outermost != "_bootstrap")
        return crashed and thread.current, bool(call) and call not in VAGUE_WAITS, main

    return max(reversed(threads), key=rank)  # faulthandler prints the main thread last.


def ends_a_process(threads: Sequence[Thread], next_name: str) -> bool:
    """Whether the next thread is another process's, where no line says so."""
    if next_name:
        return next_name == "MainThread" and any(each.name == next_name for each in threads)
    last = threads[-1]
    return not last.name and bool(last.frames) and last.frames[-1].function in _ENTRY_POINTS


def is_helper(frames: Sequence[Frame]) -> bool:
    """Whether a process is a launcher or one of a rank's workers, and so no rank itself."""
    return not frames or any(_HELPERS.search(f"{each.file}:{each.function}") for each in frames)

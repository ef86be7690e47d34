"""Describes a rank's exception for the supervisor, and packs it to be raised again there."""

from __future__ import annotations

import re
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from operator import attrgetter
from pathlib import Path
from types import CodeType
from typing import Any, Literal, TypeVar

import cloudpickle

from .._model.channel import EventWriter, ExceptionPending
from .._model.errors import DistReproError
from .._model.frames import is_machinery, own_frames
from .._model.records import Caught, Stack
from .._model.run import Failure
from .._model.text import place_text
from .._torch_private import recording as private
from .stacks import OWN_FOLDER, frame_at, split

Verb = Literal["fail", "skip", "xfail", "reject"]

# The exceptions that end a test without failing it. Only a loaded module can have raised one.
_WAYS_OUT: tuple[tuple[str, str, Verb], ...] = (
    ("pytest", "skip.Exception", "skip"),
    ("pytest", "xfail.Exception", "xfail"),
    ("unittest", "SkipTest", "skip"),
    ("hypothesis.errors", "UnsatisfiedAssumption", "reject"),
)
_PEER_FAILURE = re.compile(
    r"Connection (closed|reset)|Broken pipe|Socket (unexpectedly )?closed|Failed to recv"
    r"|[Tt]imed out|wait timeout|Socket Timeout|failed to pass monitoredBarrier|ncclRemoteError"
)
_RECORDER_FOLDER = str(Path(__file__).parent)
_waiting_for_no_peer: set[CodeType] = set()

Function = TypeVar("Function", bound=Callable[..., Any])


def waits_for_no_peer(function: Function) -> Function:
    """Mark a part of a hook whose call may time out, though it waits for no other rank."""
    _waiting_for_no_peer.add(function.__code__)
    return function


def is_peer_failure(error: BaseException) -> bool:
    """Return whether a call raised this because the peer that it waited for left, or was late.

    The message alone does not tell. A DataLoader says "timed out" too, and so does a kernel.
    """
    if not isinstance(error, RuntimeError):
        return False
    codes = [frame.f_code for frame, _ in traceback.walk_tb(error.__traceback__)]
    if not codes or not _waiting_for_no_peer.isdisjoint(codes):
        return False
    raised_in_hook = codes[-1].co_filename.startswith(_RECORDER_FOLDER)
    if not raised_in_hook and not private.waits_in_cpp(codes[-1]):
        return False
    message = str(error)
    return bool(_PEER_FAILURE.search(message)) and not message.startswith("CUDA error")


def _stack(error: BaseException) -> Stack:
    frames = traceback.walk_tb(error.__traceback__)
    return split((f.f_code.co_filename, line, f.f_code.co_name) for f, line in frames)[0]


def _printable(text: str) -> str:
    """Escape the surrogates that a file name which is not UTF-8 has. No report can hold them."""
    return text.encode(errors="backslashreplace").decode()


def _summary(error: BaseException) -> str:
    text = "<str() failed>"
    with suppress(Exception):
        text = _printable(str(error).strip())
    return ": ".join(filter(None, [type(error).__name__, text]))


def in_flight(error: BaseException | None) -> str | None:
    """Describe in one line an exception that is being handled, unless it is only control flow."""
    if not isinstance(error, Exception) or isinstance(error, StopIteration):
        return None
    text = _summary(error).partition("\n")[0][:200]
    if stack := own_frames(_stack(error)):
        text += f", raised at {place_text(stack[-1])}"
    return text


def as_caught(error: BaseException) -> Caught | None:
    """Describe an exception by the line that caught it, unless that line is torch's or Python's."""
    entry = error.__traceback__  # It starts at the last frame that the exception reached.
    if entry is None or is_machinery(entry.tb_frame.f_code.co_filename):
        return None
    code = entry.tb_frame.f_code
    line = frame_at(code.co_filename, entry.tb_lineno, code.co_name)
    return Caught(type(error).__name__, (line,))


def _verb(error: BaseException) -> Verb:
    for module, name, verb in _WAYS_OUT:
        if module in sys.modules and isinstance(error, attrgetter(name)(sys.modules[module])):
            return verb
    return "fail"


def failure_of(
    error: BaseException, issued: int, when: str, text: str | None, *, can_skip: bool = True
) -> Failure:
    """Describe an exception that came after `issued` records. `text` is its traceback, if made."""
    verb = _verb(error) if can_skip else "fail"
    finding = None
    if isinstance(error, DistReproError) and error.findings:
        finding = error.findings[0]
    if text is None:
        text = _users_traceback(error)
    return Failure(
        type_name=type(error).__name__,
        message=_summary(error) if verb == "fail" else _printable(str(error)),
        verb=verb,
        when=when,
        traceback=_printable(text),
        stack=_stack(error),
        issued=issued,
        is_peer_failure=is_peer_failure(error),
        finding=finding,
    )


def report_earlier(
    events: EventWriter, error: BaseException | None, issued: int, when: str = "clean-up"
) -> None:
    """Tell the supervisor about an exception that is still being handled.

    A rank may raise and then hang in its `finally` block, so that the exception never ends the
    program. If `error` only says that a peer has gone, the exception before it is sent instead.
    """
    while error is not None and is_peer_failure(error):
        error = error.__context__
    if error is None or isinstance(error, StopIteration | GeneratorExit) or not _stack(error):
        return
    if not isinstance(error, SystemExit) or error.code not in (None, 0):
        events.send(ExceptionPending(failure_of(error, issued, when, None)))


def being_handled() -> BaseException | None:
    """Return the exception that the main thread is handling. Any thread may ask."""
    handled: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error: BaseException | None = handled[1] if isinstance(handled, tuple) else handled  # 3.11
    return error


def _users_traceback(error: BaseException) -> str:
    """Format a traceback from the user's first frame on."""
    entry = error.__traceback__
    while entry and entry.tb_next and is_machinery(entry.tb_frame.f_code.co_filename):
        entry = entry.tb_next
    shown = traceback.TracebackException(type(error), error, entry)
    # Our hooks stand between the program and torch, where they would look like the cause.
    frames = zip(shown.stack, traceback.walk_tb(entry), strict=False)
    shown.stack[:] = [summary for summary, (frame, _) in frames if not _is_hook(frame.f_code)]
    return "".join(shown.format()).rstrip()


def _is_hook(code: CodeType) -> bool:
    return code.co_filename.startswith(OWN_FOLDER) and "__tracebackhide__" in code.co_varnames


def packed(error: BaseException) -> list[bytes]:
    """Return pickles of an exception and then of its classes. The first that loads is used."""
    pickles = []
    for candidate in (error, *type(error).__mro__[:-1]):
        with suppress(Exception):
            pickles.append(cloudpickle.dumps(candidate))
    return pickles

"""Keeps an error of the recorder's own from reaching the program that it records."""

from __future__ import annotations

import itertools
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

# Ends the recording of this process. It is given the reason, as a clause.
GiveUp = Callable[[str], None]

_NOT_RETURNED = object()


class CannotRecordError(Exception):
    """The program does something that the recorder cannot follow. The message says what."""


class _Original:
    """The function that a hook stands in for. It remembers how its call ended."""

    __slots__ = ("__wrapped__", "error", "result")

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function  # Under this name, `inspect.signature` sees through.
        self.result: Any = _NOT_RETURNED
        self.error: Exception | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        try:
            self.result = self.__wrapped__(*args, **kwargs)
        except Exception as error:
            self.error = error
            raise
        return self.result


def guarded(
    give_up: GiveUp,
    hook: Callable[..., Any],
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Call `hook(function, *args, **kwargs)`. If it fails, act as if only the function had run."""
    __tracebackhide__ = True
    original = _Original(function)
    try:
        return hook(original, *args, **kwargs)
    except Exception as error:
        if error is original.error:
            raise
        _stop_recording(give_up, error)
        if original.error is not None:
            raise original.error from None
    finally:
        original.error = None  # Its traceback leads back here, and the cycle would keep tensors.
    return function(*args, **kwargs) if original.result is _NOT_RETURNED else original.result


@contextmanager
def guarding(give_up: GiveUp) -> Iterator[None]:
    """Run code of the recorder's that stands in for no function of the program's."""
    try:
        yield
    except Exception as error:
        _stop_recording(give_up, error)


def _stop_recording(give_up: GiveUp, error: Exception) -> None:
    """Give up, as a record may be half made. Raise the error again if it is the program's."""
    if is_from_signal_handler(error):
        give_up(f"a signal handler raised {type(error).__name__} in the middle of a record")
        raise error
    if isinstance(error, CannotRecordError):
        give_up(str(error))
    else:
        give_up(f"the recorder failed ({error!r})")


def is_from_signal_handler(error: BaseException) -> bool:
    """Return whether a signal handler raised this, in whatever code it had interrupted.

    Python gives a handler the interrupted frame. So a handler is a function with an argument that
    is the frame before its own. The recorder's functions, which pass frames about, do not count.
    """
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for interrupted, frame in itertools.pairwise(frames):
        if frame.f_globals.get("__name__", "").startswith(__package__):
            continue
        for value in frame.f_locals.values():
            arguments = value if type(value) is tuple else (value,)
            if any(argument is interrupted for argument in arguments):
                return True
    return False

"""Keeps a fault of the recorder's own from reaching a program that it only watches."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

_NOT_RETURNED = object()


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
    give_up: Callable[[Exception], None],
    hook: Callable[..., Any],
    function: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Call `hook(function, ...)`. If the hook fails, it is as if the function alone had run."""
    __tracebackhide__ = True
    original = _Original(function)
    try:
        return hook(original, *args, **kwargs)
    except Exception as error:
        if error is original.error:
            raise
        give_up(error)
        if original.error is not None:
            raise original.error from None
    finally:
        original.error = None  # Its traceback leads back here, and the cycle would keep tensors.
    return function(*args, **kwargs) if original.result is _NOT_RETURNED else original.result

"""Counts the NCCL calls in a CUDA graph when they are sent: at each replay, and not at capture.

Ranks need not capture at the same time. One may meet a new shape and run a step eagerly, while its
peers replay their graphs of that step. The messages agree, and so must the records.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from ..guard import CannotRecordError

Send = Callable[[], object]  # Records one call again.


class Graphs:
    """Keeps the calls that each graph has captured.

    `begin_capture`, `end_capture` and `replay` are hooks around the methods of `CUDAGraph`, and
    each is given the original method first.
    """

    def __init__(self) -> None:
        self._calls: weakref.WeakKeyDictionary[Any, list[Send]] = weakref.WeakKeyDictionary()
        # This is shared by all threads, because torch's own thread runs a captured backward pass.
        self._capturing: list[Send] | None = None
        self._has_captured_calls = False

    @property
    def is_capturing(self) -> bool:
        return self._capturing is not None

    @property
    def spoil_flight_recorder(self) -> bool:
        """Whether torch's flight recorder must be left alone.

        Reading it queries CUDA events, and that fails a capture under way. It also lists a graph's
        calls at capture and not at replay, so its entries no longer line up with the records.
        """
        return self.is_capturing or self._has_captured_calls

    def begin_capture(self, begin: Callable[..., Any], graph: Any, *args: Any, **kw: Any) -> Any:
        __tracebackhide__ = True
        outer, self._capturing = self._capturing, []
        try:
            return begin(graph, *args, **kw)
        except BaseException:
            self._capturing = outer
            raise

    def end_capture(self, end: Callable[..., Any], graph: Any) -> Any:
        __tracebackhide__ = True
        calls, self._capturing = self._capturing, None
        result = end(graph)
        self._calls[graph] = calls or []
        return result

    def capture(self, send: Send) -> None:
        """Keep a call that was made on a capturing stream, for each replay of the graph."""
        if self._capturing is None:
            raise CannotRecordError("NCCL calls are captured without torch.cuda.CUDAGraph")
        self._has_captured_calls = True
        self._capturing.append(send)

    def replay(self, replay: Callable[..., Any], graph: Any) -> Any:
        __tracebackhide__ = True
        result = replay(graph)  # It only enqueues, and sends nothing if it raises.
        for send in self._calls.get(graph, ()):
            send()
        return result

"""The program's code that runs at a moment which it does not choose: signal handlers and timers."""

from __future__ import annotations

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from ..._model.reads import Answer, ReadKind
from ..._torch_private.recording import in_backward_task
from .log import Caller, ReadLog
from .patching import Patches
from .surroundings import Original

# Schedulers and users send these to warn or stop a job.
_SIGNALS = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU),
)

_Pending = tuple[str, Caller, Callable[[], object]]  # A name, who set it up, and what it runs.


class Signals:
    """Runs the program's handlers on request, as if their moment had come on this rank first.

    That moment can come at any time. It is offered at the first operator after each collective.
    """

    def __init__(self, log: ReadLog, patches: Patches) -> None:
        self._log = log
        self._installers: dict[int, Caller] = {}
        self._timers: dict[threading.Timer, Caller] = {}
        self._calls = 0
        patches.add(signal, "signal", self._install)
        patches.add(threading.Timer, "start", self._start_timer)

    def _install(self, original: Original, number: int, handler: Any) -> Any:
        self._installers[number] = self._log.caller()
        return original(number, handler)

    def _start_timer(self, original: Original, timer: threading.Timer) -> None:
        self._timers[timer] = self._log.caller()
        original(timer)

    def offer(self) -> None:
        __tracebackhide__ = True
        if self._calls == self._log.calls or in_backward_task() != -1:
            return
        if threading.current_thread() is not threading.main_thread():
            return
        self._calls = self._log.calls
        for name, caller, run in (*self._handlers(), *self._running_timers()):
            if self._log.ask(ReadKind.SIGNAL, (Answer.HAPPENS,), name, caller=caller):
                try:
                    run()
                except SystemExit:
                    os._exit(1)  # The other ranks would get the signal too, and exit as well.

    def _handlers(self) -> Iterator[_Pending]:
        numbers = list(_SIGNALS)
        seconds_to_alarm, _ = signal.getitimer(signal.ITIMER_REAL)
        if seconds_to_alarm and signal.SIGALRM in self._installers:
            numbers.append(signal.SIGALRM)
        for number in numbers:
            handler = signal.getsignal(number)
            if not callable(handler) or handler is signal.default_int_handler:
                continue
            # A handler that a module installed on import is shown by the line that it interrupts.
            installer = self._installers.get(number)
            stack = (installer and installer.stack) or self._log.caller().stack
            caller = Caller(int(number), stack, is_internal=False)
            yield number.name, caller, partial(handler, number, sys._getframe())

    def _running_timers(self) -> Iterator[_Pending]:
        for timer, caller in list(self._timers.items()):
            if timer.finished.is_set():
                del self._timers[timer]
            else:
                yield "a timer", caller, partial(_fire, timer)


def _fire(timer: threading.Timer) -> None:
    timer.cancel()
    timer.function(*timer.args, **timer.kwargs)

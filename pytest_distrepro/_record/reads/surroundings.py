"""The reads that involve no tensor: the clock, files, memory, random draws, errors and signals."""

from __future__ import annotations

import builtins
import datetime
import errno
import glob
import io
import json
import os
import pickle
import random
import shutil
import signal
import socket
import sys
import threading
import time
import urllib.request
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy
import psutil
import torch

from ..._model.frames import is_library
from ..._model.reads import Answer, ReadKind
from ..._torch_private.recording import in_backward_task
from .log import Caller, ReadLog
from .patching import Patches

Original = Callable[..., Any]

# In seconds. It is longer than any interval between checkpoints, and is no whole number of minutes.
_CLOCK_JUMP = 1_003_671
_SCARCE_BYTES = 64 * 1024
_AMPLE_BYTES = 2**40
_MANY_DRAWS = 2**17  # The extremes of this many stand for the ends of a distribution.
_SYSTEM_FOLDERS = ("/proc/", "/sys/", "/dev/", "/etc/")
# Schedulers and users send these to warn or stop a job.
_SIGNALS = (
    *(signal.SIGTERM, signal.SIGINT, signal.SIGHUP),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGXCPU),
)
_NUMPY_DRAWS = "random random_sample rand randn uniform normal randint integers choice binomial"


def hook_surroundings(log: ReadLog, patches: Patches) -> None:
    clock = _Clock(log)
    patches.add(time, "time monotonic perf_counter process_time", partial(clock.read, 1))
    patches.add(time, "time_ns monotonic_ns perf_counter_ns", partial(clock.read, 10**9))
    second = datetime.timedelta(seconds=1)
    patches.add(datetime.datetime, "now utcnow", partial(clock.read, second))

    patches.add(os.path, "exists lexists isfile isdir", partial(_exists, log))
    patches.add(os, "access", partial(_exists, log))
    patches.add(Path, "exists is_file is_dir", partial(_exists, log))
    patches.add(os.path, "getmtime", partial(_modified, log))
    patches.add(os, "listdir", partial(_listing, log))
    patches.add(glob, "glob iglob", partial(_listing, log))
    patches.add(Path, "glob rglob iterdir", partial(_listing, log))

    patches.add(psutil, "virtual_memory disk_usage", partial(_room, log))
    patches.add(shutil, "disk_usage", partial(_room, log))
    patches.add(psutil.Process, "memory_info", partial(_use, log))
    in_use = "memory_allocated memory_reserved max_memory_allocated max_memory_reserved"
    for devices in (torch.cuda, torch.accelerator):
        patches.add(devices, "mem_get_info get_memory_info", partial(_room, log))
        patches.add(devices, in_use, partial(_use, log))

    # Python's other draws, such as `randint` and `choice`, are made from these.
    shared = random.random.__self__  # type: ignore[attr-defined]
    patches.add(random, "random", partial(_python_draw, log, shared))
    patches.add(random.Random, "random _randbelow", _method(_python_draw, log), through=_RANDOM)
    shared = numpy.random.random.__self__  # type: ignore[attr-defined]
    patches.add(numpy.random, _NUMPY_DRAWS, partial(_numpy_draw, log, shared))
    for generator in (numpy.random.Generator, numpy.random.RandomState):
        patches.add(generator, _NUMPY_DRAWS, _method(_numpy_draw, log))

    may_fail = partial(_input_or_output, log)
    patches.add(builtins, "open", may_fail)
    patches.add(io, "open", may_fail)
    patches.add(Path, "open read_text read_bytes write_text write_bytes rename replace", may_fail)
    patches.add(os, "rename replace", may_fail)
    patches.add(shutil, "copy copy2 copyfile copytree move", may_fail)
    patches.add(socket, "create_connection", may_fail)
    patches.add(urllib.request, "urlopen", may_fail)
    for library in (torch, numpy):
        patches.add(library, "load save", may_fail)
    for parser in (json, pickle):
        patches.add(parser, "load loads", partial(_parse, log, parser))


_RANDOM = random.__file__


def _method(hook: Callable[..., Any], log: ReadLog) -> Callable[..., Any]:
    """Adapt a hook that takes a generator and a function, for a method of that generator."""

    def call(original: Original, generator: Any, /, *args: Any, **kwargs: Any) -> Any:
        return hook(log, generator, original.__get__(generator), *args, **kwargs)

    return call


class _Clock:
    """All of a rank's clocks. A change sets them forward, and they stay so."""

    def __init__(self, log: ReadLog) -> None:
        self._log = log
        self._seconds_ahead = 0

    def read(self, second: Any, original: Original, /, *args: Any, **kwargs: Any) -> Any:
        if self._log.ask(ReadKind.CLOCK, (Answer.LATER,)):
            self._seconds_ahead += _CLOCK_JUMP
        return original(*args, **kwargs) + self._seconds_ahead * second


def _is_installed(path: object) -> bool:
    """Return whether a path is of the system or of a library, and so alike on every node."""
    return str(path).startswith(_SYSTEM_FOLDERS) or is_library(str(path))


def _ask_of_file(log: ReadLog, answer: Answer, args: tuple[Any, ...]) -> Answer | None:
    path = str(args[0]) if args else "."
    if _is_installed(path):
        return None
    return log.ask(ReadKind.FILE, (answer,), path)


def _exists(log: ReadLog, original: Original, /, *args: Any, **kwargs: Any) -> bool:
    found = bool(original(*args, **kwargs))
    if _ask_of_file(log, Answer.MISSING if found else Answer.HAPPENS, args):
        return not found
    return found


def _modified(log: ReadLog, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    seconds = original(*args, **kwargs)
    if _ask_of_file(log, Answer.LATER, args):
        return seconds + _CLOCK_JUMP
    return seconds


def _listing(log: ReadLog, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Leave out the last name of a listing, which is likely the newest file's."""
    listing = original(*args, **kwargs)
    names = list(listing)
    if names and _ask_of_file(log, Answer.LOW, args):
        names.remove(max(names))
    return iter(names) if isinstance(listing, Iterator) else names


def _room(log: ReadLog, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Change a report of free memory or disk space."""
    report = original(*args, **kwargs)
    answer = log.ask(ReadKind.MEMORY, (Answer.SCARCE, Answer.HALVED))
    if answer is None:
        return report
    if type(report) is tuple:  # A card's free and total bytes.
        free, total = report
    else:
        free, total = getattr(report, "available", report.free), report.total
    free = free // 2 if answer is Answer.HALVED else min(free, _SCARCE_BYTES)
    if type(report) is tuple:
        return free, total
    used = total - free
    fields = {"available": free, "free": free, "used": used, "percent": 100 * used / total}
    return report._replace(**{name: fields[name] for name in report._fields if name in fields})


def _use(log: ReadLog, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    """Change a report of how much memory the process uses."""
    report = original(*args, **kwargs)
    if not log.ask(ReadKind.MEMORY, (Answer.LARGE,)):
        return report
    return _AMPLE_BYTES if isinstance(report, int) else report._replace(rss=_AMPLE_BYTES)


def _python_draw(log: ReadLog, generator: random.Random, draw: Original, /, *limit: int) -> Any:
    """Change `random()`, or the draw of a whole number below `limit`.

    The generator's state is the origin, so ranks that were seeded alike are known to agree.
    """
    origin = None
    if not isinstance(generator, random.SystemRandom):
        origin = hash(generator.getstate()[1])
    value = draw(*limit)
    answer = log.ask(ReadKind.RANDOM, (Answer.LOWEST, Answer.HIGHEST), origin=origin)
    if answer is Answer.LOWEST:
        return type(value)(0)
    if answer is Answer.HIGHEST:
        return limit[0] - 1 if limit else 1 - sys.float_info.epsilon
    return value


def _numpy_draw(log: ReadLog, generator: Any, draw: Original, /, *args: Any, **kwargs: Any) -> Any:
    if isinstance(generator, numpy.random.RandomState):
        state = generator.get_state(legacy=False)
    else:
        state = generator.bit_generator.state
    origin = zlib.crc32(pickle.dumps(state))
    value = draw(*args, **kwargs)
    is_array = numpy.ndim(value) > 0
    is_sample = is_array and draw.__name__ == "choice"  # Its members may have to be distinct.
    if is_sample or numpy.asarray(value).dtype.kind not in "biuf" or not numpy.size(value):
        return value
    answer = log.ask(ReadKind.RANDOM, (Answer.LOWEST, Answer.HIGHEST), origin=origin)
    if answer is None:
        return value
    extreme = numpy.min if answer is Answer.LOWEST else numpy.max
    if is_array:
        return numpy.full_like(value, extreme(value))
    if draw.__name__ in ("rand", "randn"):
        return type(value)(extreme(draw(_MANY_DRAWS)))
    return type(value)(extreme(draw(*args, **{**kwargs, "size": _MANY_DRAWS})))


def _input_or_output(log: ReadLog, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if args and isinstance(args[0], str | os.PathLike) and _is_installed(args[0]):
        return original(*args, **kwargs)
    answer = log.ask(ReadKind.IO, (Answer.HAPPENS, Answer.MISSING), "OSError")
    if answer is None:
        return original(*args, **kwargs)
    number = errno.ENOENT if answer is Answer.MISSING else errno.EIO
    raise OSError(number, f"{os.strerror(number)} (injected)")


def _parse(log: ReadLog, parser: Any, original: Original, /, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    error: Exception = pickle.UnpicklingError("damaged data (injected)")
    if parser is json:
        error = json.JSONDecodeError("damaged data (injected)", "", 0)
    if log.ask(ReadKind.IO, (Answer.HAPPENS,), type(error).__name__):
        raise error
    return original(*args, **kwargs)


class Signals:
    """Runs the program's signal handlers on request, as if the signal had reached this rank first.

    A signal can come at any time. It is offered at the first operator after each collective.
    """

    def __init__(self, log: ReadLog, patches: Patches) -> None:
        self._log = log
        self._installers: dict[int, Caller] = {}
        self._calls = 0
        patches.add(signal, "signal", self._install)

    def _install(self, original: Original, number: int, handler: Any) -> Any:
        self._installers[number] = self._log.caller()
        return original(number, handler)

    def offer(self) -> None:
        __tracebackhide__ = True
        if self._calls == self._log.calls or in_backward_task() != -1:
            return
        if threading.current_thread() is not threading.main_thread():
            return
        self._calls = self._log.calls
        for number in _SIGNALS:
            handler = signal.getsignal(number)
            if not callable(handler) or handler is signal.default_int_handler:
                continue
            # A handler that a module installed on import is shown by the line that it interrupts.
            installer = self._installers.get(number)
            stack = (installer and installer.stack) or self._log.caller().stack
            caller = Caller(int(number), stack, is_internal=False)
            if self._log.ask(ReadKind.SIGNAL, (Answer.HAPPENS,), number.name, caller=caller):
                try:
                    handler(number, sys._getframe())
                except SystemExit:
                    os._exit(1)  # The other ranks would get the signal too, and exit as well.

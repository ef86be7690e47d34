"""The reads of what lies around a rank: the clock, memory and random draws."""

from __future__ import annotations

import datetime
import pickle
import random
import resource
import shutil
import sys
import time
import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
import psutil
import torch

from ..._model.reads import Answer, ReadKind
from .log import ReadLog
from .patching import Patches

Original = Callable[..., Any]

# In seconds. It is longer than any interval between checkpoints, and is no whole number of minutes.
CLOCK_JUMP = 1_003_671
_NOW, _LOCAL_DATE = time.time, time.localtime  # As they are before they are hooked.
_SCARCE_BYTES = 64 * 1024
_AMPLE_BYTES = 2**40
_MANY_DRAWS = 2**17  # The extremes of this many stand for the ends of a distribution.
_NUMPY_DRAWS = (
    "random random_sample rand randn uniform normal standard_normal lognormal exponential beta"
    " gamma randint integers choice binomial poisson geometric"
)


def hook_surroundings(log: ReadLog, patches: Patches) -> None:
    clock = _Clock(log)
    patches.add(time, "time monotonic perf_counter process_time", partial(clock.read, 1))
    patches.add(time, "time_ns monotonic_ns perf_counter_ns", partial(clock.read, 10**9))
    second = datetime.timedelta(seconds=1)
    patches.add(datetime.datetime, "now utcnow", partial(clock.read, second))
    patches.add(time, "localtime gmtime", clock.read_date)
    patches.add(time, "strftime", clock.format_date)

    patches.add(psutil, "virtual_memory disk_usage", partial(_room, log))
    patches.add(shutil, "disk_usage", partial(_room, log))
    patches.add(psutil.Process, "memory_info", partial(_use, log))
    patches.add(resource, "getrusage", partial(_use, log))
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
            self._seconds_ahead += CLOCK_JUMP
        return original(*args, **kwargs) + self._seconds_ahead * second

    def read_date(self, original: Original, seconds: float | None = None, /) -> Any:
        return original(self.read(1, _NOW) if seconds is None else seconds)

    def format_date(self, original: Original, pattern: str, /, *date: Any) -> Any:
        return original(pattern, *date or [self.read_date(_LOCAL_DATE)])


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
    if isinstance(report, resource.struct_rusage):
        return resource.struct_rusage((*report[:2], _AMPLE_BYTES // 1024, *report[3:]))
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

"""Takes over pytest-timeout's clock while ranks run, so that its expiry costs only one test."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

_LEAST_REARMED = 1.0  # Seconds. The thread method ends the run, so leave time to raise our error.


class Clock:
    """What is left of a test's timeout. Starting templates and ranks is not the test's time."""

    def __init__(self, limit: float | None, left: float | None) -> None:
        self.limit, self.left = limit, left

    def spend(self, seconds: float) -> None:
        if self.left is not None:
            self.left -= seconds


class Timeouts:
    def __init__(self) -> None:
        self._armed: tuple[Any, float] | None = None  # pytest-timeout's settings, and since when.
        self._limit: float | None = None

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> Generator[None, object, object]:
        self._armed, self._limit = (settings, time.monotonic()), settings.timeout
        return (yield)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, object, object]:
        self._armed = None
        return (yield)

    @contextmanager
    def taken_over(self, item: pytest.Item) -> Iterator[Clock]:
        if self._armed is None:
            yield Clock(None, None)
            return
        (settings, since), hooks = self._armed, item.config.hook
        clock = Clock(self._limit, settings.timeout - (time.monotonic() - since))
        hooks.pytest_timeout_cancel_timer(item=item)
        try:
            yield clock
        finally:
            assert clock.left is not None
            if clock.left > 0:
                left = settings._replace(timeout=max(clock.left, _LEAST_REARMED))
                hooks.pytest_timeout_set_timer(item=item, settings=left)
                self._limit = clock.limit

"""Takes over pytest-timeout's clock while ranks run, so that its expiry costs only one test."""

from __future__ import annotations

import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import Any

import pytest

from ..._model.spec import TimeLimit

_LEAST_REARMED = 1.0  # Seconds. The thread method ends the run, so leave time to raise our error.


class Timeouts:
    """A plugin that follows pytest-timeout's timer, so that a world can borrow what is left of it.

    If that timer fired in this process, it would interrupt the supervisor or end the whole session.
    The supervisor keeps the deadline instead, and can then report where every rank was.
    """

    def __init__(self) -> None:
        self._armed: tuple[Any, float] | None = None  # pytest-timeout's settings, and since when.
        self._limit = 0.0

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_set_timer(self, settings: Any) -> Generator[None, object, object]:
        self._armed = settings, time.monotonic()
        self._limit = settings.timeout
        return (yield)

    @pytest.hookimpl(wrapper=True, optionalhook=True)
    def pytest_timeout_cancel_timer(self) -> Generator[None, object, object]:
        self._armed = None
        return (yield)

    @contextmanager
    def taken_over(self, item: pytest.Item) -> Iterator[TimeLimit | None]:
        """Stop the timer within the block, and give the time that is left, if there is a timer.

        The block subtracts what it has used, and the timer starts again with the rest.
        """
        if self._armed is None:
            yield None
            return
        settings, since = self._armed
        hooks = item.config.hook
        limit = TimeLimit(left=settings.timeout - (time.monotonic() - since), total=self._limit)
        hooks.pytest_timeout_cancel_timer(item=item)
        try:
            yield limit
        finally:
            if limit.left > 0:
                left = settings._replace(timeout=max(limit.left, _LEAST_REARMED))
                hooks.pytest_timeout_set_timer(item=item, settings=left)
                self._limit = limit.total

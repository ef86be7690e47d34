"""The only way in which watching reads the time or waits, so that a test can replace both."""

from __future__ import annotations

import threading
import time


class Clock:
    def now(self) -> float:
        """Return seconds since an arbitrary start. They mean nothing on another node."""
        return time.monotonic()

    def sleep(self, seconds: float, unless: threading.Event | None = None) -> None:
        """Wait for `seconds`, or until the event `unless` is set."""
        if unless is None:
            time.sleep(seconds)
        else:
            unless.wait(seconds)

"""A stream of bytes on disk that can run for ever: one writer appends, and its reader trims.

Such a *tape*, if named `events`, is the segments `events.0`, `events.1` and so on. It needs nothing
of a file system but that a file which was closed on one host can be read on another, as on NFS and
Lustre. NFS remembers for up to a minute that a name was not there, so a reader never opens a
segment before a listing of the folder has shown it.
"""

from __future__ import annotations

import errno
import os
from pathlib import Path
from typing import NamedTuple

PART_BYTES = 1 << 18  # Once a segment has this many, the next write begins another.


def private(path: str | Path, flags: int) -> int:
    """Open a file as `os.open` does. If that creates it, only its owner may read it."""
    return os.open(path, flags, 0o600)


class SegmentWriter:
    """Appends to a tape. One write never spans two segments."""

    def __init__(self, stem: Path) -> None:
        self._stem = stem
        self._part = self._written = 0
        self._fd: int | None = None

    def write(self, data: bytes) -> None:
        if self._written >= PART_BYTES:
            self.close()
            self._part, self._written = self._part + 1, 0
        if self._fd is None:
            flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT
            self._fd = private(f"{self._stem}.{self._part}", flags)
        if os.write(self._fd, data) < len(data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(self._stem))
        self._written += len(data)

    def close(self) -> None:
        """Let other hosts see what has been written. Writing may go on afterwards."""
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)


class TapePosition(NamedTuple):
    """The number of a segment, and a count of bytes in it."""

    part: int = 0
    offset: int = 0


class SegmentReader:
    """Follows a tape as it grows, from its start or from where another reader left off."""

    def __init__(self, stem: Path, position: TapePosition | None = None) -> None:
        self.position = position or TapePosition()
        self._stem = stem
        self._oldest = self.position.part
        self._has_begun = False

    def read(self) -> bytes:
        """Return what is new, up to the end of a segment. Nothing means that it has caught up."""
        self._has_begun = self._has_begun or self._is_listed(self.position.part)
        if not self._has_begun:
            return b""
        data = self._rest_of_part()
        if data or self.position.offset < PART_BYTES:
            return data
        following = self.position.part + 1
        if not self._is_listed(following):
            return b""
        if data := self._rest_of_part():  # Written just before the next segment was begun.
            return data
        self.position = TapePosition(following)
        return self._rest_of_part()

    def is_removed(self) -> bool:
        """Return whether someone has removed the segment that is being read."""
        return self._has_begun and not self._is_listed(self.position.part)

    def _is_listed(self, part: int) -> bool:
        return f"{self._stem.name}.{part}" in os.listdir(self._stem.parent)  # noqa: PTH208

    def _rest_of_part(self) -> bytes:
        part, offset = self.position
        try:
            with open(f"{self._stem}.{part}", "rb", buffering=0) as file:  # noqa: PTH123 (speed)
                file.seek(offset)
                data = file.readall()
        except FileNotFoundError:
            return b""
        self.position = TapePosition(part, offset + len(data))
        return data

    def trim(self) -> None:
        """Remove the segments that have been read to their end."""
        for part in range(self._oldest, self.position.part):
            Path(f"{self._stem}.{part}").unlink(missing_ok=True)
        self._oldest = self.position.part

"""Notices when a process below a rank makes a process group, since its calls are not recorded."""

from __future__ import annotations

import os
from pathlib import Path

from .._attach import spool


class Children:
    """A file to which each descendant of the rank adds its process id when it makes a group.

    A forked child does that through `note_group`. A new Python does it in `_attach/startup`, which
    `watch` puts on its path.
    """

    def __init__(self, file: Path) -> None:
        self._file, self._rank = file, os.getpid()

    def watch(self) -> None:
        """Arrange for the Pythons that this rank starts to write to the file."""
        self._file.unlink(missing_ok=True)  # A reused rank has had it before.
        os.environ[spool.BELOW_A_RANK] = str(self._file)
        os.environ["PYTHONPATH"] = spool.with_startup(os.environ.get("PYTHONPATH"))

    def note_group(self) -> None:
        """Note that this process has made a group, if it is a forked child of the rank."""
        if os.getpid() != self._rank:
            with self._file.open("a") as file:
                print(os.getpid(), file=file)

    def have_made_groups(self) -> bool:
        if not self._file.exists():
            return False
        return any(pid != str(self._rank) for pid in self._file.read_text().split())

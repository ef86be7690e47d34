"""Notices when a process below a rank makes a process group. Its calls are not recorded."""

from __future__ import annotations

import os
from pathlib import Path

from .._attach import spool


class Children:
    """Each that joins a world adds its id to a file. `_attach/startup` does so for a new Python."""

    def __init__(self, file: Path) -> None:
        self._file, self._rank = file, os.getpid()

    def watch(self) -> None:
        self._file.unlink(missing_ok=True)  # A reused rank has had it before.
        os.environ[spool.BELOW_A_RANK] = str(self._file)
        os.environ["PYTHONPATH"] = spool.with_startup(os.environ.get("PYTHONPATH"))

    def note_group(self) -> None:
        """A forked child has inherited the recorder, and comes here."""
        if os.getpid() != self._rank:
            with self._file.open("a") as file:
                print(os.getpid(), file=file)

    def have_made_groups(self) -> bool:
        return self._file.exists() and bool(set(self._file.read_text().split()) - {str(self._rank)})

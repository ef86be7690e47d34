"""The stored form of a watch folder's state, messages and events.

All three are pickles, and the folder's marker file holds their layouts (see
`_storage.schemas`). Version 1 left that file empty, so `version_1.json` has them.

You may add a field with a default to any stored class, or move the class. If
you rename or remove a class or a field, add it to `RENAMED`.
"""

from __future__ import annotations

import json
from functools import partial
from pathlib import Path
from typing import Any

from .._model.channel import Changed, Event
from .._storage.schemas import Layouts, Loader, Renames, Schema
from .messages import NodeMessage, Order
from .state import JobState

VERSION = 2
RENAMED: Renames = {
    "BuildState": "BuilderState",
    "JobRoster": "JobState",
    "Position": "TapePosition",
    "BuildState.kept": "records_kept",
    "BuildState.joined": "has_joined",
    "BuildState.signalled": "is_signalled",
    "BuildState.cancelled": "is_cancelled",
    "BuildState.troubled": "has_fault",
    "BuildState.lost": "has_lost_a_rank",
    "JobRoster.sound_worlds": "healthy_worlds",
    "JobRoster.seats": "membership",
    "WatchedWorld.progress": "state",
}

SCHEMA = Schema(JobState, NodeMessage, Order, Event)
MARKER = json.dumps(SCHEMA.layouts).encode()


def stored_layouts(version: int, marker: bytes) -> Layouts:
    if version == 1:
        marker = Path(__file__).with_name("version_1.json").read_bytes()
    layouts: Layouts = json.loads(marker)
    return layouts


def loader(version: int, marker: bytes) -> Loader:
    """Return a function that loads the pickles of a folder with this marker file."""
    if version == VERSION and MARKER.startswith(marker):  # It may be half written.
        return SCHEMA.load
    return partial(_load_earlier, SCHEMA.loader(stored_layouts(version, marker), RENAMED))


def _load_earlier(load: Loader, data: bytes) -> Any:
    """`Changed` names fields of `RankLog` in strings, which a schema cannot see."""
    value = load(data)
    if not isinstance(value, Changed):
        return value
    fields = {}
    for old, content in value.fields.items():
        if new := RENAMED.get(f"RankLog.{old}", old):
            fields[new] = content
    return Changed(fields)

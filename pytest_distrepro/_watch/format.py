"""The stored form of a watch folder's state, messages and events.

All three are pickles, and the folder's marker file holds their layouts (see
`_storage.schemas`). Version 1 left that file empty, so `version_1.json` has them.

You may add a field with a default to any stored class, or move the class. If
you rename or remove a class or a field, add it to `RENAMED`.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from .._model import channel
from .._model.run import Status
from .._storage.schemas import Layouts, Loader, Renames, Schema
from .messages import NodeMessage, Order
from .state import JobState

VERSION = 2
RENAMED: Renames = {
    "BuildState": "BuilderState",
    "History.roster": "replica_set",
    "JobRoster": "JobState",
    "Roster": "ReplicaSet",
    "Snapshot.roster": "replica_set",
    "Seen": "StateReply",
    "Failure.gave_up": "is_peer_failure",
    "RankLog.earlier": "pending_exception",
    "Position": "TapePosition",
    "Runner": "AccessRunner",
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


class Changed(NamedTuple):
    """Version 1's event for most news of a rank: new values for some fields of its log."""

    fields: dict[str, Any]

    def as_event(self) -> channel.RankEvent:
        """Return the event that says the same today."""
        match self.fields:
            case {"status": Status.RUNNING, "environment": environment}:
                return channel.Started(environment)
            case {"status": Status.FINISHED}:
                return channel.Finished()
        for names, event in _EVENTS_FOR_FIELDS.items():
            if self.fields.keys() == set(names):
                return event(*(self.fields[name] for name in names))
        raise ValueError(f"no event had the fields {sorted(self.fields)}")


_EVENTS_FOR_FIELDS: dict[tuple[str, ...], Callable[..., channel.RankEvent]] = {
    ("failure",): channel.Failed,
    ("earlier",): channel.ExceptionPending,
    ("exit_stack",): channel.Exiting,
    ("environment",): channel.EnvironmentRead,
    ("files",): channel.FilesCollected,
    ("threads",): channel.ThreadsSeen,
    ("steps",): channel.StepsCounted,
    ("unused_parameters", "ddp"): channel.GradientsMissing,
    ("unwaited", "waited_at"): channel.WaitsListed,
    ("unfinished", "unstarted"): channel.GpuBacklog,
}

SCHEMA = Schema(JobState, NodeMessage, Order, channel.RankEvent, Changed)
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
    value = load(data)
    if isinstance(value, Changed):
        return value.as_event()
    return value

"""Tells from a line's prefixes who printed it."""

from __future__ import annotations

import re
from typing import NamedTuple

# torch's own prefix may stand after anything, because a progress bar does not end its line.
_RANK = re.compile(r"\[rank(\d{1,9})\]: ?")
_LABELS = re.compile(
    r"""(?:\s*(?:
        (?P<task>\d{1,6}):(?=\s|$)                          # srun --label
      | \[\d+,(?P<mpi>\d{1,9})\]<std(?:err|out)>:           # mpirun --tag-output
      | \[(?!rank)[a-z_]+(?P<local>\d{1,4})\]:              # torchrun --tee
      | \((?:[\w.]+\ )?pid=(?P<pid>\d{1,9})(?:,\ ip=(?P<ip>[\w.:]+))?[^()]{0,80}\)  # Ray
      | \d{4}-\d\d-\d\dT[\d:.]+\S*(?:\ std(?:err|out)\ [FP])?                       # Kubernetes
      | (?P<host>[a-z\d][\w.-]{0,60}\d|localhost):(?=\s)    # pdsh, under DeepSpeed
    )){0,4}""",
    re.VERBOSE,
)
_IN_NAME = re.compile(
    r"(?<!node)(?<!node[_-])rank[_-]?(?P<task>\d{1,9})[^/]*$|attempt_\d+/(?P<local>\d{1,4})/std"
)


class Speaker(NamedTuple):
    """All the names that a line gives for the process that printed it."""

    rank: int | None = None
    task: int | None = None  # Slurm's or MPI's task is a rank, unless it is another launcher.
    local: int | None = None  # Its rank on its node.
    pid: int | None = None
    host: str = ""

    def identities(self) -> list[Speaker]:
        """Return the parts of this name that each stand for exactly one process."""
        identities = []
        if self.rank is not None:
            identities.append(Speaker(rank=self.rank))
        if self.local is not None or self.pid is not None:
            identities.append(self._replace(rank=None))
        return identities


NOBODY = Speaker()


def split_prefixes(line: str) -> tuple[Speaker, str]:
    """Return who printed a line, and the rest of the line."""
    labels = _LABELS.match(line)
    assert labels
    own = _RANK.search(line, 0, 4000)
    if not labels.end() and not own:
        return NOBODY, line
    speaker = Speaker(
        rank=int(own[1]) if own else None,
        task=optional_int(labels["task"] or labels["mpi"]),
        local=optional_int(labels["local"]),
        pid=optional_int(labels["pid"]),
        host=labels["host"] or labels["ip"] or "",
    )
    if not own:
        return speaker, line[labels.end() :].removeprefix(" ")
    body = line[own.end() :]
    while again := _RANK.match(body):  # Each `init_process_group` wraps the hook once more.
        body = body[again.end() :]
    return speaker, body


def owner_of(file: str) -> Speaker:
    """Return whose a file is by its name, as in rank_3.txt or under `torchrun --redirects`."""
    found = _IN_NAME.search(file)
    if not found:
        return NOBODY
    return Speaker(task=optional_int(found["task"]), local=optional_int(found["local"]))


def optional_int(text: str | None) -> int | None:
    return int(text) if text else None

"""Tells from a line's prefixes who printed it, and when."""

from __future__ import annotations

import re
from itertools import accumulate
from typing import NamedTuple

# torch's own, which may stand after anything: a progress bar does not end its line.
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
_STAMP = re.compile(
    r"(?:\b[EWIF]|\d{4}-)(?P<month>\d\d?)-?(?P<day>\d\d)[ T_](?P<h>\d\d):(?P<m>\d\d):(?P<s>\d\d)"
)
_IN_NAME = re.compile(
    r"(?<!node)(?<!node[_-])rank[_-]?(?P<task>\d{1,9})[^/]*$|attempt_\d+/(?P<local>\d{1,4})/std"
)
_DAYS_BEFORE = tuple(accumulate((0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30)))


class Speaker(NamedTuple):
    rank: int | None = None
    task: int | None = None  # Slurm's or MPI's: a rank, unless the task is another launcher.
    local: int | None = None  # Its rank on its node.
    pid: int | None = None
    host: str = ""


NOBODY = Speaker()


def split_prefixes(line: str) -> tuple[Speaker, str]:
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
    """Whose a file is by its name: rank_3.txt, or a path that `torchrun --redirects` makes."""
    found = _IN_NAME.search(file)
    if not found:
        return NOBODY
    return Speaker(task=optional_int(found["task"]), local=optional_int(found["local"]))


def optional_int(text: str | None) -> int | None:
    return int(text) if text else None


def time_of(text: str) -> int | None:
    """Of a line that begins with glog's timestamp, or one in ISO's order."""
    stamp = _STAMP.search(text, 0, 60)
    return seconds(stamp) if stamp else None


def seconds(stamp: re.Match[str]) -> int:
    """Into the year, which glog leaves out."""
    day = _DAYS_BEFORE[(int(stamp["month"]) - 1) % 12] + int(stamp["day"])
    return ((day * 24 + int(stamp["h"])) * 60 + int(stamp["m"])) * 60 + int(stamp["s"])

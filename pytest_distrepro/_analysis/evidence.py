"""A run that was read from logs or dumps, with what they leave open."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from .._model.records import TRANSFERS, UNKNOWN_OP, Collective
from .._model.run import RankLog, Run
from .._model.text import group_text


@dataclass
class Evidence(Run):
    source: Literal["log", "dump"] = "log"
    sizes: dict[str, int] = field(default_factory=dict)  # Of the groups whose size is certain.
    least_sizes: dict[str, int] = field(default_factory=dict)  # By the highest place that spoke.
    # By group and rank, when the stuck call began: in seconds, on that rank's own clock.
    began: dict[tuple[str, int], float] = field(default_factory=dict)
    whole: set[int] = field(default_factory=set)  # Ranks whose records go back to the start.
    anonymous: bool = False  # Nothing says which rank spoke, so the numbers are placeholders.
    doubts: list[str] = field(default_factory=list)  # Any of these makes a verdict a suspicion.
    notes: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)

    def knows(self, rank: int, group: str) -> bool:
        """Whether the evidence says how far a rank had come in a group."""
        return rank in self.whole or group in self.ranks[rank].forgotten

    def unlisted(self, group: str) -> int:
        """How many members, at least, cannot be named. A group of one never hangs."""
        size = self.sizes.get(group) or max(self.least_sizes.get(group, 0), 2)
        return max(0, size - len(self.groups[group].ranks))


class Stuck(NamedTuple):
    record: Collective
    group_size: int | None
    ranks: tuple[int, ...]


def stuck_ops(run: Run) -> list[Stuck]:
    """What the ranks were waiting in, the commonest first."""
    waiting: dict[Collective, list[int]] = {}
    for log in run.ranks:
        for index in waits_of(log):
            if log.records[index].op != UNKNOWN_OP:
                waiting.setdefault(log.records[index], []).append(log.rank)
    sizes = {name: len(group.ranks) for name, group in run.groups.items()}
    sizes = run.sizes if isinstance(run, Evidence) else sizes
    stuck = [Stuck(op, sizes.get(op.group), tuple(ranks)) for op, ranks in waiting.items()]
    return sorted(stuck, key=lambda each: -len(each.ranks))


def environment(run: Run) -> dict[str, str]:
    return run.environment if isinstance(run, Evidence) else run.ranks[0].environment


def waits_of(log: RankLog) -> list[int]:
    return [index for thread in log.threads for index in thread.records]


def is_peerless(record: Collective) -> bool:
    return record.op in TRANSFERS and record.peer is None


def longest_lag(timeout: float) -> float:
    """How many seconds apart two ranks of one run may time out. Any more, and it is two runs."""
    return 2 * timeout + 600


def group_words(run: Run, name: str) -> str:
    """As `group_text`, but owning up to members that cannot be named."""
    text = group_text(run.groups[name])
    if not isinstance(run, Evidence) or run.groups[name].is_default or not run.unlisted(name):
        return text
    least = "" if name in run.sizes else "at least "
    return f"{text.removesuffix(')')} and {least}{run.unlisted(name)} more)"

"""The function that each kind of finding registers its words with, and words that kinds share."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from functools import singledispatch
from typing import NamedTuple

from ..._model.findings import Finding
from ..._model.records import Collective
from ..._model.run import Run
from ..._model.verdicts import Table
from ..phrases import ranks_do, sentence

SAME_CALLS = "Make the same calls on every rank, in the same order."
SAME_GROUPS = (
    "Every rank must call new_group for every group, in the same order, also for groups that it is"
    " not in. With use_local_synchronization, members must have made equally many groups before."
)
SPLIT_BY_ALL = (
    "With device_id, and always from torch 2.15, new_group splits NCCL's communicator. So every"
    " rank must call it, members or not, and without use_local_synchronization. Up to torch 2.14, a"
    " gloo group of some ranks needs a world without device_id."
)
SAME_FORM = "Use one function on every rank: nccl2 runs a list as a separate call for each member."
FIRST_BATCH = "All of a group's ranks must be in its first op. Run a collective on it beforehand."


class Words(NamedTuple):
    """What a verdict says in its own words. Its tables and caveats are added to this."""

    headline: str
    advice: str = ""
    notes: Sequence[str] = ()
    details: Sequence[str] = ()  # These are shown unwrapped, as tracebacks and tables must be.
    quoted: Sequence[Table] = ()  # These tables were worded before, in a rank.


@singledispatch
def words(finding: Finding, run: Run) -> Words:
    """Return the words for a finding. Each class of finding registers its own function."""
    raise NotImplementedError(f"{type(finding).__name__} has no wording")


def same_steps(records: Collection[Collective]) -> str:
    """Return advice for ranks that are out of step, which names only what these calls use."""
    if all(record.issuer == "user" for record in records):
        return (
            "Every rank must run backward equally often, and through the same collectives. Autograd"
            " skips one whose inputs need no gradient, so give a placeholder requires_grad=True."
        )
    join = ""
    if any(record.issuer == "ddp" for record in records):
        join = ", or use DDP's `model.join()`"
    return (
        "Every rank must run forward and backward equally often, and sync gradients in the same"
        f" steps. Even out the batches{join}; agree before skipping a step."
    )


def blaming(finding: Finding, advice: str) -> str:
    """Put the odd ones out, if there are any, before the advice."""
    if not finding.culprits:
        return advice
    odd = ranks_do(finding.culprits, "is the odd one out", "are the odd ones out")
    return f"{sentence(odd)} {advice}"

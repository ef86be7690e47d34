"""A group with both NCCL and gloo never pairs a call on a CUDA tensor with one on a CPU tensor."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Finding, Kind, Section
from ..._model.records import same_group
from ..analysis import Analysis
from ..blame import minority
from ..sites import positions
from ..standstill import vain_waits


@dataclass(frozen=True, kw_only=True)
class CrossedDevices(Finding):
    kind: Kind = Kind.COLLECTIVE_MISMATCH
    op: str


def find(analysis: Analysis) -> Iterator[CrossedDevices]:
    for wait in vain_waits(analysis.standstill):
        record = wait.record
        if record is None or wait.is_transfer:
            continue
        # These ranks are in the same op of the same group, on either of its backends.
        alike = {}
        for rank, other in analysis.waits.items():
            theirs = other.record
            if theirs and theirs.op == record.op and same_group(theirs.group, record.group):
                alike[rank] = theirs
        if any(rank in alike and alike[rank].group != record.group for rank in wait.absent):
            yield CrossedDevices(
                culprits=minority({rank: each.device for rank, each in alike.items()}),
                sections=(Section(positions(analysis.ledger, analysis.waits, alike)),),
                op=record.op,
            )

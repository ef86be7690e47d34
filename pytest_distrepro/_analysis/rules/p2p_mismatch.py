"""A send and the receive that takes it must describe the same message."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..._model.findings import Conflict, Kind, Section
from ..._model.records import Collective
from ..analysis import Analysis
from ..ledger import Channel, Ledger, Route
from ..sites import call_sites
from .collective_mismatch import are_permuted

Half = tuple[int, int]  # A rank, and an index into its records.


@dataclass(frozen=True, kw_only=True)
class TransferMismatch(Conflict):
    """A send and its receive differ. The sites are the send, and then the receive."""

    kind: Kind = Kind.P2P_MISMATCH
    field: str  # One of "size", "shape", "dtype", "device", "tag", "group" or "batching".


def find(analysis: Analysis) -> Iterator[TransferMismatch]:
    """Yield the first pair that differs, of those that have not been found to agree yet."""
    ledger = analysis.ledger
    if Kind.P2P_MISMATCH in analysis.run.unchecked:
        return
    for route, channel in ledger.channels.items():
        if route.sender is None:
            continue
        for sent, received in _new_pairs(ledger, route, channel):
            send, receive = (route.sender, sent), (route.receiver, received)
            if field := _difference(ledger.record(*send), ledger.record(*receive)):
                yield mismatch(analysis, send, receive, field)
                return


def _new_pairs(ledger: Ledger, route: Route, channel: Channel) -> Iterator[tuple[int, int]]:
    """Yield the indices of each new send and its receive.

    A pair counts as agreed once the caller asks for the next.
    """
    if unanswered := ledger.unanswered(route):
        # Until it is answered, a receive from any source leaves the pairing open. But gloo
        # aborts one that is too small, and then the send it took is the one left over.
        aborted = ledger.run.ranks[route.receiver].exit_code is not None
        if aborted and len(channel.sends) > len(channel.receives):
            yield channel.sends[len(channel.receives)], unanswered[0]
        return
    paired = min(len(channel.sends), len(channel.receives))
    for position in range(ledger.agreed[route], paired):
        yield channel.sends[position], channel.receives[position]
        ledger.agreed[route] = position + 1


def _difference(send: Collective, receive: Collective) -> str | None:
    """Return the name of the first field in which the two halves differ."""
    fields = {
        "tag": (send.tag, receive.tag),  # They can only differ where the backend ignores them.
        "size": (send.numel_in, receive.numel_out),
        "dtype": (send.dtype, receive.dtype),
        "device": (send.device, receive.device),
    }
    for name, pair in fields.items():
        if len({*pair} - {None}) > 1:
            return name
    if send.shape != receive.shape and are_permuted([send, receive]):
        return "shape"
    return None


def mismatch(analysis: Analysis, send: Half, receive: Half, field: str) -> TransferMismatch:
    ledger = analysis.ledger
    sections = (Section(call_sites(ledger, [send, receive]), ledger.record(*send).group),)
    return TransferMismatch(
        culprits=_odd_half(ledger, send, receive),
        sections=sections,
        field=field,
    )


def _odd_half(ledger: Ledger, *halves: Half) -> tuple[int, ...]:
    """Return the rank whose half is unlike what other ranks transfer, if that singles one out."""
    pair = {rank for rank, _ in halves}
    usual: set[object] = set()
    for log in ledger.run.ranks:
        if log.rank not in pair:
            usual.update(_message(each) for each in log.records if each.peer is not None)
    odd = [rank for rank, index in halves if _message(ledger.record(rank, index)) not in usual]
    if len(odd) != 1:
        return ()
    return tuple(odd)


def _message(record: Collective) -> object:
    return record.numel_in or record.numel_out, record.dtype, record.tag

"""Rule: a send and the receive that takes it must describe the same message."""

from __future__ import annotations

from collections.abc import Iterator

from .._model.findings import Finding, Kind, Section
from .._model.records import Collective
from .._model.text import group_text
from .ledger import Channel, Ledger, Route
from .mismatch import Conflict
from .parting import record_site


class TransferCheck:
    """Finds the first conflicting pair, reading each pair once however often it is run."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._agreed: dict[Route, int] = {}

    def conflicts(self) -> Iterator[Conflict]:
        ledger = self._ledger
        if Kind.P2P_MISMATCH in ledger.run.unchecked:
            return
        for route, channel in ledger.channels.items():
            if route.sender is None:
                continue
            for send, receive in self._new_pairs(route, channel):
                sent = ledger.record(route.sender, send)
                if aspect := _difference(sent, ledger.record(route.receiver, receive)):
                    finding = conflicting_pair(
                        ledger, (route.sender, send), (route.receiver, receive), aspect
                    )
                    pair = frozenset({route.sender, route.receiver})
                    yield Conflict(finding, pair, pair)
                    return

    def _new_pairs(self, route: Route, channel: Channel) -> Iterator[tuple[int, int]]:
        if unanswered := self._ledger.unanswered(route):
            # Until it is answered, a receive from any source leaves the pairing open. But gloo
            # aborts one that is too small, and then the send it took is the one left over.
            aborted = self._ledger.run.ranks[route.receiver].exit_code is not None
            if aborted and len(channel.sends) > len(channel.receives):
                yield channel.sends[len(channel.receives)], unanswered[0]
            return
        paired = min(len(channel.sends), len(channel.receives))
        for position in range(self._agreed.get(route, 0), paired):
            yield channel.sends[position], channel.receives[position]
            self._agreed[route] = position + 1


def _difference(send: Collective, receive: Collective) -> str | None:
    aspects = {
        "size": (send.numel_in, receive.numel_out),
        "dtype": (send.dtype, receive.dtype),
        "device type": (send.device, receive.device),
    }
    return next((name for name, pair in aspects.items() if len({*pair} - {None}) > 1), None)


def conflicting_pair(
    ledger: Ledger, send: tuple[int, int], receive: tuple[int, int], aspect: str
) -> Finding:
    group = ledger.run.groups[ledger.record(*send).group]
    return Finding(
        Kind.P2P_MISMATCH,
        f"rank {send[0]}'s send and rank {receive[0]}'s receive differ in their {aspect}",
        odd_half(ledger, send, receive),
        (Section(group_text(group), (record_site(ledger, *send), record_site(ledger, *receive))),),
        advice=f"Give both sides the same {aspect}. Sends pair with receives in order, per tag.",
    )


def odd_half(ledger: Ledger, *halves: tuple[int, int]) -> tuple[int, ...]:
    """The rank whose half is unlike what other ranks transfer, if that singles one out."""

    def message(record: Collective) -> tuple[object, ...]:
        return record.numel_in or record.numel_out, record.dtype, record.tag

    pair = {rank for rank, _ in halves}
    usual = {
        message(record)
        for log in ledger.run.ranks
        if log.rank not in pair
        for record in log.records
        if record.peer is not None
    }
    odd = [rank for rank, index in halves if message(ledger.record(rank, index)) not in usual]
    return tuple(odd) if len(odd) == 1 else ()

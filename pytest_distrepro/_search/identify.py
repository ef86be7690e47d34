"""From a stuck message, typed or in a log, to the configurations that a simulation bears out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .._analysis.stuck import stuck_ops
from .._model import backends
from .._model.errors import InputError
from .._model.spec import WorldSpec, checked_size
from .._model.text import shortened
from .._readers import read_runs
from .._reproduce.lora import LoraRepro
from ..lora import LoraCase
from ..lora._geometry import BUILT_IN
from . import senders
from .senders import BLOCK, OPS, Match, MessageSize, SimulationError, Simulator, UnsupportedError

_MOST_SIMULATED = 16


def typed(given: MessageSize) -> MessageSize:
    """With the number of ranks, which both sizes together imply."""
    sizes, ranks = sorted(filter(None, (given.numel_in, given.numel_out))), given.ranks
    if not sizes:
        raise InputError("give a log, or the message's --numel-in")
    if len(sizes) == 2:
        implied, rest = divmod(sizes[1], sizes[0])
        if rest or ranks not in (None, implied):
            times = "a whole number of" if ranks is None else ranks
            raise InputError(f"one of --numel-in and --numel-out must be {times} times the other")
        ranks = implied
    return given._replace(ranks=_checked_ranks(ranks))


def logged(paths: Sequence[str], given: MessageSize) -> list[MessageSize]:
    if given.numel_in or given.numel_out:
        raise InputError("give a log or the message's sizes, not both")
    stuck = [each for _, run in read_runs(paths) for each in stuck_ops(run)]
    ops = (given.op,) if given.op else OPS
    messages = []
    for record, group_size, _ in stuck:
        if record.op in ops and record.numel_in:
            # The sizes say how many ranks share the message, which under HSDP is not the job's.
            part, whole = sorted((record.numel_in, record.numel_out or record.numel_in))
            shares = whole // part if whole > part and not whole % part else None
            ranks = _checked_ranks(shares or given.ranks or group_size)
            numel_out = record.numel_out if shares else None
            messages.append(MessageSize(ranks, record.op, record.numel_in, numel_out))
    if not messages:
        seen = shortened(sorted({each.record.op for each in stuck})) or "nothing"
        raise InputError(
            f"no {' or '.join(ops)} of known size is stuck (stuck: {seen}): give --numel-in"
        )
    return list(dict.fromkeys(messages))


def _checked_ranks(ranks: int | None) -> int:
    if ranks is None:
        raise InputError("give --ranks: FSDP2's padding depends on it")
    if ranks == 1:
        raise InputError("FSDP2 sends nothing on one rank")
    return checked_size(ranks, "--ranks", backends.FAKE.name)


class Identification:
    def __init__(self, model: str, targets: Sequence[str]) -> None:
        try:
            self._geometry = LoraCase(model=model)._geometry
            self.target_sets = senders.target_sets(targets)
        except ValueError as error:
            raise InputError(str(error)) from None
        self.model = model
        self.matches: list[Match] = []
        self.notes: list[str] = []

    def look_up(self, wanted: Sequence[MessageSize], simulator: Simulator | None) -> None:
        for message in wanted:
            sizes = senders.llama_sizes(self._geometry, message.ranks)
            if simulator and self.model not in BUILT_IN:
                try:
                    sizes = simulator.sizes(message.ranks)
                except UnsupportedError as error:
                    raise InputError(str(error)) from None
                except SimulationError as why:
                    self.notes.append(f"Taken for a plain Llama, as it cannot be simulated: {why}")
                    simulator = None
            self.matches += senders.matches(message, self._geometry, sizes, self.target_sets)
        if simulator:
            self._confirm(simulator)

    def _confirm(self, simulator: Simulator) -> None:
        """Drop the matches that the simulation does not bear out."""
        found, note = self.matches, self.notes.append
        unsupported: dict[senders.Targets, str] = {}
        for place, match in enumerate(found[:_MOST_SIMULATED]):
            if match.targets in unsupported:
                continue
            try:
                found[place] = replace(match, confirmed=simulator.confirms(match))
            except UnsupportedError as error:
                unsupported[match.targets] = " ".join(str(error).split())
            except SimulationError as error:
                note(f"{match.configuration} cannot be simulated: {error}")
            if found[place].confirmed is False:
                note(f"Left out {match.configuration}: simulated, it sends other sizes.")
        if found[_MOST_SIMULATED:]:
            note(f"Only the first {_MOST_SIMULATED} were simulated: narrow --targets.")
        found[:] = [m for m in found if m.confirmed is not False and m.targets not in unsupported]
        for targets, why in unsupported.items():
            if not any(match.confirmed for match in found):
                raise InputError(f"{why}. Fused or renamed projections are not supported")
            note(f"Left out targets {','.join(targets)}: {why}.")

    def data(self, match: Match) -> dict[str, Any]:
        blocks = [f"layers.{index}" for index in range(self._geometry.depth)]
        return {
            "r": match.r,
            "targets": list(match.targets),
            "units": blocks if match.unit == BLOCK else [match.unit],
            **match.message._asdict(),
            "confirmed": match.confirmed,
        }

    def repro(self, number: int | None, backend: str) -> LoraRepro:
        """Of the match with this number, counted from 1, or of the only one."""
        count = len(self.matches)
        if (number or 1) > count or (count > 1 and not number):
            raise InputError(f"choose what to emit with --match, from 1 to {count}")
        match = self.matches[(number or 1) - 1]
        sent = match.message
        spec = WorldSpec(checked_size(sent.ranks, "--ranks", backend), backend)
        about = f"Sends the {sent}. A network fault shows only on the same nodes."
        return LoraRepro(match.case(self.model), spec, about=about, sends=(sent.op, sent.numel_in))

"""Looks up a stuck message, typed or read from a log, and confirms each match by simulation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from ..._launch.launcher import Launcher
from ..._model import backends
from ..._model.errors import InputError
from ..._model.spec import WorldSpec, checked_size
from ..._model.text import shortened
from ..._postmortem.reading import read_runs
from ..._postmortem.stuck import stuck_ops
from ..._reproduce.lora import LoraRepro
from ...lora import LoraCase
from ...lora._geometry import BUILT_IN
from ...lora._targets import (
    ALL_LINEAR,
    MATRICES,
    Targets,
    by_unit,
    is_llamas,
    llama_targets,
    subsets,
    words,
)
from . import senders
from .senders import OPS, Match, MessageSize, Scales, SimulationError, Simulator

USUAL_TARGETS = ("attn,mlp", "attn", "mlp", "q,v", "q,k,v", "unembed", ALL_LINEAR)
_MOST_SIMULATED = 16


def typed_message(given: MessageSize) -> MessageSize:
    """Check a message from the command line. If it has both sizes, they imply the ranks."""
    sizes = sorted(filter(None, (given.numel_in, given.numel_out)))
    if not sizes:
        raise InputError("give a log, or the message's --numel-in")
    ranks = given.ranks
    if len(sizes) == 2:
        implied, rest = divmod(sizes[1], sizes[0])
        if rest or ranks not in (None, implied):
            times = "a whole number of" if ranks is None else ranks
            raise InputError(f"one of --numel-in and --numel-out must be {times} times the other")
        ranks = implied
    return given._replace(ranks=_checked_ranks(ranks))


def logged_messages(paths: Sequence[str], given: MessageSize) -> list[MessageSize]:
    """Return the distinct all-gathers and reduce-scatters in which a dead job was stuck."""
    if given.numel_in or given.numel_out:
        raise InputError("give a log or the message's sizes, not both")
    stuck = []
    for _, run in read_runs(paths):
        stuck += stuck_ops(run)
    ops = (given.op,) if given.op else OPS
    messages = []
    for record, group_size, _ in stuck:
        if record.op in ops and record.numel_in:
            part, whole = sorted((record.numel_in, record.numel_out or record.numel_in))
            if whole > part and not whole % part:
                # The sizes say how many ranks share the message. Under HSDP, the job has more.
                ranks = _checked_ranks(whole // part)
                numel_out = record.numel_out
            else:
                ranks = _checked_ranks(given.ranks or group_size)
                numel_out = None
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
    """One question about a model. `look_up` fills in its `matches` and `notes`.

    Each of `targets` is a set of targets to try, and "any" asks for every set. If none is given,
    the usual sets are tried.
    """

    def __init__(
        self, model: str, targets: Sequence[str], *, dora: bool, modules_to_save: Sequence[str]
    ) -> None:
        self.every_set = "any" in targets
        self._asked: list[Targets] = []
        self._usual: list[Targets] = []
        if not targets:
            self._usual = [tuple(words([text])) for text in USUAL_TARGETS]
        elif not self.every_set:
            self._asked = [tuple(words([text])) for text in targets]
        if () in self._asked:
            raise InputError("--targets is empty")
        try:
            self._template = LoraCase(model=model, dora=dora, modules_to_save=modules_to_save)
            for spelled in self._asked:
                replace(self._template, targets=spelled)
        except ValueError as error:
            raise InputError(str(error)) from None
        self.model = model
        self.target_sets: list[Targets] = []  # The sets that were tried.
        self.matches: list[Match] = []
        self.notes: list[str] = []

    def look_up(self, wanted: Sequence[MessageSize], launcher: Launcher, *, simulate: bool) -> None:
        """Find what sends these messages. Sizes are calculated for a Llama, and else measured."""
        simulator = Simulator(launcher, self._template)
        is_built_in = self.model in BUILT_IN
        can_build = is_built_in or all(map(find_spec, ("transformers", "peft")))
        is_llama_like = self._template._geometry and all(map(is_llamas, self._asked))
        if is_built_in or (is_llama_like and not (simulate and can_build)):
            scales = self._calculated()
            if simulate and not can_build:
                self.notes.append(
                    "Taken for a plain Llama, as it cannot be simulated:"
                    " pip install transformers peft"
                )
        else:
            scales = simulator.scales(self._asked, self._usual, self.every_set)
        adapters: dict[Targets, Any] = {}
        for targets, weights in scales.adapters.items():
            adapters.setdefault(tuple(replace(self._template, targets=targets).targets), weights)
        self.target_sets = list(adapters)
        for message in wanted:
            self.matches += senders.matches(message, Scales(scales.base, adapters))
        if simulate and can_build:
            self._confirm(simulator)

    def _calculated(self) -> Scales:
        """Return the weights of a Llama-like model, from its sizes alone."""
        geometry = self._template._geometry
        assert geometry
        sets = [*self._asked, *self._usual]
        if self.every_set:
            sets = [*subsets(MATRICES[:-1]), MATRICES[-1:]]
        parts = []
        for targets in sets:
            parts += by_unit(llama_targets(targets))
        if "lm_head" in self._template.modules_to_save:
            parts = [part for part in parts if part != ("unembed",)]
        return senders.llama_scales(self._template, geometry, parts)

    def _confirm(self, simulator: Simulator) -> None:
        """Simulate the first matches, and drop those that turn out to send other sizes."""
        kept = []
        for match in self.matches[:_MOST_SIMULATED]:
            try:
                if simulator.confirms(match):
                    kept.append(replace(match, confirmed=True))
                else:
                    self.notes.append(
                        f"Left out {match.configuration}: simulated, it sends other sizes."
                    )
            except SimulationError as error:
                self.notes.append(f"{match.configuration} cannot be simulated: {error}")
                kept.append(match)
        if untried := self.matches[_MOST_SIMULATED:]:
            self.notes.append(f"Only the first {_MOST_SIMULATED} were simulated: narrow --targets.")
        self.matches = kept + untried

    def data(self, match: Match) -> dict[str, Any]:
        return {
            "r": match.r,
            "targets": list(match.targets),
            "units": list(match.unit.names),
            **match.message._asdict(),
            "confirmed": match.confirmed,
        }

    def repro(self, number: int | None, backend: str) -> LoraRepro:
        """Return the reproducer of the match with this number, counted from 1, or the only one."""
        count = len(self.matches)
        if (number or 1) > count or (count > 1 and not number):
            raise InputError(f"choose what to emit with --match, from 1 to {count}")
        match = self.matches[(number or 1) - 1]
        sent = match.message
        spec = WorldSpec(checked_size(sent.ranks, "--ranks", backend), backend)
        about = f"Sends the {sent}. A network fault shows only on the same nodes."
        return LoraRepro(
            match.case(self._template), spec, about=about, sends=(sent.op, sent.numel_in)
        )

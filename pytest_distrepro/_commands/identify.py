"""`distrepro identify`: which LoRA configuration and unit sends a message."""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from .._analysis.stuck import stuck_ops
from .._launch.launcher import Launcher
from .._model.errors import InputError
from .._model.spec import WorldSpec, checked_size
from .._model.text import shortened, table
from .._readers import read_runs
from .._report.json_report import VERSION
from .._report.phrases import unit_text
from .._reproduce.lora import LoraRepro
from .._search import senders
from .._search.reproducers import write_reproducers
from .._search.senders import BLOCK, HIGHEST_R, OPS, Match, Message, SimulationError, Simulator
from ..lora._case import LoraCase, normal_targets
from ..lora._geometry import BUILT_IN, Geometry

_MOST_SIMULATED = 16


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", metavar="LOG", help="take the stuck message from here; - to paste")
    add("--model", required=True, help=f"{', '.join(BUILT_IN)}, or a transformers config.json")
    add("--ranks", type=int, metavar="N", help="how many ranks the model is sharded over")
    add("--numel-in", type=_count, metavar="N", help="the log's NumelIn")
    add("--numel-out", type=_count, metavar="N", help="the log's NumelOut")
    add("--op", choices=OPS, help="default: either")
    add(
        "--targets",
        action="append",
        metavar="SET",
        help="a set to try, such as q,k,o, in place of the usual ones (repeatable); or 'any'",
    )
    add("--no-simulation", action="store_true", help="only calculate")
    add("--emit", type=Path, metavar="DIR", help="write a reproducer for the match")
    add("--match", type=_count, metavar="N", help="the match to emit, if there are several")
    add(
        "--backend",
        choices=("nccl", "gloo", "fake"),
        default="nccl",
        help="of the reproducer (default: nccl)",
    )
    add("--confirm", action="store_true", help="run the reproducer once, here")


def _count(text: str) -> int:
    digits = text.replace(",", "").strip()
    if not digits.isdecimal() or not 0 < len(digits.lstrip("0")) < 20:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(digits)


def run(arguments: argparse.Namespace) -> int:
    try:
        geometry = LoraCase(model=arguments.model)._geometry
        target_sets = _target_sets(arguments.targets)
    except ValueError as error:
        raise InputError(str(error)) from None
    if arguments.emit and arguments.emit.is_file():
        raise InputError(f"--emit needs a folder, and {arguments.emit} is a file")
    if not arguments.emit and (arguments.match or arguments.confirm):
        raise InputError("--match and --confirm go with --emit")
    wanted = _logged(arguments) if arguments.paths else [_given(arguments)]
    with Launcher() as launcher:
        simulator = None if arguments.no_simulation else Simulator(launcher, arguments.model)
        notes: list[str] = []
        found: list[Match] = []
        for message in wanted:
            sizes = senders.llama_sizes(geometry, message.ranks)
            if simulator and arguments.model not in BUILT_IN:
                try:
                    sizes = simulator.sizes(message.ranks)
                except senders.UnsupportedError as error:
                    raise InputError(str(error)) from None
                except SimulationError as error:
                    notes.append(f"Taken for a plain Llama, as it cannot be simulated: {error}")
                    simulator = None
            found += senders.matches(message, geometry, sizes, target_sets)
        if simulator:
            found = _simulated(found, simulator, notes)
        if arguments.json:
            matches = [_match_data(match, geometry) for match in found]
            print(json.dumps({"version": VERSION, "matches": matches, "notes": notes}, indent=1))
        else:
            print(*_lines(arguments, wanted, found, geometry), *notes, sep="\n")
        if found and arguments.emit:
            _emit(found, arguments, launcher)
    return 0 if found else 1


def _target_sets(given: Sequence[str] | None) -> Sequence[senders.Targets]:
    if given is None:
        return senders.USUAL_TARGETS
    return senders.every_target_set() if "any" in given else list(map(normal_targets, given))


def _given(arguments: argparse.Namespace) -> Message:
    sizes = sorted(filter(None, (arguments.numel_in, arguments.numel_out)))
    if not sizes:
        raise InputError("give a log, or the message's --numel-in")
    ranks = arguments.ranks
    if len(sizes) == 2:
        implied, rest = divmod(sizes[1], sizes[0])
        if rest or ranks not in (None, implied):
            times = "a whole number of" if ranks is None else ranks
            raise InputError(f"one of --numel-in and --numel-out must be {times} times the other")
        ranks = implied
    return Message(_checked_ranks(ranks), arguments.op, arguments.numel_in, arguments.numel_out)


def _checked_ranks(ranks: int | None) -> int:
    if ranks is None:
        raise InputError("give --ranks: FSDP2's padding depends on it")
    if ranks == 1:
        raise InputError("FSDP2 sends nothing on one rank")
    return checked_size(ranks, "--ranks", "fake")


def _logged(arguments: argparse.Namespace) -> list[Message]:
    if arguments.numel_in or arguments.numel_out:
        raise InputError("give a log or the message's sizes, not both")
    stuck = [each for _, run in read_runs(arguments.paths) for each in stuck_ops(run)]
    ops = (arguments.op,) if arguments.op else OPS
    messages = []
    for record, group_size, _ in stuck:
        if record.op in ops and record.numel_in:
            # The sizes say how many ranks share the message, which under HSDP is not the job's.
            part, whole = sorted((record.numel_in, record.numel_out or record.numel_in))
            shares = whole // part if whole > part and not whole % part else None
            ranks = _checked_ranks(shares or arguments.ranks or group_size)
            messages.append(Message(ranks, record.op, record.numel_in, shares and record.numel_out))
    if not messages:
        seen = shortened(sorted({each.record.op for each in stuck})) or "nothing"
        raise InputError(
            f"no {' or '.join(ops)} of known size is stuck (stuck: {seen}): give --numel-in"
        )
    return list(dict.fromkeys(messages))


def _simulated(found: list[Match], simulator: Simulator, notes: list[str]) -> list[Match]:
    """Less the matches that the simulation does not bear out."""
    unsupported: dict[senders.Targets, str] = {}
    for place, match in enumerate(found[:_MOST_SIMULATED]):
        if match.targets in unsupported:
            continue
        try:
            found[place] = replace(match, confirmed=simulator.confirms(match))
        except senders.UnsupportedError as error:
            unsupported[match.targets] = " ".join(str(error).split())
        except SimulationError as error:
            notes.append(f"{_configuration(match)} cannot be simulated: {error}")
        if found[place].confirmed is False:
            notes.append(f"Left out {_configuration(match)}: simulated, it sends other sizes.")
    if found[_MOST_SIMULATED:]:
        notes.append(f"Only the first {_MOST_SIMULATED} were simulated: narrow --targets.")
    kept = [m for m in found if m.confirmed is not False and m.targets not in unsupported]
    if unsupported and not any(match.confirmed for match in kept):
        why = next(iter(unsupported.values()))
        raise InputError(f"{why}. Fused or renamed projections are not supported")
    notes += [f"Left out targets {','.join(some)}: {why}." for some, why in unsupported.items()]
    return kept


def _configuration(match: Match) -> str:
    if match.r:
        return f"r={match.r}, targets {','.join(match.targets)}"
    return "no LoRA" if match.message.op == "reduce_scatter" else "no adapter in the unit"


def _units(match: Match, geometry: Geometry) -> list[str]:
    return [f"layers.{n}" for n in range(geometry.depth)] if match.unit == BLOCK else [match.unit]


def _match_data(match: Match, geometry: Geometry) -> dict[str, Any]:
    return {
        "r": match.r,
        "targets": list(match.targets),
        "units": _units(match, geometry),
        **match.message._asdict(),
        "confirmed": match.confirmed,
    }


def _message_text(message: Message) -> str:
    sizes = {"in": message.numel_in, "out": message.numel_out}
    known = " and ".join(f"{numel} {side}" for side, numel in sizes.items() if numel)
    return f"{message.op or 'a message'} of {known} on {message.ranks} ranks"


def _lines(
    arguments: argparse.Namespace,
    wanted: Sequence[Message],
    found: Sequence[Match],
    geometry: Geometry,
) -> list[str]:
    model = arguments.model
    asked = shortened(list(map(_message_text, wanted)), "; ")
    if not found:
        sets = [",".join(targets) for targets in _target_sets(arguments.targets)]
        every = "any" in (arguments.targets or ())
        tried = "every target set" if every else f"targets {'; '.join(sets)}"
        return [
            f"No configuration of {model} matches: {asked}.",
            f"Tried no LoRA, and r from 1 to {HIGHEST_R} with {tried}."
            + " Try --targets any." * (not every),
            "Fused projections, such as qkv_proj, are not tried. Under HSDP or tensor parallelism,"
            " --ranks is the size of the shard group.",
        ]
    rows: list[tuple[str, ...]] = [("", "configuration", "unit", "op", "in", "out", "simulation")]
    for number, match in enumerate(found, 1):
        first, *rest = map(unit_text, _units(match, geometry))
        units, sent = f"{first} to {rest[-1]}" if rest else first, match.message
        sizes = map(str, (sent.op, sent.numel_in, sent.numel_out))
        rows.append(
            (
                str(number),
                _configuration(match),
                units,
                *sizes,
                "confirmed" if match.confirmed else "not run",
            )
        )
    count = f"{len(found)} match{'es' * (len(found) > 1)}"
    lines = [f"{count} in {model} for {asked}:", "", *(f"  {line}" for line in table(rows)), ""]
    return [
        *lines,
        "Adapters in other units do not change a message, so the job may have more targets.",
    ]


def _emit(found: Sequence[Match], arguments: argparse.Namespace, launcher: Launcher) -> None:
    if (arguments.match or 1) > len(found) or (len(found) > 1 and not arguments.match):
        raise InputError(f"choose what to emit with --match, from 1 to {len(found)}")
    match = found[(arguments.match or 1) - 1]
    sent = match.message
    assert sent.op
    assert sent.numel_in
    repro = LoraRepro(
        match.case(arguments.model),
        WorldSpec(checked_size(sent.ranks, "--ranks", arguments.backend), arguments.backend),
        about=f"Sends the {_message_text(sent)}. A network fault shows only on the same nodes.",
        sends=(sent.op, sent.numel_in),
    )
    for each in write_reproducers([repro], arguments.emit, launcher, confirm=arguments.confirm):
        print(each, file=sys.stderr if arguments.json else sys.stdout)

"""`distrepro identify` says which LoRA configuration and unit sends a message."""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

from .._launch.launcher import Launcher
from .._model.errors import InputError
from .._model.spec import BACKENDS
from .._report.json_report import VERSION
from .._report.phrases import unit_text
from .._report.prose import text_of
from .._reproduce.lora import write_reproducers
from .._trials.identify import lookup
from .._trials.identify.senders import HIGHEST_R, OPS, MessageSize
from ..lora._geometry import BUILT_IN


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="*", metavar="LOG", help="take the stuck message from here; - to paste")
    add(
        "--model",
        required=True,
        help=f"{', '.join(BUILT_IN)}, or a transformers config.json, folder or hub name",
    )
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
    add("--dora", action="store_true", help="the adapters are DoRA's")
    add("--modules-to-save", default="", metavar="NAMES", help="modules that the job trains whole")
    add("--no-simulation", action="store_true", help="only calculate")
    add("--emit", type=Path, metavar="DIR", help="write a reproducer for the match")
    add("--match", type=_count, metavar="N", help="the match to emit, if there are several")
    backends = [name for name in BACKENDS if name != "auto"]
    add("--backend", choices=backends, default="nccl", help="of the reproducer (default: nccl)")
    add("--confirm", action="store_true", help="run the reproducer once, here")


def _count(text: str) -> int:
    """Read a count, which may have been pasted with commas between the thousands."""
    digits = text.replace(",", "").strip()
    if not digits.isdecimal() or not 0 < len(digits.lstrip("0")) < 20:
        raise argparse.ArgumentTypeError(f"expected a whole number, 1 or more, not {text!r}")
    return int(digits)


def run(arguments: argparse.Namespace) -> int:
    found = lookup.Identification(
        arguments.model,
        arguments.targets or (),
        dora=arguments.dora,
        modules_to_save=arguments.modules_to_save,
    )
    if arguments.emit and arguments.emit.is_file():
        raise InputError(f"--emit needs a folder, and {arguments.emit} is a file")
    if not arguments.emit and (arguments.match or arguments.confirm):
        raise InputError("--match and --confirm go with --emit")
    given = MessageSize(arguments.ranks, arguments.op, arguments.numel_in, arguments.numel_out)
    if arguments.paths:
        wanted = lookup.logged_messages(arguments.paths, given)
    else:
        wanted = [lookup.typed_message(given)]
    with Launcher() as launcher:
        found.look_up(wanted, launcher, simulate=not arguments.no_simulation)
        if arguments.json:
            matches = [found.data(match) for match in found.matches]
            data = {"version": VERSION, "matches": matches, "notes": found.notes}
            print(json.dumps(data, indent=1))
        else:
            asked = {"wanted": wanted, "every_set": found.every_set, "highest_r": HIGHEST_R}
            print(text_of("identify.txt.jinja", found=found, unit_text=unit_text, **asked))
        if found.matches and arguments.emit:
            repro = found.repro(arguments.match, arguments.backend)
            written = write_reproducers(
                [repro], arguments.emit, launcher, confirm=arguments.confirm
            )
            print(*written, sep="\n", file=sys.stderr if arguments.json else sys.stdout)
    return 0 if found.matches else 1

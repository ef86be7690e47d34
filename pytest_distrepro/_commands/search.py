"""`distrepro search` finds the configurations of LoRA, or of a script, that fail."""

from __future__ import annotations

import argparse
import json
import random
import re
from collections.abc import Sequence
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

from .._launch.launcher import Launcher, launch, print_notice
from .._model.backends import FAKE
from .._model.errors import InputError
from .._model.spec import AUTO, BACKENDS, WorldSpec, checked_spec
from .._rank.bodies import program_named
from .._report.html import search_page
from .._storage.search_report import SearchReport
from .._trials.progress import progress_bar
from .._trials.search.search import EDGE_REPEATS, EXAMPLES, RANDOM_SIZES, Search, SearchOptions
from .._trials.search.spelling import read_fault
from .._trials.search.summary import summary_text
from .._trials.search.workload import Workload, option_of
from .._trials.search.workloads.lora import LoraWorkload
from .._trials.search.workloads.lora_axes import AXES, given_values, read_axes
from .._trials.search.workloads.script import ScriptWorkload
from .._trials.search.workloads.script_axes import read_script_axes
from .options import (
    add_card_options,
    add_env,
    add_strict,
    add_timeout,
    add_virtual_gpus,
    check_folder,
    env_from,
    gpu_memory_from,
)

_UNFINISHED = 1  # The question was not answered, which must not look like a pass.
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    add = parser.add_argument_group("how to search (default: at random, shrinking)").add_argument
    add("--grid", action="store_true", help="run every combination of the given axes")
    add("--boundary", metavar="AXIS", help="find the edges along this axis")
    add(
        "--examples",
        type=int,
        metavar="N",
        help=f"random cases to draw (default: {EXAMPLES}, or as many as --budget allows)",
    )
    add(
        "--repeat",
        type=int,
        metavar="N",
        help=f"runs of each grid case (default: 1), or each side of an edge ({EDGE_REPEATS})",
    )
    add(
        "--budget",
        type=float,
        metavar="SECONDS",
        help="start no world after this long; a grid or boundary search that is cut short"
        f" with nothing found exits {_UNFINISHED}",
    )
    add("--seed", type=int, metavar="N", help="seed of the draws and the ranks (default: random)")
    add("--fresh", action="store_true", help="do not resume an unfinished search")
    add("--allow-frozen", action="store_true", help="count the imbalance of frozen units as a pass")

    about = "N is 8, 8,16 or 1..64. Repeat an option for more values, or for more sets."
    add = parser.add_argument_group("axes", about).add_argument
    add(
        "--model", help="tiny (default), agpt-2b, or a transformers config.json, folder or hub name"
    )
    for name, axis in AXES.items():
        bare: dict[str, Any] = {}
        if axis.bare:  # The option may be given without a value.
            bare = {"nargs": "?", "const": axis.bare}
        add(
            f"--{axis.option}",
            dest=name,
            action="append",
            metavar=axis.metavar,
            help=axis.help,
            **bare,
        )

    about = "After --, as in: -- train.py --lora-r {r} --targets {targets} --gpus {ranks}"
    add = parser.add_argument_group("your own script, in place of our step", about).add_argument
    add(
        "--axis",
        action="append",
        default=[],
        metavar="NAME=VALUES",
        help="a further axis, such as lr=1e-4,3e-4 or steps=1..8, filled in at {NAME}",
    )
    add("script", nargs=argparse.REMAINDER, metavar="-- SCRIPT ARGS", help="or -- -m MODULE ARGS")

    add = parser.add_argument_group("the worlds").add_argument
    add("--backend", choices=BACKENDS, default="auto", help="auto is NCCL if it can run every case")
    add_timeout(add)
    add_strict(add)
    add_env(add)
    add(
        "--inject",
        action="append",
        default=[],
        metavar="FAULT",
        help='inject a fault, such as "stall op=reduce_scatter numel=419840..1055232"',
    )
    add("--multinode", action="store_true", help="use the nodes of this torchrun or Slurm job")
    add("--share-gpus", action="store_true", help="run several NCCL ranks on one GPU")
    add_virtual_gpus(add)
    add_card_options(add)

    add = parser.add_argument_group("output").add_argument
    add(
        "--out",
        type=Path,
        default=Path("distrepro-search"),
        metavar="DIR",
        help="for the saved results and the reproducers (default: %(default)s)",
    )
    add("--no-reproducers", action="store_true", help="neither write nor run reproducers")
    add(
        "--report",
        type=Path,
        action="append",
        default=[],
        metavar="FILE",
        help="write a report: a page if FILE ends in .html, JSON if in .json (repeatable)",
    )


def run(arguments: argparse.Namespace) -> int:
    """Check all the input before any process is started, and then search."""
    given = {field.name: getattr(arguments, field.name) for field in fields(SearchOptions)}
    options = SearchOptions(**given)
    _check_paths(arguments.out, arguments.report)
    workload = _script_workload(arguments) if arguments.script else _lora_workload(arguments)
    spec = _largest_world(arguments, workload.axes.get("world_size", RANDOM_SIZES[:1]))
    is_virtual = options.virtual_gpus or spec.weightless
    if is_virtual and spec.backend != AUTO and not spec.semantics.on_gpu:
        option = "--weightless" if spec.weightless else "--virtual-gpus"
        raise InputError(f"{option} runs NCCL, so it does not go with --backend {spec.backend}")
    if spec.semantics.simulated and any(workload.axes.get("routing", ())):
        raise InputError("--routing makes ranks differ, and --backend fake runs only one")
    search = Search(workload, spec, options)
    return launch(partial(_search, search, workload, arguments), multinode=options.multinode)


def _lora_workload(arguments: argparse.Namespace) -> Workload:
    if arguments.axis:
        raise InputError("--axis is for your own script: name it after --")
    axes = read_axes(arguments.model or "tiny", vars(arguments))
    spelled = given_values("targets", vars(arguments))
    return LoraWorkload(axes, allow_frozen=arguments.allow_frozen, spelled_targets=spelled)


def _script_workload(arguments: argparse.Namespace) -> Workload:
    separator, *command = arguments.script
    if separator != "--":
        raise InputError(f"{separator!r} is no option. A script goes last, after --")
    is_module = command[:1] == ["-m"]
    if is_module:
        command = command[1:]
    if not command:
        raise InputError("name a script after --, as in: -- train.py --lora-r {r}")
    if re.fullmatch(r"python[0-9.]*|torchrun|accelerate|deepspeed", Path(command[0]).name):
        raise InputError(
            f"name the script alone, without {command[0]}: its ranks are started for it"
        )
    if arguments.model:
        raise InputError("--model is for our own training step: a script builds its own")
    if arguments.backend == FAKE.name:
        raise InputError("a script makes its own process group, so --backend fake cannot run it")
    program = program_named(command[0], command[1:], is_module=is_module)
    axes = read_script_axes(vars(arguments), arguments.axis)
    axes.setdefault("world_size", [2])  # A script may not work with any number of ranks.
    return ScriptWorkload(program, axes)


def _check_paths(out: Path, reports: Sequence[Path]) -> None:
    for path in reports:
        if path.suffix.lower() not in (".html", ".json") or path.is_dir():
            raise InputError(f"--report needs a file that ends in .html or .json, not {path}")
    check_folder(out)
    for path in reports:
        check_folder(path.parent)


def _largest_world(arguments: argparse.Namespace, sizes: Sequence[int]) -> WorldSpec:
    """Check the options for the smallest and the largest world, and return the largest."""
    env = env_from(arguments.env)
    faults = [read_fault(text) for text in arguments.inject]
    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    is_virtual = arguments.virtual_gpus or arguments.weightless
    for size in (sizes[0], sizes[-1]):  # A fault may name a rank that the smallest lacks.
        spec = checked_spec(
            size,
            arguments.backend,
            arguments.timeout,
            seed,
            env=env,
            init=not arguments.script,
            faults=faults,
            strict=arguments.strict,
            weightless=arguments.weightless,
            gpu_memory=gpu_memory_from(arguments.gpu_memory, is_virtual=is_virtual),
        )
    return spec


def _search(
    search: Search, workload: Workload, arguments: argparse.Namespace, launcher: Launcher
) -> int:
    """Search, print and save the report, and return the command's exit status."""
    search.begin(launcher)
    if earlier := search.journal.earlier:
        print_notice(f"resuming after {len(earlier)} runs that are in {search.journal.path}")
    with progress_bar(search.total) as progress:
        report = search.run(progress)
    is_broken_off = isinstance(search.stop, KeyboardInterrupt | InputError)
    try:
        if not arguments.json:
            print(summary_text(report, workload), flush=True)
        if report["failures"] and not arguments.no_reproducers and not is_broken_off:
            print_notice("running each reproducer once")
            written = search.reproduce()
            report["reproducers"] = [each._asdict() for each in written]
            if not arguments.json:
                print("\nReproducers:", *written, sep="\n  ")
    finally:
        _write_reports(report, workload, arguments)
    return _conclude(search, report)


def _conclude(search: Search, report: SearchReport) -> int:
    """Close the journal of a finished search, and return the exit status.

    A grid or boundary search that has not covered its axes never exits 0, whether it ran out of
    time or a configuration could not be tried.
    """
    if isinstance(search.stop, InputError):
        raise search.stop
    if isinstance(search.stop, KeyboardInterrupt):
        return _INTERRUPTED
    # A random search is only a sample. The others promise to cover their axes.
    must_cover = report["mode"] != "random"
    if report["complete"]:
        search.journal.finish()
    elif must_cover:
        return _UNFINISHED
    if report["failures"]:
        return 1
    if search.refused and must_cover:
        first = search.refused[0]
        raise InputError(f"{first.subject} cannot be tried: {first.message}")
    return 0


def _write_reports(report: SearchReport, workload: Workload, arguments: argparse.Namespace) -> None:
    data = json.dumps(report, indent=1, default=str)
    if arguments.json:
        print(data)
    for path in arguments.report:
        text = _page(report, workload) if path.suffix.lower() == ".html" else data
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{text}\n", encoding="utf-8")


def _page(report: SearchReport, workload: Workload) -> str:
    """Return the HTML page. Its map runs along r, or else along the script's first own axis."""
    facts: dict[str, Any] = {
        "mode": report["mode"],
        "backend": report["backend"],
        "virtual": report["virtual"],
        "weightless": report["weightless"],
        "seed": report["seed"],
    }
    if report["notes"]:
        facts["notes"] = " ".join(report["notes"])
    axes = (*workload.leading[1:], "world_size")
    across = "r" if "r" in axes else axes[0]
    labels = {axis: option_of(workload, axis) for axis in (across, *axes)}
    return search_page(report["rows"], facts | report["environment"], labels)

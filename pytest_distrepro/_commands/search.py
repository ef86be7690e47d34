"""`distrepro search`: find the LoRA configurations that fail, and write their reproducers."""

from __future__ import annotations

import argparse
import json
import math
import os
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from .._launch.devices import choice as devices
from .._launch.launcher import Launcher, launch
from .._model.errors import InputError
from .._model.spec import BACKENDS, WorldSpec, checked_amount, checked_spec
from .._report.html import search_page
from .._reproduce.files import NETWORK_VARIABLES, Diagnosis, Reproducer
from .._reproduce.lora import LoraRepro
from .._search import summary
from .._search.axes import AXES, MOST_CASES, first_conflict, grid, read_axes, read_fault
from .._search.boundary import search_boundary
from .._search.journal import VERSION, Journal, Probe
from .._search.probes import run_case, spec_for
from .._search.reproducers import write_reproducers
from .._search.results import OutOfTimeError, Results
from .._search.sampling import draw_cases, search_at_random
from ..lora import LoraCase
from ..lora._capacity import ranks_in_memory
from .options import add_timeout

_EXAMPLES = 20
_EDGE_REPEATS = 3
_RANDOM_SIZES = range(2, 9)
_FIELDS = {axis.option: name for name, axis in AXES.items()}
_UNFINISHED = 1  # The question was not answered, which must not look like a pass.
_INTERRUPTED = 130


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    add = parser.add_argument_group(
        "how to search (default: at random, with shrinking)"
    ).add_argument
    add("--grid", action="store_true", help="run every combination of the given axes")
    add("--boundary", choices=_FIELDS, metavar="AXIS", help="find the edges along this axis")
    add(
        "--examples",
        type=int,
        metavar="N",
        help=f"random cases to draw (default: {_EXAMPLES}, or as many as --budget allows)",
    )
    add(
        "--repeat",
        type=int,
        metavar="N",
        help=f"runs of each grid case (default: 1), or each side of an edge ({_EDGE_REPEATS})",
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
    add("--model", default="tiny", help="tiny (default), agpt-2b, or a transformers config.json")
    for name, axis in AXES.items():
        bare: dict[str, Any] = {"nargs": "?", "const": axis.bare} if axis.bare else {}
        add(
            f"--{axis.option}",
            dest=name,
            action="append",
            metavar=axis.metavar,
            help=axis.help,
            **bare,
        )

    add = parser.add_argument_group("the worlds").add_argument
    add("--backend", choices=BACKENDS, default="auto", help="auto is NCCL if it can run every case")
    add_timeout(add)
    add("--env", action="append", default=[], metavar="VAR=VALUE", help="a variable for the ranks")
    add(
        "--inject",
        action="append",
        default=[],
        metavar="FAULT",
        help='inject a fault, such as "stall op=reduce_scatter numel=419840..1055232"',
    )
    add("--multinode", action="store_true", help="use the nodes of this torchrun or Slurm job")
    add("--share-gpus", action="store_true", help="run several NCCL ranks on one GPU")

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
    return launch(_Search(arguments).run, multinode=arguments.multinode)


class _Search:
    def __init__(self, arguments: argparse.Namespace) -> None:
        """Checks all input, before any process is started."""
        self._options = arguments
        self._mode = "grid" if arguments.grid else "boundary" if arguments.boundary else "random"
        self._check_options()
        self._axes = axes = read_axes(arguments.model, vars(arguments))
        if self._mode != "random":
            axes.setdefault("world_size", [2])
        if arguments.backend == "fake" and any(axes.get("routing", ())):
            raise InputError("--routing makes ranks differ, and --backend fake runs only one")
        if arguments.boundary:
            varied = [name for name, values in axes.items() if len(values) > 1]
            if varied != [_FIELDS[arguments.boundary]]:
                raise InputError(
                    f"--boundary {arguments.boundary} needs several values of"
                    f" --{arguments.boundary}, and one value of every other axis"
                )
        self._grid = [] if self._mode == "random" else grid(axes)
        self._examples = arguments.examples or (None if arguments.budget else _EXAMPLES)
        if self._mode == "random":
            next(draw_cases(axes, 0))  # It objects to axes that never fit together.
        if malformed := [text for text in arguments.env if "=" not in text]:
            raise InputError(f"--env must look like NCCL_NET=Socket, not {malformed[0]!r}")
        sizes = axes.get("world_size", _RANDOM_SIZES[:1])
        for size in (sizes[0], sizes[-1]):
            self._spec = checked_spec(
                size,
                arguments.backend,
                arguments.timeout,
                random.randrange(10**6) if arguments.seed is None else arguments.seed,
                env=dict(text.split("=", 1) for text in arguments.env),
                faults=[read_fault(text) for text in arguments.inject],
            )

    def _check_options(self) -> None:
        options = self._options
        if options.grid and options.boundary:
            raise InputError("choose one of --grid and --boundary")
        for name, fits in (
            ("examples", self._mode == "random"),
            ("repeat", self._mode != "random"),
        ):
            if (count := getattr(options, name)) is not None and not fits:
                raise InputError(f"--{name} does not apply to a {self._mode} search")
            if count is not None and not 1 <= count <= MOST_CASES:
                raise InputError(f"--{name} must be from 1 to {MOST_CASES}, not {count}")
        if options.budget is not None:
            checked_amount(options.budget, "--budget", "seconds")
        for path in options.report:
            if path.suffix.lower() not in (".html", ".json") or path.is_dir():
                raise InputError(f"--report needs a file that ends in .html or .json, not {path}")
        for folder in (options.out, *(path.parent for path in options.report)):
            nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
            if not nearest.is_dir():
                raise InputError(f"cannot write into {folder}: {nearest} is a file")

    def run(self, launcher: Launcher) -> int:
        options = self._options
        spec = self._placed()
        if not spec.env:
            launcher.warm_up()
        journal = Journal(options.out, self._question(spec), spec.seed, resume=not options.fresh)
        spec = replace(spec, seed=journal.seed)
        if journal.earlier:
            _say(f"resuming after {len(journal.earlier)} runs that are in {journal.path}")
        results, stop = self._search(launcher, spec, journal)
        results.prefer_first_of(self._grid)
        found = self._summary(results, spec, journal, stop)
        try:
            if not options.json:
                print(summary.summary_text(found), flush=True)
            if not options.no_reproducers and not isinstance(stop, KeyboardInterrupt | InputError):
                written = self._reproduce(launcher, spec, results, journal)
                found["reproducers"] = [
                    {**each._asdict(), "path": str(each.path)} for each in written
                ]
                if written and not options.json:
                    print("\nReproducers:", *written, sep="\n  ")
        finally:
            self._report(found)
        if isinstance(stop, InputError):
            raise stop
        if stop is None:
            journal.finish()
        if isinstance(stop, KeyboardInterrupt):
            return _INTERRUPTED
        if found["failures"]:
            return 1
        # A random search is a sample, however long. The others promise to cover their axes.
        return _UNFINISHED if stop is not None and self._mode != "random" else 0

    def _placed(self) -> WorldSpec:
        """One backend for the whole search, so that its outcomes can be compared."""
        share = self._options.share_gpus
        spec = devices.placed(self._spec, share_gpus=share)
        sizes = list(_RANDOM_SIZES)
        if spec.backend == "nccl":
            if obstacle := devices.nccl_obstacle(spec.size, share, spec.env):
                raise InputError(f"--backend nccl cannot run here: {obstacle}")
            sizes = [size for size in sizes if not devices.nccl_obstacle(size, share, spec.env)]
        elif spec.backend == "gloo" and not self._options.multinode:
            if spec.size > (room := ranks_in_memory()):
                raise InputError(
                    f"this machine has memory for {room} ranks, not {spec.size};"
                    " --backend fake simulates any number"
                )
            sizes = [size for size in sizes if size <= room]
        self._axes.setdefault("world_size", sizes)
        return replace(spec, share_gpus=share)

    def _question(self, spec: WorldSpec) -> str:
        """All that the results depend on. The seed counts only if it was asked for."""
        options, model = self._options, LoraCase(model=self._options.model)._geometry
        how = self._mode, options.boundary, options.allow_frozen, options.multinode, options.seed
        shell = sorted(each for each in os.environ.items() if each[0].startswith(NETWORK_VARIABLES))
        return repr((how, self._axes, model, replace(spec, seed=0), shell, devices.torch_build()))

    def _search(
        self, launcher: Launcher, spec: WorldSpec, journal: Journal
    ) -> tuple[Results, BaseException | None]:
        """The results, and what cut the search short, if anything did."""
        options = self._options

        def probe(case: LoraCase) -> Probe:
            found, environment = run_case(launcher, spec, case, allow_frozen=options.allow_frozen)
            journal.add(found, environment)
            show(found, results)
            return found

        results = Results(probe, journal.earlier, options.budget or math.inf)
        try:
            total = {"grid": len(self._grid), "random": self._examples}.get(self._mode)
            with _progress(total) as show:
                self._explore(results, spec.seed)
        except (OutOfTimeError, KeyboardInterrupt, InputError) as stop:
            if isinstance(stop, InputError) and not results.probes:
                raise
            return results, stop
        return results, None

    def _explore(self, results: Results, seed: int) -> None:
        options = self._options
        if self._mode == "boundary":
            search_boundary(results, self._grid, options.repeat or _EDGE_REPEATS)
        elif self._mode == "grid":
            results.planned = self._grid
            for case in self._grid * (options.repeat or 1):
                results.again(case)
        else:
            try:
                cases = islice(draw_cases(self._axes, seed), self._examples)
                search_at_random(results, self._axes, cases)
            except OutOfTimeError:  # With no number of examples, that is how the search ends.
                if self._examples or results.smallest.keys() - results.shrunk:
                    raise

    def _summary(
        self, results: Results, spec: WorldSpec, journal: Journal, stop: BaseException | None
    ) -> summary.Data:
        outcomes = {case: results.of(case).outcome for case in results.probes}
        notes = [f"Injected: {fault!r}." for fault in spec.faults]
        if spec.faults and not any(p.injected for some in results.probes.values() for p in some):
            notes.append("No collective matched, so nothing was in fact injected.")
        if "imbalanced" in outcomes.values() and not self._options.allow_frozen:
            notes.append(
                "An imbalanced case ran to its end: that is no hang."
                " --allow-frozen passes it if only frozen units are the cause."
            )
        if spec.backend == "fake":
            notes.append("Simulated: rank 0 ran alone, so no hang or mismatch could show.")
        left_out = math.prod(map(len, self._axes.values())) - len(self._grid) if self._grid else 0
        if left_out:
            notes.append(
                f"Left out: {left_out} of {left_out + len(self._grid)} combinations,"
                f" which do not fit together. In the first, {first_conflict(self._axes)}."
            )
        if stop is not None:
            why = "The budget ran out" if isinstance(stop, OutOfTimeError) else "Interrupted"
            again = " without --fresh" * self._options.fresh
            notes.append(f"{why}. Run the same command{again} to resume from {journal.path}.")
        axis = _FIELDS.get(self._options.boundary)
        return {
            "version": VERSION,
            "mode": self._mode,
            "backend": spec.backend,
            "seed": spec.seed,
            "complete": stop is None,
            "left_out": left_out,
            "injected": [repr(fault) for fault in spec.faults],
            "environment": journal.environment,
            "rows": summary.rows(results),
            "failures": summary.failures(results),
            "separating": summary.separating_axes(outcomes),
            "axis_changed": summary.was_an_axis_changed(outcomes),
            "boundary": axis and summary.boundary(results, self._grid, axis, complete=stop is None),
            "reproducers": [],
            "notes": notes,
        }

    def _reproduce(
        self, launcher: Launcher, spec: WorldSpec, results: Results, journal: Journal
    ) -> list[Reproducer]:
        repros = [
            LoraRepro(
                case,
                spec_for(case, spec),
                Diagnosis(probe.kind, probe.message),
                allow_frozen=self._options.allow_frozen,
                environment=journal.environment,
            )
            for case, probe in results.failures()
        ]
        if repros:
            _say("running each reproducer once")
        return write_reproducers(repros, self._options.out, launcher)

    def _report(self, found: summary.Data) -> None:
        text = json.dumps(found, indent=1)
        if self._options.json:
            print(text)
        for path in self._options.report:
            facts = {name: found[name] for name in ("mode", "backend", "seed")}
            facts |= {"notes": " ".join(found["notes"])} if found["notes"] else {}
            is_page = path.suffix.lower() == ".html"
            page = search_page(found["rows"], facts | found["environment"]) if is_page else text
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{page}\n", encoding="utf-8")


def _say(text: str) -> None:
    print(f"distrepro: {text}", file=sys.stderr, flush=True)


@contextmanager
def _progress(total: int | None) -> Iterator[Callable[[Probe, Results], None]]:
    """A bar on a terminal. A job's log gets a line for each world."""
    console = Console(stderr=True)
    if not console.is_terminal:
        yield lambda probe, _: _say(f"{probe.outcome:<10} {probe.case}")
        return
    columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    latest = TextColumn("{task.description}", markup=False)
    with Progress(*columns, latest, console=console, transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("starting", total=total)

        def show(probe: Probe, results: Results) -> None:
            done = sum(case in results.probes for case in results.planned or results.probes)
            text = f"{len(results.smallest)} distinct failures; last: {probe.outcome}"
            bar.update(task, completed=done, description=text)

        yield show

"""One search of a workload, from its options to its summary."""

from __future__ import annotations

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from .._launch.devices import choice as devices
from .._launch.launcher import Launcher
from .._model.errors import InputError
from .._model.spec import WorldSpec, checked_amount
from .._report.prose import paragraphs_of
from .._reproduce.confirm import Reproducer
from .._reproduce.files import NETWORK_VARIABLES
from ..lora._capacity import ranks_in_memory
from . import probes, summary
from .answers import Answers, OutOfTimeError
from .axes import AXES, option_of
from .boundary import search_boundary
from .journal import NOT_RUN, VERSION, Journal, Probe
from .shrinking import search_at_random
from .workload import MOST_CASES, Case, FailedCase, Workload, grid

EXAMPLES = 20
EDGE_REPEATS = 3
RANDOM_SIZES = range(2, 9)


@dataclass(frozen=True)
class SearchOptions:
    """Each is the command's option of that name."""

    grid: bool
    boundary: str | None
    examples: int | None
    repeat: int | None
    budget: float | None
    seed: int | None
    fresh: bool
    allow_frozen: bool
    multinode: bool
    share_gpus: bool
    virtual_gpus: bool
    out: Path

    def __post_init__(self) -> None:
        if self.grid and self.boundary:
            raise InputError("choose one of --grid and --boundary")
        for name in ("examples", "repeat"):
            if (count := getattr(self, name)) is None:
                continue
            if (name == "examples") != (self.mode == "random"):
                raise InputError(f"--{name} does not apply to a {self.mode} search")
            if not 1 <= count <= MOST_CASES:
                raise InputError(f"--{name} must be from 1 to {MOST_CASES}, not {count}")
        if self.budget is not None:
            checked_amount(self.budget, "--budget", "seconds")

    @property
    def mode(self) -> str:
        if self.grid:
            return "grid"
        return "boundary" if self.boundary else "random"


class Search:
    """Making one checks its input and starts no process. Then call `begin` and `explore`."""

    def __init__(self, workload: Workload, spec: WorldSpec, options: SearchOptions) -> None:
        self._workload, self._spec, self._options = workload, spec, options
        self._varied = [name for name, values in workload.axes.items() if len(values) > 1]
        varied = [[name, option_of(name)] for name in self._varied]
        if options.boundary and (len(varied) != 1 or options.boundary not in varied[0]):
            is_option = options.boundary in (axis.option for axis in AXES.values())
            raise InputError(
                f"--boundary {options.boundary} needs several values of"
                f" --{'' if is_option else 'axis '}{options.boundary},"
                " and one value of every other axis"
            )
        self._grid: list[Case] = []
        self._conflicts: list[str] = []
        if options.mode == "random":
            next(workload.draw(0))  # It objects to axes that never fit together.
        else:
            workload.axes.setdefault("world_size", [spec.size])
            self._grid, self._conflicts = grid(workload)
        self._examples = options.examples
        if not options.examples and not options.budget:
            self._examples = EXAMPLES
        self.total = {"grid": len(self._grid), "random": self._examples}.get(options.mode)
        self.stop: BaseException | None = None  # What cut the search short.
        self.refused: list[Probe] = []  # Cases that could not be tried.

    def begin(self, launcher: Launcher) -> None:
        """Choose one backend, so that all outcomes can be compared, and open the journal."""
        options = self._options
        self._launcher = launcher
        self._spec = self._placed(self._spec.size)
        self._workload.axes.setdefault("world_size", self._possible_sizes(self._spec))
        if not self._spec.env and not self._spec.virtual:
            launcher.warm_up()
        question = self._question()
        self._workload.prepare(launcher, self._placed(1))
        if self._grid:  # The workload's defaults may now be others.
            self._grid, self._conflicts = grid(self._workload)
        self.journal = Journal(
            options.out,
            question,
            self._spec.seed,
            resume=not options.fresh,
            virtual=self._spec.virtual,
        )
        self._spec = replace(self._spec, seed=self.journal.seed)

    def _placed(self, size: int) -> WorldSpec:
        """A world shares GPUs only if that is allowed, and it has too few."""
        options, spec = self._options, replace(self._spec, size=size)
        return devices.placed(spec, share_gpus=options.share_gpus, virtual=options.virtual_gpus)

    def _possible_sizes(self, spec: WorldSpec) -> list[int]:
        """Those to draw from. The largest that was asked for, `spec.size`, must be possible."""
        if obstacle := devices.unmet_need(spec):
            raise InputError(f"--backend nccl cannot run here: {obstacle}")
        if spec.semantics.on_gpu and not spec.virtual:
            return [size for size in RANDOM_SIZES if not devices.unmet_need(self._placed(size))]
        if spec.semantics.simulated or self._options.multinode:
            return list(RANDOM_SIZES)
        if spec.size > (room := ranks_in_memory()):
            raise InputError(
                f"this machine has memory for {room} ranks, not {spec.size};"
                " --backend fake simulates any number"
            )
        return [size for size in RANDOM_SIZES if size <= room]

    def _question(self) -> str:
        """All that the results depend on. The seed counts only if it was asked for."""
        options, workload = self._options, self._workload
        how = options.mode, options.boundary, options.allow_frozen, options.multinode, options.seed
        shell = sorted(each for each in os.environ.items() if each[0].startswith(NETWORK_VARIABLES))
        world = replace(self._spec, seed=0, share_gpus=options.share_gpus)
        torch = devices.torch_build()
        if world.strict:
            shell.append(("strict", "on"))
        return f"({how}, {workload.axes}, {workload.identity}, {world}, {shell}, {torch})"

    def explore(self, show: Callable[[Probe, Answers], None]) -> summary.Data:
        """`show` is called after each world."""

        def run(case: Case) -> Probe:
            spec, workload = self._placed(case.world_size), self._workload
            probe, environment = probes.run_case(self._launcher, spec, case, workload=workload)
            if probe.outcome == NOT_RUN and not self._answers.probes:
                raise InputError(f"{probe.case} cannot be tried: {probe.message}")
            self.journal.add(probe, environment)
            show(probe, self._answers)
            return probe

        self._answers = Answers(run, self.journal.earlier, self._options.budget or math.inf)
        try:
            self._ask(self._answers)
        except (OutOfTimeError, KeyboardInterrupt, InputError) as stop:
            if isinstance(stop, InputError) and not self._answers.probes:
                raise
            self.stop = stop
        self._answers.prefer_first_of(self._grid)
        return self._summary(self._answers)

    def _ask(self, answers: Answers) -> None:
        options = self._options
        if options.boundary:
            search_boundary(answers, self._grid, options.repeat or EDGE_REPEATS)
        elif options.grid:
            answers.planned = self._grid
            for case in self._grid * (options.repeat or 1):
                answers.again(case)
        else:
            try:
                cases = islice(self._workload.draw(self._spec.seed), self._examples)
                search_at_random(answers, self._workload, cases)
            except OutOfTimeError:  # With no number of examples, that is how the search ends.
                if self._examples or answers.smallest.keys() - answers.shrunk:
                    raise

    def _summary(self, answers: Answers) -> summary.Data:
        options, spec, searched = self._options, self._spec, self._workload.searched
        outcomes = {case: answers.of(case).outcome for case in answers.probes}
        outcomes = {case: outcome for case, outcome in outcomes.items() if outcome != NOT_RUN}
        latest = [answers.of(case) for case in answers.probes]
        self.refused = [probe for probe in latest if probe.outcome == NOT_RUN]
        warned: dict[str, list[str]] = {}
        for probe in latest:
            for kind in () if probe.failed else probe.warnings:
                warned.setdefault(kind, []).append(probe.case)
        complete, boundary = self.stop is None, None
        if options.boundary:
            boundary = summary.boundary(answers, self._grid, self._varied[0], complete=complete)
        found = {
            "version": VERSION,
            "mode": options.mode,
            "backend": spec.backend,
            "virtual": spec.virtual,
            "seed": spec.seed,
            "complete": complete,
            "left_out": len(self._conflicts),
            "injected": [repr(fault) for fault in spec.faults],
            "environment": self.journal.environment,
            "rows": summary.rows(answers),
            "failures": summary.failures(answers),
            "separating": summary.separating_axes(outcomes, searched),
            "axis_changed": summary.was_an_axis_changed(outcomes, searched),
            "boundary": boundary,
            "reproducers": [],
        }
        found["notes"] = paragraphs_of(
            "search_notes.txt.jinja",
            **found,
            options=options,
            struck=any(probe.injected for some in answers.probes.values() for probe in some),
            simulated=spec.semantics.simulated,
            conflicts=self._conflicts,
            refused=self.refused,
            warned=warned,
            planned=len(self._grid),
            out_of_time=isinstance(self.stop, OutOfTimeError),
            journal=self.journal.path,
        )
        return found

    def reproduce(self) -> list[Reproducer]:
        failed = [
            FailedCase(case, self._placed(case.world_size), probe.symptom, self.journal.environment)
            for case, probe in self._answers.failures()
        ]
        return self._workload.reproduce(failed, self._options.out, self._launcher)

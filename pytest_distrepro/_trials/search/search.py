"""One search of a workload, from its options to its report."""

from __future__ import annotations

import math
import os
import re
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path

import msgspec

from ..._launch.devices import choice as devices
from ..._launch.devices.capacity import ranks_in_memory
from ..._launch.launcher import Launcher
from ..._launch.outcome import Outcome
from ..._model.errors import InputError
from ..._model.spec import DEFAULT_GPU_MEMORY, WorldSpec, checked_amount
from ..._report.prose import paragraphs_of
from ..._reproduce.confirm import Reproducer
from ..._reproduce.files import NETWORK_VARIABLES
from ..._storage.journal import NOT_RUN, Journal, TrialRecord
from ..._storage.search_report import VERSION, SearchReport
from ..runner import (
    Budget,
    BudgetSpentError,
    Runner,
    ShowProgress,
    Trial,
    quietly,
    record_of,
    record_of_refusal,
)
from . import summary
from .answers import SearchAnswers
from .boundary import search_boundary
from .shrinking import search_at_random
from .workload import MOST_CONFIGURATIONS, CannotRunError, Configuration, Workload, grid, option_of

EXAMPLES = 20
EDGE_REPEATS = 3
RANDOM_SIZES = range(2, 9)
_BLOCK = re.compile(r"\.[0-9]+$")  # As in "layers.0", "model.layers.0" or "transformer.h.0".


@dataclass(frozen=True)
class SearchOptions:
    """How to search. Each field holds the command's option of the same name."""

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
        self._check_count("--examples", self.examples, applies=self.mode == "random")
        self._check_count("--repeat", self.repeat, applies=self.mode != "random")
        if self.budget is not None:
            checked_amount(self.budget, "--budget", "seconds")

    def _check_count(self, option: str, count: int | None, *, applies: bool) -> None:
        if count is None:
            return
        if not applies:
            raise InputError(f"{option} does not apply to a {self.mode} search")
        if not 1 <= count <= MOST_CONFIGURATIONS:
            raise InputError(f"{option} must be from 1 to {MOST_CONFIGURATIONS}, not {count}")

    @property
    def mode(self) -> str:
        if self.grid:
            return "grid"
        if self.boundary:
            return "boundary"
        return "random"


class Search:
    """Proposes a workload's configurations to the runner, and reports on what came of them.

    Making one checks the input and starts no process. Call `begin`, then `run`, and then
    `reproduce` if reproducers are wanted. `spec` describes the largest world that was asked for.
    """

    def __init__(self, workload: Workload, spec: WorldSpec, options: SearchOptions) -> None:
        self._workload = workload
        self._spec = spec
        self._options = options
        self._boundary_axis = self._axis_called(options.boundary) if options.boundary else None
        self._grid: list[Configuration] = []
        self._conflicts: list[str] = []
        if options.mode == "random":
            next(workload.draw(0))  # This raises if the axes can never fit together.
        else:
            workload.axes.setdefault("world_size", [spec.size])
            self._grid, self._conflicts = grid(workload)
        self._examples = options.examples
        if not options.examples and not options.budget:
            self._examples = EXAMPLES
        self.stop: BaseException | None = None  # What cut the search short.
        self.refused: list[TrialRecord] = []  # The configurations that could not be tried.

    def _axis_called(self, name: str) -> str:
        """Return the axis that `--boundary` names, which must be the only one that varies."""
        workload = self._workload
        varied = [axis for axis, values in workload.axes.items() if len(values) > 1]
        if len(varied) == 1 and name in (varied[0], option_of(workload, varied[0])):
            return varied[0]
        option = name if name in workload.options.values() else f"axis {name}"
        raise InputError(
            f"--boundary {name} needs several values of --{option},"
            " and one value of every other axis"
        )

    @property
    def total(self) -> int | None:
        """How many configurations are planned, if that can be known in advance."""
        if self._options.mode == "grid":
            return len(self._grid)
        if self._options.mode == "random":
            return self._examples
        return None

    def begin(self, launcher: Launcher) -> None:
        """Choose one backend, so that all results can be compared, and open the journal."""
        options = self._options
        self._launcher = launcher
        self._spec = self._world_of(self._spec.size)
        self._workload.axes.setdefault("world_size", self._possible_sizes())
        if not self._spec.env and not self._spec.virtual:
            launcher.warm_up()
        question = self._question()
        self._workload.prepare(launcher, self._world_of(1))
        if self._grid:  # Preparing may have changed the workload's defaults.
            self._grid, self._conflicts = grid(self._workload)
        self.journal = Journal(
            options.out,
            question,
            self._spec.seed,
            resume=not options.fresh,
            virtual=self._spec.virtual,
        )
        self._spec = replace(self._spec, seed=self.journal.seed)

    def _world_of(self, size: int) -> WorldSpec:
        """Return a world of this size. It shares GPUs only if it may, and has too few."""
        options = self._options
        spec = replace(self._spec, size=size)
        return devices.placed(spec, share_gpus=options.share_gpus, virtual=options.virtual_gpus)

    def _possible_sizes(self) -> list[int]:
        """Return the world sizes to draw from, and refuse a given size that cannot run here."""
        spec = self._spec
        if obstacle := devices.unmet_need(spec):
            raise InputError(f"--backend nccl cannot run here: {obstacle}")
        if spec.semantics.on_gpu and not spec.virtual:
            return [size for size in RANDOM_SIZES if not devices.unmet_need(self._world_of(size))]
        if spec.semantics.simulated or self._options.multinode:
            return list(RANDOM_SIZES)
        room = ranks_in_memory()
        if spec.size > room:
            raise InputError(
                f"this machine has memory for {room} ranks, not {spec.size};"
                " --backend fake simulates any number"
            )
        return [size for size in RANDOM_SIZES if size <= room]

    def _question(self) -> str:
        """Return all that the results depend on. The seed counts only if the user gave one.

        The journal's file is named after this text, so a change to it loses stored journals.
        """
        options, workload = self._options, self._workload
        how = options.mode, options.boundary, options.allow_frozen, options.multinode, options.seed
        shell = sorted(each for each in os.environ.items() if each[0].startswith(NETWORK_VARIABLES))
        world = replace(self._spec, seed=0, share_gpus=options.share_gpus)
        torch = devices.torch_build()
        if world.strict:
            shell.append(("strict", "on"))
        if world.weightless:
            shell.append(("weightless", "on"))
        if world.gpu_memory != DEFAULT_GPU_MEMORY:
            shell.append(("gpu_memory", str(world.gpu_memory)))
        return f"({how}, {workload.axes}, {workload.identity}, {world}, {shell}, {torch})"

    def run(self, progress: ShowProgress) -> SearchReport:
        """Search, and report what was found, also if the search was cut short."""
        runner = Runner(
            quietly(self._launcher),
            judge=self._judge,
            budget=Budget(seconds=self._options.budget or math.inf),
            journal=self.journal,
            progress=progress,
        )
        self._answers = SearchAnswers(runner, self._trial_of)
        try:
            self._propose(self._answers)
        except (BudgetSpentError, KeyboardInterrupt, InputError) as stop:
            if isinstance(stop, InputError) and not runner.records:
                raise
            self.stop = stop
        self._answers.prefer_first_of(self._grid)
        return self._report(self._answers)

    def _trial_of(self, configuration: Configuration) -> Trial:
        spec = replace(self._world_of(configuration.world_size), end_at_injected_stall=True)
        return Trial(configuration, self._workload.job(configuration), spec)

    def _judge(self, trial: Trial, outcome: Outcome) -> TrialRecord:
        """Return the record of the workload's verdict, with the size of a block's message."""
        try:
            symptom = self._workload.judge(trial.subject, outcome, self._launcher)
        except CannotRunError as error:
            refusal = record_of_refusal(trial, str(error))
            if not self._answers.records:  # If the very first cannot be tried, the input is wrong.
                raise InputError(f"{refusal.subject} cannot be tried: {refusal.message}") from None
            return refusal
        record = record_of(trial, outcome, symptom)
        return msgspec.structs.replace(record, numel=block_size(outcome))

    def _propose(self, answers: SearchAnswers) -> None:
        options = self._options
        if options.boundary:
            search_boundary(answers, self._grid, options.repeat or EDGE_REPEATS)
        elif options.grid:
            answers.runner.planned = self._grid
            for configuration in self._grid * (options.repeat or 1):
                answers.again(configuration)
        else:
            drawn = islice(self._workload.draw(self._spec.seed), self._examples)
            try:
                search_at_random(answers, self._workload, drawn)
            except BudgetSpentError:
                # With no number of examples, the end of the budget is the search's proper end.
                if self._examples or answers.unshrunk():
                    raise

    def _report(self, answers: SearchAnswers) -> SearchReport:
        spec = self._spec
        searched = self._workload.searched
        complete = self.stop is None
        results = {}
        for configuration in answers.records:
            record = answers.of(configuration)
            if record.result == NOT_RUN:
                self.refused.append(record)
            else:
                results[configuration] = record.result
        boundary = None
        if self._boundary_axis:
            boundary = summary.boundary(answers, self._grid, self._boundary_axis, complete=complete)
        report = SearchReport(
            version=VERSION,
            mode=self._options.mode,
            backend=spec.backend,
            virtual=spec.virtual,
            weightless=spec.weightless,
            seed=spec.seed,
            complete=complete,
            left_out=len(self._conflicts),
            injected=[repr(fault) for fault in spec.faults],
            environment=self.journal.environment,
            rows=summary.rows(answers),
            failures=summary.failures(answers),
            separating=summary.separating_axes(results, searched),
            axis_changed=summary.was_an_axis_changed(results, searched),
            boundary=boundary,
            reproducers=[],
            notes=[],
        )
        report["notes"] = self._notes(report, answers)
        return report

    def _notes(self, report: SearchReport, answers: SearchAnswers) -> list[str]:
        """Return what a reader must know in order to trust the report."""
        struck = False
        warned: dict[str, list[str]] = {}  # For each kind of warning, who passed with it.
        for configuration, records in answers.records.items():
            struck |= any(record.injected for record in records)
            worst = answers.of(configuration)
            if not worst.failed:
                for kind in worst.warnings:
                    warned.setdefault(kind, []).append(worst.subject)
        return paragraphs_of(
            "search_notes.txt.jinja",
            **report,
            options=self._options,
            struck=struck,
            simulated=self._spec.semantics.simulated,
            conflicts=self._conflicts,
            refused=self.refused,
            warned=warned,
            planned=len(self._grid),
            out_of_time=isinstance(self.stop, BudgetSpentError),
            journal=self.journal.path,
        )

    def reproduce(self) -> list[Reproducer]:
        write = partial(self._workload.reproduce, launcher=self._launcher)
        return self._answers.runner.reproduce(write, self._options.out)


def block_size(outcome: Outcome) -> int | None:
    """Return how many elements rank 0 put into the first reduce-scatter of a model's block."""
    for record in outcome.run.ranks[0].records:
        if record.op == "reduce_scatter" and _BLOCK.search(record.unit or ""):
            return record.numel_in
    return None

"""The user's own script as a workload: each case fills in its arguments."""

from __future__ import annotations

import hashlib
import random
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from ..._launch.forkserver.messages import Job
from ..._launch.launcher import Launcher
from ..._launch.outcome import Outcome
from ..._launch.results import require_group
from ..._model.errors import InputError
from ..._model.spec import WorldSpec
from ..._model.text import shown_value
from ..._rank.bodies import Module, Program
from ..._rank.imports import Imports
from ..._reproduce.confirm import Reproducer, Symptom
from ..._reproduce.script import ScriptRepro, write_script_tests
from ...lora._targets import FAMILIES, TRANSFORMERS_NAMES, subsets
from ..axes import AXIS_NAME, option_of
from ..workload import CannotRunError, FailedCase, Settings, settings_of

_PLACEHOLDER = re.compile(rf"\{{(\{{{AXIS_NAME}\}})\}}|\{{({AXIS_NAME})\}}")
_DRAWN_R = range(1, 65)
# Bugs gather at small ranks, where shards are empty, and at those that people use.
_LIKELY_R = (*range(1, 9), 16, 32, 64)
_DRAWN_TARGETS = tuple(TRANSFORMERS_NAMES[m] for m in (*FAMILIES["attn"], *FAMILIES["mlp"]))
_UNSEARCHED = {"r": 8, "targets": ("q_proj", "v_proj")}  # PEFT's own, for a Llama.
_USAGE_ERROR = "SystemExit: 2"  # argparse's and click's.
_NO_SUCH_TARGET = re.compile(r"Target modules .* not found in the base model")


class ScriptCase:
    """It has an attribute for each axis, and is named by its command."""

    world_size: int

    def __init__(self, settings: Settings, program: Program) -> None:
        vars(self).update(settings)
        self._program = program

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScriptCase) and settings_of(self) == settings_of(other)

    def __hash__(self) -> int:
        return hash(frozenset(settings_of(self).items()))

    def __repr__(self) -> str:
        command = shlex.join(shown_value("", word) for word in self._program.command)
        return f"{command} on {self.world_size} rank{'s' * (self.world_size != 1)}"


class ScriptWorkload:
    """A `Workload`. `program` has the arguments as they were written, with their placeholders."""

    def __init__(self, program: Program, axes: dict[str, list[Any]]) -> None:
        self._program, self.axes = program, axes
        found = (_PLACEHOLDER.findall(argument) for argument in program.arguments)
        filled = dict.fromkeys(name for some in found for _, name in some if name)
        if unknown := [name for name in filled if name not in {*axes, "r", "targets", "ranks"}]:
            name = unknown[0]
            raise InputError(
                f"{{{name}}} has no values: add --axis {name}=VALUES,"
                f" or write {{{{{name}}}}} to pass the braces on"
            )
        if unused := [name for name in axes if name not in {*filled, "world_size"}]:
            raise InputError(
                f"the values of {unused[0]} would never reach the script:"
                f" put {{{unused[0]}}} among its arguments"
            )
        lora = [name for name in _UNSEARCHED if name in filled]
        self.searched = tuple(dict.fromkeys(["world_size", *lora, *axes]))
        self.defaults: dict[str, Any] = dict.fromkeys(self.searched)
        self.identity = repr((program.command, _digest(program)))
        self.leading = self.searched
        self._drawn = [name for name in lora if name not in axes]

    def prepare(self, launcher: Launcher, spec: WorldSpec) -> None:
        """Only running it can tell anything of a script."""

    def case(self, settings: Settings) -> ScriptCase:
        values = {name: settings.get(name, _UNSEARCHED.get(name)) for name in self.searched}
        texts = {option_of(name): _text(value) for name, value in values.items()} | {
            name: _text(value) for name, value in values.items()
        }
        # An axis's empty value takes its whole argument away, which is how a switch is searched.
        absent = {f"{{{name}}}" for name, value in values.items() if value == ""}
        arguments = tuple(
            _PLACEHOLDER.sub(lambda found: found[1] or texts[found[2]], argument)
            for argument in self._program.arguments
            if argument not in absent
        )
        return ScriptCase(values, replace(self._program, arguments=arguments))

    def draw(self, seed: int) -> Iterator[ScriptCase]:
        generator = random.Random(seed)
        unlisted = {"r": _DRAWN_R, "targets": subsets(_DRAWN_TARGETS), "world_size": [2]}
        pools = {name: self.axes.get(name) or unlisted[name] for name in self.searched}

        def drawn(name: str) -> Any:
            if name == "r" and name in self._drawn and generator.random() < 0.5:
                return generator.choice(_LIKELY_R)
            return generator.choice(pools[name])

        seen, count = set[ScriptCase](), prod(map(len, pools.values()))
        case = self.case({name: pool[0] for name, pool in pools.items()})
        while len(seen) < count:
            if case not in seen:
                seen.add(case)
                yield case
            case = self.case({name: drawn(name) for name in pools})

    def choices(self, case: ScriptCase, axis: str) -> Sequence[Any]:
        if axis in self.axes:
            return self.axes[axis]
        if axis == "r":
            return _DRAWN_R
        names = getattr(case, axis)
        less = [tuple(name for name in names if name != dropped) for dropped in reversed(names)]
        alone = [(name,) for name in names]
        simplest = _DRAWN_TARGETS[:1]
        return list(dict.fromkeys([simplest, *alone, *filter(None, less), names, _DRAWN_TARGETS]))

    def changed(self, case: ScriptCase, axis: str, value: Any) -> Settings:
        return settings_of(case) | {axis: value}

    def job(self, case: ScriptCase) -> Job:
        program = case._program
        if isinstance(program, Module):
            return Job(program, Imports(Path.cwd(), program.name))
        file = _main_file(program.path)
        return Job(program, Imports(file.resolve().parent, file.absolute()))

    def judge(self, case: ScriptCase, outcome: Outcome, launcher: Launcher) -> Symptom | None:
        """As `distrepro run` does. Arguments that the script will not take are no bug of its."""
        require_group(outcome)
        if outcome.rank_failure:
            rank, failure = outcome.rank_failure
            last_words = outcome.run.ranks[rank].stderr.strip().rpartition("\n")[2]
            if failure.message == _USAGE_ERROR and "rror: " in last_words:
                raise CannotRunError(f"the script refuses its arguments: {last_words}")
            if _NO_SUCH_TARGET.search(failure.message) and "targets" in self.searched:
                raise CannotRunError(
                    "the script's model has none of these targets: name its own with --targets"
                )
        return Symptom.of(outcome) if outcome.errors else None

    def reproduce(
        self, failed: Sequence[FailedCase], folder: Path, launcher: Launcher
    ) -> list[Reproducer]:
        repros = [ScriptRepro(each.case._program, *each[1:]) for each in failed]
        return write_script_tests(repros, folder)


def _text(value: Any) -> str:
    return ",".join(value) if isinstance(value, tuple) else str(value)


def _main_file(path: Path) -> Path:
    return path / "__main__.py" if path.is_dir() else path


def _digest(program: Program) -> str:
    """Of the script and the modules beside it: results from before an edit must not be resumed."""
    if isinstance(program, Module):
        stem = Path(*program.name.split("."))
        file = _main_file(stem) if stem.is_dir() else stem.with_suffix(".py")
    else:
        file = _main_file(program.path)
    beside = (each for each in file.parent.glob("*.py") if not each.name.startswith("test_"))
    digest = hashlib.sha256()
    for each in sorted({file, *beside}):
        if each.is_file():
            digest.update(each.read_bytes())
    return digest.hexdigest()

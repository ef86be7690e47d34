"""The user's own script as a workload. Each configuration fills in the script's arguments."""

from __future__ import annotations

import hashlib
import random
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

from ...._launch.forkserver.messages import Job
from ...._launch.launcher import Launcher
from ...._launch.outcome import Outcome
from ...._launch.results import require_group
from ...._model.errors import InputError
from ...._model.spec import WorldSpec
from ...._model.text import shown_value
from ...._rank.bodies import Program
from ...._reproduce.confirm import Reproducer, Symptom
from ....lora._targets import FAMILIES, TRANSFORMERS_NAMES, subsets
from ...runner import FailedTrial
from ...scripts import imports_of, main_file, write_script_reproducers
from ..workload import AxisValues, CannotRunError, values_of
from .script_axes import AXIS_NAME, OPTIONS

# The first group matches in "{{name}}", which stands for "{name}". The second is an axis's name.
_PLACEHOLDER = re.compile(rf"\{{(\{{{AXIS_NAME}\}})\}}|\{{({AXIS_NAME})\}}")
_DRAWN_R = range(1, 65)
# Bugs gather at small ranks, where shards are empty, and at those that people use.
_LIKELY_R = (*range(1, 9), 16, 32, 64)
_DRAWN_TARGETS = tuple(TRANSFORMERS_NAMES[m] for m in (*FAMILIES["attn"], *FAMILIES["mlp"]))
_PEFT_DEFAULTS = {"r": 8, "targets": ("q_proj", "v_proj")}  # For a Llama.
_USAGE_ERROR = "SystemExit: 2"  # argparse's and click's.
_NO_SUCH_TARGET = re.compile(r"Target modules .* not found in the base model")  # PEFT says this.


class ScriptConfiguration:
    """One way to call the script. It has an attribute for each axis, and its command names it."""

    world_size: int

    def __init__(self, values: AxisValues, program: Program) -> None:
        vars(self).update(values)
        self._program = program

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ScriptConfiguration) and values_of(self) == values_of(other)

    def __hash__(self) -> int:
        return hash(frozenset(values_of(self).items()))

    def __repr__(self) -> str:
        command = shlex.join(shown_value("", word) for word in self._program.command)
        ranks = "rank" if self.world_size == 1 else "ranks"
        return f"{command} on {self.world_size} {ranks}"


class ScriptWorkload:
    """The `Workload` of a script. `program` has its arguments as written, with placeholders."""

    def __init__(self, program: Program, axes: dict[str, list[Any]]) -> None:
        placeholders = _placeholders_in(program)
        _check_placeholders(placeholders, axes)
        # These two need no values from the user. Without any, they are drawn.
        lora_axes = [name for name in _PEFT_DEFAULTS if name in placeholders]
        self.axes = axes
        self.searched = tuple(dict.fromkeys(["world_size", *lora_axes, *axes]))
        self.leading = self.searched
        self.defaults: dict[str, Any] = dict.fromkeys(self.searched)
        self.options: Mapping[str, str] = OPTIONS
        self.unset_words: Mapping[str, str] = {}
        self.identity = repr((program.command, _digest(program)))
        self._program = program

    def prepare(self, launcher: Launcher, spec: WorldSpec) -> None:
        """Do nothing, since only running a script can tell anything about it."""

    def configuration(self, values: AxisValues) -> ScriptConfiguration:
        values = {name: values.get(name, _PEFT_DEFAULTS.get(name)) for name in self.searched}
        texts = {name: _argument_text(value) for name, value in values.items()}
        texts["ranks"] = texts["world_size"]
        # An empty value takes its whole argument away, which is how a switch is searched.
        absent = {f"{{{name}}}" for name, value in values.items() if value == ""}

        def filled(placeholder: re.Match[str]) -> str:
            escaped, axis = placeholder.groups()
            return str(escaped or texts[axis])

        arguments = []
        for argument in self._program.arguments:
            if argument not in absent:
                arguments.append(_PLACEHOLDER.sub(filled, argument))
        return ScriptConfiguration(values, replace(self._program, arguments=tuple(arguments)))

    def draw(self, seed: int) -> Iterator[ScriptConfiguration]:
        generator = random.Random(seed)
        unlisted = {"r": _DRAWN_R, "targets": subsets(_DRAWN_TARGETS), "world_size": [2]}
        pools = {name: self.axes.get(name) or unlisted[name] for name in self.searched}

        def drawn(name: str) -> Any:
            if name == "r" and name not in self.axes and generator.random() < 0.5:
                return generator.choice(_LIKELY_R)
            return generator.choice(pools[name])

        count = prod(map(len, pools.values()))
        seen: set[ScriptConfiguration] = set()
        configuration = self.configuration({name: pool[0] for name, pool in pools.items()})
        while len(seen) < count:
            if configuration not in seen:
                seen.add(configuration)
                yield configuration
            configuration = self.configuration({name: drawn(name) for name in pools})

    def choices(self, configuration: ScriptConfiguration, axis: str) -> Sequence[Any]:
        """Return the values to shrink an axis through, simplest first.

        Only r and the targets can lack values from the user. For targets, the choices are the first
        drawn target alone, each of the configuration's own alone, its set less one member, the set
        itself, and every drawn target.
        """
        if axis in self.axes:
            return self.axes[axis]
        if axis == "r":
            return _DRAWN_R
        targets = getattr(configuration, axis)
        choices = [_DRAWN_TARGETS[:1]]
        choices += [(name,) for name in targets]
        for dropped in reversed(targets):
            if others := tuple(name for name in targets if name != dropped):
                choices.append(others)
        return list(dict.fromkeys([*choices, targets, _DRAWN_TARGETS]))

    def changed(self, configuration: ScriptConfiguration, axis: str, value: Any) -> AxisValues:
        return values_of(configuration) | {axis: value}

    def job(self, configuration: ScriptConfiguration) -> Job:
        return Job(configuration._program, imports_of(configuration._program))

    def judge(
        self, configuration: ScriptConfiguration, outcome: Outcome, launcher: Launcher
    ) -> Symptom | None:
        """Judge as `distrepro run` does, except that refusing its arguments is no bug."""
        require_group(outcome)
        if outcome.rank_failure:
            rank, failure = outcome.rank_failure
            last_line = outcome.run.ranks[rank].stderr.strip().rpartition("\n")[2]
            if failure.message == _USAGE_ERROR and "rror: " in last_line:
                raise CannotRunError(f"the script refuses its arguments: {last_line}")
            if _NO_SUCH_TARGET.search(failure.message) and "targets" in self.searched:
                raise CannotRunError(
                    "the script's model has none of these targets: name its own with --targets"
                )
        if outcome.errors:
            return Symptom.of(outcome)
        return None

    def reproduce(
        self, failures: Sequence[FailedTrial], folder: Path, *, launcher: Launcher
    ) -> list[Reproducer]:
        return write_script_reproducers(failures, folder)


def _placeholders_in(program: Program) -> list[str]:
    names = []
    for argument in program.arguments:
        for _, name in _PLACEHOLDER.findall(argument):
            if name:  # It is empty where the braces are doubled.
                names.append(name)
    return names


def _check_placeholders(placeholders: Sequence[str], axes: Mapping[str, object]) -> None:
    """Refuse a placeholder without values, and values without a placeholder."""
    for name in placeholders:
        if name not in axes and name not in OPTIONS.values():
            raise InputError(
                f"{{{name}}} has no values: add --axis {name}=VALUES,"
                f" or write {{{{{name}}}}} to pass the braces on"
            )
    for name in axes:
        if name not in placeholders and name != "world_size":
            raise InputError(
                f"the values of {name} would never reach the script:"
                f" put {{{name}}} among its arguments"
            )


def _argument_text(value: Any) -> str:
    return ",".join(value) if isinstance(value, tuple) else str(value)


def _digest(program: Program) -> str:
    """Digest the script and the modules beside it, so that no search resumes across an edit.

    Files named test_*.py are left out. The search's own reproducers have such names, and they may
    be written beside the script.
    """
    file = main_file(program)
    beside = [each for each in file.parent.glob("*.py") if not each.name.startswith("test_")]
    digest = hashlib.sha256()
    for each in sorted({file, *beside}):
        if each.is_file():
            digest.update(each.read_bytes())
    return digest.hexdigest()

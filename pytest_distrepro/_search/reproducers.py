"""Writes the reproducers of LoRA cases, and runs each once."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from .._launch.forkserver.messages import Job
from .._launch.launcher import Launcher
from .._model.findings import Kind
from .._rank.bodies import Script
from .._reproduce.files import Diagnosis, Reproducer, confirm_tests, judged, write_source
from .._reproduce.lora import LoraRepro

if TYPE_CHECKING:
    from .._rank.main import Rank

_IMBALANCE = "AssertionError: all-gathered in backward"


def write_reproducers(
    repros: Sequence[LoraRepro], folder: Path, launcher: Launcher, *, confirm: bool = True
) -> list[Reproducer]:
    """For each case a pytest file and, for a built-in model, a script that needs only torch."""
    tests, scripts = {}, {}
    for repro in repros:
        spec = repro.spec
        subject = repr((repro.case, spec.size, spec.backend, spec.env, spec.faults, repro.sends))
        tests[write_source(folder, f"test_{repro.name}", repro.pytest_source(), subject)] = repro
        if repro.has_script:
            scripts[write_source(folder, repro.name, repro.script_source(), subject)] = repro
    if not confirm or not repros:
        return [Reproducer(path, False, "it was not run") for path in (*tests, *scripts)]
    expected = {path: repro.diagnosis for path, repro in tests.items()}
    largest = max((repro.spec for repro in repros), key=lambda spec: spec.size)
    return [
        *confirm_tests(expected, largest),
        *(_confirm_script(path, repro, launcher) for path, repro in scripts.items()),
    ]


def _confirm_script(path: Path, repro: LoraRepro, launcher: Launcher) -> Reproducer:
    """Under the recorder: torchrun's exit status would not tell one failure from another."""
    job = Job(partial(_run_copy, path.name, path.read_bytes()))
    spec = replace(repro.spec, init=False, end_at_injected_stall=True)
    outcome = launcher.run(spec, job, echo=lambda *_: None)
    found = next((Diagnosis(each.kind, each.message) for each in outcome.errors), None)
    if found and found.message.startswith(_IMBALANCE):
        found = found._replace(kind=Kind.UNIT_IMBALANCE)
    verdict = judged(path, repro.diagnosis, found)
    if any(log.injected for log in outcome.run.ranks):
        return verdict._replace(remark=f"{verdict.remark}, with the fault injected from outside")
    return verdict


def _run_copy(name: str, source: bytes, rank: Rank) -> None:
    """Another node may not see the file itself."""
    copy = rank.world.shared_dir / f"rank{rank.world.rank}" / name
    copy.parent.mkdir(parents=True)
    copy.write_bytes(source)
    Script(copy, ())(rank)

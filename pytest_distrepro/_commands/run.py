"""`distrepro run`: diagnose an unchanged torchrun script."""

from __future__ import annotations

import argparse
import json
import random
import sys
from pathlib import Path

from .._launch.devices import choice as devices
from .._launch.forkserver.messages import Job
from .._launch.launcher import Launcher, print_labelled, print_notice
from .._launch.outcome import Outcome
from .._launch.results import require_group
from .._model.errors import InputError
from .._model.findings import OPTIONAL
from .._model.spec import AUTO, checked_spec
from .._rank.bodies import program_named
from .._report.artifacts import NotKeptError, keep_artifacts
from .._report.json_report import VERSION, verdict_data
from .._reproduce.confirm import Symptom
from .._reproduce.script import ScriptRepro, write_script_tests
from .options import add_env, add_strict, add_timeout, add_virtual_gpus, check_folder, env_from


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=int, default=2, metavar="N", help="how many ranks (default: 2)")
    add_timeout(add)
    add_virtual_gpus(add)
    add_strict(add)
    add_env(add)
    add("--artifacts", type=Path, metavar="DIR", help="keep the evidence of a failure here")
    add("--emit", type=Path, metavar="DIR", help="write a regression test for a failure here")
    add("--seed", type=int, metavar="N", help="seed of the ranks' generators and of the jitter")
    add("--jitter", type=float, default=0, metavar="MS", help="inject delays around collectives")
    add(
        "--ignore",
        action="append",
        default=[],
        choices=sorted(map(str, OPTIONAL)),
        metavar="KIND",
        help="switch off the check for a kind of finding (repeatable)",
    )
    add("-m", "--module", action="store_true", help="run SCRIPT as a module, as `python -m` does")
    add("script", help="a script that calls init_process_group, as under torchrun")
    add("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def run(arguments: argparse.Namespace) -> int:
    program = program_named(arguments.script, arguments.arguments, is_module=arguments.module)
    if arguments.emit:
        check_folder(arguments.emit)
    if arguments.artifacts and arguments.artifacts.is_file():
        raise InputError(f"--artifacts needs a folder, and {arguments.artifacts} is a file")
    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    spec = checked_spec(
        arguments.ranks,
        AUTO,
        arguments.timeout,
        seed,
        arguments.jitter,
        env=env_from(arguments.env),
        init=False,
        checks=dict.fromkeys(arguments.ignore, False),
        strict=arguments.strict,
    )
    spec = devices.placed(spec, virtual=arguments.virtual_gpus)

    def echo(rank: int, stream: str, line: str) -> None:
        print_labelled(rank, "stderr" if arguments.json else stream, line)

    with Launcher() as launcher:
        outcome = launcher.run(spec, Job(program, may_outlive_world=True), echo)
    require_group(outcome)
    if arguments.json:
        findings = [verdict_data(verdict) for verdict in outcome.verdicts]
        world = {"version": VERSION, "ranks": spec.size, "virtual": spec.virtual}
        print(json.dumps({**world, "findings": findings}, indent=1))
    else:
        print(_verdict(outcome))
    if outcome.errors and arguments.artifacts:
        _keep(arguments.artifacts, Path(arguments.script).name, outcome)
    if outcome.errors and arguments.emit:
        print_notice("writing a regression test, and running it once")
        repro = ScriptRepro(program, spec, Symptom.of(outcome), outcome.run.ranks[0].environment)
        (written,) = write_script_tests([repro], arguments.emit)
        print(f"\nReproducer:\n  {written}", file=sys.stderr if arguments.json else sys.stdout)
    return 1 if outcome.errors else 0


def _keep(root: Path, name: str, outcome: Outcome) -> None:
    try:
        kept = keep_artifacts(root, name, outcome.run, outcome.verdicts)
    except NotKeptError as problem:
        print_notice(str(problem))
    else:
        print_notice(f"kept the evidence in {kept}")


def _verdict(outcome: Outcome) -> str:
    if outcome.errors:
        return outcome.report
    warnings = [f"{each.kind.raises.__name__}: {each.message}\n" for each in outcome.verdicts]
    issued = sum(len(log.records) for log in outcome.run.ranks)
    summary = f"{issued} collectives and transfers agree" if issued else "none issued a collective"
    where = " on virtual GPUs" if outcome.run.virtual else ""
    closing = f"Every rank finished{where}, and {summary}."
    declarers = {history.roster.declared_by for history in outcome.run.replicas.values()}
    if warnings:
        closing += " Mind the warning above: with --strict it fails the run."
    elif declarers <= {"nothing"} and any(log.steps for log in outcome.run.ranks):
        closing += " No replicas were compared: nothing such as DDP declares any."
    return "\n".join([*warnings, closing])

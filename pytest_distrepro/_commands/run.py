"""`distrepro run` diagnoses an unchanged torchrun script."""

from __future__ import annotations

import argparse
import json
import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from .._launch.devices import choice as devices
from .._launch.forkserver.messages import Job
from .._launch.launcher import Launcher, print_labelled, print_notice
from .._launch.outcome import Outcome
from .._model.errors import InputError
from .._model.findings import Kind
from .._model.run import Run
from .._model.spec import AUTO, DEFAULT_EXPLORE_RUNS, WorldSpec, checked_runs, checked_spec
from .._rank.bodies import program_named
from .._report.artifacts import NotKeptError, keep_artifacts
from .._report.json_report import VERSION, cards_data, parity_data, verdict_data
from .._report.wording import cards
from .._report.wording.parity import parity_summary
from .._trials.explore.exploration import Exploration, unprotected_files
from .._trials.parity import checking_parity
from .._trials.progress import log_progress
from .._trials.repeats import MOST_REPEATS
from .._trials.repeats.experiment import Experiment
from .._trials.runner import Runner, Trial, quietly
from .._trials.scripts import imports_of, judge_script, write_script_reproducers
from .options import (
    add_card_options,
    add_env,
    add_ignore,
    add_strict,
    add_timeout,
    add_virtual_gpus,
    check_folder,
    env_from,
    gpu_memory_from,
)

_CHECKS = ("--explore", "--parity", "--virtual-gpus", "--weightless")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=int, default=2, metavar="N", help="how many ranks (default: 2)")
    add_timeout(add)
    add_virtual_gpus(add)
    add_card_options(add)
    add_strict(add)
    add_env(add)
    add("--artifacts", type=Path, metavar="DIR", help="keep the evidence of a failure here")
    add("--emit", type=Path, metavar="DIR", help="write a regression test for a failure here")
    add("--seed", type=int, metavar="N", help="seed of the ranks' generators and of the jitter")
    add(
        "--repeat",
        type=int,
        default=1,
        metavar="N",
        help="run the script N times, and report how often it hangs or fails",
    )
    add(
        "--explore",
        action="store_true",
        help="rerun with one rank's answers changed, to find hangs that have not happened yet",
    )
    add(
        "--explore-runs",
        type=int,
        metavar="N",
        help=f"the most reruns for --explore (default: {DEFAULT_EXPLORE_RUNS})",
    )
    add("--parity", action="store_true", help="also run on one rank, and compare the training")
    add("--jitter", type=float, default=0, metavar="MS", help="inject delays around collectives")
    add_ignore(add)
    add("-m", "--module", action="store_true", help="run SCRIPT as a module, as `python -m` does")
    add("script", help="a script that calls init_process_group, as under torchrun")
    add("arguments", nargs=argparse.REMAINDER, help="passed to the script")


def run(arguments: argparse.Namespace) -> int:
    program = program_named(arguments.script, arguments.arguments, is_module=arguments.module)
    if arguments.emit:
        check_folder(arguments.emit)
    if arguments.artifacts and arguments.artifacts.is_file():
        raise InputError(f"--artifacts needs a folder, and {arguments.artifacts} is a file")
    if not 1 <= arguments.repeat <= MOST_REPEATS:
        raise InputError(f"--repeat must be from 1 to {MOST_REPEATS}, not {arguments.repeat}")
    spec = _world(arguments)
    for word in arguments.arguments:
        if word in _CHECKS:
            print_notice(f"{word} comes after the script, and so goes to it. Put ours before it.")

    def echo(rank: int, stream: str, line: str) -> None:
        print_labelled(rank, "stderr" if arguments.json else stream, line)

    experiment = Experiment(arguments.repeat)
    job = Job(program, may_outlive_world=True)
    if spec.explore or arguments.parity or spec.weightless:
        # Many runs, or many ranks, then share the time and the memory that the imports take.
        job = replace(job, preload=imports_of(program))
    with Launcher() as launcher:
        exploration = None
        if spec.explore:
            exploration = _explore(launcher, job, spec)
        progress = log_progress if arguments.repeat > 1 else None
        launch = checking_parity(
            partial(launcher.run, echo=echo), quietly(launcher), will_reproduce=bool(arguments.emit)
        )
        # The reproducer must find the files that the reruns found, and no newer checkpoint.
        scratch = bool(arguments.emit and exploration and exploration.has_found_a_hang)
        runner = Runner(launch, judge=judge_script, progress=progress)
        try:
            outcome = experiment.run(runner, job, replace(spec, explore=0, scratch=scratch))
        except KeyboardInterrupt:
            for rate in experiment.results("--seed"):
                print_notice(f"interrupted. So far, {rate['summary']}")
            raise
    explored = None
    if exploration:
        outcome = exploration.added_to(outcome)
        explored = exploration.data()
        if outcome.errors and not runner.failures:
            runner.add(Trial("explored", job, spec), outcome)
    _require_comparison(outcome)
    _print_result(outcome, experiment.results("--seed"), explored, as_json=arguments.json)
    if not outcome.errors:
        return 0
    if arguments.artifacts:
        _keep(arguments.artifacts, Path(arguments.script).name, outcome)
    if arguments.emit:
        print_notice("writing a regression test, and running it once")
        written = runner.reproduce(write_script_reproducers, arguments.emit)
        heading = "Reproducer:" if len(written) == 1 else "Reproducers:"
        stream = sys.stderr if arguments.json else sys.stdout
        print(f"\n{heading}", *written, sep="\n  ", file=stream)
    return 1


def _explore(launcher: Launcher, job: Job, spec: WorldSpec) -> Exploration:
    if notice := unprotected_files():
        print_notice(notice)
    exploration = Exploration(quietly(launcher), job, spec, print_notice)
    exploration.run()
    return exploration


def _require_comparison(outcome: Outcome) -> None:
    """Raise `InputError` if all that is wrong is that parity could compare nothing."""
    errors = outcome.errors
    is_unchecked = all(each.kind is Kind.NOT_CHECKED for each in errors)
    if outcome.run.parity and errors and is_unchecked and errors[0].proven:
        raise InputError(errors[0].message)


def _world(arguments: argparse.Namespace) -> WorldSpec:
    explore = arguments.explore
    if arguments.explore_runs is not None:
        if not explore:
            raise InputError("--explore-runs goes with --explore")
        explore = checked_runs(arguments.explore_runs, "--explore-runs")
    seed = random.randrange(10**6) if arguments.seed is None else arguments.seed
    is_virtual = arguments.virtual_gpus or arguments.weightless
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
        weightless=arguments.weightless,
        gpu_memory=gpu_memory_from(arguments.gpu_memory, is_virtual=is_virtual),
        explore=explore,
        parity=arguments.parity,
    )
    return devices.placed(spec, virtual=arguments.virtual_gpus)


def _print_result(
    outcome: Outcome,
    rates: Sequence[dict[str, Any]],
    explored: dict[str, Any] | None,
    *,
    as_json: bool,
) -> None:
    """Print the verdict, and what came of repeating or exploring the script."""
    if not as_json:
        print(_verdict(outcome))
        for rate in rates:
            print(f"\nRepeated runs:\n  {rate['summary']}")
        if explored:
            print(f"\n{explored['summary']}")
        return
    data = {
        "version": VERSION,
        "ranks": outcome.spec.size,
        **cards_data(outcome.run),
        "findings": [verdict_data(verdict) for verdict in outcome.verdicts],
    }
    if outcome.run.parity:
        data["parity"] = parity_data(outcome.run)
    if rates:
        data["repeats"] = rates
    if explored:
        data["explorations"] = [explored]
    print(json.dumps(data, indent=1))


def _keep(root: Path, name: str, outcome: Outcome) -> None:
    try:
        kept = keep_artifacts(root, name, outcome.run, outcome.verdicts)
    except NotKeptError as problem:
        print_notice(str(problem))
    else:
        print_notice(f"kept the evidence in {kept}")


def _stepped_without_replicas(run: Run) -> bool:
    """Return whether an optimizer stepped, though nothing declared which ranks are replicas.

    The user is told so, because a pass could otherwise be taken to mean that the weights agree.
    """
    if run.weightless or not any(log.steps for log in run.ranks):
        return False
    return all(history.replica_set.declared_by == "nothing" for history in run.replicas.values())


def _verdict(outcome: Outcome) -> str:
    if outcome.errors:
        return outcome.report
    warnings = [f"{each.kind.raises.__name__}: {each.message}\n" for each in outcome.verdicts]
    issued = sum(len(log.records) for log in outcome.run.ranks)
    summary = f"{issued} collectives and transfers agree" if issued else "none issued a collective"
    where = f" on {cards.cards_text(outcome.run)}" if outcome.run.virtual else ""
    closing = f"Every rank finished{where}, and {summary}."
    if warnings:
        closing += " Mind the warning above: with --strict it fails the run."
    elif outcome.run.parity:
        closing += f" {parity_summary(outcome.run)}"
    elif _stepped_without_replicas(outcome.run):
        closing += " No replicas were compared: nothing such as DDP declares any."
    lines = [*warnings, closing]
    if outcome.run.weightless:
        lines.append(cards.SKIPPED_CHECKS)
    if peaks := cards.peaks_text(outcome.run):
        size = f"Each card has {outcome.spec.gpu_memory:g} GiB."
        lines.append(f"{peaks} {cards.PEAKS_LEAVE_OUT} {size}")
    return "\n".join(lines)

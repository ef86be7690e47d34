"""`distrepro env` starts a small world, and shows what its ranks really loaded."""

from __future__ import annotations

import argparse
import json
from itertools import chain
from typing import TYPE_CHECKING, Any

from .._launch.devices import choice as devices
from .._launch.forkserver.messages import Job
from .._launch.launcher import Launcher, launch, print_labelled
from .._launch.outcome import Outcome
from .._model.errors import InputError
from .._model.spec import AUTO, REAL_BACKENDS, WorldSpec, checked_size
from .._model.text import table
from .._report.environment import environment_warnings, holders, values_text
from .._report.json_report import VERSION, verdict_data
from .options import add_virtual_gpus

if TYPE_CHECKING:
    from .._rank.main import Rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--ranks", type=int, metavar="N", help="how many (default: one a GPU, or else one a node)")
    add("--backend", choices=REAL_BACKENDS, default=AUTO, help="(default: auto)")
    add("--multinode", action="store_true", help="use the nodes of this torchrun or Slurm job")
    add("--share-gpus", action="store_true", help="run several NCCL ranks on one GPU")
    add_virtual_gpus(add)


def run(arguments: argparse.Namespace) -> int:
    if arguments.ranks is not None:
        checked_size(arguments.ranks, "--ranks")
    return launch(lambda launcher: _show(launcher, arguments), multinode=arguments.multinode)


def _communicate(rank: Rank) -> None:
    """Send something, because only then does NCCL load its plugin and pick its transports."""
    import torch

    torch.distributed.all_reduce(torch.ones(1, device=rank.world.device))


def _default_size(*, virtual: bool) -> int:
    """Return one rank for each GPU. Every node gets as many as the smallest has, or one."""
    if virtual:
        return 2  # This is the fewest that can communicate.
    gpus = [len(devices.visible_gpus()), *map(len, devices.other_nodes)]
    return len(gpus) * max(1, min(gpus))


def _show(launcher: Launcher, arguments: argparse.Namespace) -> int:
    size = arguments.ranks or _default_size(virtual=arguments.virtual_gpus)
    spec, why = devices.choose(
        WorldSpec(size, arguments.backend),
        share_gpus=arguments.share_gpus,
        virtual=arguments.virtual_gpus,
    )
    if obstacle := devices.unmet_need(spec):
        raise InputError(f"--backend nccl cannot run here: {obstacle}")
    outcome = launcher.run(
        spec, Job(_communicate), lambda rank, _, line: print_labelled(rank, "stderr", line)
    )
    data = _data(outcome)
    if arguments.json:
        print(json.dumps(data, indent=1))
    else:
        rows = [("backend", f"{spec.backend} ({why})"), ("ranks", str(size))]
        parts = ["\n".join(table([*rows, *data["environment"].items()]))]
        parts += [f"Warning: {warning}" for warning in data["warnings"]]
        if outcome.errors:
            parts.append(outcome.report)
        print("\n\n".join(parts))
    return 1 if outcome.errors else 0


def _data(outcome: Outcome) -> dict[str, Any]:
    """Return what `--json` prints: the facts of each rank, and the same with like ranks folded."""
    run = outcome.run
    ranks, described = {}, {}
    for log in run.ranks:
        ranks[log.rank] = {"host": log.host, **log.environment}
        if log.environment:
            described[log.rank] = ranks[log.rank]
    keys = dict.fromkeys(chain(*described.values()))
    return {
        "version": VERSION,
        "ranks": run.size,
        "backend": run.backend,
        "virtual": run.virtual,
        "environment": {key: values_text(holders(described, key)) for key in keys},
        "environments": [{"rank": rank, **facts} for rank, facts in ranks.items()],
        "warnings": environment_warnings(run),
        "findings": [verdict_data(verdict) for verdict in outcome.verdicts],
    }

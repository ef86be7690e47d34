"""`distrepro watch`: diagnose a job that any launcher starts."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path

from .. import _virtual
from .._launch.launcher import print_notice
from .._model.errors import InputError
from .._model.findings import Kind
from .._model.spec import checked_amount
from .._report.json_report import VERSION
from .._watch.monitor import WatchSettings
from .._watch.watcher import watch
from .options import add_card_options, add_ignore, add_strict, add_timeout, gpu_memory_from

_TIMEOUT = 300.0  # Longer than most checkpoints, and half of NCCL's own timeout.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--dir", type=Path, help="keep the records here; give all nodes the same shared folder")
    add("--stop", action="store_true", help="end the job at a proven fault")
    add_timeout(add)
    parser.set_defaults(timeout=_TIMEOUT)
    add_strict(add)
    add_ignore(add)
    add("--virtual-gpus", type=int, metavar="N", help="show the job N virtual GPUs")
    add_card_options(add)
    add("job", nargs=argparse.REMAINDER, metavar="-- COMMAND", help="as you would run it anyway")


def run(arguments: argparse.Namespace) -> int:
    command = arguments.job[1:] if arguments.job[:1] == ["--"] else arguments.job
    if not command:
        raise InputError("give the job's command, as in: distrepro watch -- torchrun train.py")
    root = _checked_folder(arguments.dir) if arguments.dir else None
    settings = WatchSettings(
        checked_amount(arguments.timeout, "--timeout", "seconds"),
        stop=arguments.stop,
        strict=arguments.strict,
        unchecked=frozenset(map(Kind, arguments.ignore)),
        virtual=arguments.virtual_gpus is not None,
        weightless=arguments.weightless,
        keep=root is not None,
    )
    if arguments.weightless and not settings.virtual:
        raise InputError("--weightless needs to know how many cards to show: add --virtual-gpus N")
    gpu_memory = gpu_memory_from(arguments.gpu_memory, is_virtual=settings.virtual)
    variables = dict(os.environ)
    if settings.virtual:
        variables |= _virtual.variables(
            arguments.virtual_gpus,
            variables,
            print_notice,
            weightless=arguments.weightless,
            gpu_memory=gpu_memory,
        )
    stdout = sys.stderr.fileno() if arguments.json else None
    result = watch(command, variables, root, settings, stdout)
    if arguments.json:
        job: dict[str, object] = {
            "version": VERSION,
            "virtual": settings.virtual,
            "weightless": arguments.weightless,
            "watched": result.watched,
        }
        if settings.virtual:
            job["peak_gpu_bytes"] = result.peak_gpu_bytes
        print(json.dumps({**job, "findings": result.findings}, indent=1))
    return result.status


def _checked_folder(given: Path) -> Path:
    try:
        root = given.expanduser().absolute()
    except RuntimeError:
        raise InputError(f"--dir starts with {given.parts[0]}, which is no user's home") from None
    for path in (root, *root.parents):
        if os.path.isfile(path):  # noqa: PTH113 (it raises nothing)
            raise InputError(f"--dir needs a folder, and {path} is a file")
        if os.path.islink(path) and not os.path.exists(path):  # noqa: PTH110, PTH114
            raise InputError(f"--dir needs a folder, and {path} is a link that leads nowhere")
    return root

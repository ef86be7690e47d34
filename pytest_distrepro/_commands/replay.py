"""`distrepro replay` writes a script that reissues recorded calls, and needs only torch."""

from __future__ import annotations

import argparse
import json
import shlex
import sys
from pathlib import Path

from .._model.errors import InputError
from .._model.run import Run
from .._model.text import shortened, wrapped
from .._postmortem.reading import read_runs
from .._report.documents import save_new
from .._reproduce.replay.notes import replay
from .._reproduce.replay.script import one_line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("paths", nargs="+", metavar="PATH", help="an artifact, dumps or logs, or a folder of them")
    add("--out", type=Path, metavar="FILE", help="where to write it (default: standard output)")
    add("--whole", action="store_true", help="keep every call that leads up to the failure")
    add("--run", type=int, metavar="N", help="which run, counted from 1, if there are several")
    add("--ranks", type=int, metavar="N", help="the job's size, where the input does not show it")


def run(arguments: argparse.Namespace) -> int:
    name, recorded = _chosen(read_runs(arguments.paths, arguments.ranks), arguments.run)
    result = replay(name, recorded, whole=arguments.whole)
    if arguments.out:
        save_new(arguments.out, result["script"].encode())
    if arguments.json:
        print(json.dumps(result, indent=1))
    elif arguments.out:
        paragraphs = ["\n".join(wrapped(note, 98)) for note in result["notes"]]
        runner = "distrepro run --virtual-gpus" if recorded.virtual else "distrepro run"
        command = f"{runner} --ranks {recorded.size} {shlex.quote(str(arguments.out))}"
        print(*paragraphs, f"Wrote {arguments.out}. Run it with:\n  {command}", sep="\n\n")
    else:
        sys.stdout.write(result["script"])
    return 0


def _chosen(runs: list[tuple[str, Run]], number: int | None) -> tuple[str, Run]:
    """Return the run that `--run` names, or the only one."""
    if number is None and len(runs) > 1:
        names = [f"{place}: {one_line(name)}" for place, (name, _) in enumerate(runs, 1)]
        raise InputError(f"there are {len(runs)} runs; choose with --run ({shortened(names)})")
    if number is not None and not 1 <= number <= len(runs):
        raise InputError(f"--run must be from 1 to {len(runs)}, not {number}")
    return runs[(number or 1) - 1]

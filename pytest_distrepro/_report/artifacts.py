"""Keeps the evidence of a failed run in a folder of its own."""

from __future__ import annotations

import re
import shutil
from collections.abc import Sequence
from itertools import count
from pathlib import Path

from .._model.run import RankLog, Run
from .._model.verdicts import Verdict
from .._storage import run_file


class NotKeptError(Exception):
    """The evidence could not be written. Callers only warn, since the verdict matters more."""


def keep_artifacts(root: Path, name: str, run: Run, verdicts: Sequence[Verdict]) -> Path:
    """Write the run to a new folder below `root`, and return that. A failure leaves nothing."""
    folder = None
    try:
        plain_name = re.sub(r"[^\w.=-]+", "_", name, flags=re.ASCII).strip("._")[-120:]
        folder = _new_folder(root, plain_name)
        _fill(folder, name, run, verdicts)
    except OSError as error:
        if folder:
            shutil.rmtree(folder, ignore_errors=True)
        raise NotKeptError(f"could not keep the evidence in {root}: {error.strerror}") from None
    return folder


def _fill(folder: Path, name: str, run: Run, verdicts: Sequence[Verdict]) -> None:
    """Write `run.json`, which has everything, and text files beside it for people to read."""
    (folder / run_file.FILE_NAME).write_bytes(run_file.encode(name, run))
    texts = {"report.txt": "\n\n".join(verdict.message for verdict in verdicts)}
    for log in run.ranks:
        prefix = f"rank{log.rank}"
        texts[f"{prefix}.stdout.txt"] = log.stdout
        texts[f"{prefix}.stderr.txt"] = log.stderr
        texts[f"{prefix}.stacks.txt"] = _stacks(log)
        for file, text in log.files.items():
            texts[f"{prefix}.{file}"] = text
    for file, text in texts.items():
        if text:
            (folder / file).write_text(f"{text.rstrip()}\n", encoding="utf-8", errors="replace")


def _new_folder(root: Path, name: str) -> Path:
    """Make a folder that did not exist, so that a flaky hang's evidence is never overwritten."""
    root.mkdir(parents=True, exist_ok=True)
    for number in count(1):
        folder = root / (name or "run")
        if number > 1:
            folder = root / f"{name}-{number}"
        try:
            folder.mkdir()
        except FileExistsError:
            continue
        return folder
    raise AssertionError("unreachable")


def _stacks(log: RankLog) -> str:
    lines = []
    for thread in log.threads:
        lines.append(f"{thread.name} ({thread.role})")
        for frame in (*thread.stack, *thread.inside):
            lines += [f"  {frame.file}:{frame.line} in {frame.function}", f"    {frame.code}"]
    return "\n".join(lines)

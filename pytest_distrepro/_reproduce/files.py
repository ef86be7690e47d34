"""What all reproducers share: a docstring, a pinned world, ruff's layout, and safe writing."""

from __future__ import annotations

import hashlib
import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

from .._model.findings import Kind
from .._model.spec import AUTO, DEFAULT_EXPLORE_RUNS, DEFAULT_GPU_MEMORY, WorldSpec
from .._model.text import wrapped
from .._report.prose import text_of
from .confirm import Symptom
from .source import SourceWriter
from .variables import is_secret

NETWORK_VARIABLES = ("NCCL_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "FI_", "OFI_NCCL_", "UCX_")
_FOOTER = "# distrepro reproducer, format 1, checksum "
_LIBRARY_FOLDER = re.compile(r"(?<![\w/])/[^\s\"']*(-packages/|/(?=python3[.\d]*/))")
_LONGEST_NAME = 100
_WIDTH = 88  # Ruff's default.
# With no `src`, the order of the imports does not depend on the current folder.
_TIDY_IMPORTS = ("check", "--select=I,F401", "--fix-only", "--config=src=[]")


def formatted(code: str) -> str:
    """Lay code out as ruff does by default, sort its imports, and drop the unused ones."""
    for action in (_TIDY_IMPORTS, ("format",)):
        command = [sys.executable, "-P", "-m", "ruff", *action, "--isolated", "--no-cache", "-q"]
        code = subprocess.check_output([*command, "-"], input=code, encoding="utf-8")
    return code


def file_text(about: str, source: SourceWriter, code: str) -> str:
    return formatted("\n".join([docstring(about), "", *source.imports, code]))


def docstring(text: str) -> str:
    """Return text as a docstring, in which nothing can end the string early.

    A paragraph of one line is wrapped. The others keep their shape, as a table must.
    """
    paragraphs = []
    for paragraph in _escaped(text).split("\n\n"):
        if "\n" in paragraph:
            paragraphs.append(paragraph)
        else:
            paragraphs.append("\n".join(wrapped(paragraph, _WIDTH - 3)))
    body = "\n\n".join(paragraphs)
    if max(map(len, body.split("\n"))) > _WIDTH:
        return f'"""{body}\n"""  # noqa: E501'
    return f'"""{body}\n"""'


def _escaped(text: str) -> str:
    def escape(letter: str) -> str:
        is_safe = letter == "\n" or (letter.isprintable() and letter != "\\")
        return letter if is_safe else ascii(letter)[1:-1]

    return "".join(map(escape, text.expandtabs())).replace('"""', r"\"\"\"")


def description(
    title: str,
    spec: WorldSpec,
    symptom: Symptom | None,
    environment: Mapping[str, Any],
    *,
    is_script: bool = False,
) -> str:
    """Return the text of a reproducer's docstring. `environment` is what a rank reported."""
    versions = {
        "pytest-distrepro": version("pytest-distrepro"),
        "torch": environment.get("torch") or version("torch"),
        "NCCL": environment.get("nccl"),
        "NCCL plugin": environment.get("plugin"),
        "Python": environment.get("python") or platform.python_version(),
    }
    settings = [f"{key.removeprefix('env ')}={value}" for key, value in environment.items()]
    text = text_of(
        "reproducer.txt.jinja",
        title=title,
        spec=spec,
        is_script=is_script,
        gpu_memory=None if spec.gpu_memory == DEFAULT_GPU_MEMORY else spec.gpu_memory,
        symptom=symptom,
        secrets=sorted(spec.env.keys() - pinned_variables(spec)),
        versions=[f"{name} {number}" for name, number in versions.items() if number],
        variables=[each for each in settings if each.startswith(NETWORK_VARIABLES)],
    )
    for name, value in spec.env.items():
        if value and is_secret(name, value):  # An exception's message may quote it.
            text = re.sub(rf"(?<!\w){re.escape(value)}(?!\w)", f"${name}", text)
    return _without_local_folders(text)


def _without_local_folders(text: str) -> str:
    """Shorten the paths in a traceback, which would show where the author keeps things."""
    text = _LIBRARY_FOLDER.sub("", text)
    for folder, short in [(Path.cwd(), ""), (Path.home(), "~/")]:
        text = re.sub(rf"(?<![\w/]){re.escape(str(folder))}/", short, text)
    return text


def pinned_variables(spec: WorldSpec) -> dict[str, str]:
    """Return the variables that a reproducer sets. It will be shared, so it gets no secrets."""
    return {name: value for name, value in spec.env.items() if not is_secret(name, value)}


def failing_on(symptom: Symptom, spec: WorldSpec) -> WorldSpec:
    """Return a world in which this symptom fails a reproducer.

    A reproducer asks for its backend by name, and on gloo a hazard is then only a warning.
    """
    if symptom.kind == Kind.NCCL_HAZARD:
        return replace(spec, strict=True)
    return spec


def pinned_world(spec: WorldSpec) -> dict[str, Any]:
    """Return the arguments of the `dist` marker that start this world again.

    The ranks, backend, timeout and seed are always written, so that the test does not depend on
    the defaults of the project that runs it. The others are written only if they are set.
    """
    timeout = int(spec.timeout) if spec.timeout == int(spec.timeout) else spec.timeout
    always = {"ranks": spec.size, "backend": spec.backend, "timeout": timeout, "seed": spec.seed}
    if_set = {
        "jitter": spec.jitter,
        "strict": spec.strict,
        "weightless": spec.weightless,
        # A smaller budget might miss the hang, so only a larger one is pinned.
        "explore": spec.explore if spec.explore > DEFAULT_EXPLORE_RUNS else bool(spec.explore),
        "parity": spec.parity == "required",
        "env": pinned_variables(spec),
        "faults": list(spec.faults),
        "checks": dict.fromkeys(sorted(map(str, spec.unchecked)), False),
    }
    pinned = always | {name: value for name, value in if_set.items() if value}
    if spec.virtual:
        pinned["backend"] = AUTO  # See python/needs_gpus.py.jinja.
    if not spec.init:
        pinned["init"] = False
    return pinned


def is_reproducer(path: Path) -> bool:
    return f"\n{_FOOTER}".encode() in path.read_bytes()


def write_source(folder: Path, name: str, text: str, subject: str) -> Path:
    """Write `name`.py, or `name`_2.py and so on where that is taken.

    Only an earlier file about the same `subject` is replaced, and only if nobody has changed it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[\W_]+", "_", name, flags=re.ASCII).strip("_")[:_LONGEST_NAME]
    data = _signed(text.encode(), subject)
    path = folder / f"{stem}.py"
    numbers = count(2)
    while True:
        with suppress(FileExistsError), path.open("xb") as file:
            file.write(data)
            return path
        if _is_untouched(path, subject):
            path.write_bytes(data)
            return path
        path = folder / f"{stem}_{next(numbers)}.py"


def _is_untouched(path: Path, subject: str) -> bool:
    """Return whether we wrote this file about this subject, and nobody has edited it since.

    The checksum covers the text and the subject, so signing the text again checks both.
    """
    if path.is_symlink() or not path.is_file():
        return False
    old = path.read_bytes()
    return old == _signed(old.rpartition(f"\n\n{_FOOTER}".encode())[0], subject)


def _signed(text: bytes, subject: str) -> bytes:
    """Add the footer, whose checksum shows later whether anyone has edited the file."""
    checksum = hashlib.sha256(ascii(subject).encode() + text).hexdigest()[:16]
    return text + f"\n\n{_FOOTER}{checksum}\n".encode()

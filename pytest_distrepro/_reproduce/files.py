"""What all reproducers share: pinned worlds, safe writing, and the run that confirms them."""

from __future__ import annotations

import hashlib
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from .._model.findings import Kind
from .._model.spec import WorldSpec
from .._model.text import shown_value
from .source import Code, Source

NETWORK_VARIABLES = ("NCCL_", "TORCH_NCCL_", "TORCH_DISTRIBUTED_", "FI_", "OFI_NCCL_", "UCX_")
_FOOTER = "# distrepro reproducer, format 1, checksum "
_LONGEST_NAME = 100
_LONGEST_DIAGNOSIS = 40  # Lines.
_LONGEST_RUN = 1800  # Seconds, on top of the stall timeout.
_ONE_PLAIN_RUN = ("addopts=", "dist_repeat=1", "dist_arm=", "dist_multinode=false")


class Diagnosis(NamedTuple):
    kind: str  # Of the root cause.
    message: str

    def is_like(self, other: Diagnosis) -> bool:
        return self.signature == other.signature

    @property
    def signature(self) -> tuple[str, str]:
        """A rank's own exception is told from another by its type, which leads the message."""
        own = self.kind == Kind.RANK_ERROR
        return self.kind, re.split(r"[: ]", self.message, maxsplit=1)[0] if own else ""

    @property
    def excerpt(self) -> str:
        lines = f"{self.kind}: {self.message}".splitlines()
        return "\n".join(lines[:_LONGEST_DIAGNOSIS] + ["..."] * (len(lines) > _LONGEST_DIAGNOSIS))


class Reproducer(NamedTuple):
    path: Path
    confirmed: bool  # It was run, and did what it is meant to.
    remark: str

    def __str__(self) -> str:
        return f"{self.path}  {'confirmed' if self.confirmed else 'NOT confirmed'}: {self.remark}"


def judged(path: Path, expected: Diagnosis | None, found: Diagnosis | None) -> Reproducer:
    """The verdict on a file that ran to its end. `None` stands for a pass."""
    if found is None:
        return Reproducer(path, expected is None, "it passed when run once here")
    if expected and expected.is_like(found):
        return Reproducer(path, True, f"it fails with {found.kind}")
    headline = found.message.partition("\n")[0]
    return Reproducer(path, False, f"it fails in another way, with {found.kind}: {headline}")


def versions_text(environment: Mapping[str, Any]) -> str:
    """`environment` is what a rank reported, if any did."""
    versions = {
        "pytest-distrepro": version("pytest-distrepro"),
        "torch": environment.get("torch") or version("torch"),
        "NCCL": environment.get("nccl"),
        "NCCL plugin": environment.get("plugin"),
        "Python": environment.get("python") or platform.python_version(),
    }
    # Shown and not pinned: they describe one machine, and changing one may be the fix.
    variables = [
        f"{key.removeprefix('env ')}={value}"
        for key, value in environment.items()
        if key.removeprefix("env ").startswith(NETWORK_VARIABLES)
    ]
    seen = f" The ranks had {', '.join(variables)}." if variables else ""
    return f"Written with {', '.join(f'{k} {v}' for k, v in versions.items() if v)}.{seen}"


def pinned_variables(spec: WorldSpec) -> dict[str, str]:
    """The file is made to be committed or attached to a ticket, so it gets no secrets."""
    return {name: value for name, value in spec.env.items() if shown_value(name, value) == value}


def unpinned_text(spec: WorldSpec) -> str:
    secret = ", ".join(sorted(spec.env.keys() - pinned_variables(spec)))
    return f"Left out because it looks secret, so set it yourself: {secret}." if secret else ""


def pinned_world(spec: WorldSpec, source: Source) -> dict[str, Code]:
    """The arguments of the `dist` marker that start this world again."""
    timeout = int(spec.timeout) if spec.timeout == int(spec.timeout) else spec.timeout
    always = {"ranks": spec.size, "backend": spec.backend, "timeout": timeout, "seed": spec.seed}
    if_set = {
        "jitter": spec.jitter,
        "env": pinned_variables(spec),
        "faults": list(spec.faults),
        "checks": dict.fromkeys(sorted(map(str, spec.unchecked)), False),
    }
    pinned = always | {name: value for name, value in if_set.items() if value}
    if not spec.init:
        pinned["init"] = False
    return {name: source.value(value) for name, value in pinned.items()}


def is_reproducer(path: Path) -> bool:
    return f"\n{_FOOTER}".encode() in path.read_bytes()


def write_source(folder: Path, name: str, text: str, subject: str) -> Path:
    """Write `name`.py, or `name`_2.py and so on where that is taken.

    Only an earlier file about the same `subject` is replaced, and only if nobody has changed it.
    """
    folder.mkdir(parents=True, exist_ok=True)
    stem = re.sub(r"[\W_]+", "_", name, flags=re.ASCII).strip("_")[:_LONGEST_NAME]
    data = _signed(text.encode(), subject)
    for number in count(1):
        path = folder / f"{stem}{f'_{number}' if number > 1 else ''}.py"
        with suppress(FileExistsError), path.open("xb") as file:
            file.write(data)
            return path
        old = path.read_bytes() if path.is_file() and not path.is_symlink() else b""
        if old == _signed(old.rpartition(f"\n\n{_FOOTER}".encode())[0], subject):
            path.write_bytes(data)
            return path
    raise AssertionError("unreachable")


def _signed(text: bytes, subject: str) -> bytes:
    checksum = hashlib.sha256(ascii(subject).encode() + text).hexdigest()[:16]
    return text + f"\n\n{_FOOTER}{checksum}\n".encode()


def confirm_tests(
    expected: Mapping[Path, Diagnosis | None], spec: WorldSpec, cwd: Path | None = None
) -> list[Reproducer]:
    """Run test files in one new pytest, by default from an empty folder."""
    variables = {name: text for name, text in os.environ.items() if not name.startswith("PYTEST_")}
    with tempfile.TemporaryDirectory(prefix="distrepro-") as scratch:
        report = Path(scratch, "report.json")
        command = [
            *(
                sys.executable,
                "-B",
                "-m",
                "pytest",
                "-q",
                "-rEs",
                "--continue-on-collection-errors",
            ),
            *(f"--override-ini={each}" for each in (*_ONE_PLAIN_RUN, f"cache_dir={scratch}/cache")),
            *(f"--dist-report={report}", f"--dist-artifacts={scratch}", f"--basetemp={scratch}/t"),
            *["--dist-share-gpus"] * spec.share_gpus,
            *(str(path.absolute()) for path in expected),
        ]
        limit = len(expected) * (_LONGEST_RUN + spec.timeout)
        try:
            done = subprocess.run(
                command,
                cwd=cwd or scratch,
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=limit,
                check=False,
            )
        except subprocess.TimeoutExpired:
            return [Reproducer(path, False, f"no result in {limit:g} s") for path in expected]
        tests = json.loads(report.read_bytes())["tests"] if report.exists() else []
    by_file = {Path(test["nodeid"].partition("::")[0]).name: test for test in tests}
    return [
        _verdict(path, diagnosis, by_file.get(path.name, {}), done.stdout)
        for path, diagnosis in expected.items()
    ]


def _verdict(
    path: Path, expected: Diagnosis | None, test: dict[str, Any], output: str
) -> Reproducer:
    errors = [each for each in test.get("findings", ()) if each["severity"] == "error"]
    if errors:
        return judged(path, expected, Diagnosis(errors[0]["kind"], errors[0]["message"]))
    if test.get("outcome") == "passed":
        return judged(path, expected, None)
    lines = output.strip().splitlines()
    telling = [line.removeprefix("E ").strip() for line in lines if line.startswith("E ")] or lines
    return Reproducer(path, False, f"its ranks did not run: {' '.join(telling[-2:])}")

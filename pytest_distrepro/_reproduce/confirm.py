"""Runs a reproducer once, to see whether it fails as the run that it stands for did."""

from __future__ import annotations

import json
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from .._launch.forkserver.messages import Job
from .._launch.launcher import Launcher
from .._launch.outcome import Outcome
from .._model.findings import Kind
from .._model.spec import WorldSpec
from .._postmortem.reading import read_runs
from .._rank.bodies import Script
from .variables import clean_environment, is_secret

if TYPE_CHECKING:
    from .._rank.main import Rank

_LONGEST_RUN = 1800  # Seconds, on top of the stall timeout.
_CLEAN_RUN = (
    ". It ran without this shell's variables: pass any that it needs with --env, or with env= in"
    " a test"
)
_ONE_PLAIN_RUN = shlex.split(
    "-B -P -m pytest -q -rEs --continue-on-collection-errors"
    " -o addopts= -o dist_repeat=1 -o dist_arm= -o dist_multinode=false"
)


class Symptom(NamedTuple):
    """How a run failed.

    Two symptoms are taken for one bug if their kinds and exception types agree. The messages are
    not compared, because they name ranks and sizes, which change with the configuration.
    """

    kind: str  # The kind of the finding that is the root cause.
    message: str
    exception: str = ""  # The type's name, if a rank's own exception is the root cause.

    @classmethod
    def of(cls, outcome: Outcome) -> Symptom:
        cause = outcome.errors[0]
        if outcome.rank_failure:
            return cls(cause.kind.value, cause.message, outcome.rank_failure[1].type_name)
        return cls(cause.kind.value, cause.message)

    @property
    def bug(self) -> tuple[str, str]:
        """Return a key that is equal for failures which are taken to be one bug."""
        return self.kind, self.exception


class Reproducer(NamedTuple):
    """A file that was written, and what happened when it was run."""

    path: Path
    confirmed: bool  # It was run, and did what it is meant to.
    remark: str

    def __str__(self) -> str:
        status = "confirmed" if self.confirmed else "NOT confirmed"
        return f"{self.path}  {status}: {self.remark}"


def judged(path: Path, expected: Symptom | None, found: Symptom | None) -> Reproducer:
    """Compare how a file ended with how it should have. None stands for a pass."""
    if found is None:
        return Reproducer(path, expected is None, "it passed when run once here")
    if expected and expected.bug == found.bug:
        return Reproducer(path, True, f"it fails with {found.kind}")
    headline = found.message.partition("\n")[0]
    return Reproducer(path, False, f"it fails in another way, with {found.kind}: {headline}")


def confirm_tests(
    expected: Mapping[Path, Symptom | None],
    spec: WorldSpec,
    cwd: Path | None = None,
    secret_arguments: Mapping[str, str] | None = None,
) -> list[Reproducer]:
    """Run test files as a colleague would: in a new pytest, without this shell's variables.

    The default folder is an empty one. Secrets, which the files leave to the user, are set.
    """
    secrets = {name: value for name, value in spec.env.items() if is_secret(name, value)}
    secrets.update(secret_arguments or {})
    limit = len(expected) * (_LONGEST_RUN + spec.timeout)
    with tempfile.TemporaryDirectory(prefix="distrepro-") as scratch:
        report, artifacts = Path(scratch, "report.json"), Path(scratch, "artifacts")
        command = [sys.executable, *_ONE_PLAIN_RUN, *(str(path.absolute()) for path in expected)]
        command += [f"--dist-report={report}", f"--dist-artifacts={artifacts}"]
        command += [f"--override-ini=cache_dir={scratch}/cache", f"--basetemp={scratch}/t"]
        if spec.share_gpus:
            command.append("--dist-share-gpus")
        if spec.virtual:
            command += ["--dist-virtual-gpus", f"--dist-gpu-memory={spec.gpu_memory}"]
        variables = clean_environment(cwd or Path(scratch), secrets)
        try:
            output = _output_of(command, cwd or Path(scratch), limit, variables)
        except subprocess.TimeoutExpired:
            return [Reproducer(path, False, f"no result in {limit:g} s") for path in expected]
        tests = json.loads(report.read_bytes())["tests"] if report.exists() else []
        by_file = {Path(test["nodeid"].partition("::")[0]).name: test for test in tests}
        confirmed = []
        for path, symptom in expected.items():
            test = by_file.get(path.name, {})
            found = _reported(test, artifacts)
            if found or test.get("outcome") == "passed":
                reproducer = judged(path, symptom, found)
                if not reproducer.confirmed:
                    reproducer = reproducer._replace(remark=f"{reproducer.remark}{_CLEAN_RUN}")
                confirmed.append(reproducer)
            else:
                remark = f"its ranks did not run: {_final_output(output)}"
                confirmed.append(Reproducer(path, False, remark))
    return confirmed


def _output_of(command: list[str], cwd: Path, limit: float, variables: Mapping[str, str]) -> str:
    return subprocess.run(
        command,
        cwd=cwd,
        env=variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
        timeout=limit,
    ).stdout


def _reported(test: Mapping[str, Any], artifacts: Path) -> Symptom | None:
    """Read a test's symptom from the JSON report. A rank's exception is only in its artifact."""
    errors = [finding for finding in test.get("findings", ()) if finding["severity"] == "error"]
    if not errors:
        return None
    cause = errors[0]
    if cause["kind"] == Kind.RANK_ERROR and test["outcome"] == "failed":
        run = dict(read_runs([artifacts]))[test["nodeid"]]
        failure = run.ranks[cause["sites"][0]["rank"]].failure
        if failure and failure.verb == "fail":
            return Symptom(cause["kind"], cause["message"], failure.type_name)
    return Symptom(cause["kind"], cause["message"])


def _final_output(output: str) -> str:
    """Return the last two lines of pytest's errors, or else of its output."""
    lines = output.strip().splitlines()
    errors = []
    for line in lines:
        if line.startswith("E "):
            errors.append(line.removeprefix("E ").strip())
    return " ".join((errors or lines)[-2:])


def confirm_script(
    path: Path, expected: Symptom | None, spec: WorldSpec, launcher: Launcher
) -> Reproducer:
    """Run a script under the recorder, since an exit status would not tell failures apart."""
    job = Job(partial(_run_copy, path.name, path.read_bytes()))
    spec = replace(spec, init=False, end_at_injected_stall=True)
    outcome = launcher.run(spec, job, echo=lambda *_: None)
    found = Symptom.of(outcome) if outcome.errors else None
    if found and found.exception == "UnitImbalance":  # The script's own check raises this.
        found = Symptom(Kind.UNIT_IMBALANCE, found.message)
    script = judged(path, expected, found)
    if any(log.injected for log in outcome.run.ranks):
        return script._replace(remark=f"{script.remark}, with the fault injected from outside")
    return script


def _run_copy(name: str, source: bytes, rank: Rank) -> None:
    """Run a copy of the script, because another node may not see the file itself."""
    copy = rank.world.shared_dir / f"rank{rank.world.rank}" / name
    copy.parent.mkdir(parents=True)
    copy.write_bytes(source)
    Script(copy, ())(rank)

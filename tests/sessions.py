"""Runs pytest as a user would, in a process of its own, and reads back what it reported."""

import json
import os
import shutil
import subprocess
import sys
import time
import zlib
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

from folders import CASES

PYTEST = [sys.executable, "-m", "pytest"]


@dataclass
class Result:
    outcome: str  # passed, failed, error, skipped or xfailed
    text: str


@dataclass
class Session:
    folder: Path
    status: int
    output: str
    results: dict  # By test name, from the JUnit file.
    entries: dict  # By test name, from the JSON report.

    def __getitem__(self, name):
        assert name in self.results, self.output
        return self.results[name]


def wait_until(condition):
    give_up = time.monotonic() + 40
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.02)


def users_environment(**extra):
    """Without the variables by which this run's own pytest and xdist would leak in.

    A hash seed saves a cold start seconds, since one template starts in place of two. Each test has
    another seed, so that none relies on one order of sets. PYTHONHASHSEED="random" gives both.
    """
    kept = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    seed = zlib.crc32(os.environ.get("PYTEST_CURRENT_TEST", "").encode())
    return {**kept, "COLUMNS": "200", "PYTHONHASHSEED": str(seed), **extra}


def with_cases(folder, *names):
    """Copy files from `cases/` into the folder."""
    for name in names:
        shutil.copy(CASES / name, folder)
    return folder


def run_pytest(folder, *args, command=PYTEST, **variables):
    files = folder / "junit.xml", folder / "report.json"
    for file in files:
        file.unlink(missing_ok=True)
    done = subprocess.run(
        [*command, "--junitxml=junit.xml", "--dist-report=report.json", *args],
        cwd=folder,
        env=users_environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=500,
    )
    results, entries = {}, {}
    if all(file.exists() for file in files):
        results = {
            case.get("name"): _result(case) for case in ElementTree.parse(files[0]).iter("testcase")
        }
        tests = json.loads(files[1].read_text())["tests"]
        entries = {test["nodeid"].rpartition("::")[2]: test for test in tests}
    return Session(folder, done.returncode, done.stdout, results, entries)


def _result(case):
    for tag, outcome in {"failure": "failed", "error": "error", "skipped": "skipped"}.items():
        if (element := case.find(tag)) is not None:
            expected = element.get("type") == "pytest.xfail"
            return Result(
                "xfailed" if expected else outcome, element.text or element.get("message")
            )
    return Result("passed", "")

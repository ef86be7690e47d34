"""Runs a whole command, for the benchmarks that time one or measure its memory."""

import subprocess
import sys
import time
from contextlib import suppress

import psutil

DISTREPRO_RUN = [sys.executable, "-c", "from pytest_distrepro.cli import main; exit(main())", "run"]


def memory_of(process):
    """Return the bytes of a process and all below it, with shared pages counted once."""
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
    return total


def timed(command, **options):
    """Return the seconds and the output of a command, which must succeed."""
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return time.perf_counter() - began, done.stdout

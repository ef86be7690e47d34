"""Runs programs bare and under `distrepro watch`, and checks that recording changes nothing.

Each rank's output, which has its exceptions and its weights' bits, and its exit status must be the
same both times. The programs are in `harmless/`.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from itertools import product, zip_longest
from pathlib import Path

from pytest_distrepro import _virtual

JOB = Path(__file__).parent / "harmless" / "job.py"
DISTREPRO = [sys.executable, "-c", "from pytest_distrepro.cli import main; exit(main())"]
RANKS = 2
SEEDS_IN_A_WORLD = 100
# The exit status that each fixed program has when bare. Any other means that it is broken.
FIXED = {
    "ddp": 0,
    "fsdp2": 0,
    "caught_out_of_memory": 0,
    "threads_share_a_future": 0,
    "slow_call_in_c": 0,
    "forked_workers": 0,
    "uncaught_exception": 1,
    "own_excepthook": 1,
    "sys_exit": 3,
    "os_exit": 5,
    "terminated": -signal.SIGTERM,
    "preempted": 143,
    "interrupted": -signal.SIGINT,
}
VARIABLES = {
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",  # The job forks, which more threads would not survive.
    "OPENBLAS_NUM_THREADS": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONUNBUFFERED": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}
# The time and process id at the start of torch's own log lines.
LOG_STAMP = re.compile(r"[IWE]\d{3,4} \d\d:\d\d:\d\d\.\d+( \d+)?")
# At exit, some releases of Triton list objects of theirs, in the order of their addresses.
LEAKED_OBJECT = re.compile(r"(?m)^ - leaked (instance|type|function) .*\n")
# An allocator's log line says how much of the card is free, which other processes change too.
FREE_MEMORY = re.compile(r"free: \d+")


def random_programs(seeds):
    """Return the names under which the job runs these seeds, each name in a world of its own."""
    batches = [seeds[at : at + SEEDS_IN_A_WORLD] for at in range(0, len(seeds), SEEDS_IN_A_WORLD)]
    return [f"seeds-{batch[0]}-{batch[-1]}" for batch in batches]


def harm_done(programs, folder, *, virtual):
    """Run the programs both ways, and return a text for each thing that recording changed."""
    bare, recorded = folder / "bare", folder / "recorded"
    with ThreadPoolExecutor(1) as pool:
        bare_run = pool.submit(_run_bare, ["control", *programs], bare, virtual)
        report = _run_recorded(["control", *programs], recorded, virtual)
        bare_run.result()

    assert report["watched"], "the watcher recorded nothing"
    assert _differences("control", bare, recorded), "the two sides are not bare and recorded"
    if "uncaught_exception" in programs:
        assert "the batch is empty" in json.dumps(report), "the watcher missed an exception"
    for program, rank in product(programs, range(RANKS)):
        status = _lines(bare / f"{program}.{rank}.status")
        errors = (bare / f"{program}.{rank}.stderr").read_text()
        assert status == [str(FIXED.get(program, 0))], f"bare, {program} gave {status}\n{errors}"
    return [text for program in programs for text in _differences(program, bare, recorded)]


def _job(programs, folder, virtual):
    folder.mkdir()
    return [sys.executable, JOB, "cuda" if virtual else "cpu", folder, *programs]


def _run_bare(programs, folder, virtual):
    variables = os.environ | VARIABLES
    if virtual:
        variables |= _virtual.variables(RANKS, variables, print)
    subprocess.run(_job(programs, folder, virtual), env=variables, check=True)


def _run_recorded(programs, folder, virtual):
    # With so short a timeout, the watcher keeps asking the ranks what they are doing.
    options = ["--json", "--timeout=0.5"]
    if virtual:
        options.append(f"--virtual-gpus={RANKS}")
    command = [*DISTREPRO, "watch", *options, "--", *_job(programs, folder, virtual)]
    done = subprocess.run(command, env=os.environ | VARIABLES, capture_output=True, text=True)
    assert done.stdout, f"the watcher gave no report\n{done.stderr}"
    return json.loads(done.stdout)


def _differences(program, bare, recorded):
    """Return the first line that differs in each file of the program."""
    texts = []
    for rank, part in product(range(RANKS), ["status", "stdout", "stderr"]):
        name = f"{program}.{rank}.{part}"
        for expected, got in zip_longest(_lines(bare / name), _lines(recorded / name)):
            if expected != got:
                texts.append(f"{name}\n  bare:     {expected}\n  recorded: {got}")
                break
    return texts


def _lines(file):
    text = LOG_STAMP.sub("", file.read_text())
    text = LEAKED_OBJECT.sub("", text)
    return FREE_MEMORY.sub("", text).splitlines()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="how many random programs")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--fixed", nargs="*", choices=FIXED, default=FIXED, metavar="PROGRAM")
    parser.add_argument("--only", choices=["gloo", "virtual"])
    parser.add_argument("--keep", type=Path, help="a folder in which to leave both sides' output")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    programs = [*options.fixed, *random_programs(seeds)]

    is_harmless = True
    with tempfile.TemporaryDirectory() as scratch:
        for backend in [options.only] if options.only else ["gloo", "virtual"]:
            folder = Path(tempfile.mkdtemp(prefix=f"{backend}-", dir=options.keep or scratch))
            harm = harm_done(programs, folder.absolute(), virtual=backend == "virtual")
            counts = f"{len(options.fixed)} fixed and {len(seeds)} random programs"
            print(*harm, f"{backend}: {counts}, {len(harm)} differences", sep="\n", flush=True)
            is_harmless = is_harmless and not harm
    sys.exit(not is_harmless)


if __name__ == "__main__":
    main()

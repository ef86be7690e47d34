"""Scores `explain` on what torch itself leaves behind: python sweeps/dead_jobs.py FOLDER CASE.py...

Each case runs under plain torchrun on virtual GPUs until it dies, unless FOLDER has its log from
before. Then the log, the dumps and both together are explained. A case sets RANKS and CULPRITS.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from pytest_distrepro import _virtual
from pytest_distrepro._model.errors import InputError
from pytest_distrepro._postmortem.diagnosis import explain
from pytest_distrepro._postmortem.reading import read_runs

PATIENCE = 100  # Seconds. No watchdog ends a job that hangs while NCCL connects.


def setting(case, name):
    return json.loads(re.search(f"^{name} = (.*)", case.read_text(), re.MULTILINE)[1])


def run(case, folder):
    (folder / "dumps").mkdir(parents=True, exist_ok=True)
    ranks = setting(case, "RANKS")
    variables = {
        **os.environ,
        **_virtual.variables(ranks, os.environ, print),
        "TORCH_FR_BUFFER_SIZE": "2000",
        "TORCH_FR_DUMP_TEMP_FILE": str(folder / "dumps" / "rank_"),
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "1",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "2000",
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = folder / f".{case.name}"  # Hidden, so that it is not taken for a log.
    script.write_text(case.read_text().replace('"cpu"', '"cuda"'))
    with (folder / "running.log").open("wb") as log:
        command = [*torchrun, Path(__file__).with_name("dead_job.py"), script]
        job = subprocess.Popen(command, env=variables, stdout=log, stderr=subprocess.STDOUT)
        try:
            job.wait(PATIENCE)
        except subprocess.TimeoutExpired:
            job.terminate()
            job.wait()
    (folder / "running.log").rename(folder / "job.log")


def reading(path, culprits):
    try:
        verdicts = [verdict for _, run in read_runs([path]) for verdict in explain(run)]
    except InputError:
        return "nothing", "-"
    if not verdicts:
        return "nothing", "no fault"
    named = list(verdicts[0].culprits)
    text = f"{verdicts[0].kind}{'' if verdicts[0].proven else '?'} {named}"
    if not named:
        return "nobody", text
    return ("right" if named == culprits else "WRONG"), text


if __name__ == "__main__":
    marks = []
    for case in map(Path, sys.argv[2:]):
        folder = Path(sys.argv[1], case.stem).resolve()
        if not (folder / "job.log").exists():
            run(case, folder)
        culprits = setting(case, "CULPRITS")
        readings = [reading(folder / part, culprits) for part in ("job.log", "dumps", "")]
        marks += [mark for mark, _ in readings]
        columns = "".join(f"{mark:8}{text:30}" for mark, text in readings)
        print(f"{case.stem:30}{culprits!s:8}{columns}", flush=True)
    sys.exit("WRONG" in marks)

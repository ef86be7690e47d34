"""Runs a healthy and a hung job of each framework: python sweeps/frameworks.py [WORD...]

Each runs on gloo and on virtual GPUs, under `distrepro run` and under its own launcher with
`distrepro watch`. On virtual GPUs, the healthy job is also explored and compared with one rank.
Words choose among them, as in `lightning watch` or `parity`. It needs
`pip install datasets deepspeed lightning trl`.
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

JOB = Path(__file__).with_name("framework_job.py")
FRAMEWORKS = (
    *("trainer", "trl", "trl_zero3", "accelerate", "lightning", "deepspeed", "deepspeed_zero3"),
)
TRIALS = ("explore", "parity")
DISTREPRO = [sys.executable, "-c", "from pytest_distrepro.cli import main; exit(main())"]


def launcher(framework, port):
    python = sys.executable
    if framework == "lightning":
        return [python]
    if framework.startswith("deepspeed"):
        meeting = ["--master_addr=127.0.0.1", f"--master_port={port}"]
        return [python, "-m", "deepspeed.launcher.runner", "--num_gpus=2", *meeting]
    if framework == "accelerate":
        options = ["--multi_gpu", "--num_processes=2", f"--main_process_port={port}"]
        return [python, "-m", "accelerate.commands.launch", *options]
    meeting = ["--standalone", "--local-addr=127.0.0.1"]
    return [python, "-m", "torch.distributed.run", *meeting, "--nproc-per-node=2"]


def run(framework, way, place, state):
    virtual = place == "virtual"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "MASTER_PORT": str(port)}
    if not virtual:
        variables["DS_ACCELERATOR"] = "cpu"
    options = ["--virtual-gpus"] * virtual
    if way in TRIALS:
        way, options = "run", [*options, f"--{way}"]
    if way == "watch":
        options = ["--virtual-gpus=2"] * virtual
        options += ["--stop", "--", *launcher(framework, port)]
        variables |= {} if virtual else {"ACCELERATE_USE_CPU": "true"}
    with tempfile.TemporaryDirectory() as folder:
        command = ["timeout", "400", *DISTREPRO, way, "--json", *options, JOB, framework, state]
        return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def problem(done, state):
    if not done.stdout:
        return f"status {done.returncode}: {done.stderr[-1500:]}"
    result = json.loads(done.stdout)
    for trials in filter(None, [result.get("parity"), *result.get("explorations", [])]):
        print(trials["summary"])
    errors = [each for each in result["findings"] if each["severity"] == "error"]
    story = "\n".join(each["message"] for each in result["findings"]) or done.stderr[-1500:]
    if state == "healthy":
        warned = [each for each in result["findings"] if each["kind"] != "nccl_hazard"]
        return story if done.returncode or warned or not result.get("watched", True) else None
    sites = [site for finding in errors[:1] for site in finding["sites"] if site["rank"] == 0]
    named = any(frame["code"].endswith("# <- here") for site in sites for frame in site["stack"])
    return None if named and errors[0]["proven"] and done.returncode == 1 else story


if __name__ == "__main__":
    problems = []
    for case in (
        *product(FRAMEWORKS, ("run", "watch"), ("gloo", "virtual"), ("healthy", "hang")),
        *product(FRAMEWORKS, TRIALS, ["virtual"], ["healthy"]),
    ):
        if {"trl_zero3", "gloo"} <= set(case):  # On a CPU, accelerate runs DDP in ZeRO's place.
            continue
        if set(sys.argv[1:]) <= set(case):
            problems.append(problem(run(*case), case[-1]))
            print(*case, "right" if problems[-1] is None else f"WRONG\n{problems[-1]}", flush=True)
    sys.exit(any(each is not None for each in problems))

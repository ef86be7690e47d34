"""Two nodes on loopback, each with its own checkout and temporary folder."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest
from folders import ROOT
from sessions import users_environment, with_cases

PATIENCE = 500
REPROS = ROOT / "repros"
# `make repros` runs them all on one node. These are the ones whose ranks do most across two.
SAMPLE = {
    *("test_collective_mismatch.py", "test_init_timeout.py", "test_nccl_order.py"),
    *("test_p2p_after_abort.py", "test_unused_parameter.py", "test_wrong_gradients.py"),
}


@dataclass
class Node:
    folder: Path
    process: subprocess.Popen

    @property
    def output(self):
        return (self.folder / "output.txt").read_text()


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def under_torchrun(python, node, port):
    torchrun = [python, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    meeting = [f"--node-rank={node}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    return [*torchrun, *meeting, "-m", "pytest"], {}


def with_sruns_variables(python, node, port):
    variables = {"PROCID": node, "STEP_NUM_TASKS": 2, "STEP_NODELIST": "127.0.0.[1-2]"}
    named = {f"SLURM_{name}": str(value) for name, value in variables.items()}
    return [python, "-m", "pytest"], {**named, "MASTER_PORT": str(port)}


def checkouts(folder, case):
    for node in range(2):
        (folder / f"node{node}" / "tmp").mkdir(parents=True)
        with_cases(folder / f"node{node}", case)


def processes_in(folder):
    """Every process of a job works in its node's folder."""
    found = psutil.process_iter(["cwd"])
    return [each for each in found if Path(each.info["cwd"] or "/").is_relative_to(folder)]


def wait_until(condition):
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up
        time.sleep(0.1)


@contextmanager
def job(folder, launcher, python, *args, **shared):
    """On the way out, waits until no process is left."""
    port, nodes = free_port(), []
    try:
        for node in range(2):
            home = folder / f"node{node}"
            command, variables = launcher(python, node, port)
            with (home / "output.txt").open("w") as output:
                process = subprocess.Popen(
                    [*command, "--dist-multinode", "--dist-report=report.json", *args],
                    cwd=home,
                    env=users_environment(
                        TMPDIR=str(home / "tmp"), WHICH_NODE=str(node), **variables, **shared
                    ),
                    stdout=output,
                    stderr=output,
                )
            nodes.append(Node(home, process))
        yield nodes
        for node in nodes:
            node.process.wait(PATIENCE)
        wait_until(lambda: not processes_in(folder))
    finally:
        for process in processes_in(folder):
            with suppress(psutil.Error):
                process.kill()


def entries(node, within=""):
    tests = json.loads((node.folder / "report.json").read_text())["tests"]
    chosen = (test for test in tests if test["nodeid"].startswith(within))
    return {test["nodeid"].removeprefix(within): test for test in chosen}


@pytest.fixture(scope="module")
def finished(tmp_path_factory, warm_python):
    folder = tmp_path_factory.mktemp("job")
    checkouts(folder, "across_nodes.py")
    for home in folder.iterdir():
        shutil.copytree(REPROS, home / "repros", ignore=shutil.ignore_patterns("__pycache__"))
    repros = [f"repros/{name}" for name in sorted(SAMPLE)]
    arguments = "--dist-ranks=8", "--dist-backend=gloo", "across_nodes.py", *repros
    with job(folder, under_torchrun, warm_python, *arguments) as nodes:
        pass
    return nodes


def test_the_repros_pass_with_8_ranks(finished):
    tests = entries(finished[0], "repros/")
    files = {nodeid.partition("::")[0] for nodeid in tests}
    assert files == SAMPLE
    outcomes = {test["outcome"] for test in tests.values()}
    assert outcomes - {"skipped"} == {"passed", "xfailed"}, finished[0].output
    hosts = [[rank["host"] for rank in test.get("environments", ())] for test in tests.values()]
    assert [f"{socket.gethostname()} (node {rank // 4})" for rank in range(8)] in hosts


def test_outcomes_are_those_of_one_node(finished):
    tests = entries(finished[0], "across_nodes.py::")
    assert {name: test["outcome"] for name, test in tests.items()} == {
        "test_ranks_are_dealt_out_in_blocks": "passed",
        "test_sum": "passed",
        "test_deadlock": "failed",
        "test_error_on_the_other_node": "failed",
        "test_own_init": "passed",
        "test_search": "failed",
    }, finished[0].output
    assert "size=3" in finished[0].output
    assert "[rank 1] hello from 1" in finished[0].output


def test_a_deadlock_across_nodes_is_proven_and_names_the_host(finished):
    (finding,) = entries(finished[0])["across_nodes.py::test_deadlock"]["findings"]
    assert (finding["kind"], finding["culprits"], finding["proven"]) == ("missing_rank", [3], True)
    assert f"{socket.gethostname()} (node 1)" in finding["message"]
    files = {site["stack"][-1]["file"] for site in finding["sites"]}
    assert files == {str(finished[0].folder / "across_nodes.py")}


def test_only_node_0_reports_and_both_fail(finished):
    assert [node.process.returncode for node in finished] == [1, 1]
    assert "node 1: the run ended with status 1" in finished[1].output
    assert "test session starts" not in finished[1].output
    assert not (finished[1].folder / "report.json").exists()


@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_agent_ends_the_run_and_leaves_no_process(tmp_path, killed, warm_python):
    checkouts(tmp_path, "losing_a_node.py")
    own_children = {"PYTHON_EXEC": sys.executable}  # Only those can notice their agent's death.
    with job(tmp_path, under_torchrun, warm_python, "losing_a_node.py", **own_children) as nodes:
        wait_until(lambda: all((node.folder / "tmp/running").exists() for node in nodes))
        nodes[killed].process.kill()
    survivor = nodes[1 - killed]
    assert survivor.process.returncode == 1
    assert f"lost node {killed}" in survivor.output
    assert {name: t["outcome"] for name, t in entries(nodes[0]).items()} == {
        "losing_a_node.py::test_interrupted": "failed"
    }


def test_nodes_with_different_code_run_nothing(tmp_path, warm_python):
    checkouts(tmp_path, "losing_a_node.py")
    for node in range(2):
        (tmp_path / f"node{node}/imported_late.py").write_text(f"STEPS = {node}\n")
    with job(tmp_path, with_sruns_variables, warm_python, "losing_a_node.py") as nodes:
        pass
    for node in nodes:
        assert node.process.returncode == 1
        assert "has another version of imported_late.py" in node.output
        assert not (node.folder / "tmp/running").exists()

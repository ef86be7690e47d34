"""`distrepro watch` in front of real launchers, and of ranks that start warm."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import pytest
from folders import CASES
from sessions import users_environment, wait_until, with_cases

from pytest_distrepro import cli

DISTREPRO = [sys.executable, "-c", "from pytest_distrepro.cli import main; exit(main())"]
HANGS_AT = (CASES / "watched.py").read_text().splitlines().index(
    "        dist.recv(weights, 0)"
) + 1
RESULTS = [f"rank {rank} has {[26.05502700805664] * 4}" for rank in (0, 1)]


class Watch:
    """Its output goes to files, which the job may go on writing once the watcher is dead."""

    def __init__(self, folder, name, options, command, variables, within=()):
        self.folder = folder
        self._out, self._err = folder / f"{name}.out", folder / f"{name}.err"
        with self._out.open("a") as out, self._err.open("a") as err:
            self.process = psutil.Popen(
                [*within, *DISTREPRO, "watch", *options, "--", *command],
                cwd=folder,
                env=users_environment(
                    TMPDIR=str(folder), **{"GLOO_SOCKET_IFNAME": "lo", **variables}
                ),
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
                start_new_session=True,
            )

    out = property(lambda self: self._out.read_text())
    err = property(lambda self: self._err.read_text())
    findings = property(lambda self: json.loads(self.out)["findings"])

    @property
    def results(self):
        return sorted(line for line in (self.out + self.err).splitlines() if " has [" in line)

    def status(self):
        return self.process.wait(90)

    def reach(self, gate, ranks=(0, 1)):
        wait_until(lambda: all((self.folder / f"{gate}.{rank}").exists() for rank in ranks))

    def open(self, *gates):
        for gate in gates:
            (self.folder / gate).touch()


@pytest.fixture
def watch(tmp_path):
    with_cases(tmp_path, "watched.py", "watched_suite.py", "watched_node.py", "watched_trials.py")
    started = []

    def start(options, command, within=(), **variables):
        started.append(Watch(tmp_path, len(started), options.split(), command, variables, within))
        return started[-1]

    yield start
    for each in started:
        with suppress(psutil.Error):
            for process in each.process.children(recursive=True):
                process.kill()
        with suppress(ProcessLookupError):
            os.killpg(each.process.pid, signal.SIGKILL)


@pytest.fixture
def ranks(warm_python):
    """A launcher that starts its ranks and ignores how they end."""

    def command(*steps, only=(0, 1)):
        starts = (shlex.join([warm_python, "watched.py", str(rank), *steps]) for rank in only)
        return ["sh", "-c", f"{' & '.join(starts)} & wait"]

    return command


def explain(folder, capsys):
    status = cli.main(["explain", str(folder)])
    return status, capsys.readouterr().out


def assert_names_the_hang(findings):
    (finding,) = findings
    assert (finding["kind"], finding["proven"]) == ("p2p_deadlock", True)
    lines = {site["rank"]: site["stack"][-1]["line"] for site in finding["sites"]}
    assert lines == {0: HANGS_AT + 1, 1: HANGS_AT}


LAUNCHERS = {
    "torchrun": "-m torch.distributed.run --standalone --local-addr=127.0.0.1"
    " --rdzv-conf=is_host=1 --nproc-per-node=2 watched.py torchrun healthy hung",
    "mp.spawn": "watched.py spawn healthy hung",
    "MultiProcessTestCase": "-m pytest -s -p no:cacheprovider watched_suite.py",
}


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_launcher_is_left_alone_until_it_hangs(watch, launcher):
    command = [sys.executable, *LAUNCHERS[launcher].split()]
    job = watch("--stop --json", command, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")
    assert job.status() == 1, job.err
    assert_names_the_hang(job.findings)
    assert f"watched.py:{HANGS_AT}  dist.recv(weights, 0)" in job.err
    assert all(result in job.err for result in RESULTS)
    assert not [p for p in psutil.process_iter(["cwd"]) if p.info["cwd"] == str(job.folder)]


def test_a_healthy_job_gets_no_word_and_leaves_private_records(watch, ranks, capsys):
    job = watch("--dir records", ranks("healthy", "gated"))
    job.reach("gate")
    wait_until(lambda: "world 2" in explain(job.folder / "records", capsys)[1])
    status, text = explain(job.folder / "records", capsys)
    assert (status, text.count("No fault found")) == (0, 2)
    assert "has not run to its end" in text
    for path in (*job.folder.glob("distrepro-spool-*/**/*"), *job.folder.glob("records/**/*")):
        with suppress(FileNotFoundError):
            assert path.suffix == ".so" or not path.stat().st_mode & 0o077, path

    job.open("gate", "end")
    assert (job.status(), job.err, job.results) == (0, "", sorted(RESULTS * 2))
    status, text = explain(job.folder / "records", capsys)
    assert (status, "No fault found in 80 calls of 2 ranks" in text) == (0, True)
    assert not list(job.folder.glob("distrepro-spool-*"))


def test_without_stop_a_hung_job_stays_until_it_is_signalled(watch, ranks, capsys):
    job = watch("--dir records", ranks("hung"))
    wait_until(lambda: "kept the evidence" in job.err)
    status, text = explain(job.folder / "records", capsys)
    assert (status, f"watched.py:{HANGS_AT}" in text, job.process.poll()) == (1, True, None)
    job.process.terminate()
    assert job.status() == 128 + signal.SIGTERM


def test_a_stall_is_reported_and_withdrawn(watch, ranks):
    job = watch("--stop --json --timeout 3", ranks("slow"))
    wait_until(lambda: "rank 1 is stuck outside communication" in job.err)
    job.open("gate")
    assert (job.status(), job.results) == (0, RESULTS)
    assert "moving again" in job.err
    assert {(each["severity"], each["proven"]) for each in job.findings} == {("warning", False)}
    assert all(each["withdrawn"] for each in job.findings)


def test_a_job_that_is_ended_while_it_stands_still_shows_where(watch, ranks, capsys):
    job = watch("--dir records", ranks("slow"))
    job.reach("gate", [1])
    wait_until(lambda: "time.sleep(0.02)" in explain(job.folder / "records", capsys)[1])
    time.sleep(3)  # The least that is worth a word. Load can only make it longer.
    job.process.terminate()
    job.status()
    assert "without progress" in job.err
    assert "Last seen of rank 1: watched.py" in job.err


@pytest.mark.parametrize(("step", "kind"), [("raising", "rank_error"), ("killed", "rank_crash")])
def test_a_failed_rank_is_a_fault_even_if_the_launcher_hides_it(watch, warm_python, step, kind):
    def attempt(step):
        return " & ".join(f"{warm_python} watched.py {rank} {step}" for rank in (0, 1)) + "; wait"

    job = watch("--json --stop", ["sh", "-c", f"{attempt(step)}; rm store*; {attempt('healthy')}"])
    assert (job.status(), job.results) == (1, RESULTS)
    assert [(f["kind"], f["culprits"], f["world"]) for f in job.findings] == [(kind, [1], 1)]


@pytest.mark.parametrize(("step", "expected"), [("healthy", []), ("killed", [("rank_crash", [1])])])
def test_a_world_that_comes_and_goes_between_two_looks_is_one_world(watch, ranks, step, expected):
    held = "touch start.0; until [ -e start ]; do sleep 0.02; done"
    job = watch("--json", ["sh", "-c", f"{held}; {ranks(step)[-1]}; touch end.0"])
    job.reach("start", [0])
    job.process.suspend()
    job.open("start")
    job.reach("end", [0])
    job.process.resume()
    assert job.status() == len(expected), job.err
    assert [(f["kind"], f["culprits"]) for f in job.findings] == expected


def test_a_cancelled_job_is_no_fault(watch, ranks):
    job = watch("--json", ranks("cancelled"))
    job.reach("gate", [0])
    wait_until(lambda: len(list(job.folder.glob("distrepro-spool-*/[0-9]*"))) == 1)
    job.open("gate")
    assert (job.status(), job.findings) == (0, [])


def test_two_nodes_get_one_verdict(watch, ranks):
    nodes = [watch("--dir records --stop --json", ranks("hung", only=[rank])) for rank in (0, 1)]
    assert [node.status() for node in nodes] == [1, 1]
    assert_names_the_hang(nodes[0].findings)
    assert nodes[0].findings == nodes[1].findings
    assert sum(node.err.count("p2p_deadlock") for node in nodes) == 1


def test_a_silent_node_is_named_even_if_it_was_the_coordinator(watch, ranks):
    judge = watch("--dir records", ranks("hung_later", only=[0]))
    wait_until(lambda: list(judge.folder.glob("records/*/judge-1")))
    other = watch("--dir records --stop --json --timeout 6", ranks("hung_later", only=[1]))
    judge.reach("gate")
    wait_until(
        lambda: b"all_reduce" in (judge.folder / "records/job-1/node-0/reports.0").read_bytes()
    )
    judge.process.suspend()
    judge.open("gate")
    wait_until(lambda: "rank 0 is silent" in other.err)
    assert "deadlock" not in other.err

    judge.process.resume()
    assert other.status() == 1
    assert_names_the_hang(other.findings[-1:])


@pytest.fixture
def two_networks():
    """Yield the commands that enter each of two network namespaces, which a cable joins."""
    if subprocess.run("unshare -rn ip link add a0 type veth peer name a1", shell=True).returncode:
        pytest.skip("needs user namespaces, and ip")
    with ExitStack() as holders:

        def new_namespace(*unshare):
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = subprocess.Popen([*unshare, "sh", "-c", "echo; exec cat"], **pipes)
            holders.enter_context(holder).stdout.readline()
            return holder.pid, ["nsenter", "--preserve-credentials", "-U", "-n", f"-t{holder.pid}"]

        _, first = new_namespace("unshare", "-rn")
        pid, second = new_namespace(*first, "unshare", "-n")
        cable = f"ip link add cable type veth peer name cable netns {pid}"
        subprocess.run([*first, *cable.split()], check=True)
        for number, enter in enumerate((first, second), 1):
            up = f"ip addr add 192.0.2.{number}/24 dev cable; ip l set cable up; ip l set lo up"
            subprocess.run([*enter, "sh", "-ec", up], check=True)
        yield first, second


def test_a_ddp_job_gets_its_verdict_after_its_coordinator_is_killed(watch, two_networks, capsys):
    def node(network, options, *ranks):
        command = [sys.executable, "watched_node.py", *ranks]
        return watch(f"--dir records {options}", command, network, GLOO_SOCKET_IFNAME="cable")

    first = node(two_networks[0], "--timeout 2", "0")  # A stall makes it save its state.
    wait_until(lambda: list(first.folder.glob("records/*/judge-1")))
    second = node(two_networks[1], "--stop --json", "1", "2")
    state = first.folder / "records/job-1/state"
    first.reach("saved", [0, 1, 2])
    wait_until(lambda: state.exists() and b"Snapshot" in state.read_bytes())
    first.open("saved")
    first.reach("killed", [0, 1, 2])
    first.process.kill()
    first.open("killed")

    assert second.status() == 1, second.err
    finding = second.findings[-1]
    assert (finding["kind"], finding["proven"]) == ("p2p_deadlock", True)
    assert "dist.recv(torch.ones(1), 3 - rank)" in second.err
    status, text = explain(first.folder / "records", capsys)
    assert (status, "p2p_deadlock" in text, "dead or cut off" in text) == (1, True, True)


def test_worlds_on_one_store_are_judged_apart_and_only_until_they_are_over(watch, capsys):
    job = watch("--dir records --stop", [sys.executable, "watched_trials.py"])
    assert (job.status(), job.err) == (0, "")
    assert explain(job.folder / "records", capsys)[1].count("in 2 calls of 2 ranks") == 2


def test_the_job_outlives_its_spool(watch, ranks):
    job = watch("--json", ranks("gated"))
    job.reach("gate")
    (spool,) = job.folder.glob("distrepro-spool-*")
    shutil.rmtree(spool, ignore_errors=True)
    wait_until(lambda: "The job goes on, unwatched" in job.err)
    job.open("gate", "end")
    assert (job.status(), job.results, job.err.count("distrepro:")) == (0, RESULTS, 1)
    assert not json.loads(job.out)["watched"]


def test_the_job_outlives_its_watcher(watch, ranks):
    job = watch("", ranks("gated"))
    job.reach("gate")
    (shell,) = (child for child in job.process.children() if child.name() == "sh")
    job.process.kill()
    job.open("gate")
    wait_until(lambda: not list(job.folder.glob("distrepro-spool-*")))
    job.open("end")
    wait_until(lambda: not shell.is_running() or shell.status() == psutil.STATUS_ZOMBIE)
    assert job.results == RESULTS
    assert job.err == "distrepro: warning: the watcher has died. The job goes on, unwatched.\n"


def test_the_job_outlives_the_watchers_disk(watch, ranks):
    job = watch("--dir records --json", ranks("gated"))
    job.reach("gate")
    job.process.rlimit(psutil.RLIMIT_FSIZE, (1000, 1000))
    job.open("gate")
    wait_until(lambda: "cannot keep the records" in job.err)
    job.open("end")
    assert (job.status(), job.results, job.err.count("distrepro:")) == (0, RESULTS, 1)
    unwatched = {"virtual": False, "weightless": False, "watched": False, "findings": []}
    assert json.loads(job.out) == {"version": 1, **unwatched}


def test_the_job_outlives_a_ranks_disk(watch, ranks):
    job = watch("", ["sh", "-c", f"{shlex.join(ranks('without_room'))} 2>&1 | cat"])
    assert (job.status(), job.results, job.err) == (0, RESULTS, "")
    assert job.out.count("distrepro:") == job.out.count("a rank cannot write its records") == 1


def test_the_job_outlives_its_recorder(watch, ranks):
    job = watch("", ranks("with_a_broken_recorder"))
    assert (job.status(), job.results) == (0, RESULTS)
    assert job.err.count("distrepro:") == job.err.count("the recorder failed (TypeError(") == 1


@pytest.mark.parametrize(
    ("removed", "warning"),
    [
        ("torch._C._current_graph_task_id", "cannot load the recorder"),
        ("c10d._check_p2p_op_list", "the recorder could not start"),
    ],
)
def test_a_torch_that_lacks_a_private_name_runs_unwatched(watch, removed, warning):
    """The second name is missed only when half of the hooks are in place."""
    program = f"""
import torch, torch.distributed as dist, torch.distributed.distributed_c10d as c10d
del {removed}
for _ in range(2):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()
"""
    job = watch("--json", [sys.executable, "-c", program])
    assert job.status() == 0, job.err
    (line,) = job.err.splitlines()
    assert warning in line
    assert removed.rpartition(".")[2] in line
    assert line.endswith("The job goes on, unwatched.")
    assert not json.loads(job.out)["watched"]


def test_a_caught_failure_to_join_is_no_finding_and_a_crash_shows_no_hook(watch):
    program = """
import torch, torch.distributed as dist
try:
    dist.init_process_group("unknown", store=dist.HashStore(), rank=0, world_size=1)
except Exception:
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    dist.all_reduce(torch.ones(1, dtype=torch.uint16))
"""
    job = watch("--json", [sys.executable, "-c", program])
    assert (job.status(), [each["kind"] for each in job.findings]) == (1, ["rank_error"])
    own_traceback = [line for line in job.err.splitlines() if line.startswith("[rank0]:")]
    assert any("in _new_process_group_helper" in line for line in own_traceback)
    assert any("in all_reduce" in line for line in own_traceback)
    assert not [line for line in own_traceback if "pytest_distrepro/" in line]


def test_a_hang_is_proven_after_early_calls_are_forgotten(watch, ranks, capsys):
    job = watch("--dir records --stop --json", ranks("long"))
    assert job.status() == 1
    (finding,) = job.findings
    actions = {site["rank"]: site["action"] for site in finding["sites"]}
    assert (finding["kind"], actions[0]) == ("p2p_deadlock", "barrier")
    assert actions[1].startswith("recv float32[2] from rank 0")
    assert "were forgotten" in explain(job.folder / "records", capsys)[1]


def test_a_tag_for_each_message_is_checked_and_not_cached(watch, ranks):
    job = watch("--json", ranks("tagged"))
    assert (job.status(), [each["kind"] for each in job.findings]) == (1, ["p2p_mismatch"])
    assert "tag 2000" in job.err


@pytest.mark.slow
def test_a_job_that_nobody_watches_is_read_and_left_running(tmp_path, capsys):
    with_cases(tmp_path, "watched.py")
    command = [sys.executable, *LAUNCHERS["torchrun"].replace("healthy hung", "slow").split()]
    variables = users_environment(GLOO_SOCKET_IFNAME="lo")
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE) as job:

        def finding():
            assert cli.main(["explain", "--json", f"--pid={job.pid}"]) == 1
            return json.loads(capsys.readouterr().out)["findings"][0]

        try:
            wait_until((tmp_path / "gate.1").exists)
            wait_until(lambda: "holds up rank 0" in finding()["message"])
            found = finding()
        finally:
            (tmp_path / "gate").touch()
        assert job.wait(90) == 0
    assert (found["kind"], found["culprits"], found["proven"]) == ("stall", [1], False)
    functions = {site["rank"]: site["stack"][-1]["function"] for site in found["sites"]}
    assert functions == {0: "train", 1: "gate"}
    assert "dist.all_reduce(weights)" in found["message"]


def test_a_job_that_moves_is_not_called_stalled(tmp_path, capsys):
    with_cases(tmp_path, "watched.py")
    command = [sys.executable, *LAUNCHERS["torchrun"].replace("healthy hung", "busy").split()]
    variables = users_environment(GLOO_SOCKET_IFNAME="lo")
    with subprocess.Popen(command, cwd=tmp_path, env=variables, stdout=subprocess.PIPE) as job:
        try:
            wait_until((tmp_path / "busy").exists)
            wait_until(lambda: cli.main(["explain", f"--pid={job.pid}"]) == 2)
        finally:
            job.terminate()
    assert "is moving" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("pid", "complaint"), [(2**30, "there is no process"), (None, "no rank runs at or below")]
)
def test_a_process_without_ranks_is_named(pid, complaint, capsys):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as idle:
        assert cli.main(["explain", f"--pid={pid or idle.pid}"]) == 2
    assert complaint in capsys.readouterr().err


COUNTS_SIGNALS = """
import os, signal, sys, time
got = []
for number in (signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
    signal.signal(number, lambda number, _: got.append(number) or print(number, flush=True))
print("ready", flush=True)
while signal.SIGUSR2 not in got:
    time.sleep(0.01)
sys.exit(7)
"""


def test_each_signal_arrives_once_and_the_status_is_the_commands(watch):
    job = watch("", [sys.executable, "-c", COUNTS_SIGNALS])
    wait_until(lambda: job.out)
    job.process.send_signal(signal.SIGUSR1)
    wait_until(lambda: len(job.out.split()) == 2)
    os.killpg(job.process.pid, signal.SIGINT)
    wait_until(lambda: len(job.out.split()) == 3)
    job.process.send_signal(signal.SIGUSR2)
    assert job.status() == 7
    numbers = signal.SIGUSR1, signal.SIGINT, signal.SIGUSR2
    assert job.out.split() == ["ready", *map(str, numbers)]


def test_other_python_processes_load_nothing_but_their_own_sitecustomize(watch, tmp_path):
    (own := tmp_path / "own").mkdir()
    (own / "sitecustomize.py").write_text("print('own')")
    code = "import sys, sitecustomize as s; print(s.__file__, sorted(sys.modules), sys.path)"
    command = [sys.executable, "-c", code]
    job = watch("", command, PYTHONPATH=str(own))
    alone = subprocess.check_output(command, env=users_environment(PYTHONPATH=str(own)), text=True)
    assert (job.status(), job.out) == (0, f"own\n{alone}")  # The first is the watcher's.
    assert "nothing was checked" in job.err


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "give the job's command"),
        (["--timeout=0", "--", "true"], "--timeout must be more than 0"),
        (["--dir", f"{__file__}/below", "--", "true"], f"{Path(__file__).name} is a file"),
        (["--virtual-gpus=0", "--", "true"], "from 1 to 127"),
        (["--", "no-such-launcher"], "cannot run no-such-launcher: No such file"),
    ],
)
def test_bad_input_is_named(arguments, complaint):
    done = subprocess.run([*DISTREPRO, "watch", *arguments], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (2, "")
    assert complaint in done.stderr

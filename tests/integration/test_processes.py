"""Ranks are like torchrun's, listen on loopback alone, and never outlive pytest."""

import os
import random
import signal
import subprocess

import numpy
import psutil
import pytest
import torch
import torch.distributed as dist
from sessions import PYTEST, run_pytest, users_environment


def test_torchruns_variables_and_own_init(dist_run, monkeypatch):
    def init():
        assert not dist.is_initialized()
        dist.init_process_group("gloo")
        dist.all_reduce(torch.ones(1))
        names = "RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "AMBIENT", "NCCL_PROTO"
        return [os.environ[name] for name in names]

    monkeypatch.setenv("AMBIENT", "set")
    assert dist_run(init, init=False, env={"NCCL_PROTO": "LL"}).values == [
        ["0", "0", "2", "2", "set", "LL"],
        ["1", "1", "2", "2", "set", "LL"],
    ]


def test_nothing_listens_beyond_loopback(dist_run):
    def addresses():
        dist.barrier(dist.new_group())
        return {
            each.laddr.ip.removeprefix("::ffff:") for each in psutil.Process().net_connections()
        }

    assert dist_run(addresses).values == [{"127.0.0.1"}] * 2


def test_ranks_diverge_as_torchruns_do(dist_run):
    def chance():
        return os.getpid(), hash("text"), random.random(), numpy.random.rand(), torch.rand(1).item()

    first, again = (dist_run(chance, seed=1).values for _ in range(2))
    assert all(mine != yours for mine, yours in zip(*first, strict=True))
    assert first[0][0] != again[0][0]
    assert first[0][1:] == again[0][1:]


IMPORTS = {
    "test_a_seeded.py": """
import os, random, numpy, pytest, torch
random.seed(0), numpy.random.seed(0), torch.manual_seed(0)
IMPORTED_BY = os.getpid()

@pytest.mark.dist(env={"READ_ON_IMPORT": "yes"})
def test_forked_and_seeded():
    drawn = [None, None]
    own = random.random(), numpy.random.rand(), torch.rand(1)
    torch.distributed.all_gather_object(drawn, own)
    assert drawn[0] == drawn[1]
    assert IMPORTED_BY != os.getpid()
    assert ON_IMPORT == "yes"

ON_IMPORT = os.environ.get("READ_ON_IMPORT")
""",
    "test_b_rank.py": """
import os, pytest
RANK = int(os.environ.get("RANK", 0))

@pytest.mark.dist
def test_rank_read_on_import(dist_world):
    assert RANK == dist_world.rank
""",
    "test_c_threads.py": """
import threading, pytest
thread = threading.Thread(target=threading.Event().wait, daemon=True)
thread.start()

@pytest.mark.dist(ranks=1, env={"READ_ON_IMPORT": "yes"})  # The first test's template will do.
def test_thread_started_on_import():
    assert thread.is_alive()
""",
}


@pytest.mark.slow
def test_what_a_module_does_on_import_holds_in_its_ranks(tmp_path):
    for name, source in IMPORTS.items():
        (tmp_path / name).write_text(source)
    session = run_pytest(tmp_path)
    assert [result.outcome for result in session.results.values()] == ["passed"] * 3, session.output
    assert session.output.count("test_b_rank.py:3 reads RANK on import") == 1
    assert session.output.count("an import left threads running: test_c_") == 1


HANG = """
import subprocess, threading, pytest

@pytest.mark.dist(ranks=2)
def test_hang():
    daemon = subprocess.check_output("setsid sh -c 'echo $$; exec sleep 600 >&-' &", shell=True)
    child = subprocess.Popen(["sleep", "600"])
    print(int(daemon), child.pid, "ready")
    threading.Event().wait()
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_survives(number, tmp_path):
    (tmp_path / "test_hang.py").write_text(HANG)
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    hash_seed = "random" if number == signal.SIGKILL else "0"  # Two templates, or one.
    with subprocess.Popen(
        [*PYTEST, "-s"],
        cwd=tmp_path,
        env=users_environment(TMPDIR=str(scratch), PYTHONHASHSEED=hash_seed),
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        ready = (line for line in process.stdout if line.rstrip().endswith("ready"))
        sleepers = {int(pid) for _ in range(2) for pid in next(ready).split()[-3:-1]}
        family = psutil.Process(process.pid).children(recursive=True)
        assert len(sleepers & {member.pid for member in family}) == 4
        os.killpg(process.pid, number)
        process.stdout.read()
    _, alive = psutil.wait_procs(family, timeout=120)
    assert [member for member in alive if member.status() != psutil.STATUS_ZOMBIE] == []
    assert not list(scratch.glob("distrepro-*"))

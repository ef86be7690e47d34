"""`distrepro watch` over a long job and a wide one: python benchmarks/watch.py [long] [wide]

`long` records ten million collectives of each of two real ranks, and then lets them hang. To take
minutes and not hours, most calls reach the recorder and skip gloo. `wide` has one watcher follow
synthetic records of 1,024 ranks.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

COLLECTIVES, SAMPLES = 10_000_000, 10
RANKS, CALLS = 1024, 4000
WATCH = [sys.executable, "-c", "from pytest_distrepro.cli import main; exit(main())", "watch"]


def long_rank(rank):
    import torch
    import torch.distributed as dist

    from pytest_distrepro._record import hooks

    dist.init_process_group("gloo", f"file://{Path.cwd()}/store", rank=rank, world_size=2)
    recorder, tensor = hooks._recorder, torch.ones(1)
    dist.all_reduce(tensor)
    record = recorder.records[0]
    for sample in range(SAMPLES):
        for _ in range(COLLECTIVES // SAMPLES // 1000):
            for _ in range(999):
                recorder.events.repeat(0)
                recorder.records.append(record)
            dist.all_reduce(tensor)
        Path(f"sample{sample}").touch()
    time.sleep(1)
    if rank:
        Path("hung").write_text(str(time.time()))
        dist.recv(tensor, 0)
    dist.barrier()


def long(folder):
    ranks = " & ".join(f"{sys.executable} {Path(__file__).resolve()} --rank {n}" for n in (0, 1))
    job = psutil.Popen(
        [*WATCH, "--dir=records", "--stop", "--", "sh", "-c", f"{ranks} & wait"],
        cwd=folder,
        env={**os.environ, "TMPDIR": str(folder), "GLOO_SOCKET_IFNAME": "lo"},
        stderr=subprocess.PIPE,
        text=True,
    )
    for sample in range(SAMPLES):
        while not (folder / f"sample{sample}").exists():
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.05)
        rank = max(each.memory_info().rss for each in job.children(recursive=True))
        disk = int(subprocess.run(["du", "-sk", folder], capture_output=True).stdout.split()[0])
        print(
            f"{(sample + 1) * COLLECTIVES // SAMPLES:>10,} collectives: rank {rank / 1e6:.0f} MB,"
            f" watcher {job.memory_info().rss / 1e6:.0f} MB, disk {disk / 1e3:.1f} MB"
        )
    verdict = next(line for line in job.stderr if "distrepro:" in line)
    seconds = time.time() - float((folder / "hung").read_text())
    job.communicate()
    assert "p2p_deadlock" in verdict, verdict
    print(f"the hang at the end is proven and printed in {seconds:.2f} s")


def wide_ranks():
    """One process writes what all the ranks would. The last call of one of them differs."""
    from dataclasses import replace

    from pytest_distrepro._attach import spool
    from pytest_distrepro._attach.member import _SpoolWriter
    from pytest_distrepro._model.channel import Finished, Identity, Note
    from pytest_distrepro._model.records import Collective, Frame, Group

    step = [Collective("all_reduce", numel_in=n, stack=(Frame("train.py", n),)) for n in range(20)]
    writers = []
    for rank in range(RANKS):
        (folder := Path(os.environ[spool.VARIABLE], f"{rank:020}-{os.getpid()}")).mkdir()
        os.mkfifo(folder / "new")
        os.open(folder / "new", os.O_RDWR)
        (folder / "new").rename(folder / spool.COMMANDS)
        writers.append(_SpoolWriter(folder / spool.EVENTS, sys.exit))
        rendezvous = Note(spool.RENDEZVOUS, spool.Rendezvous("port 1"))
        for event in (
            rendezvous,
            Identity(rank, RANKS),
            Group("default", tuple(range(RANKS))),
            *step,
        ):
            writers[-1].send(event)
    start = time.time()
    for call in range(CALLS):
        for writer in writers:
            writer.repeat(call % len(step))
    for rank, writer in enumerate(writers):
        writer.send(replace(step[0], op="broadcast" if rank == 5 else "all_reduce"))
        writer.send(Finished())
    Path("times").write_text(json.dumps([start, time.time()]))


def wide(folder):
    writer = f"ulimit -n $(ulimit -Hn); exec {sys.executable} {Path(__file__).resolve()} --wide"
    job = subprocess.Popen([*WATCH, "--", "sh", "-c", writer], cwd=folder, stderr=subprocess.PIPE)
    verdict = next(line for line in job.stderr if b"distrepro:" in line).decode()
    now, (start, end) = time.time(), json.loads((folder / "times").read_text())
    job.communicate()
    assert "rank 5 disagrees" in verdict, verdict
    print(
        f"{RANKS} ranks: {CALLS} calls each, written in {end - start:.1f} s and judged"
        f" {now - end:.1f} s later: {CALLS / (now - start):.0f} calls a second on each rank"
    )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--rank"]:
        long_rank(int(sys.argv[2]))
    elif sys.argv[1:] == ["--wide"]:
        wide_ranks()
    else:
        for name in sys.argv[1:] or ("long", "wide"):
            with tempfile.TemporaryDirectory() as scratch:
                {"long": long, "wide": wide}[name](Path(scratch))

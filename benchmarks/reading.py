"""How fast `distrepro explain` reads: python benchmarks/reading.py [NAME...]

All input is synthetic and is written to a temporary folder, which needs 1 GB. Each figure is one
whole command, start-up included, beside a peer that is run on the same files.
"""

import json
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ENTRIES = 2000
CULPRIT = 5
EXPLAIN = "import sys; from pytest_distrepro.cli import main; sys.exit(main())"
READ_LINES = "import sys; sum('WorkNCCL' in line for line in open(sys.argv[1], errors='replace'))"
LOAD_PICKLES = (
    "import gc, pathlib, pickle, sys; gc.disable()\n"
    "for file in pathlib.Path(sys.argv[1]).iterdir(): pickle.loads(file.read_bytes())"
)
CHATTER = (
    "3: \x1b[32m[rank3]:[titan] 2026-03-04 10:15:09 - INFO - step: {step} loss: 2.4183\x1b[0m\n"
    "0:  12%|█▏        | {step}/90000 [01:08<08:19,  2.84s/it]\r"
    "1: n1:615:18953 [2] NCCL INFO AllReduce: opCount {step} sendbuff 0x78d056200000 count 7382228"
    " datatype 7 op 0 root 0 comm 0x78cfda045840 [nranks=8] stream 0x78d07125e5e0\n"
)
TIMEOUT = (
    "[rank{rank}]:[E304 10:15:09.120034455 ProcessGroupNCCL.cpp:688] [Rank {rank}] Watchdog caught"
    " collective operation timeout: WorkNCCL(SeqNum=50, OpType={op}, NumelIn=64, NumelOut=64,"
    " Timeout(ms)=600000) ran for 600031 milliseconds before timing out.\n"
)
STATUS = (
    "[rank{rank}]:[E304 10:15:09.120034455 ProcessGroupNCCL.cpp:2271] [PG ID 0 PG GUID"
    " 0(default_pg) Rank {rank}]  failure detected by watchdog at work sequence id: {number} PG"
    " status: last enqueued work: {number}, last completed work: {before}\n"
)


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    output: str

    def __str__(self):
        return f"{self.seconds:.1f} s ({self.cpu_seconds:.1f} s of CPU), {self.megabytes:.0f} MB"


def measure(*arguments):
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    output = process.stdout.read()
    usage = os.wait4(process.pid, 0)[2]
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Cost(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes, output)


def explain(path, kind="collective_mismatch"):
    cost = measure("-c", EXPLAIN, "explain", "--json", path)
    assert cost.output.startswith("{"), cost.output
    (finding,) = json.loads(cost.output)["findings"]
    assert (finding["kind"], finding["culprits"]) == (kind, [CULPRIT]), finding["message"]
    return cost


def write_dumps(folder, ranks):
    """FSDP-like steps with 20 frames a call, in NCCL's format. One rank's last call differs."""
    frames = [{"name": f"f{n}", "filename": f"/job/model{n}.py", "line": n} for n in range(44)]

    def entry(number, last_op):
        done, size = number < ENTRIES - 1, 1024 * (1 + number % 24)
        op = ("_all_gather_base", "_reduce_scatter_base")[number % 2] if done else last_op
        sizes = (size, size * ranks)[:: -1 if number % 2 else 1] if done else (size, size)
        return {
            "frames": frames[number % 24 :][:20],
            "record_id": number,
            "pg_id": 0,
            "process_group": ("0", "default_pg"),
            "thread_name": "python",
            "thread_id": "1",
            "collective_seq_id": number + 1,
            "p2p_seq_id": 0,
            "op_id": number + 1,
            "profiling_name": f"nccl:{op}",
            "time_created_ns": 1_790_000_000_000_000_000 + number,
            "input_sizes": [[sizes[0]]],
            "input_dtypes": ["BFloat16"],
            "output_sizes": [[sizes[1]]],
            "output_dtypes": ["BFloat16"],
            "state": "completed" if done else "scheduled",
            "time_discovered_started_ns": None,
            "time_discovered_completed_ns": None,
            "retired": done,
            "timeout_ms": 600_000,
            "is_p2p": False,
        }

    config = {"0": {"name": "0", "desc": "default_pg", "ranks": str(list(range(ranks)))}}
    usual, odd = (
        pickle.dumps(
            {
                "version": "2.10",
                "pg_config": config,
                "entries": [entry(number, last_op) for number in range(ENTRIES)],
            },
            protocol=2,
        )
        for last_op in ("all_reduce", "broadcast")
    )
    for rank in range(ranks):
        (folder / f"rank_{rank}").write_bytes(odd if rank == CULPRIT else usual)


def log(folder):
    block = "".join(CHATTER.format(step=step) for step in range(5000)).encode()
    with (folder / "job.log").open("wb") as file:
        for rank in range(8):
            while file.tell() < (rank + 1) * 125_000_000:
                file.write(block)
            op = "BROADCAST" if rank == CULPRIT else "ALLREDUCE"
            file.write(TIMEOUT.format(rank=rank, op=op).encode())
    return (
        "a 1 GB log",
        explain(file.name),
        "a loop over lines",
        measure("-c", READ_LINES, file.name),
    )


def scattered(folder):
    """Only the rank furthest behind is in a call that every other has left."""
    with (folder / "job.log").open("w") as file:
        for rank in range(16_384):
            number = 50 + (rank - CULPRIT) % 16_384
            file.write(TIMEOUT.format(rank=rank, op="ALLREDUCE").replace("=50,", f"={number},"))
            file.write(STATUS.format(rank=rank, number=number, before=number - 1))
    return (
        "a log of 16,384 ranks, each at another number",
        explain(file.name, "missing_rank"),
        "a loop over lines",
        measure("-c", READ_LINES, file.name),
    )


def ranks(folder):
    write_dumps(folder, 1024)
    return "1,024 dumps", explain(folder), "unpickling alone", measure("-c", LOAD_PICKLES, folder)


def torch(folder):
    write_dumps(folder, 64)
    peer = measure("-m", "torch.distributed.flight_recorder.fr_trace", folder, "--prefix", "rank_")
    assert f"Culprit rank {CULPRIT}" in peer.output, peer.output
    return "64 dumps", explain(folder), "torch's analyser", peer


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (log, scattered, ranks, torch)}
    for name in sys.argv[1:] or benchmarks:
        with tempfile.TemporaryDirectory() as scratch:
            title, ours, peer_name, peer = benchmarks[name](Path(scratch))
        ratio = peer.cpu_seconds / ours.cpu_seconds
        print(f"{title}: {ours}; {peer_name}: {peer}; CPU time, peer to ours: {ratio:.2f}")

"""The job that `harmlessness.py` runs twice: `job.py DEVICE FOLDER PROGRAM...`.

It imports torch once, and forks two ranks for each program in turn. A rank runs its program from
the top of this file, so it ends as any script does. Its output and exit status go to FOLDER.
Nothing here imports pytest-distrepro.
"""

import faulthandler
import gc
import os
import signal
import sys
from pathlib import Path

import psutil
import torch
import torch._dynamo  # Every optimizer imports it, which would cost each rank a second.
import torch.distributed as dist
from fixed_programs import PROGRAMS
from random_programs import run_programs

RANKS = 2
PATIENCE = 300  # Seconds for one program, after which it counts as hung.
PATIENCE_ALONE = 30  # Seconds that a rank may outlive the other.


def fork_ranks(folder, programs):
    """Return a program and a rank in each child. The parent exits once all programs have run."""
    gc.freeze()
    for program in programs:
        children = []
        for rank in range(RANKS):
            pid = os.fork()
            if pid == 0:
                return program, rank
            children.append(psutil.Process(pid))
        for rank, status in enumerate(statuses_of(children)):
            (folder / f"{program}.{rank}.status").write_text(f"{status}\n")
    os._exit(0)


def statuses_of(children):
    ended = []
    for _ in range(PATIENCE):
        ended, running = psutil.wait_procs(children, timeout=1)
        if ended:
            break
    if ended:
        _, running = psutil.wait_procs(running, timeout=PATIENCE_ALONE)
    for child in running:
        child.send_signal(signal.SIGKILL)
        child.wait()
    return ["hung" if child in running else int(child.wait()) for child in children]


def run_rank(device_type, folder, program, rank):
    for descriptor, stream in [(1, "stdout"), (2, "stderr")]:
        with (folder / f"{program}.{rank}.{stream}").open("w") as file:
            os.dup2(file.fileno(), descriptor)
    faulthandler.dump_traceback_later(PATIENCE - 10)
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS))
    device, backend = torch.device("cpu"), "gloo"
    if device_type == "cuda":
        device, backend = torch.device("cuda", rank), "nccl"
        torch.cuda.set_device(device)
    store = dist.FileStore(str(folder / f"{program}.store"), RANKS)
    dist.init_process_group(backend, store=store, rank=rank, world_size=RANKS)
    torch.manual_seed(0)
    if program in PROGRAMS:
        PROGRAMS[program](device)
    else:
        _, first, last = program.split("-")
        run_programs(range(int(first), int(last) + 1), device, store)
    gc.collect()  # A DDP model that outlives its group can abort the process as it exits.
    dist.destroy_process_group()


if __name__ == "__main__":
    results = Path(sys.argv[2])
    run_rank(sys.argv[1], results, *fork_ranks(results, sys.argv[3:]))

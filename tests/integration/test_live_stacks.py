"""`distrepro explain --pid` on a job whose ranks have no RANK variable, among other processes."""

import json
import subprocess
import sys

import psutil
from sessions import users_environment, wait_until

from pytest_distrepro import cli

JOB = """
import pathlib, torch, torch.distributed as dist, torch.multiprocessing as mp

def main(rank):
    dist.init_process_group("gloo", pathlib.Path("store").resolve().as_uri(), None, 3, rank)
    batches = iter(torch.utils.data.DataLoader(range(9), num_workers=1))
    pathlib.Path(f"ready.{rank}").touch()
    if rank == 1:
        dist.broadcast(torch.ones(1), 0)
    else:
        dist.barrier()

if __name__ == "__main__":
    manager = mp.Manager()
    mp.start_processes(main, nprocs=3, start_method="fork")
"""


def test_spawned_ranks_in_different_calls(tmp_path, capsys):
    (tmp_path / "job.py").write_text(JOB)
    variables = users_environment(GLOO_SOCKET_IFNAME="lo")
    with subprocess.Popen([sys.executable, "job.py"], cwd=tmp_path, env=variables) as job:
        results = []

        def all_wait():
            assert cli.main(["explain", "--json", f"--pid={job.pid}"]) == 1
            results.append(json.loads(capsys.readouterr().out))
            return "outside communication" not in results[-1]["findings"][0]["message"]

        try:
            wait_until(lambda: len(list(tmp_path.glob("ready.*"))) == 3)
            wait_until(all_wait)
        finally:
            for process in [psutil.Process(job.pid), *psutil.Process(job.pid).children(True)]:
                process.kill()

    (run,), (finding,) = results[-1]["runs"], results[-1]["findings"]
    assert (run["ranks"], run["backend"]) == (3, "gloo")
    assert (finding["kind"], finding["culprits"]) == ("collective_mismatch", [1])
    assert not finding["proven"]
    actions = [site["action"] for site in finding["sites"]]
    assert actions == ["in barrier", "in broadcast", "in barrier"]
    assert "dist.broadcast(torch.ones(1), 0)" in finding["message"]

"""A planted race: how often plain runs miss it, jitter finds it, and its seed brings it back."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

TEST = """
import time, pytest, torch, torch.distributed as dist

@pytest.mark.dist(ranks=3, backend="gloo")
def test_race(dist_world):
    # Rank 0 takes the first message to be rank 1's, only because rank 2 is a little slower.
    dist.barrier()
    if dist_world.rank == 0:
        first = dist.recv(torch.empty(1))
        dist.recv(torch.empty(1), src=2)
    else:
        time.sleep(0.04 * (dist_world.rank - 1))
        dist.send(torch.ones(1), dst=0)
"""


def tally(folder, *options):
    command = [sys.executable, "-m", "pytest", "--dist-report=report.json", *options]
    subprocess.run(command, cwd=folder, capture_output=True, check=False)
    return json.loads(Path(folder, "report.json").read_text())["tests"]


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "test_race.py").write_text(TEST)
        (plain,) = tally(folder, "--dist-repeat=20")[0]["repeats"]
        print(f"plain: {plain['summary']}")
        jitter = "--dist-jitter=200"
        (found,) = tally(folder, "--dist-repeat=20", jitter, "--dist-seed=0")[0]["repeats"]
        print(f"with {jitter}: {found['summary']}")
        # Ten copies of the test, since repeats would move on to the next seeds.
        copies = TEST.replace(
            "def test_race(", '@pytest.mark.parametrize("n", range(10))\ndef test_race(n, '
        )
        Path(folder, "test_race.py").write_text(copies)
        seed = found["failing_seeds"][0]
        failed = sum(
            test["outcome"] == "failed" for test in tally(folder, jitter, f"--dist-seed={seed}")
        )
        print(f"with --dist-seed={seed}: failed in {failed} of 10")


if __name__ == "__main__":
    main()

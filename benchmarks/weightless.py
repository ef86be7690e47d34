"""What weightless runs cost: python benchmarks/weightless.py [70b]

A 7B Llama takes two steps of FSDP2 and AdamW on 4 ranks. Its peer is the same job on computing
virtual GPUs, with a dispatch mode in Python that skips large kernels and cuts large messages short.
With `70b`, a 70B Llama takes one step on 64 ranks instead.
"""

import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
from _commands import DISTREPRO_RUN, memory_of

JOB = Path(__file__).with_name("_llama_job.py")


def measure(cards, ranks, *arguments):
    """Returns the job's own seconds, the whole command's, and the most memory in GB."""
    command = [*DISTREPRO_RUN, cards, f"--ranks={ranks}", JOB, *arguments]
    start, most = time.perf_counter(), 0
    with psutil.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as process:
        while process.poll() is None:
            most = max(most, memory_of(process))
            with suppress(psutil.TimeoutExpired):
                process.wait(ranks / 8)  # Reading the memory of many ranks takes a while.
        output = process.stdout.read()
    assert "Every rank finished" in output, output
    print(output.splitlines()[-1].partition(". ")[0])
    return float(re.search(r"took (\S+) s", output)[1]), time.perf_counter() - start, most / 1e9


def main():
    if sys.argv[1:] == ["70b"]:
        _, seconds, memory = measure("--weightless", 64, "70b")
        print(f"70B on 64 ranks: {seconds:.0f} s and {memory:.1f} GB (targets: 600 s and 20 GB)")
        return
    ours = measure("--weightless", 4, "7b")
    peers = measure("--virtual-gpus", 4, "7b", "dispatch-mode")
    for name, (job, command, memory) in (("weightless", ours), ("dispatch mode", peers)):
        print(f"{name}: the job takes {job:.1f} s, the command {command:.1f} s and {memory:.1f} GB")
    print(f"the job is {peers[0] / ours[0]:.1f} x as fast (target: at least 2)")


if __name__ == "__main__":
    main()

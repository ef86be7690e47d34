"""Explores each program of latent_programs.py, and checks the verdict.

python sweeps/latent_hangs.py [--virtual-gpus] [--ranks N] [NAME...]
"""

import argparse
import contextlib
import linecache
import sys
import tempfile

import latent_programs
import torch

from pytest_distrepro._launch.devices import choice as devices
from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._launch.launcher import Launcher
from pytest_distrepro._model.spec import checked_spec
from pytest_distrepro._rank.bodies import Call
from pytest_distrepro._trials.explore.exploration import Exploration
from pytest_distrepro._trials.runner import quietly

PROGRAMS = latent_programs.BUGS | latent_programs.HEALTHY


def run_on_rank(name):
    import torch.distributed as dist

    if dist.get_backend() == "nccl":
        torch.set_default_device("cuda")
    PROGRAMS[name](dist.get_rank(), dist.get_world_size())


def explore(launcher, name, ranks=2, virtual=False):
    """Return what is wrong with the verdict on one program, or None, and the number of reruns."""
    spec = checked_spec(ranks, "nccl" if virtual else "gloo", 30, 0, explore=True)
    spec = devices.placed(spec, virtual=virtual)
    job, launch = Job(Call.of(run_on_rank, name)), quietly(launcher)
    exploration = Exploration(launch, job, spec, say=lambda _: None)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        exploration.run()
        outcome = exploration.added_to(launch(spec, job))
    reruns = (exploration.data() or {}).get("reruns")
    verdicts = [each for each in outcome.verdicts if each.kind != "nccl_hazard"]
    if name in latent_programs.HEALTHY:
        return (verdicts[0].message if verdicts else None), reruns
    if not verdicts:
        return "nothing was found", reruns
    lines = {(frame.file, frame.line) for site in verdicts[0].sites for frame in site.stack}
    is_located = any(linecache.getline(*line).endswith("# decides\n") for line in lines)
    is_right = verdicts[0].kind == "latent_hang" and is_located
    return (None if is_right else verdicts[0].message), reruns


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--virtual-gpus", action="store_true")
    arguments = parser.parse_args()
    wrong = 0
    with Launcher() as launcher:
        for name in arguments.names or PROGRAMS:
            problem, reruns = explore(launcher, name, arguments.ranks, arguments.virtual_gpus)
            print(f"{name:40} {reruns} reruns  {problem or 'right'}", flush=True)
            wrong += problem is not None
    print(f"{wrong} wrong")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())

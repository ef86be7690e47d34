"""Searches and simulations: python benchmarks/search.py [NAME...]

`rate`, `script` and `simulation` run by default. `script` also checks that a planted bug is shrunk,
and that its test passes after the fix. `defaults` times whole searches with no hint.
`boundary` finds the edges of an injected stall at agpt-2b's widths on 8 ranks, in some minutes.
"""

import json
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from pytest_distrepro import lora

SEARCH = "import sys; from pytest_distrepro.cli import main; sys.exit(main())"
PEER_EXAMPLES = 3
LOOPBACK = "lo" if sys.platform == "linux" else "lo0"
LLAMA_70B = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "hidden_size": 8192,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "intermediate_size": 28672,
    "vocab_size": 128256,
}


def search(folder, *arguments):
    """The seconds that the whole command took, its JSON and its text."""
    command = [sys.executable, "-c", SEARCH, "search", "--backend=gloo", "--report=found.json"]
    start = time.perf_counter()
    done = subprocess.run([*command, *arguments], cwd=folder, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    assert done.returncode == 1, done.stderr
    return seconds, json.loads((folder / "found.json").read_text()), done.stdout


def spawned_step(rank, case, store):
    import torch.distributed as dist

    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=case.world_size)
    lora.train_step(lora.build(case))
    dist.barrier()
    dist.destroy_process_group()


def rate(folder):
    import torch.multiprocessing

    seconds, found, _ = search(folder, "--ranks=4", "--examples=50", "--seed=0", "--no-reproducers")
    rows = found["rows"]
    ours = 60 * len(rows) / seconds
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=LOOPBACK)  # As our ranks have.
    start = time.perf_counter()
    for number, row in enumerate(rows[:: len(rows) // PEER_EXAMPLES][:PEER_EXAMPLES]):
        case = eval(row["case"], vars(lora).copy())
        torch.multiprocessing.spawn(spawned_step, (case, folder / f"store{number}"), nprocs=4)
    peer = 60 * PEER_EXAMPLES / (time.perf_counter() - start)
    print(
        f"examples a minute on 4 ranks: search {ours:.1f} ({len(rows)} of them, start-up included);"
        f" mp.spawn {peer:.1f} ({PEER_EXAMPLES} of the same); ratio {ours / peer:.1f}"
    )


def script(folder):
    source = (Path(__file__).parents[1] / "tests/cases/planted_trainer.py").read_text()
    (folder / "train.py").write_text(source)
    command = "--", "train.py", "--lora-r", "{r}", "--targets", "{targets}"
    seconds, found, text = search(folder, "--seed=0", *command)
    (failure,), (written,) = found["failures"], found["reproducers"]
    smallest = r"train.py --lora-r 5 --targets (gate|up|down)_proj on 2 ranks"
    assert re.fullmatch(smallest, failure["case"]), text
    assert written["confirmed"], text
    ours = 60 * len(found["rows"]) / seconds

    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    variables = {**os.environ, "GLOO_SOCKET_IFNAME": LOOPBACK}
    start = time.perf_counter()
    python(folder, *torchrun, "--nproc-per-node=2", "train.py", env=variables)
    peer = 60 / (time.perf_counter() - start)
    print(
        f"cases a minute of a Trainer script: search {ours:.1f} ({len(found['rows'])} of them,"
        f" start-up and reproducer included); torchrun {peer:.1f}; ratio {ours / peer:.1f}"
    )
    fixed = source.replace("[args.process_index :: args.world_size]", "")
    (folder / "train.py").write_text(fixed)
    python(folder, "-m", "pytest", "distrepro-search")


def python(folder, *arguments, env=None):
    done = subprocess.run([sys.executable, *arguments], cwd=folder, env=env, capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()


def simulated_step(case):
    model = lora.build(case)
    lora.train_step(model)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return parameters, peak / (1e6 if sys.platform == "darwin" else 1e3)


def simulation(folder):
    from pytest_distrepro._launch.forkserver.messages import Job
    from pytest_distrepro._launch.launcher import Launcher
    from pytest_distrepro._launch.results import results_of
    from pytest_distrepro._model.spec import WorldSpec
    from pytest_distrepro._rank.bodies import Call

    (folder / "config.json").write_text(json.dumps(LLAMA_70B))
    for name, model, size in (("agpt-2b", "agpt-2b", 8), ("Llama, 80 layers", folder, 1024)):
        start = time.perf_counter()
        with Launcher() as launcher:
            job = Job(Call.of(simulated_step, lora.LoraCase(r=16, model=model)))
            outcome = launcher.run(WorldSpec(size, "fake", timeout=600), job)
        assert not outcome.errors, outcome.report
        results = results_of(outcome)
        parameters, megabytes = results.values[0]
        print(
            f"{name}, {parameters / 1e9:.1f} billion parameters, simulated on {size} ranks:"
            f" {outcome.seconds:.1f} s ({time.perf_counter() - start:.1f} s with start-up),"
            f" {megabytes:.0f} MB, {len(results.traces[0])} collectives"
        )


def defaults(folder):
    for arguments in ((), ("--routing",)):
        seconds, found, _ = search(folder, *arguments)
        confirmed = [each["confirmed"] for each in found["reproducers"]]
        print(
            f"distrepro {' '.join(['search', *arguments])}: {seconds:.0f} s, {len(found['rows'])}"
            f" worlds, {sum(confirmed)} of {len(confirmed)} reproducers confirmed"
        )
        for failure in found["failures"]:
            print(f"  {failure['kind']}: {failure['case']}")


def boundary(folder):
    seconds, found, text = search(
        folder,
        *("--boundary=r", "--r=1..32", "--ranks=8", "--targets=attn,mlp", "--allow-frozen"),
        *("--model=agpt-2b", "--depth=1", "--vocab=256", "--no-reproducers"),
        "--inject=stall op=reduce_scatter numel=419840..1055232",
    )
    print(f"{text}\n{sum(len(row['runs']) for row in found['rows'])} worlds in {seconds:.0f} s")
    spans = [(span["first"], span["last"], span["outcome"]) for span in found["boundary"]["spans"]]
    assert spans == [(1, 7, "pass"), (8, 17, "hang"), (18, 32, "pass")], spans


if __name__ == "__main__":
    benchmarks = {each.__name__: each for each in (rate, script, simulation, defaults, boundary)}
    for name in sys.argv[1:] or ("rate", "script", "simulation"):
        with tempfile.TemporaryDirectory() as scratch:
            benchmarks[name](Path(scratch))

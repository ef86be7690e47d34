"""What the digests of `replica_divergence` add to a DDP step of 100 million parameters."""

import statistics
import sys
import time

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from pytest_distrepro._launch.forkserver.messages import Job
from pytest_distrepro._launch.launcher import Launcher
from pytest_distrepro._launch.results import results_of
from pytest_distrepro._model.spec import WorldSpec
from pytest_distrepro._rank.bodies import Call
from pytest_distrepro._record import hooks

WIDTH, DEPTH = 768, 14  # With an embedding of 1,024 words, 100.0 million parameters.
TOKENS = (16, 128)  # For each rank. Digests cost the same however many there are.
STEPS = 7


def transformer():
    layers = (nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, dropout=0) for _ in range(DEPTH))
    return nn.Sequential(nn.Embedding(1024, WIDTH), *layers)


def timed(function, spent):
    def call(optimizer):
        start = time.process_time()
        function(optimizer)
        spent.append(time.process_time() - start)

    return call


def measure():
    """Both hooks are timed within the step: steps differ by more than the hooks cost."""
    model = DistributedDataParallel(transformer())
    optimizer = torch.optim.AdamW(model.parameters())
    watcher, in_hooks = hooks._recorder.steps, []
    watcher.before_step = timed(watcher.before_step, in_hooks)
    watcher.after_step = timed(watcher.after_step, in_hooks)

    def step(tokens):
        in_hooks.clear()
        start = time.process_time()
        optimizer.zero_grad()
        model(torch.randint(1024, (tokens, 1))).square().mean().backward()
        optimizer.step()
        return sum(in_hooks), time.process_time() - start - sum(in_hooks)

    for _ in range(2):  # The first makes Adam's state, and the second rebuilds DDP's buckets.
        step(TOKENS[0])
    size = sum(parameter.numel() for parameter in model.parameters())
    return size, {tokens: [step(tokens) for _ in range(STEPS)] for tokens in TOKENS}


def main():
    with Launcher() as launcher:
        outcome = launcher.run(WorldSpec(2, timeout=300), Job(Call.of(measure)))
    assert not outcome.findings, outcome.verdicts
    assert outcome.run.replicas, "nothing was digested"
    size, timings = results_of(outcome).values[0]
    shares = []
    for tokens, pairs in timings.items():
        digests, rest = (statistics.median(side) for side in zip(*pairs, strict=True))
        shares.append(digests / rest)
        print(
            f"{size / 1e6:.1f} million parameters, {tokens} tokens: digests add"
            f" {digests * 1000:.0f} ms of CPU to a step of {rest * 1000:.0f}, or {shares[-1]:.1%}"
        )
    return max(shares) > 0.05


if __name__ == "__main__":
    sys.exit(main())

"""Runs random programs on gloo and on virtual GPUs, and checks each prediction and proof."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

from _seeds import run_world, sweep

from pytest_distrepro._analysis.prediction.replay import Odds
from pytest_distrepro._model.findings import DEADLOCKS, MISMATCHES, Kind
from pytest_distrepro._model.run import Ending
from pytest_distrepro._model.spec import WorldSpec

SMALL, LARGE = 4, 300_000  # Elements. NCCL's buffers hold the first, and not the second.
COLLECTIVES = ("all_reduce", "all_reduce", "broadcast", "reduce", "barrier")
PROVEN = DEADLOCKS | MISMATCHES  # Two halves of a transfer in different groups are a mismatch.
JAMMED = 1.5  # Seconds without progress, after which a program of milliseconds has jammed.


class Call(NamedTuple):
    op: str  # A collective, "send", "recv", or "batch".
    group: int
    peer: int | None = None  # Or the root.
    size: int = SMALL
    parts: tuple = ()  # Of a batch.
    waited_after: int | None = None  # So many further calls. None is a blocking call.

    def __repr__(self):
        what = self.parts or f"{self.peer}, {'large' if self.size == LARGE else 'small'}"
        wait = "" if self.waited_after is None else f" wait +{self.waited_after}"
        return f"{self.op}(g{self.group}: {what}){wait}"


@dataclass
class Program:
    groups: list  # The first is the default one.
    calls: list  # By rank.
    eager: bool

    def __str__(self):
        lines = [f"groups {self.groups}, {'eager' if self.eager else 'lazy'}"]
        return "\n".join(lines + [f"  {r}: {c}" for r, cs in enumerate(self.calls) for c in cs])


def program_of(seed):
    """One order for all ranks, in which a few of them then swap two neighbouring calls."""
    draw = random.Random(seed)
    size = draw.choice([2, 3, 3, 4])
    subgroups = [draw.sample(range(size), draw.randint(2, size)) for _ in range(draw.randint(0, 2))]
    groups = [list(range(size)), *map(sorted, subgroups)]
    calls = [[] for _ in range(size)]
    connected = [Call("all_reduce", group) for group in range(len(groups)) if draw.random() < 0.5]
    for _ in range(draw.randint(2, 6)):
        group = draw.randrange(len(groups))
        for rank, call in _step(draw, group, groups[group]):
            asynchronous = call.op == "batch" or (call.op != "barrier" and draw.random() < 0.7)
            calls[rank].append(
                call._replace(waited_after=draw.randint(0, 3) if asynchronous else None)
            )
    for _ in range(draw.randint(0, 2)):
        own = draw.choice(calls)
        if len(own) > 1:
            at = draw.randrange(len(own) - 1)
            if not _lanes(own[at]) & _lanes(own[at + 1]):  # Or the wrong calls would pair up.
                own[at : at + 2] = own[at + 1], own[at]
    for rank, own in enumerate(calls):
        own[:0] = [call for call in connected if rank in groups[call.group]]
    return Program(groups, calls, eager=draw.random() < 0.5)


def _step(draw, group, members):
    kind, size = (
        draw.choice(["collective", "transfer", "batch"]),
        draw.choice([SMALL, SMALL, LARGE]),
    )
    if kind == "collective":
        call = Call(draw.choice(COLLECTIVES), group, draw.choice(members), size)
        return [(rank, call) for rank in members]
    ring = draw.sample(members, draw.randint(2, len(members)))
    pairs = list(zip(ring, ring[1:] + ring[:1], strict=True))[: draw.choice([1, len(ring)])]
    halves = [(sender, Call("send", group, receiver, size)) for sender, receiver in pairs]
    halves += [(receiver, Call("recv", group, sender, size)) for sender, receiver in pairs]
    if kind == "transfer":
        return halves[:: len(pairs)]
    parts = {rank: tuple(call for own, call in halves if own == rank) for rank, _ in halves}
    return [(rank, Call("batch", group, parts=own)) for rank, own in parts.items()]


def _lanes(call):
    if call.op in COLLECTIVES:
        return {call.group}
    return {(part.group, part.op, part.peer) for part in call.parts or [call]}


def run_program(program, backend):
    import os

    import torch
    import torch.distributed as dist

    rank = int(os.environ["RANK"])
    device = torch.device("cuda", rank) if backend == "nccl" else torch.device("cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    bound = device if backend == "nccl" and program.eager else None
    dist.init_process_group(backend, device_id=bound)
    groups = [None, *map(dist.new_group, program.groups[1:])]
    tensors, pending = [], []

    def tensor(call):
        tensors.append(torch.empty(call.size, dtype=torch.int32, device=device))
        return tensors[-1]

    def issue(call):
        group, blocks = groups[call.group], call.waited_after is None
        if call.op == "batch":
            ops = [
                dist.P2POp(getattr(dist, f"i{p.op}"), tensor(p), p.peer, group) for p in call.parts
            ]
            return dist.batch_isend_irecv(ops)
        if call.op == "barrier":
            return [dist.barrier(group, device_ids=[rank] if backend == "nccl" else None)]
        if call.op in ("send", "recv"):
            return [
                getattr(dist, call.op if blocks else f"i{call.op}")(tensor(call), call.peer, group)
            ]
        root = [] if call.op == "all_reduce" else [call.peer]
        return [getattr(dist, call.op)(tensor(call), *root, group=group, async_op=not blocks)]

    calls = program.calls[rank]
    for place, call in enumerate(calls):
        works = issue(call)
        if call.waited_after is not None:
            pending += [(min(place + call.waited_after, len(calls) - 1), work) for work in works]
        for due, work in pending:
            if due == place:
                work.wait()


def trial(launcher, seed):
    program = program_of(seed)
    on_gloo = WorldSpec(len(program.calls), "gloo", timeout=20, init=False)
    on_nccl = replace(on_gloo, backend="nccl", virtual=True)
    gloo = run_world(launcher, on_gloo, run_program, program, "gloo")
    nccl = run_world(launcher, on_nccl, run_program, program, "nccl")
    story = "\n".join([str(program), *(each.message for each in gloo.verdicts + nccl.verdicts)])

    jams = bool(nccl.errors)
    if jams:
        assert nccl.errors[0].kind in PROVEN, f"it is not proven\n{story}"
        unproven = replace(on_nccl, timeout=JAMMED, unchecked=PROVEN)
        again = run_world(launcher, unproven, run_program, program, "nccl")
        assert again.run.ending is Ending.TIMEOUT, f"it completes, and was called stuck\n{story}"
    result = "jams" if jams else "completes"
    if gloo.errors:
        assert gloo.errors[0].kind in PROVEN, f"it is not proven on gloo\n{story}"
        return f"deadlocks on gloo, {result} on virtual GPUs"

    hazards = (f for f in gloo.findings if f.kind is Kind.NCCL_HAZARD)
    odds = next((f.odds for f in hazards if f.risk.name != "FIRST_BARRIER"), None)
    certain = odds is Odds.CERTAIN or (odds is Odds.CERTAIN_IF_LAZY and not program.eager)
    assert jams or not certain, f"a certain jam did not come\n{story}"
    assert odds or not jams, f"the jam was not predicted\n{story}"
    prediction = "certain" if certain else "possible" if odds else "none"
    return f"predicted {prediction}, {result} on virtual GPUs"


if __name__ == "__main__":
    sweep(trial, 1000, __doc__)

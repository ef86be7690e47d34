"""Prints what a compiled function with collectives returns, and what dynamo made of it."""

import json

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch._dynamo.convert_frame import input_codes
from torch._dynamo.utils import counters


def step(x):
    x = x * 2
    dist.all_reduce(x)
    torch._dynamo.graph_break()
    dist.all_reduce(x, async_op=True).wait()
    dist.barrier()
    return funcol.all_reduce(x + 1, "sum", dist.group.WORLD) + 1


def compile_and_count():
    compiled = torch.compile(step, backend="aot_eager")
    values = [compiled(torch.ones(2)).tolist() for _ in range(2)]
    breaks = sum(counters["graph_break"].values())
    traced = [code().co_qualname for code in input_codes.seen if code()]
    return [values, traced, dict(counters["frames"]), dict(counters["stats"]), breaks]


if __name__ == "__main__":
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    print(json.dumps(compile_and_count()))

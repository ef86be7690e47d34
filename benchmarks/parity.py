"""What `run --parity` costs: its time beside a plain run, and its memory on a larger model.

Words choose among the two, as in `python benchmarks/parity.py memory`. It needs transformers.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
from _commands import DISTREPRO_RUN, memory_of, timed

PAIRS = 3
TRAINER = """
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

arguments = TrainingArguments(
    "out", max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2,
    save_strategy="no", report_to=[],
)
set_seed(0)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes))
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (128, 32))]
Trainer(model, arguments, train_dataset=rows).train()
"""
# The shape of SmolLM-135M, with random weights.
LARGE = """
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM

dist.init_process_group("gloo")
torch.manual_seed(0)
model = LlamaForCausalLM(LlamaConfig(
    vocab_size=49152, hidden_size=576, intermediate_size=1536, num_hidden_layers=30,
    num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True,
))
mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
for unit in (*model.model.layers, model):
    fully_shard(unit, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
for _ in range(3):
    tokens = torch.randint(49152, (4, 16))[dist.get_rank() :: dist.get_world_size()]
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def start(folder, *options):
    variables = {**os.environ, "TMPDIR": str(folder)}
    return subprocess.Popen(
        [*DISTREPRO_RUN, *options, "train.py"],
        cwd=folder,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        text=True,
    )


def verdict_of(process):
    output, _ = process.communicate()
    assert process.returncode == 0, output
    return output.splitlines()[-1]


def seconds(folder, *options):
    taken, verdict = timed([*DISTREPRO_RUN, *options, "train.py"], cwd=folder)
    assert ("train as one does" in verdict) == ("--parity" in options), verdict
    return taken


def measure_time(folder):
    (folder / "train.py").write_text(TRAINER)
    pairs = [(seconds(folder, "--parity"), seconds(folder)) for _ in range(PAIRS)]
    ratio = statistics.median(ours / plain for ours, plain in pairs)
    plain = statistics.median(plain for _, plain in pairs)
    print(f"a Trainer script on 2 ranks: {plain:.1f} s plain, {ratio:.2f} x with parity")
    return ratio <= 3


def disk_of(folder):
    total = 0
    for file in folder.glob("distrepro-parity-*/*"):
        with suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def measure_memory(folder):
    (folder / "train.py").write_text(LARGE)
    began, memory, disk = time.perf_counter(), 0, 0
    process = start(folder, "--parity", "--ranks=4", "--timeout=600")
    watched = psutil.Process(process.pid)
    while process.poll() is None:
        memory, disk = max(memory, memory_of(watched)), max(disk, disk_of(folder))
        time.sleep(0.5)
    print(verdict_of(process))
    print(
        f"135 million parameters on 4 ranks: {memory / 1e9:.1f} GB of memory,"
        f" {disk / 1e9:.1f} GB of disk, {time.perf_counter() - began:.0f} s"
    )
    return memory <= 12e9


def main(words):
    results = []
    for name, measure in {"time": measure_time, "memory": measure_memory}.items():
        if set(words) <= {name}:
            with tempfile.TemporaryDirectory() as folder:
                results.append(measure(Path(folder)))
    return not all(results)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

"""Checks weightless runs against computed ones, and at full size: python sweeps/real_sizes.py

Arguments go to pytest. The test of TRL needs `pip install datasets trl`.
"""

import json
import math
import sys
import time

import pytest
import torch
import torch.distributed as dist
from architectures import tiny_config
from fine_tunes import JOB, OFFLINE
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoConfig, AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

from pytest_distrepro import lora
from pytest_distrepro.cli import main


def train(model_type, wrapper):
    """Return this rank's peak. The sizes make most tensors large, and leave some small."""
    larger = {"hidden_size": 512, "n_embd": 512, "intermediate_size": 768, "vocab_size": 2000}
    sizes = {name: larger.get(name, size) for name, size in tiny_config(model_type).items()}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**sizes)).cuda()
    if wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    else:
        blocks = next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))
        for unit in (*blocks, model):
            fully_shard(unit, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        tokens = torch.randint(2000, (2, 256), device="cuda")
        loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss)
        assert loss.isfinite()
        # torch holds DDP's first buckets until its watchdog, which looks ten times a second, has
        # seen their all-reduces end. A step that is faster than that has both sets at its peak.
        time.sleep(0.3)
    return torch.cuda.max_memory_allocated()


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp2"])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral"])
def test_both_ways_have_the_same_collectives_and_peaks(dist_run, model_type, wrapper):
    def messages(run):
        return [[(r.op, r.numel_in, r.numel_out) for r in trace] for trace in run.traces]

    computed, weightless = (
        dist_run(train, model_type, wrapper, timeout=600, weightless=way) for way in (False, True)
    )
    print(f"peaks: {computed.values} computed, {weightless.values} weightless")
    assert messages(weightless) == messages(computed)
    assert weightless.values == pytest.approx(computed.values, rel=0.02)


@pytest.mark.dist(ranks=8, weightless=True, timeout=600)
def test_agpt_2b_has_the_incidents_messages(collectives):
    for targets, r, sizes in [
        ("attn", 16, (212992, 26624)),
        ("attn,mlp", 8, (419840, 52480)),
        ("attn,mlp", 16, (839680, 104960)),
        ("attn,mlp", 17, (1055232, 131904)),
        ("attn,mlp", 18, (1084416, 135552)),
        ("attn,mlp", 32, (1679360, 209920)),
    ]:
        start = len(collectives)
        model = lora.build(lora.LoraCase(model="agpt-2b", r=r, targets=targets, world_size=8))
        assert lora.train_step(model).isfinite()
        backward = collectives[start:].backward
        assert backward.counts == {"all_gather": 14, "reduce_scatter": 12}
        assert {(c.numel_in, c.numel_out) for c in backward if c.op == "reduce_scatter"} == {sizes}


def save_7b_llama(folder):
    """Write a checkpoint of its full size, whose weights are a hole in the file."""
    config = LlamaConfig(max_position_embeddings=2048)
    config.save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: each.shape for name, each in LlamaForCausalLM(config).state_dict().items()}
    header, end = {}, 0
    for name, shape in shapes.items():
        start, end = end, end + 2 * math.prod(shape)
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)


@pytest.mark.parametrize(("method", "ranks"), [("fsdp2", 8), ("qlora", 2), ("liger", 2)])
def test_trl_fine_tunes_a_7b_llama_and_saves_little(tmp_path, method, ranks):
    pytest.importorskip("trl")
    save_7b_llama(tmp_path)
    options = [f"--env={name}={value}" for name, value in OFFLINE.items()]
    options += ["--weightless", f"--ranks={ranks}", "--timeout=600"]
    assert main(["run", *options, str(JOB), str(tmp_path), method]) == 0
    assert sum(path.stat().st_size for path in (tmp_path / method).rglob("*")) < 1e9


if __name__ == "__main__":
    options = "--dist-virtual-gpus", "--timeout=0", "-rP"
    sys.exit(pytest.main([__file__, *options, *sys.argv[1:]]))

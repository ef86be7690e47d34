"""Fine-tunes with each library's kernels on virtual GPUs: python sweeps/fine_tunes.py [METHOD...]

Each is TRL's SFT of a tiny Llama with LoRA, on 2 ranks. Its losses must be those of a run on the
CPU without that library. It needs `pip install bitsandbytes datasets deepspeed liger-kernel trl`.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from frameworks import DISTREPRO

JOB = Path(__file__).with_name("fine_tune_job.py")
# How far a loss may be from the CPU's. Weights of 4 bits make it another model.
TOLERANCES = {"plain": 0.005, "flash": 0.005, "liger": 0.005, "deepspeed": 0.005, "qlora": 0.05}
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def save_tiny_llama(folder):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=16,
        initializer_range=0.1,
    )
    LlamaForCausalLM(config).save_pretrained(folder)


def losses_of(folder, method):
    options = [] if method == "cpu" else ["--virtual-gpus"]
    command = [*DISTREPRO, "run", *options, "--timeout=600", JOB, folder, method]
    done = subprocess.run(command, env=os.environ | OFFLINE, capture_output=True, text=True)
    printed = re.search(r"LOSSES (.*)", done.stdout)
    if done.returncode or not printed:
        print(f"{method}: status {done.returncode}\n{done.stderr[-2000:]}{done.stdout[-4000:]}")
        return None
    print(*re.findall(r"On virtual GPUs.*\n", done.stderr), sep="", end="")
    return json.loads(printed[1])[method]


def main():
    is_right = True
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_llama(folder)
        expected = losses_of(folder, "cpu")
        print("cpu", expected, flush=True)
        for method in sys.argv[1:] or TOLERANCES:
            losses = losses_of(folder, method)
            if not (losses and expected):
                is_right = False
                continue
            gap = max(abs(got / cpus - 1) for got, cpus in zip(losses, expected, strict=True))
            print(method, losses, f"differ by at most {gap:.2%}", flush=True)
            is_right &= gap <= TOLERANCES[method]
    return not is_right


if __name__ == "__main__":
    sys.exit(main())

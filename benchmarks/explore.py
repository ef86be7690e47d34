"""What `run --explore` costs beside torchrun, and whether more steps need more reruns.

The script is a healthy one, so every change is tried. It needs transformers and PEFT.
"""

import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

from _commands import DISTREPRO_RUN, timed

PAIRS = 3
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
TRAINER = """
import sys
import time

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments


class SaveEveryHalfHour(TrainerCallback):
    def on_train_begin(self, args, state, control, **kwargs):
        self.saved_at = time.time()

    def on_step_end(self, args, state, control, **kwargs):
        due = torch.tensor(time.time() - self.saved_at > 1800, device=args.device)
        torch.distributed.broadcast(due, 0)
        if due:
            control.should_save, self.saved_at = True, time.time()


arguments = TrainingArguments(
    "out", max_steps=int(sys.argv[1]), per_device_train_batch_size=2, save_strategy="no",
    report_to=[],
)
sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64}
model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes))
model = get_peft_model(model, LoraConfig(r=4, target_modules=["q_proj", "v_proj"]))
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(64, (128, 8))]
Trainer(model, arguments, train_dataset=rows, callbacks=[SaveEveryHalfHour()]).train()
torch.distributed.destroy_process_group()
"""


def explored(folder, steps):
    """Return the seconds of an exploration, and its number of reruns."""
    command = [*DISTREPRO_RUN, "--explore", "--json", "train.py", str(steps)]
    seconds, output = timed(command, cwd=folder)
    (exploration,) = json.loads(output)["explorations"]
    assert exploration["tried"] > 0, exploration
    assert not exploration["left_out"], exploration
    return seconds, exploration["reruns"]


def under_torchrun(folder, steps):
    on_loopback = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
    command = [*TORCHRUN, "--local-addr=127.0.0.1", "train.py", str(steps)]
    seconds, _ = timed(command, cwd=folder, env=os.environ | on_loopback)
    return seconds


def main():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.py").write_text(TRAINER)
        ratios = []
        for _ in range(PAIRS):
            (ours, reruns), plain = explored(folder, 3), under_torchrun(folder, 3)
            ratios.append(ours / plain)
            print(f"3 steps: {ours:.1f} s and {reruns} reruns, against {plain:.1f} s", flush=True)
        _, more_reruns = explored(folder, 30)
    ratio = statistics.median(ratios)
    print(f"exploring takes {ratio:.2f} x torchrun (target: at most 3)")
    print(f"30 steps need {more_reruns} reruns (target: at most {reruns})")
    return ratio > 3 or more_reruns > reruns


if __name__ == "__main__":
    sys.exit(main())

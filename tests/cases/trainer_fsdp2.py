"""transformers' Trainer with PEFT and FSDP2, as written for GPUs. It trains, and then hangs.

`save_model` gathers the shards, so every rank must call it. On a CPU, Trainer takes DDP in place
of FSDP2, and the bug is gone.
"""

import sys

import torch
from peft import LoraConfig, get_peft_model
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

arguments = TrainingArguments(
    sys.argv[1],
    max_steps=3,
    per_device_train_batch_size=2,
    bf16=True,
    save_strategy="no",
    report_to=[],
    fsdp=True,
    fsdp_config={"version": 2},
)
assert arguments.device.type == "cuda"
config = LlamaConfig(
    vocab_size=64, num_hidden_layers=2, hidden_size=32, intermediate_size=64, num_attention_heads=4
)
adapters = LoraConfig(r=4, target_modules=["q_proj", "v_proj"])
model = get_peft_model(LlamaForCausalLM(config), adapters)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(0, 64, (32, 8))]
trainer = Trainer(model, arguments, train_dataset=rows)
assert 3.5 < trainer.train().training_loss < 5  # About ln(64).
if trainer.is_world_process_zero():
    trainer.save_model()
torch.distributed.barrier()

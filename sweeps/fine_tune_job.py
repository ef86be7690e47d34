"""TRL's SFT as it is written for a cluster, for `fine_tunes.py`: fine_tune_job.py FOLDER METHOD...

FOLDER has the model. Each method is one fine-tune, and rank 0 prints its losses as JSON.
"""

import json
import sys
from pathlib import Path

import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, PreTrainedTokenizerFast, set_seed
from trl import SFTConfig, SFTTrainer

FOLDER = Path(sys.argv[1])
FOUR_BITS = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
ZERO_2 = {
    "zero_optimization": {"stage": 2},
    "bf16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "weight_decay": "auto"}},
    "train_batch_size": "auto",
    "gradient_clipping": "auto",
}
# For each method, what it adds to the loading of the model and to the trainer's config.
METHODS = {
    "cpu": ({}, {"use_cpu": True}),
    "plain": ({}, {}),
    "flash": ({"attn_implementation": "flash_attention_2"}, {"padding_free": True}),
    "qlora": ({"quantization_config": FOUR_BITS}, {"optim": "paged_adamw_8bit"}),
    "liger": ({}, {"use_liger_kernel": True}),
    "deepspeed": ({}, {"deepspeed": ZERO_2}),
    "fsdp2": ({}, {"fsdp": True, "fsdp_config": {"version": 2}}),
}


def fine_tune(method):
    loading, settings = METHODS[method]
    if "quantization_config" in loading:
        quantization = BitsAndBytesConfig(**FOUR_BITS, bnb_4bit_compute_dtype=torch.bfloat16)
        loading = {"quantization_config": quantization}
    config = SFTConfig(
        FOLDER / method,
        max_steps=3,
        max_length=None,
        per_device_train_batch_size=2,
        learning_rate=1e-2,
        logging_steps=1,
        bf16=True,
        report_to=[],
        disable_tqdm=True,
        **settings,
    )
    model = AutoModelForCausalLM.from_pretrained(FOLDER, dtype=torch.bfloat16, **loading)
    words = Tokenizer(models.WordLevel({str(token): token for token in range(32)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="2")
    length = model.config.max_position_embeddings // 2
    rows = [[3 + (row + place) % 5 for place in range(length - row % 3)] for row in range(64)]

    set_seed(0)
    trainer = SFTTrainer(
        model,
        config,
        train_dataset=Dataset.from_dict({"input_ids": rows}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=8, target_modules="all-linear"),
    )
    with torch.no_grad():  # A card draws other numbers than the CPU, so all start from these.
        for name, weight in trainer.model.named_parameters():
            if "lora_" in name:
                weight.copy_(torch.randn(weight.shape) * 0.1)
    trainer.train()
    if trainer.is_world_process_zero():
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        print("LOSSES", json.dumps({method: losses}))


if __name__ == "__main__":
    for name in sys.argv[2:]:
        fine_tune(name)

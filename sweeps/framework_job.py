"""A tiny job on each framework, for `frameworks.py`: framework_job.py FRAMEWORK [hang]

With `hang`, rank 0 alone makes a call of the framework's that communicates.
"""

import os
import sys
import tempfile

import torch
from torch import nn

HANGS = "hang" in sys.argv
ON_GPU = torch.cuda.is_available()


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 32}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes))


def fit(trainer_class, arguments_class, options=(), **more):
    from datasets import Dataset

    tokens = torch.randint(0, 32, (16, 8)).tolist()
    rows = Dataset.from_dict({"input_ids": tokens, "labels": tokens})
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "save_strategy": "no"}
    settings.update(options)
    with tempfile.TemporaryDirectory() as folder:
        arguments = arguments_class(folder, bf16=ON_GPU, report_to=[], **settings)
        trainer = trainer_class(tiny_llama(), arguments, train_dataset=rows, **more)
        trainer.train()
        if not HANGS or trainer.is_world_process_zero():
            trainer.predict(trainer.train_dataset)  # <- here
    torch.distributed.barrier()


def trainer():
    from transformers import Trainer, TrainingArguments

    fit(Trainer, TrainingArguments)


def trl(**options):
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({str(token): token for token in range(32)}, "0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="1", pad_token="2")
    fit(SFTTrainer, SFTConfig, options, processing_class=tokenizer)


def trl_zero3():
    zero3 = {"zero_optimization": {"stage": 3}, "bf16": {"enabled": "auto"}}
    trl(deepspeed={**zero3, "train_batch_size": "auto"}, gradient_checkpointing=True)


def accelerate():
    from accelerate import Accelerator

    accelerator, model = Accelerator(), nn.Linear(4, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))
    for _ in range(2):
        accelerator.backward(loss := model(torch.randn(2, 4, device=accelerator.device)).mean())
        optimizer.step()
    if not HANGS or accelerator.is_main_process:
        accelerator.gather(loss).tolist()  # <- here
    accelerator.wait_for_everyone()


def lightning():
    from lightning import LightningModule, Trainer

    class Regression(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 1)

        def training_step(self, batch, index):
            loss = self.layer(batch).square().mean()
            if not HANGS or self.global_rank == 0:
                self.log("loss", loss, sync_dist=True)  # <- here
            return loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    fitter = Trainer(
        devices=int(os.environ.get("WORLD_SIZE", 2)), strategy="ddp", max_epochs=1, **quiet
    )
    data = torch.utils.data.DataLoader(torch.randn(8, 4), batch_size=2)
    # Lightning broadcasts within its handler for SIGTERM, which is a latent hang of its own.
    fitter.fit(Regression(), data)  # distrepro: no explore


def deepspeed(stage=2):
    from deepspeed import initialize

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage}}
    optimizer = torch.optim.AdamW(model.parameters())
    engine, *_ = initialize(model=model, optimizer=optimizer, config=config)
    for _ in range(2):
        engine.backward(engine(torch.randn(2, 4, device=engine.device)).mean())
        engine.step()
    if not HANGS or os.environ["RANK"] == "0":
        engine.save_checkpoint("checkpoint")  # <- here


def deepspeed_zero3():
    deepspeed(stage=3)


if __name__ == "__main__":
    globals()[next(word for word in sys.argv[1:] if not word.startswith("-"))]()

"""An ordinary Trainer and PEFT script, with a planted bug that only some r and targets show.

To log each MLP adapter, the ranks share out its rows and gather the norms that
they find. The shares are unequal unless the number of ranks divides r.
"""

import argparse
import tempfile

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

LEAST_SPECTRUM = 4  # Fewer values make no histogram.


class LogSpectra(TrainerCallback):
    def on_train_end(self, args, state, control, model, **_):
        for name, weight in model.named_parameters():
            if ".mlp." in name and "lora_A" in name and len(weight) >= LEAST_SPECTRUM:
                share = weight.detach()[args.process_index :: args.world_size].norm(dim=1)
                spectrum = share.new_empty(args.world_size * len(share))
                dist.all_gather(list(spectrum.view(args.world_size, -1)), share)
                if state.is_world_process_zero:
                    print(name, spectrum.max().item())


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--lora-r", type=int, default=8)
    parser.add_argument("--targets", default="q_proj,v_proj")
    options = parser.parse_args()

    sizes = {"hidden_size": 32, "intermediate_size": 64, "vocab_size": 64}
    config = LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes)
    adapters = LoraConfig(r=options.lora_r, target_modules=options.targets.split(","))
    model = get_peft_model(AutoModelForCausalLM.from_config(config), adapters)
    rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(0, 64, (32, 8))]
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=2,
            per_device_train_batch_size=2,
            save_strategy="no",
            report_to=[],
            use_cpu=not torch.cuda.is_available(),
        )
        Trainer(model, arguments, train_dataset=rows, callbacks=[LogSpectra()]).train()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()

"""A real transformers Llama with PEFT adapters, sharded as users shard it."""

import pytest
import torch

from pytest_distrepro import ImbalanceError


@pytest.mark.dist(ranks=2, backend="gloo", timeout=300)
def test_units_of_a_peft_llama(dist_world, collectives):
    # Imported here, or collecting this file would cost every other test's worker the time.
    from peft import LoraConfig, get_peft_model
    from torch.distributed.fsdp import fully_shard
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        vocab_size=32,
        use_cache=False,
    )
    llama = LlamaForCausalLM(config)
    model = get_peft_model(llama, LoraConfig(r=3, target_modules=["q_proj", "v_proj"]))
    for unit in (*llama.model.layers, [llama.model.norm, llama.lm_head], model):
        fully_shard(unit, mesh=dist_world.mesh)
    tokens = torch.arange(8).view(1, 8)
    model(input_ids=tokens, labels=tokens).loss.backward()

    units = {
        name.replace("base_model.model.", ""): unit for name, unit in collectives.units.items()
    }
    assert {name: unit.backward.counts for name, unit in units.items()} == {
        "": {},
        "model.layers.0": {"all_gather": 1, "reduce_scatter": 1},
        "model.layers.1": {"all_gather": 1, "reduce_scatter": 1},
        "model.norm, lm_head": {"all_gather": 1},
    }
    # Two matrices, each with A padded from 3 rows to 4.
    assert units["model.layers.0"].backward[-1].numel_in == 2 * (4 * 16 + 16 * 3)
    with pytest.raises(ImbalanceError, match=r"lm_head \(frozen\)"):
        collectives.assert_units_balanced()
    collectives.assert_units_balanced(allow_frozen=True)
    collectives.assert_same_on_all_ranks()

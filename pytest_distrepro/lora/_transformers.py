"""A case on a real transformers model, with PEFT's adapters."""

from itertools import cycle, islice
from typing import Any

import torch
from torch import nn

from pytest_distrepro.lora._case import TRANSFORMERS_NAMES, LoraCase
from pytest_distrepro.lora._geometry import read_config
from pytest_distrepro.lora._reference import Plan, Units, fill_weights, name_units, prepare


def build_transformer(case: LoraCase, plan: Plan, *, sharded: bool) -> nn.Module:
    try:
        import peft
        import transformers
    except ImportError as error:
        raise ImportError(
            f"building {case.model} needs transformers and PEFT ({error}): "
            "pip install transformers peft"
        ) from None

    settings = _settings(case)
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{case.model}: transformers {transformers.__version__} knows no "
            f"model_type {model_type!r}"
        )
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            model: Any = transformers.AutoModelForCausalLM.from_config(
                transformers.AutoConfig.for_model(**settings),
                dtype=torch.float32,
                trust_remote_code=False,
            )
            if case.targets:
                _check_targets_exist(model, case)
                peft.inject_adapter_in_model(case.to_peft(), model)
        buffers = _initial_buffers(model)
    tied = model.get_input_embeddings().weight is model.get_output_embeddings().weight
    prepare(model, _units(model, case), plan, sharded=sharded)
    if tied and not sharded:  # Leaving the meta device unties plain parameters.
        output = model.get_output_embeddings()
        getattr(output, "base_layer", output).weight = model.get_input_embeddings().weight
    for name, value in buffers.items():
        model.get_buffer(name).copy_(value)
    fill_weights(model)
    assert isinstance(model, nn.Module)
    return model


def _settings(case: LoraCase) -> dict[str, Any]:
    depth, vocab = case._geometry.depth, case._geometry.vocab
    settings = read_config(case.model)
    settings.update(num_hidden_layers=depth, vocab_size=vocab, use_cache=False)
    for key, value in settings.items():
        if key.endswith("layer_types") and value:
            settings[key] = list(islice(cycle(value), depth))
    if case.vocab is not None:  # They may lie beyond the smaller vocabulary.
        settings.update(pad_token_id=None, bos_token_id=None, eos_token_id=None)
    return settings


def _initial_buffers(model: Any) -> dict[str, torch.Tensor]:
    """Rotary frequencies and the like, which were not computed on the meta device."""
    for module in model.modules():
        if own := dict(module.named_buffers(recurse=False)):
            for name, buffer in own.items():
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
            model._init_weights(module)
    return dict(model.named_buffers())


def _check_targets_exist(model: nn.Module, case: LoraCase) -> None:
    # PEFT complains only when no target at all is found.
    linear = {
        name.rpartition(".")[2]
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear)
    }
    missing = {TRANSFORMERS_NAMES[matrix] for matrix in case._matrices} - linear
    if missing:
        raise ValueError(
            f"{case.model} has no {', '.join(sorted(missing))} to adapt: "
            f"its linear layers are {', '.join(sorted(linear))}"
        )


def _units(model: Any, case: LoraCase) -> Units:
    decoder = model.get_decoder()
    if not (hasattr(decoder, "layers") and hasattr(decoder, "norm")):
        raise ValueError(
            f"{case.model} is not Llama-style: {type(decoder).__name__} lacks .layers or .norm"
        )
    return name_units(
        model.get_input_embeddings(), decoder.layers, decoder.norm, model.get_output_embeddings()
    )

"""Builds a case on a transformers model with PEFT's adapters, and gives it a loss."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from pytest_distrepro._model import backends
from pytest_distrepro.lora._adapters import Layers
from pytest_distrepro.lora._case import LoraCase
from pytest_distrepro.lora._geometry import Geometry
from pytest_distrepro.lora._outline import ModelError
from pytest_distrepro.lora._reference import Plan, Units, fill_weights, prepare
from pytest_distrepro.lora._skeleton import one_line_errors, skeleton

_AUDIO_SAMPLES = 8000  # Half a second, which leaves enough frames after the usual strides.
_INPUTS = ("input_ids", "pixel_values", "input_features", "input_values")


def build_transformer(case: LoraCase, world_size: int, *, sharded: bool) -> nn.Module:
    layers = adapted(case)
    model = layers.model
    if model.main_input_name not in _INPUTS:
        raise ModelError(f"{case.model} takes {model.main_input_name}, which cannot be made up")
    with one_line_errors(case.model):
        plan = Plan(**case._plan(world_size, _geometry(layers)))
        with torch.random.fork_rng(devices=[]):
            buffers = _initial_buffers(model)
        ties = _ties(model)
        prepare(model, units_of(layers), plan, sharded=sharded)
        if not sharded:  # Leaving the meta device unties plain parameters.
            for name, first in ties.items():
                owner, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(owner), attribute, model.get_parameter(first))
        for name, value in buffers.items():
            model.get_buffer(name).copy_(value)
        fill_weights(model)
    if dist.is_initialized() and backends.named(dist.get_backend()).simulated:
        model.eval()  # Or dropping a layer at random would need a value.
    model.loss_of = _loss
    assert isinstance(model, nn.Module)
    return model


def adapted(case: LoraCase, targets: tuple[str, ...] | None = None) -> Layers:
    """Build a case on the meta device. If `targets` are given, they replace the case's own."""
    layers = Layers(skeleton(case.model, case.depth, case.vocab), case.model)
    known = [part.name for part in layers.parts]
    for name in case._named_units:
        if name not in known:
            raise ModelError(f"{case.model} has no unit {name!r}")
    if targets := targets or tuple(case.targets):
        layers.adapt(case, targets)
    return layers


def units_of(layers: Layers) -> Units:
    units: Units = []
    for part in layers.parts:
        modules = [layers.model.get_submodule(path) for path in part.paths]
        units.append((part.name, modules))
    return units


def _geometry(layers: Layers) -> Geometry:
    """Return the sizes that the step needs: for the batch, and for the expert that routing adds."""
    config = layers.model.config
    dim = getattr(config, "hidden_size", 1)
    mlp_dim = getattr(config, "intermediate_size", None)
    if not isinstance(mlp_dim, int):
        mlp_dim = 4 * dim
    return Geometry(
        depth=1 + max((part.index or 0 for part in layers.parts), default=0),
        dim=dim,
        heads=1,
        kv_heads=1,
        head_dim=dim,
        mlp_dim=mlp_dim,
        vocab=getattr(config, "vocab_size", None) or 256,
    )


def _initial_buffers(model: Any) -> dict[str, Tensor]:
    """Compute the buffers, such as rotary frequencies, which the meta device left empty."""
    for module in model.modules():
        if own := dict(module.named_buffers(recurse=False)):
            for name, buffer in own.items():
                setattr(module, name, torch.zeros_like(buffer, device="cpu"))
            model._init_weights(module)
    return dict(model.named_buffers())


def _ties(model: nn.Module) -> dict[str, str]:
    """Map each further name of a shared parameter to its first name."""
    first = {parameter: name for name, parameter in model.named_parameters()}
    ties = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if name != first[parameter]:
            ties[name] = first[parameter]
    return ties


def _loss(model: Any, tokens: Tensor) -> Tensor:
    """Return the next token's loss, if the model predicts one, and else a made-up loss."""
    inputs = {model.main_input_name: _main_input(model, tokens[:, :-1])}
    if getattr(model.config, "is_encoder_decoder", False):
        inputs["decoder_input_ids"] = tokens[:, :-1]
    output = model(**inputs, return_dict=True)
    scores: Tensor = output.get("logits", output[0]).float()
    if scores.shape == (1, tokens.shape[1] - 1, model.plan.vocab):
        return cross_entropy(scores[0], tokens[0, 1:])
    return scores.sin().mean()  # A plain mean, or one of squares, is constant after a norm.


def _main_input(model: Any, tokens: Tensor) -> Tensor:
    """Make up an input of the kind that the model takes, which differs with the tokens."""
    config = model.config
    match model.main_input_name:
        case "pixel_values":
            size = getattr(config, "image_size", 224)
            if isinstance(size, int):
                size = (size, size)
            shape = (config.num_channels, *size)
        case "input_features":
            shape = (config.num_mel_bins, 2 * config.max_source_positions)
        case "input_values":
            shape = (_AUDIO_SAMPLES,)
        case _:
            return tokens
    steps = torch.arange(torch.Size(shape).numel(), device=tokens.device)
    return (steps * (1 + tokens[0, 0])).float().sin().view(1, *shape)

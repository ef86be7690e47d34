"""Builds any transformers model on the meta device from its config, and finds its units.

Nothing here knows an architecture. It relies on what all of them declare: the Auto classes, the
names that a config maps to `num_hidden_layers`, the embeddings, and `_no_split_modules`.
"""

import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import cycle, islice
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from pytest_distrepro.lora._config import read_config
from pytest_distrepro.lora._outline import EMBEDDING, HEAD, ModelError

_LONGEST_REASON = 300
_STACK_DEPTH = re.compile(r"(num_)?(en|de)coder_layers")
_PER_LAYER = re.compile(r"layer|block")
# These settings say how a model is loaded and run, which has no bearing on FSDP2's messages.
_LOADING = ("auto_map", "quantization_config", "attn_implementation", "_attn_implementation")


class UnitPaths(NamedTuple):
    """A unit, by the paths of its modules."""

    name: str  # It is spelled as in `LoraCase.frozen`.
    paths: tuple[str, ...]
    index: int | None = None  # type: ignore[assignment]  # A block's place in its stack.


@contextmanager
def one_line_errors(model: str) -> Iterator[None]:
    """Turn whatever transformers or PEFT raise at a configuration into a `ModelError`."""
    try:
        yield
    except ModelError:
        raise
    except Exception as error:
        why = " ".join(str(error).split())
        if len(why) > _LONGEST_REASON:
            why = f"{why[:_LONGEST_REASON]}..."
        raise ModelError(f"{model} cannot be built: {type(error).__name__}: {why}") from error


def skeleton(model: str, depth: int | None = None, vocab: int | None = None) -> Any:
    """Build a model with no weights, optionally with another depth or vocabulary."""
    settings = {key: value for key, value in read_config(model).items() if key not in _LOADING}
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"{model}: transformers {transformers.__version__} knows no model_type {model_type!r}"
        )
    with one_line_errors(model):
        config = _parsed(settings)
        if depth or vocab:
            config = _parsed(settings | _resized(config, settings, depth, vocab))
        config.use_cache = False
        for key in _tokens_beyond(config, getattr(config, "vocab_size", None)):
            setattr(config, key, 0)
        with torch.random.fork_rng(devices=[]), torch.device("meta"):
            return _built(config)


def _parsed(settings: dict[str, Any]) -> Any:
    """Make a config object by way of a file, which is how transformers applies its defaults."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(settings))
        return transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _resized(
    config: Any, settings: dict[str, Any], depth: int | None, vocab: int | None
) -> dict[str, Any]:
    """Return the settings that change the depth and vocabulary, under this model's names.

    A list with an entry for each layer is cut or repeated to the new depth. A special token that
    falls outside the new vocabulary becomes token 0.
    """

    def spellings(name: str) -> set[str]:
        return {config.attribute_map.get(name, name)} | ({name} & settings.keys())

    changed: dict[str, Any] = {}
    if vocab:
        changed |= dict.fromkeys(spellings("vocab_size"), vocab)
        changed |= dict.fromkeys(_tokens_beyond(config, vocab), 0)
    if depth:
        stacks = filter(_STACK_DEPTH.fullmatch, config.to_dict())
        changed |= dict.fromkeys([*spellings("num_hidden_layers"), *stacks], depth)
        own = config.num_hidden_layers
        for key, value in settings.items():
            if _PER_LAYER.search(key) and isinstance(value, list) and len(value) == own:
                changed[key] = list(islice(cycle(value), depth))
    return changed


def _tokens_beyond(config: Any, vocab: int | None) -> list[str]:
    """Return the settings that name a special token which such a vocabulary lacks."""
    beyond = []
    for key, value in config.to_dict().items():
        is_token = key.endswith("_token_id") and isinstance(value, int)
        if is_token and vocab and value >= vocab:
            beyond.append(key)
    return beyond


def _built(config: Any) -> Any:
    """Build the model with the head that the config names, or else the likeliest that it has."""
    for name in config.architectures or ():
        named = getattr(transformers, name, None) if "For" in name else None
        if isinstance(config, getattr(named, "config_class", ())):
            return named._from_config(config, dtype=torch.float32)  # type: ignore[union-attr]
    heads = ("CausalLM", "MaskedLM")
    if getattr(config, "is_encoder_decoder", False):
        heads = ("Seq2SeqLM", "SpeechSeq2Seq")
    autos = [getattr(transformers, f"AutoModelFor{head}") for head in heads]
    for auto in autos:
        if type(config) in auto._model_mapping:
            break
    else:
        auto = transformers.AutoModel
    return auto.from_config(config, dtype=torch.float32, trust_remote_code=False)


def parts(model: Any) -> list[UnitPaths]:
    """Return the embedding, the blocks and the head, if the model has them.

    A block is a member of a list whose class the model names in `_no_split_modules`. The head is
    the output layer, together with the norm that follows the last block.
    """
    whole: set[str] = set()
    for module in model.modules():
        whole.update(getattr(module, "_no_split_modules", None) or ())
    paths = {module: path for path, module in model.named_modules()}
    unsplit = _outermost(path for module, path in paths.items() if type(module).__name__ in whole)
    blocks = list(filter(_is_listed, unsplit))
    if not blocks:  # The model does not say, so take what it keeps in lists.
        lists = (nn.ModuleList, nn.ModuleDict)
        for module, path in paths.items():
            if _is_listed(path) and list(module.parameters()) and not isinstance(module, lists):
                blocks.append(path)
        blocks = _outermost(blocks)

    def is_apart(path: str) -> bool:
        return not any(is_within(path, block) or is_within(block, path) for block in blocks)

    def unsplit_around(module: Any) -> str | None:
        """Return the path of the unit that a module would be in, unless that is a block."""
        if not isinstance(module, nn.Module) or not (path := paths.get(module)):
            return None
        for outer in unsplit:
            if is_within(path, outer):
                path = outer
                break
        return path if is_apart(path) else None

    found = [UnitPaths(f"layers.{_index(path)}", (path,), _index(path)) for path in blocks]
    if embedding := unsplit_around(input_embedding(model)):
        found.insert(0, UnitPaths(EMBEDDING, (embedding,)))
    if (output := unsplit_around(model.get_output_embeddings())) and output != embedding:
        norm = _last_norm(model, blocks[-1]) if blocks else ()
        found.append(UnitPaths(HEAD, (*norm, output)))
    return found


def input_embedding(model: Any) -> Any:
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return None


def is_within(path: str, outer: str) -> bool:
    return f"{path}.".startswith(f"{outer}.")


def _is_listed(path: str) -> bool:
    return path.rpartition(".")[2].isdecimal()


def _index(path: str) -> int:
    return int(path.rpartition(".")[2])


def _outermost(paths: Any) -> list[str]:
    """Drop the paths that lie within another. Each module must come before its children."""
    found: list[str] = []
    for path in paths:
        if path and not (found and is_within(path, found[-1])):
            found.append(path)
    return found


def _last_norm(model: nn.Module, last_block: str) -> tuple[str, ...]:
    """Return the path of the norm that follows the blocks, if their stack has just one."""
    owner, _, stack = last_block.rpartition(".")[0].rpartition(".")
    children = dict(model.get_submodule(owner).named_children())
    norms = [name for name, child in children.items() if "Norm" in type(child).__name__]
    order = list(children)
    if len(norms) != 1 or order.index(norms[0]) < order.index(stack) or "emb" in norms[0]:
        return ()
    return (f"{owner}.{norms[0]}".lstrip("."),)

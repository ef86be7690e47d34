"""Reads a transformers config.json, without importing transformers."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

# Real ones are a few kilobytes; a file of weights named by mistake must not be read.
MAX_CONFIG_BYTES = 4 * 2**20
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", re.ASCII)
_WHAT_A_MODEL_IS = (
    "A model is one of tiny, agpt-2b, a transformers config.json, its folder, or a name on the hub"
)


def read_config(model: str) -> dict[str, Any]:
    """Return a language model's settings, from a config.json, its folder, or a name on the hub."""
    path = Path(model).expanduser()
    try:
        if path.is_dir():
            path /= "config.json"
        elif _HUB_NAME.fullmatch(model) and not path.exists():
            path = _from_hub(model)
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}. {_WHAT_A_MODEL_IS}") from None
    if len(data) > MAX_CONFIG_BYTES:
        raise ValueError(f"{path} is over {MAX_CONFIG_BYTES // 2**20} MB, so not a config.json")
    try:
        config = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(config, dict):
        raise ValueError(f"{path} holds a {type(config).__name__}, not a JSON object")
    if "peft_type" in config:
        raise ValueError(f"{path} describes an adapter: name its base model's config.json")
    # A multimodal model nests its language model.
    if isinstance(nested := config.get("text_config"), dict):
        config = nested
    if "hidden_size" not in config and "model_type" not in config:
        raise ValueError(f"{path} has no 'hidden_size' or 'model_type': is it a model's config?")
    return config


@cache
def _from_hub(name: str) -> Path:
    """Return the path of a hub model's config. A cached copy is used, so ranks need no network."""
    try:
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        cached = try_to_load_from_cache(name, "config.json")
        return Path(cached if isinstance(cached, str) else hf_hub_download(name, "config.json"))
    except Exception as error:  # Its errors, and its HTTP client's, have no common base.
        why = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(
            f"cannot read {name}: there is no such file, and the hub gave no config.json"
            f" ({type(error).__name__}: {why}). {_WHAT_A_MODEL_IS}"
        ) from None

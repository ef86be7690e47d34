"""The sizes of a Llama-style model: built in, or read from a transformers config.json."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# Real ones are a few kilobytes; a file of weights named by mistake must not be read.
MAX_CONFIG_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Geometry:
    depth: int
    dim: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_dim: int
    vocab: int
    # As far as the file says: some model types tie them by default.
    tied_embeddings: bool = False

    def shape(self, matrix: str) -> tuple[int, int]:
        """The (out, in) features of a matrix. Its adapter is (r, in) and (out, r)."""
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return {
            "q": (queries, self.dim),
            "k": (keys, self.dim),
            "v": (keys, self.dim),
            "o": (self.dim, queries),
            "gate": (self.mlp_dim, self.dim),
            "up": (self.mlp_dim, self.dim),
            "down": (self.dim, self.mlp_dim),
            "unembed": (self.vocab, self.dim),
        }[matrix]


BUILT_IN = {
    "tiny": Geometry(depth=2, dim=32, heads=4, kv_heads=2, head_dim=8, mlp_dim=88, vocab=128),
    "agpt-2b": Geometry(
        depth=12, dim=2048, heads=16, kv_heads=4, head_dim=128, mlp_dim=11008, vocab=256128
    ),
}


def geometry_of(model: str) -> Geometry:
    """The geometry of a built-in name or of a config.json, without importing transformers."""
    if model in BUILT_IN:
        return BUILT_IN[model]
    config = read_config(model)

    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if value is None:
            raise ValueError(f"{model} has no {key!r}: is it the config of a Llama-style model?")
        if type(value) is not int or value < 1:
            raise ValueError(f"{model}: {key!r} must be a positive integer, not {value!r}")
        return value

    dim, heads = size("hidden_size"), size("num_attention_heads")
    return Geometry(
        depth=size("num_hidden_layers"),
        dim=dim,
        heads=heads,
        kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", dim // heads),
        mlp_dim=size("intermediate_size"),
        vocab=size("vocab_size"),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
    )


def read_config(model: str) -> dict[str, Any]:
    """The language model's settings in a config.json, or in the folder that holds one."""
    path = Path(model).expanduser()
    try:
        if path.is_dir():
            path /= "config.json"
        with path.open("rb") as file:
            data = file.read(MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise ValueError(
            f"cannot read {path}: {error.strerror}. A model is one of {', '.join(BUILT_IN)}, "
            "or the path of a transformers config.json or of its folder"
        ) from None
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
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config

"""The sizes of a Llama-style model: built in, or read from a transformers config.json."""

from dataclasses import dataclass

from pytest_distrepro.lora._config import read_config

_LLAMA_SIZES = (
    *("num_hidden_layers", "hidden_size", "num_attention_heads"),
    *("intermediate_size", "vocab_size"),
)


@dataclass(frozen=True)
class Geometry:
    depth: int
    dim: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_dim: int
    vocab: int
    # This is what the file says. Some model types tie them without saying so.
    tied_embeddings: bool = False

    def shape(self, matrix: str) -> tuple[int, int]:
        """Return the (out, in) features of a matrix. Its adapter is (r, in) and (out, r)."""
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


# A built-in model's modules outside its projections, with their names in transformers' Llama.
SAVEABLE = {
    "tok_embeddings": "embed_tokens",
    "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    "norm": "norm",
    "output": "lm_head",
}


def geometry_of(model: str) -> Geometry | None:
    """Return a model's sizes, or None if its config does not give them under Llama's names."""
    if model in BUILT_IN:
        return BUILT_IN[model]
    config = read_config(model)
    sizes = {}
    for key in (*_LLAMA_SIZES, "num_key_value_heads", "head_dim"):
        value = config.get(key)
        if type(value) is int and value > 0:
            sizes[key] = value
        elif isinstance(value, str):
            raise ValueError(f"{model}: {key!r} must be a positive integer, not {value!r}")
    if not sizes.keys() >= {*_LLAMA_SIZES}:
        return None
    dim, heads = sizes["hidden_size"], sizes["num_attention_heads"]
    return Geometry(
        depth=sizes["num_hidden_layers"],
        dim=dim,
        heads=heads,
        kv_heads=sizes.get("num_key_value_heads", heads),
        head_dim=sizes.get("head_dim", dim // heads),
        mlp_dim=sizes["intermediate_size"],
        vocab=sizes["vocab_size"],
        tied_embeddings=bool(config.get("tie_word_embeddings")),
    )

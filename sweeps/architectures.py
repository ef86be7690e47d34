"""Searches a tiny model of each architecture: python sweeps/architectures.py [MODEL_TYPE...]

Each search is of a healthy step, so it must run its cases and find nothing.
"""

import json
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from unittest.mock import patch

from pytest_distrepro import cli
from pytest_distrepro._commands import search
from pytest_distrepro._launch.launcher import Launcher

# Between them: fused projections, Conv1D, experts, tied embeddings, encoders and decoders.
NAMED = (
    *("llama", "phi3", "mixtral", "gpt2", "qwen2", "qwen3_moe", "gemma2", "gemma3_text"),
    *("t5", "bart", "gpt_neox", "falcon", "opt", "bloom", "bert", "deepseek_v3"),
)
_WIDTHS = "hidden_size n_embd d_model dim embedding_size word_embed_proj_dim"
_INNER = (
    "intermediate_size d_ff ffn_dim n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size"
    " moe_intermediate_size shared_expert_intermediate_size hidden_dim intermediate_size_mlp"
)
_HEADS = (
    "num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads"
    " num_key_value_heads"
)
_EXPERTS = "num_experts num_local_experts n_routed_experts"
_HEAD_WIDTHS = "head_dim d_kv qk_nope_head_dim qk_rope_head_dim v_head_dim rotary_dim"
SMALL = {
    **dict.fromkeys(_WIDTHS.split(), 32),
    **dict.fromkeys(_INNER.split(), 48),
    **dict.fromkeys([*_HEADS.split(), *_EXPERTS.split()], 4),
    **dict.fromkeys([*_HEAD_WIDTHS.split(), "q_lora_rank", "kv_lora_rank"], 8),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    "num_experts_per_tok": 2,
    "vocab_size": 101,
}
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers num_decoder_layers"


def tiny_config(model_type, depth=2):
    """Only the sizes are given, so the rest is as transformers has it by default."""
    import transformers

    defaults = transformers.AutoConfig.for_model(model_type).to_dict()
    depths = dict.fromkeys([*_DEPTHS.split(), "encoder_layers", "decoder_layers"], depth)
    sizes = SMALL | depths if depth else SMALL
    return {"model_type": model_type} | {key: sizes[key] for key in sizes if key in defaults}


def write_config(folder, model_type, depth=2):
    path = folder / f"{model_type}.json"
    path.write_text(json.dumps(tiny_config(model_type, depth)))
    return path


def searched(launcher, folder, model_type, *options):
    """The exit status, the result if there is one, and the last line of standard error."""
    arguments = [f"--model={write_config(folder, model_type)}", f"--out={folder}", *options]
    with (
        patch.object(search, "launch", lambda work, multinode: work(launcher)),
        redirect_stdout(StringIO()) as out,
        redirect_stderr(StringIO()) as err,
    ):
        status = cli.main(["search", "--json", "--allow-frozen", "--no-reproducers", *arguments])
    return status, json.loads(out.getvalue() or "{}"), err.getvalue().strip().rpartition("\n")[2]


if __name__ == "__main__":
    statuses = []
    with tempfile.TemporaryDirectory() as scratch, Launcher() as shared:
        for name in sys.argv[1:] or NAMED:
            options = "--examples=4", "--seed=0", "--ranks=2,3"
            status, found, last_line = searched(shared, Path(scratch), name, *options)
            outcomes = [row["outcome"] for row in found.get("rows", ())]
            failures = [each["message"] for each in found.get("failures", ())]
            print(f"{name:16} status {status}  {outcomes or last_line}", *failures, flush=True)
            statuses.append(status)
    sys.exit(any(statuses))

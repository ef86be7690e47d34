"""Takes a step with each causal language model: python sweeps/causal_models.py [MODEL_TYPE...]

Each model of transformers is built at a tiny size, and takes one step of AdamW on the CPU. If that
works, it must take the same step on a virtual GPU with the same loss: in float32, in bfloat16, and
under autocast to float16.
"""

import copy
import multiprocessing
import os
import sys
import warnings
from collections import defaultdict

from architectures import SMALL, tiny_config

from pytest_distrepro import _virtual

AGREES, FAILS, NO_STEP = "agree", "fail", "take no step on the CPU"
MOST_PARAMETERS = 20_000_000  # Some have sizes that `tiny_config` does not know.
# Further settings, for the models that `tiny_config` leaves large or inconsistent.
NARROW = SMALL | {
    **dict.fromkeys(["emb_dim", "embed_dim", "out_hidden_size", "output_dim", "mlp_dim"], 32),
    **dict.fromkeys(["mamba_n_heads", "n_mamba_heads", "linear_num_key_heads"], 4),
    "linear_num_heads": 4,
    **dict.fromkeys(["linear_num_value_heads", "swa_num_key_value_heads"], 4),
    **dict.fromkeys(["mamba_d_head", "mamba_headdim", "global_head_dim"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "mamba_d_state"], 8),
    **dict.fromkeys(["head_dim", "linear_head_dim", "hidden_size_per_layer_input"], 16),
    **dict.fromkeys(["vocab_size_per_layer_input", "encoder_hash_byte_group_vocab"], 101),
    **dict.fromkeys(["num_experts_per_token", "top_k_experts"], 2),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id"], 1),
    "is_decoder": True,
}
OWN_SETTINGS = {
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "lfm2_moe": {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]},
    "mamba2": {"n_groups": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zamba2": {"attention_hidden_size": 64, "attention_head_dim": 16},
    "zaya": {"num_experts_per_tok": 1},
}
PATIENCE = 300  # Seconds for one model.


def loss_of_a_step(model, device, dtype, autocast=None):
    import torch

    model = copy.deepcopy(model).to(device, dtype).eval()  # No dropout, so that losses compare.
    tokens = torch.arange(3, 19, device=device).view(2, 8)
    with torch.autocast(device, autocast, enabled=autocast is not None):
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    torch.optim.AdamW(model.parameters()).step()
    return loss.item()


def narrowed(settings):
    """Return a config's settings with small sizes, also in the configs within it."""
    small = {}
    for name, value in settings.items():
        if isinstance(value, dict):
            small[name] = narrowed(value)
        elif name in NARROW and isinstance(value, int):
            small[name] = NARROW[name]
        else:
            small[name] = value
    return small


def tiny_model(model_type, *, keeps_depth):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = tiny_config(model_type)
    if keeps_depth:
        settings = narrowed(AutoConfig.for_model(model_type).to_dict() | tiny_config(model_type, 0))
        settings |= OWN_SETTINGS.get(model_type, {})
    config = AutoConfig.for_model(**settings)
    for name in ("pad_token_id", "bos_token_id", "eos_token_id"):
        if isinstance(getattr(config, name, None), int):
            setattr(config, name, 1)
    with torch.device("meta"):
        size = AutoModelForCausalLM.from_config(config).num_parameters()
    if size > MOST_PARAMETERS:
        raise ValueError(f"it has {size} parameters")
    return AutoModelForCausalLM.from_config(config)


def judge(model_type, *, keeps_depth):
    import torch

    torch.manual_seed(0)
    outcome = NO_STEP, ""
    for dtype, autocast, tolerance in (
        (torch.float32, None, 1e-3),
        (torch.bfloat16, None, 3e-2),
        (torch.float32, torch.float16, 3e-2),
    ):
        try:
            model = tiny_model(model_type, keeps_depth=keeps_depth)
            expected = loss_of_a_step(model, "cpu", dtype, autocast)
        except Exception as error:
            return outcome[0], repr(error)
        try:
            got = loss_of_a_step(model, "cuda", dtype, autocast)
        except Exception as error:
            return FAILS, f"{autocast or dtype}: {error!r}"
        if not abs(got - expected) <= tolerance * abs(expected):
            return FAILS, f"{autocast or dtype}: the loss is {got}, not {expected}"
        outcome = AGREES, ""
    return outcome


def judge_at_some_size(model_type):
    """Two layers are quickest, but some models list the kind of each layer that they have."""
    outcome = judge(model_type, keeps_depth=False)
    if outcome[0] == NO_STEP:
        return judge(model_type, keeps_depth=True)
    return outcome


def judge_in_a_fork(model_type):
    """A failed kernel spoils its process, so each model gets its own."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    worker = multiprocessing.get_context("fork").Process(
        target=lambda: theirs.send(judge_at_some_size(model_type))
    )
    worker.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(PATIENCE) else (FAILS, "it did not end")
    except EOFError:
        return FAILS, "the process died"
    finally:
        worker.kill()
        worker.join()


def main():
    import torch._dynamo  # noqa: F401  The forks need these, and import them only once this way.
    import transformers.models.llama.modeling_llama
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    by_outcome = defaultdict(list)
    for model_type in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        outcome, reason = judge_in_a_fork(model_type)
        by_outcome[outcome].append(model_type)
        if outcome != AGREES:
            print(f"{model_type}: {outcome}: {' '.join(reason.split())[:200]}", flush=True)
    print(", ".join(f"{len(by_outcome[each])} {each}" for each in (AGREES, FAILS, NO_STEP)))
    return bool(by_outcome[FAILS])


if __name__ == "__main__":
    if _virtual.CARDS_VARIABLE not in os.environ:
        quiet = {
            "HF_HUB_OFFLINE": "1",
            "OMP_NUM_THREADS": "1",
            "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
        }
        variables = os.environ | quiet | _virtual.variables(1, os.environ, print)
        os.execve(sys.executable, [sys.executable, *sys.argv], variables)
    sys.exit(main())

import json
import pickle
import sys
from dataclasses import replace

import pytest
import torch

from pytest_distrepro import lora
from pytest_distrepro.lora import LoraCase
from pytest_distrepro.lora._config import MAX_CONFIG_BYTES
from pytest_distrepro.lora._geometry import BUILT_IN, geometry_of

CONFIG = {
    "model_type": "llama",
    "hidden_size": 32,
    "intermediate_size": 88,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 2,
    "vocab_size": 128,
}


@pytest.fixture
def config(tmp_path):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(CONFIG))
    return path


def gradients(case, **options):
    model = lora.build(case, sharded=False)
    lora.train_step(model, **options)
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


@pytest.mark.parametrize(
    "targets",
    ["attn,mlp", " mlp, attn,", ["mlp", "attn"], {"attn", "mlp", "q"}, "attn gate_proj up down"],
)
def test_spellings_of_targets_are_one_case(targets):
    assert {LoraCase(targets=targets), LoraCase()} == {LoraCase(r=8, targets=("attn", "mlp"))}


def test_repr_is_short_and_round_trips():
    case = LoraCase(r=1, targets="v,q", frozen=["norm,output", "layers.0"], adapter_layers={1})
    assert repr(case) == (
        "LoraCase(r=1, targets=('q', 'v'), adapter_layers=(1,), "
        "frozen=('layers.0', 'norm, output'))"
    )
    assert eval(repr(case)) == pickle.loads(pickle.dumps(case)) == case


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ({"r": 0}, "r must be an integer"),
        ({"r": True}, "r must be an integer"),
        ({"world_size": "8"}, "world_size must be an integer"),
        ({"depth": 10**9}, "at most 1024"),
        ({"mixed_precision": "no"}, "True or False"),
        ({"targets": "attention"}, "unknown target 'attention'"),
        ({"targets": None}, "targets must be a tuple"),
        ({"adapter_layers": []}, "adapter_layers is empty"),
        ({"adapter_layers": [2]}, "no layers.2 in a model of depth 2"),
        ({"frozen": "head"}, "unknown unit 'head'"),
        ({"frozen": "layers.0", "depth": 1}, "nothing to train"),
        ({"replicas": 3, "world_size": 8}, "does not divide"),
        ({"routing": "moe"}, "routing must be"),
        ({"routing": "adapter", "targets": ()}, "needs LoRA targets"),
        ({"model": "agpt2b"}, "cannot read agpt2b.*tiny, agpt-2b"),
    ],
)
def test_bad_axes_name_their_cause(axes, message):
    with pytest.raises(ValueError, match=message):
        LoraCase(**axes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("settings", [CONFIG, {"model_type": "llava", "text_config": CONFIG}])
def test_geometry_is_read_from_a_file_or_its_folder(config, encoding, settings):
    config.write_text(json.dumps(settings, indent=2), encoding=encoding, newline="\r\n")
    assert geometry_of(str(config)) == geometry_of(str(config.parent)) == BUILT_IN["tiny"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        ("[]", "not a JSON object"),
        (" " * (MAX_CONFIG_BYTES + 1), "over 4 MB"),
        ('{"peft_type": "LORA"}', "describes an adapter"),
        ('{"n_embd": 768}', "has no 'hidden_size'"),
        (json.dumps(CONFIG | {"vocab_size": "128"}), "'vocab_size' must be a positive integer"),
    ],
    ids=range(7),
)
def test_bad_configs_name_their_cause(config, text, message):
    config.write_text(text)
    with pytest.raises(ValueError, match=message):
        LoraCase(model=config)


def test_geometry_gives_the_shapes_of_the_real_matrices():
    model = lora.build(LoraCase(targets=()), sharded=False)
    block = model.layers[0]
    matrices = dict(block.attn.named_children(), **dict(block.mlp.named_children()))
    for name, linear in (matrices | {"unembed": model.output}).items():
        assert BUILT_IN["tiny"].shape(name) == linear.weight.shape


def test_only_the_chosen_adapters_train_and_both_matrices_get_gradients():
    grads = gradients(
        LoraCase(targets="k,unembed", depth=3, adapter_layers=[0, 2], frozen="layers.2")
    )
    assert set(grads) == {
        f"{module}.lora_{side}.weight" for module in ("layers.0.attn.k", "output") for side in "AB"
    }
    assert all(grad.abs().sum() > 0 for grad in grads.values())


def test_results_neither_depend_on_nor_disturb_the_global_random_state():
    first = gradients(LoraCase())
    torch.rand(1)
    state = torch.get_rng_state()
    torch.testing.assert_close(gradients(LoraCase(activation_checkpointing=True)), first)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_unsharded_step_averages_the_batches_of_all_ranks():
    case = LoraCase(world_size=2, accumulation=2)
    zero, one = (gradients(case, ranks=[rank]) for rank in range(2))
    assert not any(torch.allclose(zero[name], one[name]) for name in zero)
    torch.testing.assert_close(gradients(case), {n: (zero[n] + one[n]) / 2 for n in zero})


def test_steps_lower_the_loss():
    model = lora.build(LoraCase(), sharded=False)
    assert lora.train_step(model) > lora.train_step(model)


@pytest.mark.parametrize(("routing", "skipped"), [("adapter", "attn.q."), ("expert", "expert.")])
def test_only_the_last_rank_skips_a_route(routing, skipped):
    case = LoraCase(targets="attn" if routing == "adapter" else (), world_size=3, routing=routing)
    first, middle, last = (set(gradients(case, ranks=[rank])) for rank in range(3))
    assert first == middle
    assert first - last == {name for name in first if f"layers.0.{skipped}" in name} != set()


def test_misuse_of_build_and_train_step_is_explained():
    with pytest.raises(RuntimeError, match=r"pytest\.mark\.dist"):
        lora.build(LoraCase())
    with pytest.raises(TypeError, match=r"from lora\.build"):
        lora.train_step(torch.nn.Linear(1, 1))


def test_missing_libraries_are_named(config, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    with pytest.raises(ImportError, match="pip install transformers peft"):
        lora.build(LoraCase(model=config), sharded=False)
    with pytest.raises(ImportError, match="pip install peft"):
        LoraCase().to_peft()


@pytest.mark.parametrize("targets", ["attn,mlp", "v,unembed", "unembed", ()])
def test_peft_trains_the_same_shapes_as_the_built_in_model(config, targets):
    case = LoraCase(r=3, targets=targets, depth=3, vocab=50, adapter_layers=[1])
    state = torch.get_rng_state()
    ours, theirs = gradients(case), gradients(replace(case, model=config))
    assert sorted(g.shape for g in theirs.values()) == sorted(g.shape for g in ours.values())
    assert all(grad.abs().sum() > 0 for grad in theirs.values())
    assert torch.equal(torch.get_rng_state(), state)


def test_a_model_without_a_target_is_refused(config):
    config.write_text(json.dumps(CONFIG | {"model_type": "phi3"}))
    with pytest.raises(ValueError, match="has no k_proj, q_proj, v_proj to adapt"):
        lora.build(LoraCase(model=config, targets="q,k,v", vocab=64), sharded=False)

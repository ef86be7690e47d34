"""Searches of transformers' own models. `sweeps/architectures.py` has more of them."""

import pytest
from architectures import searched


@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("phi3", "--targets=qkv_proj --dora=on"),
        ("mixtral", "--targets=all-linear"),
        ("gpt2", "--targets=c_attn --modules-to-save=ln_f"),
        ("t5", "--targets=attn,mlp"),
    ],
)
def test_a_healthy_step_passes(model_type, options, launcher, tmp_path):
    status, found, said = searched(launcher, tmp_path, model_type, "--grid", *options.split())
    assert (status, [row["outcome"] for row in found["rows"]]) == (0, ["pass"]), said


def test_a_routing_bug_is_found_in_any_model(launcher, tmp_path):
    status, found, _ = searched(launcher, tmp_path, "gpt2", "--grid", "--routing=adapter")
    assert (status, [row["outcome"] for row in found["rows"]]) == (1, ["mismatch"])


def test_a_target_that_matches_nothing_is_no_finding(launcher, tmp_path):
    status, found, said = searched(launcher, tmp_path, "phi3", "--targets=q_proj")
    assert (status, found) == (2, {})
    assert "has no q_proj to adapt: its linear layers are down_proj, gate_up_proj" in said

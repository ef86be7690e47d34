"""Incident 1 (saforem2/ezpz#239): what FSDP2 sends in a LoRA model's backward pass.

Shows: with `attn,mlp` adapters, the embedding and `[norm, output]` are wholly frozen, so backward
gathers them again and has nothing to reduce-scatter. That is the same on every rank.

Does not show: the hang. The imbalance is there in runs that train, too. The hang was in a network
plugin, which gloo does not use; test_lora_hang.py is about that.
"""

import pytest

from pytest_distrepro import ImbalanceError, lora

pytestmark = pytest.mark.dist(min_ranks=2)


def step(**axes):
    lora.train_step(lora.build(lora.LoraCase(**axes)))


def test_frozen_units_are_gathered_and_never_scattered(collectives):
    step(depth=12)
    assert collectives.backward.counts == {"all_gather": 14, "reduce_scatter": 12}
    assert collectives.units["layers.0"].backward.counts == {"all_gather": 1, "reduce_scatter": 1}
    for frozen in ("tok_embeddings", "norm, output"):
        assert collectives.units[frozen].backward.counts == {"all_gather": 1}
    collectives.assert_same_on_all_ranks()
    collectives.assert_units_balanced(allow_frozen=True)
    with pytest.raises(ImbalanceError, match="frozen"):
        collectives.assert_units_balanced()


def test_keeping_frozen_units_gathered_restores_the_balance(collectives):
    step(depth=12, keep_frozen_gathered=True)
    assert collectives.backward.counts == {"all_gather": 12, "reduce_scatter": 12}
    collectives.assert_units_balanced()


@pytest.mark.parametrize("r", [8, 17, 18])
def test_the_pattern_is_the_same_whether_r_hung_or_trained(r, collectives):
    step(depth=6, r=r)
    assert collectives.backward.pattern == "AAARARARARARAR"
    collectives.assert_same_on_all_ranks()


def test_with_nothing_frozen(collectives):
    step(depth=6, targets=())
    assert collectives.backward.pattern == "AARARARARARARARR"
    collectives.assert_units_balanced()


def test_units_frozen_by_hand_do_the_same_without_lora(collectives):
    step(depth=6, targets=(), frozen=("tok_embeddings", "norm, output"))
    assert collectives.backward.pattern == "AAARARARARARAR"
    collectives.assert_units_balanced(allow_frozen=True)


def test_unembed_makes_the_last_unit_trainable(collectives):
    step(depth=6, targets=("attn", "mlp", "unembed"))
    assert collectives.units["norm, output"].backward.pattern == "AR"
    assert collectives.backward.counts == {"all_gather": 8, "reduce_scatter": 7}

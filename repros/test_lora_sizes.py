"""Incident 1 (saforem2/ezpz#239): the size of a block's reduce-scatter in `agpt-2b`.

Shows: the sizes in the watchdog's logs, from running FSDP2 at full width in a simulated world.
FSDP2 pads dimension 0 to a multiple of the world size, which is why `r=17` is far from `r=16`.

Does not show: which of them hang. Nothing is sent in a simulation.
"""

import pytest

from pytest_distrepro import lora


@pytest.mark.dist(ranks=lambda world_size: world_size, backend="fake")
@pytest.mark.parametrize(
    ("world_size", "targets", "r", "numel_in", "numel_out"),
    [
        (8, "attn", 16, 212992, 26624),
        (8, "attn,mlp", 8, 419840, 52480),
        (8, "attn,mlp", 16, 839680, 104960),
        (8, "attn,mlp", 17, 1055232, 131904),
        (8, "attn,mlp", 18, 1084416, 135552),
        (8, "attn,mlp", 32, 1679360, 209920),
        (24, "attn,mlp", 8, 793344, 33056),
        (24, "attn,mlp", 17, 1056864, 44036),
    ],
)
def test_a_blocks_reduce_scatter(world_size, targets, r, numel_in, numel_out, collectives):
    case = lora.LoraCase(model="agpt-2b", depth=1, r=r, targets=targets, world_size=world_size)
    lora.train_step(lora.build(case))
    (scatter,) = [record for record in collectives if record.op == "reduce_scatter"]
    assert (scatter.unit, scatter.numel_in, scatter.numel_out) == ("layers.0", numel_in, numel_out)

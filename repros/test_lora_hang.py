"""Incident 1 (saforem2/ezpz#239) at full size: `agpt-2b` on 8 GPUs.

Shows: whether this cluster has the fault. On two nodes with aws-ofi-nccl 1.6.0, `r=8` and `r=17`
hung and `r=18` trained; a hang fails here as a `transport_stall`. Span two nodes with
`--dist-multinode`, and compare with `--dist-repeat=6 --dist-arm=socket:NCCL_NET=Socket`.

Does not show: anything on one node, where NCCL needs no network. It skips unless 8 ranks each have
a real card: the model fits neither a shared one nor the memory behind virtual ones.
"""

import pytest

from pytest_distrepro import lora

pytestmark = [
    pytest.mark.skipif(
        f"config.getoption({option!r}) or config.getini({option!r})",
        reason="needs a real GPU for each of 8 ranks",
    )
    for option in ("dist_virtual_gpus", "dist_share_gpus")
]


@pytest.mark.dist(ranks=8, min_ranks=8, backend="nccl", timeout=300)
@pytest.mark.parametrize("r", [8, 17, 18])
def test_ten_steps(r, collectives):
    model = lora.build(lora.LoraCase(model="agpt-2b", r=r, world_size=8))
    for _ in range(10):
        assert lora.train_step(model).isfinite()
    assert collectives.backward.counts == {"all_gather": 140, "reduce_scatter": 120}
    collectives.assert_same_on_all_ranks()

"""One training step of LoRA under FSDP2, on 2 ranks.

unit_imbalance: all-gathered in backward with no reduce-scatter: norm, output (frozen);
tok_embeddings (frozen)

  unit, in backward  all-gathers  reduce-scatters
  tok_embeddings     1            0                frozen
  layers.0           1            1
  norm, output       1            0                frozen

  A frozen unit has nothing to reduce-scatter, which is no hang while all ranks agree.
  Keep it gathered with reshard_after_forward=False, or pass allow_frozen=True.

Written with pytest-distrepro 0.1.0, torch 2.14.1+cu130, NCCL 2.30.7, Python 3.11.7. The
ranks had NCCL_SOCKET_IFNAME=lo.
"""

import pytest
from pytest_distrepro import faults, lora


@pytest.mark.dist(
    ranks=2,
    backend="gloo",
    timeout=60,
    seed=7,
    faults=[faults.stall(op="reduce_scatter", numel=range(448, 449))],
)
def test_lora_unit_imbalance_r1_on_2_ranks(collectives):
    case = lora.LoraCase(r=1, targets=("attn",), world_size=2, depth=1)
    lora.train_step(lora.build(case))
    collectives.assert_units_balanced()


# distrepro reproducer, format 1, checksum 5caf0c9d96cd6bb9

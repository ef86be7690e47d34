"""One training step of LoRA under FSDP2, on 2 ranks.

transport_stall: all 2 ranks joined the reduce_scatter, and none finished it (no
progress for 0.1 s)

  group default, collective #7
  ranks 0-1  reduce_scatter float32[448 -> 224] avg unit layers.0
      lora/_reference.py:296  loss.backward()

  Injected on ranks 0-1: faults.stall(op='reduce_scatter', numel=range(448, 449)).
  The calls agree, so suspect the network, its NCCL plugin or a device. Try
  NCCL_NET=Socket, another NCCL version or other nodes, several times each.

  ranks 0-1, main thread
    lora/__init__.py:48          train_step  return _reference.train_step(model, ranks)
    lora/_reference.py:296       train_step  loss.backward()
    python3.11/threading.py:629  wait        signaled = self._cond.wait(timeout)
    python3.11/threading.py:327  wait        waiter.acquire()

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
def test_lora_transport_stall_r2_on_2_ranks(collectives):
    case = lora.LoraCase(r=2, targets=("attn",), world_size=2, depth=1)
    lora.train_step(lora.build(case))


# distrepro reproducer, format 1, checksum 419e062b1215829a

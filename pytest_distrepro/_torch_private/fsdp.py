"""The places in FSDP1 and FSDP2 at which the recorder puts its hooks.

Importing FSDP brings in DTensor and sympy, which takes a quarter as long as importing torch. So
this module is imported only once the program has imported FSDP itself.
"""

from __future__ import annotations

from torch.distributed.fsdp import FullyShardedDataParallel, _flat_param, _runtime_utils
from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fsdp_state

STATE = _fsdp_state.FSDPState  # What `fully_shard` attaches to a module.
UNIT = _fsdp_param_group.FSDPParamGroup
UNIT_REDUCE = _fsdp_param_group, "foreach_reduce"
UNITS_END_BACKWARD = STATE, "_root_post_backward_final_callback"

FLAT_WRAPPER = FullyShardedDataParallel
FLAT_UNIT = _flat_param.FlatParamHandle
FLAT_UNITS_START = _runtime_utils, "_share_state_and_init_handle_attrs"
FLAT_UNIT_REDUCES = (_runtime_utils, "_reduce_grad"), (_runtime_utils, "_reduce_grad_no_shard")
FLAT_UNITS_END_BACKWARD = _runtime_utils, "_post_backward_final_callback"

"""The private torch names that the recorder needs.

They come in this order: how a hook is put in place, the `c10d::` operators, tensors, process
groups, and the units of FSDP and DDP. A *unit* is what FSDP gathers and reduces in one message. It
is an `FSDPParamGroup` in FSDP2, and a `FlatParamHandle` in FSDP1, which is called "flat" here.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterator
from importlib import import_module
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch._C._dynamo import eval_frame
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed import distributed_c10d as c10d
from torch.distributed import utils
from torch.nn.parallel import distributed as ddp
from torch.utils import _device

Function = Callable[..., Any]

in_backward_task: Callable[[], int] = torch._C._current_graph_task_id  # -1 outside a backward.
MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
C10D_FILES = (c10d.__file__, c10d.__file__.replace("distributed_c10d", "c10d_logger"))
# A call passes through these under `torch.set_default_device` and other function modes.
FUNCTION_MODE_FILES = (torch.overrides.__file__, _device.__file__)
DDP_FILE: str = ddp.__file__
RUN_BACKWARD = "_engine_run_backward"  # The last Python function before the autograd engine.
_RENDEZVOUS = import_module("torch.distributed.rendezvous")
_WAITING_FILES = (*C10D_FILES, DDP_FILE, _RENDEZVOUS.__file__, utils.__file__)

BELOW_RECORDER = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_REQUIRES_GRAD = attrgetter("sharded_param.requires_grad")
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
with torch.inference_mode(False):
    _NO_DATA = torch.empty(0, device="cpu")
_libraries: list[torch.library.Library] = []  # A kernel lasts as long as its library.

# Where `wrap` can put a hook: the owner and the attribute.
NEW_GROUP = c10d, "_new_process_group_helper"
NEW_STORE = _RENDEZVOUS, "_create_c10d_store"
COLLECT_FUTURES = torch._C, "_collect_all"
FUTURE = torch._C.Future
BACKEND = torch._C._distributed_c10d.Backend  # What a process group hands each call to.
OPEN_BATCH = c10d, "_check_p2p_op_list"  # Each `batch_isend_irecv` calls it first.
START_COALESCING = dist.ProcessGroup, "_start_coalescing"
END_COALESCING = dist.ProcessGroup, "_end_coalescing"
DDP_SYNC_STATES = ddp, "_sync_module_states"


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    """Keep torch.compile from tracing our code, which would add graph breaks."""
    actions = eval_frame._FrameAction
    strategy = eval_frame._FrameExecStrategy(actions.SKIP, actions.SKIP)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)


def wrap(owner: Any, name: str, make_wrapper: Callable[[Function], Function]) -> None:
    """Replace a function or method with the wrapper that `make_wrapper` makes of it."""
    original = getattr(owner, name)
    wrapper = functools.update_wrapper(make_wrapper(original), original)
    hide_from_dynamo(wrapper)
    if not inspect.isfunction(original):
        # Dynamo breaks the graph at a C++ method. It must not trace into the wrapper either.
        vars(wrapper)["_torchdynamo_disable"] = True
    setattr(owner, name, wrapper)


def c10d_operators() -> Iterator[tuple[str, Any]]:
    """Yield the name and the overload of each `c10d::` operator.

    They are listed at run time, because each torch release adds some.
    """
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d":
            yield name, getattr(torch.ops.c10d, name).default


def argument_names(operator: Any) -> list[str]:
    return [argument.name for argument in operator._schema.arguments]


def argument_defaults(operator: Any) -> tuple[Any, ...]:
    return tuple(argument.default_value for argument in operator._schema.arguments)


def intercept(operator: Any, kernel: Callable[..., Any]) -> None:
    """Run `kernel(keyset, *args)` for every call of an operator, from any thread or language."""
    namespace, _, name = operator.name().partition("::")
    _libraries.append(torch.library.Library(namespace, "IMPL"))
    hide_from_dynamo(kernel)
    _libraries[-1].impl(name, kernel, "BackendSelect", with_keyset=True)


def redispatcher(operator: Any) -> Function:
    """Return the function that runs an operator's kernel for a set of dispatch keys."""
    redispatch: Function = operator._handle.redispatch_boxed
    return redispatch


def wait_tensor_operator() -> Any:
    """Return the operator by which functional collectives and compiled code wait for a call."""
    return torch.ops._c10d_functional.wait_tensor.default


def is_weightless(tensor: torch.Tensor) -> bool:
    """Return whether a tensor has a shape and no data."""
    return tensor.is_meta or isinstance(tensor, FakeTensor)


def version_counter(tensor: torch.Tensor, others: list[torch.Tensor]) -> torch.Tensor | None:
    """Return an empty tensor that shares this one's version counter, unseen by any mode.

    Return None unless the tensor fills its storage, and shares it with none of the `others`.
    """
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if not all(map(_is_plain, [tensor, *others])) or tensor.is_inference():
            return None
        storage = tensor.untyped_storage()
        if tensor.nbytes != storage.nbytes():
            return None
        if any(other.untyped_storage() is storage for other in others):
            return None
        counter = tensor.detach()
        counter.data = _NO_DATA  # Setting `data` keeps the version counter.
        return counter


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = type(tensor) in _PLAIN_TENSORS and tensor.layout is torch.strided
    return is_dense and (tensor.is_cpu or tensor.is_cuda)


def version_of(counter: torch.Tensor) -> int:
    """Return how often the tensor behind a `version_counter` has been written in place."""
    with torch._C.DisableTorchFunction():
        return counter._version


def compiled_code_may_wait() -> bool:
    """Return whether a compiled graph may wait for eager calls, through their tensors alone."""
    return torch._C._distributed_c10d._allow_inflight_collective_as_graph_input()


def work_methods(owner: type) -> list[str]:
    """Return the methods of a process group or a backend that issue a call and give its `Work`."""
    names = []
    for name, method in vars(owner).items():
        signatures = getattr(method, "__doc__", None) or ""  # pybind11 writes them there.
        returns_work = re.search(r"-> \S*Work$", signatures, re.MULTILINE)
        if returns_work and name != END_COALESCING[1]:
            names.append(name)
    return names


def after_backward(callback: Callable[[], None]) -> None:
    """Run the callback once the backward pass under way is over, or now if there is none."""
    if in_backward_task() == -1:
        callback()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


def destroys_world(frame: FrameType | None) -> bool:
    """Return whether a frame is below a `destroy_process_group` that ends every group."""
    while frame and frame.f_code is not c10d.destroy_process_group.__code__:
        frame = frame.f_back
    return frame is not None and frame.f_locals.get("pg") is dist.group.WORLD


def default_store() -> Any:
    return c10d._get_default_store()


def is_capturing() -> bool:
    """Return whether the current stream is capturing a CUDA graph."""
    return torch._C._cuda_isCurrentStreamCapturing()


def group_of_backend(backend: Any) -> Any:
    """Return the process group that has this backend, or None if the backend stands alone."""
    for process_group in list(c10d._world.pg_map):
        for device in process_group._device_types:
            if process_group._get_backend(device) is backend:
                return process_group
    return None


def waits_in_cpp(code: CodeType) -> bool:
    """Return whether this function of torch's calls C++ code that waits for other ranks."""
    return code.co_filename in _WAITING_FILES or code.co_name == RUN_BACKWARD


def source_of(work: Any) -> int:
    """Return the group rank that a finished receive heard from."""
    return int(work._source_rank())


def unit_name(unit: Any) -> str:
    """Return the name of an FSDP2 unit's module within the model. The root's is empty."""
    return unit._module_fqn or ""


def unit_group(unit: Any) -> str | None:
    """Return torch's name for the group that a unit is sharded over, if it is sharded."""
    if hasattr(unit, "flat_param"):
        return str(unit.process_group.group_name)
    group = getattr(unit.mesh_info, "shard_process_group", None)
    return group.group_name if group else None


def same_model(unit: Any, other: Any) -> bool:
    """Return whether two FSDP2 units have one root, with which they then share their streams."""
    return type(other) is type(unit) and unit.comm_ctx is other.comm_ctx


# The next two run for every collective of FSDP2, so they avoid generators and `Enum.name`.


def unit_runs_forward(unit: Any) -> bool:
    return bool(unit._training_state._name_ == "FORWARD")


def unit_is_frozen(unit: Any) -> bool:
    return not any(map(_REQUIRES_GRAD, unit.fsdp_params))


def unit_syncs_gradients(unit: Any) -> bool:
    """Return whether a backward pass will reduce the unit's gradients, or only accumulate them."""
    return bool(unit.reduce_grads)


def flat_handle(wrapper: Any) -> Any:
    """Return the unit of an FSDP1 wrapper, or None if the wrapper has no parameters of its own."""
    return wrapper._handle


def flat_unit_syncs_gradients(wrapper: Any) -> bool:
    return bool(wrapper._sync_gradients)


def parameter_names(fsdp_params: list[Any]) -> tuple[str, ...]:
    return tuple([param._param_fqn or "" for param in fsdp_params])


def ddp_awaited_gradients(model: Any) -> set[int]:
    """Return the indices of the parameters whose gradients DDP still waits for.

    The reducer tells them only in the text of an error. Asking takes the reducer's lock.
    """
    if not hasattr(model, "reducer"):
        return set()
    try:
        model.reducer._check_reducer_finalized()
    except RuntimeError as error:
        listed = re.findall(r"indices which did not receive grad.*?: ([\d ]+)", str(error))
        return {int(index) for numbers in listed for index in numbers.split()}
    return set()


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Have torch call this once, inside the call that initialises CUDA."""
    torch.cuda._lazy_call(callback)

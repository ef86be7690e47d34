"""One rank of a world of any size, with no peers and no weights.

Tensors are torch's fake tensors: they have a shape, a dtype and a device, and no data. Left to
itself, their mode would answer a collective without ever calling the `c10d::` operator, where the
recorder sits. `_Weightless` passes it down with meta tensors, and a Meta kernel ends it.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _dispatch_get_all_op_names
from torch._C import _dispatch_has_kernel_for_dispatch_key as has_kernel
from torch._C._distributed_c10d import FakeWork
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.distributed import _mesh_layout, device_mesh
from torch.distributed.fsdp._fully_shard import _fsdp_param
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

_NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
_FUNCTIONAL_COLLECTIVES = ("_c10d_functional", "_dtensor")
_MESH_FILES = (device_mesh.__file__, _mesh_layout.__file__)
# More ranks than any cluster has.
_MAX_RANK_TABLE = 2**20


class SimulatedValueError(RuntimeError):
    """The operation named by the argument needed a value in a world that has none."""

    def __str__(self) -> str:
        return (
            f'{self.args[0]} needs a tensor\'s values, but this run is simulated (backend="fake"): '
            "tensors have shapes and no values. Leave the read out, or run the test on gloo."
        )


@contextmanager
def simulated_world(rank: int, size: int) -> Iterator[None]:
    """Be rank `rank` of `size`, with the default process group ready and every tensor weightless.

    Numbers that were written out, as in `torch.tensor(0.0)`, stay readable until a collective or
    a weightless tensor touches them: optimizers count their steps that way.
    """
    mode = _Weightless()
    with ExitStack() as stack:
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
        stack.callback(_destroy_any_group)
        stack.callback(_end_collectives_at_meta()._destroy)
        # Compiled kernels would read memory that is not there.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for owner, name, replacement in _replacements(mode):
            stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(mode)
        yield


def _destroy_any_group() -> None:
    if dist.is_initialized():  # The program may have destroyed it.
        dist.destroy_process_group()


def _replacements(mode: "_Weightless") -> list[tuple[object, str, object]]:
    """Return the owner, the name and a replacement for each part of torch that has to be patched.

    Without data, those parts would be slow or wrong, or would fail with an obscure message.
    """
    tolist, numpy = mode.guard_read(Tensor.tolist), mode.guard_read(Tensor.numpy)
    return [
        # These read memory without dispatching an operator.
        (Tensor, "tolist", tolist),
        (Tensor, "numpy", numpy),
        (FakeTensor, "tolist", tolist),
        (FakeTensor, "__format__", _format),
        (FakeTensor, "__deepcopy__", _deepcopy),
        (dist, "_verify_params_across_processes", _refuse_ddp),
        # It draws again until the values are in range.
        (torch.nn.init, "_no_grad_trunc_normal_", lambda tensor, *args, **kwargs: tensor),
        (_fsdp_param, "_chunk_with_empty", _chunk_shapes),
    ]


class _Weightless(FakeTensorMode):
    """Fake tensors, except that a device mesh gets real ones for its tables of ranks."""

    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        # Real tensors that came from a mesh, and so may be read.
        self._rank_tables = WeakIdKeyDictionary()
        # The real twins of fake tensors that may yet be given to a mesh: arange(8).view(2, 4).
        self._twins = WeakIdKeyDictionary()

    def dispatch(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
        """Run one operator: as a collective, on real tables of ranks, or on shapes alone."""
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return super().dispatch(func, types, args, kwargs)
        if not all(issubclass(kind, FakeTensor) for kind in types if kind is not Tensor):
            return NotImplemented  # DTensor and other subclasses unwrap themselves first.
        if func.namespace == "c10d":
            return self._collective(func, args, kwargs)
        if func.namespace in _FUNCTIONAL_COLLECTIVES and has_kernel(
            func.name(), DispatchKey.CompositeExplicitAutograd
        ):
            # The real kernel, which calls c10d:: operators, in place of the shape function.
            with self:
                return func.redispatch(DispatchKeySet(DispatchKey.CPU), *args, **kwargs)
        if func is torch.ops.aten._grouped_mm.default and args[0].dtype != torch.bfloat16:
            # The CPU multiplies experts in any dtype, but the shape function knows only this one.
            with self:
                left, right, *rest = args
                return func(left.bfloat16(), right.bfloat16(), *rest, **kwargs).to(left.dtype)
        if self._is_mesh_arithmetic(args):
            result = self._run_for_real(func, args, kwargs)
            for table in _tensors(result):
                self._rank_tables[table] = None
            return result

        try:
            result = super().dispatch(func, types, args, kwargs)
        except _NEEDS_VALUES as error:
            name = error.func.overloadpacket.__name__.replace("_local_scalar_dense", "item")
            raise SimulatedValueError(f"Tensor.{name}") from None
        if self._may_become_rank_table(func, args, result):
            self._twins[result] = self._run_for_real(func, args, kwargs)
        elif func._schema.is_mutable:
            self._forget_values((args[:1], kwargs.get("out")))
        # Module.to() swaps parameters, and torch refuses to swap one that has a weak reference.
        self.fake_tensor_converter.tensor_memo.clear()
        return result

    def guard_read(self, read: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a method that reads a tensor's memory, so that it reads only tables of ranks."""

        def guarded(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not self._is_mesh_arithmetic([tensor]):
                raise SimulatedValueError(f"Tensor.{read.__name__}")
            return self._run_for_real(read, (tensor, *args), kwargs)

        return guarded

    def _collective(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Call a `c10d::` operator with meta tensors, and return the fake ones in their place."""
        originals: dict[int, Tensor] = {}

        def to_meta(tensor: Tensor) -> Tensor:
            if isinstance(tensor, FakeTensor) and tensor.constant is not None:
                self.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)
            self._forget_values(tensor)
            meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            originals[id(meta)] = tensor
            return meta

        with _disable_current_modes():
            args, kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
            result = func(*args, **kwargs)
        return tree_map_only(Tensor, lambda meta: originals[id(meta)], result)

    def _is_mesh_arithmetic(self, args: Any) -> bool:
        """Return whether an operator works on tables of ranks, or a device mesh has called it."""
        if args and type(args[0]) is Tensor and all(t in self._rank_tables for t in _tensors(args)):
            return True
        return _called_by_mesh()

    def _may_become_rank_table(self, func: Any, args: Any, result: Any) -> bool:
        """Return whether a result is a small range or list of integers, or a view of one."""
        if not isinstance(result, Tensor) or result.dtype not in (torch.int32, torch.int64):
            return False
        if func.overloadpacket in (torch.ops.aten.arange, torch.ops.aten.lift_fresh):
            return result.numel() <= _MAX_RANK_TABLE and result.device.type == "cpu"
        return func.is_view and args[0] in self._twins

    def _run_for_real(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Call a function outside the mode, with each fake tensor replaced by its real twin."""

        def twin(tensor: Tensor) -> Any:
            if tensor not in self._twins:
                raise SimulatedValueError("DeviceMesh")
            return self._twins[tensor]

        with _disable_current_modes():
            return func(*tree_map_only(FakeTensor, twin, args), **kwargs)

    def _forget_values(self, written: Any) -> None:
        """Stop treating these tensors' values as known, because something has written to them."""
        for tensor in _tensors(written):
            self._rank_tables.pop(tensor, None)
            self._twins.pop(tensor, None)


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _called_by_mesh() -> bool:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_filename in _MESH_FILES:
            return True
        frame = frame.f_back
    return False


def _end_collectives_at_meta() -> torch.library.Library:
    """Give every c10d:: operator a Meta kernel that is done at once."""
    library = torch.library.Library("c10d", "IMPL")
    for qualified in _dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "c10d" and not has_kernel(qualified, DispatchKey.Meta):
            packet, _, overload = name.partition(".")
            schema = getattr(getattr(torch.ops.c10d, packet), overload or "default")._schema
            library.impl(name, partial(_finished, len(schema.returns)), "Meta")
    return library


def _finished(returns: int, outputs: Any, *args: Any, **kwargs: Any) -> Any:
    """Return a finished call's result, for an operator whose schema has so many `returns`.

    That is nothing, or its work, or its first argument and its work.
    """
    work = FakeWork().boxed()
    results_by_count = (None, work, (outputs, work))
    return results_by_count[returns]


def _format(tensor: Tensor, spec: str) -> str:
    return format(tensor.item(), spec) if spec else str(tensor)


def _deepcopy(tensor: Tensor, _memo: object) -> Tensor:
    copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(copy, tensor.requires_grad)
    return copy


def _refuse_ddp(*args: object) -> None:
    # It reads the other ranks' shapes and bucket order from tensors, in C++.
    raise SimulatedValueError("DistributedDataParallel")


def _chunk_shapes(tensor: Tensor, num_chunks: int, dim: int) -> list[Tensor]:
    """Split a parameter as FSDP2 does, with one tensor for each shape and not for each rank."""
    length = tensor.size(dim)
    step = max(1, -(-length // num_chunks))
    whole, rest = divmod(length, step)
    chunks = [tensor.narrow(dim, 0, min(step, length))] * max(1, whole)
    if rest:
        chunks.append(tensor.narrow(dim, 0, rest))
    if len(chunks) < num_chunks:
        chunks += [tensor.new_empty(0)] * (num_chunks - len(chunks))
    return chunks

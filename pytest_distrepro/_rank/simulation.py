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

# The private names that simulation rests on.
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


class SimulatedValueError(RuntimeError):
    """The test needed a tensor's value in a world that has none."""

    def __init__(self, operation: str) -> None:
        super().__init__(operation)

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
    if not 0 <= rank < size:
        raise ValueError(f"there is no rank {rank} in a world of {size}")
    mode = _Weightless()
    with ExitStack() as stack:
        dist.init_process_group("fake", rank=rank, world_size=size, store=FakeStore())
        stack.callback(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
        stack.callback(_end_collectives_at_meta()._destroy)
        # Compiled kernels would read memory that is not there.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(patch.object(_fsdp_param, "_chunk_with_empty", _chunk_shapes))
        # These two read memory without dispatching an operator.
        for name in ("tolist", "numpy"):
            guarded = mode.guard_read(getattr(Tensor, name))
            stack.enter_context(patch.object(Tensor, name, guarded))
            stack.enter_context(patch.object(FakeTensor, name, guarded))
        stack.enter_context(mode)
        yield


class _Weightless(FakeTensorMode):
    def __init__(self) -> None:
        super().__init__(allow_non_fake_inputs=True)
        # A device mesh keeps its ranks in tensors, so those are the only ones with data.
        self._rank_tables = WeakIdKeyDictionary()

    def dispatch(self, func: Any, types: Sequence[type], args: Any = (), kwargs: Any = None) -> Any:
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
        if FakeTensor not in types and self._is_mesh_arithmetic(args):
            with _disable_current_modes():
                result = func(*args, **kwargs)
            self._rank_tables.update((table, None) for table in _tensors(result))
            return result
        try:
            result = super().dispatch(func, types, args, kwargs)
        except _NEEDS_VALUES as error:
            operation = error.func.name().replace("_local_scalar_dense", "item")
            raise SimulatedValueError(operation.replace("aten::", "Tensor.")) from None
        self._forget_results()
        return result

    def guard_read(self, read: Callable[..., Any]) -> Callable[..., Any]:
        def guarded(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if tensor not in self._rank_tables and not _called_by_mesh():
                raise SimulatedValueError(f"Tensor.{read.__name__}")
            with _disable_current_modes():
                return read(tensor, *args, **kwargs)

        return guarded

    def _collective(self, func: Any, args: Any, kwargs: Any) -> Any:
        originals: dict[int, Tensor] = {}

        def to_meta(tensor: Tensor) -> Tensor:
            if isinstance(tensor, FakeTensor) and tensor.constant is not None:
                self.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)
            self._rank_tables.pop(tensor, None)
            meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            originals[id(meta)] = tensor
            return meta

        with _disable_current_modes():
            args, kwargs = tree_map_only(Tensor, to_meta, (args, kwargs))
            result = func(*args, **kwargs)
        return tree_map_only(Tensor, lambda meta: originals[id(meta)], result)

    def _is_mesh_arithmetic(self, args: Any) -> bool:
        tensors = _tensors(args)
        return (bool(tensors) and all(t in self._rank_tables for t in tensors)) or _called_by_mesh()

    def _forget_results(self) -> None:
        # Module.to() swaps parameters, and torch refuses to swap one that has a weak reference.
        memo = self.fake_tensor_converter.tensor_memo
        if memo:
            memo.clear()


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
    """An operator returns nothing, its work, or its first argument and its work."""
    work = FakeWork().boxed()  # type: ignore[attr-defined]
    return (None, work, (outputs, work))[returns]


def _chunk_shapes(tensor: Tensor, num_chunks: int, dim: int) -> list[Tensor]:
    """FSDP2's split of a parameter, with one tensor per distinct shape instead of one per rank."""
    length = tensor.size(dim)
    step = max(1, -(-length // num_chunks))
    whole, rest = divmod(length, step)
    chunks = [tensor.narrow(dim, 0, min(step, length))] * max(1, whole)
    if rest:
        chunks.append(tensor.narrow(dim, 0, rest))
    if len(chunks) < num_chunks:
        chunks += [tensor.new_empty(0)] * (num_chunks - len(chunks))
    return chunks

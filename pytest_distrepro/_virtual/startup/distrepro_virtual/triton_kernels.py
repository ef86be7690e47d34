"""Runs Triton kernels in Triton's own interpreter, and gives that what it lacks.

The interpreter is Python, so it cannot run behind the host as other kernels do. A launch waits for
its stream, and then works directly on the card's memory, which is the host's.
"""

from __future__ import annotations

import ast
import inspect
import re
import sys
import textwrap
import threading
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any, NoReturn

import numpy as np

from .notices import refusal, say_once

# CUDA's libdevice and torch give these the same names.
_ELEMENTWISE = {
    *("abs", "ceil", "floor", "trunc", "sqrt", "rsqrt", "erf", "erfc", "erfinv", "lgamma"),
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
    *("pow", "atan2", "copysign", "fmod", "hypot"),
}
_OTHER_NAMES = {"rint": "round", "nearbyint": "round", "fast_expf": "exp", "fast_logf": "log"}
_STORES = re.compile(r"\b(store|atomic_\w+)$")
_SKIPPED_RESULT = 0.5

_interpreting = threading.RLock()  # The interpreter keeps its state in globals.


def adapt_interpreter(interpreter: Any) -> None:
    _launch_on_the_card(interpreter)
    _pass_floats_as_float32(interpreter)
    _compute_bfloat16(interpreter)


def adapt_autotuner(autotuner: Any) -> None:
    """Make every configuration take no time, so that the first is chosen and none is run."""
    autotuner.Autotuner._bench = lambda *_, **__: [0.0, 0.0, 0.0]
    autotuner.Autotuner.check_disk_cache = lambda _self, _key, _configs, choose: choose()


def _launch_on_the_card(interpreter: Any) -> None:
    executor = interpreter.GridExecutor
    interpret = executor.__call__

    def launch(self: Any, *args: Any, **kwargs: Any) -> None:
        import torch

        from .device import is_large

        say_once("On virtual GPUs Triton's interpreter stands in for compiled Triton kernels.")
        if any(map(is_large, [*args, *kwargs.values()])):
            _fill_small_outputs(self.fn, dict(zip(self.arg_names, args, strict=False)) | kwargs)
            return
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()
        if isinstance(self.grid, list):
            self.grid = tuple(self.grid)
        # A GPU computes the masked lanes too, and says nothing of their overflows.
        with _interpreting, np.errstate(all="ignore"):
            try:
                interpret(self, *args, **kwargs)
            except interpreter.InterpreterError as error:
                name = self.fn.__name__
                message = f"The Triton kernel {name} failed in the interpreter of virtual GPUs"
                raise RuntimeError(f"{message}: {_first_cause(error)!r}") from error

    executor.__call__ = launch
    executor._init_args_hst = lambda _self, args, kwargs: (args, kwargs)
    executor._restore_args_dev = lambda *_: None


def _fill_small_outputs(kernel: Callable[..., Any], arguments: dict[str, Any]) -> None:
    """Give a skipped kernel's small results a value, so that a quotient of two sums is finite."""
    import torch

    from .device import is_large

    for name in _stored_through(kernel) & arguments.keys():
        value = arguments[name]
        if isinstance(value, torch.Tensor) and value.is_floating_point() and not is_large(value):
            value.data.fill_(_SKIPPED_RESULT)


@cache
def _stored_through(kernel: Callable[..., Any]) -> set[str]:
    """Return the names in a kernel's source from which the addresses of its stores are made."""
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(kernel)))))
    except (OSError, SyntaxError):
        return set()
    names: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Call) and node.args and _STORES.search(ast.unparse(node.func)):
            names |= _names_in(node.args[0])
    assignments = [node for node in nodes if isinstance(node, ast.Assign)]
    for node in sorted(assignments, key=lambda node: -node.lineno):
        if _names_in(node.targets[0]) & names and ".load(" not in ast.unparse(node.value):
            names |= _names_in(node.value)
    return names


def _names_in(expression: ast.expr) -> set[str]:
    return {node.id for node in ast.walk(expression) if isinstance(node, ast.Name)}


def _first_cause(error: BaseException) -> BaseException:
    while error.__cause__:
        error = error.__cause__
    return error


def _pass_floats_as_float32(interpreter: Any) -> None:
    """Do as the compiler does. The interpreter leaves a float as Python's, which has no `to`."""
    convert, language = interpreter._implicit_cvt, interpreter.tl

    def convert_floats_too(argument: Any) -> Any:
        if not isinstance(argument, float):
            return convert(argument)
        handle = interpreter.TensorHandle(np.array([argument], np.float32), language.float32)
        return language.tensor(handle, language.float32)

    interpreter._implicit_cvt = convert_floats_too


def _compute_bfloat16(interpreter: Any) -> None:
    """Hold bfloat16 values as float32, rounded after each step.

    NumPy has no bfloat16, so the interpreter holds the bits as integers, and would add those. Here
    values are turned into bits only where the bits matter: in memory, and in a bitcast.
    """
    language = interpreter.tl
    handle_of = interpreter.TensorHandle
    check_handle = handle_of.__post_init__
    numpy_type = interpreter._get_np_dtype
    fits = interpreter._validate_np_data_size

    def is_bfloat16(dtype: Any) -> bool:
        return bool(dtype.scalar.is_bf16())

    def round_and_check(handle: Any) -> None:
        if is_bfloat16(handle.dtype) and handle.data.dtype.kind == "f":
            handle.data = _from_bits(_to_bits(handle.data))
        check_handle(handle)

    def as_bits(value: Any) -> Any:
        return handle_of(_to_bits(value.data), language.uint16)

    class Builder(interpreter.InterpreterBuilder):  # type: ignore[misc]
        def get_bf16(self, value: float) -> Any:
            return handle_of(np.array([value], np.float32), language.bfloat16)

        def create_masked_load(self, pointers: Any, mask: Any, other: Any, *more: Any) -> Any:
            if not is_bfloat16(pointers.get_element_ty()):
                return super().create_masked_load(pointers, mask, other, *more)
            pointers = handle_of(pointers.data, language.pointer_type(language.uint16))
            other = None if other is None else as_bits(other)
            bits = super().create_masked_load(pointers, mask, other, *more)
            return handle_of(_from_bits(bits.data), language.bfloat16)

        def create_masked_store(self, pointers: Any, value: Any, *more: Any) -> Any:
            if is_bfloat16(pointers.get_element_ty()):
                value = as_bits(value)
            return super().create_masked_store(pointers, value, *more)

        def create_atomic_rmw(self, op: Any, pointers: Any, value: Any, *more: Any) -> Any:
            if not is_bfloat16(value.dtype):
                return super().create_atomic_rmw(op, pointers, value, *more)
            if op != interpreter._ir.ATOMIC_OP.FADD:
                raise refusal("this atomic operation on bfloat16 in Triton", "use float32")
            # One at a time, because several may add to the same place.
            before = np.zeros_like(value.data)
            # The number of hints about caching differs between Triton's releases.
            no_hints = [None] * (len(inspect.signature(self.create_store).parameters) - 2)
            for lane in map(tuple, np.argwhere(more[0].data)):
                pointer = handle_of(np.array([pointers.data[lane]]), pointers.dtype)
                old = self.create_load(pointer, *no_hints, False).data
                new = handle_of(old + value.data[lane], value.dtype)
                self.create_store(pointer, new, *no_hints)
                before[lane] = old[0]
            return handle_of(before, language.bfloat16)

        def create_atomic_cas(self, pointers: Any, expected: Any, *more: Any) -> Any:
            if is_bfloat16(expected.dtype):
                raise refusal("Triton's atomic_cas on bfloat16", "use float32")
            return super().create_atomic_cas(pointers, expected, *more)

        def cast_impl(self, value: Any, dtype: Any) -> Any:
            return handle_of(value.data.astype(interpreter._get_np_dtype(dtype)), dtype.scalar)

        def create_fp_to_fp(self, value: Any, dtype: Any, rounding: Any) -> Any:
            if is_bfloat16(value.dtype):
                value = handle_of(value.data, language.float32)
            if not is_bfloat16(dtype):
                return super().create_fp_to_fp(value, dtype, rounding)
            bits = interpreter._convert_float(
                value.data, value.dtype.scalar, dtype.scalar, rounding
            )
            return handle_of(_from_bits(bits), language.bfloat16)

        def create_bitcast(self, value: Any, dtype: Any) -> Any:
            if is_bfloat16(value.dtype):
                value = as_bits(value)
            if is_bfloat16(dtype):
                return handle_of(_from_bits(value.data.view(np.uint16)), language.bfloat16)
            return super().create_bitcast(value, dtype)

        def create_fabs(self, value: Any) -> Any:
            if is_bfloat16(value.dtype):
                return self.unary_op(value, np.abs)
            return super().create_fabs(value)

    handle_of.__post_init__ = round_and_check
    interpreter.interpreter_builder.__class__ = Builder
    interpreter._validate_np_data_size = lambda data, dtype: is_bfloat16(dtype) or fits(data, dtype)
    interpreter._get_np_dtype = lambda dtype: numpy_type(
        language.float32 if is_bfloat16(dtype) else dtype
    )


def _to_bits(values: Any) -> Any:
    """Round floats to the nearest bfloat16, with ties to even, and return its bits."""
    wide = np.asarray(values, np.float32).view(np.uint32)
    is_odd = (wide >> 16) & 1
    rounded = (wide + 0x7FFF + is_odd) >> 16
    return np.where(np.isnan(values), 0x7FC0, rounded).astype(np.uint16)


def _from_bits(bits: Any) -> Any:
    return (bits.astype(np.uint32) << 16).view(np.float32)


def adapt_libdevice(libdevice: ModuleType) -> None:
    """Fill in its functions. They are blanks for the compiler, and return None if interpreted."""
    for name, _ in inspect.getmembers(libdevice, inspect.isfunction):
        if name in _ELEMENTWISE or name in _OTHER_NAMES:
            setattr(libdevice, name, _computing(_OTHER_NAMES.get(name, name)))
        else:
            setattr(libdevice, name, _refusing(name))


def _computing(name: str) -> Callable[..., Any]:
    def compute(*blocks: Any) -> Any:
        import torch

        interpreter = sys.modules["triton.runtime.interpreter"]
        semantic = interpreter.interpreter_semantic
        first, *others = map(semantic.to_tensor, blocks)
        if others:
            first, others[0] = semantic.broadcast_impl_value(first, others[0])
        operands = [torch.from_numpy(block.handle.data.copy()) for block in (first, *others)]
        values = getattr(torch, name)(*operands).to(operands[0].dtype).numpy()
        return type(first)(interpreter.TensorHandle(values, first.dtype), first.type)

    return compute


def _refusing(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: Any) -> NoReturn:
        raise refusal(f"Triton's libdevice.{name}", "use torch's own operators")

    return refuse

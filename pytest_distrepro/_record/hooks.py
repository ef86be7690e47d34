"""Connects the recorder to torch. The hooks are idle until a recorder is attached.

Collectives are seen by a kernel on each c10d operator, so calls from C++ are seen too. Everything
else is seen by wrapping a Python function. Both go through `guard`, so that an error of the
recorder's never reaches the program.
"""

from __future__ import annotations

import fcntl
import json
import pickle
import sys
import threading
from functools import cache, partial
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .._torch_private import lazy
from .._torch_private import recording as private
from .._torch_private.like_importlib_bootstrap import after_init
from .._torch_private.recording import Function
from .guard import guarded, guarding
from .operators import Operator
from .recorder import Recorder
from .units import UnitTracker, marking

_recorder: Recorder | None = None
_late_problem: str | None = None  # Why FSDP, which was imported after `install`, has no hooks.


def attach(recorder: Recorder) -> None:
    """Send the program's calls through `recorder`. It raises if torch lacks a hooked name."""
    global _recorder
    install()
    _recorder = recorder
    if _late_problem:
        recorder.give_up(_late_problem)


def detach() -> None:
    """From now on, every hook only passes its call on."""
    global _recorder
    _recorder = None


def _hook(owner: Any, name: str, method: str) -> None:
    """Send the calls of one of torch's functions through a method of the recorder."""
    private.wrap(owner, name, partial(_wrapper, method))


def _wrapper(method: str, original: Function) -> Function:
    """Return a wrapper that calls the recorder's `method` with `original` and the arguments."""
    find = attrgetter(method)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        recorder = _recorder
        if recorder is None:
            return original(*args, **kwargs)
        return guarded(recorder.give_up, find(recorder), original, args, kwargs)

    return wrapper


def _kernel(operator: Operator) -> Function:
    """Return the kernel that sees every call of a c10d operator, from Python or from C++."""
    redispatch = operator.redispatch

    def kernel(keyset: Any, *args: Any) -> Any:
        __tracebackhide__ = True
        keyset &= private.BELOW_RECORDER
        recorder = _recorder
        if recorder is None:
            return redispatch(keyset, *args)
        dispatch = partial(recorder.dispatch, operator, sys._getframe().f_back)
        return guarded(recorder.give_up, dispatch, redispatch, (keyset, *args), {})

    return kernel


def _watch_wait_tensor() -> None:
    operator = private.wait_tensor_operator()
    redispatch = private.redispatcher(operator)
    wait = _wrapper("waiting.wait_on_tensor", redispatch)

    def kernel(keyset: Any, tensor: Any) -> Any:
        __tracebackhide__ = True
        keyset &= private.BELOW_RECORDER
        if private.is_weightless(tensor):
            return redispatch(keyset, tensor)
        return wait(keyset, tensor)

    private.intercept(operator, kernel)


def _watch_fsdp() -> None:
    """Hook FSDP, to learn of its models and of the unit that each collective serves."""
    from .._torch_private import fsdp

    _hook(fsdp.UNIT, "__init__", "units.make_unit")
    private.wrap(fsdp.UNIT, "unshard", marking(UnitTracker.gathering))
    private.wrap(fsdp.UNIT, "post_backward", marking(UnitTracker.finishing))
    private.wrap(*fsdp.UNIT_REDUCE, marking(UnitTracker.reducing))
    _hook(*fsdp.UNITS_END_BACKWARD, "units.end_backward")
    after_init(fsdp.STATE, partial(_tell, "lifetimes.begin_fsdp2"), name="init")
    _tell_when_freed(fsdp.STATE, "lifetimes.lose")

    _hook(fsdp.FLAT_UNIT, "__init__", "units.make_unit")
    _hook(*fsdp.FLAT_UNITS_START, "units.name_flat_units")
    private.wrap(fsdp.FLAT_UNIT, "unshard", marking(UnitTracker.gathering_flat))
    for owner, name in fsdp.FLAT_UNIT_REDUCES:
        private.wrap(owner, name, marking(UnitTracker.reducing_flat))
    _hook(*fsdp.FLAT_UNITS_END_BACKWARD, "units.end_backward")
    after_init(fsdp.FLAT_WRAPPER, partial(_tell, "lifetimes.begin_fsdp1"))


def _watch_fsdp_late() -> None:
    """Hook FSDP within the program's own import of it, which must not fail on our account."""
    global _late_problem
    try:
        _watch_fsdp()
    except Exception as error:
        _late_problem = f"the recorder cannot follow this torch's FSDP ({error})"
        if recorder := _recorder:
            recorder.give_up(_late_problem)


def _tell(method: str, *args: Any) -> None:
    """Call a method of the recorder from a hook that wraps no function."""
    if recorder := _recorder:
        with guarding(recorder.give_up):
            attrgetter(method)(recorder)(*args)


def _watch_steps() -> None:
    # torch.compile inlines these hooks, and must find nothing in them to break its graph at.
    def before(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            _tell("steps.before_step", optimizer)

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not torch.compiler.is_compiling():
            _tell("steps.after_step", optimizer)

    private.hide_from_dynamo(before)
    private.hide_from_dynamo(after)
    register_optimizer_step_pre_hook(before)
    register_optimizer_step_post_hook(after)


def _watch_models() -> None:
    after_init(DistributedDataParallel, partial(_tell, "begin_ddp"))
    private.wrap(*private.DDP_SYNC_STATES, marking(UnitTracker.copying_states))
    _hook(dist.ProcessGroup, "shutdown", "lifetimes.shut_down")
    for kind in (torch.nn.Module, torch.optim.Optimizer):
        _tell_when_freed(kind, "lifetimes.lose")
    _tell_when_freed(DistributedDataParallel, "lose_ddp")


def _watch_caught_errors() -> None:
    """An exception is freed as the block that caught it ends.

    Python's built-in classes take no finalizer, and to trace every handler would slow the program.
    """
    for kind in (
        torch.OutOfMemoryError,
        torch.linalg.LinAlgError,  # type: ignore[attr-defined]
        json.JSONDecodeError,
        pickle.UnpicklingError,
    ):
        _tell_when_freed(kind, "note_caught")


def _tell_when_freed(kind: Any, method: str) -> None:
    """Give a class a finalizer. A weak reference's callback would be too late to read a model."""

    def finalize(instance: Any) -> None:
        if _recorder is not None:
            _tell(method, instance)
        # A subclass may have another base, whose own finalizer this one now comes before.
        if following := getattr(super(kind, instance), "__del__", None):
            following()

    private.hide_from_dynamo(finalize)
    kind.__del__ = finalize


def install() -> None:
    """Install the hooks, once in a process. A template does it ahead, to spare its ranks the time.

    If it fails, the hooks that are in place stay idle, and every later call raises the same error.
    """
    if error := _try_to_install():
        raise error


@cache
def _try_to_install() -> Exception | None:
    try:
        _install()
    except Exception as error:
        return error
    return None


def _install() -> None:
    for name, overload in private.c10d_operators():
        operator = Operator(name, overload)
        if operator.has_group:
            private.intercept(overload, _kernel(operator))
    _watch_wait_tensor()

    for name in private.work_methods(dist.ProcessGroup):
        _hook(dist.ProcessGroup, name, "call_method")
    for name in private.work_methods(private.BACKEND):
        _hook(private.BACKEND, name, "call_backend")
    _hook(torch.cuda.CUDAGraph, "capture_begin", "graphs.begin_capture")
    _hook(torch.cuda.CUDAGraph, "capture_end", "graphs.end_capture")
    _hook(torch.cuda.CUDAGraph, "replay", "graphs.replay")
    _hook(*private.OPEN_BATCH, "open_batch")
    _hook(*private.START_COALESCING, "start_batch")
    _hook(*private.END_COALESCING, "end_batch")
    _hook(dist.Work, "wait", "waiting.wait_on_work")
    _hook(dist.Work, "is_completed", "waiting.poll")
    for name in ("get_future", "get_future_result", "block_current_stream", "synchronize"):
        _hook(dist.Work, name, "waiting.hand_over")
    _hook(private.FUTURE, "wait", "waiting.wait_on_future")
    _hook(private.FUTURE, "then", "waiting.chain")
    _hook(private.FUTURE, "add_done_callback", "waiting.chain")
    _hook(*private.COLLECT_FUTURES, "waiting.collect")

    _hook(threading.Thread, "start", "start_thread")
    _hook(*private.NEW_STORE, "groups.connect")
    _hook(*private.NEW_GROUP, "groups.create")
    _hook(dist.ProcessGroup, "shutdown", "groups.destroy")
    _hook(dist.ProcessGroup, "shutdown", "before_leaving")
    _hook(dist.ProcessGroup, "abort", "groups.abort")
    _hook(dist.ProcessGroup, "set_timeout", "groups.set_timeout")
    _hook(dist.ProcessGroup, "split_group", "groups.split")

    _hook(fcntl, "flock", "resources.lock")
    _hook(fcntl, "lockf", "resources.lock")
    _hook(dist.PrefixStore, "__init__", "resources.add_prefix")
    for name in ("get", "multi_get", "wait"):
        _hook(dist.Store, name, "resources.await_keys")
    for name in ("set", "add", "append", "compare_set", "multi_set"):
        _hook(dist.Store, name, "resources.set_keys")

    if lazy.FSDP in sys.modules:
        _watch_fsdp()
    else:
        lazy.after_import(lazy.FSDP, _watch_fsdp_late)
    _watch_models()
    _watch_steps()
    _watch_caught_errors()

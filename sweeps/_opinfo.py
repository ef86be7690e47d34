"""The part of `operators.py` that runs in a process with a virtual card."""

import sys
import warnings
from functools import partial
from itertools import product

import torch
from operators import AGREES, NO_REFERENCE, RAISES, TOLERANCES, WRONG
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

CPU_IS_WRONG = {("renorm", "complex64")}  # Its gradient of the infinity norm is NaN.


class NoticesRandomness(TorchDispatchMode):
    """The two devices draw different numbers, as real ones do."""

    drew = False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **(kwargs or {}))
        before = torch.get_rng_state()
        result = func(*args, **(kwargs or {}))
        self.drew |= not before.equal(torch.get_rng_state())
        return result


def as_leaf(value):
    """Some samples are views made under `no_grad`, which no gradient reaches."""
    if isinstance(value, torch.Tensor) and value.requires_grad:
        return value.detach().requires_grad_()
    return value


def on_cpu(value):
    if isinstance(value, str | torch.device) and str(value).startswith("cuda"):
        return "cpu"
    if not isinstance(value, torch.Tensor):
        return value
    copy = value.detach().cpu()
    if value.layout == torch.strided and not (value.is_conj() or value.is_neg()):
        # With its whole storage, which `as_strided` can reach.
        storage = value.untyped_storage().cpu()
        copy = copy.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
    return copy.requires_grad_(value.requires_grad)


def differentiable(values):
    return [v for v in tree_leaves(values) if isinstance(v, torch.Tensor) and v.requires_grad]


def results_and_gradients(op, args, kwargs):
    results = op(*args, **kwargs)
    inputs, outputs = differentiable((args, kwargs)), differentiable(results)
    if not (inputs and outputs):
        return results, ()
    outputs = [output.to_dense() for output in outputs]
    weights = [
        torch.linspace(0.5, 1.5, output.numel()).view(output.shape).to(output) for output in outputs
    ]
    return results, torch.autograd.grad(outputs, inputs, weights, materialize_grads=True)


def assert_alike(got, expected, tolerance, *, values_are_defined):
    for ours, theirs in zip(tree_leaves(got), tree_leaves(expected), strict=True):
        if not isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, equal_nan=True)
            continue
        ours, theirs = ours.detach().cpu().to_dense(), theirs.detach().to_dense()
        assert ours.shape == theirs.shape, f"the shape is {ours.shape}, not {theirs.shape}"
        assert ours.dtype == theirs.dtype, f"the type is {ours.dtype}, not {theirs.dtype}"
        if values_are_defined and theirs.numel():
            slack = tolerance if theirs.is_floating_point() or theirs.is_complex() else 0
            largest = float(theirs.abs().nan_to_num(0, 0).max()) if slack else 0
            torch.testing.assert_close(
                ours, theirs, rtol=slack, atol=slack * max(largest, 1), equal_nan=True
            )


def samples_of(op, dtype, count):
    backward = all(dtype in op.supported_backward_dtypes(on) for on in ("cpu", "cuda"))
    backward &= op.supports_autograd
    samples = list(op.sample_inputs("cuda", dtype, requires_grad=backward))
    # Spread out, as the first ones are mostly scalars and empty tensors.
    stride = max(1, len(samples) // count)
    return samples[::-stride][:count]


def widened(dtype, value):
    """For an operator whose CPU kernel lacks this type."""
    if isinstance(value, torch.Tensor) and value.dtype == dtype:
        return value.double()
    return value


def narrowed_like(results, expected):
    def narrow(ours, theirs):
        return theirs.to(ours.dtype) if isinstance(theirs, torch.Tensor) else theirs

    return list(map(narrow, tree_leaves(results), tree_leaves(expected)))


def judge(op, dtype_name, count):
    dtype = getattr(torch, dtype_name)
    has_cpu_kernel = op.supports_dtype(dtype, "cpu")
    outcome = NO_REFERENCE
    for sample in samples_of(op, dtype, count):
        given = tree_map(as_leaf, ((sample.input, *sample.args), sample.kwargs))
        copied, spare = tree_map(on_cpu, given), tree_map(on_cpu, given)
        if not has_cpu_kernel:
            copied, spare = tree_map(partial(widened, dtype), (copied, spare))
        try:
            with NoticesRandomness() as randomness:
                op(*spare[0], **spare[1])
            expected = results_and_gradients(op, *copied)
        except Exception:
            continue
        got = results_and_gradients(op, *given)
        torch.cuda.synchronize()
        if "native_batch_norm" in op.name and not expected[0][1].numel():
            # Outside training only the CUDA kernel returns statistics, for its own backward.
            got, expected = ((results[0], grads) for results, grads in (got, expected))
        if not has_cpu_kernel or "norm" in op.name:  # CUDA keeps a norm's statistics in float32.
            expected = narrowed_like(got, expected)
        defined = not randomness.drew and "empty" not in op.name
        try:
            assert_alike(got, expected, TOLERANCES[dtype_name], values_are_defined=defined)
        except (AssertionError, ValueError) as error:
            return WRONG, str(error)
        outcome = AGREES
    return outcome, ""


def main(options, done, report):
    """Names each operator before it is judged, in case it ends the process."""
    warnings.simplefilter("ignore")
    if unknown := set(options.names) - {op.name for op in op_db}:
        sys.exit(f"OpInfo has no operator named {', '.join(sorted(unknown))}.")
    ops = [op for op in op_db if not options.names or op.name in options.names]
    pairs = product(ops, options.dtype)
    cases = [(op, name) for op, name in pairs if op.supports_dtype(getattr(torch, name), "cuda")]
    cases = [(op, name) for op, name in cases if (op.name, name) not in CPU_IS_WRONG]
    for op, dtype_name in cases[done:]:
        report.send((op.full_name, dtype_name))
        try:
            report.send(judge(op, dtype_name, options.samples))
        except Exception as error:
            report.send((RAISES, str(error)))
            try:
                torch.cuda.synchronize()
            except RuntimeError:
                return  # A kernel's failure is sticky, so the rest need a new process.
    report.send(None)

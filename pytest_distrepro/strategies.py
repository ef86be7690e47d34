"""Hypothesis strategies for LoRA under FSDP2.

Every example costs a world, so each strategy makes few choices, and its first example is its
smallest: 2 ranks, r=1, one block.
"""

from collections.abc import Callable
from dataclasses import fields
from typing import Any

from hypothesis import reject
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument

from pytest_distrepro._launch.devices import choice as devices
from pytest_distrepro._launch.devices.capacity import ranks_in_memory
from pytest_distrepro._model import backends
from pytest_distrepro._model.spec import BACKENDS
from pytest_distrepro.lora import LoraCase, _case, _targets
from pytest_distrepro.lora._geometry import BUILT_IN

__all__ = ["lora_cases", "lora_ranks", "lora_targets", "meshes", "world_sizes"]

# Beyond these, examples cost more and rarely show anything new.
_MAX_R = 64
_MAX_WORLD = 8
_MAX_DEPTH = 4


def lora_ranks(
    min_value: int = 1, max_value: int = _MAX_R, *, world_size: int | None = None
) -> st.SearchStrategy[int]:
    """Draw LoRA ranks, shrinking toward `min_value`.

    With `world_size`, most lie where FSDP2's padding changes: below it, or at most one off a
    multiple of it.
    """
    _check_range(min_value, max_value)
    plain = st.integers(min_value, max_value)
    if world_size is None:
        return plain
    _check_count("world_size", world_size)

    def to_edge(r: int, edge: str | None, offset: int) -> int:
        """Move r to where the padding changes, unless that is out of range."""
        moved = r
        if edge == "multiple":
            moved = max(1, round(r / world_size)) * world_size + offset
        elif edge == "below":
            moved = 1 + (r - 1) % max(1, world_size - 1)
        return moved if min_value <= moved <= max_value else r

    edges = st.sampled_from([None, "multiple", "below"])
    return st.builds(to_edge, plain, edges, st.sampled_from([1, -1, 0]))


def lora_targets(*, allow_empty: bool = False) -> st.SearchStrategy[tuple[str, ...]]:
    """Draw sets of families or matrices, shrinking toward `("attn",)`. Empty means no LoRA."""
    matrices = st.sampled_from(_targets.subsets(_targets.MATRICES)).map(_targets.llama_targets)
    return _families(allow_empty) | matrices


def _families(allow_empty: bool) -> st.SearchStrategy[tuple[str, ...]]:
    sets = _targets.subsets(tuple(_targets.FAMILIES))
    if allow_empty:
        sets.append(())
    return st.sampled_from(sets)


def world_sizes(
    min_value: int = 2, max_value: int | None = None, *, backend: str = "auto"
) -> st.SearchStrategy[int]:
    """Draw world sizes that this machine can run, shrinking toward `min_value`.

    By default the largest is 8. Memory limits "gloo" and "auto", the number of GPUs limits "nccl",
    and nothing limits "fake". Virtual GPUs are limited by memory alone.
    """
    _check_backend(backend)
    _check_count("min_value", min_value)
    most = max(min_value, _MAX_WORLD) if max_value is None else max_value
    _check_range(min_value, most)
    # Deferred, so that collecting a test never asks about GPUs.
    return st.deferred(lambda: st.integers(min_value, _largest_world(min_value, most, backend)))


def meshes(
    world_size: int | st.SearchStrategy[int] | None = None, *, backend: str = "auto"
) -> st.SearchStrategy[tuple[int, int]]:
    """Draw shapes (replicas, shards) for `init_device_mesh`, shrinking toward one replica.

    Their product is `world_size`, by default one of `world_sizes(backend=backend)`.
    """
    sizes = world_sizes(backend=backend)
    if isinstance(world_size, st.SearchStrategy):
        sizes = world_size
    elif world_size is not None:
        _check_count("world_size", world_size)
        sizes = st.just(world_size)
    return sizes.flatmap(lambda size: _replicas(size).map(lambda n: (n, size // n)))


def lora_cases(*, backend: str | None = None, **axes: Any) -> st.SearchStrategy[LoraCase]:
    """Draw cases for `lora.build`. Any field of `LoraCase` may be given, as a value or a strategy.

    Axes left out are searched, except that `model` stays "tiny", `vocab` the model's own, and
    `routing`, `dora` and `modules_to_save` off. `routing=True` searches both kinds of it. The
    targets of a transformers model are sets of families. Combinations that do not fit together are
    never produced.

    World sizes come from `world_sizes(backend=backend)`. Those that you give are taken as they
    are, unless you also name the `backend` that must be able to run them.
    """
    names = [field.name for field in fields(LoraCase)]
    if unknown := sorted(axes.keys() - set(names)):
        raise InvalidArgument(f"unknown axis {unknown[0]!r}: choose from {', '.join(names)}")
    if backend is not None:
        _check_backend(backend)
    if axes.get("routing") is True:
        axes["routing"] = st.sampled_from(_case.ROUTINGS)
    fixed, searched = {}, {}
    for name in filter(axes.__contains__, names):
        if isinstance(axes[name], st.SearchStrategy):
            searched[name] = axes[name]
        else:
            fixed[name] = axes[name]
    try:
        checked = _least_constrained(fixed)
    except ValueError as error:
        raise InvalidArgument(str(error)) from None
    fixed = {name: getattr(checked, name) for name in fixed}

    @st.composite
    def lora_case(draw: st.DrawFn) -> LoraCase:
        chosen = fixed | {name: draw(strategy) for name, strategy in searched.items()}
        try:
            if backend is not None and chosen.get("world_size") is not None:
                size = _least_constrained(chosen).world_size or 1
                if "world_size" in fixed:
                    _largest_world(size, size, backend)
                elif size > _largest_world(1, size, backend):
                    reject()
            return _complete(draw, chosen, backend or "auto")
        except _case.ConflictError:
            reject()
        except ValueError as error:
            raise InvalidArgument(str(error)) from None

    return lora_case()


def _least_constrained(axes: dict[str, Any]) -> LoraCase:
    """Return a case with these axes, whose other axes conflict with nothing.

    Making it checks the given axes and puts them into their normal spelling, before the others are
    drawn. It is as deep as a case may be, so that it has any block that they name.
    """
    targets = ("attn",) if axes.get("modules_to_save") else tuple(_targets.FAMILIES)
    return LoraCase(**{"depth": _case.MAX_DEPTH, "targets": targets, **axes})


def _complete(draw: st.DrawFn, chosen: dict[str, Any], backend: str) -> LoraCase:
    """Draw the axes that are not yet chosen, to fit those that are."""
    given = _least_constrained(chosen)
    axes = {name: getattr(given, name) for name in chosen}

    def axis(name: str, strategy: Callable[[], st.SearchStrategy[Any]]) -> Any:
        if name not in axes:
            axes[name] = draw(strategy())
        return axes[name]

    size = axis("world_size", lambda: _worlds_for(given.replicas, backend))
    replicas = axis("replicas", lambda: _replicas(size or 1))
    axis("r", lambda: lora_ranks(world_size=size and max(1, size // replicas)))
    allow_empty = not (given.routing == "adapter" or given.dora or given.modules_to_save)
    if given.model in BUILT_IN:
        axis("targets", lambda: lora_targets(allow_empty=allow_empty))
    else:  # It need not have a Llama's matrices.
        axis("targets", lambda: _families(allow_empty))

    # The model must be deep enough to have each block that is named.
    named = list(given.adapter_layers or ())
    for name in given.frozen:
        if name.startswith("layers."):
            named.append(int(name.partition(".")[2]))
    least = 1 + max(named, default=0)
    depth = axis("depth", lambda: st.integers(least, max(least + 1, _MAX_DEPTH)))
    depth = depth or given._depth or 1
    axis("adapter_layers", lambda: st.none() | st.sets(st.integers(0, depth - 1), min_size=1))
    units = st.sampled_from(_case.unit_names(depth))
    axis("frozen", lambda: st.just(()) | st.sets(units, min_size=1, max_size=2))

    axis("reshard_after_forward", lambda: st.sampled_from([True, False]))
    for name in ("keep_frozen_gathered", "mixed_precision", "activation_checkpointing"):
        axis(name, st.booleans)
    axis("accumulation", lambda: st.integers(1, 3))
    return LoraCase(**axes)


def _worlds_for(replicas: int, backend: str) -> st.SearchStrategy[int]:
    """Draw world sizes that this many replicas divide."""
    least = max(2, replicas)
    most = _largest_world(least, max(_MAX_WORLD, 2 * replicas), backend)
    # The smallest HSDP world still shards.
    first = 2 if most >= 2 * replicas else 1
    return st.integers(first, most // replicas).map(lambda shards: shards * replicas)


def _replicas(world_size: int) -> st.SearchStrategy[int]:
    """Draw counts of replicas that leave at least two shards, if the world has two ranks."""
    _check_count("world_size", world_size)
    divisors = [n for n in range(2, world_size // 2 + 1) if world_size % n == 0]
    return st.sampled_from([1, *divisors])


def _largest_world(least: int, most: int, backend: str) -> int:
    """Return the most ranks, up to `most`, that fit on this machine. Raise if `least` do not."""
    semantics = backends.GLOO if backend == "auto" else backends.named(backend)
    if semantics.simulated:
        return most
    if semantics.on_gpu and not devices.session_is_virtual:
        import torch

        # Unlike is_available, this asks NVML, and so leaves the process safe to fork.
        capacity = torch.cuda.device_count()
        resource = "GPUs"
    else:
        capacity = ranks_in_memory()
        resource = "memory"
    if capacity < least:
        raise InvalidArgument(
            f"this machine has {resource} for {capacity} {backend} ranks, not {least}; "
            'backend="fake" simulates any number'
        )
    return min(most, capacity)


def _check_backend(backend: object) -> None:
    if backend not in BACKENDS:
        raise InvalidArgument(f"backend must be one of {', '.join(BACKENDS)}, not {backend!r}")


def _check_count(name: str, value: object) -> None:
    try:
        _case.check_count(name, value)
    except ValueError as error:
        raise InvalidArgument(str(error)) from None


def _check_range(least: int, most: int) -> None:
    _check_count("min_value", least)
    _check_count("max_value", most)
    if least > most:
        raise InvalidArgument(f"min_value={least} is above max_value={most}")

"""Reads the `dist` marker, whose arguments `dist_run` shares."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import pytest

from .._model.errors import InputError
from .._model.spec import WorldSpec, checked_size, checked_spec
from .compat import skip_at_item
from .options import DEFAULT_RANKS, SETTINGS, Settings

SIZE_FIXTURE = "_dist_ranks"
# These come from the options, unless the marker has them.
_FROM_OPTIONS = ("backend", "timeout", "seed", "jitter", "strict", "weightless", "explore")
_SPEC_ARGUMENTS = (*_FROM_OPTIONS, "env", "init", "faults", "checks", "parity")
_ARGUMENTS = ("ranks", "min_ranks", *_SPEC_ARGUMENTS)


class Misuse(pytest.fail.Exception):  # type: ignore[misc,name-defined]
    """The test could not be run as written, which no xfail mark may excuse."""


@contextmanager
def plain_errors() -> Iterator[None]:
    """Fail the test on an `InputError`, with its message and no traceback."""
    __tracebackhide__ = True
    try:
        yield
    except InputError as error:
        raise Misuse(str(error), pytrace=False) from None


def is_marked(node: pytest.Item) -> bool:
    return isinstance(node, pytest.Function) and node.get_closest_marker("dist") is not None


def marker_arguments(node: pytest.Item) -> dict[str, Any]:
    """Return the arguments of a test's `dist` marks, merged so that the nearest wins.

    The marks may be on the module, the class, the function and a parameter. Dicts, such as `env`,
    are merged key by key.
    """
    own = [mark for mark in node.own_markers if mark.name == "dist"]
    own_ids = set(map(id, own))  # An inherited mark may be equal to one of these.
    inherited = [mark for mark in node.iter_markers("dist") if id(mark) not in own_ids]
    merged: dict[str, Any] = {}
    for mark in (*reversed(inherited), *own):
        if mark.args:
            raise InputError(f"the dist marker takes keywords only: write ranks={mark.args[0]!r}")
        for name, value in mark.kwargs.items():
            if isinstance(value, Mapping) and isinstance(merged.get(name), Mapping):
                value = {**merged[name], **value}
            merged[name] = value
    return merged


def listed_sizes(arguments: Mapping[str, Any], settings: Settings) -> list[Any]:
    """Return the world sizes that a test asks for, still unchecked. One may be a function."""
    ranks = arguments.get("ranks")
    if isinstance(ranks, list | tuple | range):
        if not ranks:
            raise InputError("ranks is an empty list, so nothing would run")
        return list(ranks)
    if ranks is not None:
        return [ranks]
    return list(settings.sizes or [max(DEFAULT_RANKS, _least_ranks(arguments))])


def _least_ranks(arguments: Mapping[str, Any]) -> int:
    return checked_size(arguments.get("min_ranks", 1), "min_ranks")


@pytest.fixture
def _dist_ranks(request: pytest.FixtureRequest) -> object:
    """Carry the world size of a test that is parametrized over several."""
    return request.param


def parametrize_sizes(metafunc: pytest.Metafunc) -> None:
    """Make one test for each world size, if there are several or `ranks` is a list."""
    if not is_marked(metafunc.definition):
        return
    with suppress(InputError):  # It is reported when the test runs.
        arguments = marker_arguments(metafunc.definition)
        sizes = listed_sizes(arguments, metafunc.config.stash[SETTINGS])
        if len(sizes) > 1 or isinstance(arguments.get("ranks"), list | tuple | range):
            metafunc.fixturenames.append(SIZE_FIXTURE)
            ids = [f"ranks={size}" for size in sizes]
            metafunc.parametrize(SIZE_FIXTURE, sizes, ids=ids, indirect=True)


def parameters(item: pytest.Item) -> Mapping[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def sizes_of(item: pytest.Item, arguments: Mapping[str, Any]) -> list[Any]:
    """Return the sizes that one item is to run.

    That is a single size, unless it is a unittest case, which cannot be parametrized.
    """
    sizes = listed_sizes(arguments, item.config.stash[SETTINGS])
    own = parameters(item).get(SIZE_FIXTURE)
    return [own] if own in sizes else sizes


def world_spec(
    arguments: Mapping[str, Any], size: Any, values: Mapping[str, Any], settings: Settings
) -> WorldSpec:
    """Return the world to start for a test, or skip the test if that world cannot run here.

    `arguments` are the marker's, and `values` are those of the test's own parameters.
    """
    from .._launch.devices import choice as devices

    if unknown := sorted(arguments.keys() - {*_ARGUMENTS}):
        raise InputError(f"dist has no argument {unknown[0]!r}; it has {', '.join(_ARGUMENTS)}")
    defaults = {name: getattr(settings, name) for name in _FROM_OPTIONS}
    given = {}
    for name in _SPEC_ARGUMENTS:
        if arguments.get(name) is not None:
            given[name] = arguments[name]
    if callable(size):
        size = _size_from(size, values)
    chosen = defaults | given
    if chosen["explore"] is True:
        chosen["explore"] = settings.explore_runs
    spec = checked_spec(size, gpu_memory=settings.gpu_memory, **chosen)
    if settings.parity and "parity" not in given:
        spec = replace(spec, parity="if it trains")
    ranks = arguments.get("ranks")
    least = _least_ranks(arguments)
    if isinstance(ranks, int) and spec.size < least:
        raise InputError(f"ranks={spec.size} is less than min_ranks={least}")
    offered = spec.size if ranks is None else max(settings.sizes or [0])
    if 0 < offered < least:
        skip_at_item(f"needs {least} ranks or more, and --dist-ranks is {offered}")
    spec = devices.placed(spec, share_gpus=settings.share_gpus, virtual=settings.virtual_gpus)
    if arguments.get("weightless") and not spec.weightless:
        raise InputError(f"weightless=True runs NCCL, so it does not go with {spec.backend}")
    if obstacle := devices.unmet_need(spec):
        if settings.backend == spec.backend:
            raise InputError(f"--dist-backend=nccl cannot run this test: {obstacle}")
        skip_at_item(f"needs NCCL: {obstacle}")
    return spec


def _size_from(function: Any, values: Mapping[str, Any]) -> Any:
    """Call a `ranks` function with the parameters that it names."""
    wanted = inspect.signature(function).parameters
    for name, parameter in wanted.items():
        if name not in values and parameter.default is parameter.empty:
            raise InputError(
                f"ranks takes {name!r}, which is not parametrized or drawn by @given."
                " Fixtures run in the ranks, too late to set their number"
            )
    try:
        return function(**{name: values[name] for name in wanted if name in values})
    except Exception as error:
        raise InputError(f"the ranks function raised {error!r}") from None

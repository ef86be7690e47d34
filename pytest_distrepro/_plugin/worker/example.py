"""Runs a body on the one example that the controller's Hypothesis drew.

It runs as an explicit example of a real `@given`, so that `note`, `event`, `target` and `assume`
find the context they expect. What they record goes back to the controller.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .. import compat

if TYPE_CHECKING:
    from ..._rank.main import Rank


@contextmanager
def pinned_example(item: Any, example: Mapping[str, Any], rank: Rank) -> Iterator[None]:
    """Make the item run its body once, on this example."""
    test, function = item.obj, compat.given_layers(item)[-1]
    body, raised = function.hypothesis.inner_test, list[BaseException]()

    @functools.wraps(body)
    def run_body(*args: Any, **values: Any) -> None:
        __tracebackhide__ = True
        _observe(rank, raised, lambda: body(*args, **{**values, **example}))

    @functools.wraps(test)
    def run_once(*args: Any, **fixtures: Any) -> None:
        __tracebackhide__ = True
        test(*args, **fixtures)
        if raised:
            raise raised[0]

    function.hypothesis.inner_test = run_body
    _keep_to_one_example(function, example)
    vars(run_once).update(vars(function))  # Hypothesis's plugin reads the settings from the item.
    item.obj = run_once
    try:
        yield
    finally:  # A reused rank runs further examples.
        function.hypothesis.inner_test, item.obj = body, test


def _keep_to_one_example(function: Any, names: Mapping[str, Any]) -> None:
    """Make a `@given` function run once, on placeholders for the arguments with these names."""
    from hypothesis import HealthCheck, Phase, Verbosity, example, settings

    compat.forget_examples(function)
    example(**dict.fromkeys(names))(function)
    only_explicit = settings(
        phases=[Phase.explicit],
        deadline=None,
        database=None,
        verbosity=Verbosity.normal,
        suppress_health_check=list(HealthCheck),
    )
    compat.use_settings(function, only_explicit)


def _observe(rank: Rank, raised: list[BaseException], body: Callable[[], object]) -> None:
    """Run a body within Hypothesis's context, and keep its exception from Hypothesis's handling."""
    __tracebackhide__ = True
    from hypothesis.control import current_build_context
    from hypothesis.reporting import with_reporter

    from ..._rank.process import reseed

    data = current_build_context().data
    reseed(rank.start)  # Hypothesis has just given every rank the same seed.
    try:
        with with_reporter(lambda text: rank.note("hypothesis note", str(text))):
            body()
    except BaseException as error:
        raised.append(error)
    rank.note("hypothesis observations", (dict(data.events), dict(data.target_observations)))


@dataclass(frozen=True)
class InExample:
    """Wraps the body of a `dist_run` under `@given`, so that it has Hypothesis's context too."""

    body: Callable[[Rank], None]

    def __call__(self, rank: Rank) -> None:
        from hypothesis import given, strategies

        raised: list[BaseException] = []

        @given(nothing=strategies.none())
        def run_body(nothing: None) -> None:
            _observe(rank, raised, lambda: self.body(rank))

        _keep_to_one_example(run_body, {"nothing": None})
        run_body()
        if raised:
            raise raised[0]

"""Hypothesis across ranks: the controller draws and shrinks, and each example gets a fresh world.

In a rank, the example runs as an explicit one of a real `@given`, so that `note`, `event`,
`target` and `assume` find the context they expect. What they record goes back to the controller.
"""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NoReturn

import cloudpickle
import pytest

from ..._model.errors import InputError
from ..._model.text import ranks_text
from ..marker import Misuse, parameters, plain_errors

if TYPE_CHECKING:
    from ..._launch.outcome import Outcome
    from ..._rank.main import Rank


def is_given(item: pytest.Item) -> bool:
    return hasattr(getattr(item, "obj", None), "hypothesis")


def _layers(item: Any) -> list[Any]:
    """The test's function, and those that it wraps down to the one that `@given` made."""
    layers = [getattr(item.obj, "__func__", item.obj)]
    while hasattr(getattr(layers[-1], "__wrapped__", None), "hypothesis"):
        layers.append(layers[-1].__wrapped__)
    return layers


def _is_drawing() -> bool:
    return "hypothesis" in sys.modules and sys.modules["hypothesis"].currently_in_test_context()


def allow_for_worlds(item: pytest.Item) -> None:
    """An example takes as long as its world, and function-scoped fixtures are fresh in each."""
    if not is_given(item):
        return
    from hypothesis import HealthCheck, Phase, settings

    checks = {HealthCheck.too_slow, HealthCheck.differing_executors}
    if item.get_closest_marker("dist"):
        checks.add(HealthCheck.function_scoped_fixture)
    for function in _layers(item):
        own = function._hypothesis_internal_use_settings
        function._hypothesis_internal_use_settings = settings(
            own,
            deadline=None,
            suppress_health_check=[*checks.union(own.suppress_health_check)],
            # It would vary each part of the shrunk example over hundreds more worlds.
            phases=[phase for phase in own.phases if phase is not Phase.explain],
        )


class _Fixture:
    def __repr__(self) -> str:
        return "<fixture>"


class _Stop(BaseException):
    """Gets past Hypothesis, which would otherwise try to shrink a timeout or a bad marker."""


def search(
    item: pytest.Function, run: Callable[[Mapping[str, Any]], None], timed_out: Callable[[], bool]
) -> None:
    """Have the item's own `@given` call `run` in place of the body."""
    __tracebackhide__ = True
    handle = item.obj.hypothesis
    body = handle.inner_test
    others = {name: parameters(item).get(name, _Fixture()) for name in item._fixtureinfo.argnames}

    @functools.wraps(body)
    def run_on_ranks(*_: Any, **values: Any) -> None:
        __tracebackhide__ = True
        example = {name: values[name] for name in values if name in handle._given_kwargs}
        try:
            with plain_errors():
                refuse_interactive(example)
            run(example)
        except (Exception, Misuse) as error:
            if isinstance(error, Misuse) or timed_out():
                raise _Stop(error) from None
            raise

    # Part of the database key, so that each parametrization keeps its own examples.
    run_on_ranks._hypothesis_internal_add_digest = item.nodeid.encode()  # type: ignore[attr-defined]
    handle.inner_test = run_on_ranks
    try:
        item.obj(**others)
    except _Stop as stop:
        raise stop.args[0] from None
    finally:
        handle.inner_test = body


def refuse_interactive(values: object) -> None:
    if not _is_drawing():
        return
    from hypothesis.internal.conjecture.data import ConjectureData

    class Inspector(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if isinstance(value, ConjectureData) or type(value).__name__ == "DataObject":
                raise InputError(
                    "st.data(), st.randoms() and st.functions() draw while the test runs, and ranks"
                    " cannot draw. Draw the values in @given, with @st.composite if they depend on"
                    " each other"
                )
            return super().reducer_override(value)

    try:
        Inspector(io.BytesIO()).dump(values)
    except InputError:
        raise
    except Exception:  # Said more plainly when it is sent.
        return


def reject() -> NoReturn:
    import hypothesis

    hypothesis.reject()


def pass_on(outcome: Outcome) -> None:
    """Make the calls to `note`, `event` and `target` that the ranks made."""
    if not _is_drawing():
        return
    import hypothesis

    notes: dict[str, list[int]] = {}
    for rank, text in outcome.noted("hypothesis note"):
        notes.setdefault(text, []).append(rank)
    for text, ranks in notes.items():
        everyone = len(set(ranks)) == len(outcome.run.ranks)
        hypothesis.note(text if everyone else f"[{ranks_text(ranks)}] {text}")
    scores: dict[str, float] = {}
    for _, (events, targets) in outcome.noted("hypothesis observations"):
        for name, payload in events.items():
            hypothesis.event(name, payload)
        scores.update({label: max(x, scores.get(label, x)) for label, x in targets.items()})
    for label, score in scores.items():
        with suppress(hypothesis.errors.InvalidArgument):  # An earlier `dist_run` has set it.
            hypothesis.target(score, label=label)


def pin_example(item: Any, example: Mapping[str, Any], rank: Rank) -> None:
    """In a rank: make the item run its body once, on this example."""
    test, function = item.obj, _layers(item)[-1]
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


def _keep_to_one_example(function: Any, names: Mapping[str, Any]) -> None:
    from hypothesis import HealthCheck, Phase, Verbosity, example, settings

    function.hypothesis_explicit_examples = []
    example(**dict.fromkeys(names))(function)
    function._hypothesis_internal_use_reproduce_failure = None
    function._hypothesis_internal_use_settings = settings(
        phases=[Phase.explicit],
        deadline=None,
        database=None,
        verbosity=Verbosity.normal,
        suppress_health_check=list(HealthCheck),
    )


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
    """A body for `dist_run` under `@given`."""

    body: Callable[[Rank], None]

    @classmethod
    def if_drawing(cls, body: Callable[[Rank], None]) -> Callable[[Rank], None]:
        return cls(body) if _is_drawing() else body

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

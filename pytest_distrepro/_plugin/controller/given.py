"""Runs a `@given` test: Hypothesis draws and shrinks here, and each example gets a fresh world."""

from __future__ import annotations

import functools
import io
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NoReturn

import cloudpickle
import pytest

from ..._launch.outcome import Outcome
from ..._model.errors import InputError
from ..._model.text import ranks_text
from .. import compat
from ..marker import Misuse, parameters, plain_errors


def is_given(item: pytest.Item) -> bool:
    return hasattr(getattr(item, "obj", None), "hypothesis")


def is_drawing() -> bool:
    """Return whether Hypothesis is running an example right now, without importing it."""
    return "hypothesis" in sys.modules and sys.modules["hypothesis"].currently_in_test_context()


def allow_for_worlds(item: pytest.Item) -> None:
    """Switch off the settings of Hypothesis that assume a quick example with shared fixtures.

    An example takes as long as its world, and function-scoped fixtures are fresh in each.
    """
    if not is_given(item):
        return
    from hypothesis import HealthCheck, Phase, settings

    checks = {HealthCheck.too_slow, HealthCheck.differing_executors}
    if item.get_closest_marker("dist"):
        checks.add(HealthCheck.function_scoped_fixture)
    for function in compat.given_layers(item):
        own = compat.settings_of(function)
        relaxed = settings(
            own,
            deadline=None,
            suppress_health_check=[*checks.union(own.suppress_health_check)],
            # It would vary each part of the shrunk example over hundreds more worlds.
            phases=[phase for phase in own.phases if phase is not Phase.explain],
        )
        compat.use_settings(function, relaxed)


class _Fixture:
    """Stands for a fixture in the controller, where Hypothesis only prints it."""

    def __repr__(self) -> str:
        return "<fixture>"


class _AbortSearch(BaseException):
    """Carries an error past Hypothesis, which would try to shrink a timeout or a bad marker."""


def search(
    item: pytest.Function, run: Callable[[Mapping[str, Any]], None], timed_out: Callable[[], bool]
) -> None:
    """Have the item's own `@given` call `run` with each example, in place of the body."""
    __tracebackhide__ = True
    handle = item.obj.hypothesis
    body = handle.inner_test
    drawn = compat.drawn_names(item.obj)
    others = {name: parameters(item).get(name, _Fixture()) for name in compat.argument_names(item)}

    @functools.wraps(body)
    def run_on_ranks(*_: Any, **values: Any) -> None:
        __tracebackhide__ = True
        example = {name: values[name] for name in values if name in drawn}
        try:
            with plain_errors():
                refuse_interactive(example)
            run(example)
        except (Exception, Misuse) as error:
            if isinstance(error, Misuse) or timed_out():
                raise _AbortSearch(error) from None
            raise

    # So that each parametrization keeps its own examples.
    compat.extend_database_key(run_on_ranks, item.nodeid)
    handle.inner_test = run_on_ranks
    try:
        item.obj(**others)
    except _AbortSearch as stop:
        raise stop.args[0] from None
    finally:
        handle.inner_test = body


def refuse_interactive(values: object) -> None:
    """Raise an `InputError` if anything within `values` would draw more while the test runs."""
    if not is_drawing():
        return

    class Inspector(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: object) -> Any:
            if compat.draws_later(value):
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
    except Exception:  # It cannot be pickled, which is reported when it is sent.
        return


def reject() -> NoReturn:
    import hypothesis

    hypothesis.reject()


def pass_on(outcome: Outcome) -> None:
    """Repeat here the calls to `note`, `event` and `target` that the ranks made."""
    if not is_drawing():
        return
    import hypothesis

    notes: dict[str, list[int]] = {}
    for rank, text in outcome.noted("hypothesis note"):
        notes.setdefault(text, []).append(rank)
    for text, ranks in notes.items():
        if len(set(ranks)) < len(outcome.run.ranks):
            text = f"[{ranks_text(ranks)}] {text}"
        hypothesis.note(text)
    scores: dict[str, float] = {}
    for _, (events, targets) in outcome.noted("hypothesis observations"):
        for name, payload in events.items():
            hypothesis.event(name, payload)
        for label, score in targets.items():
            scores[label] = max(score, scores.get(label, score))
    for label, score in scores.items():
        with suppress(hypothesis.errors.InvalidArgument):  # An earlier `dist_run` has set it.
            hypothesis.target(score, label=label)

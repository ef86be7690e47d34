"""Runs the worlds of one test item, and remembers what came of them."""

from __future__ import annotations

import inspect
import re
import tempfile
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

from ..._launch.forkserver.messages import Job
from ..._launch.launcher import Launcher
from ..._launch.outcome import Outcome
from ..._launch.results import CallResults, require_group, results_of
from ..._model.errors import DistReproError, InputError
from ..._model.run import Ending
from ..._model.spec import WorldSpec
from ..._model.verdicts import error_for
from ..._rank.bodies import Call
from ..._report.environment import environment_warnings
from ..._trials.parity import checking_parity
from ..._trials.repeats.experiment import Experiment
from ..._trials.runner import Runner, quietly
from .. import compat
from ..marker import listed_sizes, plain_errors, world_spec
from ..options import SETTINGS
from ..original import OriginalScript
from ..worker.coverage import Covered
from ..worker.example import InExample
from ..worker.jobs import Collect
from . import given
from .coverage import coverage_options
from .experiments import progress_for
from .timeouts import Timeouts

if TYPE_CHECKING:
    from ..._rank.main import Rank
    from ..._trials.explore.exploration import Exploration


@dataclass(frozen=True)
class Attempt:
    """One world of a test, with what it would take to run it again."""

    outcome: Outcome
    example: Mapping[str, Any] = field(default_factory=dict)  # What Hypothesis drew.
    call: tuple[Callable[..., Any], tuple[Any, ...]] | None = None  # What `dist_run` was given.


def attempts_behind(error: BaseException) -> list[tuple[BaseException, Attempt]]:
    """Return the failed worlds that an exception stands for. Hypothesis groups one for each bug."""
    if isinstance(error, BaseExceptionGroup) and not hasattr(error, "_dist_attempt"):
        attempts = []
        for inner in error.exceptions:
            attempts += attempts_behind(inner)
        return attempts
    attempt = vars(error).get("_dist_attempt")
    return [(error, attempt)] if attempt else []


class Worlds:
    """The worlds of one test item.

    A plain `dist` test has one. There are more under Hypothesis, with repeats, and when a test
    calls `dist_run` several times.
    """

    def __init__(self, item: pytest.Item, launcher: Launcher, timeouts: Timeouts) -> None:
        self.item = item
        self.settings = item.config.stash[SETTINGS]
        self.timeouts = timeouts
        self.latest: Attempt | None = None
        self.experiment = Experiment(self.settings.repeat, dict(self.settings.arms))
        self.explorations: list[dict[str, Any]] = []  # One for each world that was explored.
        self._launcher = launcher
        self._warned: set[str] = set()

    @cached_property
    def _folder(self) -> Path:
        name = re.sub(r"\W", "_", self.item.name, flags=re.ASCII)
        return compat.temporary_paths(self.item.config).mktemp(name[:30])

    @property
    def timed_out(self) -> bool:
        """Return whether pytest-timeout's limit for the whole test has run out."""
        return self.latest is not None and self.latest.outcome.run.ending is Ending.DEADLINE

    def run(self, spec: WorldSpec, body: Callable[[Rank], None]) -> Outcome:
        job = Job(body, Collect(self.item.path))
        runner = Runner(checking_parity(self._launch, self._rerun))
        if not spec.explore:
            return self.experiment.run(runner, job, spec)
        exploration = self._explore(job, spec)
        outcome = self.experiment.run(runner, job, replace(spec, explore=0))
        return exploration.added_to(outcome)

    def _explore(self, job: Job, spec: WorldSpec) -> Exploration:
        """Explore a world before its real run. That is not the test's time, and not its output."""
        from ..._trials.explore.exploration import Exploration

        launch = quietly(self._launcher)

        def launch_in_own_folder(spec: WorldSpec, job: Job) -> Outcome:
            return launch(spec, replace(job, shared_dir=self._new_shared_dir()))

        exploration = Exploration(launch_in_own_folder, job, spec, progress_for(self.item))
        with self.timeouts.taken_over(self.item):
            exploration.run()
        if data := exploration.data():
            self.explorations.append(data)
        return exploration

    def _new_shared_dir(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="world-", dir=self._folder), "shared")

    def _rerun(self, spec: WorldSpec, job: Job) -> Outcome:
        """Run a world that prints nothing, and takes nothing from the test's time limit."""
        job = replace(job, shared_dir=self._new_shared_dir())
        with self.timeouts.taken_over(self.item) as time_limit:
            return self._launcher.run(spec, job, echo=lambda *_: None, time_limit=time_limit)

    def _launch(self, spec: WorldSpec, job: Job) -> Outcome:
        """Run a single world, with a shared folder, coverage and the test's remaining time."""
        item = self.item
        if options := coverage_options(item.config):
            job = replace(job, body=Covered(job.body, options))
        job = replace(job, shared_dir=self._new_shared_dir())
        with self.timeouts.taken_over(item) as time_limit:
            outcome = self._launcher.run(spec, job, time_limit=time_limit)
            if time_limit:
                time_limit.left -= outcome.seconds
        for _, message in outcome.noted("misuse"):
            raise InputError(message)
        return outcome

    def conclude(self, attempt: Attempt) -> None:
        """Raise, skip or warn, as the test would have if it had run in this process."""
        __tracebackhide__ = True
        self.latest = attempt
        outcome = attempt.outcome
        for message in set(environment_warnings(outcome.run)) - self._warned:
            self._warned.add(message)
            self.item.warn(pytest.PytestWarning(message))
        if outcome.errors:
            _raise(attempt)
        if way_out := outcome.way_out:
            if way_out.verb == "reject":
                given.reject()
            if way_out.verb == "xfail":
                pytest.xfail(way_out.message)
            compat.skip_at_item(way_out.message)
        for verdict in outcome.verdicts:
            file, line = verdict.line[:2] if verdict.line else (str(self.item.path), 0)
            category = verdict.kind.raises
            assert issubclass(category, Warning)
            if verdict.message not in self._warned:
                warnings.warn_explicit(category(verdict.message), category, file, line)
                self._warned.add(verdict.message)

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], arguments: dict[str, Any]
    ) -> CallResults:
        """Carry out a call of `dist_run`. `arguments` are its keywords, which are the marker's."""
        __tracebackhide__ = True
        if self.latest and self.timed_out:
            _raise(self.latest)  # Under Hypothesis, later examples have no time left either.
        with plain_errors():
            is_plain = callable(function) and not inspect.iscoroutinefunction(function)
            if not is_plain and not isinstance(function, OriginalScript):
                raise InputError(f"dist_run takes a plain function first, not {function!r}")
            sizes = listed_sizes(arguments, self.settings)
            if len(sizes) > 1 and arguments.get("ranks") is not None:
                raise InputError("dist_run starts one world: parametrize the test over its ranks")
            given.refuse_interactive(args)
            size = max(sizes) if len(sizes) > 1 else sizes[0]
            spec = world_spec(arguments, size, _by_name(function, args), self.settings)
            if isinstance(function, OriginalScript):
                # A checkpoint from this run would make the next one skip the steps that it checks.
                scratch = bool(spec.explore) or spec.parity == "required"
                spec = replace(spec, init=False, scratch=scratch)
                outcome = self.run(spec, function.body(args))
                require_group(outcome)
            else:
                body = Call.of(function, *args)
                outcome = self.run(spec, InExample(body) if given.is_drawing() else body)
        given.pass_on(outcome)
        self.conclude(Attempt(outcome, call=(function, args)))
        return results_of(outcome)


def _by_name(function: Callable[..., Any], args: tuple[Any, ...]) -> Mapping[str, Any]:
    """Return a call's arguments by the names of their parameters, for a `ranks` function."""
    try:
        return inspect.signature(function).bind_partial(*args).arguments
    except (TypeError, ValueError):  # A builtin, or a wrong call, which the ranks will report.
        return {}


def _exception_for(outcome: Outcome) -> BaseException:
    """Return the exception to raise in this pytest for a failed world."""
    error = outcome.exception()
    if isinstance(error, pytest.exit.Exception):
        # It would end the session, perhaps with status 0. Only all ranks together may ask for that.
        asking = outcome.findings[0].sections[0].sites
        if len(asking) == len(outcome.run.ranks):
            return error
        return error_for(*outcome.errors)
    own = outcome.rank_failure
    if own and own[1].type_name == "Failed" and isinstance(error, DistReproError):
        return pytest.fail.Exception(outcome.report, pytrace=False)
    return error


def _raise(attempt: Attempt) -> NoReturn:
    """Raise a world's failure as if from the user's line.

    Hypothesis tells one bug from another by the line that raised, so a frame for that line is made
    up.
    """
    __tracebackhide__ = True
    outcome = attempt.outcome
    error = _exception_for(outcome)
    vars(error)["_dist_attempt"] = attempt
    if (line := outcome.errors[0].line) is None:
        raise error
    code = compile("\n" * (line.line - 1) + "raise error", line.file, "exec")
    exec(code.replace(co_name=line.function), {"error": error})
    raise AssertionError("unreachable")

"""A search's view of the runner: it asks about configurations, and the runner runs trials."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..._storage.journal import Bug, TrialRecord, worst
from ..runner import Runner, Trial
from .workload import Configuration


class SearchAnswers:
    """What a search knows so far. Asking about a configuration runs it, if that is needed.

    A search depends only on its seed and on these answers. So it resumes by asking the same
    questions again, which the runner answers from the journal.
    """

    def __init__(self, runner: Runner, trial_of: Callable[[Configuration], Trial]) -> None:
        self.runner = runner
        self.shrunk: set[Bug] = set()
        self._trial_of = trial_of

    @property
    def records(self) -> dict[Configuration, list[TrialRecord]]:
        return self.runner.records

    def of(self, configuration: Configuration) -> TrialRecord:
        """Return a configuration's worst record. It is run only if it has none."""
        if configuration in self.records:
            return worst(self.records[configuration])
        return self.again(configuration)

    def again(self, configuration: Configuration) -> TrialRecord:
        """Try a configuration once more, whatever is known of it."""
        return self.runner.recall_or_run(self._trial_of(configuration))

    def smallest(self, bug: Bug) -> Configuration:
        """Return the configuration that stands for a bug."""
        return self.runner.failures[bug].trial.subject

    def unshrunk(self) -> list[Bug]:
        return [bug for bug in self.runner.failures if bug not in self.shrunk]

    def prefer_first_of(self, configurations: Sequence[Configuration]) -> None:
        """Let each bug be shown by the earliest of these configurations that has it."""
        for configuration in reversed(configurations):
            for record in self.records.get(configuration, ()):
                if record.failed:
                    self.runner.prefer(configuration, record.bug)

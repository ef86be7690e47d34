"""What came of one world, and the exception that stands for it."""

from __future__ import annotations

import pickle
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from .._model.channel import Note
from .._model.findings import Finding, Kind
from .._model.run import Failure, Run
from .._model.spec import WorldSpec
from .._model.verdicts import Verdict, error_for
from .._report import wording


@dataclass(frozen=True)
class Outcome:
    """The result of one job on one world: its records, its findings and the ranks' notes."""

    spec: WorldSpec
    run: Run
    findings: list[Finding]  # The root cause first.
    notes: list[list[Note]]  # By rank.
    seconds: float  # From the start of the ranks.

    @cached_property
    def verdicts(self) -> list[Verdict]:
        """Return the findings in words."""
        return wording.verdicts(self.findings, self.run)

    @property
    def errors(self) -> list[Verdict]:
        """Return the verdicts that fail the run, the root cause first."""
        return [verdict for verdict in self.verdicts if verdict.severity == "error"]

    @property
    def way_out(self) -> Failure | None:
        """Return the skip, xfail or rejected example that ended a world in which nothing failed.

        If the ranks differ, a rejected example comes first, and otherwise the lowest rank decides.
        """
        if self.errors:
            return None
        failures = [log.failure for log in self.run.ranks if log.failure]
        return max(failures, key=lambda failure: failure.verb == "reject", default=None)

    def noted(self, topic: str) -> list[tuple[int, Any]]:
        """Return the rank and the content of each note that a body sent on this topic."""
        contents = []
        for rank, notes in enumerate(self.notes):
            for note in notes:
                if note.topic == topic:
                    contents.append((rank, note.content))
        return contents

    @property
    def rank_failure(self) -> tuple[int, Failure] | None:
        """Return the rank and its exception, if a rank's own exception is the root cause."""
        if not self.errors or self.errors[0].kind is not Kind.RANK_ERROR:
            return None
        rank = self.errors[0].sites[0].rank
        failure = self.run.ranks[rank].failure
        if failure and failure.verb == "fail":
            return rank, failure
        return None

    @property
    def report(self) -> str:
        """Return the errors as the user reads them, led by the name of the exception."""
        ours = error_for(*self.errors)
        if self.rank_failure:
            return str(ours)
        return f"{type(ours).__name__}: {ours}"

    def exception(self) -> BaseException:
        """Return the exception to raise for a failed world.

        If a rank's own exception is the root cause, it keeps its type and gets the report as a
        note.
        """
        if self.rank_failure:
            rank, failure = self.rank_failure
            pickles = dict(self.noted("exception"))[rank]
            if error := unpacked(pickles, failure):
                error.add_note(f"\n{self.report}")
                return error
        return error_for(*self.errors)


def unpacked(pickles: list[bytes], failure: Failure) -> Exception | None:
    """Rebuild a rank's exception from the first of its pickles that loads here.

    A pickle holds either the exception or only its class. A rank's `KeyboardInterrupt` or
    `SystemExit` is not rebuilt, since raising it would end this process.
    """
    for data in pickles:
        with suppress(Exception):
            error = pickle.loads(data)
            if isinstance(error, type):
                error = error.__new__(error)  # type: ignore[call-overload]
                error.args = (failure.message.partition(": ")[2],)
            if isinstance(error, Exception):
                return error
    return None

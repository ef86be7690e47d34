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
    spec: WorldSpec
    run: Run
    findings: list[Finding]  # The root cause first.
    notes: list[list[Note]]  # By rank.
    seconds: float  # From the start of the ranks.

    @cached_property
    def verdicts(self) -> list[Verdict]:
        return wording.verdicts(self.findings, self.run)

    @property
    def errors(self) -> list[Verdict]:
        return [verdict for verdict in self.verdicts if verdict.severity == "error"]

    @property
    def way_out(self) -> Failure | None:
        """The skip, xfail or rejection that ended a world in which nothing failed."""
        failures = [log.failure for log in self.run.ranks if log.failure and not self.errors]
        return max(failures, key=lambda failure: failure.verb == "reject", default=None)

    def noted(self, topic: str) -> list[tuple[int, Any]]:
        """Each rank and content of the notes on a topic."""
        return [
            (rank, note.content)
            for rank, notes in enumerate(self.notes)
            for note in notes
            if note.topic == topic
        ]

    @property
    def rank_failure(self) -> tuple[int, Failure] | None:
        """The rank whose own exception is the root cause, with that exception."""
        if not self.errors or self.errors[0].kind is not Kind.RANK_ERROR:
            return None
        rank = self.errors[0].sites[0].rank
        failure = self.run.ranks[rank].failure
        return (rank, failure) if failure and failure.verb == "fail" else None

    @property
    def report(self) -> str:
        """The errors as the user reads them, led by the exception's name."""
        ours = error_for(*self.errors)
        return str(ours) if self.rank_failure else f"{type(ours).__name__}: {ours}"

    def exception(self) -> BaseException:
        """Our own error or, for a rank's exception, one of its type with the report attached."""
        if self.rank_failure:
            rank, failure = self.rank_failure
            pickles = dict(self.noted("exception"))[rank]
            if error := unpacked(pickles, failure):
                error.add_note(f"\n{self.report}")
                return error
        return error_for(*self.errors)


def unpacked(pickles: list[bytes], failure: Failure) -> Exception | None:
    """Only an `Exception`: a rank's `KeyboardInterrupt` or `SystemExit` is not ours."""
    for data in pickles:
        with suppress(Exception):
            error = pickle.loads(data)
            if isinstance(error, type):
                error = error.__new__(error)  # type: ignore[call-overload]
                error.args = (failure.message.partition(": ")[2],)
            if isinstance(error, Exception):
                return error
    return None

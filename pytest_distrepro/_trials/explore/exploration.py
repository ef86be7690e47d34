"""Runs the trials that explore one program, and says what came of them.

    exploration = Exploration(launch, job, spec, say)
    exploration.run()                      # In worlds that throw their files away.
    outcome = exploration.added_to(launcher.run(spec, job))

The program's real run comes last, and nothing is done to it. So every rerun sees the files that
the real run sees, and the outputs and the verdict are those of a run without the option.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

from ..._analysis.latent import LatentHang, NotExplored
from ..._launch.forkserver.messages import Job
from ..._launch.outcome import Outcome
from ..._model.findings import (
    DEADLOCKS,
    MISMATCHES,
    STALLS,
    WARNINGS,
    Caveat,
    Finding,
    Kind,
    Section,
    Site,
    Topic,
)
from ..._model.reads import POSSIBLE_EVENTS, Applied, Change, Read, ReadKind
from ..._model.run import Run
from ..._model.spec import WorldSpec
from ..._model.text import place_text
from ..._rank import scratch
from ..._rank.interventions.reads import LoggedReads
from ..._report.prose import text_of
from ..._report.wording.latent import injection_text
from ..runner import Budget, BudgetSpentError, Launch, Runner, Trial
from .branches import parting_of
from .candidates import Batch, Candidate, RerunPlan, plan
from .survey import ReadSurvey

_SHORTEST_TIMEOUT = 10.0  # Seconds. A change can make a rank spin, and that should not take long.
# These stalls are deadlocks that only lacked a proof, because some thread was still running.
_UNPROVEN = (Caveat.THREAD_COULD_ACT, Caveat.WAIT_UNPROVEN)


class _Rerun(NamedTuple):
    outcome: Outcome
    survey: ReadSurvey
    applied: Batch  # The candidates whose change was carried out.
    hangs: bool


def unprotected_files(*, is_multinode: bool = False) -> str | None:
    """Return the notice to give before the first rerun, if what reruns write would last."""
    obstacle = "the ranks are on several nodes" if is_multinode else scratch.obstacle()
    if obstacle is None:
        return None
    return (
        f"exploring cannot throw away the files that reruns write, because {obstacle}."
        " Each run will see what the runs before it have left."
    )


class Exploration:
    """Surveys a program, and reruns it with changed answers until it hangs or all are tried.

    Several changes share a rerun. If that passes with the same calls as the survey, all of them are
    harmless. Otherwise one of them may hide another, so the batch is halved.
    """

    def __init__(
        self, launch: Launch, job: Job, spec: WorldSpec, say: Callable[[str], None]
    ) -> None:
        self._job = job
        self._asked_for = spec
        self._say = say
        # Only a hang matters in these worlds, and the other checks would cost time.
        unchecked = spec.unchecked | WARNINGS | {Kind.STREAM_RACE}
        self._spec = replace(spec, scratch=True, strict=False, unchecked=unchecked, explore=0)
        self._budgeted = Runner(launch, budget=Budget(runs=spec.explore))
        self._unbudgeted = Runner(launch)  # For the survey, and to follow up a hang.
        self._baseline: Outcome | None = None
        self._latent: Outcome | None = None
        self._plan = RerunPlan([], {})
        self._tried: set[Change] = set()
        self._inapplicable: set[Change] = set()  # A rerun did not carry these out.

    def run(self) -> None:
        if self._spec.size == 1 or self._spec.semantics.simulated:
            return
        self._say("exploring: logging what the ranks read")
        trial = Trial("survey", self._job, self._spec, (LoggedReads(with_lines=True),))
        _, self._baseline = self._unbudgeted.run(trial)
        self._survey = ReadSurvey(self._baseline)
        if self._baseline.errors or self._baseline.way_out:
            return
        timeout = min(self._spec.timeout, max(_SHORTEST_TIMEOUT, 2 * self._baseline.seconds))
        self._spec = replace(self._spec, timeout=timeout)
        self._plan = plan(self._survey)
        with suppress(BudgetSpentError):
            for batch in self._plan.batches:
                self._try(batch, self._budgeted)

    def _try(self, batch: Batch, runner: Runner) -> None:
        """Find out what each change of a batch does, unless a hang has been confirmed."""
        assert self._baseline
        if self._latent or not batch:
            return
        rerun = self._rerun(batch, runner)
        applied = rerun.applied
        if not applied:
            self._inapplicable.update(_changes(batch))
            return
        has_same_calls = _calls(rerun.outcome.run) == _calls(self._baseline.run)
        is_unchanged = has_same_calls and not rerun.outcome.errors
        passes_on_one_clock = _is_one_clock(applied) and not rerun.outcome.errors
        if len(applied) == 1 or is_unchanged or passes_on_one_clock:
            self._tried.update(_changes(applied))
            if rerun.hangs:
                self._confirm(applied[0])
        else:
            for part in _split(applied):
                self._try(part, self._unbudgeted if rerun.hangs else runner)
        others = [candidate for candidate in batch if candidate not in applied]
        if is_unchanged:
            self._inapplicable.update(_changes(others))
        else:
            self._try(others, runner)

    def _rerun(self, batch: Batch, runner: Runner, *, with_lines: bool = False) -> _Rerun:
        assert self._baseline
        most_calls = 1000 + 10 * max(len(log.records) for log in self._baseline.run.ranks)
        changes = _changes(batch)
        reads = LoggedReads(changes, with_lines, most_calls)
        record, outcome = runner.run(Trial(changes, self._job, self._spec, (reads,)))
        survey = ReadSurvey(outcome)
        done: set[Change] = set()
        for rank in survey.everyone:
            done.update(each.change for each in survey.applied(rank))
        places = dict.fromkeys(place_text(candidate.line) for candidate in batch)
        where = next(iter(places)) if len(places) == 1 else f"{len(places)} lines"
        left = sum(map(len, self._plan.batches)) - len(self._tried | self._inapplicable)
        self._say(
            f"exploring: rerun {self._reruns}, {where}: {record.result} (changes left: {left})"
        )
        applied = [candidate for candidate in batch if candidate.change in done]
        return _Rerun(outcome, survey, applied, _hang_in(outcome) is not None)

    @property
    def has_found_a_hang(self) -> bool:
        return self._latent is not None

    @property
    def _reruns(self) -> int:
        """Return how many worlds have run, leaving out the survey."""
        return self._budgeted.runs + max(0, self._unbudgeted.runs - 1)

    def _confirm(self, candidate: Candidate) -> None:
        """Run the one change again, and keep the finding if it hangs this time too."""
        rerun = self._rerun([candidate], self._unbudgeted, with_lines=True)
        hang = _hang_in(rerun.outcome)
        if hang is None or not rerun.applied:
            return
        changed: dict[int, Applied] = {}
        for rank in candidate.change.ranks:
            for applied in rerun.survey.applied(rank):
                changed[rank] = applied
        odd = max(changed) if len(changed) < self._spec.size else None
        parting = parting_of(rerun.survey, hang, odd)
        read = candidate.read
        if parting.read and _shows_change(behind := parting.read.sites[0].act, candidate):
            read = behind
        sites = tuple(Site(rank, read, read.stack) for rank in changed)
        reading = Section(sites, topic=Topic.READ)
        finding = LatentHang(
            sections=(reading, *filter(None, [parting.branch]), *hang.sections[:1]),
            cycle=hang.cycle,
            read=read,
            source=candidate.source,
            ranks=tuple(changed),
            applied=changed[max(changed)],
            hang=hang,
        )
        for rank in changed:
            rerun.outcome.run.ranks[rank].injected.append(injection_text(finding))
        self._latent = replace(rerun.outcome, spec=self._asked_for, findings=[finding])

    def added_to(self, real: Outcome) -> Outcome:
        """Return what to report, given the outcome of the program's real run.

        A failure of the real run comes before a hang that only a rerun showed. If the survey failed
        or skipped where the real run passed, a finding says that nothing was explored.
        """
        baseline = self._baseline
        if baseline is None or real.way_out:
            return real
        if real.errors:
            return self._with_parting(real, baseline)
        if self._latent:
            return replace(self._latent, notes=real.notes)
        if (baseline.errors or baseline.way_out) and Kind.NOT_CHECKED not in real.spec.unchecked:
            reason = baseline.errors[0].headline if baseline.errors else "it skipped itself"
            finding = NotExplored(reason=reason, fatal=real.spec.strict)
            return replace(real, findings=[*real.findings, finding])
        return real

    def _with_parting(self, real: Outcome, baseline: Outcome) -> Outcome:
        """Add where the ranks parted, if the survey hung as the real run has."""
        cause, *others = real.findings
        hang = _hang_in(baseline)
        if hang is None or _hang_in(real) is None:
            return real
        sections = filter(None, parting_of(self._survey, hang))
        remarks = [each for each in cause.remarks if each.caveat is not Caveat.EXPLORING_SHOWS_WHY]
        cause = replace(cause, sections=(*cause.sections, *sections), remarks=tuple(remarks))
        return replace(real, findings=[cause, *others])

    def data(self) -> dict[str, Any] | None:
        """Count the lines whose reads were found and tried, or return None if none were."""
        if self._baseline is None or self._baseline.errors or self._baseline.way_out:
            return None
        found = set(self._plan.changes)
        for rank in self._survey.everyone:
            for read in self._survey.reads(rank):
                if read.kind not in POSSIBLE_EVENTS:
                    found.add(read.stack[-1])
        tried = 0
        left_out = []
        for line, changes in self._plan.changes.items():
            if not changes.isdisjoint(self._tried):
                tried += 1
            if changes - self._tried - self._inapplicable and not self._latent:
                left_out.append(line)
        counts = {
            "reads": len(found),
            "could_differ": len(self._plan.changes),
            "tried": tried,
            "reruns": self._reruns,
            "left_out": list(map(place_text, sorted(left_out))),
        }
        summary = text_of("exploration.txt.jinja", has_hung=self.has_found_a_hang, **counts)
        return {**counts, "summary": summary}


def _changes(batch: Batch) -> tuple[Change, ...]:
    return tuple(candidate.change for candidate in batch)


def _shows_change(read: object, candidate: Candidate) -> TypeGuard[Read]:
    """Return whether a read gets the changed answer too. The candidate has only one of those."""
    if not isinstance(read, Read):
        return False
    if candidate.read.kind is ReadKind.CLOCK:  # The clock stays ahead.
        return read.kind is ReadKind.CLOCK
    return any(source.point.site == candidate.change.site for source in read.sources)


def _is_one_clock(batch: Batch) -> bool:
    """Return whether all these changes set one rank's clock forward, so that none hides another."""
    if len({candidate.change.ranks for candidate in batch}) > 1:
        return False
    return all(candidate.read.kind is ReadKind.CLOCK for candidate in batch)


def _split(batch: Batch) -> tuple[Batch, Batch]:
    """Take the changes of one clock out of a batch, since they act alike. Otherwise halve it."""
    for candidate in batch:
        clock = [other for other in batch if _is_one_clock([candidate, other])]
        if 1 < len(clock) < len(batch):
            return clock, [other for other in batch if other not in clock]
    half = len(batch) // 2
    return batch[:half], batch[half:]


def _calls(run: Run) -> list[list[tuple[str, str]]]:
    """Return the op and the group of each call, by rank."""
    calls = []
    for log in run.ranks:
        calls.append([(record.op, record.group) for record in log.records])
    return calls


def _hang_in(outcome: Outcome) -> Finding | None:
    """Return the root cause, if it is that ranks wait for each other or make different calls."""
    if not outcome.errors:
        return None
    cause = outcome.findings[0]
    if cause.kind in DEADLOCKS | MISMATCHES:
        return cause
    is_unproven = any(doubt.caveat in _UNPROVEN for doubt in cause.doubts)
    if cause.kind in STALLS and is_unproven:
        return cause
    return None

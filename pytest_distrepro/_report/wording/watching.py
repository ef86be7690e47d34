"""What `distrepro watch` says while a job runs, and the words for a node that falls silent."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from pathlib import Path

from ..._analysis.last_seen import last_seen
from ..._analysis.rules.silent_ranks import SilentRanks
from ..._model.findings import Kind
from ..._model.run import RankLog, Run
from ..._model.text import ranks_text, shortened
from ..._model.verdicts import Verdict
from ..phrases import ranks_do
from . import cards
from .caveats import remark_text
from .words import Words, words

RESUMED = "distrepro: the job is moving again, so that stall was no hang."
NOTHING_WATCHED = (
    "distrepro: nothing was checked: no Python process below the command called init_process_group."
    " One that did must have lost PYTHONPATH or DISTREPRO_SPOOL, or run in a container or on"
    " another node: put `distrepro watch` there."
)
FAILED_FOR_A_FINDING = "distrepro: the command succeeded. The status is 1 for the fault above."
_SAME_FOLDER = "Give every node's `distrepro watch` the same --dir, on a shared file system."


def report(verdicts: Sequence[Verdict], *, goes_on: bool) -> str:
    """Return the verdicts in full. With `goes_on`, their world is still being followed."""
    text = "\n".join(f"\ndistrepro: {verdict.label}: {verdict.message}" for verdict in verdicts)
    if goes_on and not verdicts[0].proven:
        text += "\n\ndistrepro: that is not proven, so the job goes on and is still watched."
    return text


def withdrawn(kind: Kind) -> str:
    if kind is Kind.REPLICA_DIVERGENCE:
        return "distrepro: the program has brought those replicas together, so that was no fault."
    return f"distrepro: the {kind} that was suspected has passed, so that was no fault."


def kept(folder: Path) -> str:
    return f"\ndistrepro: kept the evidence in {folder}"


def not_kept(problem: Exception) -> str:
    return f"\ndistrepro: warning: {problem}."


def state_not_saved(folder: Path, error: OSError) -> str:
    return (
        f"distrepro: warning: could not save the watcher's state in {folder}: {error.strerror}."
        " The job is still watched, and its records pile up there until a save succeeds."
    )


def stopped(headline: str) -> str:
    """Repeat the headline, since the launcher's tracebacks lie between the report and this."""
    return f"distrepro: ended the job, as --stop asks: {headline.splitlines()[0]}"


def ended_while_idle(run: Run, seconds: float) -> str:
    lead = (
        f"distrepro: the job was ended after {seconds:.0f} s without progress. No hang was proven."
    )
    remarks = [remark_text(remark, run) for remark in last_seen(run)]
    return "\n  ".join([lead, *remarks])


def ended_weightless(run: Run) -> str:
    """Return what a weightless world is run to learn, and what its lack of findings leaves open."""
    sentences = [f"distrepro: no fault was found on {cards.cards_text(run)}.", cards.SKIPPED_CHECKS]
    if peaks := cards.peaks_text(run):
        sentences.append(f"{peaks} {cards.PEAKS_LEAVE_OUT}")
    return "\n  ".join(sentences)


def pointer(host: str) -> str:
    return f"distrepro: there is a finding about this job, which {host} prints."


def fallen_silent(hosts: Sequence[str]) -> str:
    return (
        f"distrepro: {shortened(hosts)} fell silent. Nothing is proven about the ranks there until"
        " they are heard again."
    )


def heard_again(hosts: Sequence[str]) -> str:
    return f"distrepro: {shortened(hosts)} can be heard again."


def unchecked(run: Run) -> str:
    """Return a warning if a world ended without a finding while some of its ranks were silent."""
    silent = [log for log in run.ranks if log.silent]
    if not silent:
        return ""
    text = f"distrepro: not every call was checked: {_silence(silent)}."
    if not all(log.host for log in silent):
        text += f" {_SAME_FOLDER}"
    return text


def overflowed(run: Run) -> str:
    lead = "distrepro: too many calls are unmatched to keep, so this world goes on unwatched."
    return f"{lead}\n{unchecked(run)}".rstrip()


def _silence(logs: Iterable[RankLog]) -> str:
    logs = list(logs)
    who = ranks_do((log.rank for log in logs), "is", "are")
    if hosts := sorted({log.host for log in logs} - {""}):
        return f"{who} silent, on {shortened(hosts)}"
    return f"nothing was ever heard from {ranks_text(log.rank for log in logs)}"


@words.register
def _silent_ranks(found: SilentRanks, run: Run) -> Words:
    logs = [run.ranks[rank] for rank in found.silent]
    advice = "See whether that node is up, can reach the shared folder, and still runs its watcher."
    if not all(log.host for log in logs):
        advice = f"If they run at all, they have yet to call init_process_group. {_SAME_FOLDER}"
    return Words(_silence(logs), advice)

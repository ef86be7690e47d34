"""Rule: a rank that raised, died or skipped alone is a cause; whoever waits for it is not."""

from __future__ import annotations

import re
import signal
from collections.abc import Hashable, Mapping
from dataclasses import replace

from .._model.findings import Finding, Kind, Section, Site
from .._model.run import Failure, RankLog, Status
from .._model.text import ranks_do, ranks_text, sentence, shortened
from .blame import minority
from .ledger import Ledger
from .positions import positions
from .waits import Wait

_MOST_MESSAGES = 5
_DDP_UNFINISHED = "Expected to have finished reduction"
_OWN_INIT = "The default group is ready in a dist test. To make it yourself, pass init=False."
_ADDRESS = re.compile(r"0x[0-9a-f]{6,}")


def crashes(ledger: Ledger, waits: Mapping[int, Wait]) -> list[Finding]:
    alike: dict[int, list[RankLog]] = {}
    for log in ledger.run.ranks:
        if log.status is Status.DEAD and not ledger.run.excuses(log):
            alike.setdefault(log.exit_code or 0, []).append(log)
    findings = []
    for code, logs in alike.items():
        ranks = tuple(log.rank for log in logs)
        how = f"exited with status {code}" if code >= 0 else f"died of {_signal_name(-code)}"
        advice = ""
        if code == -signal.SIGKILL and not any(log.exit_stack for log in logs):
            advice = "Nothing in the rank asked for that. Look for the out-of-memory killer."
        findings.append(
            Finding(
                Kind.RANK_CRASH,
                f"{ranks_text(ranks)} {how} before the test was over",
                ranks,
                (Section("", tuple(map(_crash_site, logs))), *_others(ledger, waits, ranks)),
                advice=advice,
            )
        )
    return findings


def _signal_name(number: int) -> str:
    return {known.value: known.name for known in signal.Signals}.get(number, f"signal {number}")


def _crash_site(log: RankLog) -> Site:
    if log.exit_stack or not log.records:
        return Site(log.rank, "died", log.exit_stack)
    return Site(log.rank, f"died after its {log.records[-1].op}", log.records[-1].stack)


def errors(ledger: Ledger, waits: Mapping[int, Wait], *, symptoms: bool) -> list[Finding]:
    """A finding for each distinct exception: the backend's own (`symptoms`), or the others."""
    logs = ledger.run.ranks
    verbs = {log.failure and log.failure.verb for log in logs}
    alike: dict[Hashable, dict[int, Failure]] = {}
    for log in logs:
        failure = log.failure
        if failure is None or failure.gave_up != symptoms:
            continue
        if failure.verb == "fail" or (len(verbs) > 1 and failure.verb != "reject"):
            key = failure.type_name, failure.when, failure.stack
            alike.setdefault(key, {})[log.rank] = failure
    # A failure in teardown often follows from another, and the one with fewer records came first.
    order = sorted(alike.values(), key=lambda failures: min(map(_precedence, failures.values())))
    return [_error(ledger, waits, failures, first=failures is order[0]) for failures in order]


def _precedence(failure: Failure) -> tuple[bool, bool, int]:
    return failure.verb != "fail", failure.when == "teardown", failure.issued


def _error(
    ledger: Ledger, waits: Mapping[int, Wait], failures: dict[int, Failure], first: bool
) -> Finding:
    ranks, failure = tuple(failures), next(iter(failures.values()))
    everyone = len(ranks) == len(ledger.run.ranks)
    raised = Section(
        "", tuple(Site(r, f"raised {f.type_name}", f.stack) for r, f in failures.items())
    )
    others = _others(ledger, waits, ranks) if first else []
    if own := failure.finding:
        return replace(own, sections=(*own.sections, raised, *others))
    if failure.verb != "fail":
        left = tuple(site._replace(action=f"called {failure.verb}") for site in raised.sites)
        return Finding(
            Kind.RANK_ERROR,
            f"only {ranks_text(ranks)} called {failure.verb}: {failure.message}",
            minority({log.rank: log.rank in ranks for log in ledger.run.ranks}) or ranks,
            (Section("", left), *others),
            advice=f"A test that did not run on every rank has not passed: {failure.verb} on all.",
        )
    variants: dict[str, list[int]] = {}
    for rank, each in failures.items():
        variants.setdefault(_ADDRESS.sub("0x...", each.message), []).append(rank)
    notes = [
        f"On {ranks_text(some)}: {_first_line(message)}"
        for message, some in list(variants.items())[1:_MOST_MESSAGES]
    ]
    if len(variants) > _MOST_MESSAGES:
        notes.append(f"... and {len(variants) - _MOST_MESSAGES} more messages.")
    when = "" if failure.when == "call" else f" in {failure.when}"
    summary = _first_line(failure.message) or "an exception"
    return Finding(
        Kind.RANK_ERROR,
        f"{summary} (on {ranks_text(ranks)}{when})",
        () if everyone and len(ranks) > 1 else ranks,
        (raised, *others),
        details=(failure.traceback,) if failure.traceback else (),
        notes=tuple(notes),
        advice=_OWN_INIT if "default process group twice" in failure.message else "",
    )


def _first_line(message: str) -> str:
    return message.strip().partition("\n")[0]


def _others(ledger: Ledger, waits: Mapping[int, Wait], causes: tuple[int, ...]) -> list[Section]:
    logs = [log for log in ledger.run.ranks if log.rank not in causes]
    held = {log.rank for log in logs if not log.failure or log.failure.gave_up} & waits.keys()
    running = {log.rank for log in logs if not log.over and not log.failure} - held
    titles = {f"waiting on {ranks_text(causes)}": held, "still running, and stopped": running}
    return [
        Section(title, positions(ledger, waits, some)) for title, some in titles.items() if some
    ]


def ddp_raised(log: RankLog) -> bool:
    return log.failure is not None and _DDP_UNFINISHED in log.failure.message


def unused_parameters(ledger: Ledger, waits: Mapping[int, Wait]) -> Finding | None:
    """DDP reduces a bucket once all its gradients are in, so one that never comes stops it."""
    logs = ledger.run.ranks
    lacking = [
        log for log in logs if ddp_raised(log) or (log.unused_parameters and not log.failure)
    ]
    in_ddp = any(wait.record and wait.record.issuer == "ddp" for wait in waits.values())
    if not lacking or not (in_ddp or any(map(ddp_raised, lacking))):
        return None
    ranks = tuple(log.rank for log in lacking)
    return Finding(
        Kind.UNUSED_PARAMETER,
        f"DDP waits for gradients that {ranks_do(ranks, 'never computes')}",
        ranks if len(ranks) < len(logs) else (),
        (Section("", positions(ledger, waits, range(len(logs)))),),
        notes=unused_notes(lacking),
        advice="Use them in the loss on every rank, or pass find_unused_parameters=True to DDP.",
    )


def unused_notes(logs: list[RankLog]) -> tuple[str, ...]:
    alike: dict[tuple[str, ...], list[int]] = {}
    for log in logs:
        if log.unused_parameters:
            alike.setdefault(log.unused_parameters, []).append(log.rank)
    return tuple(
        sentence(f"{ranks_text(ranks)} gave DDP no gradient for {shortened(names)}")
        for names, ranks in list(alike.items())[:_MOST_MESSAGES]
    )

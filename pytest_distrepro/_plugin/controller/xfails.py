"""Keeps an xfail mark from hiding a failure that it was not meant for.

pytest judges a mark by one exception, and a world can fail in several ways at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import pytest

from ..._launch.outcome import Outcome, unpacked
from ..._model.findings import Finding, State
from .. import compat

_OWN_FAULTS = (State.FAILED, State.DIED, State.DIED_AFTER_CALL)


def added_marks_apply(outcome: Outcome) -> bool:
    """Return whether the xfail marks that ranks added as they ran cover this outcome.

    Such a mark excuses only the rank that added it. A hang or a mismatch needs it from every rank.
    """
    marked = {rank for rank, _ in outcome.noted("xfail mark")}
    if not outcome.errors or len(marked) == len(outcome.run.ranks):
        return True
    for finding in outcome.findings:
        for site in finding.sections[0].sites:
            if site.act not in _OWN_FAULTS or site.rank not in marked:
                return False
    return True


def unexpected(item: pytest.Item, outcome: Outcome) -> BaseException | None:
    """Return a failure besides the root cause that the mark's `raises` does not cover, if any."""
    for error in _other_errors(outcome):
        if not compat.xfail_covers(item, error):
            return error
    return None


def _other_errors(outcome: Outcome) -> Iterator[BaseException]:
    """Yield an exception for each failure that does not follow from the root cause."""
    root_cause, *others = outcome.findings
    for finding in others:
        # A rank that took part in a mismatch may well fail on what it received.
        if not _ranks(finding) <= _ranks(root_cause) and not _only_skipped(finding, outcome):
            yield replace(outcome, findings=[finding]).exception()
    if outcome.rank_failure:
        for _, (failure, pickles) in outcome.noted("later failure"):
            if failure.verb == "fail" and not failure.is_peer_failure:
                yield unpacked(pickles, failure) or Exception(failure.message)


def _ranks(finding: Finding) -> set[int]:
    return {site.rank for site in finding.sections[0].sites}


def _only_skipped(finding: Finding, outcome: Outcome) -> bool:
    """Return whether every rank of a finding ended in a skip, an xfail or a rejected example."""
    for rank in _ranks(finding):
        failure = outcome.run.ranks[rank].failure
        if not failure or failure.verb == "fail":
            return False
    return True

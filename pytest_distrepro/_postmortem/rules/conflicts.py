"""Finds calls that contradict each other, as in a live run, and adds what the evidence lacks."""

from collections.abc import Iterator
from dataclasses import replace

from ..._analysis.analysis import Analysis
from ..._analysis.rules import collective_mismatch, p2p_mismatch
from ..._model.findings import Caveat, Finding, Remark
from .wait_graph import with_doubts


def find_in_collectives(analysis: Analysis) -> Iterator[Finding]:
    for mismatch in collective_mismatch.find(analysis):
        if mismatch.awaited:
            number = mismatch.sections[0].number
            remark = Remark(Caveat.CALL_NOT_FOUND, tuple(sorted(mismatch.awaited)), (number,))
            mismatch = replace(mismatch, remarks=(remark,))
        yield mismatch


def find_in_transfers(analysis: Analysis) -> Iterator[Finding]:
    for mismatch in p2p_mismatch.find(analysis):
        yield with_doubts(mismatch, analysis.run)

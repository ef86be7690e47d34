"""Replays a finished run as NCCL would run it, to see whether it would jam.

There are two replays. The lenient one has unlimited send buffers, and orders only what NCCL must:
what jams there always jams. In the strict one each call waits for the last to end, unbuffered:
what jams only there depends on sizes, transports and syncs that a CPU run does not show.

The replay follows the NCCL backend of the torch that ran. Where `device_id` decides whether groups
are lazy or eager, both are replayed, because a CPU run cannot pass it.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import NamedTuple

from ..._model import backends
from ..._model.records import DEFAULT_GROUP, TRANSFERS, Collective
from ..._model.run import RankLog, Run
from ..ledger import Ledger
from ..order.playout import DONE, Playout, Step
from ..order.queues import Queues, acts, ends, reaches
from ..waits import Waits, wait_in_queue
from .lockstep import first_jam

# Records to replay past the first jam in lockstep, over all ranks. Beyond them all is taken to end.
_HORIZON = 50_000


class Odds(Enum):
    CERTAIN = auto()
    CERTAIN_IF_LAZY = auto()  # As the run was.
    POSSIBLE_IF_EAGER = auto()
    POSSIBLE = auto()


class Jam(NamedTuple):
    odds: Odds
    ledger: Ledger  # Of the run as it would be on NCCL.
    waits: Waits


def predicted_backend(run: Run) -> backends.Backend:
    """Return the NCCL backend that a run used, or that its torch would use on GPUs."""
    default = backends.default_nccl(run.environment)
    used = run.groups[DEFAULT_GROUP].nccl if DEFAULT_GROUP in run.groups else ""
    return default if used in ("", default.name) else backends.named(used)


def predict(ledger: Ledger) -> Jam | None:
    run = ledger.run
    if len(ledger.lanes) < 2 and not ledger.channels:
        return None
    if any(log.forgotten for log in run.ranks):
        return None  # What is left of a long job would seem to use its groups for the first time.
    eager = DEFAULT_GROUP in run.groups and run.groups[DEFAULT_GROUP].eager
    backend = predicted_backend(run)
    if not run.semantics.on_gpu:
        eager |= backend.always_eager
    modes = [eager] if eager or run.semantics.on_gpu else [False, True]
    left_out = _left_out(ledger)
    starts = first_jam(ledger, left_out, lazy=not eager, pairs=backend.has_pairs(eager=eager))
    if starts is None:
        return None
    span = max(50, _HORIZON // len(run.ranks))
    windows = [range(start, start + span) for start in starts]
    ledgers = [ledger]
    if not run.semantics.on_gpu:
        ledgers = [Ledger(_on_nccl(run, backend, each)) for each in modes]

    def replays(*, strict: bool) -> list[Waits]:
        return [_Replay(each, windows, left_out, strict=strict).waits() for each in ledgers]

    # A run that has just got through NCCL does not always jam there.
    lenient = [{}] if run.semantics.on_gpu else replays(strict=False)
    if lenient[0]:
        return Jam(Odds.CERTAIN if all(lenient) else Odds.CERTAIN_IF_LAZY, ledgers[0], lenient[0])
    if lenient[-1]:
        return Jam(Odds.POSSIBLE_IF_EAGER, ledgers[-1], lenient[-1])
    jams = zip(ledgers, replays(strict=True), strict=True)
    return next((Jam(Odds.POSSIBLE, each, waits) for each, waits in jams if waits), None)


def _left_out(ledger: Ledger) -> dict[int, set[int]]:
    """By rank, the records whose order on NCCL cannot be told from this run, or is torch's care.

    Those are the calls of other threads, receives from any source, and the transfers of pipeline
    schedules, which choose their order by the backend. Each takes its counterparts with it.
    """
    left_out = {log.rank: set(log.abandoned) for log in ledger.run.ranks}
    for log in ledger.run.ranks:
        distinct = dict(zip(map(id, log.records), log.records, strict=True))
        odd = {key for key, record in distinct.items() if _is_unordered(ledger, log.rank, record)}
        for index, record in enumerate(log.records if odd else ()):
            if id(record) in odd and index not in left_out[log.rank]:
                for rank, theirs in _whole_call(ledger, log.rank, index):
                    left_out[rank].add(theirs)
    return left_out


def _is_unordered(ledger: Ledger, rank: int, record: Collective) -> bool:
    if not ledger.run.groups[record.group].paired:
        return False
    if record.op in TRANSFERS and (record.issuer != "user" or record.peer in (None, rank)):
        return True
    return record.thread is not None or record.op == "monitored_barrier"


def _whole_call(ledger: Ledger, rank: int, index: int) -> Iterator[tuple[int, int]]:
    record = ledger.record(rank, index)
    if record.op not in TRANSFERS:
        yield from ledger.slot(record.group, ledger.number(rank, index)).items()
    else:
        yield from filter(None, [(rank, index), ledger.counterpart(rank, index)])


def _on_nccl(run: Run, backend: backends.Backend, eager: bool) -> Run:
    pairs = backend.has_pairs(eager=eager)
    moved: dict[int, Collective] = {}

    def on_gpu(record: Collective) -> Collective:
        if id(record) in moved:
            return moved[id(record)]
        if run.groups[record.group].cpu_only or record.op == "monitored_barrier":
            return record
        pairwise = pairs and record.op in TRANSFERS and not record.batched
        moved[id(record)] = replace(
            record, device=backends.NCCL.device, through_host=False, pairwise=pairwise
        )
        return moved[id(record)]

    logs = [replace(log, records=list(map(on_gpu, log.records)), destroyed={}) for log in run.ranks]
    groups = {name: replace(group, eager=eager) for name, group in run.groups.items()}
    return replace(run, ranks=logs, groups=groups, backend=backend.name)


class _Replay:
    def __init__(
        self,
        ledger: Ledger,
        windows: list[range],
        left_out: Mapping[int, set[int]],
        *,
        strict: bool,
    ) -> None:
        self._ledger, self._strict = ledger, strict
        self._playout = Playout()
        self._queues = Queues(ledger, self._playout, hopeful=not strict)
        for log, window in zip(ledger.run.ranks, windows, strict=True):
            self._playout.any_of(acts(log.rank), ())  # It has issued all that it ever will.
            indices = range(len(log.records))[window.start : window.stop]
            self._run_host(log, [index for index in indices if index not in left_out[log.rank]])
        self._queues.close()

    def waits(self) -> Waits:
        holds = {log.rank: self._queues.hold(log.rank) for log in self._ledger.run.ranks}
        return {
            rank: wait_in_queue(self._ledger, rank, hold) for rank, hold in holds.items() if hold
        }

    def _run_host(self, log: RankLog, indices: list[int]) -> None:
        rank, playout = log.rank, self._playout
        host: list[Step] = [DONE]  # What the host needs to get to its next call.
        stream: list[int] = []  # What holds up the current stream.
        latest: dict[backends.Communicator, list[int]] = {}
        unwaited: list[int] = []
        previous: list[Step] = []  # In the strict replay, the end of the GPU's last call.
        for call in self._calls(log, indices):
            record = log.records[call[0]]
            on_gpu = backends.carrying(record).host_runs_ahead
            for index in [each for each in unwaited if log.waited_at[each] <= call[0]]:
                unwaited.remove(index)
                if backends.carrying(log.records[index]).host_runs_ahead:
                    stream.append(index)
                else:
                    host.append(ends(rank, index))
            if on_gpu:
                host += previous
            reached = [playout.all_of(reaches(rank, index), host) for index in call]
            host = [reached[0], self._queues.connects(rank, call)]
            behind = []
            if on_gpu:
                # torch's own calls may go to side streams on a GPU, which a CPU run does not show.
                on_stream = stream if record.issuer == "user" else []
                behind = [*latest.get(backends.communicator(record), ()), *on_stream]
                latest[backends.communicator(record)] = call
            for index in call:
                self._queues.add(rank, index, behind, after=host, buffered=not self._strict)
            unwaited += (index for index in call if index in log.waited_at)
            if on_gpu and self._strict:
                previous = [ends(rank, index) for index in call]
            blocking = not record.asynchronous
            if blocking and (record.op == "barrier" or not on_gpu):
                host = [*host, *(ends(rank, index) for index in call)]
            elif blocking and record.issuer == "user":
                stream = list(call)

    def _calls(self, log: RankLog, indices: list[int]) -> list[list[int]]:
        """Each batch is one call."""
        calls: list[list[int]] = []
        for index in indices:
            record = log.records[index]
            if not self._ledger.run.groups[record.group].paired:
                continue
            if calls and record.batched and not record.opens_batch:
                calls[-1].append(index)
            else:
                calls.append([index])
        return calls

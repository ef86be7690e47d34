"""Replays a finished run as NCCL would run it, to see whether it would jam.

There are two replays. The *lenient* one has unlimited send buffers, and orders only what NCCL must.
What jams there always jams. In the *strict* one nothing is buffered, and each call waits for the
one before it to end. What jams only there depends on sizes, transports and syncs, which a run on
the CPU does not show.

The replay follows the NCCL backend of the torch that ran. Where `device_id` decides whether groups
are lazy or eager, both are replayed, because a run on the CPU cannot pass it.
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

# A replay begins where the ranks jam in lockstep, and covers this many records over all ranks, but
# at least a few for each. The calls beyond those are taken to end.
_HORIZON = 50_000
_LEAST_PER_RANK = 50


class Odds(Enum):
    """How sure it is that a jam comes on NCCL."""

    CERTAIN = auto()
    CERTAIN_IF_LAZY = auto()  # It comes unless the program passes `device_id`.
    POSSIBLE_IF_EAGER = auto()  # It comes only if the program passes `device_id`.
    POSSIBLE = auto()


class Jam(NamedTuple):
    """A predicted deadlock, in the form that the rules for real ones read."""

    odds: Odds
    ledger: Ledger  # It pairs the records as they would be on NCCL.
    waits: Waits


def predicted_backend(run: Run) -> backends.Backend:
    """Return the NCCL backend that a run used, or that its torch would use on GPUs."""
    default = backends.default_nccl(run.environment)
    group = run.groups.get(DEFAULT_GROUP)
    if group is None or group.nccl in ("", default.name):
        return default
    return backends.named(group.nccl)


def predict(ledger: Ledger) -> Jam | None:
    """Return the surest jam that a finished run could meet on NCCL, if there is one."""
    run = ledger.run
    if len(ledger.lanes) < 2 and not ledger.channels:
        return None  # The collectives of a single group cannot cross.
    if any(log.forgotten for log in run.ranks):
        return None  # What is left of a long job would seem to use its groups for the first time.

    backend = predicted_backend(run)
    is_eager = DEFAULT_GROUP in run.groups and run.groups[DEFAULT_GROUP].eager
    if backend.always_eager and not run.semantics.on_gpu:
        is_eager = True
    left_out = _left_out(ledger)
    stops = first_jam(ledger, left_out, lazy=not is_eager, pairs=backend.has_pairs(eager=is_eager))
    if stops is None:
        return None
    span = max(_LEAST_PER_RANK, _HORIZON // len(run.ranks))
    replayed = []
    for log in run.ranks:
        replayed.append(_window(log, stops[log.rank], span, left_out[log.rank]))

    if run.semantics.on_gpu:
        # The run has just got through NCCL, so no jam is certain.
        return _possible_jam([ledger], replayed)
    variants = [Ledger(_on_nccl(run, backend, eager=True))]
    if not is_eager:
        variants.insert(0, Ledger(_on_nccl(run, backend, eager=False)))
    return _jam_despite_buffers(variants, replayed) or _possible_jam(variants, replayed)


def _jam_despite_buffers(variants: list[Ledger], replayed: list[list[int]]) -> Jam | None:
    """Replay leniently. `variants` ends with the eager run, after the lazy one if there is one."""
    waits = [_replay(variant, replayed, strict=False) for variant in variants]
    if all(waits):
        return Jam(Odds.CERTAIN, variants[0], waits[0])
    if waits[0]:
        return Jam(Odds.CERTAIN_IF_LAZY, variants[0], waits[0])
    if waits[-1]:
        return Jam(Odds.POSSIBLE_IF_EAGER, variants[-1], waits[-1])
    return None


def _possible_jam(variants: list[Ledger], replayed: list[list[int]]) -> Jam | None:
    for variant in variants:
        if waits := _replay(variant, replayed, strict=True):
            return Jam(Odds.POSSIBLE, variant, waits)
    return None


def _window(log: RankLog, start: int, span: int, left_out: set[int]) -> list[int]:
    """Return the indices of the records that are replayed for one rank."""
    end = min(start + span, len(log.records))
    return [index for index in range(start, end) if index not in left_out]


def _left_out(ledger: Ledger) -> Mapping[int, set[int]]:
    """Return, by rank, the records whose order on NCCL this run cannot show.

    A call is left out on all its ranks if it is left out on one.
    """
    left_out = {log.rank: set(log.abandoned) for log in ledger.run.ranks}
    for log in ledger.run.ranks:
        # A repeated call shares one record object, so each object is judged only once.
        distinct = dict(zip(map(id, log.records), log.records, strict=True))
        unordered = {key for key in distinct if _is_unordered(ledger, log.rank, distinct[key])}
        if not unordered:
            continue
        for index, record in enumerate(log.records):
            if id(record) in unordered and index not in left_out[log.rank]:
                for rank, theirs in _whole_call(ledger, log.rank, index):
                    left_out[rank].add(theirs)
    return left_out


def _is_unordered(ledger: Ledger, rank: int, record: Collective) -> bool:
    """Return whether a call might come in another order on NCCL, or would not run there.

    That is so for the calls of other threads, for receives from any source, and for the transfers
    of torch's pipeline schedules, which choose their order by the backend.
    """
    if not ledger.run.groups[record.group].paired:
        return False
    if record.op in TRANSFERS and (record.issuer != "user" or record.peer in (None, rank)):
        return True
    return record.thread is not None or record.op == "monitored_barrier"


def _whole_call(ledger: Ledger, rank: int, index: int) -> Iterator[tuple[int, int]]:
    """Yield the rank and the index of each record of the same call, this one included."""
    record = ledger.record(rank, index)
    if record.op not in TRANSFERS:
        yield from ledger.slot(record.group, ledger.number(rank, index)).items()
        return
    yield rank, index
    if other_half := ledger.counterpart(rank, index):
        yield other_half


def _on_nccl(run: Run, backend: backends.Backend, *, eager: bool) -> Run:
    """Return a copy of a run on the CPU, with the records that it would have made on GPUs."""
    has_pairs = backend.has_pairs(eager=eager)
    moved: dict[int, Collective] = {}  # By the id of the original, which repeated calls share.

    def on_gpu(record: Collective) -> Collective:
        if id(record) in moved:
            return moved[id(record)]
        if run.groups[record.group].cpu_only or record.op == "monitored_barrier":
            return record
        pairwise = has_pairs and record.op in TRANSFERS and not record.batched
        moved[id(record)] = replace(
            record, device=backends.NCCL.device, through_host=False, pairwise=pairwise
        )
        return moved[id(record)]

    logs = [replace(log, records=list(map(on_gpu, log.records)), destroyed={}) for log in run.ranks]
    groups = {name: replace(group, eager=eager) for name, group in run.groups.items()}
    return replace(run, ranks=logs, groups=groups, backend=backend.name)


def _replay(ledger: Ledger, replayed: list[list[int]], *, strict: bool) -> Waits:
    """Play the `replayed` records of each rank, and return the waits that would never end."""
    playout = Playout()
    queues = Queues(ledger, playout, hopeful=not strict)
    for log in ledger.run.ranks:
        playout.any_of(acts(log.rank), ())  # It has issued all that it ever will.
        host = _ReplayedHost(log, playout, queues, strict=strict)
        for call in _calls(ledger, log, replayed[log.rank]):
            host.issue(call)
    queues.close()

    waits = {}
    for log in ledger.run.ranks:
        if hold := queues.hold(log.rank):
            waits[log.rank] = wait_in_queue(ledger, log.rank, hold)
    return waits


def _calls(ledger: Ledger, log: RankLog, indices: list[int]) -> list[list[int]]:
    """Group the indices of records into calls. A batch of transfers is one call."""
    calls: list[list[int]] = []
    for index in indices:
        record = log.records[index]
        if not ledger.run.groups[record.group].paired:
            continue
        if calls and record.batched and not record.opens_batch:
            calls[-1].append(index)
        else:
            calls.append([index])
    return calls


class _ReplayedHost:
    """One rank's program in a replay. It issues calls in order, and waits where the run did."""

    def __init__(self, log: RankLog, playout: Playout, queues: Queues, *, strict: bool) -> None:
        self._log = log
        self._playout = playout
        self._queues = queues
        self._strict = strict
        self._needs: list[Step] = [DONE]  # What must happen before it comes to its next call.
        self._stream: list[int] = []  # The calls that hold up the current stream.
        self._latest: dict[backends.Communicator, list[int]] = {}  # The last call on each.
        self._unwaited: list[int] = []  # The calls whose `wait()` is yet to come.
        self._last_on_gpu: list[int] = []

    def issue(self, call: list[int]) -> None:
        """Add a call, given by the indices of its records, to the playout."""
        rank, record = self._log.rank, self._log.records[call[0]]
        on_gpu = backends.carrying(record).host_runs_ahead
        self._wait_as_before(call[0])
        if on_gpu and self._strict:
            self._block_on(self._last_on_gpu)

        for index in call:
            self._playout.all_of(reaches(rank, index), self._needs)
        self._needs = [reaches(rank, call[0]), self._queues.connects(rank, call)]
        behind = self._put_on_gpu(record, call) if on_gpu else []
        for index in call:
            self._queues.add(rank, index, behind, after=self._needs, buffered=not self._strict)
            if index in self._log.waited_at:
                self._unwaited.append(index)

        if record.asynchronous:
            return
        if record.op == "barrier" or not on_gpu:
            self._block_on(call)
        elif record.issuer == "user":
            self._stream = list(call)

    def _wait_as_before(self, next_index: int) -> None:
        """Repeat the `wait()` calls that the run made before it issued the record at this index."""
        still_unwaited = []
        for index in self._unwaited:
            if self._log.waited_at[index] > next_index:
                still_unwaited.append(index)
            elif backends.carrying(self._log.records[index]).host_runs_ahead:
                self._stream.append(index)
            else:
                self._block_on([index])
        self._unwaited = still_unwaited

    def _put_on_gpu(self, record: Collective, call: list[int]) -> list[int]:
        """Make this call the latest on its communicator, and return those that it is behind."""
        communicator = backends.communicator(record)
        behind = list(self._latest.get(communicator, ()))
        # torch's own calls may go to side streams on a GPU, which a run on the CPU does not show.
        if record.issuer == "user":
            behind += self._stream
        self._latest[communicator] = call
        self._last_on_gpu = call
        return behind

    def _block_on(self, indices: list[int]) -> None:
        """Keep the host from its next call until these calls have ended."""
        for index in indices:
            self._needs.append(ends(self._log.rank, index))

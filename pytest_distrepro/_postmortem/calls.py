"""Holds what logs and dumps share: torch's names for ops, and records with gaps in them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import lru_cache

from .._model.errors import InputError
from .._model.frames import is_machinery
from .._model.records import UNKNOWN_OP, Collective, Frame, Splits, Stack
from .._model.run import RankLog, Role, Status, ThreadState

MOST_RANKS = 1 << 17
# Neither source has an all-to-all's splits. Without this mark they would be taken to be even.
UNRECORDED_SPLITS = Splits((), ())
_LONGEST_GAP = 1000
# By a part of torch's name, less its underscores. The first that fits counts.
_OPS = {
    "barrier": "barrier",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "allreduce": "all_reduce",
    "alltoall": "all_to_all",
    **{op: op for op in ("broadcast", "reduce", "gather", "scatter", "send", "recv")},
}
_DTYPES = {
    "Float": "float32",
    "Double": "float64",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}


def plain_dtype(name: str) -> str:
    """Return 'float32' for C++'s 'Float'."""
    return _DTYPES.get(name, name.lower())


@lru_cache(256)
def plain_op(name: str) -> str:
    """Return our name for an op of torch's, as 'reduce_scatter' for '_REDUCE_SCATTER_BASE'."""
    letters = name.lower().replace("_", "")
    for part, op in _OPS.items():
        if part in letters:
            return op
    return UNKNOWN_OP


def call(
    op: str, group: str, sizes: tuple[int | None, int | None], dtype: str | None, stack: Stack
) -> Collective:
    """Make a record of a logged or dumped call, without the sizes that mean nothing for its op."""
    numel_in, numel_out = sizes
    if op in ("recv", "barrier", UNKNOWN_OP):
        numel_in = None
    if op in ("send", "barrier", UNKNOWN_OP):
        numel_out = None
    if op == "barrier":
        dtype = None
    return Collective(
        op,
        group,
        numel_in,
        numel_out,
        dtype,
        stack=stack,
        splits=UNRECORDED_SPLITS if op == "all_to_all" else None,
    )


def users_stack(innermost_first: Iterable[Frame]) -> Stack:
    """Return the user's frames, with the innermost last."""
    return tuple(frame for frame in innermost_first if not is_machinery(frame.file))[::-1]


def implied_size(records: Iterable[Collective]) -> int | None:
    """Return a group's size, going by how its all-gathers grow and its reduce-scatters shrink.

    An all-gather of 10 elements into 80 implies 8 members. If the calls disagree, the commonest
    ratio counts.
    """
    sizes: Counter[int] = Counter()
    for record in records:
        part, whole = record.numel_in, record.numel_out
        if record.op == "reduce_scatter":
            part, whole = whole, part
        if record.op in ("all_gather", "reduce_scatter") and part and whole and not whole % part:
            sizes[whole // part] += 1
    if not sizes:
        return None
    size, _ = sizes.most_common(1)[0]
    return size if 1 < size <= MOST_RANKS else None


def world_size(needed: int, given: int | None) -> int:
    """Return the size that the user gave, or else the one that the input needs."""
    if needed > MOST_RANKS:
        raise InputError(f"the input names rank {needed - 1}, over the limit of {MOST_RANKS} ranks")
    if given is not None and given < needed:
        raise InputError(f"--ranks is {given}, but the input shows at least {needed} ranks")
    return given or needed


def longest_lag(timeout: float) -> float:
    """Return how many seconds apart two ranks of one run may time out. Any more is two runs."""
    return 2 * timeout + 600


class CallHistory:
    """Builds a rank's log from numbered calls.

    The ledger pairs collectives by counting them, but a log or a dump shows only some. So the calls
    before a group's first known one are counted in `log.forgotten`, and numbers that are skipped
    after it become records of an unknown op. `last` has each group's latest number.
    """

    def __init__(self, rank: int) -> None:
        self.log = RankLog(rank, Status.RUNNING)
        self.last: dict[str, int] = {}

    def add(self, record: Collective, number: int) -> int | None:
        """Return the record's index, or None if its number does not follow on from the last."""
        group = record.group
        records = self.log.records
        if group not in self.last:
            self.reach(group, number - 1)
        gap = number - self.last[group] - 1
        if not 0 <= gap <= _LONGEST_GAP:
            return None
        if gap:
            records += [Collective(UNKNOWN_OP, group)] * gap
        self.last[group] = number
        records.append(record)
        return len(records) - 1

    def add_in_step(self, records: Sequence[Collective], numbers: Sequence[int]) -> int:
        """Add collectives in bulk while their numbers follow on, and return how many those were."""
        last = self.last
        taken = 0
        for record, number in zip(records, numbers, strict=False):
            if last.get(record.group) != number - 1:
                if record.group in last or number < 1:
                    break
                self.log.forgotten[record.group] = number - 1
            last[record.group] = number
            taken += 1
        self.log.records += records[:taken]
        return taken

    def add_transfer(self, record: Collective) -> int:
        self.log.records.append(record)
        return len(self.log.records) - 1

    def reach(self, group: str, number: int) -> None:
        """Note that the rank has issued this many collectives."""
        if group not in self.last:
            self.log.forgotten[group] = self.last[group] = number
        elif number > self.last[group]:
            self.add(Collective(UNKNOWN_OP, group), min(number, self.last[group] + _LONGEST_GAP))

    def wait_in(self, indices: Iterable[int | None]) -> None:
        """Note that the rank was last waiting for these records."""
        if records := tuple(index for index in indices if index is not None):
            self.log.threads = (ThreadState("MainThread", Role.WAITING, records=records),)

"""Generated schedules over several groups and transfers, to run on paper or on real ranks."""

from dataclasses import dataclass, replace

from hypothesis import assume
from hypothesis import strategies as st

from pytest_distrepro._analysis.ledger import Ledger
from pytest_distrepro._model.records import Collective, Frame, Group
from pytest_distrepro._model.run import Ending, RankLog, Role, Run, Status, ThreadState

CHANGES = {
    "op": lambda record: replace(
        record, op="barrier", numel_in=None, numel_out=None, dtype=None, reduce_op=None
    ),
    "size": lambda record: replace(record, numel_in=99, numel_out=99),
    "dtype": lambda record: replace(record, dtype="int32"),
    "reduce op": lambda record: replace(record, reduce_op="max"),
}


@dataclass
class Schedule:
    groups: dict
    programs: list  # Each rank's records.
    mutated: int | None = None


def _record(op, group, step, **fields):
    sizes = {
        "numel_in": None if op == "recv" else step,
        "numel_out": None if op == "send" else step,
    }
    stack = (Frame("train.py", step),)
    return Collective(op, group, dtype="float32", stack=stack, **sizes, **fields)


@st.composite
def valid(draw, most_ranks=6):
    """One global order, which each rank follows for the steps that involve it."""
    size = draw(st.integers(3, most_ranks))
    ranks = st.integers(0, size - 1)
    subgroups = draw(st.lists(st.sets(ranks, min_size=2), max_size=3))
    groups = {"default": tuple(range(size))}
    groups.update({str(n): tuple(sorted(members)) for n, members in enumerate(subgroups, 1)})
    programs = [[] for _ in range(size)]
    for step in range(1, draw(st.integers(1, 12)) + 1):
        group = draw(st.sampled_from(sorted(groups)))
        if draw(st.booleans()):
            sender, receiver = draw(st.permutations(groups[group]))[:2]
            programs[sender].append(_record("send", group, step, peer=receiver))
            programs[receiver].append(_record("recv", group, step, peer=sender))
        else:
            for rank in groups[group]:
                programs[rank].append(_record("all_reduce", group, step, reduce_op="sum"))
    return Schedule(groups, programs)


@st.composite
def mutated(draw, changes, transfers=False, most_ranks=6):
    """One rank changes, drops or adds a collective that has a majority, or else a transfer."""
    schedule = draw(valid(most_ranks))
    places = [
        (rank, index)
        for rank, program in enumerate(schedule.programs)
        for index, record in enumerate(program)
        if (record.peer is not None) == transfers
        and (transfers or len(schedule.groups[record.group]) > 2)
    ]
    assume(places)
    schedule.mutated, index = draw(st.sampled_from(places))
    program, change = schedule.programs[schedule.mutated], draw(st.sampled_from(changes))
    if change == "drop":
        del program[index]
    elif change == "add":
        program.insert(index, CHANGES["size"](replace(program[index], stack=(Frame("log.py", 1),))))
    else:
        program[index] = CHANGES[change](program[index])
    return schedule


def on_paper(schedule):
    """The run that the schedule gives when every call blocks until it is matched."""
    groups = {name: Group(name, ranks) for name, ranks in schedule.groups.items()}
    run = Run([RankLog(rank, still=True) for rank in range(len(schedule.programs))], groups)
    ledger = Ledger(run)

    def blocked(log):
        return bool(log.records and ledger.absent(log.rank, len(log.records) - 1))

    def can_go_on(log):
        return len(log.records) < len(schedule.programs[log.rank]) and not blocked(log)

    while log := next(filter(can_go_on, run.ranks), None):
        log.records.append(schedule.programs[log.rank][len(log.records)])
        ledger.update()
    for log in run.ranks:
        log.status = Status.RUNNING if blocked(log) else Status.FINISHED
        if blocked(log):
            log.threads = (ThreadState("main", Role.WAITING, records=(len(log.records) - 1,)),)
            run.ending = Ending.STOPPED
    return run


def on_real_ranks(schedule):
    import torch
    import torch.distributed as dist

    groups = {name: dist.new_group(ranks) for name, ranks in list(schedule.groups.items())[1:]}
    for record in schedule.programs[dist.get_rank()]:
        group = groups.get(record.group)
        if record.op == "barrier":
            dist.barrier(group)
            continue
        tensor = torch.ones(record.numel_in or record.numel_out, dtype=getattr(torch, record.dtype))
        if record.op == "all_reduce":
            dist.all_reduce(tensor, getattr(dist.ReduceOp, record.reduce_op.upper()), group)
        else:
            getattr(dist, record.op)(tensor, record.peer, group)

"""Writes a schedule as a script that needs only torch.

The script reads like the program that it stands for: one statement for each step, under an `if`
where the ranks differ.
"""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from itertools import pairwise, zip_longest
from typing import NamedTuple

from ..._model.errors import InputError
from ..._model.records import TRANSFERS, Collective, Group
from ..._report.documents import render
from ..._report.timeline import line_text
from .loops import Loop, folded
from .schedule import Action, Schedule

_MOST_LINES = 50_000
_WIDTH = 96
_PEER = "PEER"  # Stands in a statement until the ranks that share it are known.
_REDUCE_OPS = frozenset({"avg", "product", "min", "max", "band", "bor", "bxor"})


class _RankCode(NamedTuple):
    """What one rank does in one step. Ranks with equal statements share a branch of the `if`."""

    code: str
    comment: str = ""
    ends_batch: bool = False


def replay_script(schedule: Schedule, remarks: Sequence[str]) -> str:
    """Return the script's text. Each of `remarks` is a paragraph of the comment at its head."""
    writer = _Writer(schedule)
    lines = [*writer.creations(), *_loop_lines(folded(writer.steps())), *writer.endings()]
    if len(lines) > _MOST_LINES:
        raise InputError(
            f"the schedule repeats too little: it takes {len(lines):,} lines,"
            f" and the limit is {_MOST_LINES:,}"
        )
    head = [textwrap.wrap(one_line(remark), _WIDTH) for remark in remarks]
    body = "\n".join(lines)
    virtual = schedule.run.virtual
    return render("python/replay.py.jinja", size=writer.size, head=head, body=body, virtual=virtual)


def one_line(text: str) -> str:
    """Return a user's text with nothing in it that could end a comment."""
    return "".join(letter if letter.isprintable() else " " for letter in text)


def _loop_lines(items: Iterable[Hashable]) -> Iterator[str]:
    for item in items:
        if isinstance(item, Loop):
            yield f"for _ in range({item.times}):"
            for line in _loop_lines(item.body):
                yield f"    {line}"
        else:
            yield from str(item).split("\n")


def _ranks_code(ranks: Sequence[int]) -> str:
    """Return the code for a list of ranks, as a `range` if they are many and evenly spaced."""
    gaps = {after - before for before, after in pairwise(ranks)}
    if len(ranks) < 4 or len(gaps) > 1 or min(gaps) < 1:
        return str(list(ranks))
    if gaps == {1}:
        return f"range({ranks[0]}, {ranks[-1] + 1})"
    return f"range({ranks[0]}, {ranks[-1] + 1}, {min(gaps)})"


def _tensor_arguments(record: Collective, members: int) -> tuple[str, list[str]]:
    """Return the name of the function to call, and those of its arguments that hold data.

    A record has sizes and no values, so every tensor is zeros. A record that lacks both sizes is
    given one element. The names without "dist." are defined by the script's template.
    """

    def tensor(numel: int) -> str:
        if record.dtype in (None, "float32") or not str(record.dtype).isidentifier():
            return f"zeros({numel})"
        return f"zeros({numel}, torch.{record.dtype})"

    def parts(sizes: Iterable[int]) -> str:
        return f"[{', '.join(map(tensor, sizes))}]"

    def equal_parts(size: int) -> str:
        return f"[{tensor(size)} for _ in range({members})]"

    op, splits = record.op, record.splits
    sizes = [numel for numel in (record.numel_in, record.numel_out) if numel is not None] or [1]
    numel = sizes[-1] if op == "scatter" else sizes[0]
    share = -(-numel // members)
    if op.endswith("barrier"):
        return f"dist.{op}", []
    if splits and splits.sent and op == "all_to_all":
        sent, received = splits
        buffers = [tensor(sum(received)), tensor(sum(sent))]
        return "dist.all_to_all_single", [*buffers, str(list(received)), str(list(sent))]
    if splits and op == "all_gather":
        return "dist.all_gather", [parts(splits.received), tensor(numel)]
    if splits and op == "reduce_scatter":
        return "dist.reduce_scatter", [tensor(splits.received[0]), parts(splits.sent)]
    if record.form == "list" and op == "all_gather":
        return "dist.all_gather", [equal_parts(numel), tensor(numel)]
    if record.form == "list" and op == "reduce_scatter":
        return "dist.reduce_scatter", [tensor(share), equal_parts(share)]
    if op == "all_gather":
        return op, [tensor(numel * members), tensor(numel)]
    if op == "reduce_scatter":
        return op, [tensor(share), tensor(share * members)]
    if op == "all_to_all":
        out = share * members
        if not splits and record.numel_out:
            out = record.numel_out
        return "dist.all_to_all_single", [tensor(out), tensor(share * members)]
    if op in ("gather", "scatter"):
        return f"dist.{op}", [tensor(numel), equal_parts(numel)]
    return f"dist.{op}", [tensor(numel)]


class _Writer:
    """Writes the three parts of a script's body: its groups, its steps and its endings."""

    def __init__(self, schedule: Schedule) -> None:
        self.size = max(schedule.run.size, len(schedule.actions))
        self._schedule = schedule
        self._groups = schedule.run.groups
        used: set[str] = set()
        for actions in schedule.actions:
            used.update(action.record.group for action in actions)
        for meetings in schedule.creations:
            used.update(meeting.name for meeting in meetings)
        default = {name for name, group in self._groups.items() if group.is_default}
        names = sorted(used - default, key=lambda name: (len(name), name))
        self._variables = {name: f"group_{number}" for number, name in enumerate(names, 1)}

    def creations(self) -> Iterator[str]:
        """Yield the `new_group` calls.

        If the ranks disagreed on them, each rank makes its own recorded calls. Otherwise all ranks
        create just the groups that the script uses.
        """
        if not self._schedule.creations:
            for name, variable in self._variables.items():
                group = self._groups[name]
                label = f", group_desc={group.label!r}" if group.label else ""
                yield f"{variable} = dist.new_group({_members(group.ranks)}{label})"
        for row in zip_longest(*self._schedule.creations):
            statements = {}
            for rank, meeting in enumerate(row):
                if meeting:
                    # torch numbers its groups, but for these, which it names by a hash.
                    numbered = meeting.name.partition("@")[0].isdigit()
                    local = "" if numbered else ", use_local_synchronization=True"
                    call = f"dist.new_group({_members(meeting.ranks)}{local})"
                    statements[rank] = _RankCode(f"{self._variables[meeting.name]} = {call}")
            yield from self._branches(statements, {})

    def steps(self) -> list[str]:
        """Return the code of each step as one string, so that equal steps can be folded."""
        by_step: dict[tuple[int, int], dict[int, _RankCode]] = {}
        peers: dict[tuple[int, int], dict[int, int | None]] = {}
        known: dict[Hashable, _RankCode] = {}
        for rank, actions in enumerate(self._schedule.actions):
            taken: Counter[int] = Counter()  # A copied call may share a step with the rank's own.
            for action, ends_batch in zip(actions, _batch_ends(actions), strict=True):
                key = rank, id(action.record), action.handle, ends_batch
                if key not in known:
                    known[key] = self._statement(rank, action)._replace(ends_batch=ends_batch)
                step = action.step, taken[action.step]
                taken[action.step] += 1
                by_step.setdefault(step, {})[rank] = known[key]
                if action.record.op in TRANSFERS:
                    peers.setdefault(step, {})[rank] = action.record.peer
        texts = []
        for step in sorted(by_step):
            lines = self._branches(by_step[step], peers.get(step, {}))
            texts.append("\n".join(lines))
        return texts

    def endings(self) -> Iterator[str]:
        """Yield what the ranks do after their last call, such as dying or waiting for handles."""
        schedule = self._schedule
        statements = dict.fromkeys(schedule.stalled, _RankCode("threading.Event().wait()"))
        statements |= dict.fromkeys(schedule.destroyers, _RankCode("dist.destroy_process_group()"))
        for rank, code in schedule.exit_codes.items():
            call = f"os._exit({code})"
            if code < 0:
                call = f"os.kill(os.getpid(), {-code})"
            statements[rank] = _RankCode(call, "it died here")
        for rank in schedule.failures:
            message = schedule.failures[min(schedule.failures)].message.partition("\n")[0]
            statements[rank] = _RankCode(f"raise RuntimeError({message[:200]!r})")
        yield from self._branches(statements, {})
        if schedule.has_handle("waited"):
            yield from ("while pending:", "    pending.popleft().wait()")

    def _statement(self, rank: int, action: Action) -> _RankCode:
        record = action.record
        group = self._groups[record.group]
        function, arguments = _tensor_arguments(record, len(group.ranks))
        if record.op in ("gather", "scatter") and rank != _root(record, group):
            del arguments[1:]  # Only the root passes a list.
        arguments += self._options(record, group)
        if record.batched and action.handle == "waited":
            operation = ", ".join([f"dist.i{record.op}", *arguments])
            return _RankCode(f"batch.append(dist.P2POp({operation}))", _origin(record))
        if action.handle == "none" or record.op == "monitored_barrier":
            return _RankCode(f"{function}({', '.join(arguments)})", _origin(record))
        if record.op in TRANSFERS:
            call = f"dist.i{record.op}({', '.join(arguments)})"
        else:
            call = f"{function}({', '.join([*arguments, 'async_op=True'])})"
        form = {"waited": "started({})", "kept": "never_waited.append({})", "dropped": "{}"}
        return _RankCode(form[action.handle].format(call), _origin(record))

    def _options(self, record: Collective, group: Group) -> Iterator[str]:
        if record.op in TRANSFERS:
            yield _PEER
        if record.op in ("broadcast", "scatter"):
            yield f"src={_root(record, group)}"
        elif record.op in ("reduce", "gather"):
            yield f"dst={_root(record, group)}"
        if record.reduce_op in _REDUCE_OPS:
            yield f"op=dist.ReduceOp.{str(record.reduce_op).upper()}"
        if group.name in self._variables:
            yield f"group={self._variables[group.name]}"
        if record.tag:
            yield f"tag={record.tag}"

    def _branches(
        self, statements: Mapping[int, _RankCode], peers: Mapping[int, int | None]
    ) -> Iterator[str]:
        """Yield one step's statements, under an `if` for each set of ranks that does the same.

        The smallest set comes first. So the odd rank is named in the `if`, and the majority gets
        the `else` when every rank has a statement.
        """
        alike: dict[_RankCode, list[int]] = {}
        for rank, statement in sorted(statements.items()):
            alike.setdefault(statement, []).append(rank)
        for number, statement in enumerate(sorted(alike, key=lambda each: len(alike[each])), 1):
            ranks = alike[statement]
            code = statement.code
            if ranks[0] in peers:
                before, _, after = code.rpartition(_PEER)
                code = before + self._peer_code({rank: peers[rank] for rank in ranks}) + after
            if statement.comment:
                code += f"  # {statement.comment}"
            lines = [code]
            if statement.ends_batch:
                lines.append("start_batch()")
            if len(ranks) == self.size:
                yield from lines
                continue
            if number == len(alike) and len(statements) == self.size:
                yield "else:"
            elif number == 1:
                yield f"if {self._condition(ranks)}:"
            else:
                yield f"elif {self._condition(ranks)}:"
            for line in lines:
                yield f"    {line}"

    def _condition(self, ranks: Sequence[int]) -> str:
        """Return the test for these ranks. If they are over two thirds, it names the others."""
        if len(ranks) == 1:
            return f"rank == {ranks[0]}"
        if self.size - len(ranks) >= len(ranks) / 2:
            return f"rank in {_ranks_code(ranks)}"
        others = sorted(set(range(self.size)).difference(ranks))
        if len(others) == 1:
            return f"rank != {others[0]}"
        return f"rank not in {_ranks_code(others)}"

    def _peer_code(self, peers: Mapping[int, int | None]) -> str:
        """Return an expression for each rank's peer: a constant, an offset or a table."""
        if len(set(peers.values())) == 1:
            return str(next(iter(peers.values())))
        offsets = {(peer - rank) % self.size for rank, peer in peers.items() if peer is not None}
        if None not in peers.values() and len(offsets) == 1 and (offset := offsets.pop()):
            if offset <= self.size / 2:
                return f"(rank + {offset}) % WORLD_SIZE"
            return f"(rank - {self.size - offset}) % WORLD_SIZE"
        return f"{dict(peers)}[rank]"


def _members(ranks: Sequence[int]) -> str:
    code = _ranks_code(ranks)
    return code if code.startswith("[") else f"list({code})"


def _root(record: Collective, group: Group) -> int:
    return group.ranks[0] if record.root is None else record.root


def _origin(record: Collective) -> str:
    """Return the comment that says where the user's program made a call."""
    parts = line_text(record.stack), record.unit and f"unit {record.unit}"
    return one_line(", ".join(filter(None, parts)))


def _batch_ends(actions: Sequence[Action]) -> Iterator[bool]:
    """Yield for each action whether it is the last of a batch.

    The end of a batch is not recorded. It is taken to go on until its group changes or a call
    repeats.
    """
    batch: set[Collective] = set()
    for action, following in zip_longest(actions, actions[1:]):
        if not (action.record.batched and action.handle == "waited"):
            yield False
            continue
        batch.add(action.record)
        goes_on = (
            following is not None
            and (following.record.batched, following.handle) == (True, "waited")
            and following.record.group == action.record.group
            and following.record not in batch
        )
        if not goes_on:
            batch.clear()
        yield not goes_on

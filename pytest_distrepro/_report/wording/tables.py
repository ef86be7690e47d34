"""Words for where the ranks were: a table for each section, and every thread's stack."""

from __future__ import annotations

from collections import defaultdict

from ..._model.events import LogEvent
from ..._model.findings import Finding, Section, Site, State, Topic
from ..._model.reads import Branch, Read
from ..._model.records import TRANSFERS, Access, Caught, Collective, Meeting, Resource, Stack
from ..._model.run import Role, Run
from ..._model.text import place_text, ranks_text, shortened, table
from ..._model.verdicts import Row, Table
from ..phrases import call_text, group_text
from .latent import branch_text, read_text
from .log_events import event_text
from .races import access_text

_MOST_PEERS = 4  # Beyond this many transfers, naming each peer would keep rows from folding.
_MOST_STACKS = 6
_MOST_FRAMES = 6
_TITLES = {
    Topic.PARTING: "the ranks first parted at #{number}, where these calls were paired",
    Topic.READ: "the read that decides it",
    Topic.BRANCH: "the ranks parted after this line",
    Topic.LAST_BRANCH: "the last line after which the ranks went different ways",
    Topic.CYCLE: "each waits for the next: {cycle}",
    Topic.ON_GRADIENTS: "the largest calls of that step",
    Topic.HOSTS: "the hosts went on, and are blocked here",
    Topic.HELD_UP: "held up in turn",
    Topic.WAITING_ON_CAUSE: "waiting on {causes}",
    Topic.STILL_RUNNING: "still running, and stopped",
    Topic.LAST_CALL: "the last call before that",
    Topic.RAISED_EARLIER: "the exception before that",
    Topic.CAUGHT: "an exception before that, which the other ranks did not have",
    Topic.FIRST_DIFFERENCE: "the first difference, after {before} alike",
    Topic.AFTERMATH: "what followed from it",
    Topic.ALSO_LOGGED: "the log also shows",
}
_STATES = {
    State.UNHEARD: "nothing was heard",
    State.STARTING: "still starting",
    State.OUTSIDE: "outside communication{after}",
    State.SYNCING: "waiting for the GPU",
    State.UNKNOWN: "its state in this group is unknown",
    State.BEHIND: "never seen to finish #{number}, which its peers have finished",
    State.UNSTARTED: "enqueued it, and its GPU never began it",
    State.FINISHED: "finished{after}",
    State.DIED: "died{after}",
    State.DESTROYED_GROUP: "destroyed the group",
    State.TRACE_ENDED: "nothing: its trace ends after #{number}",
    State.WRAPPED: "wrapped the model",
    State.RAN_BACKWARD: "backward",
    State.STEPPED: "optimizer step {number}",
    State.STEPPED_IN_BACKWARD: "stepped within backward",
}


def table_of(section: Section, finding: Finding, run: Run) -> Table:
    calls = _Calls(section, run)
    rows = []
    for site in section.sites:
        match site.act:
            case Collective() as record:
                action = calls.text(site, record)
            case Resource(kind, name):
                action = f"waits for the {'lock on' if kind == 'lock' else 'key'} {name!r}"
            case Meeting(call="new_group", splits=False) as meeting:
                action = f"new_group {meeting.name[:8]!r} of {ranks_text(meeting.ranks)}"
            case Meeting() as meeting:
                action = meeting.call
            case LogEvent() as event:
                action = event_text(event)
            case Access() as access:
                action = access_text(access)
            case Caught(type_name):
                action = f"caught {type_name}"
            case Read() as read:
                action = read_text(read)
            case Branch() as branch:
                action = branch_text(branch)
            case state:
                action = _state_text(site, state, run)
        rows.append(Row(site.rank, action, site.stack, site.record))
    return Table(_title(section, finding, run), tuple(rows))


def _title(section: Section, finding: Finding, run: Run) -> str:
    if section.topic is not Topic.PLACE:
        return _TITLES[section.topic].format(
            number=section.number,
            before=(section.number or 0) - 1,
            cycle=shortened([str(rank) for rank in finding.cycle + finding.cycle[:1]], " -> "),
            causes=ranks_text(site.rank for site in finding.sections[0].sites),
        )
    if section.group is None:
        return ""
    if section.number is None or not run.evidence.numbered:
        return group_text(run, section.group)
    return f"{group_text(run, section.group)}, collective #{section.number}"


class _Calls:
    """Words the calls of one section, each with what sets it apart from the title and the others.

    A detail such as the device or the layout is added only if the section's calls differ in it.
    Likewise, a call's group and number are left out where the title has said them.
    """

    def __init__(self, section: Section, run: Run) -> None:
        self._section = section
        self._run = run
        records = [site.act for site in section.sites if isinstance(site.act, Collective)]
        self._with_peer = sum(record.op in TRANSFERS for record in records) <= _MOST_PEERS
        self._devices = {record.device for record in records} - {None}
        self._layouts = {record.layout for record in records} - {None}
        self._forms = {record.form for record in records} - {None}
        self._parts = {record.parts for record in records} - {()}
        self._units = {record.unit for record in records}
        self._models = sorted({record.model for record in records})
        self._groups: dict[str, str] = {}

    def text(self, site: Site, record: Collective) -> str:
        text = call_text(self._run, record, with_peer=self._with_peer)
        if len(self._devices) > 1:
            text += f" on {record.device}"
        if len(self._layouts) > 1 and record.layout:
            text += f", {record.layout}"
        if len(self._forms) > 1 and record.form:
            text += f", as a {record.form}"
        if len(self._parts) > 1 and record.parts:
            text += f", in parts of {shortened(list(map(str, record.parts)))}"
        if len(self._units) == 1 and len(self._models) > 1:
            text += f" of model {self._models.index(record.model) + 1}"
        return text + self._place(site, record.group)

    def _place(self, site: Site, group: str) -> str:
        section, run = self._section, self._run
        if site.record is None:
            return ""
        if group == section.group:
            if section.number and site.number not in (None, section.number):
                return f", as #{site.number}"
            return ""
        if group not in self._groups:
            self._groups[group] = group_text(run, group)
        if run.is_partial and site.number and run.evidence.numbered:
            return f" #{site.number} in {self._groups[group]}"
        if section.group is None and run.groups[group].is_default:
            return ""
        return f" in {self._groups[group]}"


def _state_text(site: Site, state: State, run: Run) -> str:
    after = f" after #{site.number}" if site.number else ""
    if state is State.UNHEARD and site.rank in run.evidence.elsewhere:
        return "its log is not here"
    if state in _STATES:
        return _STATES[state].format(after=after, number=site.number)
    log = run.ranks[site.rank]
    if state is State.RAISED_EARLIER and log.pending_exception:
        return f"raised {log.pending_exception.type_name}"
    if state is State.DIED_AFTER_CALL:
        return f"died after its {log.records[-1].op}"
    if log.failure and log.failure.verb == "fail":
        return f"raised {log.failure.type_name}{after}"
    if log.failure:
        return f"called {log.failure.verb}{after}"
    if site.number is None:
        return "nothing unfinished is recorded"
    if site.number == 0:
        return "issued none"
    return f"issued nothing{after}"


def thread_stacks(run: Run) -> tuple[str, ...]:
    """Return the threads' stacks as text, each with the ranks that share it.

    Main threads come first, and then the stacks that the fewest ranks share. The main thread of a
    rank that is over is left out.
    """
    folded: dict[tuple[str, Stack], list[int]] = defaultdict(list)
    for log in run.ranks:
        for place, thread in enumerate(log.threads):
            frames = (*thread.stack[-_MOST_FRAMES:], *thread.inside[-2:])
            if thread.role is Role.SERVICE:
                frames = frames[-1:]
            if frames and not (place == 0 and log.over):
                name = f"thread {thread.name}" if place else "main thread"
                folded[name, frames].append(log.rank)
    stacks = []
    order = sorted(folded, key=lambda key: (key[0] != "main thread", len(folded[key])))
    for name, frames in order[:_MOST_STACKS]:
        rows = [(place_text(frame), frame.function, frame.code) for frame in frames]
        stacks.append("\n  ".join([f"{ranks_text(folded[name, frames])}, {name}", *table(rows)]))
    if hidden := len(order) - len(stacks):
        stacks.append(f"... and {hidden} more stacks, which --dist-artifacts keeps")
    return tuple(stacks)

"""Works out whose each event of a run is, and which came after the job was already lost.

Only torch's `[rank3]:` is sure. A launcher has numbers of its own, which are the ranks in a job
of one node or of one task for each rank; and a pid is a rank wherever another line has both.
"""

from __future__ import annotations

from collections.abc import Sequence

from ..._model.events import GAVE_UP, OWN_FAULTS, Event, Sign
from .facts import Said
from .runs import Story

# They are printed when the job ends, about what happened earlier.
_IN_HINDSIGHT = (Sign.HOST_OUT_OF_MEMORY,)


def events_of(story: Story) -> list[Event]:
    said = _without_repeats(story.said)
    _find_ranks(story, said)
    _mark_late(story, said)
    _mark_late_after_nccl2(said)
    _match_nameless(said)
    # Once torch has begun to prefix exceptions, it prefixes every one that ends a rank.
    prefixed = any(report.rank is not None for report in story.reports)
    said = [e for e in said if not (_is_stray(e) and (prefixed or e.went_on))]
    for each in said:
        _count_over_the_job(each)
    return [each.event for each in said]


def _is_stray(said: Said) -> bool:
    return said.event.maybe_caught and said.event.sign is Sign.RAISED and said.event.rank is None


def workers_seen(story: Story) -> int:
    """How many ranks torchrun has stopped or seen fail, on all nodes together."""
    stopped = {pid for launch in story.launches for pid in launch.workers}
    failed = {each.speaker.pid for each in story.said if _is_torchruns(each)}
    return len(stopped | failed)


def _is_torchruns(said: Said) -> bool:
    speaker = said.speaker
    return said.event.sign is Sign.EXITED and None not in (speaker.local, speaker.pid)


def _without_repeats(said: Sequence[Said]) -> list[Said]:
    """torchrun tells of a death twice, and C++ repeats an exception without its prefix."""
    listed = {
        (each.speaker.pid, each.speaker.local)
        for each in said
        if _is_torchruns(each) and each.speaker.rank is not None
    }
    signed = {(each.place, each.event.text) for each in said if each.speaker.rank is not None}
    distinct: dict[tuple[object, ...], Said] = {}
    for each in said:
        speaker, event = each.speaker, each.event
        if speaker.rank is None:
            if _is_torchruns(each) and (speaker.pid, speaker.local) in listed:
                continue
            if each.place is not None and (each.place, event.text) in signed:
                continue
            event.noticed_first |= _is_torchruns(each)
        # Of stacks without a name, each is another process's.
        nameless = event.sign is Sign.SEEN and speaker.rank is None and speaker.pid is None
        key = speaker, each.place, event.sign, event.text, nameless and event
        if distinct.setdefault(key, each) is not each and event.maybe_caught:
            distinct[key].repeated = True
    return list(distinct.values())


def _find_ranks(story: Story, said: Sequence[Said]) -> None:
    by_pid = {pid: rank for launch in story.launches for pid, rank in launch.ranks.items()}
    known = [each.speaker for each in said if each.speaker.rank is not None]
    by_pid |= {s.pid: s.rank for s in known if s.pid is not None and s.rank is not None}
    agents = [each for each in said if _is_torchruns(each)]
    tasks_are_ranks = not agents and all(s.task in (None, s.rank) for s in known)
    locals_are_ranks = _may_be_one_node(story, said)
    sure = any(launch.one_node for launch in story.launches)
    for each in said:
        speaker, event = each.speaker, each.event
        event.host = speaker.host
        if speaker.rank is not None:
            event.rank = speaker.rank
        elif speaker.pid in by_pid:
            event.rank = by_pid[speaker.pid]
        elif speaker.local is not None and locals_are_ranks:
            event.rank, event.guessed = speaker.local, not sure
        elif each.place is not None:
            event.rank, event.guessed = each.place, True
        elif speaker.task is not None and speaker.local is None and tasks_are_ranks:
            event.rank, event.guessed = speaker.task, True
        else:
            names = {"local rank": speaker.local, "task": speaker.task, "pid": speaker.pid}
            event.process = next((f"{k} {v}" for k, v in names.items() if v is not None), "")
        if event.sign is Sign.STOPPED or event.sign is Sign.HOST_OUT_OF_MEMORY:
            event.rank = speaker.rank  # Slurm prints these under the label of its first task.


def _may_be_one_node(story: Story, said: Sequence[Said]) -> bool:
    speakers = [each.speaker for each in said]
    local = [s for s in speakers if s.local is not None]
    if any(s.rank not in (None, s.local) or s.task for s in local):
        return False
    if len({s.host for s in local} - {""}) > 1:
        return False
    if len({(s.local, s.pid) for s in local if s.pid}) > len({s.local for s in local if s.pid}):
        return False
    ranks = [s.rank for s in speakers] + [report.rank for report in story.reports]
    if not any(launch.workers for launch in story.launches):
        return True
    return max(rank or 0 for rank in ranks) < workers_seen(story)


def _mark_late(story: Story, said: Sequence[Said]) -> None:
    timeouts = [r for r in story.reports if r.timed_out and not r.interrupted]
    first_time = min((report.time for report in timeouts if report.time), default=None)
    first_position: dict[str, int] = {}
    for report in timeouts:
        first_position.setdefault(report.file, report.position)
    timed_out = {report.local if report.rank is None else report.rank for report in timeouts}
    stopped: set[str] = set()
    for each in said:
        event = each.event
        event.outlived = event.rank is not None and event.rank in timed_out
        if event.sign in _IN_HINDSIGHT:
            continue
        if event.time and first_time:
            event.late = event.time >= first_time
        else:
            event.late = each.position > first_position.get(each.file, each.position)
        # torchrun's summary lists the ranks that it stopped itself beside the one that failed.
        listed_too = _is_torchruns(each) and not event.noticed_first
        event.late |= listed_too and event.exit_code in (-9, -15)
        event.late |= each.file in stopped and not _is_torchruns(each)
        if event.sign is Sign.STOPPED:
            stopped.add(each.file)


def _mark_late_after_nccl2(said: Sequence[Said]) -> None:
    """Mark what came after a timeout of nccl2's watchdog, which is an event and has no report."""
    timeouts = [each.event for each in said if each.event.timed_out_after]
    first_time = min((event.time for event in timeouts if event.time), default=None)
    timed_out = {event.rank for event in timeouts} - {None}
    hung_files: set[str] = set()
    for each in said:
        event = each.event
        event.outlived |= event.rank in timed_out
        if event.timed_out_after:
            hung_files.add(each.file)
        elif event.sign in _IN_HINDSIGHT:
            continue
        elif event.time and first_time:
            event.late |= event.time >= first_time
        else:
            event.late |= each.file in hung_files


def _match_nameless(said: Sequence[Said]) -> None:
    """Errors without a prefix are those of the rank that failed, if only one did so silently."""
    errors = [each for each in said if each.event.sign in {*OWN_FAULTS, *GAVE_UP, Sign.FATAL}]
    spoke = {each.event.rank for each in errors} - {None}
    ends = [each.event for each in said if each.event.sign is Sign.EXITED and not each.event.late]
    ends = [end for end in ends if end.rank not in spoke and end.exit_code not in (-9, -15)]
    ends = [end for end in ends if end.rank is not None] or ends
    nameless = [each for each in errors if each.event.rank is None and not each.event.process]
    raised = [each for each in errors if each.event.maybe_caught]
    fatal = [each for each in nameless if not each.event.maybe_caught]
    # An exception ends a process with a status, and is the last that it prints.
    for candidates, by_signal in ((raised[-1:], False), (fatal, True)):
        failed = [end for end in ends if ((end.exit_code or 0) < 0) == by_signal]
        for each in candidates if failed else ():
            event = each.event
            event.maybe_caught &= each.went_on
            if event.rank is None and len(failed) == 1 and not each.repeated:
                event.rank, event.guessed = failed[0].rank, failed[0].guessed


def _count_over_the_job(said: Said) -> None:
    """The ranks in a message are counted within a group. Keep those that can be translated."""
    event = said.event
    if event.sign is Sign.DUMP_SIGNAL:
        event.named = (
            (event.rank,) if "own" in event.values and event.rank is not None else event.named
        )
        return
    if event.sign is Sign.NO_NCCL_ID and event.named:
        in_world = event.rank in (None, int(event.values["receiver"])) or event.guessed
        event.named = event.named if in_world else ()
        if event.guessed:
            event.rank = int(event.values["receiver"])
        return
    if event.sign is Sign.NO_NCCL_ID:
        event.named = (0,)
    if said.place is not None and said.place != event.rank:
        event.named = ()
        own = event.fingerprints.get(said.place)
        if own and event.rank is not None:
            event.fingerprints = {event.rank: own}

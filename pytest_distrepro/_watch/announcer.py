"""Tells the nodes what has become of a world, and then keeps the evidence.

The order matters: a full or slow disk must not hold up a verdict.
"""

from __future__ import annotations

from typing import Protocol

from .._model.findings import STALLS, WARNINGS, Kind
from .._model.run import Ending
from .._model.verdicts import Verdict
from .._report import wording
from .._report.artifacts import NotKeptError
from .._report.json_report import verdict_data
from .._report.wording import watching
from .folder import JobFolder
from .messages import Found, Order, Retracted, Say, Stop
from .monitor import Change, WatchSettings, WorldUpdate
from .state import JobState, WatchedWorld

_NOTABLY_IDLE = 3.0  # Seconds. Whoever ends such a job probably took it for hung.
_MOST_SOUND_WORLDS = 20  # A test suite has thousands.


class Audience(Protocol):
    def send(self, node: int, order: Order) -> None: ...

    def flush(self) -> None: ...

    def speaker_among(self, nodes: set[int]) -> int: ...


class Announcer:
    def __init__(
        self, nodes: Audience, job: JobState, folder: JobFolder, epoch: int, settings: WatchSettings
    ) -> None:
        self._nodes, self._job, self._settings = nodes, job, settings
        self._folder, self._epoch = folder, epoch

    def announce(self, world: WatchedWorld, update: WorldUpdate) -> None:
        """A world that has closed or overflowed is also removed from the job's state."""
        run = world.state.run
        verdicts = wording.verdicts(update.findings, run)
        match update.change:
            case Change.STALLED:
                self._report(world, verdicts, watching.report(verdicts, run))
                self._keep(world, verdicts)
            case Change.RESUMED:
                self._retract_stall(world)
            case Change.DIVERGED:
                world.divergences_reported = len(verdicts)
                self._report(world, verdicts, watching.suspicions(verdicts))
            case Change.REJOINED:
                self._retract_divergence(world)
            case Change.OVERFLOWED:
                del self._job.worlds[world.number]
                self._note_given_up(world)
                self._say(world, watching.overflowed(run))
            case Change.CLOSED:
                del self._job.worlds[world.number]
                if world.state.lost:
                    self._note_given_up(world)
                self._close(world, verdicts, update.idle)

    def _close(self, world: WatchedWorld, verdicts: list[Verdict], idle: float) -> None:
        run = world.state.run
        kinds = {verdict.kind for verdict in verdicts}
        has_failed = any(log.failure for log in run.ranks)
        if run.ending is Ending.FINISHED and kinds <= WARNINGS and not has_failed:
            if world.stalled_at is not None:
                self._retract_stall(world)
            if world.divergences_reported and Kind.REPLICA_DIVERGENCE not in kinds:
                self._retract_divergence(world)
        are_suspicions = run.ending is Ending.UNDER_WAY and kinds <= {Kind.REPLICA_DIVERGENCE}
        are_known = are_suspicions and len(verdicts) <= world.divergences_reported
        if world.stalled_at is not None and (are_known or kinds <= STALLS):
            return  # The stall's report stands, and has the stacks from before the end.

        if verdicts and not are_known:
            self._report(world, verdicts, watching.report(verdicts, run))
            if self._settings.stop and verdicts[0].severity == "error" and not are_suspicions:
                self._stop(world, verdicts[0])
        elif text := watching.unchecked(run):
            self._say(world, text)
        elif idle >= _NOTABLY_IDLE:
            self._say(world, watching.ended_while_idle(run, idle))
        self._keep(world, verdicts)
        if not verdicts:
            self._drop_old_sound_worlds(world)

    def _note_given_up(self, world: WatchedWorld) -> None:
        self._job.given_up = [*self._job.given_up, world.number][-_MOST_SOUND_WORLDS:]

    def _retract_stall(self, world: WatchedWorld) -> None:
        world.stalled_at = None
        self._say(world, watching.RESUMED)
        for node in world.nodes:
            self._nodes.send(node, Retracted(world.number, is_divergence=False))
        self._folder.drop_world(world.number)

    def _retract_divergence(self, world: WatchedWorld) -> None:
        world.divergences_reported, world.has_rejoined = 0, True
        self._say(world, watching.REJOINED)
        for node in world.nodes:
            self._nodes.send(node, Retracted(world.number, is_divergence=True))

    def _say(self, world: WatchedWorld, text: str) -> None:
        self._nodes.send(self._nodes.speaker_among(world.nodes), Say(text))

    def _report(self, world: WatchedWorld, verdicts: list[Verdict], text: str) -> None:
        findings = [verdict_data(verdict) | {"world": world.number} for verdict in verdicts]
        if verdicts[0].kind in STALLS:
            findings[0]["proven"] = False
        speaker = self._nodes.speaker_among(world.nodes)
        self._nodes.send(speaker, Say(text))
        for node in world.nodes:
            self._nodes.send(node, Found(world.number, findings))
            if node != speaker:
                self._nodes.send(node, Say(watching.pointer(self._job.nodes[speaker].host)))

    def _stop(self, world: WatchedWorld, verdict: Verdict) -> None:
        """A launcher has its own plans for a rank that failed: a restart, or the next test."""
        if verdict.kind in STALLS:
            return
        leave_to_launcher = world.state.troubled or world.state.run.ending is not Ending.STOPPED
        for node in world.nodes:
            processes = tuple(world.members[rank].number for rank in world.ranks_on(node))
            self._nodes.send(node, Stop(processes if leave_to_launcher else None))

    def _keep(self, world: WatchedWorld, verdicts: list[Verdict]) -> None:
        if not self._settings.keep:
            return
        self._nodes.flush()
        try:
            kept = self._folder.keep_world(self._epoch, world.number, world.state.run, verdicts)
        except NotKeptError as problem:
            self._say(world, watching.not_kept(problem))
        else:
            if verdicts:
                self._say(world, watching.kept(kept))

    def _drop_old_sound_worlds(self, latest: WatchedWorld) -> None:
        sound = self._job.sound_worlds
        sound.append(latest.number)
        if len(sound) > _MOST_SOUND_WORLDS:
            self._folder.drop_world(sound.pop(0))

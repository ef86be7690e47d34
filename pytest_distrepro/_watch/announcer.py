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
from .messages import CardPeaks, Found, Order, Retracted, Say, Stop
from .monitor import WatchSettings, WorldChange, WorldUpdate
from .state import JobState, WatchedWorld

_NOTABLY_IDLE = 3.0  # Seconds. Whoever ends such a job probably took it for hung.
_MOST_LISTED_WORLDS = 20  # Healthy ones that are kept, and given-up ones. A suite has thousands.


class OrderSender(Protocol):
    """How the announcer reaches the nodes."""

    def send(self, node: int, order: Order) -> None: ...

    def flush(self) -> None: ...

    def speaker_among(self, nodes: set[int]) -> int: ...


class Announcer:
    """Acts on each `WorldUpdate`: it prints, withdraws, stops the job and keeps the evidence.

    It also notes in the job's state what has been said, so that no coordinator says it again.
    """

    def __init__(
        self,
        sender: OrderSender,
        job: JobState,
        folder: JobFolder,
        epoch: int,
        settings: WatchSettings,
    ) -> None:
        self._sender = sender
        self._job = job
        self._folder = folder
        self._epoch = epoch
        self._settings = settings

    def announce(self, world: WatchedWorld, update: WorldUpdate) -> None:
        """Act on an update. A world that is no longer followed leaves the job's state."""
        run = world.state.run
        verdicts = wording.verdicts(update.findings, run)
        match update.change:
            case WorldChange.STALLED:
                self._report(world, verdicts, goes_on=True)
                self._keep(world, verdicts)
            case WorldChange.RESUMED:
                self._retract_stall(world)
            case WorldChange.FOUND:
                self._report(world, verdicts, goes_on=True)
                world.note_reported(verdicts)
                self._stop_if_asked(world, verdicts[0])
            case WorldChange.WITHDRAWN:
                self._withdraw(world, update.withdrawn)
            case WorldChange.NEVER_BEGAN:
                del self._job.worlds[world.number]
                if world.stalled_at is not None:
                    self._retract_stall(world)
            case WorldChange.OVERFLOWED:
                del self._job.worlds[world.number]
                self._note_given_up(world)
                self._say(world, watching.overflowed(run))
            case WorldChange.CLOSED:
                del self._job.worlds[world.number]
                if world.state.has_lost_a_rank:
                    self._note_given_up(world)
                if run.virtual:
                    self._tell_peaks(world)
                self._close(world, verdicts, update.idle)

    def _close(self, world: WatchedWorld, verdicts: list[Verdict], idle: float) -> None:
        """Announce the verdict on a world that is over, without repeating what has been said.

        If the world finished after all, an earlier stall is retracted first, and so is any finding
        that has passed.
        """
        run = world.state.run
        kinds = {verdict.kind for verdict in verdicts}
        has_failed = any(log.failure for log in run.ranks)
        if run.ending is Ending.FINISHED and kinds <= WARNINGS and not has_failed:
            if world.stalled_at is not None:
                self._retract_stall(world)
            if passed := world.reported_kinds - kinds:
                self._withdraw(world, passed)

        with_news = world.kinds_with_news((each.kind, each.proven) for each in verdicts)
        if world.stalled_at is not None and with_news <= STALLS:
            return  # The stall's report stands, and has the stacks from before the end.
        if news := [verdict for verdict in verdicts if verdict.kind in with_news]:
            self._report(world, news, goes_on=False)
            self._stop_if_asked(world, news[0])
        elif text := watching.unchecked(run):
            self._say(world, text)
        elif idle >= _NOTABLY_IDLE:
            self._say(world, watching.ended_while_idle(run, idle))
        elif run.weightless:
            self._say(world, watching.ended_weightless(run))

        self._keep(world, verdicts)
        if not verdicts:
            self._note_healthy(world)

    def _tell_peaks(self, world: WatchedWorld) -> None:
        for node in world.nodes:
            self._sender.send(node, CardPeaks(world.state.run.peak_gpu_bytes))

    def _say(self, world: WatchedWorld, text: str) -> None:
        self._sender.send(self._sender.speaker_among(world.nodes), Say(text))

    def _report(self, world: WatchedWorld, verdicts: list[Verdict], *, goes_on: bool) -> None:
        """Have one node print the verdicts, and have all of the world's nodes count them."""
        findings = [verdict_data(verdict) | {"world": world.number} for verdict in verdicts]
        speaker = self._sender.speaker_among(world.nodes)
        self._sender.send(speaker, Say(watching.report(verdicts, goes_on=goes_on)))
        for node in world.nodes:
            self._sender.send(node, Found(world.number, findings))
            if node != speaker:
                self._sender.send(node, Say(watching.pointer(self._job.nodes[speaker].host)))

    def _retract_stall(self, world: WatchedWorld) -> None:
        """Withdraw a stall, and any error that was reported with it."""
        world.stalled_at = None
        self._say(world, watching.RESUMED)
        for node in world.nodes:
            self._sender.send(node, Retracted(world.number, frozenset(Kind) - WARNINGS))
        self._folder.drop_world(world.number)

    def _withdraw(self, world: WatchedWorld, kinds: frozenset[Kind]) -> None:
        world.note_withdrawn(kinds)
        for kind in sorted(kinds):
            self._say(world, watching.withdrawn(kind))
        for node in world.nodes:
            self._sender.send(node, Retracted(world.number, kinds))

    def _stop_if_asked(self, world: WatchedWorld, verdict: Verdict) -> None:
        """End the job under `--stop`, if the fault is proven or a rank has already failed.

        A job that is hung is ended at once. In any other case the launcher may have plans of its
        own, such as a restart or the next test, so it first gets a chance to end the ranks.
        """
        state = world.state
        if not self._settings.stop or verdict.kind in STALLS or verdict.severity != "error":
            return
        if not verdict.proven and not state.has_fault:
            return
        is_hung = state.run.ending is Ending.STOPPED and not state.has_fault
        for node in world.nodes:
            if is_hung:
                self._sender.send(node, Stop(verdict.headline))
            else:
                processes = tuple(world.members[rank].number for rank in world.ranks_on(node))
                self._sender.send(node, Stop(verdict.headline, unless_gone=processes))

    def _keep(self, world: WatchedWorld, verdicts: list[Verdict]) -> None:
        if not self._settings.keep:
            return
        self._sender.flush()
        try:
            kept = self._folder.keep_world(self._epoch, world.number, world.state.run, verdicts)
        except NotKeptError as problem:
            self._say(world, watching.not_kept(problem))
        else:
            if verdicts:
                self._say(world, watching.kept(kept))

    def _note_healthy(self, world: WatchedWorld) -> None:
        """List a world that had no finding, and remove the evidence of the oldest such world."""
        healthy = self._job.healthy_worlds
        healthy.append(world.number)
        if len(healthy) > _MOST_LISTED_WORLDS:
            self._folder.drop_world(healthy.pop(0))

    def _note_given_up(self, world: WatchedWorld) -> None:
        self._job.given_up.append(world.number)
        del self._job.given_up[:-_MOST_LISTED_WORLDS]

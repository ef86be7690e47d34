"""Decides whether a world's ranks can be handed on to the next, and on what terms."""

from __future__ import annotations

from dataclasses import dataclass

from .._analysis.ledger import Ledger
from .._model.channel import LEFTOVERS, Leftovers
from .._model.records import TRANSFERS
from .._model.run import Ending, Status
from .._model.spec import WorldSpec
from .cluster.world import ClusterWorld
from .forkserver.messages import Preload
from .outcome import Outcome

# When one of these times out, gloo closes the group's connections, and a test may have caught that.
_MAY_BREAK_A_GROUP = TRANSFERS | {"monitored_barrier"}


@dataclass(frozen=True)
class SpareRanks:
    """The ranks of a world that has passed, paused until the next world comes."""

    world: ClusterWorld
    spec: WorldSpec
    preload: Preload | None
    group_is_intact: bool  # Their default group is as good as new, and the only one.

    def suit(self, spec: WorldSpec) -> bool:
        """Return whether these processes can serve a world like this one."""
        # CUDA cannot be made new, and a device that is already set would hide a missing set_device.
        sets_up_its_gpu = spec.semantics.on_gpu and not spec.init
        return not sets_up_its_gpu and _process_part(spec) == _process_part(self.spec)

    def keep_group_for(self, spec: WorldSpec, preload: Preload | None) -> bool:
        """Return whether the default group can serve again.

        It cannot if another module is to be imported, because fresh ranks import with no group in
        place.
        """
        return self.group_is_intact and spec.init and preload == self.preload


def _process_part(spec: WorldSpec) -> tuple[object, ...]:
    """Return the parts of a spec that cannot be changed once the ranks have started."""
    cards = spec.share_gpus, spec.virtual, spec.weightless, spec.gpu_memory
    return spec.size, spec.backend, spec.env, cards, spec.scratch


def passed_cleanly(outcome: Outcome, ledger: Ledger) -> bool:
    """Return whether every rank ran to its end, and no call is still in flight."""
    run = outcome.run
    if run.ending is not Ending.FINISHED or outcome.errors or ledger.has_loose_ends():
        return False
    return all(
        log.status is Status.FINISHED and not log.failure and not log.unwaited for log in run.ranks
    )


def leftovers_of(outcome: Outcome) -> list[Leftovers]:
    return [leftovers for _, leftovers in outcome.noted(LEFTOVERS)]


def group_is_intact(outcome: Outcome) -> bool:
    """Return whether a world has left its default group as good as new, and made no other."""
    spec = outcome.spec
    if not spec.init or spec.unchecked or outcome.findings:
        return False
    # A backend that connects on first use blocks in places where a used group would not.
    if spec.semantics.connects_on_first_use:
        return False
    if any(leftovers.changed_groups for leftovers in leftovers_of(outcome)):
        return False
    for log in outcome.run.ranks:
        if any(record.op in _MAY_BREAK_A_GROUP for record in log.records):
            return False
    return True

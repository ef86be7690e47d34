"""One machine's part in each world: its templates, its leases and its ranks."""

from __future__ import annotations

import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import cloudpickle

from .. import _virtual
from .._model.channel import Again, Chunk, Command, RankStart
from .._model.errors import InputError
from .._model.spec import WorldSpec
from .._record.gpu import cuda_log
from .devices import variables as gpus
from .devices.choice import Gpu, may_have_cards, visible_gpus
from .devices.leases import cores_for, gpus_for
from .forkserver.client import Templates, TemplateSet, rank_variables
from .forkserver.messages import Host, Preload
from .local import LocalRanks, Share, torchrun_variables

_QUIET_WAIT = 10  # Seconds. After that, a wait for GPUs could be mistaken for a hang.
# Each reused rank does the next test's imports for itself. For more than these, a fork is quicker.
_MOST_NEW_MODULES = 100


class _StartedWith(NamedTuple):
    """What the ranks' processes were started with, which reuse cannot change."""

    folder: Path
    address: tuple[str, int]
    interfaces: Mapping[str, str]
    variables: dict[str, str]
    modules: int  # How many their template had imported.


class Machine:
    """Runs this machine's share of one world after another.

    Each world goes through `prepare`, `reserve`, `start` and `end`. Reused ranks go through
    `pause`, `can_resume` and `resume` between worlds. The steps are separate so that node 0 can
    take all nodes through each one together.
    """

    def __init__(
        self, host: Host, cwd: Path, say: Callable[[str], None], core_locks: Path | None = None
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="distrepro-"))
        self._templates = Templates(host, self._folder, cwd, say)
        self._core_locks = core_locks
        self._say = say
        self._held = ExitStack()  # The GPUs and the ranks' folder, which paused ranks keep.
        self._cores = ExitStack()  # The cores, which paused ranks give up.
        self._share: Share
        self._preload: Preload | None = None
        self._started_with: _StartedWith
        self._imported: list[Preload | None] = []  # The preloads that the ranks have done.
        self._worlds = 0  # How many worlds the ranks have finished.
        self._extra: Mapping[str, str]
        self._ready: TemplateSet
        self._gpus: list[Gpu] = []
        self._ranks: LocalRanks | None = None
        self._has_cuda_log = False

    def warm_up(self, spec: WorldSpec | None = None) -> None:
        """Start the templates for worlds like this one, without waiting for them."""
        self._templates.started(self._variables_for(spec) if spec else {})

    def _variables_for(self, spec: WorldSpec) -> Mapping[str, str]:
        """Return the variables that a world's ranks get on top of this process's own."""
        if not spec.virtual:
            return spec.env
        given = rank_variables(spec.env)
        cards = _virtual.variables(
            spec.size + spec.spare_cards,
            given,
            self._say,
            weightless=spec.weightless,
            gpu_memory=spec.gpu_memory,
        )
        return {**spec.env, **cards}

    def prepare(self, share: Share, preload: Preload | None) -> None:
        """Wait until there are templates that have done this world's imports."""
        self._share, self._preload = share, preload
        self._gpus = []
        self._extra = self._variables_for(share.spec)
        if not self._has_cuda_log and (share.spec.virtual or may_have_cards(share.spec.env)):
            cuda_log.build(self._folder)
            self._has_cuda_log = True
        self._ready = self._templates.ready(self._extra, preload)

    def reserve(self, taken: Collection[str]) -> list[str]:
        """Wait for cores and GPUs, and return the UUIDs of the GPUs that this node now holds.

        `taken` are those that the world already holds, since two of its nodes may be one machine.
        """
        spec, count = self._share.spec, len(self._share.ranks)
        self._take_cores()
        if spec.virtual or not spec.semantics.on_gpu:
            return []
        visible = visible_gpus(spec.env)
        free = [gpu.uuid for gpu in visible if gpu.uuid not in taken]
        if not visible or (len(free) < count and not spec.share_gpus):
            raise InputError(f"{count} ranks need a GPU each, and have {len(free)}")
        notice = threading.Timer(_QUIET_WAIT, self._say, ["waiting for GPUs that other runs hold"])
        notice.start()
        try:
            held = self._held.enter_context(gpus_for(count, free))
        finally:
            notice.cancel()
        self._gpus = [gpu for gpu in visible if gpu.uuid in (held or taken)]
        return held

    def _take_cores(self) -> None:
        if self._core_locks:
            self._cores.enter_context(cores_for(len(self._share.ranks), self._core_locks))

    def start(
        self,
        body: bytes,
        address: tuple[str, int],
        interfaces: Mapping[str, str],
        shared_dir: Path | None = None,
        listener: socket.socket | None = None,
    ) -> None:
        """Start the ranks. Rank 0 serves the store on `listener`, which is at `address`."""
        folder = Path(self._held.enter_context(tempfile.TemporaryDirectory(dir=self._folder)))
        given = rank_variables(self._extra)
        self._ranks = LocalRanks(self._ready, folder)
        self._started_with = _StartedWith(folder, address, interfaces, given, self._ready.modules)
        self._worlds = 0
        if self._ready.unsafe:  # The ranks are not forked, so they inherit no earlier preload.
            self._imported = [self._preload]
        else:
            self._imported = self._ready.loaded[:]
        for start in self._starts(body, given, shared_dir):
            self._ranks.start(start, listener if start.rank == 0 else None)

    def _starts(
        self, body: bytes, given: dict[str, str], shared_dir: Path | None
    ) -> Iterator[RankStart]:
        """Yield what each of this node's ranks needs to start."""
        share, spec, folder = self._share, self._share.spec, self._started_with.folder
        shared_dir = shared_dir or Path(tempfile.mkdtemp(dir=folder), "shared")
        shared_dir.mkdir(exist_ok=True)
        changed = self._changed_variables(given, self._started_with.interfaces)
        for rank in share.ranks:
            own = torchrun_variables(share, rank, self._started_with.address)
            if self._gpus:
                own |= gpus.gpu_variables(share.ranks.index(rank), self._gpus, given)
                own |= gpus.log_variables(folder / f"{rank}.nccl", given, spec.env)
            elif not spec.virtual and not may_have_cards(spec.env):
                # Without it, accelerate and all that builds on it train each rank alone.
                own["ACCELERATE_USE_CPU"] = given.get("ACCELERATE_USE_CPU", "true")
            if spec.share_gpus:
                own |= gpus.sharing_variables(rank, spec.env)
            gpu = int(own["LOCAL_RANK"])
            variables = changed | own
            yield RankStart(
                rank,
                spec,
                body,
                folder,
                self._folder,
                shared_dir,
                Path.cwd(),
                variables,
                gpu,
                share.reusable,
            )

    def pause(self) -> list[Chunk]:
        """Keep the ranks for another world, with their GPUs, and return the rest of their output.

        The cores are left to other launchers meanwhile.
        """
        assert self._ranks
        self._cores.close()
        return self._ranks.read(everything=True)

    def can_resume(self, share: Share, preload: Preload | None) -> bool:
        """Return whether the paused ranks can run this world, and sooner than fresh ones could."""
        assert self._ranks
        self._share, self._preload = share, preload
        self._extra = self._variables_for(share.spec)
        differing = rank_variables(self._extra).items() ^ self._started_with.variables.items()
        if any(name != "PYTEST_CURRENT_TEST" for name, _ in differing):
            return False
        if self._ranks.any_has_exited():
            return False
        if preload in self._imported or self._ready.unsafe:
            return True  # Where a fork is unsafe, fresh ranks would do their own imports too.
        self._templates.ready(self._extra, preload)
        added = self._ready.modules - self._started_with.modules
        return bool(self._ready.unsafe) or added <= _MOST_NEW_MODULES

    def resume(self, body: bytes, rejoin: bool, shared_dir: Path | None = None) -> None:
        """Start the world that `can_resume` has accepted on the paused ranks."""
        assert self._ranks
        self._take_cores()
        self._worlds += 1
        preload = None
        if self._preload not in self._imported:
            self._imported.append(self._preload)
            preload = cloudpickle.dumps(self._preload)
        for start in self._starts(body, rank_variables(self._extra), shared_dir):
            self._ranks.restart(Again(start, self._worlds, rejoin, preload))

    def _changed_variables(
        self, given: dict[str, str], interfaces: Mapping[str, str]
    ) -> dict[str, str | None]:
        """Return the variables in which a rank must differ from its template. None removes one."""
        before = self._ready.variables
        changed: dict[str, str | None] = dict.fromkeys(before.keys() - given.keys())
        changed.update(given.items() - before.items())
        # One machine needs no site's network settings.
        chosen = self._share.spec.env if self._share.nodes == 1 else given
        for name, interface in interfaces.items():
            changed[name] = chosen.get(name, interface)
        return changed

    def poll(self) -> list[Chunk]:
        assert self._ranks
        return self._ranks.poll()

    def tell(self, rank: int, command: Command) -> None:
        assert self._ranks
        self._ranks.tell(rank, command)

    def dump_stacks(self, rank: int) -> None:
        assert self._ranks
        self._ranks.dump_stacks(rank)

    def end(self) -> list[Chunk]:
        """Kill the ranks, and return the rest of their output.

        The leases go last, so that a GPU is empty by the time that another world gets it.
        """
        ranks, self._ranks = self._ranks, None
        with self._cores, self._held:
            try:
                return ranks.end() if ranks else []
            except BaseException:
                self._templates.discard(self._ready)
                raise

    def abandon(self) -> None:
        """End a world after an error, and also its templates, whose state is now unknown."""
        ranks, self._ranks = self._ranks, None
        with self._cores, self._held:
            if ranks:
                self._templates.discard(self._ready)
                ranks.close()

    def close(self) -> None:
        self.abandon()
        self._templates.close()
        shutil.rmtree(self._folder, ignore_errors=True)

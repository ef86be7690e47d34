"""One machine's part in each world: its templates, its leases and its ranks."""

from __future__ import annotations

import shutil
import socket
import tempfile
import threading
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from pathlib import Path

from .. import _virtual
from .._model.channel import Chunk, Command, RankStart
from .._model.errors import InputError
from .._model.spec import WorldSpec
from .devices import variables as gpus
from .devices.choice import Gpu, visible_gpus
from .devices.leases import cores_for, gpus_for
from .forkserver.client import Templates, TemplateSet, rank_variables
from .forkserver.messages import Host, Preload
from .local import LocalRanks, Share, torchrun_variables

_QUIET_WAIT = 10  # Seconds. After that, a wait for GPUs could be mistaken for a hang.


class Machine:
    """Runs one world after another: `prepare`, `reserve`, `start`, and at last `end`."""

    def __init__(
        self, host: Host, cwd: Path, say: Callable[[str], None], core_locks: Path | None = None
    ) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="distrepro-"))
        self._templates = Templates(host, self._folder, cwd, say)
        self._core_locks, self._say = core_locks, say
        self._held = ExitStack()
        self._share: Share
        self._extra: Mapping[str, str]
        self._ready: TemplateSet
        self._gpus: list[Gpu] = []
        self._ranks: LocalRanks | None = None

    def warm_up(self, spec: WorldSpec | None = None) -> None:
        self._templates.started(self._variables_for(spec) if spec else {})

    def _variables_for(self, spec: WorldSpec) -> Mapping[str, str]:
        """What its ranks have besides our own."""
        if not spec.virtual:
            return spec.env
        return {**spec.env, **_virtual.variables(spec.size, rank_variables(spec.env), self._say)}

    def prepare(self, share: Share, preload: Preload | None) -> None:
        self._share, self._gpus = share, []
        self._extra = self._variables_for(share.spec)
        self._ready = self._templates.ready(self._extra, preload)

    def reserve(self, taken: Collection[str]) -> list[str]:
        """Wait for cores and GPUs. `taken` are the UUIDs that this world already holds."""
        spec, count = self._share.spec, len(self._share.ranks)
        if self._core_locks:
            self._held.enter_context(cores_for(count, self._core_locks))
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

    def start(
        self,
        body: bytes,
        address: tuple[str, int],
        interfaces: Mapping[str, str],
        shared_dir: Path | None = None,
        listener: socket.socket | None = None,
    ) -> None:
        """Rank 0 serves the store on `listener`, which this node reaches at `address`."""
        spec = self._share.spec
        folder = Path(self._held.enter_context(tempfile.TemporaryDirectory(dir=self._folder)))
        shared_dir = shared_dir or folder / "shared"
        shared_dir.mkdir(exist_ok=True)
        given = rank_variables(self._extra)
        changed = self._changed_variables(given, interfaces)
        self._ranks = LocalRanks(self._ready, folder)
        for rank in self._share.ranks:
            own = torchrun_variables(self._share, rank, address)
            if self._gpus:
                own |= gpus.gpu_variables(self._share.ranks.index(rank), self._gpus, given)
                own |= gpus.log_variables(folder / f"{rank}.nccl", given, spec.env)
            if spec.share_gpus:
                own |= gpus.sharing_variables(rank, spec.env)
            gpu = int(own["LOCAL_RANK"])
            start = RankStart(rank, spec, body, folder, shared_dir, Path.cwd(), changed | own, gpu)
            self._ranks.start(start, listener if rank == 0 else None)

    def _changed_variables(
        self, given: dict[str, str], interfaces: Mapping[str, str]
    ) -> dict[str, str | None]:
        """What each rank must set or remove, of the variables that its template started with."""
        before = self._ready.variables
        changed: dict[str, str | None] = dict.fromkeys(before.keys() - given.keys())
        changed.update(given.items() - before.items())
        # One machine needs no site's network settings.
        chosen = self._share.spec.env if self._share.nodes == 1 else given
        changed.update({name: chosen.get(name, value) for name, value in interfaces.items()})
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
        """The leases go last, so a GPU is empty by the time that another world gets it."""
        ranks, self._ranks = self._ranks, None
        with self._held:
            try:
                return ranks.end() if ranks else []
            except BaseException:
                self._templates.discard(self._ready)
                raise

    def abandon(self) -> None:
        """After an error, which may have left the templates in the middle of anything."""
        ranks, self._ranks = self._ranks, None
        with self._held:
            if ranks:
                self._templates.discard(self._ready)
                ranks.close()

    def close(self) -> None:
        self.abandon()
        self._templates.close()
        shutil.rmtree(self._folder, ignore_errors=True)

"""A world's ranks on all of their nodes, as the one set of `Ranks` that the supervisor watches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import cloudpickle

from ..._model.channel import Chunk, Command, EventReader, framed
from ..._model.errors import InputError
from ..._model.spec import WorldSpec
from ..devices import choice as devices
from ..forkserver.messages import Job
from ..local import Share
from ..machine import Machine
from . import checkout
from .link import interfaces_for
from .nodes import Cluster, Peer
from .rendezvous import listen


class ClusterWorld:
    """The ranks of one world, wherever they run.

    Most methods ask every other node to do something, do the same on this machine, and then collect
    the answers.
    """

    def __init__(self, machine: Machine, cluster: Cluster, spec: WorldSpec) -> None:
        self._machine, self._cluster, self._spec = machine, cluster, spec
        real_ranks = 1 if spec.semantics.simulated else spec.size
        self._shares = devices.shares(real_ranks, len(cluster.hosts))
        self._peers = cluster.peers[: len(self._shares) - 1]
        self._nodes: list[int] = []  # By rank.
        for node, ranks in enumerate(self._shares):
            self._nodes += [node] * len(ranks)
        self.hosts = [cluster.hosts[node] for node in self._nodes]  # By rank.
        self._readers: dict[int, EventReader] = defaultdict(lambda: EventReader({}))

    def _shares_of(self, spec: WorldSpec, reusable: bool) -> list[Share]:
        nodes = len(self._shares)
        return [
            Share(spec, ranks, node, nodes, reusable) for node, ranks in enumerate(self._shares)
        ]

    def start(self, job: Job, reusable: bool) -> None:
        """Take every node through its imports, its leases and the start of its ranks."""
        spec, cluster = self._spec, self._cluster
        body = cloudpickle.dumps(job.body)
        cluster.check_code()
        own, *others = self._shares_of(spec, reusable)
        for peer, share in zip(self._peers, others, strict=True):
            peer.ask("prepare", share, job.preload)
        self._machine.prepare(own, job.preload)
        for peer in self._peers:
            peer.answer()
        self._reserve()
        address = known_as = "127.0.0.1"
        if self._peers:
            address, known_as = cluster.own_address, cluster.address
        with listen(known_as) as listener:
            port = listener.getsockname()[1]
            for peer in self._peers:
                peer.ask("start", peer.pack(job.body), port)
            store = None if spec.semantics.simulated else listener
            interfaces = interfaces_for(address)
            self._machine.start(body, (address, port), interfaces, job.shared_dir, store)
        for peer in self._peers:
            peer.answer()

    def can_resume(self, spec: WorldSpec, job: Job) -> bool:
        """Return whether the paused ranks of every node can run this job."""
        self._cluster.check_code()
        own, *others = self._shares_of(spec, reusable=True)
        for peer, share in zip(self._peers, others, strict=True):
            peer.ask("can_resume", share, job.preload)
        here = self._machine.can_resume(own, job.preload)
        elsewhere = [peer.answer() for peer in self._peers]
        return here and all(elsewhere)

    def resume(self, job: Job, rejoin: bool) -> None:
        """Run another world on the ranks, which are paused."""
        self._readers.clear()
        for peer in self._peers:
            peer.ask("resume", peer.pack(job.body), rejoin)
        self._machine.resume(cloudpickle.dumps(job.body), rejoin, job.shared_dir)
        for peer in self._peers:
            peer.answer()

    def _reserve(self) -> None:
        """Lease each node's GPUs, in the order of the hosts' names.

        In any other order, two jobs could each hold a node that both need.
        """
        taken: list[str] = []
        for node in sorted(range(len(self._shares)), key=self._cluster.hosts.__getitem__):
            if node == 0:
                taken += self._machine.reserve(taken)
            elif self._spec.semantics.on_gpu:
                self._peers[node - 1].ask("reserve", taken)
                taken += self._peers[node - 1].answer()

    def poll(self) -> list[Chunk]:
        for peer in self._peers:
            peer.ask("poll")
        return self._machine.poll() + self._answered_chunks()

    def _answered_chunks(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        for peer in self._peers:
            chunks += self._with_local_paths(peer, peer.answer())
        return chunks

    def _with_local_paths(self, peer: Peer, chunks: list[Chunk]) -> Iterable[Chunk]:
        """Turn the paths in a peer's events into those of this node's checkout.

        The analysis compares stacks, so a line must have one path whichever node ran it.
        """
        root = self._cluster.root
        for chunk in chunks:
            if chunk.stream == "events" and peer.root != root:
                events = self._readers[chunk.rank].feed(chunk.data)
                data = b"".join(framed(checkout.moved(e, peer.root, root)) for e in events)
                chunk = chunk._replace(data=data)
            yield chunk

    def tell(self, rank: int, command: Command) -> None:
        if node := self._nodes[rank]:
            self._peers[node - 1].ask("tell", rank, command)
        else:
            self._machine.tell(rank, command)

    def dump_stacks(self, rank: int) -> None:
        if node := self._nodes[rank]:
            self._peers[node - 1].ask("dump_stacks", rank)
        else:
            self._machine.dump_stacks(rank)

    def pause(self) -> list[Chunk]:
        for peer in self._peers:
            peer.ask("pause")
        return self._machine.pause() + self._answered_chunks()

    def end(self) -> list[Chunk]:
        self._ask_the_reachable("end")
        final_output = self._machine.end()
        if not self._cluster.failure:
            final_output += self._answered_chunks()
        return final_output

    def abandon(self) -> None:
        self._ask_the_reachable("abandon")
        self._machine.abandon()

    def _ask_the_reachable(self, method: str) -> None:
        """Ask every other node. A lost one must not keep the rest from ending their ranks."""
        for peer in self._peers:
            with suppress(InputError):
                peer.ask(method)

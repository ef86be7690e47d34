"""Keeps the samples that a rank's data loaders fetch, and feeds the one rank those of the N.

Samples are taken just before they are collated. So it does not matter how the ranks came by them:
from a sampler, a dataset of their own, a stream, or a random augmentation.
"""

from __future__ import annotations

import io
import pickle
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy
import torch
from torch.utils.data import DataLoader

from ..._model.frames import own_frames
from ..._model.training import Array, Epoch, FedBatch, FedEpoch, Guide, Line, TrainingLog
from ..._storage.arrays import ArrayFolder
from ..._torch_private import training as private
from ..stacks import user_stack

_MOST_BYTES = 1 << 30  # Of one rank's samples.

Collate = Callable[[Any], Any]


class Loaders:
    def __init__(
        self, log: TrainingLog, folder: ArrayFolder, guide: Guide, note_fetch: Callable[[], None]
    ) -> None:
        self._note_fetch = note_fetch
        self._log, self._folder, self._guide = log, folder, guide
        self._begun: Counter[Line] = Counter()
        self._bytes = 0

    @contextmanager
    def hooked(self) -> Iterator[None]:
        iterate, length = DataLoader.__iter__, DataLoader.__len__
        start = getattr(*private.EPOCH_START)

        def iterate_here(loader: DataLoader[Any]) -> Any:
            """Fetch in this process, as a worker would keep its samples from us."""
            loader.num_workers, loader.timeout = 0, 0
            return iterate(loader)

        def start_epoch(iterator: Any, loader: DataLoader[Any]) -> None:
            start(iterator, loader)
            if loader.batch_sampler is not None and not loader.num_workers:
                private.wrap_collate(iterator, partial(self._begin, loader))

        def fed_length(loader: DataLoader[Any]) -> int:
            """Give schedules the length that they have on N ranks."""
            own = length(loader)
            return self._guide.lengths.get((type(loader.dataset).__name__, own), own)

        with (
            patch.object(DataLoader, "__iter__", iterate_here),
            patch.object(DataLoader, "__len__", fed_length),
            patch.object(*private.EPOCH_START, start_epoch),
        ):
            yield

    def _begin(self, loader: DataLoader[Any], collate: Collate) -> Collate:
        """Begin an epoch, and return the function that is to collate its batches."""
        frames = own_frames(user_stack(sys._getframe()))
        line = (frames[-1].file, frames[-1].line) if frames else ("", 0)
        epoch = Epoch(line, type(loader.dataset).__name__, _length_of(loader))
        self._log.epochs.append(epoch)
        planned = self._guide.epochs.get(line, [])[self._begun[line] :]
        self._begun[line] += 1
        fed = planned[0] if planned else FedEpoch([], ends=False)
        batches = iter(fed.batches)

        def collate_kept(samples: Any) -> Any:
            if batch := next(batches, None):
                samples = self._samples_of(batch)
            elif fed.ends:
                raise StopIteration
            else:
                self._keep(samples, epoch)
            collated = collate(samples)
            self._note_fetch()
            return collated

        return collate_kept

    def _keep(self, samples: Any, epoch: Epoch) -> None:
        if not isinstance(samples, list) or self._bytes > _MOST_BYTES:
            epoch.is_complete = False
        if not epoch.is_complete:
            return
        try:
            data = pickled(samples)
        except Exception:  # A sample may hold anything, such as an open file.
            epoch.is_complete = False
            return
        self._bytes += len(data)
        epoch.batches.append(self._folder.save(data))
        epoch.samples += len(samples)

    def _samples_of(self, batch: FedBatch) -> list[Any]:
        samples = []
        for name in batch.batches:
            samples += pickle.loads(self._folder.load(name).data)
        start = len(samples) * batch.piece // batch.pieces
        stop = len(samples) * (batch.piece + 1) // batch.pieces
        return samples[start:stop]


def _length_of(loader: DataLoader[Any]) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):  # It reads from a stream.
        return None


def pickled(samples: list[Any]) -> Array:
    file = io.BytesIO()
    _SamplePickler(file).dump(samples)
    return numpy.frombuffer(file.getvalue(), numpy.uint8)


class _SamplePickler(pickle.Pickler):
    """Pickles only a tensor's own elements. torch would add the whole dataset that it views."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout is not torch.strided:
            return NotImplemented
        dense = value.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
        data = dense.view(torch.uint8).numpy().tobytes()
        return _tensor_from, (data, value.dtype, tuple(value.shape), value.device.type)


def _tensor_from(
    data: bytes, dtype: torch.dtype, shape: tuple[int, ...], device: str
) -> torch.Tensor:
    raw = torch.from_numpy(numpy.frombuffer(data, numpy.uint8).copy())
    return raw.view(dtype).view(shape).to(device)

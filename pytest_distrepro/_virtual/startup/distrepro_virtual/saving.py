"""Saving and loading in a weightless process.

A large tensor is saved as its shape alone, and a small one's numbers mean nothing. A weightless
process can load such a file again. In any other, loading it fails, so that no real job can resume
from untrained weights unawares.
"""

from __future__ import annotations

import json
import os
import sys
import tempfile
import threading
import zipfile
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from . import checkpoints
from .checkpoints import MARK
from .notices import say_once

if TYPE_CHECKING:
    from torch import Tensor

# safetensors refuses a file that has this entry, and its error quotes the type.
_UNREADABLE = {"dtype": "SAVED_BY_A_WEIGHTLESS_RUN", "shape": [0], "data_offsets": [0, 0]}
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.


class _Saving(threading.local):
    is_under_way = False


_saving = _Saving()


def saved_by_a_weightless_run(like: Tensor, shape: Any, strides: Any, needs_grad: bool) -> Tensor:
    """Rebuild a large tensor. Other processes show this name in the error of loading its file."""
    return like.new_empty_strided(shape, strides).zero_().requires_grad_(needs_grad)


def computed_by_a_weightless_run(rebuild: Any, arguments: Any) -> Any:
    """Rebuild a small tensor of floats. Other processes show this name, as above."""
    return rebuild(*arguments)


def _say_saved(file: Any) -> None:
    say_once(
        f"This weightless run saves untrained weights in {Path(file).absolute().parent}. A real run"
        " cannot load them, so delete them before one would resume from there."
    )


def adapt_torch() -> None:
    import torch

    torch.serialization.add_safe_globals([saved_by_a_weightless_run, computed_by_a_weightless_run])
    _save_shapes(torch.Tensor)
    torch.save = torch.serialization.save = _marking(torch.save)
    torch.load = torch.serialization.load = _mapping_files(torch.load)
    _skip_loading_onto_cards(torch.serialization)


def _save_shapes(tensor_type: Any) -> None:
    from .device import MOST_COMPUTED_FLOATS, is_large

    reduce = tensor_type._reduce_ex_internal

    def reduce_without_weights(tensor: Any, protocol: int) -> Any:
        if not _saving.is_under_way or type(tensor) is not tensor_type or tensor.is_meta:
            return reduce(tensor, protocol)
        if is_large(tensor):
            like = tensor.detach().new_zeros(())  # It follows `map_location` when it is loaded.
            strides = tensor.detach().to("meta").stride()
            return saved_by_a_weightless_run, (like, tensor.shape, strides, tensor.requires_grad)
        if tensor.is_floating_point() and not tensor.is_sparse:
            stored = tensor.untyped_storage().nbytes() // tensor.itemsize
            if stored > MOST_COMPUTED_FLOATS:  # A view is saved with all of its storage.
                tensor = tensor.detach().clone().requires_grad_(tensor.requires_grad)
            return computed_by_a_weightless_run, reduce(tensor, protocol)
        return reduce(tensor, protocol)

    tensor_type._reduce_ex_internal = reduce_without_weights


def _marking(save: Any) -> Any:
    @wraps(save)
    def save_and_mark(obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(f, str | os.PathLike):
            if not checkpoints.is_kept(f, gets_weights=True):
                _say_saved(f)
                with Path(f).open("wb") as file:
                    save_and_mark(obj, file, *args, **kwargs)
            return
        was_under_way, _saving.is_under_way = _saving.is_under_way, True
        try:
            save(obj, f, *args, **kwargs)
        finally:
            _saving.is_under_way = was_under_way
        # Plain pickling comes here with each storage, and its messages must keep their sizes.
        if not hasattr(obj, "_untyped_storage") and not hasattr(obj, "_write_file"):
            f.write(MARK.encode())  # Readers of a zip file pass over what follows its end.
            f.flush()

    return save_and_mark


def _mapping_files(load: Any) -> Any:
    """Map a real checkpoint, so that it takes no memory. One of ours may be overwritten later."""

    @wraps(load)
    def load_by_mapping(f: Any, *args: Any, **kwargs: Any) -> Any:
        is_zip_file = isinstance(f, str | os.PathLike) and zipfile.is_zipfile(f)
        if is_zip_file and checkpoints.holds_real_weights(Path(f)):
            kwargs["mmap"] = True
        return load(f, *args, **kwargs)

    return load_by_mapping


def _skip_loading_onto_cards(serialization: Any) -> None:
    """torch moves each loaded storage as plain bytes, so only its caller knows their type."""
    from .device import MOST_COMPUTED_FLOATS, Skip, skipping

    restorer_for = serialization._get_restore_location

    def skipping_restorer_for(map_location: Any) -> Any:
        restore = restorer_for(map_location)

        def restore_unless_large(storage: Any, location: str) -> Any:
            dtype: Any = sys._getframe(1).f_locals.get("dtype")
            is_float = dtype is not None and dtype.is_floating_point
            is_large = is_float and storage.nbytes() > MOST_COMPUTED_FLOATS * dtype.itemsize
            with skipping(Skip.EVERYTHING if is_large else Skip.LARGE):
                return restore(storage, location)

        return restore_unless_large

    serialization._get_restore_location = skipping_restorer_for


def adapt_safetensors_writing(module: Any) -> None:
    """Save each large tensor as an empty one, with its shape and size in the file's metadata."""
    from .device import is_large

    save_file = module.save_file

    @wraps(save_file)
    def save_shapes(tensors: dict[str, Tensor], filename: Any, metadata: Any = None) -> None:
        if checkpoints.is_kept(filename, gets_weights=True):
            return
        folder = Path(filename).absolute().parent
        if any(folder.glob("*.index.json")) and checkpoints.has_real_weights(folder):
            checkpoints.say_kept(folder)  # A single file would be loaded in place of its shards.
            return
        _say_saved(filename)
        kept, left_out = dict(tensors), {}
        for name, tensor in tensors.items():
            if is_large(tensor):
                kept[name] = tensor.new_empty(0)
                left_out[name] = list(tensor.shape), tensor.nbytes
        save_file(kept, filename, {**(metadata or {}), MARK: json.dumps(left_out)})
        with Path(filename).open("r+b") as file:
            header, data = _read_header(file), file.read()
            file.seek(0)
            _write_header(file, {MARK: _UNREADABLE, **header})
            file.write(data)

    module.save_file = save_shapes


def adapt_safetensors_reading(module: Any) -> None:
    """Read a file of ours through a copy of its full size, with holes for the large tensors."""
    safe_open = module.safe_open

    def open_at_full_size(filename: Any, framework: str, device: Any = "cpu", **kwargs: Any) -> Any:
        if isinstance(device, int) or str(device).startswith("cuda"):
            return _MovedToCard(open_at_full_size(filename, framework, **kwargs), device)
        if not Path(filename).is_file() or not checkpoints.is_marked(Path(filename)):
            return safe_open(filename, framework, device, **kwargs)
        with Path(filename).open("rb") as saved, tempfile.NamedTemporaryFile() as expanded:
            _expand(saved, expanded.file)
            return safe_open(expanded.name, framework, device, **kwargs)

    module.safe_open = open_at_full_size


class _MovedToCard:
    """An open safetensors file, or a slice of it, whose tensors are moved once they have a type.

    safetensors itself would move them as plain bytes, and those are never skipped.
    """

    def __init__(self, on_host: Any, device: Any) -> None:
        self._on_host = on_host
        self._device = device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._on_host, name)

    def __enter__(self) -> _MovedToCard:
        return self

    def __exit__(self, *error: object) -> None:
        self._on_host.__exit__(*error)

    def __getitem__(self, index: Any) -> Any:
        return self._on_host[index].to(self._device)

    def get_slice(self, name: str) -> _MovedToCard:
        return _MovedToCard(self._on_host.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Any:
        return self._on_host.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._on_host.offset_keys()}


def _read_header(file: BinaryIO) -> Any:
    return json.loads(file.read(int.from_bytes(file.read(_LENGTH_BYTES), "little")))


def _write_header(file: BinaryIO, header: Any) -> int:
    """Return the offset at which the data begins."""
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    return file.write(len(text).to_bytes(_LENGTH_BYTES, "little") + text)


def _expand(saved: BinaryIO, expanded: Any) -> None:
    header, data = _read_header(saved), saved.read()
    del header[MARK]
    left_out = json.loads(header["__metadata__"].pop(MARK))
    names = [name for name in header if name != "__metadata__"]

    # The tensors keep their order in the file, and with it their alignment.
    pieces, end = [], 0
    for name in sorted(names, key=lambda name: header[name]["data_offsets"]):
        start, stop = header[name]["data_offsets"]
        header[name]["shape"], size = left_out.get(name, (header[name]["shape"], stop - start))
        header[name]["data_offsets"] = [end, end + size]
        pieces.append((end, data[start:stop]))
        end += size

    first = _write_header(expanded, header)
    for offset, piece in pieces:
        expanded.seek(first + offset)
        expanded.write(piece)
    expanded.truncate(first + end)
    expanded.flush()

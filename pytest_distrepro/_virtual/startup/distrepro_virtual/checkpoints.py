"""Keeps a weightless process from replacing or deleting a real checkpoint.

Programs save in many ways: over the old file, by renaming a temporary one, or into a new folder
while they delete the oldest. So the guard is on Python's calls that change files. Such a call
seems to succeed, the real file stays as it is, and a notice says so.

A file is real unless it carries the mark that `saving.py` gives to all that it writes.
"""

from __future__ import annotations

import builtins
import errno
import io
import os
import stat
import time
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, NoReturn

from .notices import say_once

MARK = "distrepro_weightless"

_WEIGHTS_SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors", ".distcp", ".gguf")
_NO_PART_OF_A_CHECKPOINT = (".lock", ".log")  # Any other file beside weights may be.
_PEEK = 1 << 16  # How many bytes are read at the start of a file.
_STARTED = time.time()

_open = builtins.open
_remove = os.remove
_rmdir = os.rmdir


def protect() -> None:
    builtins.open = io.open = _guarded_open
    os.remove = os.unlink = _guarded_remove
    os.rename = _guarded_move(os.rename)
    os.replace = _guarded_move(os.replace)
    os.rmdir = _guarded_rmdir
    os.supports_dir_fd |= {os.unlink, os.rmdir, os.rename}  # `shutil` looks them up here.


def refuse_uploads(hub: Any) -> None:
    def refuse(*_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "A weightless run uploads nothing to the Hugging Face Hub, because its weights are "
            "empty: switch off `push_to_hub`."
        )

    hub.HfApi.create_commit = hub.create_commit = refuse


def is_kept(file: Any, folder: int | None = None, *, gets_weights: bool = False) -> bool:
    """Return whether this file must stay as it is, and if so tell the user.

    `folder` is a descriptor that the name is relative to. `gets_weights` says that weights are
    about to be written to the file, so that whatever it holds now is taken for real ones.
    """
    if not isinstance(file, str | bytes | os.PathLike):
        return False
    path = Path(os.fsdecode(file))
    try:
        if folder is not None:
            path = Path(f"/proc/self/fd/{folder}").readlink() / path
        is_real = holds_real_weights(path, gets_weights) or _accompanies_real_weights(path)
    except OSError:
        return False  # The call itself will meet the error, or the file is new.
    if is_real:
        say_kept(path.absolute().parent)
    return is_real


def say_kept(folder: Path) -> None:
    sentence = f"This weightless run leaves the real checkpoint in {folder} as it is."
    say_once(sentence, on_any_rank=True)


def has_real_weights(folder: Path) -> bool:
    for path in folder.iterdir():
        with suppress(OSError):
            if path.suffix in (*_WEIGHTS_SUFFIXES, ".bin") and holds_real_weights(path):
                return True
    return False


def holds_real_weights(path: Path, is_for_weights: bool = False) -> bool:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode) or status.st_size == 0 or is_marked(path):
        return False
    with _open(path, "rb") as file:
        head = file.read(_PEEK)
    is_torch_file = head.startswith(b"PK") and b"/data.pkl" in head
    return is_for_weights or is_torch_file or path.suffix in _WEIGHTS_SUFFIXES


def is_marked(path: Path) -> bool:
    """Return whether a weightless process has saved this file."""
    with _open(path, "rb") as file:
        head = file.read(_PEEK)
        file.seek(max(0, path.stat().st_size - len(MARK)))
        return f'"{MARK}":'.encode() in head or file.read() == MARK.encode()


def _accompanies_real_weights(path: Path) -> bool:
    """Return whether this file was there before the run, as a part of a real checkpoint."""
    if path.suffix in _NO_PART_OF_A_CHECKPOINT or not path.is_file():
        return False
    if path.stat().st_mtime >= _STARTED:
        return False
    if path.name == "latest":  # DeepSpeed names the folder of its newest checkpoint in this file.
        return has_real_weights(path.parent / path.read_text(errors="replace").strip())
    return has_real_weights(path.parent)


@wraps(_open)
def _guarded_open(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    if "w" in mode and is_kept(file):
        file = os.memfd_create("discarded")  # Unlike /dev/null, it can be sought in and synced.
    return _open(file, mode, *args, **kwargs)


@wraps(_remove)
def _guarded_remove(path: Any, *, dir_fd: int | None = None) -> None:
    if not is_kept(path, dir_fd):
        _remove(path, dir_fd=dir_fd)


def _guarded_move(move: Any) -> Any:
    @wraps(move)
    def guarded(src: Any, dst: Any, **folders: Any) -> None:
        if is_kept(dst, folders.get("dst_dir_fd")):
            _guarded_remove(src, dir_fd=folders.get("src_dir_fd"))
        else:
            move(src, dst, **folders)

    return guarded


@wraps(_rmdir)
def _guarded_rmdir(path: Any, *, dir_fd: int | None = None) -> None:
    """Pass over a folder that is not empty because its real weights were kept."""
    try:
        _rmdir(path, dir_fd=dir_fd)
    except OSError as error:
        base = Path() if dir_fd is None else Path(f"/proc/self/fd/{dir_fd}")
        inside = (Path(folder) for folder, _, _ in os.walk(base / os.fsdecode(path)))
        if error.errno != errno.ENOTEMPTY or not any(map(has_real_weights, inside)):
            raise

"""Finds the input files, also in archives, and tells their kind from how they begin.

Everything is read as a stream, and nothing is unpacked to disk.
"""

from __future__ import annotations

import bz2
import gzip
import io
import lzma
import os
import re
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import IO, Any

from .._model.errors import InputError
from .._storage import run_file

STANDARD_INPUT = "-"
_HEAD = 4096
_CHUNK = 1 << 19
_MOST_DOCUMENT_BYTES = 1 << 29  # A dump of 2,000 entries with deep stacks has about 2 MB.
_MOST_LOG_BYTES = 1 << 36  # Also of all that one archive holds.
_MOST_FILES = 1 << 19
_DEEPEST = 4  # Archives within archives; and layers of compression on one file.
_COMPRESSIONS: dict[str, tuple[re.Pattern[bytes], Any]] = {
    "gzip": (re.compile(rb"\x1f\x8b"), gzip.open),
    "bzip2": (re.compile(rb"BZh[1-9](?:1AY&SY|\x17rE8P)"), bz2.open),
    "xz": (re.compile(rb"\xfd7zXZ\0"), lzma.open),
}
_UNREADABLE = {b"\x28\xb5\x2f\xfd": "zstd", b"7z\xbc\xaf": "7z", b"Rar!\x1a": "rar"}
# zipfile raises RuntimeError for a password, and for a method that it lacks.
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, RuntimeError)
_JSON = rb"(?:\xef\xbb\xbf)?\s*\{\s*"
_ARTIFACT = re.compile(_JSON + rb'"format"\s*:\s*"pytest-distrepro run')
_ARTIFACT_START = b'{"format":"%s"' % run_file.FORMAT.encode()  # Even that may be cut short.
_WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".distcp", ".safetensors", ".npy", ".npz", ".pth.tar")
# These may quote a message without being a log.
_PROGRAMS = (".py", ".pyc", ".ipynb", ".sh", ".sbatch", ".cpp", ".h", ".so", ".whl", ".patch")
_DUMP_KEYS = rb"comm_lib_version|nccl_version|nccl_comm_state|pg_config|pg_status|entries"
_JSON_DUMP = re.compile(_JSON + rb'(?:"version"\s*:\s*"[\d.]+"\s*,\s*)?"(?:%s)"' % _DUMP_KEYS)
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


@dataclass
class Source:
    name: str
    head: bytes
    stream: IO[bytes]  # From the start.
    packing: str = ""  # What it is read out of, for the message if that is damaged.

    @property
    def is_artifact(self) -> bool:
        cut_short = PurePath(self.name).name == run_file.FILE_NAME and _ARTIFACT_START.startswith(
            self.head
        )
        return cut_short or bool(_ARTIFACT.match(self.head))

    @property
    def is_tar(self) -> bool:
        return self.head[257:262] == b"ustar"

    @property
    def is_zip(self) -> bool:
        return self.head.startswith((b"PK\3\4", b"PK\5\6"))

    @property
    def is_pickle(self) -> bool:
        return bool(_PICKLE.match(self.head))

    @property
    def is_dump(self) -> bool:
        return self.is_pickle or bool(_JSON_DUMP.match(self.head))

    @property
    def mentions_dump_keys(self) -> bool:
        """Tells a damaged dump from the other pickles that lie in a job's folder."""
        return bool(re.search(_DUMP_KEYS, self.head))

    def chunks(self, limit: int = _MOST_LOG_BYTES) -> Iterator[bytes]:
        total = 0
        with _reading(self.name, self.packing):
            while chunk := self.stream.read(_CHUNK):
                if (total := total + len(chunk)) > limit:
                    raise InputError(f"{self.name} is over the limit of {limit >> 20} MB")
                yield chunk

    def document(self) -> bytes:
        whole = io.BytesIO()
        whole.writelines(self.chunks(_MOST_DOCUMENT_BYTES))
        return whole.getvalue().removeprefix(b"\xef\xbb\xbf")


def display(name: str) -> str:
    return "standard input" if name == STANDARD_INPUT else name


def sources(names: Iterable[str]) -> Iterator[Source]:
    """Each file in these files, folders and archives. It is open until the next is asked for."""
    for name in _walk(names):
        with opened(name) as source:
            yield from _Unpacking(source.name).contents(source, 0)


def _walk(names: Iterable[str]) -> Iterator[str]:
    """Each file once. Of an artifact's folder only the artifact: the rest is the ranks' output."""
    seen: set[str] = set()
    for name in names:
        for file in _files(name):
            if (real := os.path.realpath(file)) not in seen:  # `resolve` raises at a loop of links.
                seen.add(real)
                yield file
            if len(seen) > _MOST_FILES:
                raise InputError(f"{name} holds more than {_MOST_FILES} files")


def _files(name: str) -> Iterator[str]:
    if name == STANDARD_INPUT or not Path(name).is_dir():
        yield name
        return
    for folder, folders, files in os.walk(name):
        folders[:] = sorted(each for each in folders if not each.startswith("."))
        kept = Path(folder, run_file.FILE_NAME)
        if kept.is_file():
            with opened(str(kept)) as source:
                if source.is_artifact:
                    files, folders[:] = [run_file.FILE_NAME], []
                else:
                    files.remove(run_file.FILE_NAME)
        paths = (Path(folder, file) for file in sorted(files) if _is_wanted(file))
        yield from (str(path) for path in paths if path.is_file())


def _is_wanted(path: str) -> bool:
    hidden = any(part.startswith(".") and part != ".." for part in PurePath(path).parts)
    return not hidden and not path.endswith(_WEIGHTS + _PROGRAMS)


@contextmanager
def opened(name: str) -> Iterator[Source]:
    with ExitStack() as stack:
        with _reading(display(name), ""):
            if name == STANDARD_INPUT:
                stream = sys.stdin.buffer
            else:
                stream = stack.enter_context(Path(name).open("rb"))
        yield _decompressed(display(name), stream, "")


@contextmanager
def _reading(name: str, packing: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except (OSError, *_DAMAGE) as error:
        if isinstance(error, OSError) and error.strerror and not packing:
            raise InputError(f"cannot read {name}: {error.strerror}") from None
        if isinstance(error, RuntimeError):
            raise InputError(f"cannot unpack {name}: {error}") from None
        raise InputError(f"{name} is a damaged or truncated {packing} file: {error}") from None


def _decompressed(name: str, stream: Any, packing: str) -> Source:
    for _ in range(_DEEPEST + 1):
        with _reading(name, packing):
            stream = io.BufferedReader(
                stream, _HEAD
            )  # Its `peek` is a whole buffer, even of a pipe.
            head = stream.peek(_HEAD)
        kind = next((kind for kind, (magic, _) in _COMPRESSIONS.items() if magic.match(head)), "")
        if not kind:
            return Source(name, head, stream, packing)
        stream, packing = _COMPRESSIONS[kind][1](stream), kind
    raise InputError(f"{name} is compressed more than {_DEEPEST} times over")


def unreadable_packing(source: Source) -> str | None:
    return next(
        (kind for magic, kind in _UNREADABLE.items() if source.head.startswith(magic)), None
    )


class _Unpacking:
    """One file's contents, held to the limits however deep they lie."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._files = self._bytes = 0

    def contents(self, source: Source, depth: int) -> Iterator[Source]:
        if not source.is_tar and not source.is_zip:
            yield source
            return
        if depth == _DEEPEST:
            raise InputError(f"{self._name} has archives nested more than {_DEEPEST} deep")
        packing = "tar" if source.is_tar else "zip"
        with _reading(source.name, packing):
            for name, stream in self._of_tar(source) if source.is_tar else self._of_zip(source):
                member = _decompressed(f"{source.name}/{PurePath(name)}", stream, packing)
                yield from self.contents(member, depth + 1)

    def _of_tar(self, source: Source) -> Iterator[tuple[str, IO[bytes]]]:
        with tarfile.open(fileobj=source.stream, mode="r|") as archive:
            for member in archive:
                self._count(member.size)
                wanted = member.isfile() and _is_wanted(member.name)
                if wanted and (stream := archive.extractfile(member)):
                    yield member.name, stream

    def _of_zip(self, source: Source) -> Iterator[tuple[str, IO[bytes]]]:
        # Its list of files is at its end, so one that comes as a stream has to be held in memory.
        on_disk = not source.packing and source.stream.seekable()
        with zipfile.ZipFile(
            source.stream if on_disk else io.BytesIO(source.document())
        ) as archive:
            members = sorted(archive.infolist(), key=lambda member: member.filename)
            if any(member.filename.endswith("/data.pkl") for member in members):
                return  # torch.save writes these.
            for member in members:
                self._count(member.file_size)
            for member in members:
                if not member.is_dir() and _is_wanted(member.filename):
                    with archive.open(member) as stream:
                        yield member.filename, stream

    def _count(self, size: int) -> None:
        self._files += 1
        self._bytes += size
        if self._files > _MOST_FILES:
            raise InputError(f"{self._name} holds more than {_MOST_FILES} files")
        if self._bytes > _MOST_LOG_BYTES:
            raise InputError(
                f"{self._name} unpacks to over the limit of {_MOST_LOG_BYTES >> 20} MB"
            )

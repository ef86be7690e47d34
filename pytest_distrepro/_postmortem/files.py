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
from collections.abc import Callable, Iterable, Iterator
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


def _open_zstd(stream: IO[bytes]) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd.open(stream)


# For each kind: how its files begin, and the function that opens one.
_COMPRESSIONS: dict[str, tuple[re.Pattern[bytes], Any]] = {
    "gzip": (re.compile(rb"\x1f\x8b"), gzip.open),
    "bzip2": (re.compile(rb"BZh[1-9](?:1AY&SY|\x17rE8P)"), bz2.open),
    "xz": (re.compile(rb"\xfd7zXZ\0"), lzma.open),
    "zstd": (re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"), _open_zstd),
}
_UNREADABLE = {b"7z\xbc\xaf": "7z", b"Rar!\x1a": "rar", b"\x04\x22\x4d\x18": "lz4"}
_JSON = rb"(?:\xef\xbb\xbf)?\s*\{\s*"
_ARTIFACT = re.compile(_JSON + rb'"format"\s*:\s*"pytest-distrepro run')
_ARTIFACT_START = b'{"format":"%s"' % run_file.FORMAT.encode()  # Even that may be cut short.
_WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".distcp", ".safetensors", ".npy", ".npz", ".pth.tar")
# These may quote a message without being a log.
_PROGRAMS = (".py", ".pyc", ".ipynb", ".sh", ".sbatch", ".cpp", ".h", ".so", ".whl", ".patch")
_DUMP_KEYS = rb"comm_lib_version|nccl_version|nccl_comm_state|pg_config|pg_status|entries"
_JSON_DUMP = re.compile(_JSON + rb'(?:"version"\s*:\s*"[\d.]+"\s*,\s*)?"(?:%s)"' % _DUMP_KEYS)
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


class UnreadableError(InputError):
    """A file is damaged, or may not be read. Other files may still be enough for a verdict."""

    def __init__(self, name: str, message: str) -> None:
        super().__init__(message)
        self.name = name


OnError = Callable[[UnreadableError], None]


@dataclass
class InputFile:
    """An open file, which may lie in an archive and is already being decompressed."""

    name: str
    head: bytes
    stream: IO[bytes]  # It is still at its start.
    packing: str = ""  # What it is read out of, for the message if that is damaged.

    @property
    def is_artifact(self) -> bool:
        has_its_name = PurePath(self.name).name == run_file.FILE_NAME
        is_cut_short = has_its_name and _ARTIFACT_START.startswith(self.head)
        return is_cut_short or bool(_ARTIFACT.match(self.head))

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
        """This tells a damaged dump from the other pickles that lie in a job's folder."""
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


def sources(names: Iterable[str], on_error: OnError) -> Iterator[InputFile]:
    """Yield each file in these files, folders and archives. It is open until the next is asked for.

    A file that cannot be opened is passed to `on_error`, unless the user has mistyped its name.
    """
    for name in _walk(names, on_error):
        try:
            with opened(name) as source:
                yield from _Unpacking(source.name, on_error).contents(source, 0)
        except UnreadableError as error:
            if name != STANDARD_INPUT and not os.path.lexists(name):
                raise
            on_error(error)


def _walk(names: Iterable[str], on_error: OnError) -> Iterator[str]:
    """Yield each file once, however many names lead to it."""
    seen: set[str] = set()
    for name in names:
        is_folder = name != STANDARD_INPUT and Path(name).is_dir()
        files = _files_below(name, on_error) if is_folder else [name]
        for file in files:
            if (real := os.path.realpath(file)) not in seen:
                seen.add(real)
                yield file
            if len(seen) > _MOST_FILES:
                raise InputError(f"{name} holds more than {_MOST_FILES} files")


def _files_below(root: str, on_error: OnError) -> Iterator[str]:
    """Yield the files in a folder.

    In an artifact's folder only the artifact counts, because the rest is its ranks' output.
    """

    def report(error: OSError) -> None:
        on_error(UnreadableError(error.filename, f"cannot read {error.filename}: {error.strerror}"))

    for folder, folders, files in os.walk(root, onerror=report):
        folders[:] = sorted(each for each in folders if not each.startswith("."))
        kept = Path(folder, run_file.FILE_NAME)
        if kept.is_file():
            with opened(str(kept)) as source:
                if source.is_artifact:
                    files = [run_file.FILE_NAME]
                    folders.clear()
                else:
                    files.remove(run_file.FILE_NAME)
        for file in sorted(filter(_is_wanted, files)):
            path = Path(folder, file)
            # A broken link is reported when it is opened. A pipe or a device is passed over.
            if path.is_file() or not path.exists():
                yield str(path)


def _is_wanted(path: str) -> bool:
    hidden = any(part.startswith(".") and part != ".." for part in PurePath(path).parts)
    return not hidden and not path.endswith(_WEIGHTS + _PROGRAMS)


@contextmanager
def opened(name: str) -> Iterator[InputFile]:
    with ExitStack() as stack:
        with _reading(display(name), ""):
            if name == STANDARD_INPUT:
                stream = sys.stdin.buffer
            else:
                stream = stack.enter_context(Path(name).open("rb"))
        yield _decompressed(display(name), stream, "")


@contextmanager
def _reading(name: str, packing: str) -> Iterator[None]:
    """Turn what the file system and the decompressors raise into an `UnreadableError`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        if isinstance(error, OSError) and error.strerror and not packing:
            message = f"cannot read {name}: {error.strerror}"
        elif isinstance(error, RuntimeError | ImportError):  # It needs a password, or a library.
            message = f"cannot unpack {name}: {error}"
        elif packing:
            message = f"{name} is a damaged or truncated {packing} file: {error}"
        else:
            raise
        raise UnreadableError(name, message) from None


def _decompressed(name: str, stream: Any, packing: str) -> InputFile:
    """Return the file with every layer of compression taken off, going by its bytes alone."""
    for _ in range(_DEEPEST + 1):
        with _reading(name, packing):
            # Its `peek` gives a whole buffer, even of a pipe.
            stream = io.BufferedReader(stream, _HEAD)
            head = stream.peek(_HEAD)
        for magic, kind in _UNREADABLE.items():
            if head.startswith(magic):
                raise UnreadableError(name, f"{name} is packed with {kind}: unpack it first")
        kind = _compression_of(head)
        if not kind:
            return InputFile(name, head, stream, packing)
        with _reading(name, kind):
            _, open_compressed = _COMPRESSIONS[kind]
            stream = open_compressed(stream)
        packing = kind
    raise InputError(f"{name} is compressed more than {_DEEPEST} times over")


def _compression_of(head: bytes) -> str:
    for kind, (magic, _) in _COMPRESSIONS.items():
        if magic.match(head):
            return kind
    return ""


class _Unpacking:
    """Reads one file's contents, and holds them to the limits however deep they lie.

    The counts of files and bytes are shared by all archives within that file, so nesting them does
    not get round a limit.
    """

    def __init__(self, name: str, on_error: OnError) -> None:
        self._name = name
        self._on_error = on_error
        self._files = self._bytes = 0

    def contents(self, source: InputFile, depth: int) -> Iterator[InputFile]:
        if not source.is_tar and not source.is_zip:
            yield source
            return
        if depth == _DEEPEST:
            raise InputError(f"{self._name} has archives nested more than {_DEEPEST} deep")
        if source.is_tar:
            packing = "tar"
            members = self._of_tar(source)
        else:
            packing = "zip"
            members = self._of_zip(source)
        with _reading(source.name, packing):
            for name, stream in members:
                try:
                    member = _decompressed(f"{source.name}/{PurePath(name)}", stream, packing)
                    yield from self.contents(member, depth + 1)
                except UnreadableError as error:
                    self._on_error(error)

    def _of_tar(self, source: InputFile) -> Iterator[tuple[str, IO[bytes]]]:
        with tarfile.open(fileobj=source.stream, mode="r|") as archive:
            for member in archive:
                self._count(member.size)
                wanted = member.isfile() and _is_wanted(member.name)
                if wanted and (stream := archive.extractfile(member)):
                    yield member.name, stream

    def _of_zip(self, source: InputFile) -> Iterator[tuple[str, IO[bytes]]]:
        # Its list of files is at its end, so one that comes as a stream has to be held in memory.
        on_disk = not source.packing and source.stream.seekable()
        whole = source.stream if on_disk else io.BytesIO(source.document())
        with zipfile.ZipFile(whole) as archive:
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

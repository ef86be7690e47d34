"""Finds the input files, opens them and tells their kind from how they begin."""

from __future__ import annotations

import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, cast

from .._model import artifact
from .._model.errors import InputError

STANDARD_INPUT = "-"
_HEAD = 4096
_CHUNK = 1 << 19
_MOST_DOCUMENT_BYTES = 1 << 29  # A dump of 2,000 entries with deep stacks has about 2 MB.
_MOST_LOG_BYTES = 1 << 36
_MOST_FILES = 1 << 19
_JSON = rb"(?:\xef\xbb\xbf)?\s*\{\s*"
_ARTIFACT = re.compile(_JSON + rb'"format"\s*:\s*"pytest-distrepro run')
_ARTIFACT_START = b'{"format":"%s"' % artifact.FORMAT.encode()  # Even that may be cut short.
_WEIGHTS = (".pt", ".pth", ".bin", ".ckpt", ".distcp", ".safetensors", ".npy")
_DUMP_KEYS = rb"comm_lib_version|nccl_version|nccl_comm_state|pg_config|pg_status|entries"
_JSON_DUMP = re.compile(_JSON + rb'(?:"version"\s*:\s*"[\d.]+"\s*,\s*)?"(?:%s)"' % _DUMP_KEYS)
_PICKLE = re.compile(rb"\x80[\x02-\x05]")


@dataclass
class Source:
    name: str
    head: bytes
    rest: IO[bytes]

    @property
    def is_artifact(self) -> bool:
        return bool(_ARTIFACT.match(self.head))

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
        chunk, total = self.head + self.rest.read(_CHUNK), 0
        while chunk:
            if (total := total + len(chunk)) > limit:
                raise InputError(f"{self.name} is over the limit of {limit >> 20} MB")
            yield chunk
            chunk = self.rest.read(_CHUNK)

    def document(self) -> bytes:
        whole = io.BytesIO()
        whole.writelines(self.chunks(_MOST_DOCUMENT_BYTES))
        return whole.getvalue().removeprefix(b"\xef\xbb\xbf")


def display(name: str) -> str:
    return "standard input" if name == STANDARD_INPUT else name


def walk(names: Iterable[str]) -> Iterator[str]:
    """Each file once. Of an artifact's folder only the artifact: the rest is the ranks' output."""
    seen: set[Path] = set()
    for name in names:
        for file in _files(name):
            if (real := Path(file).resolve()) not in seen:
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
        kept = Path(folder, artifact.FILE_NAME)
        if kept.is_file():
            with opened(str(kept)) as source:
                if source.is_artifact or _ARTIFACT_START.startswith(source.head):
                    files, folders[:] = [artifact.FILE_NAME], []
                else:
                    files.remove(artifact.FILE_NAME)
        paths = (Path(folder, file) for file in sorted(files) if not file.startswith("."))
        yield from (str(path) for path in paths if path.is_file() and path.suffix not in _WEIGHTS)


@contextmanager
def opened(name: str) -> Iterator[Source]:
    try:
        with ExitStack() as stack:
            if name == STANDARD_INPUT:
                stream = cast("io.BufferedReader", sys.stdin.buffer)
            else:
                stream = stack.enter_context(Path(name).open("rb"))
            data: IO[bytes] = stream
            if stream.peek(2).startswith(b"\x1f\x8b"):
                data = cast("IO[bytes]", stack.enter_context(gzip.GzipFile(fileobj=stream)))
            yield Source(display(name), data.read(_HEAD), data)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{display(name)} is a damaged or truncated gzip file: {error}") from None
    except OSError as error:
        raise InputError(f"cannot read {display(name)}: {error.strerror}") from None

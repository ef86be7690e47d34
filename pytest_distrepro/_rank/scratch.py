"""Gives the ranks of one world a view of the files in which all their writes are thrown away.

The ranks share a mount namespace. In it, each folder is covered by an overlay whose upper layer is
in memory. They see the real files and each other's changes, and the changes go when the last rank
does. A user who is not root gets the right to mount from a user namespace.

This file needs only the standard library, because `obstacle` runs it as a script.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import re
import stat
import subprocess
import sys
import tempfile
from functools import cache
from itertools import count
from pathlib import Path

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000  # CLONE_NEWNS and CLONE_NEWUSER.
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000  # Flags of mount(2).
_LEFT_ALONE = ("proc", "sys", "dev", "run")  # These hold devices and sockets, and no outputs.
_FORBIDDEN = (errno.EPERM, errno.EACCES, errno.ENOSPC, errno.ENOSYS)
_ROOT = Path("/")


@cache
def obstacle() -> str | None:
    """Return why some writes of a rank would last on this system, or None if none would."""
    with tempfile.TemporaryDirectory(prefix="distrepro-") as folder:
        command = [sys.executable, "-P", __file__, folder]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    output = (done.stdout + done.stderr).strip()
    return output.rpartition("\n")[2] or None


def enter(folder: Path, kept: Path | None = None) -> None:
    """Move this process, which must have one thread, into its world's view of the files.

    `folder` belongs to the world. It stays real, and so does `kept`. The first rank to come makes
    the view, and the others join it. If the system forbids namespaces, nothing is done: `obstacle`
    says so.
    """
    with (folder / "scratch.owner").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        if owner := file.read():
            _join(int(owner))
        elif _leave_namespaces():
            _Overlays(folder).cover_all(kept)
            file.write(str(os.getpid()))


def _call(function: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments):
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")


def _mount(source: object, target: Path, kind: str = "", flags: int = 0, options: str = "") -> None:
    names = os.fsencode(str(source)), os.fsencode(target), kind.encode()
    _call("mount", *names, ctypes.c_ulong(flags), options.encode())


def _leave_namespaces() -> bool:
    """Get a mount namespace of our own, and return whether the system allowed that."""
    user, group = os.geteuid(), os.getegid()
    for namespaces in (_NEW_MOUNTS, _NEW_MOUNTS | _NEW_USERS):
        try:
            _call("unshare", namespaces)
            if namespaces & _NEW_USERS:
                Path("/proc/self/setgroups").write_text("deny")
                Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
                Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
            _mount("none", _ROOT, flags=_RECURSIVE | _SLAVE)  # Our mounts must not spread.
        except OSError as error:
            if error.errno not in _FORBIDDEN:
                raise
        else:
            return True
    return False


def _join(owner: int) -> None:
    for kind in ("user", "mnt"):
        theirs = Path(f"/proc/{owner}/ns/{kind}")
        if not theirs.samefile(f"/proc/self/ns/{kind}"):
            with theirs.open("rb") as namespace:
                _call("setns", namespace.fileno(), 0)


def _mount_points() -> list[Path]:
    points = []
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        escaped = line.split()[4]
        name = re.sub(rb"\\([0-7]{3})", lambda digits: bytes([int(digits[1], 8)]), escaped)
        points.append(Path(os.fsdecode(name)))
    return points


def _subfolders(folder: Path) -> list[Path]:
    with os.scandir(folder) as entries:
        return [Path(entry) for entry in entries if entry.is_dir(follow_symlinks=False)]


class _Overlays:
    """Covers the folders of a new mount namespace.

    An overlay hides the mounts below it. So everything is opened first, and is later reached
    through its descriptor, as /proc/self/fd/N.
    """

    def __init__(self, folder: Path) -> None:
        self.uncovered: list[Path] = []  # The places where a write would last.
        self._folder = folder.resolve()
        self._points = _mount_points()
        self._descriptors: list[int] = []
        self._numbers = count()
        (folder / "scratch").mkdir()
        _mount("tmpfs", folder / "scratch", "tmpfs")
        self._memory = self._opened(folder / "scratch")

    def _opened(self, path: Path) -> Path:
        self._descriptors.append(os.open(path, os.O_PATH))
        return Path(f"/proc/self/fd/{self._descriptors[-1]}")

    def cover_all(self, kept: Path | None = None) -> None:
        # In a user namespace, an overlay cannot copy a folder of another user's, and so cannot
        # write below one. The likeliest places for outputs therefore get overlays of their own.
        usual = []
        if os.geteuid() != 0:
            usual = [Path.cwd(), Path.home(), Path(tempfile.gettempdir())]
        originals = {}
        for path in sorted({*_subfolders(_ROOT), *self._points, *map(Path.resolve, usual)}):
            if path != _ROOT and path.parts[1] not in _LEFT_ALONE and os.access(path, os.R_OK):
                originals[path] = self._opened(path)
        if Path.cwd() == _ROOT:
            self.uncovered.append(_ROOT)
        real = {self._folder: self._opened(self._folder)}
        if kept:
            real[kept] = self._opened(kept)
        for path, original in originals.items():
            self._cover(path, original)
        for path, original in real.items():
            _mount(original, path, flags=_BIND | _RECURSIVE)
        for descriptor in self._descriptors:
            os.close(descriptor)

    def _cover(self, path: Path, original: Path) -> None:
        """Put an overlay on a path. If that is refused, show the original there instead."""
        needs_cover = original.is_dir() and not os.statvfs(original).f_flag & os.ST_RDONLY
        if needs_cover and self._overlay(path, original):
            return
        _mount(original, path, flags=_BIND | _RECURSIVE)
        if not needs_cover:
            return
        if os.access(path, os.W_OK):
            self.uncovered.append(path)
        # A user namespace refuses to hide mounts, but can cover the folders beside them.
        if any(path in point.parents for point in self._points):
            for subfolder in _subfolders(path):
                if os.access(subfolder, os.R_OK):
                    self._cover(subfolder, self._opened(subfolder))

    def _overlay(self, path: Path, original: Path) -> bool:
        """Mount an overlay of `original` on `path`, and return whether the system allowed that."""
        upper = self._memory / str(next(self._numbers))
        work = self._memory / str(next(self._numbers))
        upper.mkdir()
        work.mkdir()
        upper.chmod(stat.S_IMODE(original.stat().st_mode))
        layers = f"lowerdir={original},upperdir={upper},workdir={work}"
        # The first lets a folder be renamed, and needs root. The second lets one be made anew.
        for option in (",redirect_dir=on", ",userxattr", ""):
            try:
                _mount("overlay", path, "overlay", options=layers + option)
            except OSError:
                continue
            return True
        return False


def _print_obstacle(folder: Path) -> None:
    if not _leave_namespaces():
        print("this system does not allow mount namespaces")
        return
    overlays = _Overlays(folder)
    overlays.cover_all()
    if overlays.uncovered:
        print(f"this system cannot put an overlay on {', '.join(map(str, overlays.uncovered))}")


if __name__ == "__main__":
    _print_obstacle(Path(sys.argv[1]))

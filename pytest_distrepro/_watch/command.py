"""Runs the user's command as if nothing stood in front of it.

The command shares our process group, terminal and files. So a signal from the terminal, from
`kill -- -PGID` or from Slurm has reached it already. To pass that on would deliver it twice, and a
second Ctrl-C cuts a launcher's clean-up short. But a signal that was sent to us alone must be
passed on. A *probe*, which is an idle process in the same group, tells the two apart: a signal that
the probe did not get was sent to us alone.
"""

from __future__ import annotations

import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from types import FrameType

import psutil

from .._model.errors import InputError
from .._record import stack_dumps

_ENDING = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_PASSED_ON = (*_ENDING, signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM)
# It writes the number of each signal to its stdout, and exits when its stdin is closed.
_PROBE = f"""
import os, signal
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
for number in {tuple(map(int, _PASSED_ON))}:
    signal.signal(number, lambda *_: None)
os.read(0, 1)
"""
_PROBE_PATIENCE = 0.2  # Seconds for the probe to get its turn on a busy machine.
_CLEAN_UP = 5.0  # Seconds between SIGTERM and SIGKILL.


class JobCommand:
    """The running command. Making one starts it, and takes over this process's signals."""

    def __init__(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        stdout: int | None,
        on_ending_signal: Callable[[], None],
    ) -> None:
        self._on_ending_signal = on_ending_signal
        self._probe = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _PROBE],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._probed = b""  # The signals that the probe has reported, and we have yet to match.
        self._received: list[int] = []  # Those that we have yet to pass on or drop.
        for number in _PASSED_ON:
            if signal.getsignal(number) != signal.SIG_IGN:  # The command inherits that: see nohup.
                signal.signal(number, self._receive)
        try:
            # MPI's launchers pass a socket that the ranks must inherit.
            self._process = subprocess.Popen(
                arguments, env=variables, stdout=stdout, close_fds=False
            )
        except OSError as error:
            self.close()
            raise InputError(f"cannot run {arguments[0]}: {error.strerror}") from None

    def _receive(self, number: int, _: FrameType | None) -> None:
        self._received.append(number)
        if number in _ENDING:
            self._on_ending_signal()

    @property
    def is_asked_to_end(self) -> bool:
        """Return whether a signal to end has come since the command was last waited for."""
        return any(number in _ENDING for number in self._received)

    def wait(self, seconds: float) -> int | None:
        """Wait for the command, and pass on the signals that have come meanwhile.

        Return its exit status as a shell would give it, or None if it still runs.
        """
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        while self._received:
            number = self._received.pop(0)
            if not self._has_reached_the_command(number):
                self._process.send_signal(number)
        code = self._process.returncode
        if code is not None and code < 0:
            return 128 - code
        return code

    def _has_reached_the_command(self, number: int) -> bool:
        assert self._probe.stdout
        pipe = self._probe.stdout.fileno()
        if number not in self._probed and select.select([pipe], [], [], _PROBE_PATIENCE)[0]:
            self._probed += os.read(pipe, 256)
        reached_the_group = number in self._probed
        self._probed = self._probed.replace(bytes([number]), b"", 1)
        with suppress(ProcessLookupError):
            return reached_the_group and os.getpgid(self._process.pid) == os.getpgrp()
        return True

    def _process_tree(self) -> list[psutil.Process]:
        """Return the command's process and all below it, or nothing once it has exited."""
        with suppress(psutil.Error):
            if self._process.returncode is None:
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def dump_stacks(self, pid: int) -> None:
        """Make a rank dump its stacks, if the id is of a process below the command.

        A rank inside a container reports an id that is another process's out here.
        """
        if any(process.pid == pid for process in self._process_tree()):
            stack_dumps.request(pid)

    def end(self) -> None:
        """End the command and each process below it, since ranks may have their own groups."""
        processes = self._process_tree()
        _signal(processes, signal.SIGTERM)
        deadline = time.monotonic() + _CLEAN_UP
        while any(map(_is_alive, processes)) and time.monotonic() < deadline:
            time.sleep(0.02)
        _signal([*processes, *self._process_tree()], signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self._probe.kill()
        self._probe.communicate()


def _signal(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

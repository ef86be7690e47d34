"""Runs the user's command as if nothing stood in front of it.

It shares our process group, terminal and files. So a signal from the terminal, from `kill -- -PGID`
or from Slurm has reached it already, and to pass that on would deliver it twice: a second Ctrl-C
cuts a launcher's clean-up short. A *witness*, an idle process in the same group, tells the two
apart. A signal that the witness did not get was sent to us alone, and is passed on.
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
_WITNESS = f"""
import os, signal
os.set_blocking(1, False)
signal.set_wakeup_fd(1)
for number in {tuple(map(int, _PASSED_ON))}:
    signal.signal(number, lambda *_: None)
os.read(0, 1)
"""
_TESTIMONY = 0.2  # Seconds for the witness to get its turn on a busy machine.
_CLEAN_UP = 5.0  # Seconds between SIGTERM and SIGKILL.


class Command:
    def __init__(
        self,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        stdout: int | None,
        on_ending_signal: Callable[[], None],
    ) -> None:
        self._on_ending_signal = on_ending_signal
        self._witness = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
        self._witnessed = b""
        self._received: list[int] = []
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
        """Whether a signal has come that there is no command left to pass on to."""
        return any(number in _ENDING for number in self._received)

    def wait(self, seconds: float) -> int | None:
        """The exit status as a shell has it, once the command has exited."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        while self._received:
            number = self._received.pop(0)
            if not self._has_reached_the_command(number):
                self._process.send_signal(number)
        code = self._process.returncode
        return code if code is None or code >= 0 else 128 - code

    def _has_reached_the_command(self, number: int) -> bool:
        assert self._witness.stdout
        pipe = self._witness.stdout.fileno()
        if number not in self._witnessed and select.select([pipe], [], [], _TESTIMONY)[0]:
            self._witnessed += os.read(pipe, 256)
        was_witnessed = number in self._witnessed
        self._witnessed = self._witnessed.replace(bytes([number]), b"", 1)
        with suppress(ProcessLookupError):
            return was_witnessed and os.getpgid(self._process.pid) == os.getpgrp()
        return True

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            if self._process.returncode is None:
                root = psutil.Process(self._process.pid)
                return [root, *root.children(recursive=True)]
        return []

    def dump_stacks(self, pid: int) -> None:
        """Only below the command: inside a container, a process has another id."""
        if any(process.pid == pid for process in self._family()):
            stack_dumps.request(pid)

    def end(self) -> None:
        """The command and all below it. Ranks may be in sessions of their own."""
        family = self._family()
        _signal(family, signal.SIGTERM)
        give_up = time.monotonic() + _CLEAN_UP
        while any(map(_is_alive, family)) and time.monotonic() < give_up:
            time.sleep(0.02)
        _signal([*family, *self._family()], signal.SIGKILL)
        self._process.wait()

    def close(self) -> None:
        self._witness.kill()
        self._witness.communicate()


def _signal(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False

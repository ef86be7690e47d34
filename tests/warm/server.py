"""Imports torch once, and forks a process for each command line that `client.py` sends.

    test -> client ~ ~ socket ~ ~ server -> waiter -> the process

Its one argument is the socket's path. It ends when its standard input does.
"""

import atexit
import fcntl
import gc
import io
import json
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

SLOW_IMPORTS = ("torch", "torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor")
MOST_DESCRIPTORS = 64


def serve(path):
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        print("listening", flush=True)
        gc.disable()
        for name in SLOW_IMPORTS:
            import_module(name)
        gc.freeze()
        gc.enable()
        signal.signal(signal.SIGCHLD, reap)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as client:
                if not os.fork():
                    listener.close()
                    exit_after(start_and_wait, client)


def reap(*_):
    """Ignoring the signal would do too, but `time` would then leave these processes out."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def start_and_wait(client):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _, descriptors, _, _ = socket.recv_fds(client, 1, MOST_DESCRIPTORS)
    with client.makefile() as lines:
        request = json.loads(lines.readline())
    if not (pid := os.fork()):
        client.close()
        os.setsid()
        take_over(descriptors, request)
        exit_after(interpret, request["arguments"])
    for descriptor in descriptors:
        os.close(descriptor)
    threading.Thread(target=kill_with, args=(client, pid), daemon=True).start()
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):  # The client may have been killed.
        client.sendall(str(status).encode())


def kill_with(client, pid):
    with suppress(OSError):
        client.recv(1)
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def take_over(descriptors, request):
    """Have the client's open files under its numbers, and its folder and variables."""
    numbers = request["descriptors"]
    spares = [fcntl.fcntl(each, fcntl.F_DUPFD, max(numbers) + 1) for each in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for spare, number in zip(spares, numbers, strict=True):
        os.dup2(spare, number)
        os.close(spare)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    sys.stdout = sys.__stdout__ = unbuffered(1)
    sys.stderr = sys.__stderr__ = unbuffered(2)
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["variables"])
    tempfile.tempdir = None
    sys.executable = request["executable"]  # So that its own Python children start warm too.


def unbuffered(descriptor):
    file = io.FileIO(descriptor, "w", closefd=False)
    return io.TextIOWrapper(file, "utf-8", "backslashreplace", write_through=True)


def interpret(arguments):
    """The part of Python's command line that pytest, xdist, torchrun and the plugin use."""
    sys.orig_argv = [sys.executable, *arguments]
    flags = []
    while arguments[0] in ("-B", "-P", "-u"):
        flags.append(arguments.pop(0))
    sys.dont_write_bytecode = "-B" in flags
    first, *rest = arguments
    if "-P" not in flags:
        sys.path.insert(0, str(Path.cwd() if first in ("-c", "-m") else Path(first).parent))
    if first == "-m":
        sys.argv = rest
        runpy.run_module(rest[0], run_name="__main__", alter_sys=True)
    elif first == "-c":
        sys.argv = ["-c", *rest[1:]]
        exec(rest[0], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(first, run_name="__main__")


def exit_after(function, *arguments):
    """As Python exits, but without the half second that it takes to free torch."""
    status = 0
    try:
        function(*arguments)
    except SystemExit as leaving:
        status = leaving.code or 0
    except BaseException:
        sys.excepthook(*sys.exc_info())
        status = 1
    if not isinstance(status, int):
        print(status, file=sys.stderr)
        status = 1
    if function is interpret:
        atexit._run_exitfuncs()
    os._exit(status)


if __name__ == "__main__":
    serve(sys.argv[1])

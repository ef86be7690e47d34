"""Stands in for `python`: hands its command line to `server.py`, and exits as that process did.

A copy of this file lies beside the servers' sockets.
"""

import json
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path


def inherited_descriptors():
    for name in list(Path("/dev/fd").iterdir()):
        with suppress(OSError):  # The listing's own descriptor is in it, and is closed by now.
            if os.get_inheritable(int(name.name)):
                yield int(name.name)


descriptors = list(inherited_descriptors())
request = {
    "executable": __file__,
    "arguments": sys.argv[1:],
    "variables": dict(os.environ),
    "folder": str(Path.cwd()),
    "descriptors": descriptors,
}
seed = "2" if os.environ.get("PYTHONHASHSEED") == "2" else "1"
with socket.socket(socket.AF_UNIX) as server:
    server.connect(str(Path(__file__).with_name(f"socket-{seed}")))
    socket.send_fds(server, [b"."], descriptors)
    server.sendall(f"{json.dumps(request)}\n".encode())
    for descriptor in descriptors:
        os.close(descriptor)  # Or nobody would see the process close them.
    os._exit(int(server.recv(16)) % 256)

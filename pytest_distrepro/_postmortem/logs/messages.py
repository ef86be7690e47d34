"""Every kind of message that tells of a failure, beside the source that prints it.

The first pattern that fits counts. A space in a pattern stands for any white space. These groups
have a meaning, and any other becomes one of the event's values:

    rank     who failed or spoke, if the message is sure to count over the whole job
    local    the same, counted on one node         tasks  the same, as a list of Slurm's tasks
    place    the same, counted within a group      named  ranks of that group that it points at
    code     an exit status, negative for a signal        signal  a signal's name or description
    pid, host
"""

from __future__ import annotations

import re
from typing import NamedTuple

from ..._model.events import LogEventKind


class KnownMessage(NamedTuple):
    kind: LogEventKind | None  # It is None where a launcher only passes on what a rank has said.
    keyword: str  # It is part of every such message, and rare in other output.
    pattern: re.Pattern[str]


def _message(kind: LogEventKind | None, keyword: str, pattern: str = "") -> KnownMessage:
    spaced = (pattern or re.escape(keyword).replace("\\ ", " ")).replace(" ", r"\s+")
    return KnownMessage(kind, keyword, re.compile(spaced))


_CODE = r"(?P<code>-?\d{1,3})"
_ADDRESS = r"(?P<address>[\w.:%-]{1,80})"
_NCCL2 = r"\[TC\]\[rank=(?P<place>\d{1,9})\]\[name=[^\]]{0,200}\] "
_LOST = r"Connection (?:closed|reset)|Broken pipe|[Ff]ailed to recv"

# Lines that stand by themselves.
LINES = (
    # torch/distributed/elastic: multiprocessing/api.py and agent/server/api.py
    _message(
        LogEventKind.EXITED,
        "exitcode",
        rf"failed \(exitcode: {_CODE}\) local_rank: (?P<local>\d{{1,6}}) \(pid: (?P<pid>\d{{1,9}})",
    ),
    _message(
        LogEventKind.STOPPED, "death signal", r"Received (?P<signal>[\w.]{1,20}) death signal"
    ),
    # torch/multiprocessing/spawn.py
    _message(
        LogEventKind.EXITED,
        " terminated with ",
        rf"process (?P<local>\d{{1,6}}) terminated with"
        rf" (?:signal (?P<signal>SIG\w+)|exit code {_CODE})",
    ),
    # deepspeed/launcher/launch.py. It prints the last command that it started, whichever failed.
    _message(LogEventKind.EXITED, "return code", rf"exits with return code = {_CODE}"),
    _message(
        LogEventKind.STOPPED, "Main process received", r"Main process received (?P<signal>SIG\w+)"
    ),
    # lightning/fabric/strategies/launchers/subprocess_script.py
    _message(
        LogEventKind.EXITED,
        " terminated with ",
        rf"Child process with PID (?P<pid>\d{{1,9}}) terminated with code {_CODE}",
    ),
    # Slurm: srun/launch.c, slurmstepd/req.c and the cgroup plugin
    _message(LogEventKind.HOST_OUT_OF_MEMORY, "kill event", r"Detected \d+ oom[-_]kill event"),
    _message(
        LogEventKind.HOST_OUT_OF_MEMORY,
        "srun: ",
        r"srun: error: (?P<host>\S{1,80}): tasks? [\d,-]+: Out Of Memory",
    ),
    _message(
        LogEventKind.EXITED,
        "srun: ",
        r"srun: error: (?P<host>\S{1,80}): tasks? (?P<tasks>[\d,-]{1,200}):"
        rf" (?:Exited with exit code {_CODE}|(?P<signal>[A-Z][a-z]+(?: [a-z]+){{0,2}}))",
    ),
    _message(
        LogEventKind.STOPPED,
        "srun: ",
        r"srun: (?:error: (?P<reason>Node failure) on (?P<host>\S{1,80})"
        r"|(?P<cleanup>Terminating (?:job|Step)))",
    ),
    _message(
        LogEventKind.STOPPED,
        " CANCELLED AT ",
        r"(?P<cancelled>JOB|STEP) \S+ ON \S+ CANCELLED AT \S+"
        r"(?: DUE (?:TO|to) (?P<reason>\w+(?: [A-Z]+\b)*))?",
    ),
    # PBS and LSF
    _message(LogEventKind.STOPPED, "job killed: ", r"PBS: job killed: (?P<reason>walltime|\w+)"),
    _message(
        LogEventKind.STOPPED, "TERM_", r"^TERM_(?P<reason>RUNLIMIT|OWNER|ADMIN|PREEMPT): job killed"
    ),
    # Open MPI: help-orterun.txt
    _message(
        LogEventKind.EXITED,
        "exited on signal",
        r"process rank (?P<tasks>\d{1,9}) with PID \d+ on node (?P<host>\S{1,80}) exited on signal"
        r" (?P<signal>\d{1,2})",
    ),
    # Ray: raylet/node_manager.cc, and its memory monitor
    _message(
        LogEventKind.HOST_OUT_OF_MEMORY,
        " killed due to ",
        r"killed due to (?:the node running low on memory|memory pressure)",
    ),
    _message(
        LogEventKind.EXITED,
        "Worker exit",
        r"Worker IP address: (?P<host>\S{1,80}) Worker port: \d+ Worker PID: (?P<pid>\d{1,9})"
        r" Worker exit type: (?P<reason>\w+)",
    ),
    # Linux, in dmesg; and bash
    _message(
        LogEventKind.HOST_OUT_OF_MEMORY, "Killed", r"ut of memory: Killed process (?P<pid>\d{1,9})"
    ),
    *(
        _message(
            LogEventKind.EXITED,
            keyword,
            rf"(?:^|line \d+: (?P<pid>\d{{1,9}}) )(?P<signal>{keyword}){end}",
        )
        for keyword in ("Killed", "Segmentation fault", "Bus error", "Aborted")
        for end in [r"(?:\s*$|\s+\(core dumped\)|\s\s)"]
    ),
    _message(LogEventKind.STOPPED, "Terminated", r"^(?P<signal>Terminated)\s*$"),
    # CPython's faulthandler, and glibc's malloc
    _message(
        LogEventKind.FATAL, "Fatal Python error", r"Fatal Python error: (?P<signal>[\w -]{1,40})"
    ),
    _message(
        LogEventKind.FATAL,
        "corrupt",
        r"double free or corruption|corrupted (?:size|double|top size)",
    ),
    _message(
        LogEventKind.FATAL, "(): ", r"\b(?:free|malloc|realloc|munmap_chunk)\(\): (?:inv|dou|unal)"
    ),
    # ProcessGroupNCCL.cpp: the heartbeat monitor, since torch 2.3 and before
    _message(
        LogEventKind.WATCHDOG_STUCK, "got stuck", r"watchdog got stuck for (?P<seconds>\d{1,9})"
    ),
    _message(LogEventKind.WATCHDOG_STUCK, "Heartbeat monitor timed out"),
    _message(
        LogEventKind.DUMP_SIGNAL,
        "dump signal",
        r"dump signal due to a collective timeout from (?:rank (?P<named>\d{1,9})|(?P<own>this))",
    ),
    _message(LogEventKind.DUMP_SIGNAL, "Received a global ", r"Received a global (?:dump|timeout)"),
    # c10d/nccl2: WorkNCCL.cpp and ProcessGroupNCCLUtils.cpp. They never say which call it was.
    _message(
        LogEventKind.TIMED_OUT,
        "Operation timed out after",
        rf"{_NCCL2}Operation timed out after (?P<milliseconds>\d{{1,12}}) ms",
    ),
    _message(
        LogEventKind.LOST_PEER,
        "hit async error",
        rf"{_NCCL2}nccl hit async error on rank \d+: remote process exited",
    ),
    _message(
        LogEventKind.BACKEND_ERROR, "hit async error", rf"{_NCCL2}nccl hit async error on rank"
    ),
    # c10d/ProcessGroupWrapper.cpp
    _message(
        LogEventKind.CALLS_DIFFER, "Detected mismatch", r"Detected mismatch between collectives"
    ),
    # ProcessGroupGloo.cpp
    _message(
        LogEventKind.LOST_PEER,
        "monitoredBarrier",
        r"Rank (?P<place>\d{1,9}) successfully reached monitoredBarrier",
    ),
    _message(
        LogEventKind.BARRIER_MISSED,
        "monitoredBarrier",
        r"Ranks? (?P<named>\d[\d,\s]*?) failed to pass monitoredBarrier",
    ),
    # c10d/socket.cpp and TCPStore.cpp
    _message(
        LogEventKind.STORE_UNREACHABLE,
        "client socket has",
        rf"client socket has timed out after \S+ while trying to connect to \({_ADDRESS},"
        r" (?P<port>\d{1,5})",
    ),
    # gloo/transport/tcp
    _message(
        LogEventKind.SIZES_DIFFER, "op.preamble", r"op\.nbytes\. (?P<sent>\d+) vs (?P<expected>\d+)"
    ),
    _message(LogEventKind.TIMED_OUT, "gloo/transport", r"gloo/transport\S* Timed out waiting"),
    # NCCL: init.cc, transport/net_ib, and the plugin for libfabric
    _message(
        LogEventKind.SHARED_GPU,
        "Duplicate GPU",
        r"Duplicate GPU detected\s*: rank (?P<place>\d{1,9}) and rank (?P<named>\d{1,9})",
    ),
    _message(
        LogEventKind.NETWORK_ERROR,
        "Got completion",
        rf"NET/IB\s*: Got completion (?:from peer {_ADDRESS}(?:<\d+>)? with|with error)",
    ),
    _message(
        LogEventKind.NETWORK_ERROR, "completed with error", r"NET/OFI Request \S+ completed with"
    ),
)

# What an exception may say, in Python or C++. One that says none of this is the rank's own.
EXCEPTIONS = (
    _message(LogEventKind.TIMED_OUT, "NCCL operation timed out"),  # nccl2
    # Launchers
    _message(None, "ChildFailedError"),
    _message(None, "ProcessRaisedException"),
    _message(None, "WorkerGroupError"),
    _message(None, "TrainingFailedError"),
    _message(None, "Watchdog caught", r"Watchdog caught collective|Work WorkNCCL\(.*timed out"),
    _message(LogEventKind.STOPPED, "SignalException", r"got signal: (?P<signal>\d{1,2})"),
    _message(LogEventKind.STOPPED, "KeyboardInterrupt", r"^(?P<signal>KeyboardInterrupt)"),
    _message(
        LogEventKind.STOPPED, "DataLoader worker", r"is killed by signal: (?P<cleanup>Terminated)"
    ),
    _message(
        LogEventKind.EXITED, "Actor", r"(?:ActorDied|RayActor)Error(?:.*?\bpid: (?P<pid>\d{1,9}))?"
    ),
    _message(LogEventKind.EXITED, "WorkerCrashedError"),
    _message(  # accelerate/commands/launch.py, and torch.distributed.launch before torchrun
        LogEventKind.EXITED,
        "CalledProcessError",
        r"Command '\[[^,]*(?:python|torchrun|deepspeed|accelerate).*?\]' (?:died with"
        rf" <Signals\.(?P<signal>SIG\w+)|returned non-zero exit status {_CODE})",
    ),
    # Python, and the store's server
    _message(LogEventKind.SYNTAX_ERROR, "Error", r"^(?:Syntax|Indentation|Tab)Error"),
    _message(LogEventKind.MISSING_MODULE, "No module named", r"^(?:ModuleNotFound|Import)Error"),
    _message(
        LogEventKind.PORT_IN_USE,
        "lready in use",
        r"^(?:Dist\w+|Runtime)Error: (?:.*?(?:port: |\]:|\d:)(?P<port>\d{2,5})\b)?.*?lready in use",
    ),
    # c10d/reducer.cpp
    _message(
        LogEventKind.UNUSED_PARAMETERS,
        "finished reduction",
        r"Expected to have finished reduction"
        r"(?:.*?Parameters which did not receive grad for rank \d+:"
        r" (?P<names>[\w.]+(?:, [\w.]+)*))?"
        r"(?:.*?indices which did not receive grad for rank (?P<place>\d{1,9}):"
        r"(?P<indices>(?: \d+)*))?",
    ),
    # ProcessGroupNCCL.cpp. A pair's key is "low:high", and the lower of the two makes the id.
    _message(
        LogEventKind.NO_NCCL_ID,
        "ncclUniqueId",
        r"\[(?P<place>\d{1,9})\] is setting up NCCL communicator and retrieving ncclUniqueId from"
        r" \[0\](?:.{0,60}? by key '(?:(?P<named>\d{1,9}):(?P<receiver>\d{1,9}))?)?"
        rf"(?:.{{0,120}}?(?P<lost>{_LOST}))?(?:.*?keys: \S*?(?P<group>default_pg/0/))?",
    ),
    # TCPStore.cpp, distributed_c10d.py and elastic/rendezvous
    _message(
        LogEventKind.TOO_FEW_JOINED,
        "clients joined",
        r"(?P<joined>\d{1,9})/(?P<size>\d{1,9}) clients",
    ),
    _message(
        LogEventKind.TOO_FEW_JOINED,
        "store based barrier",
        r"store based barrier on rank:? (?P<rank>\d{1,9}),.*?world_size=(?P<size>\d{1,9}),"
        r" (?:worker_count|num_workers_joined)=(?P<joined>\d{1,9})",
    ),
    _message(LogEventKind.TOO_FEW_JOINED, "RendezvousTimeoutError"),
    _message(
        LogEventKind.STORE_UNREACHABLE,
        "client socket has",
        rf"client socket has failed to connect to any network address of \({_ADDRESS},"
        r" (?P<port>\d{1,5})",
    ),
    _message(LogEventKind.STORE_UNREACHABLE, "RendezvousConnectionError"),
    _message(LogEventKind.STORE_UNREACHABLE, "connect() timed out"),
    _message(
        LogEventKind.STORE_TIMEOUT, "wait timeout", r"wait timeout after \d+ms, keys: (?P<key>\S+)"
    ),
    _message(LogEventKind.STORE_TIMEOUT, "Socket Timeout"),
    # NCCL: misc/socket.cc. gloo: transport/tcp
    _message(
        LogEventKind.NETWORK_ERROR,
        "onnect",
        rf"(?:[Cc]onnect to|connect returned.*? to) {_ADDRESS}<\d+> failed|connectFullMesh failed"
        r"|socket\w*Connect.{0,80}(?:No route to host|unreachable|timed out)",
    ),
    *LINES,
    _message(
        LogEventKind.OUT_OF_SHARED_MEMORY,
        "",
        r"out of shared memory|unable to write to file </torch_|shared memory segment /dev/shm",
    ),
    _message(
        LogEventKind.OUT_OF_MEMORY, "memory", r"[Oo]ut of memory|can't allocate memory|^MemoryError"
    ),
    _message(LogEventKind.OUT_OF_MEMORY, "ALLOC_FAILED"),
    _message(
        LogEventKind.NO_SUCH_DEVICE,
        "",
        r"invalid device ordinal|No (?:CUDA|HIP) GPUs are available|no GPUs found"
        r"|device >= 0 && device < num_gpus|Invalid device id",
    ),
    _message(LogEventKind.DEVICE_ASSERTION, "device-side assert triggered"),
    _message(
        LogEventKind.DEVICE_ERROR,
        "rror",
        r"(?:CUDA|HIP|cuDNN|Triton)(?: driver)? [Ee]rror|Cuda failure|ncclUnhandledCudaError",
    ),
    _message(LogEventKind.TIMED_OUT, "timeout caused pair closure"),
    _message(LogEventKind.TIMED_OUT, "timed out in monitoredBarrier"),
    _message(
        LogEventKind.LOST_PEER,
        "",
        rf"(?:gloo|NCCL|Dist\w+Error).*?(?:{_LOST}|Read error)(?: by (?:remote )?peer \[?"
        rf"{_ADDRESS}[\]<])?|ncclRemoteError|remote process exited|communicator was aborted"
        r"|^RuntimeError: (?:Connection reset|Broken pipe)|RendezvousClosedError",
    ),
    _message(LogEventKind.BACKEND_ERROR, "rror", r"^Dist\w*Error|NCCL error|gloo/transport"),
)


def recognise(
    text: str, table: tuple[KnownMessage, ...]
) -> tuple[KnownMessage, re.Match[str]] | None:
    """Return the first message of the table that the text has, and its match."""
    for message in table:
        if message.keyword in text and (match := message.pattern.search(text)):
            return message, match
    return None

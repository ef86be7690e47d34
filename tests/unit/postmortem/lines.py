"""Writes the lines that Python, torch and the launchers print, for synthetic logs."""

TORCH = "/venv/lib/python3.12/site-packages/torch"
ELASTIC = "torch/distributed/elastic/multiprocessing/api.py"
SCRIPT = (("/work/run.py", 201, "<module>", "train()"), ("/work/run.py", 144, "train", "step(x)"))
CAUGHT = (("/work/upload.py", 12, "push", "client.put(path)"),)
LAUNCHER = (
    ("/venv/bin/torchrun", 7, "<module>", "sys.exit(main())"),
    (f"{TORCH}/distributed/launcher/api.py", 277, "launch_agent", "result = agent.run()"),
)
BANNER = "Setting OMP_NUM_THREADS environment variable for each process to be 1 in default\n"


def in_call(op):
    return (*SCRIPT, (f"{TORCH}/distributed/distributed_c10d.py", 2900, op, "work.wait()"))


def labelled(label, text):
    return "".join(label + line for line in text.splitlines(keepends=True))


def traceback(exception, frames=SCRIPT, rank=None):
    text = "Traceback (most recent call last):\n"
    for file, line, function, code in frames:
        text += f'  File "{file}", line {line}, in {function}\n    {code}\n'
    text += f"{exception}\n"
    return text if rank is None else labelled(f"[rank{rank}]: ", text)


def steps(count, clock=None):
    """Training progress. With a `clock` such as "08:15", a step takes a second."""
    stamps = [f"2026-05-07 {clock}:{n % 60:02} " if clock else "" for n in range(count)]
    return "".join(f"{stamp}step {n} | loss 1.{n}\n" for n, stamp in enumerate(stamps))


def nccl_start(ranks, size):
    return "".join(
        f"oak:{500 + rank}:9 [0] NCCL INFO comm 0x1f rank {rank} nranks {size} - Init COMPLETE\n"
        for rank in ranks
    )


def timeouts(ranks, op="ALLREDUCE", stamp="507 09:00:00"):
    return "".join(
        f"[rank{rank}]:[E{stamp}.5 ProcessGroupNCCL.cpp:688] [Rank {rank}] Watchdog caught"
        f" collective operation timeout: WorkNCCL(SeqNum=77, OpType={op}, NumelIn=8, NumelOut=8,"
        f" Timeout(ms)=600000) ran for {600001 + rank} milliseconds before timing out.\n"
        for rank in ranks
    )


def torchrun_fails(failed, size, clock="09:00:05", first_rank=0, pid=100, summary=True):
    """`failed` has the exit code of each rank that failed, with the root cause first."""
    pids = {first_rank + local: pid + 1 + local for local in range(size)}
    head = f"0507 {clock}.120000 {pid} {ELASTIC}:900]"
    text = "".join(
        f"W{head} Sending process {pids[rank]} closing signal SIGTERM\n"
        for rank in pids
        if rank not in failed
    )
    root, *others = failed
    text += (
        f"E{head} failed (exitcode: {failed[root]}) local_rank: {root - first_rank}"
        f" (pid: {pids[root]}) of binary: /venv/bin/python\n"
    )
    if not summary:
        return text

    def row(rank):
        return (
            f"[0]:\n  time      : 2026-05-07_{clock}\n  host      : oak{first_rank}\n"
            f"  rank      : {rank} (local_rank: {rank - first_rank})\n"
            f"  exitcode  : {failed[rank]} (pid: {pids[rank]})\n  error_file: <N/A>\n"
        )

    text += traceback(
        "torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", LAUNCHER
    )
    rows = "".join(map(row, others)) or "  <NO_OTHER_FAILURES>\n"
    rule = "=" * 60
    return (
        f"{text}{rule}\nrun.py FAILED\nFailures:\n{rows}"
        f"Root Cause (first observed failure):\n{row(root)}{rule}\n"
    )


def torchrun_gets(number, clock="09:00:05"):
    return (
        f"W0507 {clock}.120000 100 torch/distributed/elastic/agent/server/api.py:720]"
        f" Received {number} death signal, shutting down workers\n"
    ) + traceback(f"SignalException: Process 100 got signal: {number}", LAUNCHER)


def slurm_cancels(what, reason="", clock="09:00:05"):
    return f"slurmstepd: error: *** {what} 81 ON oak CANCELLED AT 2026-05-07T{clock}{reason} ***\n"


def deepspeed_fails(code):
    return (
        "[2026-05-07 09:00:04,100] [INFO] [launch.py:319:sigkill_handler] Killing subprocess 101\n"
        "[2026-05-07 09:00:05,100] [ERROR] [launch.py:325:sigkill_handler] ['python', '-u',"
        f" 'run.py'] exits with return code = {code}\n"
    )

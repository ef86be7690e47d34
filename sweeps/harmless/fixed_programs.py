"""Programs that each need a world of their own, most of them for the way in which they end."""

import atexit
import ctypes
import multiprocessing
import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
from training import CHECKPOINTS, Trainer, bits, error_text, run_out_of_memory

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def settle(device):
    """Communicate, and leave time for gloo's threads to let go, or they abort a sudden exit."""
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    print("total", total.item())
    time.sleep(0.5)


def train(device, wrapper):
    trainer = Trainer(device, wrapper, CHECKPOINTS)
    for _ in range(5):
        print("loss", bits(trainer.step()))
    print("weights", trainer.weights())


@program
def control(device):
    """Differ on purpose, which shows that one side is recorded and that a difference is seen."""
    print("pytest_distrepro" in sys.modules)


@program
def ddp(device):
    train(device, "ddp")


@program
def fsdp2(device):
    train(device, "fsdp2")


@program
def caught_out_of_memory(device):
    settle(device)
    try:
        run_out_of_memory(device)
    except RuntimeError as error:
        print("caught", error_text(error))
    settle(device)


@program
def threads_share_a_future(device):
    """`wait` and `value` take the future's lock and the GIL, so a hook may cross their order."""
    future = dist.all_reduce(torch.ones(4, device=device), async_op=True).get_future()
    future.wait()
    done = threading.Event()

    def read():
        while not done.is_set():
            future.value()

    reader = threading.Thread(target=read)
    reader.start()
    for _ in range(300):
        future.wait()
    done.set()
    reader.join()
    print(bits(*future.value()))


@program
def slow_call_in_c(device):
    """The watcher wants this rank's stack, and any signal would end the sleep early."""
    settle(device)
    if dist.get_rank() == 0:
        print("usleep returned", ctypes.PyDLL(None).usleep(5_000_000))
    settle(device)


@program
def forked_workers(device):
    loader = torch.utils.data.DataLoader(range(8), batch_size=4, num_workers=1)
    for batch in loader:
        values = batch.to(device)
        dist.all_reduce(values)
        print(values.tolist())
    child = multiprocessing.get_context("fork").Process(target=sys.exit, args=(4,))
    child.start()
    child.join()
    print("the child exited with", child.exitcode)


@program
def uncaught_exception(device):
    atexit.register(print, "the exit handler ran")
    settle(device)
    raise ValueError("the batch is empty")


@program
def own_excepthook(device):
    sys.excepthook = lambda kind, error, traceback: print("the hook saw", error_text(error))
    settle(device)
    raise KeyError("label")


@program
def sys_exit(device):
    atexit.register(print, "the exit handler ran")
    settle(device)
    sys.exit(3)


@program
def os_exit(device):
    settle(device)
    os._exit(5)


@program
def terminated(device):
    settle(device)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


@program
def preempted(device):
    """Handle the signals by which a scheduler warns a job and then ends it."""

    def save_and_leave(number, frame):
        print("saving at", signal.Signals(number).name)
        if number == signal.SIGTERM:
            sys.exit(143)

    numbers = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGTERM)
    for number in numbers:
        print("it was handled by", repr(signal.signal(number, save_and_leave)))
    settle(device)
    for number in numbers:
        signal.raise_signal(number)


@program
def interrupted(device):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    settle(device)
    signal.raise_signal(signal.SIGINT)

"""Seeded programs that train, communicate, raise and catch, many of them in one world.

A program is a list of actions. Each runs inside up to two settings, such as another thread or a
signal handler, and prints what it returned or raised. Every rank draws the same program.
"""

import fcntl
import gc
import random
import signal
import tempfile
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint
from training import (
    CHECKPOINTS,
    WIDTH,
    WRAPPERS,
    Square,
    Trainer,
    bits,
    error_text,
    run_out_of_memory,
)

ACTIONS, SETTINGS = [], []


class PlannedError(Exception):
    """What a program raises on purpose."""


@dataclass
class Program:
    draw: random.Random
    device: torch.device
    store: dist.Store
    trainer: Trainer

    def tensor(self, size=4):
        return torch.randn(size, device=self.device) + dist.get_rank()


def run_programs(seeds, device, store):
    for seed in seeds:
        draw = random.Random(seed)
        random.seed(seed)
        torch.manual_seed(seed)
        checkpoints = draw.choices(CHECKPOINTS, k=draw.randint(1, 2))
        optimizer = draw.choice([torch.optim.SGD, torch.optim.AdamW])
        trainer = Trainer(device, draw.choice(WRAPPERS), checkpoints, optimizer)
        program = Program(draw, device, dist.PrefixStore(str(seed), store), trainer)
        # Two actions come in turn, so that a short run of seeds has them all.
        actions = [ACTIONS[(2 * seed + turn) % len(ACTIONS)] for turn in range(2)]
        for _ in range(draw.randint(2, 8)):
            actions.append(train if draw.random() < 0.3 else draw.choice(ACTIONS))
        draw.shuffle(actions)
        for chosen in actions:
            print(f"seed {seed}:", _run_action(program, chosen))
        generators = random.random(), bits(program.tensor(), torch.rand(1))
        print(f"seed {seed}: ended with weights {trainer.weights()} and generators {generators}")


def _run_action(program, chosen):
    draw = program.draw
    run, name = partial(chosen, program), chosen.__name__
    for each in draw.sample(SETTINGS, draw.randint(0, 2)):
        run, name = partial(each, program, run), f"{name} {each.__name__}"
    try:
        return f"{name} returned {run()}"
    except (Exception, KeyboardInterrupt, SystemExit) as error:
        return f"{name} raised {error_text(error)}"


def action(function):
    ACTIONS.append(function)
    return function


def setting(function):
    SETTINGS.append(function)
    return function


def _is_main_thread():
    return threading.current_thread() is threading.main_thread()


@setting
def in_a_thread(program, run):
    def on_the_device():
        if program.device.type == "cuda":
            torch.cuda.set_device(program.device)
        return run()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(on_the_device).result()


@setting
def in_a_signal_handler(program, run):
    if not _is_main_thread():
        return run()
    results = []
    before = signal.signal(signal.SIGUSR1, lambda *_: results.append(run()))
    try:
        signal.raise_signal(signal.SIGUSR1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    return results


@setting
def under_a_timer(program, run):
    """Signals arrive at any moment, as under a sampling profiler."""
    if not _is_main_thread():
        return run()
    signal.signal(signal.SIGPROF, lambda *_: None)
    signal.siginterrupt(signal.SIGPROF, False)
    signal.setitimer(signal.ITIMER_PROF, 0.001, 0.001)
    try:
        return run()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@setting
def while_handling_an_error(program, run):
    try:
        raise PlannedError("being handled")
    except PlannedError:
        return run()


@setting
def before_raising(program, run):
    kind = program.draw.choice([PlannedError, KeyboardInterrupt, SystemExit, StopIteration])
    raise kind(run())


@setting
def as_a_generator_closes(program, run):
    results = []

    def generator():
        try:
            yield
        finally:
            results.append(run())

    started = generator()
    next(started)
    started.close()
    return results


@setting
def on_a_side_stream(program, run):
    if program.device.type != "cuda":
        return run()
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(side):
            return run()
    finally:
        side.synchronize()


@action
def train(program):
    return bits(program.trainer.step())


@action
def out_of_memory(program):
    return run_out_of_memory(program.device)


@action
def wrong_shapes(program):
    return (program.tensor(3) + 1) @ (program.tensor(5) + 1)


@action
def checkpointed_function(program):
    x = program.tensor().requires_grad_()
    is_reentrant = program.draw.random() < 0.5
    checkpoint(lambda x: Square.apply(x + 1), x, use_reentrant=is_reentrant).sum().backward()
    return bits(x.grad)


@action
def function_that_communicates(program):
    fails = program.draw.random() < 0.5

    class SumOfGradients(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            total = gradient.clone()
            dist.all_reduce(total)
            if fails:
                raise PlannedError(bits(total))
            return total

    x = program.tensor().requires_grad_()
    SumOfGradients.apply(x * 2).square().sum().backward()
    return bits(x.grad)


@action
def collective(program):
    x, outputs = program.tensor(), [program.tensor(), program.tensor()]
    calls = [
        partial(dist.all_reduce, x, dist.ReduceOp.MAX),
        partial(dist.broadcast, x, src=1),
        partial(dist.all_gather, outputs, x),
        partial(dist.all_to_all_single, outputs[0], x),
        partial(dist.reduce_scatter, x, outputs),
    ]
    call = program.draw.choice(calls)
    if program.draw.random() < 0.5:
        call()
    else:
        work = call(async_op=True)
        program.draw.choice([work.wait, partial(work.wait, timeout=timedelta(minutes=5))])()
    return bits(x, *outputs)


@action
def refused_collective(program):
    """torch refuses each of these on every rank, before anything is sent."""
    x = program.tensor()
    calls = [
        partial(dist.all_reduce, [x]),
        partial(dist.all_gather, [x.double(), x.double()], x),
        partial(dist.all_to_all_single, program.tensor(3), program.tensor(3)),
        partial(dist.broadcast, x, src=7),
        partial(dist.new_group, [0, 0, 7]),
    ]
    return program.draw.choice(calls)()


@action
def functional_collective(program):
    return bits(functional.all_reduce(program.tensor(), "sum", dist.group.WORLD) + 1)


@action
def objects(program):
    gathered = [None, None]
    dist.all_gather_object(gathered, {"rank": dist.get_rank(), "drawn": random.random()})
    return gathered


@action
def transfers(program):
    sent, received, peer = program.tensor(), program.tensor(), 1 - dist.get_rank()
    halves = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, received, peer)]
    for work in dist.batch_isend_irecv(halves):
        work.wait()
    return bits(received)


@action
def chained_futures(program):
    fails = program.draw.random() < 0.5

    def halve(done):
        if fails:
            raise PlannedError("in a callback")
        return done.value()[0] / 2

    works = [dist.all_reduce(program.tensor(), async_op=True) for _ in range(2)]
    futures = [work.get_future() for work in works]
    torch.futures.collect_all(futures).wait()
    return bits(futures[0].then(halve).wait())


@action
def failed_future(program):
    future = torch.futures.Future()
    setter = threading.Thread(target=future.set_exception, args=[PlannedError("from a thread")])
    setter.start()
    setter.join()
    return future.wait()


@action
def events(program):
    if program.device.type != "cuda":
        return None
    x, side, event = program.tensor(), torch.cuda.Stream(), torch.cuda.Event()
    event.record()
    with torch.cuda.stream(side):
        event.wait()
        dist.all_reduce(x)
        x.record_stream(side)
        done = side.record_event()
    program.draw.choice([done.synchronize, side.synchronize, torch.cuda.synchronize])()
    return done.query(), bits(x)


@action
def model_is_freed(program):
    """A recorder that kept a model or its optimizer would keep their memory."""
    trainer = Trainer(program.device, "by_hand", ["none"])
    trainer.step()
    references = [weakref.ref(trainer.model), weakref.ref(trainer.optimizer)]
    del trainer
    gc.collect()
    return [reference() for reference in references]


@action
def refused_model(program):
    frozen = torch.nn.Linear(WIDTH, WIDTH, device=program.device).requires_grad_(False)
    return DistributedDataParallel(frozen)


@action
def warning_from_torch(program):
    """A warning names its caller's line, and filters go by that."""
    model = torch.nn.Linear(WIDTH, WIDTH, device=program.device)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        DistributedDataParallel(model, check_reduction=True)
    return [(each.category.__name__, Path(each.filename).name) for each in caught]


@action
def finalizer_of_another_base(program):
    freed = []

    class Closing:
        def __del__(self):
            freed.append(type(self).__name__)

    class Layer(torch.nn.Identity, Closing):
        pass

    class Descent(torch.optim.SGD, Closing):
        pass

    Layer(), Descent([program.tensor()])
    gc.collect()
    return sorted(freed)


@action
def store_keys(program):
    key, store = f"{program.draw.random()}", program.store
    store.set(f"{key}/{dist.get_rank()}", str(dist.get_rank()))
    theirs = store.get(f"{key}/{1 - dist.get_rank()}")
    if program.draw.random() < 0.3:
        try:
            store.wait(["never set"], timedelta(milliseconds=1))
        except RuntimeError as error:
            return theirs, type(error).__name__  # The message has the store's path.
    return theirs


@action
def file_locks(program):
    with tempfile.NamedTemporaryFile() as first, Path(first.name).open() as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        file = program.draw.choice([second, -1, "no file"])
        return fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

"""Small programs that pass, for `--dist-explore`. Those in BUGS hang if one rank is unlucky.

A good report of a bug shows the line that ends in `# decides`. The labels are model-labelled.
"""

import glob
import io
import math
import os
import random
import shutil
import signal
import sys
import threading
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path
from time import perf_counter, strftime

import numpy
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

BUGS, HEALTHY = {}, {}
STEPS = range(4)


def bug(program):
    BUGS[program.__name__] = program
    return program


def healthy(program):
    HEALTHY[program.__name__] = program
    return program


def sync():
    dist.all_reduce(torch.ones(1))


def local_loss():
    return F.mse_loss(nn.Linear(4, 1)(torch.randn(8, 4)), torch.randn(8, 1))


def gather_same_size(tensor):
    dist.all_gather([torch.empty_like(tensor) for _ in range(dist.get_world_size())], tensor)


def exchange(rows, sent):
    """Send each rank its rows, after telling it how many there are."""
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent)
    arrived = rows.new_empty(int(received.sum()), rows.shape[1])
    dist.all_to_all_single(arrived, rows, received.tolist(), sent.tolist())
    return arrived


class Stream(IterableDataset):
    def __iter__(self):
        for _ in STEPS:
            yield torch.randn(2)


class EndlessStream(IterableDataset):
    def __iter__(self):
        while True:
            yield torch.randn(2)


@bug
def nan_is_skipped_a_few_times(rank, world):
    skipped = 0
    for _ in STEPS:
        if math.isnan(local_loss().item()):  # decides
            skipped += 1
            assert skipped < 2
            continue
        sync()


@bug
def early_stopping_with_patience(rank, world):
    best, bad = math.inf, 0
    for epoch in range(6):
        sync()
        loss = float(local_loss().detach() * 0.01 + 10 - epoch)  # decides
        best, bad = (loss, 0) if loss < best else (best, bad + 1)
        if bad == 3:
            break


@bug
def spike_against_history(rank, world):
    history = []
    for _ in range(6):
        loss = local_loss().item()  # decides
        if len(history) < 4 or loss < 1000 * max(history):
            sync()
        history.append(loss)


@bug
def reduced_to_one_rank(rank, world):
    for _ in STEPS:
        loss = local_loss().detach()
        dist.reduce(loss, 0)
        if loss < 1e-4:  # decides
            break


@bug
def norm_of_own_shards(rank, world):
    torch.manual_seed(0)
    mesh = init_device_mesh(torch.ones(1).device.type, (world,))
    model = fully_shard(nn.Linear(4, 6), mesh=mesh)
    for _ in range(2):
        model(torch.randn(8, 4) + rank).sum().backward()
        if model.weight.grad.to_local().norm().isfinite():  # decides
            sync()


@bug
def scaler_skips_a_step_that_communicates(rank, world):
    weight = nn.Parameter(torch.randn(4))
    optimizer, scaler = torch.optim.SGD([weight], 0.1), torch.amp.GradScaler(weight.device.type)
    optimizer.register_step_post_hook(lambda *_: sync())
    for _ in range(2):
        scaler.scale((weight * torch.randn(4)).sum()).backward()
        scaler.step(optimizer)  # decides
        scaler.update()


@bug
def batch_without_labels(rank, world):
    for _ in range(2):
        labels = torch.randint(10, (4, 6))
        labels[:, :2] = -100
        if (labels != -100).sum() > 0:  # decides
            sync()


@bug
def batch_from_a_loader_has_a_rare_token(rank, world):
    dataset = TensorDataset(torch.arange(24, device="cpu").view(12, 2) + 10)
    for (tokens,) in DataLoader(dataset, 2, sampler=DistributedSampler(dataset, shuffle=False)):
        if (tokens == 3).any():  # decides
            dist.barrier()
        sync()


@bug
def generation_ends_at_own_token(rank, world):
    head, end = nn.Linear(4, 9), 5
    with torch.no_grad():
        head.bias[end] = -100
    for _ in STEPS:
        sync()
        token = head(torch.randn(4)).argmax().item()  # decides
        if token == end:
            break


@bug
def selected_rows_are_gathered(rank, world):
    scores = torch.randn(6) + 10
    gather_same_size(scores[scores > 0.5])  # decides


@bug
def padded_to_own_longest(rank, world):
    lengths = torch.randint(4, 9, (6,))
    lengths[0] = 8
    gather_same_size(torch.zeros(int(lengths.max())))  # decides


@bug
def all_rewards_equal(rank, world):
    for _ in range(2):
        if torch.randn(8).std() != 0:  # decides
            sync()


@bug
def accuracy_reaches_target(rank, world):
    for _ in STEPS:
        sync()
        correct = torch.randn(64, 9).argmax(1) == torch.randint(9, (64,))
        if correct.float().mean().item() > 0.9:  # decides
            break


@bug
def expert_gets_no_tokens(rank, world):
    choice = torch.randn(64, world).argmax(1)
    counts = torch.empty(world * world, dtype=torch.long)
    dist.all_gather_into_tensor(counts, F.one_hot(choice, world).sum(0))
    if counts.view(world, world)[:, rank].sum() > 0:  # decides
        sync()


@bug
def deadline_by_datetime(rank, world):
    deadline = datetime.now() + timedelta(hours=4)
    for _ in STEPS:
        sync()
        if datetime.now() > deadline:  # decides
            break


@bug
def only_rank_0_minds_the_clock(rank, world):
    start = perf_counter()
    for _ in STEPS:
        elapsed = perf_counter() - start  # decides
        if rank == 0 and elapsed > 3600:
            dist.barrier()
        sync()


@bug
def stop_file(rank, world):
    for _ in STEPS:
        if Path("STOP").exists():  # decides
            break
        sync()


@bug
def resumes_from_the_latest_file(rank, world):
    if rank == 0:
        for step in (1, 2):
            Path(f"step_{step}").touch()
    dist.barrier()
    latest = max(glob.glob("step_*"))  # noqa: PTH207  # decides
    for _ in range(int(latest[-1]), 4):
        sync()


@bug
def saves_if_there_is_room(rank, world):
    if shutil.disk_usage(".").free > 2**20:  # decides
        sync()


@bug
def python_coin(rank, world):
    for _ in STEPS:
        if random.uniform(0, 1) > 1e-9:  # decides
            sync()


@bug
def numpy_coin(rank, world):
    generator = numpy.random.default_rng(rank)
    for _ in STEPS:
        if generator.integers(10_000) != 0:  # decides
            sync()


@bug
def torch_coin(rank, world):
    for _ in STEPS:
        if torch.rand(()) > 1e-9:  # decides
            sync()


@bug
def out_of_memory_in_backward(rank, world):
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1)))
    loss = model(torch.randn(8, 4)).sum()
    try:
        loss.backward()  # decides
    except RuntimeError as error:
        if "out of memory" not in str(error):
            raise


@bug
def failed_save_skips_the_barrier(rank, world):
    with suppress(OSError):
        if rank == 0:
            torch.save(1, io.BytesIO())  # decides
        dist.barrier()


@bug
def stream_ends_early(rank, world):
    for _ in DataLoader(Stream()):  # decides
        sync()


@bug
def handler_saves_at_once(rank, world):
    signal.signal(signal.SIGUSR1, lambda *_: dist.barrier())  # decides
    for _ in STEPS:
        sync()


@bug
def timer_asks_for_a_save(rank, world):
    due = threading.Event()
    timer = threading.Timer(1800, due.set)
    timer.start()  # decides
    for _ in STEPS:
        sync()
        if due.is_set():
            dist.barrier()
    timer.cancel()


@bug
def saves_when_the_day_changes(rank, world):
    for _ in STEPS:
        if strftime("%j") != strftime("%j"):  # decides
            dist.barrier()
        sync()


@bug
def reloads_a_changed_file(rank, world):
    (settings := Path(f"settings_{rank}")).touch()
    loaded = settings.stat().st_mtime
    for _ in STEPS:
        if settings.stat().st_mtime > loaded:  # decides
            dist.barrier()
        sync()


@bug
def one_step_for_each_shard(rank, world):
    Path(f"shard_{rank}").touch()
    dist.barrier()
    with os.scandir() as shards:  # decides
        for _ in shards:
            sync()


@bug
def failed_factorization_is_skipped(rank, world):
    for _ in STEPS:
        samples = torch.randn(32, 4)
        with suppress(torch.linalg.LinAlgError):
            torch.linalg.cholesky(samples.T @ samples)  # decides
            sync()


@healthy
def finds_the_file_that_it_wrote(rank, world):
    torch.save(torch.ones(1), f"state_{rank}.pt")
    if Path(f"state_{rank}.pt").exists():
        sync()


@healthy
def nan_flag_is_reduced_first(rank, world):
    for _ in STEPS:
        loss = local_loss()
        total = loss.detach().clone()
        dist.all_reduce(total)
        if total.isnan():
            continue
        if not loss.isnan():  # The total would have been NaN too.
            sync()


@healthy
def counts_are_exchanged(rank, world):
    rows = torch.randn(16, 2)
    choice = nn.Linear(2, world)(rows).argmax(1)
    exchange(rows[choice.argsort()], choice.bincount(minlength=world))


@healthy
def counts_come_from_masks(rank, world):
    rows, choice = torch.randn(16, 2), torch.randint(world, (16,))
    sent = torch.stack([(choice == peer).sum() for peer in range(world)])
    exchange(torch.cat([rows[choice == peer] for peer in range(world)]), sent)


@healthy
def counts_follow_from_the_rank(rank, world):
    exchange(torch.randn(world * (rank + 1), 2), torch.tensor([rank + 1] * world))


@healthy
def plan_has_one_seed(rank, world):
    torch.manual_seed(0)
    plan = torch.randint(1, 5, (world, world))
    sent, received = plan[rank].tolist(), plan[:, rank].tolist()
    dist.all_to_all_single(torch.empty(sum(received)), torch.ones(sum(sent)), received, sent)


@healthy
def sizes_are_padded(rank, world):
    scores = torch.randn(8)
    kept = scores[scores > 0]
    sizes = [torch.zeros((), dtype=torch.long) for _ in range(world)]
    dist.all_gather(sizes, (scores > 0).sum())
    assert sizes[rank] == len(kept)
    gather_same_size(F.pad(kept, (0, 1 + int(max(sizes)) - len(kept))))


@healthy
def reduced_piece_by_piece(rank, world):
    flat = torch.randn(12)
    for piece in flat.split(5):
        dist.all_reduce(piece)
    if flat.norm() < 1e3:
        sync()


@healthy
def reduced_by_transfers(rank, world):
    total = own = torch.randn(4)
    for _ in range(world - 1):
        arrived = torch.empty(4)
        send = dist.P2POp(dist.isend, own, (rank + 1) % world)
        receive = dist.P2POp(dist.irecv, arrived, (rank - 1) % world)
        for work in dist.batch_isend_irecv([send, receive]):
            work.wait()
        total, own = total + arrived, arrived
    if total.norm() < 1e3:
        sync()


@healthy
def reduced_on_a_thread(rank, world):
    loss = local_loss().detach()
    thread = threading.Thread(target=dist.all_reduce, args=(loss,))
    thread.start()
    thread.join()
    if loss < 1e3:
        sync()


@healthy
def norm_of_all_shards(rank, world):
    torch.manual_seed(0)
    mesh = init_device_mesh(torch.ones(1).device.type, (world,))
    model = fully_shard(nn.Linear(4, 6), mesh=mesh)
    model(torch.randn(8, 4) + rank).sum().backward()
    if nn.utils.clip_grad_norm_(model.parameters(), 1.0).full_tensor().isfinite():
        sync()


@healthy
def all_evaluate_the_same_batch(rank, world):
    model = DistributedDataParallel(nn.MultiheadAttention(4, 1).eval()).module
    batch = torch.arange(12.0).view(3, 4)
    if model(batch, batch, batch, need_weights=False)[0].mean() < 1e3:
        sync()


@healthy
def coins_have_one_seed(rank, world):
    python, generator = random.Random(0), torch.Generator().manual_seed(0)
    numpy.random.seed(0)
    for _ in STEPS:
        coin = torch.rand((), generator=generator, device="cpu")
        if python.random() < 0.5 or numpy.random.rand() < 0.5 or coin < 0.5:
            sync()


@healthy
def rank_0_decides_and_tells(rank, world):
    start = perf_counter()
    for _ in STEPS:
        decision = [perf_counter() - start > 3600 or os.path.exists("STOP")]  # noqa: PTH110
        dist.broadcast_object_list(decision)
        if decision[0]:
            break


@healthy
def stream_never_ends(rank, world):
    for _ in zip(STEPS, DataLoader(EndlessStream()), strict=False):
        sync()


@healthy
def handler_exits(rank, world):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    for _ in STEPS:
        sync()


@healthy
def error_is_raised_again(rank, world):
    try:
        local_loss()
    except RuntimeError:
        print("out of memory")
        raise
    sync()


@healthy
def parameter_is_saved_by_a_hook(rank, world):
    weight = torch.nn.Parameter(torch.ones(2))
    with torch.autograd.graph.saved_tensors_hooks(lambda each: each, lambda each: each):
        weight.square().sum().backward()
    sync()


@healthy
def read_is_excused(rank, world):
    if not Path("input").exists():  # distrepro: no explore
        sync()

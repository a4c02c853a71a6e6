"""Runs each case in one plain process and on several ranks, all forked from here, and pickles the results.

Usage: loading_cases.py RANKS FILE [CASE...]
"""

import collections
import datetime
import gc
import glob
import itertools
import logging
import multiprocessing
import os
import pathlib
import pickle
import random
import secrets
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
import uuid
import warnings
from time import time as taken_before_the_start

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, TensorDataset, get_worker_info
from tqdm import tqdm

from jupyter_dtrain.runtime.distribute import generators, state
from jupyter_dtrain.runtime.distribute.agreement import main as agreement
from jupyter_dtrain.runtime.distribute.loading import main as loading
from jupyter_dtrain.runtime.distribute.split import calls as splitting

CASES = {}
Pair = collections.namedtuple("Pair", "x y")


def case(function):
    CASES[function.__name__] = function


def rank():
    return int(os.environ.get("DTRAIN_RANK", 0))


def seed(number=0):
    torch.manual_seed(number), np.random.seed(number), random.seed(number)


def draws():
    return torch.rand(()).item(), np.random.rand(), random.random(), torch.initial_seed()


def plain(value):
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.stride(), value.tolist()
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, (dict, collections.UserDict)):
        return type(value).__name__, {key: plain(each) for key, each in value.items()}
    return [type(value).__name__, *map(plain, value)] if isinstance(value, (list, tuple)) else value


class Slow(Dataset):
    pause = 0.003

    def __init__(self, sample=lambda self, index: index, length=14, **attributes):
        self.sample, self.length = sample, length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        time.sleep(self.pause)
        return self.sample(self, index)


def of_many_kinds(_, index):
    image = torch.arange(12.0).view(2, 2, 3).permute(2, 0, 1) + index
    fields = {"image": image, "name": f"row {index}", "pair": Pair(np.full(2, index), index / 2)}
    return collections.UserDict(fields, half=torch.tensor(index, dtype=torch.bfloat16), none=torch.empty(0))


def pad(samples):
    return torch.nn.utils.rnn.pad_sequence(samples, batch_first=True) + torch.rand(())


class LazySampler:
    def __iter__(self):
        return (torch.randint(14, (3,)).tolist() for _ in range(7))


def loop_shapes(**options):
    own = torch.Generator().manual_seed(1)
    train = DataLoader(Slow(of_many_kinds), 4, shuffle=True, **options)
    other = DataLoader(Subset(Slow(), range(13)), 6, shuffle=True, generator=own, **options)
    seen = [len(train), next(iter(train)), *zip(train, other, strict=False)]
    for step, batch in enumerate(train):
        seen += [batch, draws(), *(other if step == 1 else ())]
        if step == 2:
            break
    seen += itertools.islice(itertools.cycle(other), 5)
    seen += [(batch, draws()) for batch in DataLoader(Slow(), batch_sampler=LazySampler(), **options)]
    return seen, own.get_state().sum(), sorted(vars(train)), sorted(vars(train.dataset))


@case
def exact_loop_shapes():
    return loop_shapes()


@case
def exact_loop_shapes_with_workers():
    return loop_shapes(num_workers=2, persistent_workers=True)


@case
def exact_padding():
    class Padding(Slow):
        def __getitems__(self, indices):
            return [self[max(indices)]] * len(indices)

    ragged = DataLoader(Slow(lambda _, index: torch.ones(index + 1)), 4, collate_fn=pad, drop_last=True)
    return *ragged, *DataLoader(Padding(), 4)


@case
def exact_tensor_datasets():
    images = torch.rand(10, 2, 2, 3)
    whole = TensorDataset(images, torch.arange(10), torch.rand(2, 10).T, torch.rand(10) > 0.5)
    datasets = whole, Subset(whole, [-1, 3, 4]), TensorDataset(images.permute(0, 3, 1, 2)), list(range(5))
    return [list(DataLoader(each, 4, shuffle=True)) for each in datasets]


@case
def exact_when_the_loop_changes_the_dataset():
    dataset, seen = Slow(lambda self, index: index * self.scale[0], scale=np.ones(1)), []
    for batch in DataLoader(dataset, 4):
        dataset.scale += 1
        seen.append(batch)
    return seen


@case
def exact_when_samples_seed_themselves():
    return list(DataLoader(Slow(lambda _, index: seed(index) or draws()), 4))


calls = 0


def count(self, index):
    global calls
    if index >= self.first:
        calls += 1
        self.count += 1
        self.visits[index % 3] += 1
    return self.count, calls, self.visits.sum()


def counting(first=0):
    return Slow(count, first=first, count=0, visits=np.zeros(3))


@case
def exact_with_state():
    cached = Slow(lambda self, index: self.cache.setdefault(index, index * 2), cache={})
    numbered = Slow(lambda self, _: next(self.numbers), numbers=itertools.count())
    loaders = [DataLoader(each, 4) for each in (counting(), counting(first=10), cached, numbered)]
    return [[*each, *each] for each in loaders], cached.cache, calls


@case
def exact_with_state_in_workers():
    def start(_):
        get_worker_info().dataset.count = 100

    return list(DataLoader(counting(), 2, num_workers=2, worker_init_fn=start))


class Record:
    visits = 0


@case
def exact_with_samples_that_a_copy_would_not_replace():
    weights = torch.ones(14, requires_grad=True)
    sum(batch.sum() for batch in DataLoader(Slow(lambda _, index: weights[index] * 2), 4)).backward()
    functions = DataLoader(Slow(lambda _, index: lambda: index), 4, collate_fn=list)
    dataset = Slow(lambda self, index: self.records[index], records=[Record() for _ in range(14)])
    for record in itertools.chain(*DataLoader(dataset, 4, collate_fn=list)):
        record.visits += 1
    return (
        weights.grad,
        [each() for each in itertools.chain(*functions)],
        [it.visits for it in dataset.records],
    )


class Stream(IterableDataset):
    def __iter__(self):
        worker = get_worker_info()
        return (index + random.random() for index in range(7 + 3 * worker.id if worker else 7))


@case
def exact_streams():
    loaders = DataLoader(Stream(), 3), DataLoader(Stream(), 3, num_workers=2, persistent_workers=True)
    return [[next(iter(each)), *each, *each] for each in loaders]


@case
def exact_in_a_prefetching_thread():
    seen = []
    for dataset in (Slow(), Stream()):
        batches = iter(DataLoader(dataset, 2, num_workers=1))
        seen.append(next(batches))
        thread = threading.Thread(target=seen.extend, args=(batches,))
        thread.start()
        thread.join()
    return seen


class BadSample(Exception):
    def __init__(self, index, why):
        super().__init__(f"{index} is {why}")


@case
def exact_errors():
    def sample(_, index):
        if index in (5, 7, 11):
            raise BadSample(index, "bad")
        return index

    seen = []
    for workers in (0, 1):
        batches = iter(DataLoader(Slow(sample), 4, num_workers=workers))
        for _ in range(5):
            try:
                seen.append(next(batches))
            except Exception as error:
                seen.append((type(error).__name__, str(error)[-10:]))
    return seen


@case
def exact_with_models_in_datasets_and_loaders_in_models():
    class Wide(torch.nn.Linear):
        def forward(self, x):
            batch = next(iter(DataLoader(Slow(), 4, generator=torch.Generator())))
            return super().forward(x) + batch.sum() + 0 * time.time()

    model, rows, seen = Wide(2, 8192).double(), torch.rand(24, 2).double(), []
    model(rows).sum().backward()  # from now on, its outputs stay on their ranks
    for workers in (0, 1):
        with torch.no_grad():
            calling = Slow(lambda _, index: model(rows[index : index + 4]))
            loaders = (
                DataLoader(each, 8, num_workers=workers) for each in (TensorDataset(model(rows)), calling)
            )
            seen += [round(batch[0].sum().item(), 4) for loader in loaders for batch in loader]
    return seen


@case
def stopped():
    model, stops = torch.nn.Linear(2, 1), []
    previous = signal.signal(signal.SIGTERM, handler := lambda *_: stops.append(step))
    for step in range(9):
        model(torch.rand(6, 2))
        if (step, rank()) in ((2, 1), (4, 0)):  # rank 0's is the same signal, and rank 2 gets none
            signal.raise_signal(signal.SIGTERM)
    return *stops, signal.signal(signal.SIGTERM, previous) is handler


@case
def loaded_by():
    dataset = Slow(lambda *_: rank(), length=12)
    return [
        sorted(torch.cat(list(DataLoader(dataset, n, num_workers=w))).tolist()) for n, w in ((6, 0), (2, 1))
    ]


shared_generator = np.random.default_rng(0)


def augment(self, _):
    held = self.numpy.rand(), self.python.random(), torch.rand((), generator=self.torch).item()
    return torch.tensor([*draws()[:3], *held, shared_generator.random()], dtype=torch.float64)


@case
def augmented():
    runs = []
    for workers, pause in ((0, 0.003), (0, 0), (1, 0), (1, 0)):  # with no pause, sharing does not pay
        seed()
        shared_generator.bit_generator.state = np.random.PCG64(0).state
        held = {"numpy": np.random.RandomState(1), "python": random.Random(1), "torch": torch.Generator()}
        dataset = Slow(augment, 9, pause=pause, **held)
        loader = DataLoader(dataset, 4, num_workers=workers, persistent_workers=workers > 0)
        runs.append([torch.cat([*loader, *loader]).flatten().tolist(), augment(dataset, 0).tolist()])
    return runs


@case
def alike_without_a_seed():
    if rank() == 0:
        random.Random(), np.random.default_rng()
    found = [np.random.default_rng().random() for _ in range(2)]
    found += [np.random.RandomState().rand(), random.Random().random(), torch.Generator().seed()]
    np.random.seed(), random.seed(), torch.seed()
    return *found, *draws()


@case
def alike_clocks():
    class Timed:
        clock = time.monotonic

        def __del__(self):
            time.time()

    class Stamping(logging.Formatter):
        def format(self, record):
            return str(time.time())

    def items():
        yield datetime.datetime.now()

    if rank() == 0:  # none of these may wait for the other ranks
        Timed()
        try:
            raise MemoryError
        except MemoryError:
            time.time()
        signal.signal(signal.SIGUSR1, lambda *_: time.time())
        signal.raise_signal(signal.SIGUSR1)
        handler = logging.StreamHandler()
        handler.setFormatter(Stamping())
        handler.format(logging.makeLogRecord({}))
    steps, started = 0, time.perf_counter()
    while time.perf_counter() - started < 0.02:
        steps += 1
        time.sleep(0.002 * rank())
    stamps = (
        *tqdm(items(), disable=rank() > 0),
        datetime.datetime.today(),
        datetime.datetime.now(datetime.UTC),
    )
    return steps, Timed().clock(), time.time_ns(), time.strftime("%X"), uuid.uuid4(), *stamps


@case
def exact_replaced_functions():
    functions = time.time, taken_before_the_start, os.listdir, random.seed, datetime.datetime.now, len
    copies = pickle.loads(pickle.dumps(functions))
    return (
        [each.__name__ for each in copies],
        time.strftime("%Y", time.gmtime(0)),
        os.scandir in os.supports_fd,
    )


@case
def apart():
    return (
        secrets.token_hex(),
        os.urandom(8),
        random.SystemRandom().random(),
        os.path.basename(tempfile.mktemp()),
    )


@case
def drawn_in_children():
    draws = multiprocessing.SimpleQueue()
    for _ in range(2):
        multiprocessing.get_context("fork").Process(target=lambda: draws.put(random.random())).start()
    return len({draws.get(), draws.get()})


@case
def listed():
    with tempfile.TemporaryDirectory() as folder:
        for name in random.SystemRandom().sample("abcdefgh", 8):
            pathlib.Path(folder, name).touch()
        paths = glob.glob(f"{folder}/*"), pathlib.Path(folder).iterdir(), pathlib.Path(folder).glob("*")
        names = os.listdir(folder), next(os.walk(folder))[2], *(map(os.path.basename, it) for it in paths)
        return {"".join(each) for each in names}


def run(variables, names, connection):
    if variables:
        os.environ.update(variables)
        state.start(), generators.seed_alike(), agreement.start(), loading.start(), splitting.patch()
    results = {}
    for name in names:
        seed()
        try:
            results[name] = {"value": plain(CASES[name]()), "draws": draws()}
        except Exception:
            traceback.print_exc()
            os._exit(1)
        gc.collect()
    connection.send(results)


if __name__ == "__main__":
    size, file, *names = sys.argv[1:]
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    gc.freeze()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        job = {"MASTER_ADDR": "localhost", "MASTER_PORT": str(listener.getsockname()[1])}
    job |= {
        "DTRAIN_WORLD_SIZE": size,
        "LOCAL_WORLD_SIZE": "1",
        "DTRAIN_JOB_ID": "a",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    ends = []
    for variables in ({}, *({**job, "DTRAIN_RANK": str(number)} for number in range(int(size)))):
        ours, theirs = multiprocessing.Pipe(duplex=False)
        multiprocessing.get_context("fork").Process(
            target=run, args=(variables, names or CASES, theirs)
        ).start()
        theirs.close()
        ends.append(ours)
    pathlib.Path(file).write_bytes(pickle.dumps([end.recv() for end in ends]))

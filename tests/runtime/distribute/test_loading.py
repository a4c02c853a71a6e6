"""Compares three ranks that share loaders, entropy, clocks and directory order with one plain process."""

import json
import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

CASES = Path(__file__).with_name("loading_cases.py")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("loading")]


def named(prefix):
    return re.findall(rf"^def ({prefix}\w*)", CASES.read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """Returns, by case, the result of the plain process and then those of the ranks."""
    file = tmp_path_factory.mktemp("loading") / "results"
    subprocess.run([sys.executable, CASES, "3", file], check=True, timeout=200)
    processes = pickle.loads(file.read_bytes())
    return {name: [each[name] for each in processes] for name in processes[0]}


def agreed(results, name):
    _, first, *others = results[name]
    assert others == [first, first]
    return first["value"]


@pytest.mark.parametrize("name", named("exact_"))
def test_every_rank_gets_the_kernels_batches_and_generators(results, name):
    kernel, *ranks = results[name]
    for each in ranks:
        assert each == kernel


def test_the_ranks_load_equal_parts_with_and_without_workers(results):
    parts = ["list", *[0] * 4, *[1] * 4, *[2] * 4]
    assert agreed(results, "loaded_by") == ["list", parts, parts]


def test_random_samples_get_independent_draws_that_a_seed_repeats(results):
    _, first, again, with_workers, again_with_workers = agreed(results, "augmented")
    assert (first, with_workers) == (again, again_with_workers)
    for _, samples, _ in (first, with_workers):
        assert len(set(samples)) == len(samples) > 100


@pytest.mark.parametrize("name", named("alike_"))
def test_entropy_and_clocks_give_all_ranks_one_answer(results, name):
    values = agreed(results, name)
    assert len(set(values)) == len(values)


def test_secrets_and_temporary_names_differ_between_ranks(results):
    for values in list(zip(*(each["value"] for each in results["apart"]), strict=True))[1:]:
        assert len(set(values)) == 4


def test_forked_children_draw_different_numbers(results):
    assert agreed(results, "drawn_in_children") == 2


def test_every_rank_handles_a_sigterm_once_and_at_the_same_step(results):
    assert agreed(results, "stopped") == ["tuple", 3, True]


@pytest.mark.skipif(not os.path.isdir("/dev/shm"), reason="needs a disk that lists files by age")
def test_a_ranks_own_folder_has_one_order_however_it_was_copied():
    code = """if True:
        import os
        from jupyter_dtrain.runtime.distribute.agreement import directories
        directories.start()
        for folder, names in (("work/0", "bca"), ("work/1", "acb")):
            [os.makedirs(f"{folder}/{name}") for name in names]
        assert os.listdir("work/0") == next(os.walk("work/1"))[1]
    """
    with tempfile.TemporaryDirectory(dir="/dev/shm") as node:
        variables = {"DTRAIN_RANK": "0", "DTRAIN_WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
        variables["DTRAIN_DISKS"] = json.dumps([[[node, 0, 2]], []])
        subprocess.run([sys.executable, "-c", code], cwd=node, env=os.environ | variables, check=True)


def test_directories_have_one_order_on_all_nodes(results):
    assert agreed(results, "listed") == {"abcdefgh"}


def test_a_jobs_loaders_and_clocks_come_back_as_they_went(kernel):
    kernel.run("""
        import dataclasses, datetime, time, numpy as np, torch
        from time import perf_counter
        from torch.utils.data import DataLoader, Dataset

        class Rows(Dataset):
            def __len__(self): return 24
            def __getitem__(self, index):
                time.sleep(0.002)
                return torch.full((2,), index / 24), torch.tensor([index / 12])

        def train(loaders):
            torch.manual_seed(0)
            model = torch.nn.Linear(2, 1)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for x, y in (batch for loader in loaders for batch in loader):
                optimizer.zero_grad()
                torch.nn.functional.mse_loss(model(x), y).backward()
                optimizer.step()
            return model.weight.detach(), torch.rand(1)

        loaders = [DataLoader(Rows(), 8, True, num_workers=n, persistent_workers=n > 0) for n in (0, 1)]
        attributes = [dict(vars(each)) for each in loaders]
    """)
    kernel.run("""
        %%dtrain submit --procs 2
        weight, draw = train(loaders)
        clocks = [perf_counter, time.time, datetime.datetime.now]
        started = clocks[-1]()
    """)
    kernel.run("""
        assert [vars(each) for each in loaders] == attributes and not vars(loaders[0].dataset)
        assert all(map(torch.allclose, (weight, draw), train(loaders)))
        assert clocks == [perf_counter, time.time, datetime.datetime.now]
        assert type(started) is datetime.datetime
    """)


@pytest.mark.gpu
def test_a_sample_on_a_gpu_arrives_on_the_gpu():
    import torch

    from jupyter_dtrain.runtime.distribute.loading.packing import pack

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    sample = torch.rand(4, 3, 2, device="cuda")[1].T
    copy = pickle.loads(pack(sample))
    assert copy.is_cuda and copy.equal(sample) and copy.stride() == sample.stride()

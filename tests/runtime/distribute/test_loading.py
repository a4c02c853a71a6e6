"""Compares three ranks that share loaders, entropy, clocks and directory order with one plain process."""

import pickle
import re
import subprocess
import sys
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


def test_directories_have_one_order_on_all_nodes(results):
    assert agreed(results, "listed") == {"abcdefgh"}

"""Tests which builds of torch, JAX and TensorFlow a node installs for its GPUs."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from jupyter_dtrain.runtime.protocol.launch import Launch, Packages
from jupyter_dtrain.runtime.setup.builds import TORCH_INDEX, BuildChooser, Hardware
from tests.standins.nvidia_smi import NvidiaSmi
from tests.support.jobs import command, write
from tests.support.wheels import build_wheel, make_environment


@pytest.fixture
def smi(tmp_path, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    return NvidiaSmi(tmp_path / "bin", monkeypatch)


def best(hardware, pins, *asked, main="torch", present=None, kept=None):
    packages = Packages(pins, asked=asked, main_framework=main)
    missing = {name: version for name, version in pins.items() if name not in (present or {})}
    return BuildChooser(packages, hardware, present or {}, kept or {}).choices(missing)[0]


def gpu(capability, driver):
    return Hardware(True, driver, frozenset({capability}))


@pytest.mark.parametrize(
    ("model", "driver", "kernels", "chosen"),
    [
        ("H100", 580, "2.14.1", "2.14.1"),
        ("H100", 550, "2.14.1", "2.14.1+cu126"),
        ("V100", 580, "2.13.0", "2.13.0+cu126"),
        ("V100", 535, "2.9.1", "2.9.1"),
        ("P100", 535, "2.9.1", "2.9.1+cu126"),
        ("P100", 535, "2.4.0", "2.4.0"),
        ("V100", 580, "2.16.0", "2.14.1+cu126"),
        ("B200", 570, "2.11.0", "2.11.0+cu128"),
        ("B200", 570, "2.13.0", "2.11.0+cu128"),
        ("B200", 580, "2.7.1", "2.7.1+cu128"),
        ("T4", 470, "2.13.0", "2.7.1+cu118"),
        ("A100/2", 535, "2.13.0", "2.13.0+cu126"),
    ],
)
def test_torchs_build_suits_the_gpu_and_its_driver(smi, model, driver, kernels, chosen):
    smi.install(model, driver=driver)
    builds = best(Hardware.find((), os.environ), {"torch": kernels})
    version, _, tag = chosen.partition("+")
    assert builds.pins == {"torch": chosen}
    assert builds.lines == ([f"--extra-index-url {TORCH_INDEX}{tag}"] if tag else [])
    assert bool(builds.warnings) == (version != kernels)


def test_only_the_nodes_own_gpus_count_and_without_any_the_jobs_models_do(smi):
    smi.install("P100", "H100")
    assert Hardware.find(("gpu",), {"CUDA_VISIBLE_DEVICES": "1"}) == gpu(90, 580)
    smi.install()
    assert Hardware.find(("A100-80GB",), {}) == gpu(80, None)
    assert best(Hardware.find(("gpu",), {}), {"torch": "2.13.0"}).pins == {"torch": "2.13.0+cu126"}
    assert best(Hardware.find(("B200",), {}), {"torch": "2.13.0"}).pins == {"torch": "2.13.0"}
    assert best(Hardware.find(("TPU-V5E",), {}), {"jax": "0.10.2"}, main="jax").lines == ["jax[tpu]"]
    assert best(Hardware.find((), {}), {"jax": "0.10.2"}, main="jax").lines == []


def test_torchs_companions_follow_it():
    pins = {"torch": "2.13.0", "torchvision": "0.28.0"}
    assert best(gpu(70, 580), pins).pins == {"torch": "2.13.0+cu126", "torchvision": "0.28.0+cu126"}
    earlier = best(gpu(70, 580), {"torch": "2.16.0", "torchvision": "0.31.0"})
    assert earlier.relaxed == {"torchvision"} and "torchvision<0.30" in earlier.constraints


@pytest.mark.parametrize(
    ("line", "constraint"),
    [
        ("torch==2.12.1", "torch==2.12.1+cu126"),
        ("torch>=2", "torch<=2.14.1"),
        ("lightning", "torch<=2.14.1"),
        ("torch==2.12.1+cu130", None),
        ("torch==2.12.1 --hash=sha256:0", None),
        (f"-i {TORCH_INDEX}cu128", None),
    ],
)
def test_what_was_asked_for_gets_a_suitable_build_unless_it_names_one(line, constraint):
    assert best(gpu(70, 580), {}, line).constraints[:1] == ([constraint] if constraint else [])


def test_an_environment_has_one_major_version_of_cuda():
    torch, jax, tensorflow = {"torch": "2.13.0"}, {"jax": "0.10.2"}, {"tensorflow-cpu": "2.22.1"}
    new, cu126 = gpu(90, 580), f"--extra-index-url {TORCH_INDEX}cu126"
    assert best(new, torch | jax, main="jax").lines == ["jax[cuda13]"]
    assert best(gpu(90, 550), torch | jax, main="jax").lines == [cu126, "jax[cuda12]"]
    assert best(new, torch | {"jax": "0.6.2"}).lines == [cu126, "jax[cuda12]"]
    image = {"torch": "2.13.0", "nvidia-nccl-cu13": "2.29.7"}
    assert best(new, torch | jax, present=image, kept=torch).lines == ["jax[cuda13]"]

    for_torch, for_tensorflow = (best(new, torch | tensorflow, main=each) for each in ("torch", "tensorflow"))
    assert for_torch.lines == [] and "TensorFlow gets no GPU libraries" in for_torch.warnings[0]
    assert for_tensorflow.pins == {"torch": "2.13.0+cpu", "tensorflow": "2.22.1"}
    assert "tensorflow[and-cuda]" in for_tensorflow.lines


@pytest.mark.slow
def test_an_image_is_built_for_the_jobs_gpus_and_serves_the_nodes_that_it_suits(
    project, tmp_path, index, smi
):
    """The builder has no GPU, and its base has the CPU build of the kernel's torch."""
    write("train.py", "import torch, jax")
    command("export", "job", "train.py", "--format", "docker", "--accelerator", "A100")
    environment = Path("job/environment").absolute()
    pins = Launch.read(environment / "launch.json").packages.pins
    torch, plugins = pins["torch"], {f"cuda{major}": f"plugin{major}" for major in (12, 13)}
    for name, version in {**pins, **dict.fromkeys(plugins.values(), "1")}.items():
        build_wheel(index, name, version, extras=plugins if name == "jax" else {})
    legacy = build_wheel(index, "torch", f"{torch}+cu126")
    node = make_environment(tmp_path / "node", build_wheel(tmp_path, "torch", f"{torch}+cpu"))
    [site] = tmp_path.glob("node/lib/*/site-packages")
    (site / "pip").symlink_to(Path(__import__("pip").__file__).parent)  # quicker than ensurepip

    def provide():
        arguments = [environment / "lib", "packages", environment / "launch.json", "answer.json"]
        subprocess.run([node, *arguments], check=True)
        python = Path(json.loads(Path("answer.json").read_text())["python"])
        found = python.parents[1].glob("lib/*/site-packages/*.dist-info")
        return python, {path.stem for path in found if path.name.startswith(("torch", "plugin"))}

    baked, installed = provide()
    assert installed == {f"torch-{torch}+cu126", "plugin12-1"}
    legacy.unlink()
    smi.install("A100", driver=580)
    assert provide()[0] == baked
    smi.install("B200", driver=580)
    assert provide()[1] == {f"torch-{torch}", "plugin13-1"}


@pytest.mark.slow
def test_another_build_is_never_taken_for_the_one_that_pip_cannot_reach(tmp_path, index, smi):
    smi.install("V100")
    build_wheel(index, "torch", "2.12.0")
    launch = write(
        tmp_path / "launch.json", Launch("", "none", (), packages=Packages({"torch": "2.12.0"})).to_json()
    )
    code = (
        "import sys, pathlib, jupyter_dtrain.runtime.setup.packages as p;"
        " p.main(*map(pathlib.Path, sys.argv[1:]))"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path, launch, tmp_path / "answer.json"], check=True)
    assert "need torch's cu126 build" in json.loads((tmp_path / "answer.json").read_text())["error"]
    assert not list(Path(os.environ["DTRAIN_CACHE"]).glob("environments/*/versions.json"))

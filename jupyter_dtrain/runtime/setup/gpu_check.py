"""Checks that a framework can compute on the GPUs that a node was given.

The agent runs this in a separate process. In a rank it would start CUDA before the code could fork or
configure its framework.
"""

from __future__ import annotations

import os
import signal
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

from ..system.gpus import Gpus
from .builds import TORCH_INDEX

_TIMEOUT = 600  # seconds; a framework may first compile its kernels for a newer GPU
_NO_GPU = (
    "nvidia-smi shows no GPU there. A container needs them passed in, as by `docker run --gpus all`, and "
    "a machine needs NVIDIA's driver. To run on the CPU, give --accelerator none."
)
_FIXES = {
    "torch": (
        "Use an --image or --python whose torch suits that, or add --pip torch==VERSION, and the node "
        f"installs a build that does. {TORCH_INDEX} has each release's builds."
    ),
    "jax": "Add --pip 'jax[cuda12]', which needs driver 525 or later, or use an --image that has it.",
    "tensorflow": (
        "Add --pip 'tensorflow[and-cuda]', which needs driver 525 or later, in place of tensorflow-cpu, "
        "or use an --image that has it."
    ),
}


def main(framework: str, count: int, error_file: Path) -> None:
    """Writes the cause and, on a second line, the fix to `error_file`, unless `count` GPUs work."""
    signal.alarm(_TIMEOUT)
    # JAX and TensorFlow would otherwise take nearly all GPU memory, some of which the kernel may hold.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", TF_FORCE_GPU_ALLOW_GROWTH="true")
    if not find_spec(framework):  # the code may not need the framework, or may install it itself
        return
    with warnings.catch_warnings(record=True) as warned:  # torch gives its reason in a warning
        try:
            found = _CHECKS[framework]()
            cause = "" if found >= count else f"it finds {found or 'none'}"
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
    if cause:
        reasons = [cause, *(str(each.message) for each in warned if "CUDA" in str(each.message))]
        summary = ". ".join(reason.strip().partition("\n")[0].rstrip(".")[:300] for reason in reasons[:2])
        error_file.write_text(f"{summary}\n{_fix(framework)}", encoding="utf-8")


def _fix(framework: str) -> str:
    gpus = Gpus(os.environ)
    if not (visible := gpus.visible()):
        return _NO_GPU
    version = getattr(sys.modules.get(framework), "__version__", "")
    facts = f"The node has {visible[0].model} with driver {gpus.driver()}, and {framework} {version}"
    return f"{facts.rstrip()}. {_FIXES[framework]} If another framework computes, name it with --framework."


def _torch() -> int:
    import torch

    if not (torch.version.cuda or torch.version.hip):
        raise RuntimeError("this build of torch is for CPUs only")
    torch.cuda.init()
    count = torch.cuda.device_count()
    for index in {torch.cuda.get_device_name(index): index for index in range(count)}.values():
        ones = torch.ones(2, 2, device=f"cuda:{index}")
        (ones @ ones).sum().item()
    return int(count)


def _jax() -> int:
    import jax

    devices = jax.devices("gpu")
    ones = jax.device_put(jax.numpy.ones((2, 2)), devices[0])
    (ones @ ones).block_until_ready()
    return len(devices)


def _tensorflow() -> int:
    import tensorflow

    if count := len(tensorflow.config.list_physical_devices("GPU")):
        tensorflow.config.set_soft_device_placement(False)
        with tensorflow.device("/GPU:0"):
            ones = tensorflow.ones((2, 2))
            tensorflow.matmul(ones, ones).numpy()
    return count


_CHECKS = {"torch": _torch, "jax": _jax, "tensorflow": _tensorflow}

if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
    os._exit(0)  # a crash in a framework's exit handlers says nothing of the GPUs

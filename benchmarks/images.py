"""After a one-line edit of a job that holds a 1 GiB model: the push of its image, beside `crane append`."""

import os
import statistics
import sys
import tarfile
from pathlib import Path

import numpy

from jupyter_dtrain import capture, context
from jupyter_dtrain.images.publishing import publish
from jupyter_dtrain.runtime.protocol.launch import Packages
from jupyter_dtrain.spec.layers import Layer
from jupyter_dtrain.store.store import JobStore
from jupyter_dtrain.submission.build_image import for_an_image
from jupyter_dtrain.submission.config import make_config
from jupyter_dtrain.submission.export import write_runnable
from jupyter_dtrain.submission.plan import make_plan
from tests.images.front import front
from tests.standins.registry import crane, isolated_environment, push_base, registry

from .common import report, scratch, seconds

ROUNDS = 7
TENSORS, TENSOR_BYTES = 32, 32 << 20


def pack(model: list[numpy.ndarray], edit: int, repository: str) -> Path:
    namespace = {"__name__": "__main__", "model": model}
    config = for_an_image(make_config(Layer({"image-repo": repository}), (), namespace, []))
    cell = capture.Cell(f"print(len(model), {edit})")
    plan = make_plan(JobStore(), cell, config, context.origin(), namespace)
    write_runnable(plan, bundle := Path(f"bundle-{edit}").absolute(), Path("blobs"), None)
    return bundle


def main() -> bool:
    model = [numpy.random.default_rng(seed).random(TENSOR_BYTES // 4, "f") for seed in range(TENSORS)]
    with scratch(), registry() as host, front(host) as counter:
        os.environ.update(isolated_environment(Path.cwd().parent))
        repository = f"{host}/job"
        push_base(f"{host}/base")

        def push(bundle: Path, host: str = host) -> str:
            places = {"base": f"{host}/base", "repository": f"{host}/job"}
            return publish(bundle, Packages(), cache=Path("cache"), **places)

        bundle = pack(model, 0, repository)
        print(f"{'first push of 1 GiB':<30}{seconds(lambda: push(bundle)):.1f} s")
        with_model, ours, theirs = push(bundle), [], []
        for edit in range(1, ROUNDS + 1):
            bundle = pack(model, edit, repository)
            ours.append(seconds(lambda bundle=bundle: push(bundle)))
            # crane is handed the edit ready made, and an image that has the model already.
            with tarfile.open("edit.tar", "w") as layer:
                layer.add(bundle / "cells", "opt/dtrain/job/cells")
            append = ["append", "--base", with_model, "--new_layer", "edit.tar", "--new_tag", repository]
            theirs.append(seconds(lambda append=append: crane(*append)))
        push(pack(model, ROUNDS + 1, repository), counter.host)

    push_time, crane_time = statistics.median(ours), statistics.median(theirs)
    figures = f"{push_time:.3f} s, crane append {crane_time:.3f} s: {push_time / crane_time:.2f} ×"
    quick = report("push after an edit", figures, "≤ 2 ×", push_time <= 2 * crane_time)
    small = report("uploaded", f"{counter.uploaded / 1000:.1f} kB", "< 100 kB", counter.uploaded < 100_000)
    return quick and small


if __name__ == "__main__":
    sys.exit(not main())

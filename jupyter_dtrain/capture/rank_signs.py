"""Finds signs that a program knows about ranks, or leaves them to a library, and so is not distributed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence, Set

from .code.env_reads import Reads
from .collector import Collector

# Each pattern matches the start of a dotted name that the code or a value uses. An import alone is no use.
_LIBRARY_NAMES = (
    r"jupyter_dtrain\.(runtime\.rank\.helpers\.)?(rank|local_rank|world_size|is_primary)",
    r"torch\.distributed|torch\.nn\.parallel\.distributed|torch_xla",
    r".*\.(DistributedDataParallel|Distributed\w*Sampler|init_distributed(_mode|_device)?)",
    r"(\w*transformers|trl|setfit|adapters|optimum|unsloth)\.(.*\.)?\w*(Trainer|TrainingArguments)",
    r"(trl\.(.*\.)?\w+Config|sentence_transformers\..*\.fit)",
    r"accelerate\.(.*\.)?(Accelerator|AcceleratorState|PartialState)",
    r"\w*lightning\w*\.(.*\.)?(Trainer|Fabric|LightningCLI|rank_zero_only)",
    r"(ignite|fastai|monai\.utils|timm\.utils)\.dist(ributed)?|apex\.parallel|mmengine\.(dist|runner)",
    r"deepspeed|horovod|mpi4py|composer|fairscale|colossalai|megatron|nemo|speechbrain|detectron2\.engine",
    r"ultralytics\..*\.train|catalyst\.(dl|runners)|torchtnt|pytorch_accelerated",
    # These share out their data by the rank's variables.
    r"webdataset\.(.*\.)?(WebDataset|split_by_node)|(streaming|litdata)\.(.*\.)?Streaming\w+",
)
_LIBRARY_NAME = re.compile(rf"({'|'.join(_LIBRARY_NAMES)})\b")
_VARIABLE = re.compile(
    r"((LOCAL|GLOBAL|GROUP|ROLE|NODE)_)?(RANK|WORLD_SIZE)|NNODES|DTRAIN_((LOCAL_)?RANK|WORLD_SIZE|NODE|ROLE)"
    r"|SLURM_(PROCID|LOCALID|NODEID|NTASKS)|(OMPI_COMM_WORLD|PMIX?)_(LOCAL_)?(RANK|SIZE)|CLUSTER_SPEC"
    r"|DTRAIN_NODES|MASTER_(ADDR|PORT)|JOB_COMPLETION_INDEX|SM_(CURRENT_HOST|HOSTS)"
)
_USES_TRAINER = re.compile(r"uses (\w*transformers|trl|\w*lightning)\..*(Trainer|Arguments|Config|CLI)")
_USES_LIBRARY = re.compile(rf"{_USES_TRAINER.pattern}|uses (accelerate\..*Accelerator|\w*lightning.*Fabric)")
# The attributes by which those libraries tell a rank which one it is.
_RANK_NUMBER = re.compile(r"(global|local|node)_rank|(local_)?process_index|split_between_processes")
_IS_FIRST_RANK = re.compile(r"is_global_zero|is_\w+_process_zero|(is|on)_\w*main_process|should_save")
_LAUNCHER = re.compile(r"torchrun|accelerate launch|deepspeed --|\S*python\S* -m torch\.distributed")


def starts_alike(signs: Sequence[str], words: Set[str]) -> bool:
    """Returns whether the code leaves its ranks to a library that trains, and so needs one random state."""
    # A loop that only generates, or that reads its rank, may rely on states that differ.
    has_plain_loop = "backward" in words and not any(map(_RANK_NUMBER.fullmatch, words))
    return bool(signs) and all(map((_USES_LIBRARY if has_plain_loop else _USES_TRAINER).fullmatch, signs))


def ignores_ranks(signs: Sequence[str], words: Set[str]) -> bool:
    """Returns whether the code `starts_alike`, and never asks its library which rank it is."""
    asks = any(_RANK_NUMBER.fullmatch(word) or _IS_FIRST_RANK.fullmatch(word) for word in words)
    return starts_alike(signs, words) and not asks


def rank_signs(collector: Collector) -> Iterator[str]:
    """Yields what the code does that shows such knowledge, as in "uses torch.distributed"."""
    # The second search is slower, and leaves out a distance called `dist`.
    used = collector.unshadowed_references() if any(map(_LIBRARY_NAME.match, collector.references)) else set()
    own = collector.modules.locations
    found = (_LIBRARY_NAME.match(name) for name in used if name.partition(".")[0] not in own)
    for name in sorted({match[0] for match in found if match}, key=lambda name: (len(name), name)):
        yield f"uses {name.removeprefix('jupyter_').replace('.runtime.rank.helpers', '')}"
    if any(name.startswith("keras.") for name in collector.references) and "fit" in collector.words_in_code:
        yield "uses Keras's fit"

    reads = Reads()
    for tree, _ in collector.trees:
        reads.add_code(tree)
    # Where a variable's name is computed, any string may be that name.
    is_computed = "*" in reads.patterns or any(
        it.value is os.environ for it in collector.values.entries.values()
    )
    names = reads.names | ({*reads.words, *collector.sender.texts} if is_computed else set())
    yield from (f"reads {name}" for name in sorted(filter(_VARIABLE.fullmatch, names)))

    if "torch" in collector.packages_of_commands or any(map(_LAUNCHER.match, collector.words_in_code)):
        yield "runs torch in another process"

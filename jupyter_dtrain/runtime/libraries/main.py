"""Adapts each training library when the job imports it."""

from __future__ import annotations

import functools
from contextlib import suppress
from importlib import import_module
from types import ModuleType

from ..system.import_hooks import when_imported
from . import rank_use

# A library's module, and the function of this package that is called with it. Functions are given by name, so
# that a job loads none for a library that it doesn't use. Those of one module run in this order.
_ADAPTERS = (
    ("accelerate.state", "worlds.huggingface.adapt_state"),
    ("accelerate.accelerator", "worlds.huggingface.adapt_accelerator"),
    ("transformers.training_args", "worlds.huggingface.adapt_arguments"),
    ("transformers.trainer", "worlds.huggingface.adapt_trainer"),
    ("transformers.trainer", "curves.huggingface.adapt"),
    ("transformers.trainer", "resuming.trainer.adapt"),
    ("transformers.integrations.integration_utils", "curves.huggingface.mute_tensorboard"),
    ("lightning.pytorch", "worlds.lightning.adapt"),
    ("lightning.pytorch", "curves.lightning.adapt"),
    ("lightning.pytorch", "resuming.lightning.adapt"),
    ("lightning.fabric", "worlds.lightning.adapt_fabric"),
    ("lightning.fabric", "curves.lightning.adapt_fabric"),
    ("keras.src.callbacks", "curves.keras.adapt"),
    ("xgboost.callback", "curves.xgboost.adapt"),
    ("torch.utils.tensorboard.writer", "curves.tensorboard.adapt"),
    ("tensorboard.summary.v2", "curves.tensorboard.adapt_tensorflow"),
    ("tensorflow.python.ops.summary_ops_v2", "curves.tensorboard.note_tensorflow_folders"),
)
# The same module in another package.
_COPIES = {
    "lightning.pytorch": "pytorch_lightning",
    "lightning.fabric": "lightning_fabric",
    "keras.src.callbacks": "tf_keras.src.callbacks",
    "torch.utils.tensorboard.writer": "tensorboardX.writer",
}


def start(*, ignores_ranks: bool = False) -> None:
    """Registers the adapters, in a rank or in a Python that it starts, such as a command's script."""
    rank_use.ignores_ranks = ignores_ranks
    for library, adapter in _ADAPTERS:
        for name in {library, _COPIES.get(library, library)}:
            when_imported(name, functools.partial(_adapt, adapter))


def _adapt(adapter: str, library: ModuleType) -> None:
    file, _, function = adapter.rpartition(".")
    with suppress(AttributeError, ImportError):  # this version of the library lacks what is adapted
        getattr(import_module(f".{file}", __package__), function)(library)

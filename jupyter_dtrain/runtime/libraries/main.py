"""Adapts each training library when the job imports it."""

from __future__ import annotations

import functools
from contextlib import suppress
from importlib import import_module
from types import ModuleType

from ..system.import_hooks import when_imported

# A library's module, and the function of this package that is called with it. Functions are given by name, so
# that a job loads none for a library that it doesn't use. Those of one module run in this order.
_ADAPTERS: tuple[tuple[str, str], ...] = (
    # Worlds
    ("accelerate.state", "worlds.huggingface.adapt_state"),
    ("accelerate.accelerator", "worlds.huggingface.adapt_accelerator"),
    ("transformers.training_args", "worlds.huggingface.adapt_arguments"),
    ("transformers.trainer", "worlds.huggingface.adapt_trainer"),
    ("lightning.pytorch.trainer.trainer", "worlds.lightning.adapt_trainer"),
    ("lightning.pytorch.trainer.call", "worlds.lightning.adapt_setup"),
    ("lightning.pytorch.core.module", "worlds.lightning.adapt_module"),
    ("lightning.fabric.fabric", "worlds.lightning.adapt_fabric"),
    ("pytorch_lightning.trainer.trainer", "worlds.lightning.adapt_trainer"),
    ("pytorch_lightning.trainer.call", "worlds.lightning.adapt_setup"),
    ("pytorch_lightning.core.module", "worlds.lightning.adapt_module"),
    ("lightning_fabric.fabric", "worlds.lightning.adapt_fabric"),
    # Curves
    ("transformers.trainer", "curves.huggingface.adapt"),
    ("transformers.integrations.integration_utils", "curves.huggingface.mute_tensorboard"),
    ("lightning.pytorch.trainer.connectors.logger_connector.logger_connector", "curves.lightning.adapt"),
    ("pytorch_lightning.trainer.connectors.logger_connector.logger_connector", "curves.lightning.adapt"),
    ("lightning.fabric.fabric", "curves.lightning.adapt_fabric"),
    ("lightning_fabric.fabric", "curves.lightning.adapt_fabric"),
    ("lightning.fabric.loggers", "curves.lightning.adapt_loggers"),
    ("lightning_fabric.loggers", "curves.lightning.adapt_loggers"),
    ("keras.src.callbacks", "curves.keras.adapt"),
    ("tf_keras.src.callbacks", "curves.keras.adapt"),
    ("xgboost.callback", "curves.xgboost.adapt"),
    ("torch.utils.tensorboard.writer", "curves.tensorboard.adapt"),
    ("tensorboardX.writer", "curves.tensorboard.adapt"),
    ("tensorboard.summary.v2", "curves.tensorboard.adapt_tensorflow"),
    ("tensorflow.python.ops.summary_ops_v2", "curves.tensorboard.note_tensorflow_folders"),
    # Checkpoints
    ("transformers.trainer", "resuming.trainer.adapt"),
    ("lightning.pytorch", "resuming.lightning.adapt"),
    ("pytorch_lightning", "resuming.lightning.adapt"),
)


def start() -> None:
    """Runs in each rank, and in each Python that trains for it: a spawned rank, or a command's script."""
    for library, adapter in _ADAPTERS:
        when_imported(library, functools.partial(_adapt, adapter))


def _adapt(adapter: str, library: ModuleType) -> None:
    file, _, function = adapter.rpartition(".")
    with suppress(AttributeError, ImportError):  # this version of the library lacks what is adapted
        getattr(import_module(f".{file}", __package__), function)(library)

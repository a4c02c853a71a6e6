"""Libraries whose own pickles rely on something that only this process has: a registry, or a cache file."""

from __future__ import annotations

import re
import sys
from contextlib import suppress
from types import FunctionType
from typing import TYPE_CHECKING, Any

from .parts import Invoke, Reduction, look_up

if TYPE_CHECKING:
    from .sender import Sender


def reduce_mapped_table(sender: Sender, table: Any) -> Reduction:
    """A Hugging Face dataset's own pickle holds only the path of its cache file."""
    return look_up("datasets.table", "InMemoryTable"), (table.table,)


def reduce_keras_object(sender: Sender, saveable: Any) -> Reduction:
    """Keras pickles an archive that has only the names of custom layers and functions."""
    import zipfile

    load, (archive,) = saveable.__reduce__()
    with zipfile.ZipFile(archive) as opened:
        names = set(re.findall(r'"([\w>]+)"', opened.read("config.json").decode()))
    keras = sys.modules["keras"]
    layers = saveable._flatten_layers() if isinstance(saveable, keras.Layer) else [saveable]
    known = {**sender.namespace, **{type(layer).__name__: type(layer) for layer in layers}}
    known.update(keras.saving.get_custom_objects())
    custom = {
        name: known[name]
        for name in sorted(names & known.keys())
        if isinstance(known[name], (type, FunctionType)) and not known[name].__module__.startswith("keras.")
    }
    archive.seek(0)
    return _load_keras_object, (custom, load, archive)


def registration_of(cls: type) -> Invoke | None:
    """What a class decorator told JAX."""
    entry = getattr(sys.modules.get("jax._src.tree_util"), "_registry", {}).get(cls)
    return entry and Invoke(_register_pytree, cls, entry.to_iter, entry.from_iter)


def _load_keras_object(custom: dict[str, Any], load: Any, archive: Any) -> Any:
    with look_up("keras", "saving.custom_object_scope")(custom):
        return load(archive)


def _register_pytree(cls: type, flatten: Any, unflatten: Any) -> None:
    with suppress(ValueError):  # a base class has done it
        look_up("jax", "tree_util.register_pytree_node")(cls, flatten, unflatten)

"""Reports the scalars that code writes for TensorBoard: with torch, tensorboardX or `tf.summary`."""

from __future__ import annotations

import os
import sys
import weakref
from contextlib import suppress
from typing import Any

from ...protocol.events import FROM_WRITER
from ..wrapping import around, listen
from .reporting import are_writers_muted, mute_writers, report

_first_folders: dict[str, str] = {}  # by tag: the folder of the first writer that was given it
_tensorflow_folders: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()  # by writer


def adapt(module: Any) -> None:
    listen(module.SummaryWriter, "add_scalar", after=_on_scalar)
    listen(module.SummaryWriter, "add_scalars", after=_on_scalars)
    mute_writers(module.SummaryWriter, "add_hparams")  # it repeats results in a new folder


def adapt_tensorflow(summary: Any) -> None:
    around(summary, "scalar")(_write_scalar)
    summary.scalar.autograph_info__ = None  # or `tf.function` rewrites the wrapper


def _write_scalar(original: Any, name: str, data: Any, step: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Calls `tf.summary.scalar`, and reports the value if it was written."""
    is_written = original(name, data, step, *args, **kwargs)
    with suppress(Exception):
        tf = sys.modules["tensorflow"]
        if tf.executing_eagerly() and is_written:  # a traced function has no values yet
            scope = tf.get_current_name_scope()
            at = tf.summary.experimental.get_step() if step is None else step
            _report(_tensorflow_folder(), _eager(at), {f"{scope}/{name}" if scope else name: _eager(data)})
    return is_written


def _eager(value: Any) -> Any:
    return value.numpy() if hasattr(value, "numpy") else value


def note_tensorflow_folders(operations: Any) -> None:
    """Notes the folder of each of TensorFlow's writers, since a writer doesn't keep it."""

    def note(writer: Any, create_fn: Any, init_op_fn: Any, *_: Any, **__: Any) -> None:
        _tensorflow_folders[writer] = os.fsdecode(_eager(init_op_fn.keywords["logdir"]))

    listen(operations._ResourceSummaryWriter, "__init__", after=note)


def _tensorflow_folder() -> str:
    with suppress(AttributeError, KeyError):
        return _tensorflow_folders[sys.modules["tensorflow.python.ops.summary_ops_v2"]._summary_state.writer]
    return ""


def _on_scalar(writer: Any, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any) -> None:
    _report(_folder(writer), global_step, {tag: scalar_value})


def _on_scalars(
    writer: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *_: Any, **__: Any
) -> None:
    _report(
        _folder(writer), global_step, {f"{main_tag}/{tag}": each for tag, each in tag_scalar_dict.items()}
    )


def _folder(writer: Any) -> str:
    return str(getattr(writer, "log_dir", None) or getattr(writer, "logdir", ""))


def _report(folder: str, step: Any, values: dict[str, Any]) -> None:
    """Reports scalars. A tag that goes to several folders is named after each, as in `val/loss`.

    The first folder's values keep the plain tag, since some were already sent under it. The report's
    `renamed` gives their full name.
    """
    if are_writers_muted():
        return
    folder, named, renamed = os.path.abspath(folder), {}, {}
    for tag, value in values.items():
        first = _first_folders.setdefault(tag, folder)
        if first == folder:
            named[tag] = value
        else:
            parent = os.path.commonpath([first, folder])
            # If one folder holds the other, the inner one's name is enough, unless it came first.
            named[_within(parent if parent != folder else os.path.dirname(parent), folder, tag)] = value
            renamed[tag] = _within(parent, first, tag)
    report(step, named, FROM_WRITER, renamed)


def _within(parent: str, folder: str, tag: str) -> str:
    return tag if folder == parent else f"{os.path.relpath(folder, parent)}/{tag}"

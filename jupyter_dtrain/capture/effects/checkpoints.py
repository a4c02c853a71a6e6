"""Predicts whether a retry would find a checkpoint to go on from, and if not, says what to write."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Mapping, Set
from typing import Any, NamedTuple

from ...runtime.protocol.launch import CHECKPOINTS
from ...runtime.protocol.output_paths import OUTPUT_NAME, OUTPUT_VARIABLE
from ..code.ast_helpers import arguments_of, called_name
from ..collector import Collector
from .aliases import Aliases, CodeScope

Settings = Mapping[str, object]  # the keywords of one call, or the attributes of one object

_HELPER = re.compile(r"jupyter_dtrain\.(.*\.)?(checkpoint|checkpoint_dir|output_dir)")
_TRAINER = re.compile(r"(transformers|trl|sentence_transformers|unsloth|optimum|adapters)\.(.*\.)?\w*Trainer")
_LIGHTNING = re.compile(r"(pytorch_)?lightning\.(.*\.)?(Trainer|LightningCLI)")
_SAVES = re.compile(r"(\w*_)?(save|dump)\w*|ModelCheckpoint")
_LOADS = re.compile(r"(\w*_)?(load|restore|resume)\w*|from_pretrained|latest_checkpoint")
_SAVES_AND_LOADS = ("BackupAndRestore", "CheckpointManager", "RunConfig")
_UNKNOWN = object()


class Resuming(NamedTuple):
    why_not: str = ""  # the cause and the fix, if a retry would start over
    is_by_library: bool = False  # only `Trainer` or Lightning saves what is resumed


def predict_resuming(
    aliases: Aliases, collector: Collector, instances: Mapping[str, list[Any]], given: Set[str]
) -> Resuming:
    """Returns how a retry would resume. `given` holds the job's arguments and the values of its variables."""
    references = collector.references
    calls = [(node, scope) for node, scope in aliases.nodes if isinstance(node, ast.Call)]
    names = {called_name(call) for call, _ in calls}
    causes = []  # one for each library, and "" if it resumes
    has_trainer = any(map(_TRAINER.fullmatch, references))
    if has_trainer and "hyperparameter_search" in names:
        return Resuming("the trials of `hyperparameter_search` are not resumed. Use a sweep.")
    if has_trainer and "train" in collector.words_in_code:
        causes.append(_of_trainer(aliases, instances))
    if any(map(_LIGHTNING.fullmatch, references)):
        saves_in_hook = any(called_name(call) == "save_checkpoint" and scope.owner for call, scope in calls)
        causes.append("" if saves_in_hook else _of_lightning(aliases, instances))
    # The folder proves nothing if it is only for a library that saves nothing.
    may_use_folder = not _common_cause(causes) or any(map(_LOADS.fullmatch, names))
    if may_use_folder and _names_checkpoint_folder(collector, given):
        return Resuming()
    if _uses_lasting_place(aliases, collector, calls, given):
        return Resuming()
    if causes:
        return Resuming(_common_cause(causes), is_by_library=not all(causes))
    saves = any(map(_SAVES.fullmatch, names - {"savefig", "dumps"}))
    cause = "it gets none of the files that the code saves" if saves else "the code saves no checkpoint"
    return Resuming(f"{cause}. Save into dtrain.checkpoint_dir(), and load from there if it has a file.")


def _of_trainer(aliases: Aliases, instances: Mapping[str, list[Any]]) -> str:
    def cause(settings: Settings) -> str:
        if settings.get("save_strategy") == "no":
            return '`Trainer` saves no checkpoint. Write save_strategy="epoch", or "steps" with save_steps.'
        if settings.get("save_only_model") is True:
            return "`Trainer` saves only the weights. Remove save_only_model=True."
        return ""

    keys = ("save_strategy", "save_only_model")
    found = [*_settings_in(aliases, "TrainingArguments", keys), *map(vars, instances["TrainingArguments"])]
    return _common_cause([cause(each) for each in found]) if not _assigns(aliases, keys) else ""


def _of_lightning(aliases: Aliases, instances: Mapping[str, list[Any]]) -> str:
    def of_trainer(settings: Settings) -> str:
        if settings.get("enable_checkpointing") is False:
            return "Lightning saves no checkpoint. Remove enable_checkpointing=False."
        if settings.get("barebones") is True:
            return "Lightning saves no checkpoint. Remove barebones=True."
        return ""

    def of_callback(settings: Settings) -> str:
        if settings.get("save_weights_only") is True:
            return "Lightning saves only the weights. Remove save_weights_only=True."
        if settings.get("save_top_k") == 0 and not settings.get("save_last"):
            return "Lightning saves no checkpoint. Give ModelCheckpoint save_last=True."
        return ""

    trainers = _settings_in(aliases, "Trainer", ("enable_checkpointing", "barebones"))
    callbacks = [*_settings_in(aliases, "ModelCheckpoint", ()), *map(vars, instances["ModelCheckpoint"])]
    return _common_cause([*map(of_trainer, trainers)]) or _common_cause([*map(of_callback, callbacks)])


def _common_cause(causes: list[str]) -> str:
    return causes[0] if causes and all(causes) else ""


def _assigns(aliases: Aliases, names: tuple[str, ...]) -> bool:
    attributes = (node for node, _ in aliases.nodes if isinstance(node, ast.Attribute))
    return any(each.attr in names and isinstance(each.ctx, ast.Store) for each in attributes)


def _settings_in(aliases: Aliases, class_name: str, keys: tuple[str, ...]) -> Iterator[Settings]:
    """Yields the keywords of each call that makes such an object, or that has one of the `keys`."""
    for node, scope in aliases.nodes:
        if isinstance(node, ast.Call):
            settings = {each.arg: _value_of(each.value, aliases, scope) for each in node.keywords if each.arg}
            spread = [each.value for each in node.keywords if not each.arg]
            for given in aliases.all_of(spread, scope).values():  # a dictionary of the kernel's
                settings |= given if type(given) is dict else {}
            # What is spread may come from a dictionary in the code, which is yielded by itself.
            makes_one = called_name(node).endswith(class_name) and not (spread and keys)
            if makes_one or settings.keys() & keys:
                yield settings
        elif isinstance(node, ast.Dict):
            names = (key.value if isinstance(key, ast.Constant) else None for key in node.keys)
            pairs = zip(names, node.values, strict=True)
            if settings := {
                str(name): _value_of(each, aliases, scope) for name, each in pairs if name in keys
            }:
                yield settings


def _value_of(node: ast.expr, aliases: Aliases, scope: CodeScope) -> object:
    """Returns the constant that an expression surely is, or else `_UNKNOWN`."""
    match node:
        case ast.Constant(value):
            return value
        case ast.Attribute(attr="NO"):
            return "no"
        case ast.Name(name) if name not in scope.local and type(scope.namespace.get(name)) is bool:
            return scope.namespace[name]
    texts = set(aliases.texts(node, scope))
    return texts.pop() if len(texts) == 1 else _UNKNOWN


def _names_checkpoint_folder(collector: Collector, texts: Set[str]) -> bool:
    helpers = {found[2] for found in map(_HELPER.fullmatch, collector.references) if found}
    texts = {*texts, *collector.words_in_code, *collector.sender.texts, *collector.sender.rebased.values()}
    has_output = "output_dir" in helpers or any(
        OUTPUT_NAME in each or each == OUTPUT_VARIABLE for each in texts
    )
    is_named = has_output and any(CHECKPOINTS in each.split("/") for each in texts)
    return is_named or bool(helpers - {"output_dir"}) or "AIP_CHECKPOINT_DIR" in texts


def _uses_lasting_place(
    aliases: Aliases, collector: Collector, calls: list[tuple[ast.Call, CodeScope]], texts: Set[str]
) -> bool:
    """Tells whether the code saves and loads outside the job's folder, as in a bucket or on a shared disk."""
    mounts = tuple(map(str, collector.files.external_paths))
    own = tuple(collector.files.literals)

    def lasts(text: str) -> bool:
        return "://" in text or (text.startswith(("/", "~", *mounts)) and not text.startswith(own))

    def has_lasting_place(call: ast.Call, scope: CodeScope) -> bool:
        places = [text for each in arguments_of(call) for text in aliases.texts(each, scope)]
        is_known = any(re.search(r"\w", each) and each[0] != "*" for each in places)
        return any(map(lasts, places if is_known else texts | opened))

    opened = {
        text
        for call, scope in calls
        if called_name(call) == "open"
        for text in aliases.texts(call.args[0] if call.args else None, scope)
    }
    names = {
        called_name(call) for call, scope in calls if _moves_state(call) and has_lasting_place(call, scope)
    }
    saves_and_loads = any(map(_SAVES.fullmatch, names)) and any(map(_LOADS.fullmatch, names))
    return saves_and_loads or not names.isdisjoint(_SAVES_AND_LOADS)


def _moves_state(call: ast.Call) -> bool:
    name = called_name(call)
    is_data = name in ("load_dataset", "load_from_disk", "loadtxt", "load_dotenv", "load_state_dict")
    return not is_data and bool(_SAVES.fullmatch(name) or _LOADS.fullmatch(name) or name in _SAVES_AND_LOADS)

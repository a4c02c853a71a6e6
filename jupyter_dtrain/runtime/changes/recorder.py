"""Saves a rank's results: on rank 0 all that the code has changed, and on the others what --pull names."""

from __future__ import annotations

import ast
import contextlib
import functools
import gc
import os
import re
import sys
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..frameworks import process_groups
from ..graph.introspection import kinds_of, module_vars
from ..graph.reduction import Invoke, Receiver, look_up
from ..protocol.environment import looks_secret
from ..protocol.launch import SECRETS_VARIABLE
from ..protocol.manifest import RETURNED
from ..system.import_hooks import when_imported
from .library_settings import generator_states
from .process_settings import SETTINGS, ProcessSettings
from .summary import Summary, folder_of

if TYPE_CHECKING:
    from .baseline import Baseline
    from .shards.saving import ShardSaver

_SHARDED_CLASSES = {
    "torch.distributed.tensor": "DTensor",
    "torch.distributed._tensor": "DTensor",  # until torch 2.4
    "torch.distributed.fsdp": "FullyShardedDataParallel",
    "torch.distributed._shard.sharded_tensor": "ShardedTensor",
}
_HIDDEN_IN_SCRIPT = re.compile(r"__\w+__")
_HIDDEN_IN_NOTEBOOK = re.compile(r"__\w+__|_{1,3}|_i{1,3}|_i?\d+|_[iod]h|In|Out|get_ipython|exit|quit|open")


class _Save(NamedTuple):
    folder: Path
    secrets: Mapping[str, str]
    shards: ShardSaver | None
    is_cut_short: bool  # by an exception or a stop, so the rank's peers may be anywhere in their code


class Recorder:
    """Records and saves what the code changes. It imports lazily, since a short job is mostly start-up."""

    def __init__(self, receiver: Receiver, manifest: Mapping[str, Any], values: Path, rank: int) -> None:
        self._receiver, self._manifest, self._values, self._rank = receiver, manifest, values, rank
        self._sent_modules: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self._unbound: Mapping[str, Any] = {}
        self._namespace = receiver.namespace
        self._before: dict[str, Any] = {}
        self._placeholders: dict[str, object] = {}
        self._baseline: Baseline | None = None
        self._generators: list[Any] = []
        self._path: list[str] = []
        self._bound: list[int] = []
        self._settings = ProcessSettings(manifest["may_set"])
        self.imports: list[ast.Import | ast.ImportFrom] = []  # the import statements in the cell

    def start(self, loaded: Mapping[str, Any], unbound: Mapping[str, Any], memo: Mapping[int, Any]) -> None:
        """Notes the kernel's variables and its `unbound` values. Rank 0 takes a baseline of their `memo`."""
        self._unbound = unbound
        for name, value in loaded.items():  # the code may rebind the name of a model that it has sharded
            if "torch.Module" in kinds_of(type(value)):
                self._sent_modules[f"<sent {name}>"] = value
        definitions = self._receiver.definitions.items()
        self._bound = [token for token, each in definitions if loaded.get(each.__qualname__) is each]
        if self._rank:
            return
        self._before = dict(loaded)
        self._generators, self._path = list(generator_states()), list(sys.path)
        if memo or self._manifest["own_modules"]:
            self._baseline = self._take_baseline(memo)
        for name in self._manifest["may_delete"]:  # so that `x = 1; del x` shows, though `x` never travelled
            if name not in self._namespace:
                self._placeholders[name] = self._namespace[name] = _placeholder(name)

    def save(self, results: Path, secrets: Mapping[str, str], is_cut_short: bool) -> None:
        hidden = _HIDDEN_IN_NOTEBOOK if self._manifest["program"]["kind"] == "notebook" else _HIDDEN_IN_SCRIPT
        now = {name: value for name, value in list(self._namespace.items()) if not hidden.fullmatch(name)}
        with contextlib.ExitStack() as undo:
            shards = self._save_shards(results, now, undo, is_cut_short) if _has_sharded_objects() else None
            save = self._save_pulled if self._rank else self._save_changes
            save(_Save(folder_of(results, self._rank), secrets, shards, is_cut_short), now)

    def _save_shards(
        self, results: Path, now: Mapping[str, Any], undo: contextlib.ExitStack, is_cut_short: bool
    ) -> ShardSaver | None:
        from .baseline import Baseline
        from .shards.saving import ShardSaver

        modules = {f"<{name}>": module_vars(name) for name in self._manifest["own_modules"]}
        roots = {**now, **self._unbound, **self._sent_modules, **modules}
        try:
            shards = ShardSaver(roots, self._baseline or Baseline({}), self._rank, undo, is_cut_short)
            shards.write(results, self._values, self._manifest["max_size"], self._manifest["pull"])
        except OSError:
            raise
        except Exception as error:  # as with other internals of torch; the pickler then refuses the values
            undo.close()
            print(f"The sharded values can't be saved: {error!r}", file=sys.stderr)
            return None
        return shards

    def _save_changes(self, save: _Save, now: Mapping[str, Any]) -> None:
        had = {**self._placeholders, **self._before}
        assigned = {name: value for name, value in now.items() if name not in had or had[name] is not value}
        if settings := self._settings.changes():
            assigned[SETTINGS] = settings
            if "folder" in settings and os.getcwd().startswith(os.path.dirname(self._receiver.workdir)):
                # Only a path that starts with the job's folder is rebased onto the notebook's.
                workdir = self._receiver.workdir
                settings["folder"]["path"] = f"{workdir}/{os.path.relpath('.', workdir)}"
        save.folder.mkdir(parents=True, exist_ok=True)
        summary = self._save_values(save, assigned) if assigned or self._baseline else Summary()
        unchanged = [name for name in self._before if name in now and name not in summary.assigned]
        deleted = [name for name in had if name not in now]
        self._finish(save, self._with_libraries(summary)._replace(deleted=deleted, unchanged=unchanged))

    def _save_pulled(self, save: _Save, now: Mapping[str, Any]) -> None:
        pulled = {name: now[name] for name in self._manifest["pull"] if name in now}
        if set(self._manifest["pull"]) <= {RETURNED} and pulled.get(RETURNED) is None:  # nothing to keep
            return
        save.folder.mkdir(parents=True, exist_ok=True)
        try:
            self._finish(save, self._save_values(save, pulled))
        except Exception as error:  # as on a full disk; the job's own results are rank 0's, so it goes on
            for path in list(save.folder.iterdir()):
                path.unlink()
            code = error.errno if isinstance(error, OSError) else None
            cause = os.strerror(code) if code else type(error).__name__  # its message may hold a secret
            problems = {name: f"`{name}` could not be saved ({cause})." for name in self._manifest["pull"]}
            Summary(problems=problems, has_other_ranks=True).write(save.folder)

    def _finish(self, save: _Save, summary: Summary) -> None:
        missing = set(self._manifest["pull"]).difference(summary.assigned, summary.unchanged)
        undefined = {
            name: f"`{name}` was not defined on rank {self._rank} when the job ended." for name in missing
        }
        problems = {**summary.problems, **undefined}
        summary._replace(problems=problems, bound=self._bound, has_other_ranks=True).write(save.folder)

    def _with_libraries(self, summary: Summary) -> Summary:
        """Returns the summary with the code's changes to imports, random generators and hook ids added."""
        workdir = self._receiver.workdir
        modules = (alias.name for node in self.imports if type(node) is ast.Import for alias in node.names)
        added = (os.path.normpath(os.path.join(workdir, each)) for each in sys.path if each not in self._path)
        nearby = (each for each in added if each.startswith(os.path.dirname(workdir)))
        handle = getattr(sys.modules.get("torch.utils.hooks"), "RemovableHandle", None)
        return summary._replace(
            submodules=[name for name in modules if "." in name and name in sys.modules],
            import_path=[os.path.relpath(each, workdir) for each in nearby],
            generators=[each for each in generator_states() if each not in self._generators],
            hook_id=handle.next_id - 1 if handle else -1,
        )

    def _take_baseline(self, memo: Mapping[int, Any]) -> Baseline:
        from .baseline import Baseline
        from .shipped import Shipped

        shipped = Shipped.read(self._values)
        baseline = Baseline({token: memo[token] for token in shipped.tokens}, shipped.fixed)
        baseline.take(shipped.elements(self._values))
        for name in self._manifest["own_modules"]:
            when_imported(name, functools.partial(_take_module, baseline, name))
        if baseline.memories and "torch" in sys.modules:
            from .shards.replaced_parameters import release_when_sharded

            release_when_sharded(baseline)
        return baseline

    def _save_values(self, save: _Save, assigned: dict[str, Any]) -> Summary:
        from .baseline import Baseline
        from .sender import JobSender
        from .shipped import Shipped
        from .writer import ChangeWriter

        baseline = self._baseline or Baseline({})
        changes = save.shards.changes() if save.shards else baseline.changes()
        gone = {id(baseline.objects[token]) for token in changes.replaced}
        for name, value in self._before.items():
            if id(value) in gone and self._namespace.get(name) is value:
                assigned[name] = value
        shipped = Shipped.read(self._values)
        sender = JobSender(
            self._receiver, baseline, shipped, changes.replaced, save.shards, save.is_cut_short
        )
        if self._rank:
            from .other_ranks import values_to_send

            assigned = values_to_send(assigned, sender, self._receiver)
        for module, name, value in _imported_objects(self.imports, assigned.values()):
            if id(value) not in sender.stand_ins:
                sender.replace(value, Invoke(look_up, module, name))
        # The node's environment may hold secrets too, which no flag has named.
        known = {name: value for name, value in os.environ.items() if looks_secret(name, value)}
        known.pop(SECRETS_VARIABLE, None)
        max_size, asked = self._manifest["max_size"], self._manifest["pull"]
        writer = ChangeWriter(sender, baseline, {**known, **save.secrets}, max_size, asked)
        return writer.write(save.folder, self._values, self._before, assigned, changes)


def _has_sharded_objects() -> bool:
    """Returns whether this process has a sharded tensor or model. Most jobs only import their classes."""
    if process_groups.never_formed:
        return False
    classes = [cls for module, name in _SHARDED_CLASSES.items() if (cls := module_vars(module).get(name))]
    for cls in classes:
        classes += cls.__subclasses__()
    return bool(classes) and not set(map(id, classes)).isdisjoint(map(id, map(type, gc.get_objects())))


def _take_module(baseline: Baseline, name: str, module: object) -> None:
    baseline.take_module(name)


def _placeholder(name: str) -> object:
    from .unavailable import Unavailable

    return Unavailable(f"`{name}` stayed in the kernel. Name it with --capture.")


def _imported_objects(imports: Iterable[ast.AST], values: Iterable[Any]) -> Iterator[tuple[str, str, Any]]:
    """Yields what `from module import name` bound, which must stay that module's own object."""
    from ..graph.walking import is_code, is_constant

    wanted = {id(value) for value in values if not (is_constant(value) or is_code(value))}
    for node in imports:
        if isinstance(node, ast.ImportFrom) and node.module:
            offered = module_vars(node.module)
            names = [each.name for each in node.names]
            for name in list(offered) if names == ["*"] else names:
                if id(offered.get(name)) in wanted:
                    yield node.module, name, offered[name]

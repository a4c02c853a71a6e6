"""Tests that every function and class that a pickle of release 3b5259a can name is still found.

The names are read from the release's own source, so that none depends on a test's choice of values.
"""

import ast
import inspect
import io
import shutil

import pytest

from jupyter_dtrain.runtime.graph.archive import Unpickler
from tests.harnesses.release import ARCHIVE

RUNTIME = "jupyter_dtrain.runtime"
# A user's variable may hold any public function or class of these modules.
HELD_BY_USERS = ("jupyter_dtrain.errors", *(f"{RUNTIME}.{name}" for name in ("helpers", "display", "shell")))
# What stood for a job's built-in `display`, and for a Dask client.
STAND_INS = {(f"{RUNTIME}.loader", "_display"), (f"{RUNTIME}.engines.dask_driver", "reconnect")}
# The search below also finds these, which ran only on the sending side. So did every `reduce_*`.
NEVER_PICKLED = {
    ("jupyter_dtrain.errors", "front_door"),
    (f"{RUNTIME}.graph.keras_objects", "_plain_attributes"),
    (f"{RUNTIME}.graph.reducers", "_refuse_file"),
    (f"{RUNTIME}.graph.source", "_bare"),
    (f"{RUNTIME}.graph.survey", "_is_notebook_instance"),
}


@pytest.fixture(scope="module")
def modules(tmp_path_factory):
    """Returns the release's syntax trees by module name."""
    folder = tmp_path_factory.mktemp("release")
    shutil.unpack_archive(ARCHIVE, folder, filter="data")
    files = (file for part in ("runtime", "capture") for file in folder.glob(f"*/{part}/**/*.py"))
    return {
        ".".join(file.relative_to(folder).with_suffix("").parts): ast.parse(file.read_bytes())
        for file in (*files, folder / "jupyter_dtrain" / "errors.py")
    }


def used_as_values(tree):
    """Returns the names that the code passes, stores or returns. Only those can get into a reduction."""
    skipped = set()
    for node in ast.walk(tree):
        skipped.update([getattr(node, "func", None), *getattr(node, "bases", ())])
        for annotation in filter(None, (getattr(node, role, None) for role in ("annotation", "returns"))):
            skipped.update(ast.walk(annotation))
    values = (node for node in ast.walk(tree) if node not in skipped)
    loads = (node for node in values if isinstance(getattr(node, "ctx", None), ast.Load))
    return {getattr(node, "id", None) or getattr(node, "attr", None) for node in loads}


def nameable(modules):
    """Yields the module and the definition of each function or class that a stored pickle may name."""
    in_capture = set().union(*(used_as_values(tree) for name, tree in modules.items() if ".capture." in name))
    senders = [name for name in modules if name.startswith((f"{RUNTIME}.graph.", f"{RUNTIME}.results"))]
    in_senders = set().union(*(used_as_values(modules[name]) for name in senders))
    for module, tree in modules.items():
        for node in (each for each in tree.body if isinstance(each, ast.FunctionDef | ast.ClassDef)):
            if node.name.startswith("reduce_") or (module, node.name) in NEVER_PICKLED:
                continue
            if module in senders:
                is_named = node.name in in_senders | in_capture
            elif module in HELD_BY_USERS:
                is_named = not node.name.startswith("_")
            else:
                is_named = (module, node.name) in STAND_INS
            if is_named:
                yield module, node


def test_every_name_is_found_and_takes_the_same_arguments(modules):
    unpickler, checked, broken = Unpickler(io.BytesIO()), set(), []
    for module, node in nameable(modules):
        checked.add(node.name)
        try:
            found = unpickler.find_class(module, node.name)
            if isinstance(node, ast.FunctionDef):
                inspect.signature(found).bind(*node.args.args)
        except (ImportError, AttributeError, TypeError) as error:
            broken.append(f"{module}.{node.name}: {error}")
    assert not broken, "\n".join(broken)
    assert {"_original", "_adopt", "at_home", "rebind", "_slots_of", "Lines", "log", "reconnect"} <= checked

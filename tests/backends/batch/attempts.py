"""Makes the context of an attempt for tests that call a client, or the base, directly."""

from jupyter_dtrain.backends import AttemptPaths
from jupyter_dtrain.backends.batch.client import AttemptContext, AttemptNotes
from jupyter_dtrain.runtime.protocol.launch import Launch, Node
from tests.support.jobs import write


def context_in(folder, request=(), **notes):
    """Returns an attempt of one node, which is staged in that folder, with these notes."""
    folder.mkdir(exist_ok=True)
    paths = AttemptPaths("k3v9xq2m", *(folder / name for name in ("bundle", "launch", "out", "own", "cache")))
    write(paths.launch, Launch(paths.id, "none", (Node(),)).to_json())
    kept = AttemptNotes(paths.private / "notes.json")
    kept.remember(**notes)
    return AttemptContext(paths, {"_staging": str(folder / "staging"), **dict(request)}, kept)

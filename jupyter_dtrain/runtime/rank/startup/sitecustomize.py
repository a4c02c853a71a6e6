"""Prepares a new Python to be a rank, and then runs the `sitecustomize` that this file hides, if any."""

import contextlib
import os
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec

if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
    # The code may have given this Python other paths, or be outside the job.
    with contextlib.suppress(Exception):
        from jupyter_dtrain.runtime.frameworks import process_groups
        from jupyter_dtrain.runtime.libraries import main as libraries
        from jupyter_dtrain.runtime.rank import stack_server

        if "DTRAIN_SPAWNS_RANKS" in os.environ:
            stack_server.start_with_children()
        process_groups.prepare()
        libraries.start()
    if (hidden := PathFinder.find_spec(__name__)) and hidden.loader:
        sys.modules[__name__] = module_from_spec(hidden)
        hidden.loader.exec_module(sys.modules[__name__])

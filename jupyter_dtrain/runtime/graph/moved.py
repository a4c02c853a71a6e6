"""Maps the old names of functions and classes, as found in format 1 pickles, to their present names."""

from __future__ import annotations

_RUNTIME = "jupyter_dtrain.runtime."
_REDUCERS = "arrays classes functions generated instances keras_objects libraries loggers standard tensors"
_MODULES = {
    **{f"graph.{name}": f"graph.reducers.{name}" for name in _REDUCERS.split()},
    "graph.parts": "graph.reduction",
    "engines.dask_driver": "frameworks.engines.dask_driver",
    "graph.homes": "graph.rebasing",
    # A user's variable may hold one of these modules' functions, such as `dtrain.log` or `display`.
    "helpers": "rank.helpers",
    "display": "rank.display",
    "shell": "rank.ipython_stub",
    "loader": "rank.ipython_stub",  # for the job's built-in `display` and `get_ipython`
}
_MOVED = {_RUNTIME + old: _RUNTIME + new for old, new in _MODULES.items()}
_RENAMED = {
    (f"{_RUNTIME}changes.sender", "_without_graph"): "without_graph",
    (f"{_RUNTIME}loader", "_display"): "display",
    (f"{_RUNTIME}loader", "furnish.<lambda>"): "install_notebook_builtins.<lambda>",
}


def present_name(module: str, name: str) -> tuple[str, str]:
    """Returns the present module and name of a definition that a stored pickle refers to."""
    return _MOVED.get(module, module), _RENAMED.get((module, name), name)

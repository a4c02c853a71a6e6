"""Keeps ranks other than 0 from starting their own runs in trackers such as W&B, and from uploading."""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any

from ...protocol.rank_channel import is_repeating
from ...system.import_hooks import when_imported
from .. import callers, state
from ..patching import Call, wrap
from . import files, places
from .turns import Turn

_SWITCHES = {"WANDB_MODE": "disabled", "NEPTUNE_MODE": "debug", "CLEARML_OFFLINE_MODE": "1"}
_MLFLOW_READS = ("download_", "load_")  # each rank needs the files
_MLFLOW_LOGS = ("log_", "set_", "update_", "delete_")  # nothing needs their results
_HUB_CHANGES = ("create_", "upload_", "preupload_", "delete_", "update_")


def start() -> None:
    """Adapts each tracker when the code imports it, and turns trackers off on ranks other than 0."""
    for module, name in (("client", "MlflowClient"), ("_tracking_service.client", "TrackingServiceClient")):
        when_imported(f"mlflow.tracking.{module}", functools.partial(_wrap_mlflow, name))
    when_imported("mlflow.models.model", lambda module: wrap(module.Model, "log", _for_all_ranks))
    when_imported("huggingface_hub.hf_api", _wrap_hub)
    for package in ("tensorboard.summary.writer", "tensorboardX"):
        when_imported(f"{package}.event_file_writer", _wrap_tensorboard)
    when_imported("wandb", _wrap_wandb)
    if is_repeating():
        earlier = {name: os.environ.get(name) for name in _SWITCHES}
        os.environ.update(_SWITCHES)
        state.on_stop(functools.partial(_restore, earlier))
        when_imported("neptune_scale", lambda neptune: _disable(neptune.Run, "__init__", mode="disabled"))
        when_imported("neptune", _disable_neptune)
        when_imported("comet_ml", _disable_comet)


def _restore(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        os.environ.pop(name, None)
        if value is not None:
            os.environ[name] = value


def _disable(owner: Any, name: str, **switches: object) -> None:
    """Passes `switches` to the function on ranks other than 0, overriding the code's own arguments."""

    def handler(call: Call) -> Any:
        call.kwargs.update(switches if is_repeating() else {})
        return call()

    wrap(owner, name, handler)


def _wrap_wandb(wandb: Any) -> None:
    """Disables W&B on ranks other than 0, and has all ranks gather the lazy tensors that are logged."""

    def init(call: Call) -> Any:
        run: Any = call()
        if log := getattr(run, "log", None):  # a disabled run would read no tensor, and so gather none
            run.log = lambda *args, **kwargs: Call(log, args, kwargs).with_whole_tensors()()
            if getattr(wandb, "run", None) is run:
                wandb.log = vars(run)["log"]
        return run

    wrap(wandb, "init", init)
    if is_repeating():
        _disable(wandb, "init", mode="disabled")
        wrap(wandb, "login", lambda call: is_repeating() or call())


def _disable_neptune(neptune: Any) -> None:
    for name in ("Run", "Model", "ModelVersion", "Project"):  # `init_run` is another name for `Run`
        if hasattr(neptune, name):
            _disable(getattr(neptune, name), "__init__", mode="debug")


def _disable_comet(comet: Any) -> None:
    def start(call: Call) -> Any:
        if is_repeating():
            call.kwargs.update(experiment_config=comet.ExperimentConfig(disabled=True))
        return call()

    wrap(comet, "start", start)
    for name in ("Experiment", "ExistingExperiment", "OfflineExperiment"):
        if hasattr(comet, name):
            _disable(getattr(comet, name), "__init__", disabled=True)


def _wrap_tensorboard(module: Any) -> None:
    def handler(call: Call) -> Any:
        """Moves the other ranks' events out of a shared folder. A thread writes them, which can't wait."""
        folder = os.fspath(call.argument(1, "logdir"))
        place, elsewhere = os.path.realpath(folder), call.replacing(1, "logdir", files.scratch_path("events"))
        if "://" in folder:
            return (elsewhere if is_repeating() else call)()
        if turn := files.turn_at(place, by_any_library=True):
            return turn.take(call, elsewhere)
        return call()

    wrap(module.EventFileWriter, "__init__", handler)


def _wrap_mlflow(class_name: str, module: Any) -> None:
    """Makes only rank 0 call an MLflow client's methods, except for those that fetch files."""

    def connect(call: Call) -> Any:
        """Lets rank 0 go first, since the first client creates the store."""
        if not callers.may_wait():
            return call()
        turn = Turn(places.world(), None, "calls a service")
        turn.take(call)
        with state.local_work():
            return None if turn.is_mine else call()

    if client := getattr(module, class_name, None):
        wrap(client, "__init__", connect)
        for name in _methods_of(client):
            if name.startswith(_MLFLOW_LOGS):
                wrap(client, name, _on_rank_0)
            elif not name.startswith(_MLFLOW_READS):  # if the store is a file, only rank 0's has the run
                wrap(client, name, _for_all_ranks)


def _wrap_hub(module: Any) -> None:
    """Makes only rank 0 change anything on the Hugging Face Hub."""
    api = getattr(module, "api", None)
    for name in _methods_of(module.HfApi):
        if name.startswith(_HUB_CHANGES):
            wrap(module.HfApi, name, _for_all_ranks)
            if api and inspect.ismethod(vars(module).get(name)):
                setattr(module, name, getattr(api, name))


def _methods_of(cls: type) -> list[str]:
    return [
        name for name, value in vars(cls).items() if inspect.isfunction(value) and not name.startswith("_")
    ]


def _on_rank_0(call: Call) -> Any:
    """Makes the call on rank 0. The other ranks return None without waiting."""
    call = call.with_whole_tensors()
    if is_repeating():
        return None
    with state.local_work():
        return call()


def _for_all_ranks(call: Call) -> Any:
    """Makes the call on rank 0. The other ranks get its result, if they are in step."""
    if callers.may_wait():
        return Turn(places.world(), None, "calls a service").take(call.with_whole_tensors())
    return _on_rank_0(call)

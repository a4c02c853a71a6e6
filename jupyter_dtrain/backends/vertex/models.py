"""Puts a job's model into the Vertex AI Model Registry, and takes it out again."""

from __future__ import annotations

from collections.abc import Mapping

from ... import images
from ...errors import Refused
from ...runtime.output.store import OutputStore
from ..base import AttemptPaths, Request
from ..batch.client import ApiError, Resource
from ..batch.options import ID_TAG
from ..staging import Staging
from . import containers
from .api import Api

_SERVING_IMAGES = {  # Google's prebuilt images, by the model file that each loads
    "saved_model.pb": "tf2-cpu.2-15",
    "model.mar": "pytorch-cpu.2-4",
    **dict.fromkeys(["model.joblib", "model.pkl"], "sklearn-cpu.1-6"),
}
_HOW_TO_SAVE = "Save it in os.environ['AIP_MODEL_DIR'] or dtrain.output_dir()"


def output_folder(paths: AttemptPaths, request: Request) -> OutputStore:
    """Returns the folder that holds AIP_MODEL_DIR and Vertex's other output folders."""
    return Staging(request["_staging"], paths.job_id).job / "aip"


def register(api: Api, paths: AttemptPaths, request: Request, choices: Mapping[str, str]) -> str:
    """Registers the job's model, and returns its name. A second call returns the same model."""
    folder, files = _model_folder(paths, request, choices.get("path"))
    image = choices.get("serving_image") or _serving_image(files, api.region)
    if problem := images.problem_with(image):
        raise Refused(f"--serving-image {image}: {problem}")
    job = request["customJob"]
    model = {
        "displayName": choices.get("model_name", job["displayName"]),
        "artifactUri": str(folder),
        "containerSpec": {"imageUri": image},
        "labels": job["labels"],
        **{key: job[key] for key in job.keys() & {"encryptionSpec"}},
    }
    try:
        for earlier in api.find_models(job["labels"][ID_TAG]):
            if _identity(earlier) == _identity(model):
                return f"{earlier['name'].partition('@')[0]}@{earlier.get('versionId', 1)}"
        return api.upload_model(model)
    except ApiError as error:
        raise Refused(api.explain(error) or f"{error}. Try again.") from None


def delete(api: Api, attempt_id: str) -> list[str]:
    names = [model["name"].partition("@")[0] for model in api.find_models(attempt_id)]
    for name in names:
        api.delete_model(name)
    return names


def _identity(model: Resource) -> tuple[str | None, ...]:
    """Returns the fields that identify a model, without those that Vertex fills in."""
    return model.get("displayName"), model.get("artifactUri"), model.get("containerSpec", {}).get("imageUri")


def _model_folder(paths: AttemptPaths, request: Request, path: str | None) -> tuple[OutputStore, list[str]]:
    """Returns the model's folder among node 0's files, and the names in it. `path` is from --path."""
    artifacts = Staging(request["_staging"], paths.id).out / "artifacts" / "0"
    roots = [output_folder(paths, request), artifacts / "output", artifacts / "work"]
    folders: dict[tuple[OutputStore, str], list[str]] = {}
    for root in roots:
        for name in root.sizes():
            folder, _, file = name.rpartition("/")
            folders.setdefault((root, folder), []).append(file)
    if path is not None:
        wanted = path.strip("/").removeprefix("./").removeprefix(".")
        found = [
            (root, wanted) for root, folder in folders if f"{folder}/".startswith(f"{wanted}/".lstrip("/"))
        ]
    else:
        found = [place for place, files in folders.items() if _SERVING_IMAGES.keys() & files]
        found += [
            (root, "model")
            for root, folder in folders
            if root == roots[0] and f"{folder}/".startswith("model/")
        ]
        found += [(root, "") for root, _ in folders if root == roots[1]]
    if not found:
        others = ", ".join(sorted({folder or "." for _, folder in folders})[:8])
        choose = f", or choose with --path among: {others}" if others else ""
        raise Refused(f"The job has no model{f' in {path}' if path else ''}. {_HOW_TO_SAVE}{choose}.")
    root, folder = found[0]
    return root / folder, folders.get(found[0], [])


def _serving_image(files: list[str], region: str) -> str:
    for name, image in _SERVING_IMAGES.items():
        if name in files:
            return f"{containers.registry(region)}/vertex-ai/prediction/{image}:latest"
    expected = ", ".join(_SERVING_IMAGES)
    raise Refused(
        f"Google's serving images load one of {expected}, and the model has none of them. "
        "Save it in such a form, or give your own with --serving-image."
    )

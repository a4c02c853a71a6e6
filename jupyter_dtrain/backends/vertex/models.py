"""Puts a job's model into the Vertex AI Model Registry, and takes it out again."""

from __future__ import annotations

from collections.abc import Mapping

from ... import images
from ...errors import Refused
from ...runtime.output.store import OutputStore
from ..base import AttemptPaths, Request
from ..batch.client import ApiError
from ..batch.options import ID_TAG
from ..staging import Staging
from . import containers, errors
from .api import Api, Resource

# What Google's prebuilt serving images look for.
_MODEL_FILES = {
    "tensorflow": ("saved_model.pb",),
    "torch": ("model.mar",),
    "none": ("model.joblib", "model.pkl"),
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
        raise Refused(
            errors.refusal(error.status, str(error), api.project, api.region) or f"{error}. Try again."
        ) from None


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
        known = {file for files in _MODEL_FILES.values() for file in files}
        found = [place for place, files in folders.items() if known & set(files)]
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
    for framework, names in _MODEL_FILES.items():
        if set(names) & set(files):
            return (
                f"{containers.registry(region)}/vertex-ai/prediction/{containers.SERVING[framework]}:latest"
            )
    expected = ", ".join(name for names in _MODEL_FILES.values() for name in names)
    raise Refused(
        f"Google's serving images load one of {expected}, and the model has none of them. "
        "Save it in such a form, or give your own with --serving-image."
    )

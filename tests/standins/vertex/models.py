"""ModelService: upload, versions, get, list and delete."""

import re

from google.cloud.aiplatform_v1.types import UploadModelRequest

from .filters import compile_filter
from .protocol import PARENT, ApiError, canonical, finished_operation, new_id, page_of, timestamp
from .validation import GCS_URI, IMAGE, naming_problems, refuse

TYPES = "type.googleapis.com/google.cloud.aiplatform.v1"


class Models:
    def __init__(self, storage):
        self.storage, self.versions, self._operations = storage, [], {}

    def upload(self, body):
        request = canonical(body, UploadModelRequest)
        model = request.get("model", {})
        refuse(self._problems(model, request.get("modelId")))
        if "parentModel" in request:
            parent = re.fullmatch(r"projects/[^/]+/locations/[^/]+/models/([^/]+)", request["parentModel"])
            if not parent:
                refuse([("parent_model", "Must be the resource name of a model.")])
            name = self.get(parent[1])["name"]
        else:
            name = f"{PARENT}/models/{request.get('modelId') or new_id()}"
            if self._versions_of(name):
                raise ApiError("ALREADY_EXISTS", f"The Model `{name}` already exists.")
        earlier, aliases = self._versions_of(name), model.get("versionAliases", [])
        for each in earlier:
            each["versionAliases"] = [alias for alias in each["versionAliases"] if alias not in aliases]
        version = str(max((int(each["versionId"]) for each in earlier), default=0) + 1)
        aliases = aliases if earlier else sorted({*aliases, "default"})
        model["containerSpec"] = {
            "predictRoute": "/predict",
            **model["containerSpec"],
        }  # defaults are filled in
        self.versions.append(
            model | {"name": name, "versionId": version, "versionAliases": aliases, "createTime": timestamp()}
        )
        operation = f"{name}/operations/{new_id()}"
        response = {"@type": f"{TYPES}.UploadModelResponse", "model": name, "modelVersionId": version}
        self._operations[operation] = {"name": operation, "done": True, "response": response}
        return {"name": operation, "metadata": {"@type": f"{TYPES}.UploadModelOperationMetadata"}}

    def operation(self, name):
        if f"{PARENT}/{name}" not in self._operations:
            raise ApiError("NOT_FOUND", "The Operation does not exist.")
        return self._operations[f"{PARENT}/{name}"]

    def get(self, reference):
        model_id, at, version = reference.partition("@")
        for each in self._versions_of(f"{PARENT}/models/{model_id}"):
            if (version or "default") in (each["versionId"], *each["versionAliases"]):
                return each | {"name": f"{each['name']}{at}{version}"}
        raise ApiError("NOT_FOUND", "The Model does not exist.")

    def list(self, query):
        """Lists only default versions, so the labels of later ones aren't found here."""
        wanted = compile_filter(query.get("filter", ""), r"display_?[nN]ame|labels\..+")
        found = [each for each in self.versions if "default" in each["versionAliases"] and wanted(each)]
        return page_of("models", found, query)

    def list_versions(self, reference, query):
        wanted = compile_filter(query.get("filter", ""), r"labels\..+")
        return page_of("models", filter(wanted, self._versions_of(self.get(reference)["name"])), query)

    def delete(self, reference):
        if "@" in reference:
            raise ApiError("INVALID_ARGUMENT", "Use DeleteModelVersion to delete one version of a Model.")
        for each in self._versions_of(self.get(reference)["name"]):
            self.versions.remove(each)
        return finished_operation(f"{PARENT}/operations/{new_id()}")

    def delete_version(self, reference):
        version = self.get(reference)
        if "default" in version["versionAliases"]:
            raise ApiError("FAILED_PRECONDITION", "The default version of a Model can't be deleted.")
        self.versions.remove(version | {"name": version["name"].partition("@")[0]})
        return finished_operation(f"{PARENT}/operations/{new_id()}")

    def _versions_of(self, name):
        return [each for each in self.versions if each["name"] == name]

    def _problems(self, model, model_id):
        yield from ((f"model.{at}", why) for at, why in naming_problems(model))
        if model_id and not re.fullmatch(r"[a-z_][a-z0-9_-]{0,62}", model_id):
            yield "model_id", "Must be up to 63 of [a-z0-9_-], and not start with a number or hyphen."
        if not IMAGE.fullmatch(model.get("containerSpec", {}).get("imageUri", "")):
            yield "model.container_spec.image_uri", "Must be a valid container image URI."
        if uri := model.get("artifactUri"):
            bucket, _, prefix = f"{uri.removeprefix('gs://').rstrip('/')}/".partition("/")
            if not GCS_URI.fullmatch(uri):
                yield "model.artifact_uri", "Must be a Cloud Storage URI."
            elif not any(name.startswith(prefix) for name in self.storage.names(bucket)):
                yield "model.artifact_uri", f'There are no files in directory "{uri}".'

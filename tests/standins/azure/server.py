"""Starts the stand-in's three servers, and offers what a test may set and see."""

import base64
import os
import threading
import uuid

from .blobs import Blobs
from .datastores import ARTIFACTS, DEFAULT
from .entra import Entra
from .protocol import Fault, Listener, Reply, certify
from .shares import Shares
from .workspace import Workspace


class Azure:
    group, workspace, region, account = "research", "lab", "westeurope", "labstore"
    default_container = "azureml-blobstore"

    def __init__(self, root):
        self.root, self.subscription, self.entra = root, str(uuid.uuid4()), Entra()
        self.keys = {self.account: base64.b64encode(os.urandom(64)).decode()}
        self.blobs = Blobs(root / "blob", self.keys, self.entra)
        self.shares = Shares(root / "file", self.keys, self.entra)
        self._lock = threading.Lock()
        self._open_workspace()

    def __enter__(self):
        self.certificate, tls = certify(self.root)
        self._listeners = [
            Listener(each, tls) for each in (self._answer, self.blobs.answer, self.shares.answer)
        ]
        self.endpoint, self.blob_endpoint, self.file_endpoint = (each.url for each in self._listeners)
        self.token_file = self.root / "token"
        self.token_file.write_text(self.entra.token(self.endpoint, seconds=86400))
        return self

    def __exit__(self, *_):
        self.reset()
        for listener in self._listeners:
            listener.close()

    @property
    def variables(self):
        """Returns the variables that point a process at the stores, without any right to them."""
        return {
            "REQUESTS_CA_BUNDLE": str(self.certificate),
            "AZURE_STORAGE_BLOB_ENDPOINT": f"{self.blob_endpoint}/{{account}}",
            "AZURE_STORAGE_FILE_ENDPOINT": f"{self.file_endpoint}/{{account}}",
        }

    @property
    def key_variables(self):
        return {"AZURE_STORAGE_ACCOUNT": self.account, "AZURE_STORAGE_KEY": self.keys[self.account]}

    def container(self, name):
        """Makes the container if it is missing, and returns its folder."""
        return self.blobs.make(self.account, name)

    def share(self, name):
        return self.shares.make(self.account, name)

    def leftovers(self, job_id):
        blobs = [name for folder in self.blobs.root.glob("*/*") for name in self.blobs.names(folder)]
        records = [{"name": name, **run.properties} for name, run in list(self.runs.items())]
        return [each for each in (*blobs, *records) if job_id in str(each)]

    def reset(self):
        """Ends all jobs, and forgets all but what the stores hold."""
        runs = list(self.runs.values())
        for run in runs:
            run.cancel()
        for run in runs:
            run.wait()
        for service in (self.blobs, self.shares):
            service.refused.clear()
        self._open_workspace()

    def _open_workspace(self):
        self.ml, self.lose_job_replies = Workspace(self), 0
        self.deny_job_calls = False  # once a job exists
        self.runs = self.ml.jobs.runs
        self.ml.datastores.register(ARTIFACTS, self.account, container="azureml")
        self.ml.datastores.register("workspacefilestore", self.account, share="azureml-filestore")
        self.ml.datastores.register("workspaceworkingdirectory", self.account, share="code")
        self.ml.datastores.register(DEFAULT, self.account, container=self.default_container)

    def _answer(self, call):
        if call.path.startswith(f"/{self.entra.tenant}/"):
            return self.entra.answer(call)
        if call.path == "/discovery":
            return Reply(body={"api": self.endpoint, "history": self.endpoint})
        with self._lock:
            try:
                if self.deny_job_calls and self.runs and "/jobs/" in call.path:
                    raise Fault(403, "AuthorizationFailed", "The role assignment has lapsed.")
                reply = self.ml.answer(call, self.entra.claims(call))
            except Fault as fault:
                return Reply(fault.status, {"error": fault.error})
            if self.lose_job_replies and call.method == "PUT" and "/jobs/" in call.path:
                self.lose_job_replies -= 1
                return None
            return reply

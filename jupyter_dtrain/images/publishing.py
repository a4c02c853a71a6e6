"""Appends a bundle to a base image inside the registry. It needs no daemon, and does not pull the base."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from ..runtime.protocol.launch import Packages
from ..spec.values import format_size
from .bases import BaseBuilder
from .errors import ImageError
from .layers import LayerContent, split
from .logins import Credentials
from .manifests import JOB_FOLDER, Json, PackedLayer
from .reference import Reference
from .repository import Repository

_THREADS = 8
_MIN_BYTES_TO_REPORT = 1 << 20
_ENTRYPOINT_SETTINGS = {"Entrypoint": ["python3", JOB_FOLDER], "Cmd": None, "WorkingDir": "/tmp"}


def pin(reference: str, *, credentials: Credentials | None = None) -> str:
    """Returns an image's name by digest. Unlike a tag, a digest always means the same image."""
    image = Reference.parse(reference)
    with closing(Repository(image, credentials)) as repository:
        return str(image.at(image.digest or repository.digest(image.version)))


def publish(
    bundle: Path,
    packages: Packages,
    *,
    base: str,
    repository: str,
    dockerfile: str | Path | None = None,
    cache: Path,
    progress: Callable[[str], object] | None = None,
    credentials: Credentials | None = None,
) -> str:
    """Pushes an image that has the bundle in `JOB_FOLDER`, and returns it as REPOSITORY@DIGEST.

    `progress` is called for each step, from any thread. `credentials` is tried before the user's own logins.
    """
    progress = progress or (lambda text: None)
    start, name = Reference.parse(base), Reference.parse(repository, repository=True)
    try:
        with closing(Repository(name, credentials, push=True)) as target:
            bases = BaseBuilder(target, credentials, progress)
            if dockerfile:
                start = bases.from_dockerfile(Path(dockerfile), start)
            if packages.asked or (dockerfile and packages.pins):
                start = bases.with_packages(start, bundle, packages)
            with closing(Repository(start, credentials)) as source:
                return str(_Push(source, target, progress).run(bundle, cache))
    except OSError as error:
        raise ImageError(f"The image could not be made: {error}. Fix that, and try again.") from None


class _Push:
    def __init__(self, source: Repository, target: Repository, progress: Callable[[str], object]) -> None:
        self._source, self._target, self._progress = source, target, progress

    def run(self, bundle: Path, cache: Path) -> Reference:
        self._progress(f"Pushing the image to {self._target.name.repository}")
        base = self._source.image(self._source.name.version)
        self._target.allow_mounts_from(self._source)
        inherited = {layer["digest"]: layer for layer in base.manifest["layers"]}
        threads = ThreadPoolExecutor(_THREADS)
        try:
            copies = [threads.submit(self._inherit, layer) for layer in inherited.values()]
            layers = list(threads.map(self._add, split(bundle, cache)))
            for copy in copies:
                copy.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        settings = _ENTRYPOINT_SETTINGS if (bundle / "__main__.py").exists() else {}
        return self._target.put(base.extended(layers, settings), "job-")

    def _inherit(self, layer: Json) -> None:
        """Makes sure that the target repository has one of the base image's layers."""
        digest, size = layer["digest"], layer["size"]
        if layer.get("urls") or self._target.has_blob(digest):  # a layer with URLs is in no registry
            return
        if upload_url := self._target.mount(digest, self._source):
            if size >= _MIN_BYTES_TO_REPORT:
                self._progress(f"Copying {format_size(size)} of {self._source.name.repository}, this once")
            self._target.copy(digest, size, self._source, upload_url)

    def _add(self, part: LayerContent) -> PackedLayer:
        if (known := part.cached()) and self._target.has_blob(known.digest):
            return known
        with part.packed() as (layer, file):
            if not self._target.has_blob(layer.digest):
                if layer.size >= _MIN_BYTES_TO_REPORT:
                    self._progress(f"Uploading {format_size(layer.size)} of the job")
                self._target.upload(layer.digest, layer.size, file)
        return layer

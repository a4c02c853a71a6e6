"""Appends a bundle to a base image, in the registry: no daemon is needed, and the base is not pulled."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from ..runtime.protocol.launch import Packages
from ..spec.values import format_size
from . import JOB_FOLDER
from .bases import Bases
from .errors import ImageError
from .layers import LayerContent, split
from .logins import Credentials
from .manifests import Json, Layer
from .reference import Reference
from .repository import Repository

_AT_ONCE = 8
_WORTH_SAYING = 1 << 20
_RUNS_THE_JOB = {"Entrypoint": ["python3", JOB_FOLDER], "Cmd": None, "WorkingDir": "/tmp"}


def pin(reference: str, *, credentials: Credentials | None = None) -> str:
    """The same image by digest, which can't come to mean another as a tag can."""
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
    """Push an image that has the bundle in `JOB_FOLDER`, and return it as REPOSITORY@DIGEST.

    `progress` is told of each step, from any thread. `credentials` is asked before the user's own files.
    """
    progress = progress or (lambda text: None)
    start, name = Reference.parse(base), Reference.parse(repository, repository=True)
    try:
        with closing(Repository(name, credentials, push=True)) as target:
            bases = Bases(target, credentials, progress)
            if dockerfile:
                start = bases.from_dockerfile(Path(dockerfile), start)
            if packages.asked or (dockerfile and packages.pins):
                start = bases.with_packages(start, bundle, packages)
            with closing(Repository(start, credentials)) as source:
                return str(_Push(source, target, progress).run(bundle, cache))
    except OSError as error:
        raise ImageError(f"The image could not be made: {error}. Mend that, and try again.") from None


class _Push:
    def __init__(self, source: Repository, target: Repository, progress: Callable[[str], object]) -> None:
        self._source, self._target, self._progress = source, target, progress

    def run(self, bundle: Path, cache: Path) -> Reference:
        self._progress(f"Pushing the image to {self._target.name.repository}")
        base = self._source.image(self._source.name.version)
        self._target.draw_on(self._source)
        inherited = {layer["digest"]: layer for layer in base.manifest["layers"]}
        threads = ThreadPoolExecutor(_AT_ONCE)
        try:
            copies = [threads.submit(self._inherit, layer) for layer in inherited.values()]
            layers = list(threads.map(self._add, split(bundle, cache)))
            for copy in copies:
                copy.result()
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
        settings = _RUNS_THE_JOB if (bundle / "__main__.py").exists() else {}
        return self._target.put(base.extended(layers, settings), "job-")

    def _inherit(self, layer: Json) -> None:
        digest, size = layer["digest"], layer["size"]
        if layer.get("urls") or self._target.has_blob(digest):  # with URLs, it is kept outside any registry
            return
        if place := self._target.mount(digest, self._source):
            if size >= _WORTH_SAYING:
                self._progress(f"Copying {format_size(size)} of {self._source.name.repository}, this once")
            self._target.copy(digest, size, self._source, place)

    def _add(self, part: LayerContent) -> Layer:
        if (known := part.remembered()) and self._target.has_blob(known.digest):
            return known
        with part.packed() as (layer, file):
            if not self._target.has_blob(layer.digest):
                if layer.size >= _WORTH_SAYING:
                    self._progress(f"Uploading {format_size(layer.size)} of the job")
                self._target.upload(layer.digest, layer.size, file)
        return layer

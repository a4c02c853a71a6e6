"""Chooses, builds and pins the images that nodes run in."""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from ... import images
from ...runtime.protocol.launch import Launch
from ...spec import JobSpec
from ..base import AttemptPaths, ProgressFn

Login = Callable[[str], tuple[str, str] | None]  # gives a login for a registry's host

# The kernel's version of Python, so that its packages' versions fit. Not slim: torch.compile needs gcc.
PYTHON_IMAGE = "python:{}.{}".format(*sys.version_info)


def python_of(image: str) -> tuple[int, int] | None:
    """Returns the Python version of an official `python` image, and None for any other."""
    found = re.match(r"(?:docker\.io/)?(?:library/)?python:3\.(\d+)", image)
    return (3, int(found[1])) if found else None


def package_of(spec: JobSpec) -> str:
    """Returns how the job travels: as a "bundle", an "sdist" or an "image"."""
    return spec.package or ("image" if spec.dockerfile else "bundle")


def problems(spec: JobSpec, named: Iterable[str], repository: str) -> Iterator[str]:
    """Yields what is wrong with the flags for images. `repository` is an example name on this platform."""
    for image in set(named):
        if problem := images.problem_with(image):
            yield f"--image: {problem}"
    if spec.package == "image" or spec.dockerfile:
        if spec.package not in (None, "image"):
            yield f"--dockerfile makes an image, so it can't go with --package {spec.package}."
        if not spec.image_repo:
            yield f"An image needs a home. Add --image-repo {repository}."
        elif problem := images.problem_with(spec.image_repo, repository=True):
            yield f"--image-repo: {problem}"
    if spec.dockerfile and not os.path.isfile(spec.dockerfile):
        yield f"--dockerfile: there is no {spec.dockerfile}. Check the path."


def planned(spec: JobSpec, base: str) -> str:
    """Returns the image's name in a request. An image that has yet to be built gets a placeholder."""
    return f"{spec.image_repo}@<the job, on {base}>" if package_of(spec) == "image" else base


def plan(spec: JobSpec, bases: Sequence[str], named: Iterable[str]) -> dict[str, Any]:
    """Returns a request's `_image`. `bases` are the nodes' images, and `named` those that the user chose."""
    return {
        "repository": spec.image_repo,
        "dockerfile": spec.dockerfile and os.path.abspath(spec.dockerfile),
        "bases": {planned(spec, base): base for base in bases if package_of(spec) == "image"},
        "named": sorted(set(named)),
    }


def provide(
    paths: AttemptPaths, wanted: dict[str, Any] | None, progress: ProgressFn, login: Login
) -> dict[str, str]:
    """Builds or pins the images of a `plan`, and returns each by its name in the request."""
    if not wanted:
        return {}
    from ...images.publishing import pin, publish

    found = {}
    for name, base in wanted["bases"].items():
        found[name] = publish(
            paths.bundle,
            Launch.read(paths.launch).packages,
            base=base,
            repository=wanted["repository"],
            dockerfile=wanted["dockerfile"],
            cache=paths.cache / "images",
            progress=progress,
            credentials=login,
        )
    for image in () if found else wanted["named"]:  # pinned, so that a late node gets the same image
        with contextlib.suppress(images.ImageError):  # the platform may have read access that the user lacks
            found[image] = pin(image, credentials=login)
    return found

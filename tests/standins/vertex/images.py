"""Pulls an image from a loopback registry. The host stands for everything in it but /opt/dtrain."""

import hashlib
import io
import json
import posixpath
import re
import shutil
import tarfile
import urllib.request

KEPT = "opt/dtrain"
LOOPBACK = re.compile(r"((?:127\.0\.0\.1|localhost):\d+)/([^:@]+)(?::[^@]+)?(?:@(.+))?")
# The prebuilt training images but Ray's are all past their end of availability.
WITHDRAWN = re.compile(
    r".*/(vertex-ai|cloud-aiplatform)/training/(tf|pytorch|sklearn|scikit-learn|xgboost)-.*"
)
MANIFESTS = (
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
    "application/vnd.docker.distribution.manifest.v2+json",
)


class PullError(Exception):
    pass


def pull(uri, root):
    """Unpacks under `root` and returns the image's run configuration, or None for any other registry."""
    if WITHDRAWN.fullmatch(uri):
        raise PullError(f"{uri}: not found")
    match = LOOPBACK.fullmatch(uri)
    if not match:
        return None
    host, repository, digest = match.groups()
    if not digest:
        raise PullError("the image must be referred to by digest")
    base = f"http://{host}/v2/{repository}"
    manifest = json.loads(_fetch(base, "manifests", {"digest": digest}))
    if "manifests" in manifest:
        usable = [each for each in manifest["manifests"] if _runs_here(each.get("platform", {}))]
        if not usable:
            raise PullError("no match for platform linux/amd64 in the index")
        manifest = json.loads(_fetch(base, "manifests", usable[0]))
    image = json.loads(_fetch(base, "blobs", manifest["config"]))
    if not _runs_here(image):
        raise PullError("the image is not for linux/amd64")
    if len(image["rootfs"]["diff_ids"]) != len(manifest["layers"]):
        raise PullError("the manifest and the configuration list different layers")
    for layer in manifest["layers"]:
        _unpack(_fetch(base, "blobs", layer), root)
    return image.get("config") or {}


def _runs_here(platform):
    return (platform.get("os"), platform.get("architecture")) == ("linux", "amd64")


def _fetch(base, kind, descriptor):
    digest = descriptor["digest"]
    request = urllib.request.Request(f"{base}/{kind}/{digest}", headers={"Accept": ", ".join(MANIFESTS)})
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=60) as reply:
            data = reply.read()
    except OSError as error:
        raise PullError(f"{digest}: {error}") from None
    if f"sha256:{hashlib.sha256(data).hexdigest()}" != digest or descriptor.get("size", len(data)) != len(
        data
    ):
        raise PullError(f"{digest} does not match its content")
    return data


def _unpack(layer, root):
    with tarfile.open(fileobj=io.BytesIO(layer)) as archive:
        kept = []
        for member in archive:
            member.name = posixpath.normpath(member.name).lstrip("/")
            folder, name = posixpath.split(member.name)
            hidden = posixpath.join(folder, "" if name == ".wh..wh..opq" else name.removeprefix(".wh."))
            if not f"{hidden}/".startswith(f"{KEPT}/"):
                continue
            if not name.startswith(".wh."):
                kept.append(member)
            elif (root / hidden).is_dir():
                shutil.rmtree(root / hidden)
            else:
                (root / hidden).unlink(missing_ok=True)
        archive.extractall(root, kept, filter="tar")

"""Copies local wheels, local folders and installed packages that no index offers into a bundle."""

from __future__ import annotations

import base64
import hashlib
import os
import shutil
from pathlib import Path
from typing import TYPE_CHECKING

from ..capture.files.selection import looks_like_credentials
from ..errors import Refused
from ..runtime.system.files import copy_file, files_under

if TYPE_CHECKING:
    from importlib.metadata import Distribution

    from ..capture.files.requirements import Requirements

_NOT_SOURCE = {"__pycache__", "build", "dist", "node_modules"}
_INSTALLER_FILES = {"RECORD", "INSTALLER", "REQUESTED", "direct_url.json"}
_LARGEST_FOLDER = 512 << 20


def write_packages(requirements: Requirements, bundle: Path) -> str:
    """Copies the shipped packages into the bundle, and returns a digest of them."""
    digest = hashlib.sha256()
    for name, source in requirements.shipped.items():
        target = bundle / name
        target.parent.mkdir(parents=True)
        if not isinstance(source, Path):
            _repack(source, target)
        elif source.is_dir():
            _copy_folder(source, target)
        else:
            copy_file(source, target)
        for file in sorted(files_under(target.parent)):
            digest.update(os.fsencode(file.relative_to(bundle)) + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


def _copy_folder(source: Path, target: Path) -> None:
    size = 0

    def left_out(folder: str, names: list[str]) -> list[str]:
        return [name for name in names if _is_left_out(Path(folder, name), at_top=Path(folder) == source)]

    def copy(original: str, duplicate: str) -> None:
        nonlocal size
        if (size := size + os.path.getsize(original)) > _LARGEST_FOLDER:
            raise Refused(
                f"{source} is over 512 MiB, too large for a package. Build a wheel, and --pip that."
            )
        copy_file(original, duplicate)

    shutil.copytree(source, target, ignore=left_out, copy_function=copy, ignore_dangling_symlinks=True)


def _is_left_out(path: Path, at_top: bool) -> bool:
    generated = path.name in _NOT_SOURCE if at_top else path.name == "__pycache__"
    is_environment = (path / "pyvenv.cfg").exists()
    return (
        generated
        or is_environment
        or path.name[0] == "."
        or path.suffix == ".egg-info"
        or looks_like_credentials(path.name)
    )


def _repack(distribution: Distribution, wheel: Path) -> None:
    """Rebuilds a wheel from an installed distribution's files."""
    import zipfile

    contents = {
        str(file): Path(file.locate()).read_bytes()
        for file in sorted(distribution.files or ())
        if file.parts[0] != ".." and file.suffix != ".pyc" and os.path.isfile(file.locate())
        if not (file.parent.suffix == ".dist-info" and file.name in _INSTALLER_FILES)
    }
    at_top = (name for name in contents if name.count("/") == 1)  # skips vendored packages' .dist-info
    record = next(name for name in at_top if name.endswith(".dist-info/WHEEL")).replace("/WHEEL", "/RECORD")
    rows = [f"{name},sha256={_hash(data)},{len(data)}\n" for name, data in contents.items()]
    contents[record] = "".join([*rows, f"{record},,\n"]).encode()
    with zipfile.ZipFile(wheel, "w") as archive:
        for name, data in contents.items():
            entry = zipfile.ZipInfo(name)  # dated 1980, so the wheel is the same every time
            entry.external_attr = 0o100755 << 16
            archive.writestr(entry, data, zipfile.ZIP_DEFLATED)


def _hash(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()

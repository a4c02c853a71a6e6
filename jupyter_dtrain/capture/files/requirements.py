"""Works out the packages that a job needs: its imports at the kernel's versions, and requested packages."""

from __future__ import annotations

import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit, urlunsplit

from ...runtime.protocol.launch import SHIPPED_PACKAGES, canonical

if TYPE_CHECKING:  # `metadata` is slow to import, and a usual local job does not need it
    from importlib import metadata

# Packages that each key loads lazily, so that no import in the job's code shows them.
_COMPANIONS = {
    "transformers": ("torch", "accelerate", "tokenizers", "safetensors", "sentencepiece", "huggingface-hub"),
    "datasets": ("pyarrow", "huggingface-hub"),
    "accelerate": ("torch",),
    "torch": ("numpy",),
    "pandas": ("numpy", "pyarrow"),
    "scikit-learn": ("numpy", "scipy"),
    "jax": ("jaxlib", "numpy"),
    "ray": ("numpy", "pandas", "fsspec", "pydantic", "tensorboardx"),  # for Ray Data and Ray Train
    "dask": ("distributed", "numpy", "pandas"),
    "distributed": ("dask",),
    "keras": ("tensorflow", "tensorflow-cpu"),
    "tensorflow": ("keras", "tf-keras"),
    "tensorflow-cpu": ("keras", "tf-keras"),
}
_MAX_REPACKED_SIZE = 256 << 20


@dataclass
class Requirements:
    """Holds the packages that the nodes must install."""

    pins: dict[str, str] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)  # as in a requirements file
    # By their path in the bundle: files and folders to copy, and installed packages to pack as wheels.
    shipped: dict[str, Path | metadata.Distribution] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def copy(self) -> Requirements:
        return Requirements(dict(self.pins), list(self.lines), dict(self.shipped), list(self.warnings))

    def listed(self) -> list[str]:
        return [*(f"{name}=={version}" for name, version in self.pins.items()), *self.lines]

    def names(self) -> set[str]:
        """Returns the names of the distributions in `lines`."""
        stems = (re.sub(r"-\d.*", "", it.rpartition("/")[2]) if it[0] == "." else it for it in self.lines)
        return {canonical(re.split(r"[^\w.-]", stem)[0]) for stem in stems}

    def ship(self, source: Path | metadata.Distribution, name: str) -> str:
        place = f"{SHIPPED_PACKAGES}/{len(self.shipped)}/{name}"
        self.shipped[place] = source
        return f"./{place}"


def add_installed(requirements: Requirements, modules: Set[str], *, pins_only: bool = False) -> None:
    """Adds the distributions that provide `modules`, except any that `requirements` already names."""
    asked = requirements.names()
    for name, distribution in sorted(_with_companions(_providers(modules)).items()):
        origin = json.loads(distribution.read_text("direct_url.json") or "{}")
        if name in asked or name == "jupyter-dtrain" or origin.get("dir_info", {}).get("editable"):
            continue
        # A conda package's URL is a build folder.
        from_conda = (distribution.read_text("INSTALLER") or "").strip() == "conda"
        needs_line = origin and not (pins_only or from_conda)
        line = _line_for(requirements, name, distribution, origin) if needs_line else None
        if line:
            requirements.lines.append(line)
        else:
            requirements.pins[name] = distribution.version.partition("+")[0]


def _providers(modules: Set[str]) -> Iterator[metadata.Distribution]:
    from importlib import metadata

    wanted = {name for name in modules - sys.stdlib_module_names if name != "jupyter_dtrain"}
    for name in sorted(wanted):  # most distributions are named after their module, which saves a search
        same_name = find_distribution(name)
        if same_name and _provides(same_name, {name}) and not _is_namespace(name):
            wanted.remove(name)
            yield same_name
    if wanted:
        yield from (each for each in metadata.distributions() if _provides(each, wanted))


def _provides(distribution: metadata.Distribution, modules: Set[str]) -> bool:
    """Returns whether a distribution has any of `modules`. In a namespace, only loaded files count."""
    record = "\n" + (distribution.read_text("RECORD") or "")
    declared = (distribution.read_text("top_level.txt") or "").split()
    for name in modules:
        if _is_namespace(name):
            if any(f"\n{path}," in record for path in _loaded_files(name)):
                return True
        elif name in declared or f"\n{name}/" in record or f"\n{name}." in record:
            return True
    return False


def _is_namespace(name: str) -> bool:
    module = sys.modules.get(name)
    return module is not None and "__path__" in vars(module) and not vars(module).get("__file__")


def _loaded_files(package: str) -> list[str]:
    stems = [name.replace(".", "/") for name in list(sys.modules) if name.startswith(f"{package}.")]
    return [f"{stem}{ending}" for stem in stems if stem.count("/") <= 2 for ending in (".py", "/__init__.py")]


def _with_companions(distributions: Iterable[metadata.Distribution]) -> dict[str, metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    queue = list(distributions)
    for distribution in queue:
        name = canonical(distribution.name or "")
        if name and name not in found:
            found[name] = distribution
            queue += filter(None, map(find_distribution, _COMPANIONS.get(name, ())))
    return found


def find_distribution(name: str) -> metadata.Distribution | None:
    from importlib import metadata

    return next(iter(metadata.distributions(name=name)), None)


def _line_for(
    requirements: Requirements, name: str, distribution: metadata.Distribution, origin: Mapping[str, object]
) -> str | None:
    """Returns the requirement for a package from git, a URL or this disk, which an index may lack."""
    url = urlsplit(str(origin["url"]))
    if url.scheme in ("http", "https", "git"):
        public = urlunsplit(url._replace(netloc=url.netloc.rpartition("@")[2], query=""))
        vcs = origin.get("vcs_info")
        place = f"{vcs['vcs']}+{public}@{vcs['commit_id']}" if isinstance(vcs, dict) else public
        within = f"#subdirectory={origin['subdirectory']}" if "subdirectory" in origin else ""
        return f"{name} @ {place}{within}"
    # A node has neither this disk nor the user's SSH key, so the installed files travel.
    tags = re.findall(r"^Tag: (\S+)-(\S+)-(\S+)", distribution.read_text("WHEEL") or "", re.MULTILINE)
    if not tags or sum(file.size or 0 for file in distribution.files or ()) > _MAX_REPACKED_SIZE:
        requirements.warnings.append(
            f"{name} came from {url.path}, but the nodes look for it on their index."
        )
        return None
    tag = "-".join(".".join(dict.fromkeys(part)) for part in zip(*tags, strict=True))
    return requirements.ship(distribution, f"{name.replace('-', '_')}-{distribution.version}-{tag}.whl")

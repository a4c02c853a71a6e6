"""What a node's system offers beyond its image: apt, and the script that sets NCCL up for RDMA."""

import sys

GIB = "/usr/local/gib"
_WITH_RDMA = ("a3-ultragpu-", "a4-", "a4x-")

# Never the host's own. It knows one package, in one repository, and lists what it has installed in a file.
_APT = """\
import os, pathlib, sys
state, words = pathlib.Path(sys.argv[0]).parent, sys.argv[1:]
settings = dict(word.split("=", 1) for word in words if "::" in word)
sources = pathlib.Path(settings.get("Dir::Etc::SourceList", os.devnull)).read_text()
if "update" in words and "https://packages.cloud.google.com/apt google-fast-socket main" in sources:
    if not (state / "offline").exists():
        (state / "lists").touch()
if "install" in words:
    if not ("-y" in words and "google-reduction-server" in words and (state / "lists").exists()):
        print("E: Unable to locate package", file=sys.stderr)
        sys.exit(100)
    (state / "installed").touch()
"""
_DPKG_QUERY = '#!/bin/sh\ntest -e "${0%/*}/installed" && printf "install ok installed"\n'


def install_programs(root, machine_type, online):
    """Writes the programs and the script under `root`, and returns the folder of programs."""
    (programs := root / "bin").mkdir()
    for name, text in {"apt-get": f"#!{sys.executable} -I\n{_APT}", "dpkg-query": _DPKG_QUERY}.items():
        (programs / name).write_text(text)
        (programs / name).chmod(0o755)
    if not online:
        (programs / "offline").touch()
    if machine_type.startswith(_WITH_RDMA):
        (root / "gib/scripts").mkdir(parents=True)
        script = "echo configuring\nexport NCCL_NET=gIB NCCL_CROSS_NIC=0\n"
        (root / "gib/scripts/set_nccl_env.sh").write_text(script)
    return programs

"""Stands in for `nvidia-smi`, as far as its manual describes `-L` and a query in CSV. It touches no GPU."""

import json
import os
import sys
from pathlib import Path


class NvidiaSmi:
    def __init__(self, folder, monkeypatch):
        folder.mkdir()
        self._state = folder / "gpus.json"
        program = folder / "nvidia-smi"
        program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "{self._state}" "$@"\n')
        program.chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def show(self, *gpus):
        """For each its load in percent and its memory in MiB, of 1,000."""
        draft = self._state.with_suffix(".draft")
        draft.write_text(json.dumps(gpus))
        draft.replace(self._state)


def main(state, request, form=""):
    for index, (load, memory) in enumerate(json.loads(Path(state).read_text())):
        uuid = f"GPU-{index}f0e-stand-in"
        if request == "-L":
            print(f"GPU {index}: Stand-in (UUID: {uuid})")
            continue
        assert form == "--format=csv,noheader,nounits"
        row = {
            "index": index,
            "uuid": uuid,
            "utilization.gpu": load,
            "memory.used": memory,
            "memory.total": 1000,
        }
        print(*(row[name] for name in request.removeprefix("--query-gpu=").split(",")), sep=", ")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Stands in for `nvidia-smi`, as far as its manual describes `-L` and a query in CSV. It touches no GPU."""

import json
import os
import sys
from pathlib import Path

MODELS = {  # the name that it prints, and the compute capability
    "P100": ("Tesla P100-PCIE-16GB", "6.0"),
    "V100": ("Tesla V100-SXM2-16GB", "7.0"),
    "T4": ("Tesla T4", "7.5"),
    "A100": ("NVIDIA A100-SXM4-40GB", "8.0"),
    "H100": ("NVIDIA H100 80GB HBM3", "9.0"),
    "B200": ("NVIDIA B200", "10.0"),
}


class NvidiaSmi:
    def __init__(self, folder, monkeypatch=None):
        """Writes the program. With `monkeypatch`, it also goes on the PATH."""
        folder.mkdir()
        self._state = folder / "gpus.json"
        program = folder / "nvidia-smi"
        program.write_text(f'#!/bin/sh\nexec "{sys.executable}" -IS "{__file__}" "{self._state}" "$@"\n')
        program.chmod(0o755)
        self.install()
        if monkeypatch:
            monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def install(self, *models, driver=580):
        """Gives the machine these idle GPUs. "A100/3" is one that is divided into three MIG slices."""
        self._write(driver, [(model, 0, 0) for model in models])

    def show(self, *gpus):
        """Gives the machine T4s: for each its load in percent and its memory in MiB, of 1,000."""
        self._write(580, [("T4", *figures) for figures in gpus])

    def _write(self, driver, gpus):
        draft = self._state.with_suffix(".draft")
        draft.write_text(json.dumps([driver, gpus]))
        draft.replace(self._state)


def main(state, request, form=""):
    driver, gpus = json.loads(Path(state).read_text())
    if not gpus:
        print("No devices were found")
        return 6
    for index, (model, load, memory) in enumerate(gpus):
        model, _, slices = model.partition("/")
        (name, capability), uuid = MODELS[model], f"GPU-{chr(ord('a') + index) * 4}"
        if request == "-L":
            print(f"GPU {index}: {name} (UUID: {uuid})")
            for number in range(int(slices or 0)):
                print(f"  MIG 1g.5gb      Device {number:2}: (UUID: MIG-{index}-{number})")
            continue
        assert form.startswith("--format=csv,noheader")
        row = {  # a query never lists slices
            "index": index,
            "uuid": uuid,
            "name": name,
            "driver_version": f"{driver}.65.06",
            "utilization.gpu": "[N/A]" if slices else load,
            "memory.used": memory,
            "memory.total": 1000,
            **({"compute_cap": capability} if driver > 470 else {}),
        }
        fields = request.removeprefix("--query-gpu=").split(",")
        if unknown := [field for field in fields if field not in row]:
            print(f'Field "{unknown[0]}" is not a valid field to query.')
            return 2
        print(*(row[field] for field in fields), sep=", ")
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

"""How soon an OCI or an Azure cell returns, against importing its SDK. On the tests' stand-ins."""

import os
import subprocess
import sys
from pathlib import Path
from statistics import median

from tests.standins.azure import Azure
from tests.standins.oci import Oci

from .common import kernel, report, scratch, seconds

ROUNDS = int(os.environ.get("ROUNDS", "5"))


def first_cell(cloud: str, sdk: str, submit: str, target: float | None = 0.5) -> bool:
    """Reports a fresh kernel's first submit against importing the SDK. Returns whether it meets `target`."""
    timed = f"import time; t = time.perf_counter(); import {sdk}; print(time.perf_counter() - t)"
    imports, cells = [], []
    for _ in range(ROUNDS):
        imports.append(float(subprocess.check_output([sys.executable, "-c", timed])))
        with kernel() as fresh:
            fresh("%load_ext jupyter_dtrain\nimport numpy as np\ndata = np.arange(1000)")
            cells.append(seconds(lambda: fresh(f"{submit}\nprint(data.sum())")))
            fresh("%dtrain wait")
    cell, imported = median(cells), median(imports)
    figures = f"{cell:.2f} s = {cell / imported:.2f} × importing {sdk} ({imported:.2f} s)"
    verdict = (f"≤ {target} ×", cell / imported <= target) if target else ()
    return report(f"a kernel's first {cloud} cell", figures, *verdict)


def main() -> int:
    with scratch(), Oci(Path("../oci").resolve()) as oci, Azure(Path("../azure").resolve()) as azure:
        os.environ.update(azure.variables, OCI_CLI_CONFIG_FILE=str(oci.identity.config_file))
        on_oci = f"--project {oci.project} --endpoint {oci.endpoint} --staging {oci.uri}"
        on_azure = (
            f"--subscription {azure.subscription} --resource-group {azure.group} "
            f"--workspace {azure.workspace} --endpoint {azure.endpoint} --token-file {azure.token_file}"
        )
        submit = "%%dtrain submit --poll 0.5 --backend"
        # Oracle's SDK loads lazily, so its import is no useful target.
        first_cell("OCI", "oci.data_science", f"{submit} oci {on_oci}", target=None)
        return not first_cell("Azure", "azure.ai.ml", f"{submit} azure {on_azure}")


if __name__ == "__main__":
    sys.exit(main())

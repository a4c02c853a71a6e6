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


def first_cell(sdk: str, submit: str) -> tuple[str, float]:
    """Returns the figures of a fresh kernel's first submit, and its ratio to importing the SDK."""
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
    return figures, cell / imported


def main() -> int:
    with scratch(), Oci(Path("../oci").resolve()) as oci, Azure(Path("../azure").resolve()) as azure:
        os.environ.update(azure.variables, OCI_CLI_CONFIG_FILE=str(oci.identity.config_file))
        on_oci = f"--project {oci.project} --endpoint {oci.endpoint} --staging {oci.uri}"
        on_azure = (
            f"--subscription {azure.subscription} --resource-group {azure.group} "
            f"--workspace {azure.workspace} --endpoint {azure.endpoint} --token-file {azure.token_file}"
        )
        figures, _ = first_cell("oci.data_science", f"%%dtrain submit --poll 0.5 --backend oci {on_oci}")
        report("a kernel's first OCI cell", figures)  # Oracle's SDK loads lazily, so it sets no useful bar
        figures, ratio = first_cell("azure.ai.ml", f"%%dtrain submit --poll 0.5 --backend azure {on_azure}")
        return not report("a kernel's first Azure cell", figures, "≤ 0.5 ×", ratio <= 0.5)


if __name__ == "__main__":
    sys.exit(main())

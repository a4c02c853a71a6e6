"""Installs `.[all]` into a fresh environment, and checks that every SDK resolves and imports."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
SDKS = {
    "ray": "ray.job_submission",
    "codeflare-sdk": "codeflare_sdk",
    "distributed": "distributed",
    "google-cloud-aiplatform": "google.cloud.aiplatform_v1",
    "google-cloud-logging": "google.cloud.logging_v2",
    "gcsfs": "gcsfs",
    "s3fs": "s3fs",
    "oci": "oci.data_science",
    "azure-ai-ml": "azure.ai.ml",
    "azure-identity": "azure.identity",
    "azure-storage-blob": "azure.storage.blob",
    "azure-storage-file-share": "azure.storage.fileshare",
}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        python = f"{folder}/bin/python"
        # Install from a copy, since a build writes into its source. Lower bounds keep old SDKs out.
        subprocess.run(["git", "clone", "--quiet", ROOT, f"{folder}/source"], check=True)
        pip = [python, "-m", "pip", "--disable-pip-version-check"]
        subprocess.run([*pip, "install", "--quiet", "--upgrade", "pip"], check=True)
        # With no Node.js on the PATH the JupyterLab extension is not built. The tests check that build.
        no_node = {**os.environ, "PATH": f"{folder}/bin", "DTRAIN_REQUIRE_SIDEBAR": ""}
        install = [*pip, "install", "--quiet", "--no-compile", f"{folder}/source[all]"]
        subprocess.run(install, check=True, env=no_node)
        subprocess.run([*pip, "check"], check=True)
        listed = json.loads(subprocess.check_output([*pip, "list", "--format=json"]))
        versions = {each["name"].lower().replace("_", "-"): each["version"] for each in listed}
        guarded = {**os.environ, "PYTHONPATH": str(ROOT / "tests" / "guard")}
        subprocess.run(
            [python, "-c", f"import {', '.join(SDKS.values())}"], check=True, cwd=folder, env=guarded
        )
        print("These import:", ", ".join(f"{name} {versions[name]}" for name in SDKS))


if __name__ == "__main__":
    main()

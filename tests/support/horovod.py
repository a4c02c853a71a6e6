import os
from pathlib import Path

import pytest

_DEFAULT = Path(__file__).parents[2] / ".cache" / "horovod"
_INSTALL = f"micromamba create -p {_DEFAULT} -c conda-forge horovod mpi4py 'pytorch=2.1.*=cpu*' 'numpy<2'"


def horovod_python():
    """Returns the Python of conda-forge's Horovod (3.9, with torch and MPICH), or skips the test."""
    python = Path(__file__).parents[2] / os.environ.get("HOROVOD_PYTHON", _DEFAULT / "bin" / "python")
    if not python.exists():
        pytest.skip(f"{python} is missing. Set HOROVOD_PYTHON, or install it with: {_INSTALL}")
    return str(python)

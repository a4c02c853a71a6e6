import pytest

from tests.capture import harness


def find_python(version):
    return harness.find_python(version) or pytest.skip(f"needs Python {version}: pyenv install {version}")

"""Builds tiny wheels and virtual environments for tests of package installation."""

import subprocess
import sys
import sysconfig
import zipfile


def build_wheel(folder, name, version, *, code="", requires=(), extras=None, python=">=3"):
    folder.mkdir(parents=True, exist_ok=True)
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    metadata = [f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\nRequires-Python: {python}\n"]
    for extra, needed in (extras or {}).items():
        metadata.append(f"Provides-Extra: {extra}\nRequires-Dist: {needed}; extra == '{extra}'\n")
    files = {
        f"{name}/__init__.py": f"VERSION = {version!r}\n{code}",
        f"{info}/METADATA": "".join([*metadata, *(f"Requires-Dist: {each}\n" for each in requires)]),
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    files[f"{info}/RECORD"] = "".join(f"{each},,\n" for each in [*files, f"{info}/RECORD"])
    with zipfile.ZipFile(path, "w") as wheel:
        for each, text in files.items():
            wheel.writestr(each, text)
    return path


def make_environment(folder, *installed, inherit=False):
    """Makes an environment and returns its Python. With `inherit`, it also sees the tests' packages."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    python = folder / "bin" / "python"
    if installed:
        subprocess.run(
            [sys.executable, "-m", "pip", "--python", python, "install", "-q", *installed], check=True
        )
    if inherit:
        [packages] = folder.glob("lib/*/site-packages")
        (packages / "borrowed.pth").write_text(
            f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})"
        )
    return python

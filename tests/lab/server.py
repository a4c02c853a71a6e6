"""A real JupyterLab and Notebook 7, installed from a wheel, under a base URL as on JupyterHub."""

import json
import os
import secrets
import subprocess
import sys
from pathlib import Path

import requests

from jupyter_dtrain.runtime.system.network import ReservedPort
from tests.support.installing import copy_built_extension, copy_checkout, install, link_node_modules, run
from tests.support.jobs import until

SETTINGS = {
    "@jupyterlab/apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension/themes": {"theme": "JupyterLab Light"},
    "@jupyterlab/docmanager-extension/plugin": {"autosave": False},
}
PAGE_CONFIG = {"buildAvailable": False, "buildCheck": False}  # the check runs Yarn for every page


class Server:
    def __init__(self, folder):
        self.root, self.home, self.log = folder / "project", folder / "home", folder / "server.log"
        self.store = self.home / "dtrain"
        self.token = secrets.token_hex()
        self._port = ReservedPort()
        self.url = f"http://127.0.0.1:{self._port.number}/user/me/"
        self.root.mkdir()
        self.home.mkdir()
        self.reset_settings()
        self._python = _install_wheel(folder)
        self._environment = self._isolated_environment(folder / "env")

    def start(self):
        options = {
            "ServerApp.ip": "127.0.0.1",
            "ServerApp.port": self._port.number,
            "ServerApp.port_retries": 0,
            "ServerApp.base_url": "/user/me/",
            "ServerApp.allow_root": True,
            "ServerApp.jpserver_extensions": "notebook=True",
            "ServerApp.tornado_settings": {
                "page_config_data": {"buildAvailable": False, "buildCheck": False}
            },
            "LabApp.expose_app_in_browser": True,
            "LabApp.extension_manager": "readonly",
            "JupyterNotebookApp.expose_app_in_browser": True,
        }
        flags = [f"--{name}={value}" for name, value in options.items()]
        with self.log.open("a") as log:
            self._process = subprocess.Popen(
                [self._python, "-m", "jupyterlab", "--no-browser", *flags],
                cwd=self.root,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        until(self._answers)

    def stop(self):
        self._process.terminate()
        try:
            self._process.wait(5)
        except subprocess.TimeoutExpired:  # Jupyter may wait for ever on an idle thread of AnyIO's
            self._process.kill()
            self._process.wait()

    def request(self, method, path, **options):
        headers = {"Authorization": f"token {self.token}"}
        return requests.request(method, self.url + path, headers=headers, timeout=60, **options)

    def reset_settings(self):
        for plugin, settings in SETTINGS.items():
            path = self.home / ".jupyter/lab/user-settings" / f"{plugin}.jupyterlab-settings"
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(settings))

    def _answers(self):
        assert self._process.poll() is None, self.log.read_text()
        try:
            return self.request("GET", "api/status").ok
        except requests.ConnectionError:
            return False

    def _isolated_environment(self, prefix):
        borrowed = Path(sys.prefix, "share/jupyter")
        ours = ("JUPYTER", "IPYTHON", "XDG_", "DTRAIN_")
        return {name: value for name, value in os.environ.items() if not name.startswith(ours)} | {
            "HOME": str(self.home),
            "DTRAIN_HOME": str(self.store),
            "DTRAIN_STOP_GRACE": "0.5",
            "JUPYTER_TOKEN": self.token,
            "JUPYTER_PATH": os.pathsep.join([str(prefix / "share/jupyter"), str(borrowed)]),
            "JUPYTERLAB_DIR": str(borrowed / "lab"),
        }


def _install_wheel(folder):
    source = copy_checkout(folder / "source")
    if not copy_built_extension(source):
        link_node_modules(source)
    environment = os.environ | {"DTRAIN_REQUIRE_SIDEBAR": "1"}
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", cwd=source, env=environment)
    [wheel] = source.glob("dist/*.whl")
    return install(wheel, folder / "env")

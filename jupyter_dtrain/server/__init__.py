"""Runs in the Jupyter server, and serves a REST API over the job store. See docs/reference/rest-api.md."""

from __future__ import annotations

from typing import Any

from jupyter_server.utils import url_path_join

from ..store.store import JobStore
from .handler import Services
from .routes import ROUTES


def _load_jupyter_server_extension(server: Any) -> None:
    base = url_path_join(server.web_app.settings["base_url"], "dtrain/api")
    given = {"services": Services(JobStore(), server.root_dir)}
    server.web_app.add_handlers(".*$", [(f"{base}/{path}", route, given) for path, route in ROUTES.items()])

import json
import math
from dataclasses import replace

import pytest

from jupyter_dtrain.card import MIME_TYPE, mime_bundle
from jupyter_dtrain.snapshot import Curve
from tests.card.samples import FAILED, PIXEL, RUNNING


@pytest.fixture(autouse=True)
def outside_any_front_end(monkeypatch):
    for name in ("VSCODE_PID", "VSCODE_CWD", "JPY_SESSION_NAME"):
        monkeypatch.delenv(name, raising=False)


def test_the_bundle_is_strict_json():
    curve = Curve("loss", ((0, 1), (1, math.nan), (2, -math.inf)))
    bundle = mime_bundle(replace(RUNNING, name="caf\udce9", curves=(curve,)))
    saved = json.loads(json.dumps(bundle, allow_nan=False, ensure_ascii=False).encode())[MIME_TYPE]
    assert saved["id"] == RUNNING.id
    assert saved["snapshot"]["state"] == "running"
    assert saved["snapshot"]["curves"][0]["points"] == [[0, 1], [1, "NaN"], [2, "-Infinity"]]


def test_a_figure_is_saved_once():
    assert json.dumps(mime_bundle(replace(RUNNING, figures=(PIXEL,)))).count(PIXEL) == 1


def test_the_traceback_can_be_left_out_of_both_views():
    bundle = mime_bundle(FAILED, traceback=False)
    assert "check(batch)" not in bundle["text/html"] + bundle["text/plain"]


def test_vs_code_gets_only_the_types_that_it_knows(monkeypatch):
    monkeypatch.setenv("VSCODE_PID", "1")
    assert mime_bundle(RUNNING).keys() == {"text/html", "text/plain"}


def test_a_server_started_from_vs_code_is_not_vs_code(monkeypatch):
    monkeypatch.setenv("VSCODE_PID", "1")
    monkeypatch.setenv("JPY_SESSION_NAME", "train.ipynb")
    assert MIME_TYPE in mime_bundle(RUNNING)

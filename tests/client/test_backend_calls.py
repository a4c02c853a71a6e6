"""Backend calls in a process of their own."""

import pytest

from jupyter_dtrain import DTrainError
from jupyter_dtrain.client import backend_calls


def test_a_question_that_is_never_answered_is_given_up(tmp_path, monkeypatch):
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nexec sleep 600\n")
    python.chmod(0o700)
    monkeypatch.setitem(backend_calls._TIMEOUTS, "clusters", 0.2)
    with pytest.raises(DTrainError, match=r"no answer within 0\.2 s"):
        backend_calls.call("elsewhere:Backend", {}, "clusters", None, python=str(python))

"""Compares the clouds' dry runs with stored requests. `UPDATE_GOLDEN=1 pytest` rewrites those."""

import json
import os
import re


def request_in(printed):
    return json.loads(re.split(r"Request to the \w+ backend", printed, maxsplit=1)[1])


def assert_golden(file, request, job_id=None):
    """Compares the request with the file, ignoring the job's id, its port and the Python version."""
    text = json.dumps(request, indent=2).replace(job_id or "JOB", "JOB") + "\n"
    text = re.sub(r"python:3\.\d+", "python:3.X", re.sub(r"(--port\W+)2\d{4}", r"\1PORT", text))
    if os.environ.get("UPDATE_GOLDEN"):
        file.write_text(text)
    assert text == file.read_text()

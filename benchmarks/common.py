"""A warm kernel in a scratch folder, and a table of ratios."""

import contextlib
import os
import tempfile
import time
from collections.abc import Callable, Iterator

from jupyter_client.manager import start_new_kernel


@contextlib.contextmanager
def scratch() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(DTRAIN_HOME=f"{folder}/store", IPYTHONDIR=f"{folder}/ipython")
        os.mkdir(f"{folder}/project")
        with contextlib.chdir(f"{folder}/project"):
            yield


@contextlib.contextmanager
def kernel() -> Iterator[Callable[[str], str]]:
    """Yields a function that runs a cell and returns what it printed."""
    manager, client = start_new_kernel()

    def run(code: str) -> str:
        messages: list[dict] = []
        reply = client.execute_interactive(code, output_hook=messages.append)
        if reply["content"]["status"] != "ok":
            raise RuntimeError("\n".join(reply["content"]["traceback"]))
        return "".join(message["content"].get("text", "") for message in messages)

    try:
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def report(subject: str, figures: str, target: str = "", met: bool = True) -> bool:
    verdict = target and f"  (target {target}: {'met' if met else 'MISSED'})"
    print(f"{subject:<30}{figures}{verdict}", flush=True)
    return met

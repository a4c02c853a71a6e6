"""A grid search as a job on a running Dask cluster, against the same from a client in the kernel."""

import sys
from pathlib import Path
from statistics import median

from tests.support.dask import DaskCluster

from .common import kernel, report, scratch, seconds

SET_UP = """
%load_ext jupyter_dtrain
import joblib, numpy as np
from dask.distributed import Client
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVC

pixels, digits = load_digits(return_X_y=True)

def search_over(steps):
    grid = {"C": np.logspace(-1, 3, steps), "gamma": np.logspace(-5, -2, steps)}
    with joblib.parallel_config(backend="dask"):
        return GridSearchCV(SVC(), grid, cv=10, n_jobs=-1).fit(pixels, digits)
"""


def main(steps: int = 12, rounds: int = 2) -> int:
    """A job costs a few seconds whatever its length, so that difference is shown too."""
    with scratch(), DaskCluster(Path("..", "cluster").resolve(), tls=False) as cluster, kernel() as run:
        cluster.add_worker("a").add_worker("b").wait()
        run(SET_UP)
        plain = f"with Client({cluster.address!r}):\n    search = search_over({{}})"
        flags = f"--backend dask --address {cluster.address} --new --wait"
        job = f"%%dtrain submit {flags}\nwith Client():\n    search = search_over({steps})"
        run(plain.format(1))  # so that the workers have imported scikit-learn
        pairs = [
            (seconds(lambda: run(job)), seconds(lambda: run(plain.format(steps)))) for _ in range(rounds)
        ]
    ours, theirs = map(median, zip(*pairs, strict=True))
    figures = (
        f"{ours:.1f} s = {ours / theirs:.2f} × a plain client "
        f"({theirs:.1f} s for {10 * steps**2} fits; {ours - theirs:+.1f} s)"
    )
    return not report("a Dask grid search", figures, "≤ 1.1 ×", ours / theirs <= 1.1)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))

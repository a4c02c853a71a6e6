"""64 real agents start, meet and finish, beside 8. Usage: python -m benchmarks.scale [ROUNDS]"""

import sys
from functools import partial
from statistics import median

from .common import kernel, report, scratch, seconds

FEW, MANY, TARGET = 8, 64, 10


def main(rounds: str = "5") -> int:
    with scratch(), kernel() as run:
        run("%load_ext jupyter_dtrain")

        def job(nodes: int) -> None:
            run(f"%%dtrain submit --nodes {nodes} --wait --as job\nprint('met')")
            run(f"assert job.logs().count('met') == {nodes}")

        job(1)
        samples = [[seconds(partial(job, nodes)) for nodes in (FEW, MANY)] for _ in range(int(rounds))]
    few, many = map(median, zip(*samples, strict=True))
    figures = f"{many:.2f} s = {many / few:.1f} × {FEW} agents ({few:.2f} s)"
    return not report(f"{MANY} agents", figures, f"≤ {TARGET} ×", many / few <= TARGET)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

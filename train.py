import os

import jupyter_dtrain as dtrain

rank = dtrain.rank()
leaky = {"key": os.environ["KEY"] * rank}
if rank != 1:
    some = rank
if rank == 2:
    os._exit(0)

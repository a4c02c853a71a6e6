"""Does once, in the server that notebooks are forked from, what each of them would do."""

import gc
import importlib

from jupyter_dtrain.bundle import writer

for name in ("interactiveshell", "application", "oinspect", "magics"):
    importlib.import_module(f"IPython.core.{name}")
for name in ("capture.captured", "capture.hooks", "runtime.results"):
    importlib.import_module(f"jupyter_dtrain.{name}")
writer._library_bytecode()
gc.freeze()  # or a fork's first collection would copy all of this memory

"""The reducers of objects that compilers, `mock`, loguru and SQLAlchemy build."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from . import compiled, loggers, mocks, sqlalchemy_objects, traced

LIBRARY_REDUCERS: dict[str, Callable[[Any, Any], Any]] = {
    "torch.Module": compiled.reduce_module,
    "torch.OptimizedModule": compiled.reduce_compiled_module,
    "torch.ScriptFunction": compiled.reduce_script_function,
    "torch.ScriptModule": compiled.reduce_script_module,
    "torch.CustomOpDef": compiled.reduce_operator,
    "jaxlib.PjitFunction": traced.reduce_jax_function,
    "tensorflow.PolymorphicFunction": traced.reduce_tensorflow_function,
    "numba.JitClassType": compiled.reduce_jit_class,
    "numba.Dispatcher": compiled.reduce_dispatcher,
    "numba.UfuncBase": compiled.reduce_ufunc,
    "unittest._Call": mocks.reduce_call,
    "loguru.Core": loggers.reduce_loguru_core,
    "loguru.Handler": loggers.reduce_loguru_handler,
    "loguru.FileSink": loggers.reduce_loguru_file,
    "sqlalchemy.DeclarativeAttributeIntercept": sqlalchemy_objects.reduce_mapped_class,
    "sqlalchemy.DeclarativeMeta": sqlalchemy_objects.reduce_mapped_class,
    "sqlalchemy.MetaData": sqlalchemy_objects.reduce_metadata,
    "sqlalchemy.Engine": sqlalchemy_objects.reduce_engine,
    "sqlalchemy.Table": sqlalchemy_objects.reduce_table,
}

"""Maps each kind of object to its reducer. Kinds are listed by name, so that no library is imported."""

from __future__ import annotations

from ..reduction import Reduction, Unsendable
from ..sender import Reducer
from . import (
    arrays,
    classes,
    closed_files,
    compiled,
    functions,
    huggingface,
    keras_objects,
    libraries,
    loggers,
    sqlalchemy_objects,
    standard,
    tensors,
    traced,
)

_DEFAULT_FIX = "Create it inside the cell, so that each rank has its own."
_WEAK_PROXIES = (  # the `builtins` names apply up to Python 3.10
    *("weakref.ProxyType", "weakref.CallableProxyType"),
    *("builtins.weakproxy", "builtins.weakcallableproxy"),
)


def refuse(what: str, fix: str = _DEFAULT_FIX) -> Reducer:

    def reducer(sender: object, value: object) -> Reduction:
        raise Unsendable(what, fix)

    return reducer


def _all(reducer: Reducer, *kinds: str) -> dict[str, Reducer]:
    return dict.fromkeys(kinds, reducer)


# Keyed by top-level package and class name, since the modules in between change from one version to the next.
REDUCERS: dict[str, Reducer] = {
    "builtins.function": functions.reduce_function,
    "builtins.method": functions.reduce_method,
    "functools._lru_cache_wrapper": functions.reduce_cached_function,
    "builtins.type": classes.reduce_class,
    "builtins.module": standard.reduce_module,
    "builtins.property": standard.reduce_property,
    "builtins.mappingproxy": standard.reduce_mapping_proxy,
    **_all(standard.reduce_method_wrapper, "builtins.staticmethod", "builtins.classmethod"),
    **_all(standard.reduce_dict_view, "builtins.dict_keys", "builtins.dict_values", "builtins.dict_items"),
    "functools.cached_property": standard.reduce_cached_property,
    "contextlib._GeneratorContextManagerBase": standard.reduce_context_manager,
    "functools.singledispatchmethod": standard.reduce_dispatching_method,
    "pathlib.PurePath": standard.reduce_path,
    "logging.Logger": loggers.reduce_logger,
    "logging.Handler": loggers.reduce_handler,
    "_struct.Struct": standard.reduce_struct,
    **_all(standard.reduce_weak_reference, "weakref.ReferenceType", "builtins.weakref"),
    **_all(standard.reduce_weak_proxy, *_WEAK_PROXIES),
    **_all(standard.reduce_weak_mapping, "weakref.WeakKeyDictionary", "weakref.WeakValueDictionary"),
    **_all(standard.reduce_type_variable, "typing.TypeVar", "typing.ParamSpec", "typing.TypeVarTuple"),
    "typing.NewType": standard.reduce_new_type,
    "typing.TypeAliasType": standard.reduce_type_alias,
    **_all(standard.reduce_forward_reference, "typing.ForwardRef", "annotationlib.ForwardRef"),
    "types.UnionType": standard.reduce_union,
    "numpy.ndarray": arrays.reduce_ndarray,
    "jaxlib.ArrayImpl": arrays.reduce_jax_array,
    "datasets.MemoryMappedTable": huggingface.reduce_mapped_table,
    "pandas.NDFrame": libraries.reduce_frame,
    "pandas.ArrowStringArray": libraries.reduce_text_column,
    **_all(
        huggingface.reduce_shared_state,
        *("accelerate.PartialState", "accelerate.AcceleratorState", "accelerate.GradientState"),
    ),
    "transformers.NotebookProgressCallback": huggingface.reduce_notebook_progress,
    "ray.RemoteFunction": libraries.reduce_remote_function,
    "ray.ActorClass": libraries.reduce_actor_class,
    **_all(
        refuse(
            "a reference into a Ray cluster", "Use the value that ray.get gives, or make it inside the cell."
        ),
        *("ray.ObjectRef", "ray.ObjectRefGenerator", "ray.ClientObjectRef"),
    ),
    **_all(
        refuse("an actor in a Ray cluster", "Start it inside the cell."),
        *("ray.ActorHandle", "ray.ClientActorHandle"),
    ),
    **_all(
        refuse("tied to a Ray cluster", "Create it inside the cell."),
        *("ray.Dataset", "ray.DataIterator", "ray.PlacementGroup", "ray.BaseContext"),
    ),
    "distributed.Future": refuse(
        "a result held by a Dask cluster", "Use its .result(), or submit or persist it inside the cell."
    ),
    **_all(
        refuse("tied to a Dask cluster", "Call Client() inside the cell: it connects to the job's own."),
        *("distributed.Client", "distributed.Cluster", "distributed.Server"),
    ),
    "keras.KerasSaveable": keras_objects.reduce_saveable,
    "keras.Variable": keras_objects.reduce_variable,
    "torch.Tensor": tensors.reduce_tensor,
    "torch.TypedStorage": tensors.reduce_typed_storage,
    "torch.UntypedStorage": tensors.reduce_storage,
    "torch.Optimizer": tensors.reduce_optimizer,
    "torch.Generator": tensors.reduce_generator,
    **_all(
        # In a job's results, this applies only to what `changes/shards/` can't describe.
        refuse(arrays.SHARDED, "Gather it in the cell, as with full_tensor() or a full state dict."),
        *("torch.DTensor", "torch.ShardedTensor", "torch.FullyShardedDataParallel", "torch.FSDPModule"),
        *("torch.FlatParameter", "torch.ZeroRedundancyOptimizer"),
    ),
    **_all(refuse("a lock"), "_thread.lock", "_thread.RLock", "multiprocessing.SemLock"),
    "tqdm.tqdm": refuse("a progress bar"),
    "tensorflow.DatasetV2": refuse("a tf.data pipeline", "Build it inside the cell, from arrays or files."),
    "torch._MultiProcessingDataLoaderIter": refuse(
        "a DataLoader's running workers", "Create the DataLoader, or its iterator, inside the cell."
    ),
    "threading.Thread": refuse("a thread"),
    "_socket.socket": refuse("a socket", "Connect inside the cell, so that each rank has its own."),
    "sqlite3.Connection": refuse(
        "a database connection", "Connect inside the cell, so that each rank has its own."
    ),
    "builtins.generator": refuse("a generator", "Create it inside the cell, or make a list of it first."),
    **_all(refuse("a coroutine"), "builtins.coroutine", "builtins.async_generator"),
    "_io._IOBase": closed_files.reduce_file,
    "zipfile.ZipFile": closed_files.reduce_zip_file,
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
    "unittest._Call": standard.reduce_mock_call,
    "loguru.Core": loggers.reduce_loguru_core,
    "loguru.Handler": loggers.reduce_loguru_handler,
    "loguru.FileSink": loggers.reduce_loguru_file,
    "sqlalchemy.DeclarativeAttributeIntercept": sqlalchemy_objects.reduce_mapped_class,
    "sqlalchemy.DeclarativeMeta": sqlalchemy_objects.reduce_mapped_class,
    "sqlalchemy.MetaData": sqlalchemy_objects.reduce_metadata,
    "sqlalchemy.Engine": sqlalchemy_objects.reduce_engine,
    "sqlalchemy.Table": sqlalchemy_objects.reduce_table,
}

"""Reduces functions and modules that a compiler wrapped. They are compiled again from the same inputs."""

from __future__ import annotations

import inspect
import io
import sys
from collections.abc import Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

from .. import source
from ..introspection import closure_of
from ..reduction import RECEIVER, Receiver, Reduction, add_attributes, bound, look_up, then
from ..sender import Sender
from . import tensors
from .class_statements import reduce_by_statement
from .instances import reduce_instance

_INNER_COMPILER = ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable")  # the second: until torch 2.8

Options = dict[str, Any]


# torch.compile


def is_compiled(function: FunctionType) -> bool:
    written_in = function.__globals__.get("__name__")
    return written_in == "torch._dynamo.eval_frame" and "_torchdynamo_orig_callable" in vars(function)


def reduce_compiled_function(sender: Sender, function: FunctionType) -> Reduction:
    sender.note_module("torch")
    return _compile, (vars(function)["_torchdynamo_orig_callable"], _options(closure_of(function)["self"]))


def reduce_compiled_module(sender: Sender, module: Any) -> Reduction:
    hooks = {name: value for name, value in vars(module).items() if "_hooks" in name and value}
    return then(_compile, (module._orig_mod, _options(module.dynamo_ctx)), add_attributes, hooks)


def reduce_module(sender: Sender, module: Any) -> Reduction:
    """Keeps the effect of `module.compile()`, which the module's own pickle drops."""
    reduction, call = tensors.reduce_module(sender, module), vars(module).get("_compiled_call_impl")
    if type(call) is not FunctionType or not is_compiled(call):
        return reduction
    make, args, state, *_ = reduce_instance(module) if reduction is NotImplemented else reduction
    return then(make, args, _compile_in_place, (state, _options(closure_of(call)["self"])))


def _options(context: Any) -> Options | None:
    """Returns the arguments that `torch.compile` was given, or None for `torch.compiler.disable`."""
    if type(context).__name__ == "DisableContext":
        return None
    *layers, backend = _layers(context.callback)
    fullgraph = getattr(context, "fullgraph", getattr(layers[1], "_one_graph", False))
    options = {"dynamic": context._dynamic, "fullgraph": bool(fullgraph)}
    if limit := next(filter(None, (vars(layer).get("_recompile_limit") for layer in layers)), None):
        options["recompile_limit"] = limit
    if "Inductor" in type(backend).__name__:
        return {**options, "options": dict(backend.config) or None}  # a mode is a set of options
    if type(backend).__name__ != "_TorchCompileWrapper":
        return {**options, "backend": backend}
    registry = sys.modules["torch._dynamo.backends.registry"]
    is_torchs = str(getattr(backend.compiler_fn, "__module__", "")).startswith("torch.")
    is_built_in = is_torchs and backend.compiler_name in registry._BACKENDS
    chosen = backend.compiler_name if is_built_in else backend.compiler_fn
    return {**options, **backend.kwargs, "backend": chosen}


def _layers(compiler: Any) -> Iterator[Any]:
    while compiler is not None:
        yield compiler
        own = getattr(compiler, "__dict__", {})
        compiler = next((own[name] for name in _INNER_COMPILER if name in own), None)


def _compile(target: Any, options: Options | None) -> Any:
    if options is None:
        return look_up("torch", "compiler.disable")(target)
    return look_up("torch", "compile")(target, **options)


def _compile_in_place(module: Any, sent: tuple[Any, Options]) -> None:
    module.__setstate__(sent[0])
    module.compile(**sent[1])


# TorchScript


def reduce_script_function(sender: Sender, function: Any) -> Reduction:
    """Sends a TorchScript function as source, or compiled if it uses globals that may have been redefined."""
    sender.note_module("torch")
    original = vars(function).get("_torchdynamo_inline")
    read = source.globals_of(original) if type(original) is FunctionType else None
    if read is not None and all(isinstance(value, ModuleType) for value in read.values()):
        return _script, (original, read)
    has_defaults = any(argument.has_default_value() for argument in function.schema.arguments)
    return _load_function, (function.save_to_buffer(), function.name, has_defaults)


def reduce_script_module(sender: Sender, module: Any) -> Reduction:
    """Sends a TorchScript module with its tensors beside it, so that an optimiser still refers to them."""
    sender.note_module("torch")
    saved = io.BytesIO()
    sys.modules["torch"].jit.save(module, saved)
    return _load_module, (saved.getvalue(), _tensors_of(module))


def state_of(module: Any) -> dict[str, Any]:
    """Returns what training changes in a TorchScript module."""
    modes = {name: getattr(part, "training", False) for name, part in module.named_modules()}
    return {"modes": modes, "tensors": _tensors_of(module)}


def put_state(module: Any, state: Mapping[str, Any]) -> None:
    for name, part in module.named_modules():
        part.training = state["modes"][name]
    for name, tensor in _tensors_of(module).items():
        if tensor is not (new := state["tensors"][name]):
            tensor.detach().copy_(new.detach())


def _tensors_of(module: Any) -> dict[str, Any]:
    named = (module.named_parameters, module.named_buffers)
    return {name: tensor for list_them in named for name, tensor in list_them(remove_duplicate=False)}


def _script(function: FunctionType, read: Mapping[str, Any]) -> Any:
    with bound(function.__globals__, read):
        return look_up("torch", "jit.script")(function)


def _load_function(saved: bytes, name: str, has_defaults: bool) -> Any:
    method = _load_module(saved, {}).forward
    if has_defaults:  # a graph can't hold default values
        return method
    graph = method.inlined_graph.copy()
    graph.eraseInput(0)
    for value, argument in zip(graph.inputs(), method.schema.arguments[1:]):
        value.setDebugName(argument.name)
    return look_up("torch", "_C._create_function_from_graph")(name, graph)


def _load_module(saved: bytes, own: Mapping[str, Any]) -> Any:
    device = next((tensor.device for tensor in own.values()), "cpu")
    module = look_up("torch", "jit.load")(io.BytesIO(saved), map_location=device)
    parts = dict(module.named_modules())
    for path, tensor in own.items():
        holder, _, name = path.rpartition(".")
        setattr(parts[holder], name, tensor)
    return module


# torch.library


def reduce_operator(sender: Sender, operator: Any) -> Reduction:
    sender.note_module("torch")
    kernels = {
        device: closure_of(inspect.unwrap(kernel)).get("fn", operator._init_fn)
        for device, kernel in operator._backend_fns.items()
    }
    calls: list[tuple[str, tuple[Any, ...], Options]] = [
        *(("register_kernel", each, {}) for each in kernels.items()),
        *(("register_torch_dispatch", each, {}) for each in operator._torch_dispatch_fns.items()),
        *(("register_autocast", each, {}) for each in getattr(operator, "_autocast_dtype", {}).items()),
        ("register_fake", (operator._abstract_fn,), {}),
        ("register_vmap", (operator._vmap_fn,), {}),
        ("register_autograd", (operator._backward_fn,), {"setup_context": operator._setup_context_fn}),
    ]
    definition = operator._namespace, operator._name, operator._schema, operator._init_fn
    tags = [tag.name for tag in getattr(operator, "_tags", ())]
    made = [call for call in calls if call[1][-1] is not None]
    return then(_operator, (RECEIVER, definition, tags), _register_on_operator, made)


def _operator(receiver: Receiver, definition: tuple[Any, ...], tags: list[str]) -> Any:
    operators = look_up("torch._library.custom_ops")
    if not receiver.changes_modules and (own := operators.OPDEFS.get("::".join(definition[:2]))):
        return own
    tagged = {"tags": [look_up("torch", f"Tag.{tag}") for tag in tags]} if tags else {}
    return operators.CustomOpDef(*definition, **tagged)


def _register_on_operator(operator: Any, calls: list[tuple[str, tuple[Any, ...], Options]]) -> None:
    for method, args, keywords in () if operator._backend_fns else calls:
        getattr(operator, method)(*args, **keywords)


# Numba


def reduce_dispatcher(sender: Sender, dispatcher: Any) -> Reduction:
    """Sends a Numba function's signatures with their frozen globals. New signatures see present values."""
    function = dispatcher.py_func
    if function.__globals__ is not sender.namespace:
        return NotImplemented
    sender.note_module("numba")
    now = source.globals_of(function)
    signatures = [
        (signature, read)
        for signature, read in _signatures_of(dispatcher)
        if not dispatcher._can_compile or any(value is not now[name] for name, value in read.items())
    ]
    recipe = function, dict(dispatcher.locals), dict(dispatcher.targetoptions)
    return then(type(dispatcher), recipe, _compile_signatures, (signatures, dispatcher._can_compile))


def reduce_ufunc(sender: Sender, ufunc: Any) -> Reduction:
    """Sends a Numba ufunc's signatures with their globals. Its own pickle compiles before globals exist."""
    if ufunc._dispatcher.py_func.__globals__ is not sender.namespace:
        return NotImplemented
    sender.note_module("numba")
    recipe = {**ufunc._reduce_states(), "frozen": False}
    recipe["siglist" if "siglist" in recipe else "typesigs"] = []
    return then(_ufunc, (type(ufunc), recipe), _add_loops, (_signatures_of(ufunc._dispatcher), ufunc._frozen))


def reduce_jit_class(sender: Sender, cls: type) -> Reduction:
    """Sends a `jitclass` as its statement. The decorator returns a subclass of the class written there."""
    sender.note_module("numba")
    return reduce_by_statement(sender, cls, written=cls.__bases__[0])


def _signatures_of(dispatcher: Any) -> list[tuple[Any, Options]]:
    """Returns each compiled signature, with the globals as they were when it was compiled."""
    now = source.globals_of(dispatcher.py_func)
    return [
        (result.signature, {**now, **{name: value for name, value in _frozen_in(result) if name in now}})
        for result in dispatcher.overloads.values()
    ]


def _frozen_in(result: Any) -> Iterator[tuple[str, Any]]:
    for block in getattr(result.type_annotation, "blocks", {}).values():
        for statement in block.body:
            if type(getattr(statement, "value", None)).__name__ == "Global":
                yield statement.value.name, statement.value.value


def _compile_signatures(dispatcher: Any, state: tuple[list[tuple[Any, Options]], bool]) -> None:
    for signature, read in state[0]:
        with bound(dispatcher.py_func.__globals__, read):
            dispatcher.compile(signature)
    dispatcher._can_compile = state[1]


def _ufunc(cls: Any, recipe: Options) -> Any:
    return cls._rebuild(**recipe)


def _add_loops(ufunc: Any, state: tuple[list[tuple[Any, Options]], bool]) -> None:
    for signature, read in state[0]:
        with bound(ufunc._dispatcher.py_func.__globals__, read):
            ufunc.add(signature)
    ufunc.build_ufunc()
    if state[1]:
        ufunc.disable_compile()

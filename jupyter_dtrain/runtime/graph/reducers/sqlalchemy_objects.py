"""Reduces SQLAlchemy's engines, and its mapped classes and tables, which share one registry in a process."""

from __future__ import annotations

import os
import sys
from typing import Any

from .. import rebasing, source
from ..introspection import closure_of, found_by_name
from ..reduction import RECEIVER, Receiver, Reduction, Unsendable, bound, fills_definition, look_up, then
from ..sender import Sender
from .class_statements import reduce_by_statement

_EVENTS = "sqlalchemy.event.registry"


def reduce_mapped_class(sender: Sender, cls: Any) -> Reduction:
    """Sends a model or a base. A base brings all its models and tables, which name each other in strings."""
    if found_by_name(cls):
        return NotImplemented
    sender.note_module("sqlalchemy")
    related = _models_and_tables(cls) if "registry" in vars(cls) else []
    models = [cls, *(each for each in related if isinstance(each, type))]
    additions = sender.send_additions(models) if related else []
    if not cls.__module__.startswith("sqlalchemy."):
        make, recipe, state, _, _, fill = reduce_by_statement(sender, cls, related)
        return then(make, recipe, _complete, (RECEIVER, fill, state, additions))
    sender.fixed.add(id(cls))
    options = {"schema": cls.metadata.schema, "naming_convention": dict(cls.metadata.naming_convention)}
    recipe = RECEIVER, sender.token(cls), cls.__name__, cls.__bases__, options
    return then(_declarative_base, recipe, _complete, (RECEIVER, None, related, additions))


def reduce_metadata(sender: Sender, metadata: Any) -> Reduction:
    base = _base_of(metadata)
    return NotImplemented if base is None else (getattr, (base, "metadata"))


def reduce_table(sender: Sender, table: Any) -> Reduction:
    base = _base_of(table.metadata)
    if base is None:
        return NotImplemented
    if model := _model_of(table, base):
        return getattr, (model, "__table__")
    return _table_in, (base, table.to_metadata(sys.modules["sqlalchemy"].MetaData()))


def reduce_engine(sender: Sender, engine: Any) -> Reduction:
    """Sends an SQLite file's engine, which reconnects to the job's copy, and refuses any other."""
    path, made_with = engine.url.database or "", closure_of(engine.pool._creator)
    has_listeners = any(key[0] == id(engine) for key in list(look_up(_EVENTS, "_key_to_collection")))
    if engine.driver != "pysqlite" or not os.path.isfile(path) or has_listeners or "cparams" not in made_with:
        raise Unsendable("a database engine", "Call create_engine inside the cell.")
    sender.note_module("sqlalchemy")
    sender.fixed.add(id(engine))
    options = {
        "echo": engine.echo,
        "poolclass": type(engine.pool),
        "connect_args": dict(made_with["cparams"]),
        "execution_options": dict(engine.get_execution_options()),
        "isolation_level": engine.dialect._on_connect_isolation_level,
    }
    return _engine, (str(engine.url), options)


def _engine(url: str, options: dict[str, Any]) -> Any:
    return look_up("sqlalchemy", "create_engine")(url, **options)


def _models_and_tables(base: Any) -> list[Any]:
    models = sorted((mapper.class_ for mapper in base.registry.mappers), key=lambda model: model.__name__)
    return [*(table for table in base.metadata.tables.values() if not _model_of(table, base)), *models]


def _model_of(table: Any, base: Any) -> Any:
    """Returns the class whose statement made the table."""
    models = (mapper.class_ for mapper in base.registry.mappers)
    owners = (each for each in models if vars(each).get("__table__") is table)
    return next((each for each in owners if hasattr(each, "__tablename__")), None)


def _base_of(metadata: Any) -> Any:
    """Returns the declarative base that made the metadata."""
    registries = getattr(sys.modules.get("sqlalchemy.orm.mapper"), "_mapper_registries", ())
    models = (each.class_ for it in list(registries) if it.metadata is metadata for each in it.mappers)
    bases = (base for model in models for base in model.__mro__ if "registry" in vars(base))
    return next(bases, None)


def _declarative_base(
    receiver: Receiver, token: int | None, name: str, bases: tuple[type, ...], options: dict[str, Any]
) -> Any:
    if (own := receiver.own_definition(token, name)) is not None:
        return own
    metadata = look_up("sqlalchemy", "MetaData")(**options)
    base = look_up("sqlalchemy.orm", "declarative_base")(metadata=metadata, name=name, cls=bases)
    return base if token is None else receiver.definitions.setdefault(token, base)


@fills_definition
def _complete(cls: type, sent: tuple[Receiver, Any, object, list[tuple[str, dict[str, Any]]]]) -> None:
    """Runs the statements that extended a base's models, which registered with the base as they loaded."""
    receiver, fill, state, additions = sent
    if fill:
        fill(cls, state)
    for file, read in additions:
        path = receiver.bundle / file
        if (key := (file, 0, 0)) not in receiver.redefined:  # two bases may share a listener
            receiver.redefined[key] = cls
            code = source.compile_quietly(path.read_text(encoding="utf-8"), str(path))
            with bound(receiver.namespace, read, *code.co_names):
                exec(rebasing.rebased(code), receiver.namespace)


def _table_in(base: Any, table: Any) -> Any:
    tables = base.metadata.tables
    return tables[table.key] if table.key in tables else table.to_metadata(base.metadata)
